# Does a map read as two dimensions when less or more of the variance must be held?
chapter: pixels
fixed: {datasets: [blobs10]}
grid: {threshold: [0.9, 0.95, 0.99]}
