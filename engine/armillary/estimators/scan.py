"""The scan: one pass that counts, summarises and validates a table's rows, and samples them."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from armillary.errors import preview
from armillary.estimators import pool
from armillary.features import Features
from armillary.features.definition import Feature
from armillary.features.expression import Column
from armillary.features.extractor import Extractor, on_host
from armillary.features.schema import Schema
from armillary.features.validation import Findings, Validator, count_columns, with_likely_errors
from armillary.parallel.block import Block, is_measured
from armillary.parallel.blocks import Blocks, Part
from armillary.parallel.gpu import HostView
from armillary.stats.additive import Additive
from armillary.stats.moments import Moments
from armillary.stats.quantiles import quantiles
from armillary.stats.sampling import KeyedSample, cutoff_for, keys_of, lowest, taken
from armillary.stats.sentinels import Extremes

# Each block offers this many times its share of the sample, in case others have fewer usable rows.
SURPLUS = 1.5


@dataclass(frozen=True, slots=True)
class ScanStats(Additive):
    """What a scan finds in some rows. Those of two blocks add."""

    n_selected: int  # meeting the condition, with a weight above zero
    n_usable: int  # and with something observed
    weight: float
    moments: Moments  # of the features, before any asinh, whose softening is not yet known
    limits: NDArray[np.int64]  # (feature,) counts
    invalid: NDArray[np.int64]
    findings: Findings
    candidates: KeyedSample  # for the sample; the source columns, not yet the features
    pooled: tuple[Block, ...]  # likewise, each block's part of the pool


class Scanner:
    """Scans a table for given features. It holds no data, so it can be sent to workers."""

    def __init__(self, features: Features, schema: Schema, *, weighs: bool = True) -> None:
        self.extractor = Extractor(features.without("asinh"), schema, weighs=weighs)
        self.validator = Validator(features, schema, weighs=weighs)

    def arrays(self, schema: Schema) -> dict[str, Any]:
        return self.extractor.arrays(schema) | self.validator.arrays(schema)

    def scan(self, parts: Blocks[Part], size: int, seed: int, pool_share: float = 0) -> ScanStats:
        """Summarise all rows, and collect the pool and candidates for a sample of `size` rows."""
        rate = SURPLUS * size / max(parts.n_rows, 1)
        count = partial(self._scan_block, size, rate, pool_share, seed)
        return parts.reduce(count, description="Scanning")

    def draw(self, parts: Blocks[Part], size: int, n_usable: int, seed: int) -> Block:
        """Sample the source columns of usable rows, in a pass that evaluates no other rows."""
        sample = partial(self._sample_block, size, cutoff_for(size, n_usable), seed)
        return parts.reduce(sample, description="Sampling").winners()

    def _scan_block(self, size: int, rate: float, share: float, seed: int, part: Part) -> ScanStats:
        if (values := self.extractor.on_device(part.columns)) is None:
            arrays = on_host(part.columns)
            everything = sources = self.extractor.sources(arrays)
        else:  # only the drawn rows, and any column that may hold a sentinel, leave the device
            arrays, view = part.columns, cast(Any, HostView(values))
            everything = sources = Block(view)
        chosen = None if sources.weights is None or sources.weights.all() else sources.weights > 0
        rows = np.arange(len(sources)) if chosen is None else np.flatnonzero(chosen)
        if chosen is not None:
            sources = taken(sources, rows)

        invalid = np.zeros(self.extractor.deriver.width, np.int64)
        block = self.extractor.deriver.derive(replace(sources, errors=None), invalid)
        moments = Moments.of(block.values, block.weights)
        ranges = moments if block.values is everything.values else Moments.of(everything.values)
        findings = self.validator.scan(arrays, everything, (ranges.low, ranges.high), chosen)

        usable = rows if moments.count.max() == len(rows) else rows[has_values(block)]
        weights = everything.weights
        expected = rate * len(everything)
        keys = keys_of(part.first_row, len(everything) if size else 0, seed)
        keys = keys if len(usable) == len(keys) or not size else keys[usable]
        best, cutoff = lowest(keys, min(size, math.ceil(expected + 4 * expected**0.5 + 12)))
        return ScanStats(
            len(rows),
            len(usable),
            len(usable) if weights is None else weights[usable].sum(),
            moments,
            0 * invalid if block.limits is None else count_columns(block.limits),
            invalid,
            findings,
            KeyedSample(size, cutoff, (keys[best],), (taken(everything, usable[best]),)),
            (pool.rows_of(everything, usable, keys, share),) if share else (),
        )

    def _sample_block(self, size: int, cutoff: int, seed: int, part: Part) -> KeyedSample:
        if (values := self.extractor.on_device(part.columns)) is None:
            arrays = on_host(part.columns)
        else:
            arrays = dict.fromkeys(part.columns, HostView(values))
        keys = keys_of(part.first_row, next(iter(arrays.values())).shape[0], seed)
        rows = np.flatnonzero(keys <= np.uint64(cutoff))
        sources = self.extractor.sources({name: array[rows] for name, array in arrays.items()})
        usable = usable_rows(self.extractor.deriver.derive(replace(sources, errors=None)))
        return KeyedSample(size, cutoff + 1, (keys[rows[usable]],), (taken(sources, usable),))


def check_unpaired_zeros(features: Features, schema: Schema, sample: Block) -> None:
    """Refuse zeros that have zero errors, a sentinel, even if the fit does not use those errors.

    The errors are read only if the sample of the source columns holds repeated zeros.
    """
    if len(schema.variables) == 1:
        return
    zeros = zip(features.inputs, count_columns(sample.values == 0), strict=True)
    suspect = [s for s, count in zeros if count > 1 and s.error is None and not s.trusted]
    if paired := suspect and with_likely_errors(suspect, schema):
        items = tuple(Feature(source.name, Column(source.name)) for source in paired)
        scanner = Scanner(replace(features.with_sources(paired), items=items), schema)
        scanner.validator.validate(scanner.scan(Blocks.of(scanner.arrays(schema)), 0, 0).findings)


def has_values(block: Block) -> NDArray[np.bool_]:
    """Return whether each row has at least one value.

    A reduction along short rows is slow, so the first few columns decide most rows.
    """
    is_empty = np.isnan(block.values[:, 0])
    for column in block.values[:, 1 : min(block.values.shape[1], 4)].T:
        is_empty &= np.isnan(column)
    suspect = np.flatnonzero(is_empty)
    is_empty[suspect] = np.isnan(block.values[suspect]).all(axis=1)
    return ~is_empty


def usable_rows(block: Block) -> NDArray[np.intp]:
    usable = has_values(block)
    return np.flatnonzero(usable if block.weights is None else usable & (block.weights > 0))


def median_sizes(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return each column's median magnitude, ignoring zeros; 0 if it has nothing else."""
    return np.nan_to_num(quantiles(np.where(values == 0, np.nan, np.abs(values)), 0.5)[0])


