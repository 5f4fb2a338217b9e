# Does a map read as two dimensions with fewer or more neighbours than the paper's 120?
chapter: pixels
fixed: {datasets: [blobs10]}
grid: {n_neighbors: [30, 120, 240]}
