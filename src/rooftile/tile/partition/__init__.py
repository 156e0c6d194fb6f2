"""Spaces and the levels that cut them."""
