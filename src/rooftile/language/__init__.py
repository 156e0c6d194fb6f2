"""The kernel language: decorators, tracing, builtins and launching."""
