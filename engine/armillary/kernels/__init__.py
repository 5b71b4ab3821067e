"""The compiled inner loops that compare rows with nodes. Models call them through `dispatch`.

Each kernel has three forms: tuned for SIMD processors (`sums`, `projection`), written for any
array library (`portable`), and fused for GPUs (`cuda`).
"""
