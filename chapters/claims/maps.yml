# Wang and Telea's claims, in the format of docs/extending.md. A check's values are the rows of
# data/published/<source>.csv that match `where`. "dbm-large" is DBM with the authors' own network.
- claim: Every decision map is a surface
  said: the intrinsic dimensionality of inverse projections is always two
  section: Abstract
  numbers: reading
  evidence: pixels.qmd#sec-two
  checks:
    - check: Mean dimension, DBM
      source: maps-pixels
      where: {method: [dbm-large]}
      tolerance: 0.05
      cause: our choice
      because: &stopping-rule The estimate rises with training, and we chose the network's stopping rule.
    - check: Mean dimension, SDBM
      source: maps-pixels
      where: {method: [sdbm]}
      tolerance: 0.05
    - check: Mean dimension, DeepView
      numbers: printed
      source: maps-pixel-claims
      where: {metric: [mean dimension]}
      tolerance: 0.03  # the paper's own spread
    - check: DeepView, zoomed in
      source: maps-zooms
      tolerance: 0.1
      evidence: pixels.qmd#sec-zoom
    - check: Each of DeepView's maps has a mean near 2.20
      source: maps-pixels
      where: {method: [deepview]}
      tolerance: 0.06
      aside: detail
    - check: DBM and SDBM have dimension 2 almost everywhere
      source: maps-pixel-claims
      where: {metric: [share at two]}
      tolerance: 0.05
      cause: our choice
      because: *stopping-rule
      aside: detail
    - check: Two axes hold almost all local variance
      source: maps-pixel-claims
      where: {metric: [planarity]}
      tolerance: 0.03
      aside: detail
    - check: DeepView's dimension is higher near the samples
      source: maps-pixel-claims
      where: {metric: [excess near samples]}
      rule: at least
      evidence: pixels.qmd#sec-zoom
      aside: detail
    - check: DeepView's dimension peaks at 9 on HAR
      numbers: printed
      source: maps-pixel-claims
      where: {metric: [highest]}
      tolerance: 1
      evidence: pixels.qmd#sec-zoom
      aside: detail
    - check: DeepView's dimension dips to 1 on HAR and MNIST
      numbers: printed
      source: maps-pixel-claims
      where: {metric: [lowest]}
      evidence: pixels.qmd#sec-zoom
      aside: detail
    - check: DeepView's filaments follow a Delaunay triangulation
      source: maps-filaments
      rule: at least
      evidence: pixels.qmd#sec-filaments
      aside: detail

- claim: The classifier does not affect a map's dimension
  said: the choice of f [the classifier] does not affect the ID [intrinsic dimension] estimation
  section: "4.1"
  numbers: reading
  checks:
    - check: Highest dimension in 3-D
      source: maps-surfaces
      where: {metric: [highest dimension]}
      tolerance: 0.3
      evidence: surfaces.qmd#sec-sheets
      cause: our choice
      because: DeepView's estimate falls on a finer grid than our 300 pixels.
    - check: Range of DeepView's dimension over classifiers
      source: maps-classifiers
      rule: at most
      evidence: pixels.qmd#sec-classifiers
      cause: paper
      because: DeepView's projection uses the classifier. Our coarse grid may exaggerate the effect.

- claim: Local PCA recovers known dimensions
  said: the estimated ID aligns well with the ground-truth values reported for most datasets
  section: "4.2"
  checks:
    - check: Estimate over expected dimension
      numbers: reading
      source: maps-trip-claims
      where: {metric: [ratio to expected dimension]}
      tolerance: 0.15
      evidence: round-trip.qmd#sec-data-dimension
      cause: paper
      because: That is a bare majority. Its neighbor count caps the estimate of 100 dimensions, and MNIST's exceeds the range that it cites.

- claim: A round trip through the plane loses most dimensions
  said: The inverse projection always creates a far lower intrinsically-dimensional dataset than the original one, with DeepView being the closest
  section: "4.2"
  source: maps-table2
  evidence: round-trip.qmd#sec-round-trips
  checks:
    - check: Table 2, data
      where: {method: [data]}
      tolerance: 0.3
    - check: DBM
      where: {method: [dbm-large]}
      relative: 0.15
      cause: our choice
      because: Our stopping rule, as above.
    - check: SDBM
      where: {method: [sdbm]}
      relative: 0.15
    - check: DeepView
      where: {method: [deepview]}
      relative: 0.15
      cause: open setting
      because: The estimate depends on the scale of the embedding.
    - check: Fraction retained
      numbers: reading
      source: maps-trip-claims
      where: {metric: [share kept]}
      rule: at most
    - check: DeepView's lead
      numbers: reading
      source: maps-trip-claims
      where: {metric: [lead of deepview]}
      rule: at least

- claim: DeepView interpolates, while DBM and SDBM extrapolate
  said: (S)DBM sample the classifier along a smoother surface which is farther away from the training set
  section: "5"
  numbers: reading
  source: maps-surfaces
  evidence: surfaces.qmd#sec-sheets
  checks:
    - check: Distance to the samples over DeepView's, on Iris
      where: {metric: [sample distance over deepview]}
      rule: at least
    - check: The same in high dimensions
      source: maps-interpolation
      rule: at least
      evidence: round-trip.qmd#sec-interpolation
    - check: Curvature over DeepView's, on Iris
      where: {metric: [crumpling over deepview]}
      rule: at most

- claim: A map's surface crosses the decision boundary at a right angle
  said: roughly orthogonal to, and intersecting, the actual decision surface
  section: "3.2"
  numbers: reading
  source: maps-surfaces
  evidence: surfaces.qmd#sec-cut
  checks:
    - check: Median angle in degrees
      where: {metric: [angle]}
      tolerance: 15
      cause: our choice
      because: The paper judges by eye, and the limit of 15° is ours. Random planes meet at 60°.
    - check: A map's boundaries lie on the true boundary
      where: {metric: [gap]}
      tolerance: 0.01  # a voxel and a half
      aside: by construction

- claim: Maps show which boundaries are smooth
  said: Decision maps capture global properties of the actual decision boundaries quite well
  section: "3.2"
  checks:
    - check: Fraction of classifier pairs in the paper's order
      numbers: reading
      source: maps-surfaces
      where: {metric: [smoothness ranked]}
      tolerance: 0.15  # one of the nine pairs of a smooth and a rough classifier
      evidence: surfaces.qmd#sec-surface-runs
      cause: chance
      because: DeepView's map gives that order in some of ten further runs only.

- claim: No map shows a whole boundary
  said: No decision map technique can actually claim to visualize the entire decision boundaries of any classifier
  section: "3.2"
  numbers: reading
  source: maps-surfaces
  evidence: surfaces.qmd#sec-reach
  checks:
    - check: Fraction of the boundary covered
      where: {metric: [most boundary reached]}
      rule: at most
    - check: Only DBM shows both components of the decision tree's zone
      where: {metric: [true tree parts, tree parts]}
      evidence: surfaces.qmd#sec-surface-runs
      cause: chance
      because: Whether a surface passes through both components changes from run to run.
      aside: detail
