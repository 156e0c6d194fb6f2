"""The kernel language: decorators, tracing, builtins and launching."""

from rooftile.language.builtins import operators  # noqa: F401 - it gives values their operators
