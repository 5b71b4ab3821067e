"""Places between the nodes: a row follows the linear maps of the nodes around its best one."""

import math
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace, device, is_cupy_array
from numpy.typing import NDArray

from armillary.kernels.compiler import inner, lean, plain_array
from armillary.kernels.energies import Loaded, Noise, PackedBlock, RowGroup, gather
from armillary.kernels.mixture import Floats, Mixture
from armillary.kernels.portable import floats_beside, tile_rows
from armillary.kernels.simd import (
    LANES,
    Lanes,
    aligned_zeros,
    load,
    minimum,
    sqrt,
    store,
    vector,
    where,
)
from armillary.kernels.special import exp, log, normal_cdf
from armillary.parallel.block import Block
from armillary.parallel.gpu import to_host, turn_on_device

TINY = 1e-20  # added to ridges and widths, which are 0 where nodes coincide


class Charts(NamedTuple):
    """A linear map J at each node, from steps along the surface to changes in the values."""

    places: Floats  # (node, axis)
    candidates: NDArray[np.int32]  # (node, candidate): the node itself first; −1 fills up
    tangents: NDArray[np.float32]  # (node, 2, feature)
    ridge: Floats  # (node,)
    reach: Floats  # (node,) the longest step
    width: Floats  # (node,) a candidate weighs exp(−its extra squared distance / width)
    frames: Any = None  # (node, 2, axis): the directions of the steps; by default a plane's axes
    offsets: Any = None  # (node, candidate, axis): the way to each candidate; by default straight


def local_places(block: Block, mixture: Mixture, node: Any, charts: Charts) -> Floats:
    """Average the candidates' ridge steps (J P Jᵀ + λ)⁻¹ J P (t − y). NaN where `node` is −1.

    P holds a row's precisions, scaled to a mean of 1, so that rows with missing values or large
    errors do not gather on the nodes. A limit adds the slope and curvature of its log-probability.
    """
    if isinstance(block.values, np.ndarray):
        return _tuned(block, mixture, node, _completed(charts))
    with turn_on_device(block.values):
        return _portable(block, mixture, node, charts)


def _completed(charts: Charts) -> Charts:
    places = charts.places
    if charts.frames is None:
        charts = charts._replace(frames=np.broadcast_to(np.eye(2), (len(places), 2, 2)))
    if charts.offsets is None:
        charts = charts._replace(offsets=places[charts.candidates] - places[:, None])
    return charts._replace(ridge=charts.ridge + TINY, width=charts.width + TINY)


def _tuned(block: Block, mixture: Mixture, node: Any, charts: Charts) -> Floats:
    """Sort the rows by their nodes, and give each SIMD lane one row of the same node."""
    keys = (node + 1).astype(np.min_scalar_type(len(charts.places)))  # short keys sort by radix
    places = np.full((charts.places.shape[1], len(block)), np.nan)
    kinds = np.float64, np.int32, *[np.float32] * 6
    place_groups(
        PackedBlock.of(replace(block, weights=None)),
        Noise.of(replace(mixture, tangents=None, alpha=1.0)),
        RowGroup.allocate(block.values.shape[1]),
        keys.argsort(kind="stable"),
        np.bincount(keys, minlength=len(charts.places) + 1).cumsum(),
        plain_array(mixture.nodes, np.float32),
        Charts(*map(plain_array, charts, kinds)),
        aligned_zeros((charts.candidates.shape[1], 3, LANES), np.float32),
        aligned_zeros((LANES,), np.float32),
        places,
    )
    return places.T


@lean
def place_groups(
    rows: PackedBlock,
    noise: Noise,
    group: RowGroup,
    order: Any,
    bounds: Any,
    nodes: Any,
    charts: Charts,
    steps: Any,
    shift: Any,
    out: Any,
) -> None:
    """The rows of node k are `order[bounds[k] : bounds[k + 1]]`."""
    for home in range(len(nodes)):
        near, end = charts.candidates[home], bounds[home + 1]
        for first in range(bounds[home], end, LANES):
            for lane in range(LANES):
                group.rows[lane] = order[min(first + lane, end - 1)]
            loaded, total = gather(rows, noise, group), vector(0)
            for d in range(nodes.shape[1]):
                total += load(group.precision[d]) + load(group.side[d]) * load(group.side[d])
            gain, least, count = nodes.shape[1] / total, vector(np.inf), 0
            while count < len(near) and near[count] >= 0:
                _step(group, loaded, gain, nodes, charts, home, near[count], steps[count])
                least = minimum(least, load(steps[count, 2]))
                count += 1

            total = vector(0)
            for c in range(count):
                store(steps[c, 2], exp((least - load(steps[c, 2])) / charts.width[home]))
                total += load(steps[c, 2])
            for axis in range(len(out)):
                mean = vector(0)
                for c in range(count):
                    frame = charts.frames[near[c]]
                    step = load(steps[c, 0]) * frame[0, axis] + load(steps[c, 1]) * frame[1, axis]
                    mean += load(steps[c, 2]) * (step + charts.offsets[home, c, axis])
                store(shift, mean / total)
                for lane in range(LANES):
                    out[axis, group.rows[lane]] = charts.places[home, axis] + shift[lane]


