"""The checks that keep sentinels and unflagged limits out of fits and projections."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from armillary.catalogue.block import Block
from armillary.catalogue.features import flags
from armillary.catalogue.features.algebra import Lookup, plain_values
from armillary.catalogue.features.definition import Features, Source
from armillary.catalogue.features.expression import Column, Node, numbers_of
from armillary.catalogue.features.reading import Arrays, Place, arrays_of
from armillary.catalogue.features.schema import Schema
from armillary.catalogue.features.sentinels import Extremes, Suspect, refuse

Chosen = NDArray[np.bool_] | None


@dataclass(frozen=True, slots=True)
class Findings:
    """What the rows hold, for each of the features' source columns. Blocks add."""

    extremes: Extremes
    good_errors: NDArray[np.int64]  # measurements with an error that can be used
    bad_errors: NDArray[np.int64]  # those whose error is zero, negative or blank
    blank_zeros: NDArray[np.int64]  # those of the latter that are 0
    selectors: Extremes | None  # of the columns in the condition and the weights

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.extremes + other.extremes,
            self.good_errors + other.good_errors,
            self.bad_errors + other.bad_errors,
            self.blank_zeros + other.blank_zeros,
            self.selectors and other.selectors and self.selectors + other.selectors,
        )


class Screen:
    """Scans blocks and judges the findings. It holds no data, so it can travel to workers."""

    def __init__(self, features: Features, schema: Schema) -> None:
        self.table, self.inputs, self.condition = schema.name, features.inputs, features.condition
        self.selectors = screened([features.sources[name] for name in features.selectors], schema)
        self.unused_flags = flags.unused_flags(self.inputs, schema)

    def arrays(self, schema: Schema) -> dict[str, Any]:
        return arrays_of(self.unused_flags, schema)

    def scan(
        self, arrays: Arrays, lookup: Lookup, sources: Block, bounds: Any, chosen: Chosen
    ) -> Findings:
        """`bounds` are the least and greatest of each source. Only `chosen` rows can offend."""
        for flag, name in self.unused_flags.items():
            marks = Place(flag, slice(None)).flags(arrays)
            flags.refuse_if_flagged(
                marks if chosen is None else marks[chosen], flag, name, self.table
            )
        selected = self.condition is not None and self.selectors
        return Findings(
            Extremes.of(sources.values, bounds, chosen),
            *_count_errors(sources, chosen),
            scan_columns(self.selectors, lookup, chosen) if selected else None,
        )

    def judge(self, findings: Findings, *, partial: bool = False) -> None:
        """Stop at a sentinel. `partial` findings cover only some rows, and lean on the fit's."""
        suspects = []
        if findings.extremes.codes:
            unseen = (np.nan, np.nan)
            seen = np.array([(source.seen or unseen)[:2] for source in self.inputs]).T
            suspects = (findings.extremes + Extremes(*seen)).suspects()
        for column in np.flatnonzero((findings.blank_zeros > 1) & (findings.good_errors > 0)):
            zeros = Suspect(column, 0.0, findings.blank_zeros[column], "with no error beside it")
            suspects = [s for s in suspects if (s.column, s.value) != (column, 0)] + [zeros]
        suspects = [
            suspect
            for suspect in sorted(suspects)
            if np.isinf(suspect.value) or not self.inputs[suspect.column].trusted
        ]
        refuse(suspects, [source.name for source in self.inputs], self.table, partial)
        if findings.selectors is not None:
            judge_columns(findings.selectors, self.selectors, self.condition, self.table, partial)


def screened(sources: list[Source], schema: Schema) -> list[str]:
    """Those of an expression's columns that might hold sentinels."""
    return [s.name for s in sources if schema.is_numeric(s.name) and not s.trusted]


def scan_columns(names: list[str], lookup: Lookup, chosen: Chosen) -> Extremes:
    values = np.array([plain_values(Column(name), lookup) for name in names], np.float64)
    return Extremes.of(values.T, None, chosen)


def judge_columns(
    extremes: Extremes, names: list[str], tree: Node | None, table: str, partial: bool = False
) -> None:
    """An expression that spells out a code, as `mag == 99` does, has taken account of it."""
    spelled = np.array(numbers_of(tree), np.float32)
    suspects = [s for s in extremes.suspects() if np.float32(s.value) not in spelled]
    refuse(suspects, names, table, partial)


def _count_errors(sources: Block, chosen: Chosen) -> NDArray[np.int64]:
    counts = np.zeros((3, sources.values.shape[1]), np.int64)
    if sources.errors is not None:
        present = sources.values == sources.values
        if chosen is not None:
            present &= chosen[:, None]
        counts[0] = count_columns(present & (sources.errors > 0))
        if (bad := present & np.isnan(sources.errors)).any():
            counts[1:] = count_columns(bad), count_columns(bad & (sources.values == 0))
    return counts


def count_columns(mask: NDArray[Any]) -> NDArray[np.int64]:
    """`np.count_nonzero(mask, axis=0)`, which is many times slower than this on long columns."""
    if mask.flags.f_contiguous and len(mask) > 1000:
        return np.array([np.count_nonzero(column) for column in mask.T], np.int64)
    return np.count_nonzero(mask, axis=0)
