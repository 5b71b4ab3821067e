"""The summary of one column: how many values it has, their exact range, and a sample of them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from armillary.stats.sampling import KeyedSample, keys_of


@dataclass(frozen=True)
class ColumnSummary:
    """The summaries of two blocks add, and the result does not depend on where they were cut."""

    count: int
    ends: tuple[Any, ...]  # the least and the greatest value, in the column's own type; or empty
    candidates: KeyedSample | None

    @classmethod
    def of(
        cls, values: NDArray[Any], present: Any = None, *, first_row: int = 0, sample_size: int = 0
    ) -> Self:
        """Summarise the values of a block where `present` is true, by default the finite ones."""
        present = np.isfinite(values) if present is None else present
        count = int(np.count_nonzero(present))
        known = values if count == values.size else values[present]
        ends = (known.min(), known.max()) if count else ()
        if not sample_size:
            return cls(count, ends, None)
        keys = keys_of(first_row, len(values), 0)
        keys = keys if known is values else keys[present]
        return cls(count, ends, KeyedSample.of(sample_size, keys, known))

    def __add__(self, other: Self) -> Self:
        ends = self.ends + other.ends
        candidates = self.candidates and other.candidates and self.candidates + other.candidates
        return type(self)(self.count + other.count, ends and (min(ends), max(ends)), candidates)

    @property
    def low(self) -> float:
        return float(self.ends[0]) if self.ends else np.nan

    @property
    def high(self) -> float:
        return float(self.ends[1]) if self.ends else np.nan

    @cached_property
    def sample(self) -> NDArray[np.float64]:
        """The sampled values, in rising order."""
        return np.sort(self.candidates.winners() if self.candidates else []).astype(np.float64)

    def quantile_edges(self, n_bins: int) -> NDArray[np.float64]:
        """The lower edges of about equally full bins. A value that fills a bin has it to itself."""
        values = np.concatenate([[self.low], self.sample, [self.high]])
        edges = values[np.linspace(0, len(values) - 1, n_bins + 1).astype(int)]
        tied = edges[1:][np.diff(edges) == 0]
        return np.unique([*edges, *np.nextafter(tied, np.inf)])
