"""The pool: a larger sample from the scan, on which a map takes its last step and is scored.

It stands in for full passes, which improve a map by little and would each read the whole table.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from armillary.parallel.block import Block, weights_of
from armillary.parallel.blocks import Blocks, MemoryBlocks
from armillary.stats.sampling import Keys, taken

MAX_POOL_ROWS, MAX_POOL_VALUES = 2**20, 2**25
MIN_BLOCK_ROWS = 2**15  # each block of a long table gives only a few rows, so they are joined


class Pool(NamedTuple):
    blocks: Blocks[Block]  # scaled
    weight: float


def share_of(n_rows: int, width: int) -> float:
    """Return the share of a table's rows that its pool holds."""
    return min(min(MAX_POOL_ROWS, MAX_POOL_VALUES // width) / max(n_rows, 1), 1.0)


def rows_of(block: Block, usable: np.ndarray, keys: Keys, share: float) -> Block:
    """Return a block's part of the pool, on the host. `keys` are those of its `usable` rows."""
    rows = usable if share == 1 else usable[keys < np.uint64(share * 2**64)]
    return block[:] if len(rows) == len(block) else taken(block, rows)


def pool_of(
    parts: Sequence[Block], prepare: Callable[[Block], Block], sample: Block, min_rows: float
) -> Pool | None:
    """Return the pool, or the sample if that is larger, or None if both are too small.

    Unequal weights count by Kish's effective number of rows, (Σw)² / Σw².
    """
    sizes = tuple(map(len, parts))
    blocks: Blocks[Block] = MemoryBlocks(parts, sizes)
    if sum(sizes) <= len(sample):
        parts, blocks = [sample], MemoryBlocks.split(sample)
    else:
        count = MIN_BLOCK_ROWS * len(parts) // sum(sizes)
        blocks = (blocks.joined(Block.concatenate, count) if count > 1 else blocks).map(prepare)
    weights = np.concatenate([*map(weights_of, parts)])
    shares = weights / weights.sum()
    return Pool(blocks, float(weights.sum())) if min_rows * (shares @ shares) <= 1 else None
