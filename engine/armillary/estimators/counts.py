"""What raw counts need before their components mean anything: filters, equal depth, a logarithm."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from armillary.catalogue.block import Block
from armillary.errors import ArmillaryError


@dataclass(frozen=True)
class Counts:
    """Each row is a cell or a library, and each feature a gene."""

    normalize: bool = False
    library_size: float | None = None  # the total to which each row is scaled
    min_genes: int | None = None
    min_counts: float | None = None
    log1p: bool = False

    @property
    def filters_cells(self) -> bool:
        return bool(self.normalize or self.library_size or self.min_genes or self.min_counts)

    def prepare(self, raw: Block) -> Block:
        """Sparse values stay so. A cell that fails a filter, or has no counts, weighs nothing."""
        if not (self.filters_cells or self.log1p):
            return raw
        if raw.errors is not None:
            raise ArmillaryError("Counts take no errors. Leave them out with --errors none.")
        values = raw.values.copy() if issparse(raw.values) else np.array(raw.values)
        stored: Any = values.data if issparse(values) else values
        weights = raw.weights
        if self.filters_cells:
            if (stored < 0).any():
                raise ArmillaryError(
                    f"Counts cannot be negative, but {np.nanmin(stored):g} is among them. Give raw "
                    "counts, or leave out --normalize and the filters."
                )
            known = values if issparse(values) else csr_array(np.nan_to_num(values))
            totals = known @ np.ones(known.shape[1])
            passes = (totals > 0) & (totals >= (self.min_counts or 0))
            if self.min_genes:
                passes &= (known > 0).sum(1) >= self.min_genes
            weights = passes * (1.0 if weights is None else weights)
            if self.library_size:
                stored *= _per_value(self.library_size / np.where(totals > 0, totals, 1), values)
        if self.log1p:
            stored[stored <= -1] = np.nan
            np.log1p(stored, out=stored)
        prepared = replace(raw, values=values, weights=weights)
        return prepared.dense() if np.isnan(stored).any() else prepared


def _per_value(per_row: Any, values: Any) -> Any:
    return per_row.repeat(np.diff(values.indptr)) if issparse(values) else per_row[:, None]
