"""Projections from the rows' coordinates to the screen, shared by pictures, lassos and clicks."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.spatial.transform import Rotation as ScipyRotation

from armillary.analysis.embeddings import HALF_HEIGHT, hammer
from armillary.kernels.compiler import compiled, plain_array

Triple = tuple[float, float, float]
Rotation = tuple[Triple, Triple, Triple]  # rows: the screen's right, its up, and towards the viewer


def as_rotation(matrix: NDArray[Any]) -> Rotation:
    right, up, towards = map(tuple, matrix.tolist())
    return right, up, towards


def unit_vectors(longitude: Any, latitude: Any) -> NDArray[np.float64]:
    """Unit vectors (..., 3) from angles in degrees."""
    lon, lat = np.broadcast_arrays(np.radians(longitude), np.radians(latitude))
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


def angles_of(vectors: NDArray[Any]) -> NDArray[np.float64]:
    """The longitude and latitude (..., 2) of vectors, in degrees."""
    x, y, z = np.moveaxis(vectors, -1, 0)
    return np.degrees(np.stack([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))], axis=-1))


def facing(longitude: float, latitude: float) -> Rotation:
    """The rotation that centres a longitude and latitude, with north up."""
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
def equal_area(ra: Any, dec: Any, centre_ra: float, centre_dec: float, stretch: float) -> Any:
    """Lambert's azimuthal projection, in degrees with east to the left. `stretch` 2 is Hammer's."""

    def sine(angle: float) -> float:
        """For angles up to ±π/2, within 1e-11. Unlike a call to `sin`, this series vectorises."""
        total = 1.0
        for power in range(14, 0, -2):
            total = 1 - total * (angle * angle * (1 / (power * (power + 1))))
        return angle * total

    across, up = np.empty(len(ra), np.float32), np.empty(len(ra), np.float32)
    tilt_sine, tilt_cosine = np.sin(np.radians(centre_dec)), np.cos(np.radians(centre_dec))
    for i in range(len(ra)):
        turns, latitude = (ra[i] - centre_ra) * (1 / 360), np.radians(dec[i])
        half = (turns - np.rint(turns)) * (np.pi / stretch)  # of the longitude from the centre
        half_sine, north, radius = sine(half), sine(latitude), sine(np.pi / 2 - abs(latitude))
        east = radius * 2 * half_sine * sine(np.pi / 2 - abs(half))
        near = radius * (1 - 2 * half_sine * half_sine)
        scale = np.degrees(np.sqrt(2 / (1 + tilt_sine * north + tilt_cosine * near)))
        across[i] = -stretch * scale * east
        up[i] = scale * (tilt_cosine * north - tilt_sine * near)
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


# Names under which a table holds what is not a column of its catalogue.
MAP_AXES = ("map:x", "map:y", "map:z")
NODE = "map:node"
FEATURE = "feature:"  # before a feature's name: its values as the model sees them
BOUNDED = "bounded:"  # before a column or expression: its values, with each limit at its bound

Positions = tuple[NDArray[Any], NDArray[Any]]
Bounds = tuple[float, float]
Vector = tuple[float, ...]


@dataclass(frozen=True)
class Window:
    """A rectangle of a space, cut into pixels. The first row of pixels is the lowest."""

    x: Bounds
    y: Bounds
    width: int
    height: int

    @classmethod
    def around(cls, x: Bounds, y: Bounds, width: int, height: int, margin: float = 0.02) -> Self:
        """A window that contains these ranges, with the same scale on both axes."""
        step = (0.5 + margin) * max((x[1] - x[0]) / width, (y[1] - y[0]) / height)
        across, up = sum(x) / 2, sum(y) / 2
        x = across - step * width, across + step * width
        y = up - step * height, up + step * height
        return cls(x, y, width, height)

    @property
    def pixel(self) -> tuple[float, float]:
        return (self.x[1] - self.x[0]) / self.width, (self.y[1] - self.y[0]) / self.height

    def resized(self, width: int, height: int) -> Self:
        """The same centre and size of pixel, on another screen."""
        across, up = sum(self.x) / 2, sum(self.y) / 2
        reach, rise = self.pixel[0] * width / 2, self.pixel[1] * height / 2
        return type(self)((across - reach, across + reach), (up - rise, up + rise), width, height)

    def finer(self, factor: int) -> Self:
        return replace(self, width=self.width * factor, height=self.height * factor)

    def centres(self) -> Positions:
        """The x and y of the centres of all pixels, each (height, width)."""
        across = self.x[0] + (np.arange(self.width) + 0.5) * self.pixel[0]
        up = self.y[0] + (np.arange(self.height) + 0.5) * self.pixel[1]
        x, y = np.meshgrid(across, up, copy=False)
        return x, y


@dataclass(frozen=True)
class Plane:
    """Two columns or expressions, as x and y."""

    columns: tuple[str, str] = MAP_AXES[:2]
    kind: Literal["plane"] = field(default="plane", repr=False)

    def project(self, *values: NDArray[Any]) -> Positions:
        return values[0], values[1]

    def unproject(self, x: NDArray[Any], y: NDArray[Any]) -> NDArray[Any]:
        return np.stack([x, y], axis=-1)


@dataclass(frozen=True)
class Torus:
    """The one copy of a periodic map that lies around `centre`."""

    centre: tuple[float, float]
    period: tuple[float, float]
    kind: Literal["torus"] = field(default="torus", repr=False)
    columns = MAP_AXES[:2]

    def project(self, *values: NDArray[Any]) -> Positions:
        x, y = (
            along - period * np.round((along - centre) / period)
            for along, centre, period in zip(values, self.centre, self.period, strict=True)
        )
        return x, y

    def unproject(self, x: NDArray[Any], y: NDArray[Any]) -> NDArray[Any]:
        places = np.stack([x, y], axis=-1)
        return np.where(2 * abs(places - self.centre) <= self.period, places, np.nan)


@dataclass(frozen=True)
class Globe:
    """The near side of a spherical map."""

    rotation: Rotation
    kind: Literal["globe"] = field(default="globe", repr=False)
    columns = MAP_AXES
    reach = (1.0, 1.0)  # the half axes of its outline

    def project(self, *values: NDArray[Any]) -> Positions:
        return near_side(*_singles(values), np.array(self.rotation, np.float32))

    def unproject(self, x: NDArray[Any], y: NDArray[Any]) -> NDArray[Any]:
        square = 1 - x**2 - y**2
        towards = np.sqrt(np.where(square >= 0, square, np.nan))
        return np.stack([x, y, towards], axis=-1) @ np.array(self.rotation)


@dataclass(frozen=True)
class AllSky:
    """The whole of a spherical map, in Hammer's equal-area projection."""

    kind: Literal["all-sky"] = field(default="all-sky", repr=False)
    columns = MAP_AXES
    reach = (2 * HALF_HEIGHT, HALF_HEIGHT)

    def project(self, *values: NDArray[Any]) -> Positions:
        return hammer(*_singles(values))

    def unproject(self, x: NDArray[Any], y: NDArray[Any]) -> NDArray[Any]:
        return from_hammer(x, y)