@inner
def _step(
    group: RowGroup,
    loaded: Loaded,
    gain: Lanes,
    nodes: Any,
    charts: Charts,
    home: int,
    node: int,
    out: Any,
) -> None:
    """Write the two parts of the step from `node`, and its energy less a constant of the row."""
    centre, first, second = nodes[node], charts.tangents[node, 0], charts.tangents[node, 1]
    energy = u = v = aa = ab = bb = vector(0)
    for d in range(len(centre)):
        precision, apart = load(group.precision[d]), nodes[home, d] - centre[d]
        pull = precision * (load(group.values[d]) - centre[d])
        # The difference from the home's square, which stays exact for a distant row.
        energy += pull * (apart + apart) - precision * (apart * apart)
        u, v = u + pull * first[d], v + pull * second[d]
        a, b = precision * first[d], precision * second[d]
        aa, ab, bb = aa + a * first[d], ab + a * second[d], bb + b * second[d]
    for d in group.censored[: loaded.n_censored]:
        side = load(group.side[d])
        z = (centre[d] - load(group.values[d])) * side
        mass, slope = normal_cdf(z)
        hazard, violation = slope / mass, minimum(z, 0)
        energy += where(side == 0, 0, violation * violation - 2 * log(mass))
        u, v = u + side * hazard * first[d], v + side * hazard * second[d]
        precision = side * side * where(z < -30, 1, hazard * (hazard + z))  # there it would cancel
        a, b = precision * first[d], precision * second[d]
        aa, ab, bb = aa + a * first[d], ab + a * second[d], bb + b * second[d]

    aa, bb = gain * aa + charts.ridge[node], gain * bb + charts.ridge[node]
    unit = 1 / (aa + bb)  # it keeps the products below within float32
    aa, bb, ab = unit * aa, unit * bb, unit * (gain * ab)
    u, v = unit * (gain * u), unit * (gain * v)
    x, y, determinant = bb * u - ab * v, aa * v - ab * u, aa * bb - ab * ab
    soft = 1 / sqrt(determinant * determinant + (x * x + y * y) / charts.reach[node] ** 2)
    store(out[0], soft * x)
    store(out[1], soft * y)
    store(out[2], gain * energy)


def _upload(mixture: Mixture, like: Any, charts: Charts) -> tuple[Any, Any, Charts]:
    floats = partial(floats_beside, like)
    return floats(mixture.nodes), floats(mixture.variance), Charts(*map(floats, _completed(charts)))


def _portable(block: Block, mixture: Mixture, node: Any, charts: Charts) -> Floats:
    """The same in float64, for any array library. A GPU uses this form."""
    xp, on = array_namespace(block.values), device(block.values)
    special = import_module(
        "cupyx.scipy.special" if is_cupy_array(block.values) else "scipy.special"
    )
    floats = partial(floats_beside, block.values)

    def at(table: Any, index: Any) -> Any:
        lines = xp.take(table, xp.asarray(np.maximum(index, 0).ravel(), device=on), axis=0)
        return xp.reshape(lines, (*index.shape, *table.shape[1:]))

    nodes, own_variance, tables = mixture.uploaded(_upload, block.values, charts)
    places = np.full((len(block), charts.places.shape[1]), np.nan)
    step = tile_rows(block, 4 * charts.candidates.shape[1] * block.values.shape[1])
    for start in range(0, len(block), step):
        span = slice(start, min(start + step, len(block)))
        rows, home = block[span], node[span]
        near, values = charts.candidates[home], floats(rows.values)[:, None, :]
        noise = 0.0 if rows.errors is None else floats(rows.errors)[:, None, :] ** 2
        variance = own_variance + mixture.error_gain * noise
        precision = xp.where(xp.isnan(values), 0.0, 1 / variance)
        gain = values.shape[2] / (xp.sum(precision, axis=2) + TINY**2)
        diff = xp.where(xp.isnan(values), 0.0, values - at(nodes, near))
        pull, energy = precision * diff, precision * diff * diff
        if rows.limits is not None:
            side = floats(rows.limits)[:, None, :] * xp.sqrt(precision)
            z = -side * diff
            hazard = math.sqrt(2 / math.pi) / floats(special.erfcx(-z / math.sqrt(2)))
            energy = xp.where(side == 0, energy, -2 * floats(special.log_ndtr(z)))
            pull = xp.where(side == 0, pull, side * hazard)
            precision = precision * xp.where((side == 0) | (z < -30), 1.0, hazard * (hazard + z))

        first, second = xp.unstack(at(tables.tangents, near), axis=2)
        pairs = (first, first), (first, second), (second, second)
        aa, ab, bb = (gain * xp.sum(precision * a * b, axis=2) for a, b in pairs)
        u, v = (gain * xp.sum(pull * tangent, axis=2) for tangent in (first, second))
        aa, bb = aa + at(tables.ridge, near), bb + at(tables.ridge, near)
        x, y = bb * u - ab * v, aa * v - ab * u
        soft = 1 / xp.sqrt((aa * bb - ab * ab) ** 2 + (x * x + y * y) / at(tables.reach, near) ** 2)
        steps = xp.stack([soft * x, soft * y], axis=2)[..., None] * at(tables.frames, near)
        shifts = at(tables.offsets, home) + xp.sum(steps, axis=2)

        energy = xp.where(floats(near) < 0, math.inf, gain * xp.sum(energy, axis=2))
        extra = energy - xp.min(energy, axis=1, keepdims=True)
        weights = xp.exp(-extra / at(tables.width, home)[:, None])[..., None]
        shift = to_host(xp.sum(weights * shifts, axis=1) / xp.sum(weights, axis=1))
        places[span] = np.where(home[:, None] < 0, np.nan, charts.places[home] + shift)
    return places
