"""Training data with labels or targets: a sample of the rows that have one, and their blocks."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils.validation import column_or_1d

from armillary.errors import ArmillaryError
from armillary.estimators.inputs import Input, check_paired
from armillary.estimators.pool import Pool
from armillary.estimators.scaling import Scaling
from armillary.estimators.scan import usable_rows
from armillary.estimators.training_data import TrainingData
from armillary.features import Features
from armillary.features.extractor import Extractor, on_host
from armillary.features.options import Rules
from armillary.features.reader import ColumnReader
from armillary.features.schema import Schema
from armillary.parallel.block import Block, weights_of
from armillary.parallel.blocks import Blocks, MemoryBlocks, Part
from armillary.stats.additive import Additive, SumDict
from armillary.stats.moments import Floats
from armillary.stats.sampling import KeyedSample, Keys, keys_of, taken

LABELS = "<labels>"
MAX_CLASSES = 100
SAMPLE_ROWS, MIN_SAMPLE_ROWS, MAX_SAMPLE_VALUES = 10_000, 200, 2**22  # of each class
POOL_ROWS = 40_000  # of each class, for the last step. More rows no longer improve a surface


@dataclass(frozen=True, slots=True)
class LabeledBlock(Block):
    """A block of labelled rows. Its weights are never None."""

    classes: Any = None  # (row,) positions among the classes
    keys: Any = None  # (row,) uint64, hashed from the seed and the row's position


class LabeledRows(NamedTuple):
    """A whole unscaled block, and those of its rows that are usable and have a label."""

    block: Block
    positions: NDArray[np.intp]
    codes: NDArray[np.intp]  # for each position, its label's index in the `names`
    names: list[Any]  # the labels of this block
    keys: Keys  # for each position
    targets: Floats | None = None  # (row,) numbers or class numbers; NaN but at `positions`


class LabeledData(NamedTuple):
    """The classes of a table. In `data`, a class's weights add up to its number of rows."""

    names: NDArray[Any]
    counts: NDArray[np.int64]
    totals: Floats  # of the weights as they were given
    data: TrainingData
    rows: Blocks[LabeledRows]  # the whole table
    pool: Sequence[LabeledBlock]  # of each class, in random order

    def sample(self, times: float = 1) -> LabeledBlock:
        """Return up to so many times `SAMPLE_ROWS` rows of each class."""
        return _first_rows(self.pool, self.counts, round(times * SAMPLE_ROWS))

    @property
    def has_second_sample(self) -> bool:
        return min(map(len, self.pool)) >= 2 * SAMPLE_ROWS


@dataclass(frozen=True)
class _ClassStats(Additive):
    """The count, weight and sample candidates of one class. Those of two blocks add."""

    count: int
    weight: float
    candidates: KeyedSample


def labels_for(table: Input, y: Any, missing: Rules) -> Any:
    """Return a label for each row. `y` is an array, or a column or expression of the table."""
    if y is None:
        raise ArmillaryError("This model requires y to be passed, but the target y is None.")
    if isinstance(y, str):
        return ColumnReader(table.dataset, missing).evaluate(y)
    check_paired(table, y, "y")
    if isinstance(y, pd.Series) and not isinstance(y.dtype, np.dtype):
        y = y.to_numpy(object, na_value=None)
    y = y.to_dask_array(lengths=True) if hasattr(y, "to_dask_array") else y
    y = y.data if hasattr(y, "dims") else y
    labels = y if isinstance(y, da.Array) else column_or_1d(y, warn=True)
    if labels.shape != (table.n_rows,):
        raise ArmillaryError(f"y.shape == {labels.shape}, expected ({table.n_rows},).")
    return labels


def targets_for(table: Input, y: Any, missing: Rules, where: str | None) -> Any:
    """Return a number for each row. A column is checked for sentinels among the rows `where`."""
    targets, name = labels_for(table, y, missing), y if isinstance(y, str) else "y"
    if isinstance(targets, np.ndarray) and targets.dtype == object and not isinstance(y, str):
        with suppress(TypeError, ValueError):
            targets = targets.astype(np.float64)
    if targets.dtype.kind not in "fiub":
        raise ArmillaryError(
            f"The target {name} does not hold numbers. For classes, use `armillary classify`."
        )
    if isinstance(y, str):
        ColumnReader(table.dataset, missing).read([y], where).check()
    return targets


