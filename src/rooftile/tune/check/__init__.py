"""Runs candidates where they can do no harm, and compares what they give."""
