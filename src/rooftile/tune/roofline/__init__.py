"""A device's measured ceilings, and the least time that they allow."""
