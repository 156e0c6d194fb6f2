"""Reverse-mode differentiation of `over` programs.

A backward program runs each unit again, keeps the values that it cannot compute a second time, and
then takes the unit's ops in reverse. Each array has a gradient of the same layout, in which a load
becomes an update and a store a load.
"""
