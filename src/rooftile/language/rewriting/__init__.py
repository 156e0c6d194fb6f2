"""Finds a function's source, and rewrites its control flow into calls."""
