"""The kernel language: decorators, tracing, builtins and launching."""

from rooftile.language import operators as operators  # gives run-time values their operators
