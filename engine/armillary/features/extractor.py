"""Extracts a model's features and row weights from the raw arrays of a block."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse

from armillary.errors import ArmillaryError
from armillary.features.algebra import OPERATIONS, calculate, sparse_values
from armillary.features.definition import Features
from armillary.features.expression import Column, leaves_of
from armillary.features.measured import Measured, either
from armillary.features.query import SAMPLE_WEIGHT, Query
from armillary.features.schema import Schema, Variable
from armillary.features.sources import Arrays, SourceReader, arrays_of, as_index
from armillary.parallel.block import Block
from armillary.parallel.gpu import is_on_device, to_host, type_of


class Deriver:
    """Computes features from their sources: plain columns in bulk, and each expression once."""

    def __init__(self, features: Features) -> None:
        inputs, items = features.inputs, features.items
        position = {source.name: index for index, source in enumerate(inputs)}
        self.width = len(items)
        self.typical_errors = np.array([source.typical_error for source in inputs])
        self.floors = np.array([(s.floor, s.relative_floor) for s in inputs]).T
        self.floors *= [source.error is not None for source in inputs]
        self.softening = np.array([item.softening for item in items])

        # Where each column and each vector of the expressions lies among the sources.
        self.places: dict[Any, Any] = {}
        for leaf in (
            leaf for t in features.trees if not isinstance(t, Column) for leaf in leaves_of(t)
        ):
            if isinstance(leaf, Column):
                self.places[leaf.name] = position[leaf.name]
            else:
                self.places[leaf.names] = as_index([position[name] for name in leaf.names])

        plain, computed = defaultdict(list), defaultdict(list)
        for index, (_, tree, transform, _, element) in enumerate(items):
            transform = transform if transform in OPERATIONS else ""
            if isinstance(tree, Column):
                plain[transform].append((index, position[tree.name]))
            else:
                computed[id(tree), transform].append((index, element or 0))
        self.expressions: list[tuple[Any, ...]] = [
            (items[pairs[0][0]].tree, transform, *map(as_index, zip(*pairs, strict=True)))
            for (_, transform), pairs in computed.items()
        ]
        self.columns = [
            (transform, *map(as_index, zip(*pairs, strict=True)))
            for transform, pairs in plain.items()
        ]
        self.changes_nothing = plain[""] == [(index, index) for index in range(self.width)]

    @np.errstate(all="ignore")
    def derive(self, sources: Block, invalid: NDArray[np.int64] | None = None) -> Block:
        """The features. Counts of undefined values, such as log(-1), are added to `invalid`."""
        sources = Block(sources.values, self._errors(sources), sources.limits, sources.weights)
        if self.changes_nothing:
            return _tidied(sources, in_place=False)
        return _tidied(self._computed(sources, invalid), in_place=True)

    def _computed(self, sources: Block, invalid: NDArray[np.int64] | None) -> Block:
        shape = (len(sources), self.width)
        # Errors are never centred, so they need no more digits; only an expression more range.
        kind = np.float64 if self.expressions or sources.errors is None else sources.errors.dtype
        features = Block(
            np.empty(shape, np.float64, "F"),
            None if sources.errors is None else np.empty(shape, kind, "F"),
            None if sources.limits is None else np.empty(shape, np.int8, "F"),
            sources.weights,
        )
        for transform, targets, origins in self.columns:
            part = _columns(sources, origins, "")
            present = part.values == part.values if transform and invalid is not None else None
            part = self._transform(part, transform, targets)
            _store(
                features, targets, _valid(part, present, invalid, targets) if transform else part
            )

        def lookup(name: Any) -> Measured:
            return _columns(sources, self.places[name], name, transpose=True)

        for tree, transform, targets, elements in self.expressions:
            whole, present = calculate(tree, lookup), None
            pick = partial(_as_columns, whole.values.shape, elements)
            if invalid is not None:
                operands = (calculate(leaf, lookup) for leaf in leaves_of(tree, reduced=False))
                present = pick(~either(whole.unknown, *(np.isnan(o.values) for o in operands)))
            noise: dict[Any, Any] = {"": pick(whole.errors)} if whole.noise else {}
            part = Measured(pick(whole.values), noise, pick(whole.limits), pick(whole.unknown))
            part = self._transform(part, transform, targets)
            _store(features, targets, _valid(part, present, invalid, targets))
        return features

    def derive_sparse(self, sources: Any) -> Any:
        """The features as CSR, or None unless they are columns or one vector that keeps zeros."""
        if self.changes_nothing:
            return sources
        if len(self.expressions) != 1 or any(self.columns):
            return None
        tree, transform, _, elements = self.expressions[0]

        def lookup(name: Any) -> Measured:
            if isinstance(name, str):
                return Measured(sources[:, [self.places[name]]].toarray()[:, 0])
            return Measured(sources[:, self.places[name]].T)

        values = None if transform else sparse_values(tree, lookup)
        return None if values is None else values.T[:, elements]

    def _errors(self, sources: Block) -> NDArray[Any] | None:
        errors = sources.errors
        if errors is None:
            return None
        if (unusable := np.isnan(errors)).any():
            errors = errors.copy("K")
            np.copyto(errors, self.typical_errors.astype(errors.dtype), where=unusable)
        if self.floors.any():
            absolute, relative = self.floors
            floors = np.hypot(absolute, relative * sources.values) if relative.any() else absolute
            errors = np.sqrt(np.square(errors, dtype=np.float64) + floors**2)
        return errors

    def _transform(self, part: Measured, transform: str, targets: Any) -> Measured:
        """Apply a transform. All of them are increasing, so a limit keeps its side."""
        if not transform:
            return part
        function, (slope_at,), _ = OPERATIONS[transform]
        softening = self.softening[targets]
        values = part.values / softening
        slope = slope_at(values) / softening if part.noise else None
        noise = {name: shift * slope for name, shift in part.noise.items()}
        return part._replace(values=function(values), noise=noise)


def _tidied(block: Block, *, in_place: bool) -> Block:
    """Blank the values whose errors are infinite, and the limits of missing values."""
    values, errors, limits = block.values, block.errors, block.limits
    if errors is not None and (unbounded := ~(errors < np.inf)).any():
        if not in_place:
            values, errors = values.copy("K"), errors.copy("K")
        np.copyto(values, np.nan, where=unbounded)
        np.copyto(errors, 0, where=unbounded)
    if limits is not None:
        limits = limits * (values == values).view(np.int8)
    return Block(values, errors, limits, block.weights)


def _columns(block: Block, index: Any, name: Any, transpose: bool = False) -> Measured:
    values, errors, limits = (
        part if part is None else part[:, index].T if transpose else part[:, index]
        for part in (block.values, block.errors, block.limits)
    )
    return Measured(values, {} if errors is None else {name: errors}, limits)


def _as_columns(shape: tuple[int, ...], elements: Any, array: Any) -> Any:
    """Some elements of a vector, or the one of a column, as a (row, element) array."""
    if array is None:
        return None
    whole = array if np.shape(array) == shape else np.broadcast_to(array, shape)
    return np.atleast_2d(whole)[elements].T


def _valid(part: Measured, present: Any, invalid: Any, targets: Any) -> Measured:
    """Mark as missing what came out infinite, undefined or limited on both sides."""
    failed = ~np.isfinite(part.values)
    if invalid is not None:
        invalid[targets] += np.count_nonzero(failed & present, axis=0)
    values = part.values.astype(np.float64, copy=False)
    np.copyto(values, np.nan, where=either(failed, part.unknown))
    return part._replace(values=values)


def _store(features: Block, targets: Any, part: Measured) -> None:
    features.values[:, targets] = part.values
    if features.errors is not None:
        shifts = list(part.noise.values())
        features.errors[:, targets] = np.abs(shifts[0]) if len(shifts) == 1 else part.errors
    if features.limits is not None:
        features.limits[:, targets] = 0 if part.limits is None else part.limits


# The keys of arrays that were given beside a table. No column has such a name.
ERRORS, LIMITS = "<errors>", "<limits>"


def pair_arrays(
    features: Features, schema: Schema, beside: Mapping[str, Any]
) -> tuple[Features, Schema]:
    """Pair the features' columns with arrays of errors and limits, by position.

    Such an array has a column for each of the table's, or else for each that the features use.
    """
    if not beside:
        return features, schema
    inputs, places = features.inputs, {}
    for name in beside.keys() - {"sample_weight"}:
        width, used = beside[name].shape[1], [source.name for source in inputs]
        if width == len(schema.addresses) and schema.addresses.keys() >= {*used}:
            used = list(schema.addresses)
        places[name] = {column: index for index, column in enumerate(used)}
        if width != len(used):
            raise ArmillaryError(
                f"{name} has {beside[name].shape[1]} columns, but the features use {len(inputs)}."
            )
    sources = dict(features.sources)
    for source in inputs:
        if "errors" in beside:
            index = places["errors"][source.name]
            source = source._replace(error=f"{ERRORS}[{index}]", is_ivar=False)
        if "limits" in beside:
            index = places["limits"][source.name]
            source = source._replace(flag=f"{LIMITS}[{index}]", side="<>", limit=None)
        sources[source.name] = source
    variables = {f"<{name}>": Variable(array) for name, array in beside.items()}
    return replace(features, sources=sources), replace(
        schema, variables={**schema.variables, **variables}
    )


class Extractor:
    """Reads features and weights from blocks. It holds no data, so it can be sent to workers."""

    def __init__(self, features: Features, schema: Schema, *, weighs: bool = True) -> None:
        """With `weighs=False`, the weights and the condition are ignored."""
        condition, weights = (features.condition, features.weights) if weighs else (None, None)
        self.query = Query(schema, features.sources, condition=condition, weights=weights)
        self.reader = SourceReader(features.inputs, schema, features.sources)
        self.deriver = Deriver(features)
        self.variables = [*self.reader.variables, *self.query.variables]
        if weighs and SAMPLE_WEIGHT in schema.variables:
            self.variables.append(SAMPLE_WEIGHT)

    @property
    def only_copies(self) -> bool:
        """Whether the features are one whole array, as it is."""
        return self.reader.only_copies and self.deriver.changes_nothing and len(self.variables) == 1

    def on_device(self, arrays: Arrays) -> Any:
        """The features, if they are one whole array of floats on a GPU, and otherwise None."""
        first, *others = arrays.values()
        is_whole = is_on_device(first) and self.only_copies and not others and first.shape[0]
        return first if is_whole and type_of(first) in (np.float32, np.float64) else None

    def arrays(self, schema: Schema) -> dict[str, Any]:
        return arrays_of(self.variables, schema)

    def sources(self, arrays: Arrays) -> Block:
        """The columns that the features are made from. Rows outside the condition weigh 0."""
        block = self.reader.read(arrays)
        weights = self._weights(arrays)
        return Block(block.values, block.errors, block.limits, weights)

    def features(self, arrays: Arrays) -> Block:
        return self.deriver.derive(self.sources(arrays))

    def sparse_features(self, arrays: Arrays) -> Block | None:
        """The features with CSR values, if they come from a sparse matrix and are finite."""
        sources = self.reader.sparse(arrays)
        values = None if sources is None else self.deriver.derive_sparse(sources)
        if values is None or not np.isfinite(values.data).all():
            return None
        return Block(values, weights=self._weights(arrays))

    def _weights(self, arrays: Arrays) -> NDArray[np.float64] | None:
        given = arrays[SAMPLE_WEIGHT] if SAMPLE_WEIGHT in self.variables else None
        return self.query.row_weights(self.query.lookup(arrays), given)


@dataclass(frozen=True)
class CountPreparation:
    """Filters and normalises raw counts. Rows are cells or libraries, and features are genes."""

    normalize: bool = False
    library_size: float | None = None  # the total to which each row is scaled
    min_genes: int | None = None
    min_counts: float | None = None
    log1p: bool = False

    @property
    def filters_cells(self) -> bool:
        return bool(self.normalize or self.library_size or self.min_genes or self.min_counts)

    def prepare(self, raw: Block) -> Block:
        """Sparse values stay sparse. A cell that fails a filter or has no counts weighs 0."""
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


def on_host(arrays: Arrays) -> Arrays:
    """The arrays, copied from the GPU if they are on one."""
    return {name: to_host(array) for name, array in arrays.items()}
