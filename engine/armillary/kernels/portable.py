"""The kernels as float64 matrix products on tiles of rows, for any array library.

On a GPU this form handles what the fused kernels cannot. Results are returned to the host.
"""

import math
from collections.abc import Iterator
from functools import partial, reduce
from importlib import import_module
from operator import add
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, is_cupy_array, is_numpy_array

from armillary.kernels.mixture import Floats, Mixture, Nearest, Posterior, Sums
from armillary.parallel.block import Block
from armillary.parallel.gpu import to_host, turn_on_device

# Rows × nodes in a tile: a processor's cache, or enough to keep a GPU busy.
_HOST_TILE, _DEVICE_TILE = 2**17, 2**25
_LARGEST = float(np.finfo(np.float32).max)


def sum_rows(block: Block, mixture: Mixture, hard: bool) -> Sums:
    sums = reduce(add, (tile.sums(hard) for tile in _tiles(block, mixture)))
    return Sums(*(to_host(term) for term in sums.terms()))


def nearest(block: Block, mixture: Mixture) -> Nearest:
    return Nearest(*_join([tile.nearest() for tile in _tiles(block, mixture)]))


def posterior(block: Block, mixture: Mixture, table: Any, fill: bool) -> Posterior:
    table = mixture.uploaded(_upload_table, block.values, table)
    return Posterior(*_join([tile.posterior(table, fill) for tile in _tiles(block, mixture)]))


def responsibilities(block: Block, mixture: Mixture) -> Floats:
    return np.concatenate([to_host(tile._responsibilities()[0]) for tile in _tiles(block, mixture)])


