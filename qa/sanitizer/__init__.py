"""Measures what the checks inside kernels find and flag, on public suites."""
