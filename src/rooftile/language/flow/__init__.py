"""Branches, loops and merges, as IR."""
