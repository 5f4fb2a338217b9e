# Does it with other embeddings and networks?
chapter: pixels
fixed: {datasets: [blobs10]}
grid: {seed: [0, 1, 2]}
