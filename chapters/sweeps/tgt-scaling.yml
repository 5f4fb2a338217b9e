# Do the conclusions depend on how the features are scaled? The paper leaves Wine raw.
chapter: audit
fixed: {datasets: [wine], methods: [pca, isomap], trials: 1, lambdas: [0.0, 2.5, 5.0]}
grid: {scaling: [raw, minmax, standard]}