def find_classes(data: TrainingData, labels: Any, seed: int, pooled: bool) -> LabeledData:
    """Find and sample the classes in one pass. Rows with a blank label are left out.

    If `pooled`, a pool of each class stands in for all rows, unless they are too wide for that.
    """
    table = _labeled_rows(_read, data.features, data.schema, labels, seed)
    scaled: Any = table.map(partial(_scaled, data.scaling))
    size = int(np.clip(MAX_SAMPLE_VALUES // len(data.features), MIN_SAMPLE_ROWS, POOL_ROWS))
    found = scaled.reduce(_by_class, size, description="Finding classes")
    _check_labels(list(found))
    if len(found) < 2:
        raise ArmillaryError(
            f"The usable rows hold {len(found)} class{'es' * (not found)}. Label at least two."
        )
    names = sorted(found)
    counts = np.array([found[name].count for name in names])
    totals = np.array([found[name].weight for name in names])

    pool = [found[name].candidates.winners() for name in names]
    blocks, stand_in = scaled.map(partial(_numbered, names, counts / totals)), None
    if pooled and size == POOL_ROWS:
        blocks = MemoryBlocks.split(_first_rows(pool, counts, size))
        stand_in = Pool(blocks, float(counts.sum()))
    labelled = replace(
        data,
        features=replace(data.features, origin=None),  # so that checkpoints hash the labels too
        blocks=blocks,
        sample=_first_rows(pool, counts, SAMPLE_ROWS),
        n_usable=int(counts.sum()),
        pool=stand_in,
        total_weight=float(counts.sum()),
    )
    kind = object if isinstance(names[0], str) else None
    numbered = table.map(partial(_with_class_numbers, names))
    return LabeledData(np.array(names, kind), counts, totals, labelled, numbered, pool)


def _first_rows(pool: Sequence[Any], counts: NDArray[np.int64], size: int) -> LabeledBlock:
    """Join the classes' first rows. A class stays together, so a block of them has few classes."""
    parts = []
    for number, (rows, count) in enumerate(zip((one[:size] for one in pool), counts, strict=True)):
        weights = rows.weights * (count / rows.weights.sum())
        parts.append(replace(rows, weights=weights, classes=np.full(len(rows), number)))
    return LabeledBlock.concatenate(parts)


def find_targets(
    features: Features, schema: Schema, targets: Any, size: int, seed: int
) -> tuple[tuple[Block, Floats, Keys], Blocks[LabeledRows]]:
    """Return a sample of unscaled rows with their numeric targets and keys, and the whole table."""
    table = _labeled_rows(_read_targets, features, schema, targets, seed)
    return table.reduce(_candidates, size, description="Finding targets").winners(), table


def uniform(keys: Keys, stream: int) -> Floats:
    """Return a number in [0, 1) for each key. Different streams are independent."""
    multiplier = keys_of(stream, 1, 0) | np.uint64(1)
    return (keys * multiplier >> np.uint64(11)) / 2.0**53


def _labeled_rows(
    read: Any, features: Features, schema: Schema, labels: Any, seed: int
) -> Blocks[LabeledRows]:
    extractor = Extractor(features, schema)
    parts = Blocks.of(extractor.arrays(schema) | {LABELS: labels})
    return parts.map(partial(read, extractor, seed))


def _read_targets(extractor: Extractor, seed: int, part: Part) -> LabeledRows:
    columns = dict(part.columns)
    given = np.asarray(columns.pop(LABELS), np.float64)
    block, targets = extractor.features(on_host(columns)), np.full(len(given), np.nan)
    rows = usable_rows(block)
    rows = rows[~np.isnan(given[rows])]
    targets[rows] = given[rows]
    keys = keys_of(part.first_row, len(given), seed + 1)[rows]
    return LabeledRows(block, rows, np.zeros_like(rows), [], keys, targets)


def _candidates(size: int, rows: LabeledRows) -> KeyedSample:
    labelled = taken((rows.block, rows.targets), rows.positions)
    return KeyedSample.of(size, rows.keys, (*labelled, rows.keys))


def _read(extractor: Extractor, seed: int, part: Part) -> LabeledRows:
    columns = dict(part.columns)
    labels = np.asarray(columns.pop(LABELS))
    codes, found = pd.factorize(labels.astype(object) if labels.dtype.kind in "TU" else labels)
    names = [_plain(label) for label in found.tolist()]
    block = extractor.features(on_host(columns))
    rows = usable_rows(block)
    rows = rows[np.array([*(name != "" for name in names), False])[codes[rows]]]
    keys = keys_of(part.first_row, len(labels), seed + 1)[rows]
    return LabeledRows(block, rows, codes[rows], names, keys)


def _scaled(scaling: Scaling, rows: LabeledRows) -> tuple[LabeledBlock, list[Any]]:
    """Return the scaled labelled rows, whose classes index this block's list of labels."""
    block = scaling.apply(taken(rows.block, rows.positions))
    arrays = block.values, block.errors, block.limits, weights_of(block)
    return LabeledBlock(*arrays, rows.codes, rows.keys), rows.names


def _plain(label: Any) -> Any:
    if isinstance(label, float) and label.is_integer():
        return int(label)
    label = label.decode() if isinstance(label, bytes) else label
    return label.strip() if isinstance(label, str) else label


def _by_class(size: int, read: tuple[LabeledBlock, list[Any]]) -> SumDict:
    block, names = read
    present = np.flatnonzero(np.bincount(block.classes))
    _check_labels([names[code] for code in present])
    found = SumDict({})
    for code in present:
        rows = np.flatnonzero(block.classes == code)
        candidates = KeyedSample.of(size, block.keys, block, rows)
        weight = np.asarray(block.weights)[rows].sum()
        found += SumDict({names[code]: _ClassStats(len(rows), weight, candidates)})
    return found


def _check_labels(names: list[Any]) -> None:
    kinds = {isinstance(name, str) for name in names}
    if odd := [name for name in names if not isinstance(name, str | int)]:
        raise ArmillaryError(
            f"Unknown label type: continuous or other values, such as {odd[0]!r}. Classes are "
            "text, whole numbers or a condition such as 'redshift > 2'."
        )
    if len(kinds) > 1:
        raise ArmillaryError("Unknown label type: a mix of text and numbers. Use one or the other.")
    if len(names) > MAX_CLASSES:
        raise ArmillaryError(f"The labels name more than {MAX_CLASSES} classes. Merge some.")


def _numbered(
    classes: list[Any], factors: Floats, read: tuple[LabeledBlock, list[Any]]
) -> LabeledBlock:
    block, names = read
    numbers = _positions(names, classes)[block.classes]
    return replace(block, classes=numbers, weights=block.weights * factors[numbers])


def _with_class_numbers(classes: list[Any], rows: LabeledRows) -> LabeledRows:
    targets = np.full(len(rows.block), np.nan)
    targets[rows.positions] = _positions(rows.names, classes)[rows.codes]
    return rows._replace(targets=targets)


def _positions(names: list[Any], classes: list[Any]) -> NDArray[np.intp]:
    return pd.Index(classes, object).get_indexer(pd.Index(names, object))
