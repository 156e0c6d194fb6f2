"""The kernel language: decorators, tracing, builtins and launching."""

from rooftile.language.arrays import methods  # noqa: F401 - it gives values their operators
