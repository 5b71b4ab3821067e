"""The fused kernels for NVIDIA GPUs, compiled by numba for CuPy arrays."""
