# Does it on a coarser grid than the paper's 500 x 500?
chapter: pixels
fixed: {datasets: [blobs10]}
grid: {resolution: [50, 100, 200]}
