"""Training data from a sparse matrix or from raw counts. No block is made dense."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, issparse

from armillary.errors import ArmillaryError
from armillary.estimators.inputs import Input
from armillary.estimators.scaling import Scaling
from armillary.estimators.scan import Scanner
from armillary.estimators.training_data import TrainingData, found_in
from armillary.features import FeatureOptions
from armillary.features.extractor import CountPreparation, Extractor, on_host, pair_arrays
from armillary.features.resolve import check_used, resolve
from armillary.features.sources import fingerprint
from armillary.options.spelling import spell
from armillary.parallel.block import Block, weights_of
from armillary.parallel.blocks import Blocks, Part
from armillary.stats.additive import Additive
from armillary.stats.moments import Floats, Moments

ROUNDING = 1e-12  # of a mean square; a smaller variance is none
SPARSITY = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Totals(Additive):
    """Over complete rows, dense or sparse."""

    n_rows: int
    weight: float
    total: Floats  # (feature,)
    square: Floats

    @classmethod
    def of(cls, block: Block) -> Self:
        weights = weights_of(block)
        if not issparse(block.values) and len(block):
            found = Moments.of(block.values, block.weights)
            total = found.weight * found.mean
            return cls(len(block), weights.sum(), total, found.squares + total * found.mean)
        values = block.values.astype(np.float64)
        return cls(len(block), weights.sum(), weights @ values, weights @ values**2)

    @property
    def mean(self) -> Floats:
        return self.total / self.weight

    @property
    def variances(self) -> Floats:
        square = self.square / self.weight
        return np.where((variances := square - self.mean**2) > ROUNDING * square, variances, 0)


@dataclass(frozen=True, slots=True)
class _Tally(Additive):
    totals: Totals
    n_cells: Any  # (feature,) rows with a value other than zero
    n_gaps: int
    n_fractions: int  # values that cannot be counts


@dataclass(frozen=True)
class MatrixData(TrainingData):
    """Its blocks hold CSR values that are scaled, but not centred."""

    preparation: CountPreparation
    kept: Any  # (feature,) whether a gene passes its filter; if not, it is zero in the blocks
    n_stored: int

    @property
    def n_bytes(self) -> int:
        return 12 * self.n_stored


def survey_matrix(
    table: Input,
    options: FeatureOptions,
    counts: CountPreparation,
    min_cells: int | None,
    scale: str,
) -> MatrixData | None:
    """None unless these are counts, or plain columns of a sparse matrix without gaps."""
    are_counts = counts.filters_cells or bool(min_cells)
    if not (are_counts or _holds_sparse(table)):
        return None
    features = resolve(options, table.schema, table.recorded, table.default_columns)
    features, schema = pair_arrays(features, table.schema, table.beside)
    check_used(options, features)
    transforms = {item.transform or "none" for item in features.items}
    obstacles = {
        "errors or limits": features.has_errors or features.has_limits,
        "a transform other than log1p of all features": transforms not in ({"none"}, {"log1p"}),
        "--scale robust": scale == "robust",
    }
    if obstacle := next((name for name, found in obstacles.items() if found), None):
        return _declined(obstacle, are_counts)
    # A count of 99 is no code for a gap.
    features = features.with_sources(source._replace(trusted=True) for source in features.inputs)
    extractor = Extractor(features.without("log1p"), schema)
    is_sparse = _holds_sparse(table, extractor.reader.variables)
    if not (are_counts or is_sparse):
        return None

    counts, arrays = replace(counts, log1p=transforms == {"log1p"}), extractor.arrays(schema)
    parts = Blocks.of(arrays, sparsity=SPARSITY if is_sparse else 1)
    if counts.normalize and not counts.library_size:
        counts = replace(counts, library_size=_mean_size(parts, extractor, counts))
    blocks = parts.map(partial(_usable, extractor, counts))
    tally = blocks.reduce(_tally, description="Surveying")
    if tally.n_gaps:
        return _declined("gaps or infinite values", are_counts)
    totals, kept = tally.totals, tally.n_cells >= (min_cells or 0)
    if totals.n_rows < 2 or not totals.variances[kept].any():
        if not are_counts:
            return None
        raise ArmillaryError(
            f"The filters leave {totals.n_rows:,} of the {table.n_rows:,} rows of {table.name} and "
            f"{kept.sum():,} features, with nothing that varies. Lower them."
        )

    notes = []
    if (totals.n_rows < table.n_rows and counts.filters_cells) or not kept.all():
        notes.append(
            f"The fit uses {totals.n_rows:,} of {table.n_rows:,} cells and {kept.sum():,} of "
            f"{len(kept):,} genes."
        )
    if table.is_catalogue and not (tally.n_fractions or counts.library_size):
        notes.append(
            f"{table.name} looks like raw counts, whose first component is only their depth. "
            "Pass --normalize --transform log1p."
        )
    for note in notes:
        log.warning(spell(note))
    nothing = Block(np.empty((0, len(features)), np.float32))
    scaling = Scaling.choose(scale, totals.mean, np.sqrt(totals.variances), nothing)
    return MatrixData(
        found_in(table, features, fingerprint(arrays)),
        scaling,
        blocks.map(partial(scaled_columns, kept / scaling.scale)),
        nothing,
        totals.n_rows,
        float(totals.weight),
        np.outer([totals.n_rows, 0, 0], np.ones(len(features), np.int64)),
        notes,
        Scanner(features, schema),
        parts,
        schema,
        counts,
        kept,
        int(tally.n_cells.sum()),
    )


def scaled_columns(factors: Floats, block: Block) -> Block:
    rows: Any = block.values
    stored = rows.data * factors.astype(rows.dtype)[rows.indices]
    return replace(block, values=csr_array((stored, rows.indices, rows.indptr), rows.shape))


def _declined(obstacle: str, are_counts: bool) -> Any:
    if are_counts:
        raise ArmillaryError(
            f"--normalize and the filters for counts cannot be used with {obstacle}. "
            "Leave out one or the other."
        )


def _holds_sparse(table: Input, names: Any = None) -> bool:
    def is_sparse(name: str) -> bool:
        data = table.schema.variables[name].data
        stored = table.catalogue is not None and table.catalogue[name].attrs.get("sparse")
        return bool(stored) or issparse(getattr(data, "_meta", data))

    return any(map(is_sparse, names or table.schema.variables))


def _usable(extractor: Extractor, counts: CountPreparation, part: Part) -> Block:
    arrays = on_host(part.columns)
    block = extractor.sparse_features(arrays)
    block = counts.prepare(extractor.features(arrays) if block is None else block)
    block = replace(block, values=csr_array(block.values))
    return block if block.weights is None or block.weights.all() else block[block.weights > 0]


def _mean_size(parts: Blocks[Part], extractor: Extractor, counts: CountPreparation) -> float:
    """A far larger total would turn the logarithm into a count of the genes that were detected."""
    raw = parts.map(partial(_usable, extractor, replace(counts, log1p=False)))
    totals = raw.reduce(Totals.of, description="Counting")
    return float(np.nansum(totals.mean)) if totals.n_rows else 1.0


def _tally(block: Block) -> _Tally:
    rows: Any = block.values
    stored = rows.data
    return _Tally(
        Totals.of(block),
        np.bincount(rows.indices[stored != 0], minlength=rows.shape[1]),
        int(np.count_nonzero(~np.isfinite(stored))),
        int(np.count_nonzero((stored < 0) | (stored != np.rint(stored)))),
    )
