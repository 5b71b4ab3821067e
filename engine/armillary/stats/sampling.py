"""Uniform samples. Each row's position and the seed give it a ticket, and the lowest tickets win.

So a sample is shuffled, and depends on neither the workers nor the bounds of the blocks.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from armillary.parallel.block import Block

Keys = NDArray[np.uint64]

MAX_KEY = 2**64 - 1


def keys_of(first_row: int, n_rows: int, seed: int) -> Keys:
    """SplitMix64, which maps distinct rows to distinct tickets."""
    start = (first_row + (seed + 1) * 0xD1342543DE82EF95) % 2**63
    tickets = np.arange(start, start + n_rows, dtype=np.uint64)
    for factor, shift in (
        (0x9E3779B97F4A7C15, 30),
        (0xBF58476D1CE4E5B9, 27),
        (0x94D049BB133111EB, 31),
    ):
        tickets *= np.uint64(factor)
        tickets ^= tickets >> np.uint64(shift)
    return tickets


def lowest(tickets: Keys, count: int) -> tuple[NDArray[np.intp], int]:
    """The places of that many lowest tickets, and a number that only they are below."""
    if count >= len(tickets):
        return np.arange(len(tickets)), MAX_KEY + 1
    cutoff = np.partition(tickets, count)[count]
    return np.flatnonzero(tickets < cutoff), int(cutoff)


def cutoff_for(count: int, among: int) -> int:
    """A ticket that at least `count` of so many rows are below, but for a chance of 1e-15."""
    return min(int((count + 8 * count**0.5 + 40) / among * 2**64), MAX_KEY)


@dataclass(frozen=True)
class KeyedSample:
    """Rows with their tickets, among them all below `cutoff`. Blocks add, within bounded memory."""

    size: int  # of the sample that is wanted
    cutoff: int
    tickets: tuple[Keys, ...]
    blocks: tuple[Block, ...]

    def __add__(self, other: Self) -> Self:
        cutoff = min(self.cutoff, other.cutoff)
        both = type(self)(
            self.size, cutoff, self.tickets + other.tickets, self.blocks + other.blocks
        )
        if sum(map(len, both.tickets)) <= 3 * self.size:
            return both
        tickets, block = both._winners()
        return type(self)(self.size, cutoff, (tickets,), (block,))

    def winners(self) -> Block:
        """The sample in order of ticket. It is short if too few rows were entered."""
        return self._winners()[1]

    def _winners(self) -> tuple[Keys, Block]:
        tickets = np.concatenate(self.tickets)
        valid: Any = np.flatnonzero(tickets <= np.uint64(self.cutoff - 1))
        order = valid[np.argsort(tickets[valid])[: self.size]]
        whole = self.blocks[0] if len(self.blocks) == 1 else self.blocks[0].concatenate(self.blocks)
        return tickets[order], taken(whole, order)


def taken(block: Block, rows: NDArray[np.intp]) -> Block:
    """Some rows of a host block. `take` is several times quicker than indexing."""

    def take(array: Any) -> Any:
        if array.flags.c_contiguous:
            return array.take(rows, 0)
        return array.T.take(rows, -1).T if array.flags.f_contiguous else array[rows]

    return block.converted(take)
