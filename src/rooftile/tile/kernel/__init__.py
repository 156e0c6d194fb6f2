"""Regions, views, tiles, stages and accumulators, as a kernel uses them."""
