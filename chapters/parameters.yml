# A parameter's name means the same in every chapter. `help` is shown by `papermill --help-notebook`.
# `type` is int or float, with any of ge, gt, le and lt as limits; without it, the default's type applies.
n_samples: {type: int, ge: 50, le: 1000000, help: Maximum number of samples}
n_neighbors: {type: int, ge: 3, le: 2000, help: Neighbors for the local dimension}
threshold: {type: float, gt: 0, lt: 1, help: Fraction of local variance that the dimension must explain}
rule: {choices: [cumulative, share], help: How variances give a dimension}
resolution: {type: int, ge: 20, le: 4000, help: Pixels along a map's side}
voxels: {type: int, ge: 10, le: 400, help: Voxels along a cube's side}
features: {choices: [first, last], help: Which three features of Iris to use}
classifier: {help: The classifier to map}
classifiers: {help: The classifiers to map}

k: {type: int, ge: 1, le: 100000, help: Maximum number of features in an explanation}
epsilon: {type: float, gt: 0, help: Distance within which a translated sample matches}
n_groups: {type: int, ge: 2, le: 100, help: Number of groups for k-means}
scaling: {choices: [paper, raw, minmax, standard], help: Feature scaling}
projection: {help: The projection in which groups are explained}
lambdas: {help: Weights of the sparsity penalty}
trials: {help: Fits for each weight}
repeats: {help: Repetitions of a probe}
genes: {help: Numbers of genes in the explanations of PBMC}
vae_steps: {help: Training steps of the VAE}
vae_datasets: {help: Data sets for the VAE probe}

table: {help: Path of the table to analyze}
label: {help: Label column}
columns: {help: Feature columns}
drop: {help: Columns to exclude}
frozen: {help: Features that stay fixed}
groups: {help: Group column}
coordinates: {help: Embedding columns}
model: {help: Classifier}
trust_model: {help: Load the model file without checking its types}
header: {help: "Row of the column names, from 1; 0 for none"}
separator: {help: Delimiter of a text file}
decimal: {help: Decimal separator}
encoding: {help: Encoding of a text file}
keep_values: {help: Texts that are not missing values}
sheet: {help: "Sheet of a workbook, or array of an npz file"}

# A `selection` chooses which experiments run, so changing it keeps the papers' settings.
seed: {type: int, ge: 0, le: 2147483647, selection: true, help: Random seed}
probe: {selection: true, help: Also run the long experiments}

# A chapter accepts the entries of the first family that contains all its defaults.
# `module:function` and `FILE` admit the user's own function or table.
datasets:
  help: Bundled data sets, or paths of tables
  selection: true
  families:
    - [housing, iris, heart, seeds, wine, glass, FILE]
    - [blobs10, blobs30, blobs100, har, mnist, fashion, iris, heart, seeds, wine, glass, pbmc, FILE]
methods:
  help: Map methods, or projections
  selection: true
  families:
    - [dbm, dbm-large, sdbm, deepview, deepview-kernel, guided, pca, "module:function"]
    - [dbm, dbm-large, sdbm, deepview, deepview-kernel, guided, pca, "module:function",
       deepview-shown, ilamp, rbf, darksight, anchors]
    - [pca, tsvd, kpca, spca, isomap, lle, vae]
inverses:
  help: Your own inverses, each fitted to DBM's layout
  selection: true
  families:
    - ["module:function"]
solvers:
  help: Solvers of explanations
  selection: true
  families:
    - [auto, "module:function"]
