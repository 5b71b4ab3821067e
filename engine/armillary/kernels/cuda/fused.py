"""The host side of the GPU kernels, which lays out the data and launches the threads."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any, NamedTuple, TypeVar

import numpy as np

from armillary.kernels import portable
from armillary.kernels.cuda import device
from armillary.kernels.cuda.device import WARP, adder
from armillary.kernels.cuda.energies import Form
from armillary.kernels.cuda.runtime import launch, xp
from armillary.kernels.energies import Noise
from armillary.kernels.mixture import Mixture, Nearest, Posterior, Sums
from armillary.kernels.simd import OCTET
from armillary.parallel.block import Block
from armillary.parallel.gpu import to_host

Result = TypeVar("Result")

SLICE_BYTES = 2**30
ADDING_WARPS = 2**13  # enough to fill a large device, whose size must not change the sums' order
ROWS_TOGETHER = 128
_EPSILON = float(np.finfo(np.float32).eps)


def sum_rows(block: Block, mixture: Mixture, hard: bool) -> Sums:
    return reduce(add, _each_slice(block, mixture, lambda rows: rows.sums(hard)))


def nearest(block: Block, mixture: Mixture) -> Nearest:
    return Nearest(*_join(_each_slice(block, mixture, _Slice.nearest)))


def posterior(block: Block, mixture: Mixture, table: Any, fill: bool) -> Posterior:
    if fill or table.shape[1] > device.TABLE_COLUMNS:
        return portable.posterior(block, mixture, table, fill)
    return Posterior(*_join(_each_slice(block, mixture, lambda rows: rows.posterior(table))))


def _each_slice(block: Block, mixture: Mixture, work: Callable[["_Slice"], Result]) -> list[Result]:
    n_nodes, n_features = mixture.nodes.shape
    step = SLICE_BYTES // (8 * n_features + n_nodes // 256 + 100)
    return [work(_Slice(block[at : at + step], mixture)) for at in range(0, len(block), step)]


def _join(results: list[Any]) -> list[Any]:
    return results[0] if len(results) == 1 else [*map(np.concatenate, zip(*results, strict=True))]


def _lines(table: Any, multiple: int = 4) -> Any:
    """A host table as one flat device array, with its last axis padded to such a multiple."""
    width = -(-max(table.shape[-1], 1) // multiple) * multiple
    padded = np.zeros((*table.shape[:-1], width), np.float32)
    padded[..., : table.shape[-1]] = table
    return xp.asarray(padded.reshape(-1))


def _flat(array: Any, kind: type, otherwise: Any) -> Any:
    return otherwise if array is None else xp.ascontiguousarray(array, kind).reshape(-1)


class _Tables(NamedTuple):
    """A map on the device, with its nodes in the order of their patches."""

    nodes: Any
    labels: Any
    centres: Any
    radii: Any
    variance: Any


def _upload_map(mixture: Mixture, _: Any) -> _Tables:
    patches, layers = mixture.patches, mixture.nodes[:, None]
    if mixture.tangents is not None:
        layers = np.concatenate([layers, mixture.tangents], axis=1)
    centres = patches.centres.transpose(0, 2, 1).reshape(-1, layers.shape[2])
    return _Tables(
        _lines(layers[patches.order]),
        xp.asarray(patches.order, np.int32),
        _lines(centres[: len(patches.radii)]),
        xp.asarray(patches.radii),
        xp.asarray(mixture.variance, np.float32),
    )


def _upload_table(mixture: Mixture, _: Any, table: Any) -> Any:
    return _lines(table[mixture.patches.order], device.TABLE_COLUMNS)


class _Slice:
    """Some rows as lines, sorted by their nearest patches, beside the map's tables."""

    def __init__(self, block: Block, mixture: Mixture) -> None:
        self.block, self.mixture = block, mixture
        self.noise = noise = Noise.of(mixture)
        self.tables = tables = mixture.uploaded(_upload_map, block.values)
        n_rows, n_features = block.values.shape
        values = _flat(block.values, np.float32, None)
        has_errors, has_limits = block.errors is not None, block.limits is not None
        plain = noise.uniform and not (has_errors or has_limits or xp.isnan(values.sum()))
        oriented = mixture.tangents is not None
        self.form = form = Form(n_features, plain, has_errors, has_limits, oriented)

        self.rows = xp.empty(n_rows * form.row_layers * form.width, np.float32)
        self.censored = xp.empty(n_rows if has_limits else 1, np.int64)
        self.keys = xp.empty(n_rows, np.uint16 if len(tables.radii) <= 256 else np.int32)
        errors, limits = (
            _flat(block.errors, np.float32, values),
            _flat(block.limits, np.int8, values),
        )
        launch(
            device.preparer(form),
            n_rows,
            ROWS_TOGETHER,
            *(values, errors, limits, tables.variance, noise.error_gain, noise.across),
            *(tables.centres, len(tables.radii), self.rows, self.censored, self.keys),
        )
        self.order = xp.argsort(self.keys)
        common = 1 / float(noise.across * mixture.variance[0]) if plain else 1.0
        self.pairs = self.rows, self.censored, self.order, tables.nodes, common, noise.excess

    def sums(self, hard: bool) -> Sums:
        n_warps, n_words = -(-len(self.mixture.nodes) // WARP), -(-len(self.order) // WARP)
        n_parts = max(min(ADDING_WARPS // n_warps, n_words // 4), 1)
        marks = xp.zeros((n_warps, n_parts, -(-n_words // n_parts)), np.uint32)
        found = self._search(device.HARD if hard else device.SOFT, marks=marks)

        weights, unit = xp.minimum(found[device.N_PRESENT], 1), 1.0
        if self.block.weights is not None:  # brought near 1, since their products are float32
            unit = float(self.block.weights.max()) or 1.0
            weights *= self.block.weights[self.order] / unit
        n_terms = self.form.sum_layers(hard) * self.form.n_features + 1
        parts = xp.zeros((n_parts, n_terms, n_warps * WARP), np.float32)
        launch(
            adder(self.form, hard),
            n_warps * n_parts * WARP,
            WARP,
            *self.pairs,
            *(marks, found, weights, parts),
        )
        n_values, objective = (
            xp.multiply(weights, found[column], dtype=np.float64).sum()
            for column in (device.N_PRESENT, device.LEAST if hard else device.LOG_DENSITY)
        )
        terms = to_host(xp.ones(n_parts) @ parts.reshape(n_parts, -1)).reshape(n_terms, -1)
        by_node = terms.T[self.mixture.patches.order.argsort()]
        return _unpack(by_node, self.mixture, float(n_values), float(objective)) * unit

    def nearest(self) -> Nearest:
        found = self._search(device.NEAREST)
        node, runner_up = (self._labels(found, i) for i in (device.NODE, device.RUNNER_UP))
        columns = Nearest(node, runner_up, self._floats(found, device.DISTANCE))
        # Where float32 cannot tell the two apart, search again at the block's own precision.
        length, further = xp.sqrt(xp.maximum(found[[device.LEAST, device.NEXT_LEAST]], 0))
        length = xp.hypot(length, 0.01) if self.form.has_limits else length
        spread = 2 * xp.sqrt(found[device.NORM]) + (4 + self.form.n_features**0.5) * length
        doubtful = (length + 2 * _EPSILON * spread > further) & (found[device.N_PRESENT] > 0)
        if len(close := self.order[doubtful]):
            exact = portable.nearest(self.block[close], self.mixture)
            for column, corrected in zip(columns, exact, strict=True):
                column[to_host(close)] = corrected
        return columns

    def posterior(self, table: Any) -> Posterior:
        lines = self.mixture.uploaded(_upload_table, self.block.values, table)
        found = self._search(device.POSTERIOR, lines)
        columns = device.DISTANCE, device.LOG_DENSITY, device.ENTROPY
        mean = self._floats(found, slice(device.MEAN, device.MEAN + table.shape[1])).T
        distance, log_density, entropy = (self._floats(found, column) for column in columns)
        node = self._labels(found, device.NODE)
        return Posterior(node, distance, log_density, entropy, mean, mean[:, :0])

    def _search(self, purpose: int, table: Any = None, marks: Any = None) -> Any:
        """(column, row), with the rows in their sorted order."""
        patches, noise, tables = self.mixture.patches, self.noise, self.tables
        n_columns = device.MEAN + device.TABLE_COLUMNS if marks is None else device.N_PRESENT + 1
        found = xp.empty((n_columns, len(self.order)), np.float32)
        launch(
            device.searcher(self.form, purpose),
            len(self.order),
            ROWS_TOGETHER,
            *self.pairs,
            *(self.keys, tables.centres, tables.radii, patches.octets_per_patch * OCTET),
            *(tables.variance, noise.shrink, noise.offset),
            tables.nodes if table is None else table,
            xp.empty((0, 0, 0), np.uint32) if marks is None else marks,
            found,
        )
        return found

    def _labels(self, found: Any, column: int) -> Any:
        labels = self.tables.labels[found[column].astype(np.int32)]
        return self._unsorted(xp.where(found[device.N_PRESENT] > 0, labels, np.int32(-1)))

    def _floats(self, found: Any, columns: int | slice) -> Any:
        blank = np.float32(np.nan)
        return self._unsorted(xp.where(found[device.N_PRESENT] > 0, found[columns], blank))

    def _unsorted(self, columns: Any) -> Any:
        out = xp.empty_like(columns)
        out[..., self.order] = columns
        return to_host(out)


def _unpack(terms: Any, mixture: Mixture, n_values: float, objective: float) -> Sums:
    """From (node, term) sums of offsets from the nodes to sums of values."""
    y, hits = mixture.nodes, terms[:, -1:]
    square, *layers = np.hsplit(terms[:, :-1], (terms.shape[1] - 1) // y.shape[1])
    diff, weight = [*layers, hits][:2]
    fine_diff, fine_weight = layers[2:] or (diff, weight)
    # The errors' share of q t² is q·noise = (p − q)·variance.
    square = (
        square + y * (2 * fine_diff + y * fine_weight) - (weight - fine_weight) * mixture.variance
    )
    totals = weight, diff + y * weight, fine_weight, fine_diff + y * fine_weight
    return Sums(hits[:, 0], *totals, square.sum(0), n_values, objective)
