"""The entry points of the kernels. Each picks the form that suits the block's device."""

from importlib import import_module
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array

from armillary.kernels import portable, projection, sums
from armillary.kernels.mixture import Mixture, Nearest, Posterior, Sums
from armillary.parallel.block import Block
from armillary.parallel.gpu import turn_on_device

MAX_FUSED_FEATURES = 64  # a GPU thread holds its row in registers
# Below this log-density, float32 rounds a row's responsibilities by more than about 1%.
MIN_FLOAT32_LOG_DENSITY = -1e5


def sum_rows(block: Block, mixture: Mixture, *, hard: bool = False) -> Sums:
    """Share each row among the nodes by its responsibilities, or if `hard` give it to the best."""
    with turn_on_device(block.values):
        return _implementation(block, sums).sum_rows(block, mixture, hard)


def nearest(block: Block, mixture: Mixture) -> Nearest:
    """Find each row's best two nodes. The first is exact to the precision of the block."""
    with turn_on_device(block.values):
        return _implementation(block, projection).nearest(block, mixture)


def place(block: Block, mixture: Mixture) -> tuple[Any, Any]:
    """Find each row's best node and its distance, as `nearest` does but faster."""
    if _implementation(block, projection) is projection:
        return projection.place(block, mixture)
    return nearest(block, mixture)[::2]


def posterior(block: Block, mixture: Mixture, table: Any, *, fill: bool = False) -> Posterior:
    """Find each row's mode, its log-density and its posterior mean of a (node, column) `table`."""
    module = _implementation(block, projection)
    with turn_on_device(block.values):
        found: Posterior = module.posterior(block, mixture, table, fill)
    # In float32 all nodes are equally far from a distant row, so it is projected again in float64.
    far = np.flatnonzero(found.log_density < MIN_FLOAT32_LOG_DENSITY)
    if len(far) and module is not portable:
        with turn_on_device(block.values):
            exact = portable.posterior(block[far], mixture, table, fill)
        exact = exact._replace(log_density=found.log_density[far])  # keep it safe to sum
        for column, corrected in zip(found, exact, strict=True):
            column[far] = corrected
    return found


def _implementation(block: Block, tuned: Any) -> Any:
    if len(block) and isinstance(block.values, np.ndarray):
        return tuned
    if len(block) and is_cupy_array(block.values) and block.values.shape[1] <= MAX_FUSED_FEATURES:
        return import_module("armillary.kernels.cuda.fused")
    return portable
