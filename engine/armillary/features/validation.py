"""Finds sentinels and unflagged limits among the features, during a fit or a projection."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armillary.features.definition import Features, Source
from armillary.features.query import Chosen, Query
from armillary.features.schema import Schema
from armillary.features.sources import Arrays, arrays_of
from armillary.parallel.block import Block
from armillary.stats.additive import Additive, SumDict
from armillary.stats.sentinels import Extremes, Suspect, refuse

_ERROR_MARK = re.compile(r"^e[_.]|error|err|sigma|sig|unc|ivar", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Findings(Additive):
    """Counts and extremes of each source column in some rows. Those of blocks can be added."""

    extremes: Extremes
    good_errors: NDArray[np.int64]  # measurements with an error that can be used
    bad_errors: NDArray[np.int64]  # those whose error is zero, negative or blank
    blank_zeros: NDArray[np.int64]  # those of the latter that are 0
    blank_limits: NDArray[np.int64]  # non-detections whose limit is missing
    coded_limits: Counter[tuple[int, float]]  # how many of the extremes' codes are limits
    selectors: SumDict  # the extremes of the columns in the condition and the weights


class Validator:
    """Scans blocks, and validates the sum of the scans. It holds no data, only the rules."""

    def __init__(self, features: Features, schema: Schema, *, weighs: bool) -> None:
        """With `weighs=True`, as in a fit, the columns of the weights are checked too."""
        self.table, self.inputs = schema.name, features.inputs
        weights = features.weights if weighs else None
        self.query = Query(
            schema, features.sources, None, features.condition, weights, features=self.inputs
        )
        self.unused_flags = self.query.unused_flags

    def arrays(self, schema: Schema) -> dict[str, Any]:
        return arrays_of(self.query.variables, schema)

    def scan(self, arrays: Arrays, sources: Block, bounds: Any, chosen: Chosen) -> Findings:
        """Scan the `chosen` rows. `bounds` are the minimum and maximum of each source."""
        good, bad, zeros, limits = _count(sources, chosen)
        extremes = Extremes.of(sources.values, bounds, chosen, sources.limits)
        selectors = self.query.scan(self.query.lookup(arrays), chosen)
        coded = _coded_limits(sources, extremes, chosen)
        return Findings(extremes, good, bad, zeros, limits, coded, selectors)

    def validate(self, findings: Findings, *, partial: bool = False) -> None:
        """Stop at a sentinel. `partial` means that the findings cover only some of the rows."""
        suspects = []
        if findings.extremes.codes or findings.extremes.outermost:
            unseen = (np.nan, np.nan)
            seen = np.array([(source.seen or unseen)[:2] for source in self.inputs]).T
            suspects = (findings.extremes + Extremes(*seen)).suspects()
        for column in np.flatnonzero(
            (findings.blank_zeros > 1) & (findings.good_errors > 0)
        ).tolist():
            zeros = Suspect(
                column, 0.0, int(findings.blank_zeros[column]), "with no error beside it"
            )
            suspects = [s for s in suspects if (s.column, s.value) != (column, 0)] + [zeros]
        suspects = [
            suspect
            for suspect in sorted(suspects)
            if np.isinf(suspect.value) or not self.inputs[suspect.column].trusted
        ]
        if suspects:
            names = [self._holder(suspect, findings) for suspect in suspects]
            numbered = [suspect._replace(column=n) for n, suspect in enumerate(suspects)]
            refuse(numbered, names, self.table, partial)
        self.query.validate(findings.selectors, partial=partial)

    def _holder(self, suspect: Suspect, findings: Findings) -> str:
        """The column that holds a code: the source itself, or the column of its limits."""
        source = self.inputs[suspect.column]
        are_limits = findings.coded_limits[suspect.column, suspect.value] == suspect.rows
        return source.limit if are_limits and isinstance(source.limit, str) else source.name


def with_likely_errors(sources: list[Source], schema: Schema) -> list[Source]:
    """The sources that have a column named like their errors, paired with that column."""
    errors = likely_errors((source.name for source in sources), schema)
    return [s._replace(error=errors[s.name]) for s in sources if s.name in errors]


def likely_errors(names: Iterable[str], schema: Schema) -> dict[str, str]:
    """For those of these columns that have one, the column that is named like their errors."""

    def letters(name: str) -> str:
        return name.lower().replace("_", "")

    scalars = (name for name, variable in schema.variables.items() if variable.data.ndim == 1)
    named = (name for name in scalars if _ERROR_MARK.search(name) and schema.is_numeric(name))
    errors = {letters(_ERROR_MARK.sub("", name)): name for name in named}
    return {
        name: errors[letters(name)] for name in names if errors.get(letters(name), name) != name
    }


@np.errstate(over="ignore")
def _coded_limits(sources: Block, extremes: Extremes, chosen: Chosen) -> Counter[tuple[int, float]]:
    counts: Counter[tuple[int, float]] = Counter()
    if sources.limits is not None:
        for column, code in extremes.codes:
            limited = (sources.limits[:, column] != 0) & (True if chosen is None else chosen)
            limits = sources.values[limited, column].astype(np.float32)  # as a code may have been
            counts[column, code] = int(np.count_nonzero(limits == np.float32(code)))
    return counts


def _count(sources: Block, chosen: Chosen) -> NDArray[np.int64]:
    """The four counts of `Findings`."""

    def count(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
        return count_columns(mask if chosen is None else mask & chosen[:, None])

    counts = np.zeros((4, sources.values.shape[1]), np.int64)
    if sources.errors is not None:
        present = sources.values == sources.values
        counts[0] = count(present & (sources.errors > 0))
        if (bad := present & np.isnan(sources.errors)).any():
            counts[1:3] = count(bad), count(bad & (sources.values == 0))
    if sources.limits is not None:
        counts[3] = count((sources.limits != 0) & np.isnan(sources.values))
    return counts


def count_columns(mask: NDArray[Any]) -> NDArray[np.int64]:
    """`np.count_nonzero(mask, axis=0)`, which is many times slower than this on long columns."""
    n_rows, width = mask.shape
    if n_rows < 1000 or width > 1000:
        return np.count_nonzero(mask, axis=0)
    if mask.flags.f_contiguous:
        return np.array([np.count_nonzero(column) for column in mask.T], np.int64)
    whole = n_rows - n_rows % 255  # as many rows as a byte can count
    folded = (mask[:whole] != 0).view(np.uint8).reshape(255, -1).sum(axis=0, dtype=np.uint8)
    return folded.reshape(-1, width).sum(axis=0, dtype=np.int64) + count_columns(mask[whole:])
