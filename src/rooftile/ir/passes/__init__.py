"""Passes over the IR. `pipeline` gives their order."""
