"""Rooftile tune."""
