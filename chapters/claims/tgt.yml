# The claims of Reijnaers et al., and those of Plumb et al. that they test. For a statement in words,
# data/published/tgt-words.csv holds our interpretation as a number.
- claim: TGT's original results survive retraining
  said: After re-training all VAE models and relearning all explanations [...] we obtain very similar results
  section: "4"
  source: tgt-plumb
  tolerance: 0.05
  evidence: replication.qmd#sec-plumb
  checks:
    - check: Mean scores on Housing and Heart
      where: {dataset: [housing, heart]}
      cause: unknown
      because: Both papers drew their groups by hand, and on Housing the replication also scores lower.
    - check: Fraction of a planted shift recovered
      numbers: reading
      source: tgt-words
      where: {metric: [share recovered]}
      tolerance: 0.25
      evidence: translations.qmd#sec-proxy
      cause: chance
      because: Plumb et al. show one run, and runs vary widely.
    - check: On Iris with one feature, correctness lies between the two papers' values
      numbers: reading
      source: tgt-words
      where: {metric: [correctness at one feature]}
      tolerance: 0.0865
      cause: our choice
      because: The paper reports two values, and claims no interval.
      aside: detail
    - check: Mean scores on the bipolar cells
      where: {dataset: [bipolar]}
      evidence: replication.qmd#sec-not-run
      aside: data not available

- claim: The replication's TGT matches the original
  said: we obtain either similar (see figure 3) or even better results than Plumb et al. do
  section: "4"
  checks:
    - check: Lead in mean score
      numbers: reading
      source: tgt-words
      where: {metric: [lead over plumb]}
      rule: at least
      tolerance: 0.05
      evidence: replication.qmd#sec-plumb
      cause: chance
      because: The score moves with the VAE's seed.

- claim: Explanations are symmetric and transitive
  said: explanation between all groups which is mathematically consistent (i.e. symmetrical and transitive)
  section: "2"
  numbers: reading
  source: tgt-words
  tolerance: 0.01
  evidence: audit.qmd#sec-transitivity
  checks:
    - check: Residual of full vectors, 0 by construction
      where: {metric: [asymmetry, intransitivity uncut]}
    - check: Residual at one feature
      where: {metric: [intransitivity at one feature]}
      cause: paper
      because: Each pair's vector is truncated separately.

- claim: TGT improves on the mean difference
  said: TGTs overcome the shortcomings of statistical and manual interpretation
  section: "2"
  numbers: reading
  source: tgt-words
  rule: at least
  checks:
    - check: Lead in correctness, with k-means groups
      where: {metric: [lead over mean difference]}
      tolerance: 0.02
      evidence: replication.qmd#sec-plumb
    - check: With the groups of Plumb et al.
      where: {metric: [lead with their groups]}
      tolerance: 0.02
      evidence: replication.qmd#sec-plumb
      cause: open setting
      because: Those groups need not be clusters under a retrained network.
    - check: Weight on a feature and not its copy
      where: {metric: [weight on x0 against x3]}
      tolerance: 0.05
      evidence: translations.qmd#sec-proxy
      cause: chance
      because: Under some autoencoders, TGT names the copy.

- claim: The replication's table of scores
  said: All results for all introduced performance measures, datasets and dimensionality reduction algorithms, are shown in table 3
  section: "4.1"
  source: tgt-table3
  tolerance: 0.05
  evidence: replication.qmd#sec-table3
  checks:
    - check: Linear projections and kernel PCA
      where: {method: [pca, tsvd, kpca, spca], metric: [correctness, coverage]}
      cause: chance
    - check: VAE
      where: {method: [vae], metric: [correctness, coverage]}
      cause: chance
    - check: Isomap
      where: {method: [isomap], metric: [correctness, coverage]}
      cause: chance
    - check: LLE
      where: {method: [lle], metric: [correctness, coverage]}
      cause: our choice
      because: &lle We fit our own embedding and groups. We also infer that the authors scored renumbered groups.
      cause_evidence: replication.qmd#sec-lle
    - check: Similarity
      where: {metric: [similarity]}
      evidence: replication.qmd#sec-similarity
      cause: paper
      because: An indexing error prints the VAE's value in most rows.
    - check: Table 1
      source: tgt-table1
      aside: detail
    - check: Figure 6, under every projection but LLE
      source: tgt-figure6
      where: {method: [vae, pca, tsvd, kpca, spca, isomap]}
      aside: detail
    - check: Figure 6, under LLE
      source: tgt-figure6
      where: {method: [lle]}
      cause: our choice
      because: *lle
      aside: detail
    - check: Under a linear projection, correctness equals coverage
      numbers: reading
      source: tgt-words
      where: {metric: [correctness minus coverage]}
      tolerance: 0.001
      evidence: &remarks replication.qmd#sec-words
      aside: by construction
    - check: On Wine, the VAE approximates LLE
      numbers: reading
      source: tgt-words
      where: {metric: [likeness to lle]}
      rule: at least
      evidence: *remarks
      aside: detail
    - check: Wine's variance in one and two principal components
      source: tgt-words
      where: {metric: [variance in one component, variance in two components]}
      tolerance: 0.0001
      evidence: *remarks
      aside: detail
    - check: On Wine, the scores do not change with k
      numbers: reading
      source: tgt-words
      where: {metric: [range over k]}
      tolerance: 0.02
      evidence: *remarks
      aside: detail
    - check: Sigmoid kernel PCA has no components on Seeds, Wine and Glass
      numbers: reading
      source: tgt-words
      where: {metric: [components]}
      tolerance: 0
      aside: detail
    - check: The sigmoid is the best kernel for kernel PCA
      numbers: reading
      source: tgt-words
      where: {metric: [lead of sigmoid kernel]}
      rule: at least
      tolerance: 0.02
      evidence: replication.qmd#sec-kernels
      aside: detail

- claim: The replication's solver scores lower under Isomap and LLE
  said: highly non-linear dimensionality reduction algorithms perform worse in terms of explainability
  section: Summary
  checks:
    - check: Shortfall of the replication's solver from linear projections
      numbers: reading
      source: tgt-words
      where: {metric: [shortfall from linear maps]}
      rule: at least
      tolerance: 0.02
      evidence: replication.qmd#sec-table3

- claim: Translations cannot explain groups under Isomap and LLE
  said: Since we are only considering translations [...], the method is unable to adequately explain differences between clusters present on manifolds
  section: "4.1"
  numbers: reading
  source: tgt-words
  tolerance: 0.05
  checks:
    - check: Best correctness of any solver
      where: {metric: [best correctness]}
      rule: at most
      evidence: audit.qmd#sec-fault
      cause: paper
      because: Its solver stalls where the mean difference succeeds.
    - check: A diagonal matrix might give better explanations
      where: {metric: [share of the shortfall that scaling removes]}
      rule: at least
      evidence: solver.qmd#sec-scaling
      aside: conjecture

- claim: Groups of unequal width are harder to explain
  said: the inability of explaining pairs of groups of which the clusters have a different standard deviation
  section: "4"
  checks:
    - check: Loss in score
      numbers: reading
      source: tgt-words
      where: {metric: [loss from unequal widths]}
      rule: at least
      tolerance: 0.01
      evidence: solver.qmd#sec-scaling
      cause: chance
      because: The loss varies with the seed, around a threshold that is ours.
