"""Races the candidates, keeps the result, and chooses the config for a call."""
