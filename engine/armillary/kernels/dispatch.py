"""The three kernels. NumPy blocks take the tuned form, and all others the portable one."""

from typing import Any

import numpy as np

from armillary.catalogue.block import Block
from armillary.kernels import placing, portable, summing
from armillary.kernels.mixture import Mixture, Nearest, Posterior, Sums


def sum_rows(block: Block, mixture: Mixture, *, hard: bool = False) -> Sums:
    """Share each row among the nodes by its responsibilities, or if `hard` give it to the best."""
    return (summing if _tuned(block) else portable).sum_rows(block, mixture, hard)


def nearest(block: Block, mixture: Mixture) -> Nearest:
    """Find each row's best two nodes. The first is exact to the precision of the block."""
    return (placing if _tuned(block) else portable).nearest(block, mixture)


def posterior(block: Block, mixture: Mixture, table: Any, *, fill: bool = False) -> Posterior:
    """Find each row's mode, its log-density and its posterior mean of a (node, column) `table`."""
    return (placing if _tuned(block) else portable).posterior(block, mixture, table, fill)


def _tuned(block: Block) -> bool:
    return isinstance(block.values, np.ndarray) and len(block) > 0
