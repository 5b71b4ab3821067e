"""An exact search for the two nearest positions on the sky within a radius."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

Floats = NDArray[np.float64]

ROUNDING = 3e-6  # bounds the error of a unit vector that was computed in float32
CUBE_RADII = 4  # the side of a cube; at least 2, so that a ball meets only its corners' cubes
BITS_PER_ROW, MAX_BITS_LOG2 = 64, 28
HASH_FACTORS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D], np.uint32)


class Neighbours(NamedTuple):
    """The positions that have a neighbour within the radius."""

    rows: NDArray[np.intp]
    nearest: NDArray[np.intp]  # a row of the index
    separation: Floats  # in degrees
    has_second: NDArray[np.bool_]  # whether another lies within the radius too


class SkyIndex:
    """Positions in degrees, as unit vectors in a k-d tree. Those with a NaN are never found.

    In a large catalogue most rows have no neighbour. A table of bits rules those out ten times
    faster than the tree: space is cut into cubes, and each cube near a position sets one bit.
    """

    def __init__(self, ra: Floats, dec: Floats, radius: float) -> None:
        self.rows = np.flatnonzero(np.isfinite(ra + dec))
        self.chord = 2 * np.sin(np.radians(radius) / 2) * (1 + 1e-9)  # the radius itself is within
        points = _unit_vectors(ra[self.rows], dec[self.rows], np.float64)
        self.tree = KDTree(points.T, balanced_tree=False)

        reach = self.chord + ROUNDING
        self.scale = float(1 / (CUBE_RADII * reach))
        self.bits_log2 = min(((len(self.rows) + 1) * BITS_PER_ROW).bit_length(), MAX_BITS_LOG2)
        is_near = np.zeros(2**self.bits_log2, bool)
        for corner in product(
            *zip(self._keys(points - reach), self._keys(points + reach), strict=True)
        ):
            is_near[self._places(corner)] = True
        self.bits = np.packbits(is_near, bitorder="little")

    @np.errstate(invalid="ignore")
    def neighbours(self, ra: Floats, dec: Floats) -> Neighbours:
        places = self._places(self._keys(_unit_vectors(ra, dec, np.float32)))
        rows = np.flatnonzero(self.bits.take(places >> 3) >> (places & 7) & 1)
        rows = rows[np.isfinite(ra[rows] + dec[rows])]
        rows = rows[np.argsort(dec[rows])]  # consecutive searches then share the tree's top
        points = _unit_vectors(ra[rows], dec[rows], np.float64)
        chords, found = self.tree.query(points.T, 2, distance_upper_bound=self.chord)
        has_first, has_second = np.isfinite(chords).T
        return Neighbours(
            rows[has_first],
            self.rows[found[has_first, 0]],
            np.degrees(2 * np.arcsin(chords[has_first, 0] / 2)),
            has_second[has_first],
        )

    def _keys(self, points: Any) -> NDArray[np.uint32]:
        """A hash of each cube's number along each axis."""
        cubes = np.floor(points * self.scale).astype(np.int32)
        return cubes.view(np.uint32) * HASH_FACTORS[:, None]

    def _places(self, keys: Any) -> NDArray[np.uint32]:
        return (keys[0] + keys[1] + keys[2]) >> (32 - self.bits_log2)


def _unit_vectors(ra: Floats, dec: Floats, dtype: type) -> NDArray[Any]:
    """An (axis, row) array."""
    ra, dec = ((angle * (np.pi / 180)).astype(dtype, copy=False) for angle in (ra, dec))
    across = np.cos(dec)
    return np.stack([across * np.cos(ra), across * np.sin(ra), np.sin(dec)])
