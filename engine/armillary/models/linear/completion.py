"""Whole rows for a model that needs them, from a probabilistic PCA."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import xarray as xr

from armillary.models.geometry import Floats
from armillary.models.linear.subspace_em import fitted
from armillary.models.linear.subspaces import Subspaces, infer
from armillary.parallel.block import Block

MAX_ROWS, MAX_COMPONENTS = 5000, 10
STEPS_FOR_WHOLE_ROWS = 3  # they start on their principal axes, which are all but the answer

_DIMENSIONS = {
    "shares": ("subspace",),
    "means": ("subspace", "feature"),
    "loadings": ("subspace", "feature", "factor"),
    "variances": ("subspace",),
}


@dataclass(frozen=True)
class Completion:
    subspace: Subspaces

    @classmethod
    def of(cls, sample: Block, rng: np.random.Generator) -> Self:
        """Limits stand at their bounds here, since leaving them out would hide a whole tail."""
        rows = Block(sample.values, sample.errors, None, sample.weights)[:MAX_ROWS]
        size = min(rows.values.shape[1] - 1, len(rows) // 4, MAX_COMPONENTS)
        fit = partial(fitted, rows, 1, max(size, 1), rng)
        is_whole = rows.errors is None and not np.isnan(rows.values).any()
        return cls(fit(max_iter=STEPS_FOR_WHOLE_ROWS) if is_whole else fit())

    def rows(self, block: Block) -> Floats:
        """Each value's posterior mean, free of its error, and on the right side of any limit."""
        values, limits = block.values.astype(np.float64), block.limits
        known = values if limits is None else np.where(limits, np.nan, values)
        if block.errors is None and not np.isnan(known).any():
            return values
        filled = infer(Block(known, block.errors), self.subspace, fill=True).filled
        if limits is None:
            return filled
        return np.where((filled - values) * limits < 0, values, filled)

    def to_dataset(self) -> xr.Dataset:
        return xr.Dataset({key: (d, getattr(self.subspace, key)) for key, d in _DIMENSIONS.items()})

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        return cls(Subspaces(**{key: dataset[key].values for key in _DIMENSIONS}))
