"""Kernels: binding their arguments, tracing them, and launching their code."""
