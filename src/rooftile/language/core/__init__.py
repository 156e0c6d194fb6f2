"""Run-time values, their types and their arithmetic."""
