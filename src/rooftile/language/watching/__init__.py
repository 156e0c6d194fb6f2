"""What a trace has read of Python's state, and whether that has changed."""
