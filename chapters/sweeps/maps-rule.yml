# Does it under the authors' later rule, which counts the axes that each hold 1% of the variance?
chapter: pixels
fixed: {datasets: [blobs10]}
grid: {rule: [cumulative, share]}