def tile_rows(block: Block, width: int) -> int:
    return max(1, (_HOST_TILE if is_numpy_array(block.values) else _DEVICE_TILE) // width)


def floats_beside(like: Any, array: Any) -> Any:
    """An array as float64, on the device of `like`."""
    xp = array_namespace(like)
    return xp.astype(xp.asarray(array, device=device(like)), xp.float64, copy=False)


def _upload_table(_: Mixture, like: Any, table: Any) -> Any:
    return floats_beside(like, table)


def _join(results: list[Any]) -> list[Any]:
    xp = array_namespace(results[0].node)
    return [to_host(xp.concat(parts)) for parts in zip(*results, strict=True)]


class _Nodes:
    """A mixture's arrays, on the same device as a block."""

    def __init__(self, mixture: Mixture, like: Any) -> None:
        self.positions = floats_beside(like, mixture.nodes)
        self.xp, self.variance = array_namespace(like), self.floats(mixture.variance)
        self.labels = self.xp.arange(len(mixture.nodes), device=device(like))
        self.tangents = [] if mixture.tangents is None else list(mixture.tangents.swapaxes(0, 1))
        self.tangents = [self.floats(tangent) for tangent in self.tangents]

    def floats(self, array: Any) -> Any:
        return floats_beside(self.positions, array)


def _tiles(block: Block, mixture: Mixture) -> Iterator["_Tile"]:
    nodes, width = mixture.uploaded(_Nodes, block.values), block.values.shape[1]
    # A tile also holds a dozen (row, feature) arrays, which must fit in a device's memory.
    width = width // 16 if is_numpy_array(block.values) else 2 * width
    step = tile_rows(block, max(len(mixture.nodes), width))
    for first in range(0, max(len(block), 1), step):
        yield _Tile(block[first : min(first + step, len(block))], mixture, nodes)


class _Tile:
    """A few rows, and their (row, node) energies.

    The part that all nodes share, a row's `norm`, is kept apart. For a distant row it would round
    away the differences between the nodes.
    """

    def __init__(self, block: Block, mixture: Mixture, nodes: _Nodes) -> None:
        xp = nodes.xp
        self.xp, self.nodes, self.excess = xp, nodes, mixture.excess
        values = nodes.floats(block.values)
        zeros = xp.zeros_like(values)
        self.present = nodes.floats(~xp.isnan(values))
        self.values = xp.where(xp.isnan(values), zeros, values)
        errors = zeros if block.errors is None else nodes.floats(block.errors)
        self.noise = mixture.error_gain * xp.where(xp.isnan(values), zeros, errors) ** 2
        self.side = zeros if block.limits is None else nodes.floats(block.limits) * self.present
        self.has_values = xp.any(self.present > 0, axis=1)
        self.weights = nodes.floats(self.has_values)
        if block.weights is not None:
            self.weights = self.weights * nodes.floats(block.weights)

        self.measured = self.present - xp.abs(self.side)
        self.variance = nodes.variance + self.noise
        self.spread = mixture.across * nodes.variance + self.noise
        self.censored = [] if block.limits is None else self._censored_features()
        self.along: list[Any] = []
        self.norm = xp.sum(self.measured * self.values**2 / self.spread, axis=1)
        self.energy = self._energy()

    def _censored_features(self) -> list[int]:
        return np.flatnonzero(to_host(self.xp.sum(self.xp.abs(self.side), axis=0))).tolist()

    def _energy(self) -> Any:
        xp, y = self.xp, self.nodes.positions
        precision = self.measured / self.spread
        pull = precision * self.values
        energy = xp.concat([pull, precision], axis=1) @ xp.concat([-2 * y, y * y], axis=1).T
        if self.nodes.tangents:  # Woodbury's identity, as in `energies.orientation`
            (e1, e2), g = self.nodes.tangents, self.excess
            u1, u2 = (pull @ e.T - precision @ (e * y).T for e in (e1, e2))
            c11, c12, c22 = (g * precision @ e.T for e in (e1 * e1, e1 * e2, e2 * e2))
            determinant = (1 + c11) * (1 + c22) - c12 * c12
            self.along = [
                g * ((1 + c22) * u1 - c12 * u2) / determinant,
                g * ((1 + c11) * u2 - c12 * u1) / determinant,
            ]
            energy = energy + xp.log(determinant) - self.along[0] * u1 - self.along[1] * u2
        for d in self.censored:
            log_mass = self._special("log_ndtr", self._clearance(d))
            energy = energy - 2 * xp.abs(self.side[:, d, None]) * log_mass
        return energy

    def _clearance(self, d: int) -> Any:
        """By how many σ each node satisfies each limit on feature `d`."""
        diff = self.nodes.positions[:, d] - self.values[:, d, None]
        return self.side[:, d, None] * diff / self.xp.sqrt(self.variance[:, d, None])

    def _special(self, name: str, z: Any) -> Any:
        special = import_module("cupyx.scipy.special" if is_cupy_array(z) else "scipy.special")
        return self.nodes.floats(getattr(special, name)(z))

    def _beyond_limit(self, d: int) -> tuple[Any, Any]:
        """The mean of t − y and of (t − y)² given a limit; 0 for other rows."""
        z = self._clearance(d)
        hazard = math.sqrt(2 / math.pi) / self._special("erfcx", -z / math.sqrt(2))  # Φ'(z) / Φ(z)
        sigma = self.side[:, d, None] * self.xp.sqrt(self.variance[:, d, None])
        return sigma * hazard, sigma * sigma * (1 - z * hazard)

    def _responsibilities(self) -> tuple[Any, Any]:
        xp = self.xp
        least = xp.min(self.energy, axis=1, keepdims=True)
        weight = xp.exp(xp.maximum(0.5 * (least - self.energy), -300.0))
        total = xp.sum(weight, axis=1, keepdims=True)
        normaliser = self.norm + xp.sum(self.measured * xp.log(2 * math.pi * self.spread), axis=1)
        log_density = (xp.log(total / weight.shape[1]) - 0.5 * least)[:, 0] - 0.5 * normaliser
        return weight / total, log_density

    def sums(self, hard: bool) -> Sums:
        xp = self.xp
        if hard:
            winners = xp.argmin(self.energy, axis=1, keepdims=True) == self.nodes.labels
            shares, objective = self.nodes.floats(winners), self.norm + xp.min(self.energy, axis=1)
        else:
            shares, objective = self._responsibilities()
        weights = self.weights[:, None]
        shares = shares * weights
        p = self.present * self.nodes.variance / self.variance
        q, noise = (p, 0.0) if hard else (p * p, self.noise)
        values = self.measured * self.values
        total, fine_total = shares.T @ (p * values), shares.T @ (q * values)
        square = xp.sum(weights * q * (values * values - noise), axis=0)
        for d in self.censored:
            y, (shift, spread) = self.nodes.positions[:, d], self._beyond_limit(d)
            limited = shares * xp.abs(self.side[:, d, None])
            total[:, d] += p[:, d] @ (limited * (y + shift))
            fine_total[:, d] += q[:, d] @ (limited * (y + shift))
            square[d] += xp.sum(q[:, d] @ (limited * (y * (y + 2 * shift) + spread)))
        return Sums(
            hits=xp.sum(shares, axis=0),
            weight=shares.T @ p,
            total=total,
            fine_weight=shares.T @ q,
            fine_total=fine_total,
            fine_square=square,
            n_values=xp.sum(weights * self.present),
            objective=xp.sum(self.weights * objective),
        )

    def nearest(self) -> Nearest:
        xp = self.xp
        node = xp.argmin(self.energy, axis=1)
        others = xp.where(node[:, None] == self.nodes.labels, math.inf, self.energy)
        runner_up = xp.argmin(others, axis=1)
        return Nearest(self._labels(node), self._labels(runner_up), self._distance(node))

    def posterior(self, table: Any, fill: bool) -> Posterior:
        xp = self.xp
        node = xp.argmin(self.energy, axis=1)
        shares, log_density = self._responsibilities()
        entropy = -xp.sum(shares * xp.log(shares), axis=1)
        expected = self._expected(shares) if fill else self.values[:, :0]
        columns = (log_density, entropy, shares @ table, expected)
        return Posterior(self._labels(node), self._distance(node), *map(self._floats, columns))

    def _expected(self, shares: Any) -> Any:
        expected = shares @ self.nodes.positions
        for along, tangent in zip(self.along, self.nodes.tangents, strict=True):
            expected += (1 - self.xp.abs(self.side)) * ((shares * along) @ tangent)
        for d in self.censored:
            expected[:, d] += self.xp.sum(shares * self._beyond_limit(d)[0], axis=1)
        return expected

    def _distance(self, node: Any) -> Any:
        xp = self.xp
        diff = self.values - xp.take(self.nodes.positions, node, axis=0)
        precision = self.present / self.variance
        square = xp.sum(xp.where(diff * self.side >= 0, precision * diff * diff, 0.0), axis=1)
        total = xp.where(self.has_values, xp.sum(precision, axis=1), 1.0)
        return self._floats(xp.sqrt(diff.shape[1] * square / total))

    def _labels(self, node: Any) -> Any:
        return self.xp.astype(self.xp.where(self.has_values, node, -1), self.xp.int32)

    def _floats(self, column: Any) -> Any:
        has_values = self.has_values if column.ndim == 1 else self.has_values[:, None]
        column = self.xp.clip(column, -_LARGEST, _LARGEST)
        return self.xp.astype(self.xp.where(has_values, column, math.nan), self.xp.float32)


_TINY = 1e-300


def closest_in_fans(block: Block, mixture: Mixture, node: Any, fans: Any) -> tuple[Any, Floats]:
    """Each row's best face, as its (row, 2) far corners and their barycentric weights.

    `fans` is (node, face, 2). A limit counts only where the node violates it.
    """
    xp, where = array_namespace(block.values), device(block.values)
    floats = partial(floats_beside, block.values)
    nodes, variance, *sides = mixture.uploaded(_upload_fans, block.values, fans)
    faces, shares = np.zeros(len(block), np.intp), np.zeros((len(block), 2))
    step = tile_rows(block, fans.shape[1] * block.values.shape[1])
    with turn_on_device(block.values):
        for first in range(0, len(block), step):
            span = slice(first, min(first + step, len(block)))
            rows, home = block[span], xp.asarray(node[span], device=where)
            diff = floats(rows.values) - xp.take(nodes, home, axis=0)
            counts = ~xp.isnan(diff) if rows.limits is None else diff * floats(rows.limits) >= 0
            noise = 0.0 if rows.errors is None else mixture.error_gain * floats(rows.errors) ** 2
            precision = xp.where(counts, 1 / (variance + noise), 0.0)[:, None, :]
            a, b = (xp.take(side, home, axis=0) for side in sides)
            found = closest_on_faces(xp, xp.where(counts, diff, 0.0)[:, None, :], precision, a, b)
            faces[span], shares[span, 0], shares[span, 1] = map(to_host, found)
    return fans[node, faces], shares


def _upload_fans(mixture: Mixture, like: Any, fans: Any) -> list[Any]:
    sides = (mixture.nodes[fans[..., i]] - mixture.nodes[:, None] for i in (0, 1))
    return [floats_beside(like, table) for table in (mixture.nodes, mixture.variance, *sides)]


def closest_on_faces(xp: Any, diff: Any, precision: Any, a: Any, b: Any) -> tuple[Any, Any, Any]:
    """Minimise |diff − ua − vb|² over u, v ≥ 0, u + v ≤ 1: inside, or on one of three edges."""
    pa, pb = precision * a, precision * b
    aa, ab, bb, ga, gb = (
        xp.vecdot(*pair) for pair in ((pa, a), (pa, b), (pb, b), (pa, diff), (pb, diff))
    )

    def along(reach: Any, square: Any) -> Any:
        square = xp.maximum(square, _TINY)
        return xp.minimum(xp.maximum(reach, 0.0), square) / square

    determinant, zero = aa * bb - ab * ab, xp.zeros_like(aa)
    u, v = ga * bb - gb * ab, gb * aa - ga * ab
    inside = (u >= 0) & (v >= 0) & (u + v <= determinant) & (determinant > 0)
    scale = xp.where(inside, 1 / xp.maximum(determinant, _TINY), 0.0)
    far = along(gb - ga + aa - ab, aa - 2 * ab + bb)
    u = xp.stack([u * scale, along(ga, aa), zero, 1 - far])
    v = xp.stack([v * scale, zero, along(gb, bb), far])
    change = u * (u * aa + 2 * v * ab - 2 * ga) + v * (v * bb - 2 * gb)

    u, v, change = (xp.concat(xp.unstack(table), axis=1) for table in (u, v, change))
    best = xp.argmin(change, axis=1, keepdims=True)
    u, v = (xp.take_along_axis(table, best, axis=1)[:, 0] for table in (u, v))
    return best[:, 0] % aa.shape[1], u, v
