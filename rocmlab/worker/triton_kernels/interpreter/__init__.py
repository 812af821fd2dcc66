"""The process that runs kernels in Triton's interpreter. It imports numpy and Triton, and never torch.

The interpreter patches `triton.language` for its whole process, after which nothing there compiles.
"""
