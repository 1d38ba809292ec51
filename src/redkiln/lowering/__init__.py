"""From the graph to kernels."""
