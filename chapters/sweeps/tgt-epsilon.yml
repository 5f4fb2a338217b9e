# Does the solver stay at fault when a match must be nearer, or may be further? The paper has 0.75 for Iris.
chapter: audit
fixed: {datasets: [iris], methods: [pca, isomap], trials: 1, lambdas: [0.0, 2.5, 5.0]}
grid: {epsilon: [0.25, 0.5, 1.0, 2.0]}
