# Would another weight on the penalty have rescued the published solver?
chapter: audit
fixed: {datasets: [wine], methods: [pca, isomap], trials: 1}
grid: {lambdas: [[0.0], [0.5], [5.0]]}
