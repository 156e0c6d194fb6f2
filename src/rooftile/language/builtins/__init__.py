"""What a kernel works with: tensors, vectors, math, positions and cooperation."""
