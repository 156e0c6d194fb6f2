"""Rooftile ops."""
