"""The fused kernels for GPUs, in the subset of Python that CuPy compiles."""
