"""Reading any table as a fitted model's features, validated against what the fit saw."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple
from uuid import uuid4

import dask.array as da
import numpy as np

from armillary.errors import ArmillaryError
from armillary.estimators import validation
from armillary.estimators.inputs import Input, accept
from armillary.estimators.scan import Scanner, check_unpaired_zeros, scan_notes, with_typical_errors
from armillary.features import FeatureOptions, Features
from armillary.features.adapt import Translation, adapt, as_values, carried_sources, translate
from armillary.features.expression import Column
from armillary.features.extractor import Extractor, on_host, pair_arrays
from armillary.features.options import Names, Rules
from armillary.features.query import SAMPLE_WEIGHT, Query, names_in
from armillary.features.reader import ColumnBlocks
from armillary.features.resolve import new_sources, resolve
from armillary.features.schema import Schema
from armillary.features.sources import Arrays, arrays_of, fingerprint
from armillary.features.validation import Findings, Validator
from armillary.options.spelling import spell
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks, MemoryBlocks, Part
from armillary.parallel.gpu import to_host
from armillary.parallel.lazy import lazy_column, reader_of
from armillary.stats.moments import bounds_of

# A long table is validated at once in a few runs of rows, the pilot, and the rest as it is read.
PILOT_RUNS = 8
PILOT_VALUES = 2**23
PILOT_SAMPLE = 2048

log = logging.getLogger(__name__)


def read(
    table: Input, features: Features, *, pick: Callable[[Part], Part] | None = None, **options: Any
) -> Blocks[Block]:
    """Return every row, unscaled. A row outside the model's condition has weight 0.

    `pick` takes some rows of each block before any work on them. The options are `reader`'s.
    """
    arrays, extract = reader(table, features, **options)
    blocks = Blocks.of(arrays)
    return (blocks.map(pick) if pick else blocks).map(extract)


def reader(
    table: Input,
    features: Features,
    *,
    columns: Rules = None,
    absent: Names = None,
    force: bool = False,
    overrides: FeatureOptions | None = None,
    sparse: bool = False,
    fit_record: dict[str, Any] | None = None,
    is_validated: bool = False,
) -> tuple[dict[str, Any], Callable[[Part], Block]]:
    """Return the arrays to read, and the function that turns a part of them into features.

    `columns` and `absent` name the model's columns, and `overrides` say how to read the table's.
    With `sparse`, blocks of a sparse matrix stay sparse where possible. `fit_record` holds the
    feature options recorded in the fit's catalogue: if this table records the same ones, the fit's
    own options still take precedence.
    `is_validated` skips the sentinel check, for rows on which `project` has already run it.
    """
    compares = not (force or table.is_array)
    plain = table.plain_array
    if plain is not None and features.array_width and not (columns or absent or overrides):
        plan = _plan_for_arrays(_ByIdentity(features, id(features)), plain.shape[1], plain.dtype)
        schema = table.schema
    else:
        plan, schema = _plan(table, features, columns, absent, overrides, fit_record, compares)
    model, translation, adapted, scanner, extractor, lacks_errors = plan
    validator = scanner.validator
    arrays = extractor.arrays(schema) | validator.arrays(schema)
    is_known = features.origin and features.origin == fingerprint(arrays) and not features.where
    stays_lazy = table.lazy and (is_known or not table.is_catalogue)
    if plain is not None and extractor.only_copies and not is_validated:  # no notes can arise
        pilot = _pilot(arrays, table.n_rows)
        is_validated = pilot.n_rows == table.n_rows
        findings = pilot.reduce(_findings, extractor, validator)
        validator.validate(findings, partial=not is_validated)
    elif lacks_errors or not (stays_lazy or is_validated):
        pilot = _pilot(scanner.arrays(schema), table.n_rows)
        is_validated |= pilot.n_rows == table.n_rows
        stats = scanner.scan(pilot, PILOT_SAMPLE * (lacks_errors or not table.is_array), seed=0)
        validator.validate(stats.findings, partial=not is_validated)
        sample = stats.candidates.winners()
        check_unpaired_zeros(replace(adapted, condition=None), schema, sample)
        if compares:
            validation.check_ranges(model, translation, adapted, sample, table.name)
        if lacks_errors:
            adapted = with_typical_errors(adapted, sample)
            extractor = Extractor(adapted, schema)
        for note in scan_notes(adapted, stats):
            log.warning(
                spell(
                    note if is_validated else f"Among {pilot.n_rows:,} rows checked first: {note}"
                )
            )
    return arrays, partial(_extract, extractor, None if is_validated else validator, sparse)


def weighted_rows(features: Features, table: Input, where: str | None = None) -> ColumnBlocks:
    """Blocks that give each row its `sample_weight`, times the weight it would have in the fit.

    A fit's weights are valid only within its condition, which `where` may replace.
    """
    schema, weights = table.schema, features.weights
    condition = schema.condition(where) if where else features.condition
    if not schema.addresses.keys() >= set(names_in(weights)):
        log.warning(spell("%s lacks the model's --weights, so all rows count alike."), table.name)
        weights = None
    if weights is None or not schema.addresses.keys() >= set(names_in(condition)):
        condition = None
    names = names_in(condition, weights)
    sources = new_sources(names, schema) | carried_sources(features, {}, schema) if names else {}
    query = Query(schema, sources, None, condition, weights)
    given = (
        {SAMPLE_WEIGHT: table.beside["sample_weight"]} if "sample_weight" in table.beside else {}
    )
    return ColumnBlocks.of(query, arrays_of(query.variables, schema)).beside(given)


def row_weights(features: Features, table: Input, where: str | None = None) -> list[Any]:
    """The weights of `weighted_rows` as a list of one array, or of none if all rows count once."""
    rows = weighted_rows(features, table, where)
    return [rows.array(attrgetter("weights"))] if rows.arrays else []


class _Plan(NamedTuple):
    """How to read a table. It depends on the table's columns, but not on its rows."""

    model: Features
    translation: Translation
    adapted: Features
    scanner: Scanner
    extractor: Extractor
    lacks_errors: bool  # whether typical errors must still be estimated from a sample


