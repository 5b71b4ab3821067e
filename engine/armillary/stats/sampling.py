"""Uniform random samples of rows, by bottom-k hashing.

A row's key is a hash of its position and the seed, and the sample is the rows with the lowest
keys. It is therefore shuffled, and depends on neither the workers nor the sizes of the blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from armillary.parallel.block import Block
from armillary.parallel.gpu import HostView

Keys = NDArray[np.uint64]
Rows = Any  # a Block, an array, or a tuple of those with equally many rows

MAX_KEY = 2**64 - 1
_ROUNDS = (0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31)
_TILE_ROWS = 2**14  # so that all rounds of the hash work in the cache


def keys_of(first_row: int, n_rows: int, seed: int) -> Keys:
    """The keys of consecutive rows. The hash, SplitMix64, never gives two rows the same key."""
    start = (int(first_row) + (seed + 1) * 0xD1342543DE82EF95) % 2**63
    keys = np.arange(start, start + n_rows, dtype=np.uint64)
    for at in range(0, n_rows, _TILE_ROWS):
        tile = keys[at : at + _TILE_ROWS]
        for factor, shift in _ROUNDS:
            tile *= np.uint64(factor)
            tile ^= tile >> np.uint64(shift)
    return keys


def lowest(keys: Keys, count: int) -> tuple[NDArray[np.intp], int]:
    """The positions of the `count` lowest keys, and a cutoff that only those keys are below."""
    if count >= len(keys):
        return np.arange(len(keys)), MAX_KEY + 1
    cutoff = np.partition(keys, count)[count]
    return np.flatnonzero(keys < cutoff), int(cutoff)


def cutoff_for(count: int, among: int) -> int:
    """A key that at least `count` of so many rows are below, except with a chance of 1e-15."""
    return min(int((count + 8 * count**0.5 + 40) / among * 2**64), MAX_KEY)


@dataclass(frozen=True)
class KeyedSample:
    """Candidates for a sample of `size` rows. Adding those of many blocks takes bounded memory."""

    size: int
    cutoff: int  # rows with this key or a higher one may have been dropped too early
    keys: tuple[Keys, ...]
    parts: tuple[Rows, ...]

    @classmethod
    def of(cls, size: int, keys: Keys, rows: Rows, among: Any = None) -> Self:
        """The candidates of one block. `among` gives the positions of the eligible rows."""
        is_all = among is None or len(among) == len(keys)
        best = lowest(keys, size)[0] if is_all else among[lowest(keys[among], size)[0]]
        return cls(size, MAX_KEY + 1, (keys[best],), (taken(rows, best),))

    def __add__(self, other: Self) -> Self:
        cutoff = min(self.cutoff, other.cutoff)
        both = type(self)(self.size, cutoff, self.keys + other.keys, self.parts + other.parts)
        if sum(map(len, both.keys)) <= 3 * self.size:
            return both
        keys, best = both._best()
        return type(self)(self.size, cutoff, (keys[best],), (taken(_joined(both.parts), best),))

    def winners(self) -> Rows:
        """The sample, in order of key. It is short if there were too few candidates."""
        keys, best = self._best()
        return taken(_joined(self.parts), best[keys[best].argsort()])

    def _best(self) -> tuple[Keys, NDArray[np.intp]]:
        keys = np.concatenate(self.keys)
        best = lowest(keys, self.size)[0]
        return keys, best[keys[best] <= np.uint64(self.cutoff - 1)]


def taken(rows: Rows, positions: NDArray[np.intp]) -> Rows:
    """Some of the rows, in host memory. `take` is several times faster than indexing."""
    if isinstance(rows, Block):
        return rows.converted(lambda array: taken(array, positions))
    if isinstance(rows, tuple):
        return tuple(taken(part, positions) for part in rows)
    if isinstance(rows, HostView):
        return rows[positions]
    if rows.flags.c_contiguous:
        return rows.take(positions, 0)
    return rows.T.take(positions, -1).T if rows.flags.f_contiguous else rows[positions]


def _joined(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], tuple):
        return tuple(map(_joined, zip(*parts, strict=True)))
    return parts[0].concatenate(parts) if isinstance(parts[0], Block) else np.concatenate(parts)
