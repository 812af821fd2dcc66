"""Triton launches as work that is watched and judged. docs/reference/triton.md describes the method."""
