"""What a fit needs before it starts: its features, their scaling, a sample and its blocks."""

import logging
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview
from armillary.estimators import pool, scan, validation
from armillary.estimators.inputs import Input
from armillary.estimators.pool import Pool
from armillary.estimators.scaling import Scaling
from armillary.estimators.scan import Scanner, ScanStats
from armillary.estimators.variable_genes import highest
from armillary.features import FeatureOptions
from armillary.features.definition import Feature, Features, Source
from armillary.features.expression import names_of
from armillary.features.extractor import Deriver, Extractor, on_host, pair_arrays
from armillary.features.resolve import check_used, resolve
from armillary.features.schema import Schema
from armillary.features.sources import as_index, fingerprint
from armillary.options.spelling import spell
from armillary.parallel.block import Block, weights_of
from armillary.parallel.blocks import Blocks, MemoryBlocks, Part
from armillary.stats.moments import Floats, Moments
from armillary.stats.sampling import taken

MAX_SAMPLE_VALUES = 2**26
# Medians and quartiles come from at least this many rows, however small a sample is asked for.
MEDIAN_ROWS = 2**16
# A column's typical size serves only to detect other units later, so a few rows are enough.
SIZE_ROWS = 256
MAX_LINES = 200
HEADINGS = ("feature", "measured", "limits", "missing", "invalid", "center", "scale", "read with")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingData:
    """A table prepared for a fit. A usable row is selected, has weight, and has some value."""

    features: Features
    scaling: Scaling
    blocks: Blocks[Block]  # scaled; only the usable rows, so they may be shorter than `sizes`
    sample: Block  # scaled and shuffled
    n_usable: int
    total_weight: float
    counts: NDArray[np.int64]  # (3, feature): values that are present, limits, invalid
    notes: list[str]
    scanner: Scanner
    parts: Blocks[Part]
    schema: Schema  # with any arrays that were given beside the table
    pool: Pool | None = field(default=None, kw_only=True)  # stands in for `blocks`

    @property
    def n_bytes(self) -> int:
        """The size of all blocks in memory."""
        parts = self.sample.values, self.sample.errors, self.sample.limits, self.sample.weights
        return self.n_usable * sum(part[:1].nbytes for part in parts if part is not None)

    @property
    def prior_weight(self) -> float:
        """The factor on a prior: 1, or the mean weight if weights are only proportions."""
        return min(self.total_weight / self.n_usable, 1.0)

    def only(self, rows: Block) -> Self:
        """Return data that consists of these scaled rows, for a fit in memory."""
        totals: dict[str, Any] = {"n_usable": len(rows), "total_weight": weights_of(rows).sum()}
        return replace(self, sample=rows, blocks=MemoryBlocks.split(rows), pool=None, **totals)

    def draw(self, n: int, seed: int) -> Block:
        """Draw another uniform sample of at most `n` usable rows. This takes one pass."""
        sources = self.scanner.draw(self.parts, min(n, self.n_usable), self.n_usable, seed)
        return self.scaling.tempered(self.scaling.apply(Deriver(self.features).derive(sources)))


def resolve_features(table: Input, options: FeatureOptions) -> tuple[Features, Schema]:
    """Return the features that the options choose, and the schema with any arrays given beside."""
    features = resolve(options, table.schema, table.recorded, table.default_columns)
    features, schema = pair_arrays(features, table.schema, table.beside)
    check_used(options, features)
    return features, schema


