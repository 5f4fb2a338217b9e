"""Neural networks and their training. Every module except `numpy_network` imports torch."""
