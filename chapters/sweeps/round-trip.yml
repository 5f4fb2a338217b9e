# A first sweep: twelve runs that share two trained networks.
chapter: round-trip
fixed: {datasets: [blobs10], methods: [sdbm]}
grid: {n_neighbors: [30, 60, 120], threshold: [0.9, 0.95], seed: [0, 1]}
