"""The kernels that a graph's own arithmetic becomes. They know no size, and nothing of torch."""
