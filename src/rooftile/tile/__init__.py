"""Rooftile tile."""