@dataclass(frozen=True)
class Shadow:
    """A linear projection of several columns onto a plane, for a 3-D scatter or a tour."""

    columns: tuple[str, ...]
    centre: Vector
    axes: tuple[Vector, Vector]
    fills_gaps: bool = False  # put a missing value at the centre, rather than drop its row
    kind: Literal["shadow"] = field(default="shadow", repr=False)

    def project(self, *values: NDArray[Any]) -> Positions:
        offsets = np.array([v - centre for v, centre in zip(values, self.centre, strict=True)])
        if self.fills_gaps:
            offsets[np.isnan(offsets)] = 0
        x, y = np.array(self.axes, offsets.dtype) @ offsets
        return x, y


@dataclass(frozen=True)
class Sky:
    """Right ascension and declination in degrees, around a `centre`, with equal areas."""

    columns: tuple[str, str]
    centre: tuple[float, float]
    is_whole: bool = False
    kind: Literal["sky"] = field(default="sky", repr=False)
    reach = tuple(np.degrees(AllSky.reach).tolist())  # if it is whole

    def project(self, *values: NDArray[Any]) -> Positions:
        ra, dec = (plain_array(along, np.float64) for along in values)
        return equal_area(ra, dec, *map(float, self.centre), 1.0 + self.is_whole)

    def unproject(self, x: NDArray[Any], y: NDArray[Any]) -> NDArray[Any]:
        east, up = np.radians(-x), np.radians(y)
        if self.is_whole:
            vectors = from_hammer(east, up)
        else:
            square = np.where(np.hypot(east, up) <= 2, east**2 + up**2, np.nan)
            root = np.sqrt(1 - square / 4)
            vectors = np.stack([east * root, up * root, 1 - square / 2], axis=-1)
            vectors = vectors @ np.array(facing(0, self.centre[1]))
        angles = angles_of(vectors)
        angles[..., 0] = (angles[..., 0] + self.centre[0]) % 360
        return angles


MapSpace = Plane | Torus | Globe | AllSky
Space = Annotated[MapSpace | Shadow | Sky, Field(discriminator="kind")]


def _singles(values: tuple[NDArray[Any], ...]) -> list[NDArray[np.float32]]:
    return [np.ascontiguousarray(along, np.float32) for along in values]
