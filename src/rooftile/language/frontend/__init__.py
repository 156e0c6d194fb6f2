"""Runs a user's Python in a trace: decorators, annotations, helpers and Python's own functions."""