def prepare_data(
    table: Input,
    options: FeatureOptions,
    *,
    scale: str = "standard",
    sample_rows: int = 100_000,
    seed: int = 0,
    for_gpu: bool = False,
    tempers_errors: bool = False,
    draws_pool: bool = False,
    bears_tails: bool = False,
) -> TrainingData:
    """Resolve, validate and scale the features in one pass.

    Blocks are prepared on the host, but with `for_gpu` those that need only scaling stay on their
    device.
    """
    features, schema = resolve_features(table, options)
    scanner = Scanner(features, schema)
    arrays = scanner.arrays(schema)
    parts = Blocks.of(arrays)

    needs_medians = scale == "robust" or features.has_errors or bool(features.under("asinh"))
    max_size = max(MAX_SAMPLE_VALUES // len(features.inputs), 1)
    size = min(max(sample_rows, MEDIAN_ROWS * needs_medians, 2), max_size)
    share = pool.share_of(table.n_rows, len(features.inputs))
    share *= draws_pool and share * table.n_rows > min(size, sample_rows)
    stats = scanner.scan(parts, size, seed, share)
    scanner.validator.validate(stats.findings)
    validation.require_rows(table, features, stats)
    sources = _sources(scanner, parts, stats, size, seed)
    scan.check_unpaired_zeros(features, schema, sources)
    validation.check_weights(table, stats, sources)
    validation.check_limits(table, features, sources)

    features = _with_learned_values(features, table, stats, sources, fingerprint(arrays))
    sample = Deriver(features).derive(sources)
    trusted, has_muted = _without_muted(features, sources, sample)
    mean, deviation = _moments(features, stats.moments, trusted, has_muted)
    kept, column_notes = validation.check_columns(table, options, features, stats.moments)
    if options.variable_genes:
        usable, kept = kept, highest(deviation, kept, options.variable_genes)
        features = replace(features, left_out=tuple(compress(features.items, usable & ~kept)))
    notes = scan.scan_notes(features, stats) + column_notes
    scaling = Scaling.choose(scale, mean, deviation, trusted)
    unit = scaling.scale if scale == "robust" else deviation
    notes += validation.check_tails(table, features, trusted, mean, deviation, unit, bears_tails)
    notes += validation.check_errors(table, features, sample, deviation)
    for note in notes:
        log.warning(spell(note))

    scanned = [source.name for source in features.inputs]
    keeps_all = bool(kept.all())
    counts = np.array([stats.moments.count, stats.limits, stats.invalid], np.int64)
    if not keeps_all:
        features, sample = _only(kept, features, sample)
        trusted = _columns(trusted, kept)
        scaling = Scaling.choose(scale, mean[kept], deviation[kept], trusted)
        scanner, counts = Scanner(features, schema), counts[:, kept]
        if not scan.has_values(sample).all():  # some rows had values only in what was left out
            stats = scanner.scan(parts, size, seed, share)
            sample = Deriver(features).derive(_sources(scanner, parts, stats, size, seed))
            scanned = [source.name for source in features.inputs]
    if tempers_errors and sample.errors is not None:
        scaling = scaling.for_errors(scale, trusted)
    extractor = Extractor(features, schema)
    all_usable = stats.n_usable == table.n_rows and keeps_all
    prepare = partial(_prepared, extractor, scaling, all_usable, for_gpu)
    to_read = Blocks.of(extractor.arrays(schema)) if scanner.validator.unused_flags else parts
    sample, found = scaling.tempered(scaling.apply(sample[:sample_rows])), None
    if draws_pool and len(sample) < stats.n_usable:
        places = {name: index for index, name in enumerate(scanned)}
        used = as_index([places[source.name] for source in features.inputs])
        from_sources = partial(_prepared_sources, used, extractor.deriver, scaling, keeps_all)
        min_rows = 0 if share == 1 else sample_rows / 2
        found = pool.pool_of(stats.pooled, from_sources, sample, min_rows)
    return TrainingData(
        features,
        scaling,
        to_read.map(prepare),
        sample,
        stats.n_usable,
        float(stats.weight),
        counts,
        notes,
        scanner,
        parts,
        schema,
        pool=found,
    )


def _sources(
    scanner: Scanner, parts: Blocks[Part], stats: ScanStats, size: int, seed: int
) -> Block:
    """The scan's sample. A second pass fills it if the usable rows lie in only a few blocks."""
    sources = stats.candidates.winners()
    is_full = len(sources) >= min(size, stats.n_usable)
    return sources if is_full else scanner.draw(parts, size, stats.n_usable, seed)


def _prepared(
    extractor: Extractor, scaling: Scaling, all_usable: bool, for_gpu: bool, part: Part
) -> Block:
    if for_gpu and all_usable and (values := extractor.on_device(part.columns)) is not None:
        return scaling.apply(Block(values))
    return _scaled(scaling, all_usable, extractor.features(on_host(part.columns)))


def _prepared_sources(
    used: Any, deriver: Deriver, scaling: Scaling, all_usable: bool, sources: Block
) -> Block:
    return _scaled(scaling, all_usable, deriver.derive(_columns(sources, used)))


def _scaled(scaling: Scaling, all_usable: bool, block: Block) -> Block:
    if not all_usable and len(usable := scan.usable_rows(block)) < len(block):
        block = taken(block, usable)
    if block.weights is not None and (block.weights == 1).all():
        block = replace(block, weights=None)
    return scaling.tempered(scaling.apply(block))


def _with_learned_values(
    features: Features, table: Input, stats: ScanStats, sample: Block, origin: str | None
) -> Features:
    """Add the ranges, typical errors and asinh softenings that projections must reuse."""
    low, high = stats.findings.extremes.whole_range()
    sizes = 0 * low if table.is_array else scan.median_sizes(sample.values[:SIZE_ROWS])
    seen = zip(features.inputs, low.tolist(), high.tolist(), sizes.tolist(), strict=True)
    features = features.with_sources(
        source._replace(seen=(low_end, high_end, size) if low_end <= high_end else None)
        for source, low_end, high_end, size in seen
    )
    features = scan.with_typical_errors(features, sample)
    items = list(features.items)
    if softened := features.under("asinh"):
        raw = _columns(Deriver(features.without("asinh")).derive(sample), softened)
        widths = scan.median_errors(raw)
        if not widths.all():
            widths = np.where(widths > 0, widths, scan.median_sizes(raw.values))
        for index, width in zip(softened, widths.tolist(), strict=True):
            cofactor = table.schema.cofactor(items[index].tree)
            items[index] = items[index]._replace(softening=cofactor or width or 1.0)
    return with_table_layout(table, replace(features, items=tuple(items)), origin)


def with_table_layout(table: Input, features: Features, origin: str | None) -> Features:
    """Record the table's width or column names, by which other tables are matched to it."""
    return replace(
        features,
        array_width=len(table.schema.addresses) if table.is_array else None,
        frame_columns=tuple(table.schema.addresses) if table.is_frame else None,
        origin=origin,
    )


def _without_muted(features: Features, sources: Block, sample: Block) -> tuple[Block, list[int]]:
    """The sample without values that an error such as 99 mutes, and the features that had any."""
    if sources.errors is None or not (muted := scan.muted_values(sources)).any():
        return sample, []
    blanked = replace(sources, values=np.where(muted, np.nan, sources.values))
    values = Deriver(features).derive(blanked).values
    before, after = (np.count_nonzero(v == v, axis=0) for v in (sample.values, values))
    has_muted = (after < before) & (after > 1)
    trusted = replace(sample, values=np.where(has_muted, values, sample.values))
    return trusted, np.flatnonzero(has_muted).tolist()


def _moments(
    features: Features, whole: Moments, sample: Block, has_muted: list[int]
) -> tuple[Floats, Floats]:
    """Each feature's mean and standard deviation, over all rows where possible.

    Features under asinh or with muted values use the sample: the scan could not yet treat them.
    """
    mean, deviation = whole.mean.copy(), whole.deviation
    if softened := sorted({*features.under("asinh"), *has_muted}):
        some = Moments.of(sample.values[:, softened], sample.weights)
        mean[softened], deviation[softened] = some.mean, some.deviation
    extreme = ~np.isfinite(mean + deviation) | ((deviation == 0) & (whole.low < whole.high))
    extreme[softened] = ~np.isfinite(mean + deviation)[softened]
    if extreme.any():
        raise ArmillaryError(
            f"The values of {preview(np.array(features.names)[extreme])} are too large or too "
            "small to square. Multiply them by a constant, or pass --transform with log or asinh."
        )
    return mean, deviation


def _only(kept: NDArray[np.bool_], features: Features, sample: Block) -> tuple[Features, Block]:
    items = tuple(item for item, keep in zip(features.items, kept, strict=True) if keep)
    return replace(features, items=items), _columns(sample, kept)


def _columns(block: Block, which: Any) -> Block:
    tables = (block.values, block.errors, block.limits)
    values, errors, limits = (part if part is None else part[:, which] for part in tables)
    return Block(values, errors, limits, block.weights)  # type: ignore[arg-type]


def describe_data(data: TrainingData) -> str:
    """Return a text table of the features, with their counts, scaling and reading rules."""
    features, scaling = data.features, data.scaling
    rows: list[tuple[str, ...]] = [HEADINGS]
    for index, item in enumerate(features.items[:MAX_LINES]):
        present, limits, invalid = data.counts[:, index]
        counts = (present - limits, limits, data.n_usable - present, invalid)
        numbers = (f"{scaling.center[index]:.6g}", f"{scaling.scale[index]:.4g}")
        rows.append(
            (item.name, *(f"{n:,}" for n in counts), *numbers, _describe_reading(item, features))
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), reading]).rstrip()
        for name, *cells, reading in rows
    ]
    if len(features) > MAX_LINES:
        lines.append(f"and {len(features) - MAX_LINES:,} more")

    title = (
        f"{len(features):,} feature{'s' * (len(features) > 1)} of {data.scanner.validator.table}: "
        f"{data.n_usable:,} usable rows of {data.parts.n_rows:,}"
    )
    title += f", where {features.where}" * bool(features.where)
    title += f", weighing {data.total_weight:,.6g}" * (data.total_weight != data.n_usable)
    return "\n".join([title, *lines, *data.notes])


def _describe_reading(item: Feature, features: Features) -> str:
    names = item.columns or names_of(item.tree)[:1]  # the first column stands for a reduced vector
    parts = [part for name in names for part in _describe_source(features.sources[name])]
    if item.transform == "asinh":
        parts.append(f"asinh(x / {item.softening:.4g})")
    elif item.transform not in ("", "none"):
        parts.append(item.transform)
    return "; ".join(dict.fromkeys(parts))


def _describe_source(source: Source) -> list[str]:
    parts = []
    if source.error is not None:
        parts.append(f"{'ivar' if source.is_ivar else 'error'} {source.error}")
    if source.missing:
        parts.append(f"missing {', '.join(source.missing)}")
    if source.has_limits:
        marks = " or ".join([*source.undetected, *filter(None, [source.flag])])
        bound = source.name if source.limit is None else source.limit
        parts.append(f"{marks} means {source.side} {bound}")
    return parts
