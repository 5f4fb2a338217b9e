# Do the conclusions depend on the number of k-means groups? The paper has 3 for Iris.
chapter: audit
fixed: {datasets: [iris], methods: [pca, isomap], trials: 1, lambdas: [0.0, 2.5, 5.0]}
grid: {n_groups: [2, 3, 5]}