def _plan(
    table: Input,
    features: Features,
    columns: Rules = None,
    absent: Names = None,
    overrides: FeatureOptions | None = None,
    fit_record: dict[str, Any] | None = None,
    compares: bool = False,
) -> tuple[_Plan, Schema]:
    model, translation = _matched(table, features, columns, absent)
    recorded = None if table.recorded == fit_record and not translation else table.recorded
    adapted = adapt(model, table.schema, translation, recorded, overrides or FeatureOptions())
    adapted, schema = pair_arrays(adapted, table.schema, table.beside)
    if compares:
        validation.check_units(model, translation, schema)
    scanner = Scanner(adapted, schema, weighs=False)
    reads_more = adapted.under("asinh") or adapted.condition or adapted.weights or table.beside
    extractor = Extractor(adapted, schema) if reads_more else scanner.extractor
    lacks_errors = any(isinstance(s.error, str) and not s.typical_error for s in adapted.inputs)
    return _Plan(model, translation, adapted, scanner, extractor, lacks_errors), schema


@dataclass(frozen=True)
class _ByIdentity:
    """A cache key that goes by identity, because comparing thousands of features is slow."""

    features: Features = field(compare=False)
    identity: int


@lru_cache(maxsize=8)
def _plan_for_arrays(key: _ByIdentity, width: int, dtype: Any) -> _Plan:
    """Cache the plan, which takes longer to make than projecting a thousand rows."""
    return _plan(accept(np.empty((1, width), dtype)), key.features)[0]


def _findings(extractor: Extractor, validator: Validator, part: Part) -> Findings:
    return _scan(validator, part.columns, extractor.sources(part.columns))


def _scan(validator: Validator, arrays: Arrays, sources: Block) -> Findings:
    return validator.scan(arrays, sources, bounds_of(sources.values), None)


def _extract(extractor: Extractor, validator: Validator | None, sparse: bool, part: Part) -> Block:
    arrays = on_host(part.columns)
    if sparse and (block := extractor.sparse_features(arrays)) is not None:
        return block
    sources = extractor.sources(arrays)
    if validator is not None:
        validator.validate(_scan(validator, arrays, sources), partial=True)
    return extractor.deriver.derive(sources)


def _matched(
    table: Input, features: Features, columns: Rules, absent: Names
) -> tuple[Features, Translation]:
    """Match columns by name if both sides have names, and otherwise by position."""
    translation = translate(features, table.schema, columns, absent)
    if columns or not (table.is_array or features.array_width):
        return features, translation
    given = table.default_columns
    if not table.is_array and all(s.name in table.schema.addresses for s in features.inputs):
        return features, translation
    if not given and "features" in (table.recorded or ()):
        given = resolve(FeatureOptions(), table.schema, table.recorded).names
    if not given:
        return features, translation

    fitted = features.frame_columns or [f"x{i}" for i in range(features.array_width or 0)]
    if len(given) != len(fitted):
        if len(given) != len(features):
            raise ArmillaryError(
                f"X has {len(given)} features, but Armillary is expecting "
                f"{features.n_features_in} features as input, as in the fit."
            )
        features, fitted = as_values(features), features.names
    pairs = zip(fitted, given, strict=True)
    return features, {old: Column(new) for old, new in pairs if old != new} | dict(translation)


def _pilot(arrays: dict[str, Any], n_rows: int) -> Blocks[Part]:
    """Return all rows if they are few, and otherwise evenly spaced runs of rows."""
    width = sum(int(np.prod(array.shape[1:])) for array in arrays.values())
    length = max(PILOT_VALUES // width // PILOT_RUNS, 1)
    if n_rows <= 2 * length * PILOT_RUNS:
        return Blocks.of(arrays)
    starts = np.linspace(0, n_rows - length, PILOT_RUNS).astype(int).tolist()
    if all(isinstance(array, np.ndarray) for array in arrays.values()):  # these need no copy
        parts = [Part(s, {name: a[s : s + length] for name, a in arrays.items()}) for s in starts]
        return MemoryBlocks(parts, (length,) * len(starts))
    return Blocks.of({name: _runs(array, starts, length) for name, array in arrays.items()})


def _read_run(read: Any, starts: list[int], length: int, first: int, stop: int) -> Any:
    start = starts[first // length]
    return read(start, start + length)


def _runs(array: Any, starts: list[int], length: int) -> Any:
    if hasattr(array, "toarray"):
        return array[np.add.outer(starts, np.arange(length)).ravel()]
    if read := reader_of(array):  # slicing thousands of lazy columns would take half a minute
        chunks = (length,) * len(starts)
        run = partial(_read_run, read, starts, length)
        return lazy_column(run, chunks, np.empty((0, *array.shape[1:]), array.dtype), uuid4().hex)
    runs = [array[start : start + length, ...] for start in starts]
    return (
        da.concatenate(runs)
        if isinstance(array, da.Array)
        else np.concatenate([*map(to_host, runs)])
    )
