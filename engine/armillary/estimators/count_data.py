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
from armillary.estimators.training_data import TrainingData, resolve_features, with_table_layout
from armillary.estimators.variable_genes import highest, normalized_dispersions
from armillary.features import FeatureOptions
from armillary.features.extractor import CountPreparation, Extractor, on_host
from armillary.features.sources import fingerprint
from armillary.options.spelling import spell
from armillary.parallel.block import Block, weights_of
from armillary.parallel.blocks import Blocks, Part
from armillary.stats.additive import Additive, SumDict
from armillary.stats.moments import Floats, Moments

ROUNDING = 1e-12  # a variance below this share of the mean square is rounding error
SPARSITY = 16  # a sparse block holds this many times the rows of a dense one

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Totals(Additive):
    """Weighted sums over rows that have no missing values, dense or sparse."""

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
class _CountStats(Additive):
    totals: Totals
    unlogged: Totals  # the same before any log1p, if the variable genes are to be chosen
    n_cells: Any  # (feature,) rows with a value other than zero
    n_missing: int
    n_fractions: int  # values that cannot be counts
    extremes: SumDict  # of the columns of the weights and the condition, which may hold sentinels


@dataclass(frozen=True)
class MatrixData(TrainingData):
    """Training data whose blocks are CSR matrices, scaled but not centred."""

    preparation: CountPreparation
    kept: Any  # (feature,) whether a gene passes its filter; if not, it is zero in the blocks
    n_stored: int

    @property
    def n_bytes(self) -> int:
        return 12 * self.n_stored


def scan_matrix(
    table: Input,
    options: FeatureOptions,
    counts: CountPreparation,
    min_cells: int | None,
    scale: str,
) -> MatrixData | None:
    """Prepare counts, or a sparse matrix without missing values. Return None for other data."""
    are_counts = counts.filters_cells or bool(min_cells)
    if not (are_counts or _holds_sparse(table)):
        return None
    features, schema = resolve_features(table, options)
    transforms = {item.transform or "none" for item in features.items}
    obstacles = {
        "errors or limits": features.has_errors or features.has_limits,
        "a transform other than log1p of all features": transforms not in ({"none"}, {"log1p"}),
        "--scale robust": scale == "robust",
    }
    if obstacle := next((name for name, found in obstacles.items() if found), None):
        return _refuse_if_counts(obstacle, are_counts)
    # Counts hold no sentinels: 99 is just a count.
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
    n_variable = options.variable_genes
    stats = parts.reduce(_scan_block, extractor, counts, n_variable, description="Scanning")
    extractor.query.validate(stats.extremes)
    if stats.n_missing:
        return _refuse_if_counts("missing or infinite values", are_counts)
    totals, kept = stats.totals, stats.n_cells >= (min_cells or 0)
    if totals.n_rows < 2 or not totals.variances[kept].any():
        if not are_counts:
            return None
        raise ArmillaryError(
            f"The filters leave {totals.n_rows:,} of the {table.n_rows:,} rows of {table.name} and "
            f"{kept.sum():,} features, and nothing varies. Lower the filters."
        )

    if n_variable:
        scores = totals.variances
        if counts.library_size:
            scores = normalized_dispersions(stats.unlogged.mean, stats.unlogged.variances, kept)
        kept = highest(scores, kept, n_variable)

    notes = []
    if (totals.n_rows < table.n_rows and counts.filters_cells) or not kept.all():
        notes.append(
            f"The fit uses {totals.n_rows:,} of {table.n_rows:,} cells and {kept.sum():,} of "
            f"{len(kept):,} genes."
        )
    if table.is_catalogue and not (stats.n_fractions or counts.library_size):
        notes.append(
            f"{table.name} looks like raw counts, whose first component is only sequencing depth. "
            "Pass --normalize --transform log1p."
        )
    for note in notes:
        log.warning(spell(note))
    nothing = Block(np.empty((0, len(features)), np.float32))
    scaling = Scaling.choose(scale, totals.mean, np.sqrt(totals.variances), nothing)
    return MatrixData(
        with_table_layout(table, features, fingerprint(arrays)),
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
        int(stats.n_cells.sum()),
    )


def scaled_columns(factors: Floats, block: Block) -> Block:
    rows: Any = block.values
    stored = rows.data * factors.astype(rows.dtype)[rows.indices]
    return replace(block, values=csr_array((stored, rows.indices, rows.indptr), rows.shape))


def _refuse_if_counts(obstacle: str, are_counts: bool) -> Any:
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
    """Return the mean library size, which is the default total for normalisation.

    With a far larger total, the logarithm would mostly count the genes that were detected.
    """
    raw = parts.map(partial(_usable, extractor, replace(counts, log1p=False)))
    totals = raw.reduce(Totals.of, description="Counting")
    return float(np.nansum(totals.mean)) if totals.n_rows else 1.0


def _scan_block(
    extractor: Extractor, counts: CountPreparation, n_variable: int | None, part: Part
) -> _CountStats:
    block, query = _usable(extractor, counts, part), extractor.query
    lookup = query.lookup(on_host(part.columns))
    weights = query.row_weights(lookup)
    rows: Any = block.values
    stored = rows.data
    totals = Totals.of(block)
    return _CountStats(
        totals,
        Totals.of(replace(block, values=rows.expm1())) if n_variable and counts.log1p else totals,
        np.bincount(rows.indices[stored != 0], minlength=rows.shape[1]),
        int(np.count_nonzero(~np.isfinite(stored))),
        int(np.count_nonzero((stored < 0) | (stored != np.rint(stored)))),
        query.scan(lookup, None if weights is None else weights > 0),
    )
