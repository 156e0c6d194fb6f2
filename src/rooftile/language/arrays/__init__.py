"""Small arrays: NumPy's arrays of up to 16 elements, as values in a kernel."""
