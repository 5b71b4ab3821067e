"""Geometry of the unit sphere: turning it, and Hammer's equal-area map of it."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation as ScipyRotation

from armillary.kernels.compiling import compiled

Triple = tuple[float, float, float]
Rotation = tuple[Triple, Triple, Triple]  # rows: the screen's right, its up, and towards the viewer

HALF_HEIGHT = float(np.sqrt(2))  # of Hammer's ellipse, which is twice as wide


def as_rotation(matrix: NDArray[Any]) -> Rotation:
    right, up, towards = map(tuple, matrix.tolist())
    return right, up, towards


def unit_vectors(longitude: Any, latitude: Any) -> NDArray[np.float64]:
    """(..., 3) from degrees."""
    lon, lat = np.broadcast_arrays(np.radians(longitude), np.radians(latitude))
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


def facing(longitude: float, latitude: float) -> Rotation:
    """Look straight at a place, with north up."""
    towards, right = unit_vectors(longitude, latitude), unit_vectors(longitude + 90, 0)
    return as_rotation(np.array([right, np.cross(towards, right), towards]))


def turned(rotation: Rotation, right: float, up: float) -> Rotation:
    """Roll the near side to the right and upwards, by angles in radians."""
    return as_rotation(ScipyRotation.from_rotvec([-up, right, 0]).as_matrix() @ np.array(rotation))


@compiled
def near_side(x: Any, y: Any, z: Any, rotation: Any) -> tuple[Any, Any]:
    """Orthographic positions of unit vectors; NaN on the far side."""
    across, up = np.empty(len(x), np.float32), np.empty(len(x), np.float32)
    (ax, ay, az), (ux, uy, uz), (tx, ty, tz) = rotation[0], rotation[1], rotation[2]
    for i in range(len(x)):
        position = ax * x[i] + ay * y[i] + az * z[i]
        across[i] = position if tx * x[i] + ty * y[i] + tz * z[i] >= 0 else np.float32(np.nan)
        up[i] = ux * x[i] + uy * y[i] + uz * z[i]
    return across, up


@compiled
def hammer(x: Any, y: Any, z: Any) -> tuple[Any, Any]:
    """Positions of unit vectors on Hammer's map."""
    across, up = np.empty(len(x), np.float32), np.empty(len(x), np.float32)
    one, half, height = np.float32(1), np.float32(0.5), np.float32(HALF_HEIGHT)
    for i in range(len(x)):
        # Half-angle identities give cos(lat) cos(lon/2) and cos(lat) sin(lon/2) with no
        # trigonometry. The smaller follows from their product, which avoids cancellation.
        radius = np.sqrt(x[i] * x[i] + y[i] * y[i])
        larger = np.sqrt(half * radius * (radius + abs(x[i])))
        smaller = half * radius * abs(y[i]) / (larger + np.float32(1e-30))
        cosine, sine = (larger, smaller) if x[i] >= 0 else (smaller, larger)
        scale = height / np.sqrt(one + cosine)
        across[i] = np.copysign((sine + sine) * scale, y[i])
        up[i] = z[i] * scale
    return across, up


def from_hammer(across: NDArray[Any], up: NDArray[Any]) -> NDArray[np.float64]:
    """The unit vectors (..., 3) at places on Hammer's map; NaN outside its ellipse."""
    square = 1 - (across / 4) ** 2 - (up / 2) ** 2
    root = np.sqrt(np.where(square >= 0.5, square, np.nan))
    cosine, sine = 2 * square - 1, root * across / 2
    radius = np.maximum(np.hypot(cosine, sine), 1e-30)
    return np.stack([(cosine**2 - sine**2) / radius, 2 * cosine * sine / radius, root * up], -1)


@cache
def graticule(step: int = 30) -> NDArray[np.float64]:
    """Meridians and parallels, (line, point, 3)."""
    along = np.linspace(-1, 1, 91) * (1 - 1e-6)  # stops short of the seam
    meridians = unit_vectors(np.arange(step - 180, 181, step)[:, None], 90 * along)
    parallels = unit_vectors(180 * along, np.arange(step - 90, 90, step)[:, None])
    return np.concatenate([meridians, parallels])
