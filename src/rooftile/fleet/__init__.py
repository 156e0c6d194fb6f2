"""Tuning ahead of time: a file of problems, on this machine or on many."""
