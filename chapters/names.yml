# Display names of data sets, methods and metrics. A name that is not listed is shown unchanged.
blobs10: Blobs 10
blobs30: Blobs 30
blobs100: Blobs 100
har: HAR
mnist: MNIST
iris: Iris
housing: Housing
heart: Heart
seeds: Seeds
wine: Wine
glass: Glass
pbmc: PBMC
data: Data
dbm: DBM
dbm-large: DBM, large
sdbm: SDBM
deepview: DeepView
deepview-kernel: DeepView, smooth
guided: Guided
pca: PCA
tsvd: TSVD
kpca: KPCA
spca: SPCA
isomap: Isomap
lle: LLE
vae: VAE
umap: UMAP
blobs: Six blobs
logistic: logistic regression
svm: SVM
forest: random forest
mlp: neural network
tree: decision tree
knn: nearest neighbors
twonn: TwoNN
mle: MLE
adaptive: MLE, adaptive
deepview-shown: DeepView, transductive
ilamp: DBM, iLAMP
rbf: DBM, RBF
darksight: DarkSight-style
anchors: Class anchors
gap: boundary distance
crumpling: curvature
crumpling over deepview: curvature relative to DeepView
sample distance over deepview: sample distance relative to DeepView
boundary reached: boundary coverage
most boundary reached: highest boundary coverage
smoothness ranked: smoothness concordance
tree parts: tree zone components
true tree parts: true tree zone components
share kept: fraction retained
lead of deepview: DeepView minus method
share at two: fraction at dimension 2
by edges: edge AUC
by samples: sample AUC
lead of edges: edge AUC minus sample AUC
rival: runner-up adjacency
hidden doubt: hidden uncertainty
error auc: error AUC
chance rival: chance runner-up adjacency
model error auc: model error AUC
scattered found: recall, scattered
systematic found: recall, systematic
free amounts: free parameters
likeness to lle: Procrustes similarity to LLE
across stand-ins: across surrogates
across samples: across subsamples
fashion: Fashion-MNIST
banking77: Banking77