def median_errors(block: Block) -> NDArray[np.float64]:
    """Return each column's median error among its measurements; 0 if it has none."""
    if block.errors is None:
        return np.zeros(block.values.shape[1])
    is_size = is_measured(block) & ~muted_values(block)
    return median_sizes(np.where(is_size, block.errors, np.nan))


def muted_values(block: Block) -> NDArray[np.bool_]:
    """Return where a value's error is a code such as 99, which marks the value as worthless."""
    muted = np.zeros(block.values.shape, bool)
    if block.errors is not None:
        errors = np.where(is_measured(block), block.errors, np.nan)
        for column, code, *_ in Extremes.of(errors).suspects():
            muted[:, column] |= (errors[:, column] == code) & (code > 0)
    return muted


def with_typical_errors(features: Features, sample: Block) -> Features:
    """Give each source that has no typical error yet the median error of the sample."""
    if sample.errors is None:
        return features
    typical = zip(features.inputs, median_errors(sample).tolist(), strict=True)
    return features.with_sources(s._replace(typical_error=s.typical_error or e) for s, e in typical)


def scan_notes(features: Features, stats: ScanStats) -> list[str]:
    """Describe the values that had to be replaced or dropped."""
    findings, notes = stats.findings, []
    if stats.invalid.any():
        notes.append(
            "Values that cannot be computed, such as the log of a negative flux, count as "
            f"missing: {_counted(features.names, stats.invalid)}."
        )
    names = [source.name for source in features.inputs]
    if findings.blank_limits.any():
        notes.append(
            "Non-detections whose limit is blank count as not observed: "
            f"{_counted(names, findings.blank_limits)}."
        )
    if findings.bad_errors.any():
        known = np.array([source.typical_error > 0 for source in features.inputs])
        if (replaced := findings.bad_errors * known).any():
            notes.append(
                "Errors that are zero, negative or blank count as their column's median error: "
                f"{_counted(names, replaced)}."
            )
        if (dropped := findings.bad_errors * ~known).any():
            notes.append(
                "All errors are zero, negative or blank, and so are not used: "
                f"{_counted(names, dropped)}."
            )
    return notes


def _counted(names: list[str], counts: NDArray[np.int64]) -> str:
    return preview((f"{counts[i]:,} in {names[i]}" for i in np.flatnonzero(counts)), 8)
