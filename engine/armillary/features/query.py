"""Evaluates columns, a condition and row weights on the arrays of one block."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.features import dates
from armillary.features.algebra import COMPARE, DateExample, Lookup, calculate, holds, plain_values
from armillary.features.definition import Source
from armillary.features.expression import (
    Call,
    Column,
    Node,
    Vector,
    is_condition,
    leaves_of,
    names_of,
    numbers_of,
)
from armillary.features.measured import Measured, either
from armillary.features.schema import Schema, kind_of
from armillary.features.sources import Arrays, SourceReader, refuse_if_flagged, unused_flags
from armillary.stats.additive import SumDict
from armillary.stats.sentinels import WIDE, Extremes, refuse

# The key of weights that were given as an array beside a table. No column has this name.
SAMPLE_WEIGHT = "<sample_weight>"

Chosen = NDArray[np.bool_] | None


class Normalizer(Protocol):
    """Gives some columns as normalised counts, which depend on the other columns of their row."""

    positions: Mapping[str, int]
    variables: list[str]

    def values(self, arrays: Arrays) -> Any:
        """The (row, position) matrix of normalised counts, dense or sparse."""


class _SentinelCheck(NamedTuple):
    names: list[str]
    condition: Node | None  # if given, the rows that it selects are the ones to check
    real: list[float]  # values that are never taken for sentinels here
    is_vector: bool = False  # whether the names are read together
    is_weight: bool = False  # a whole class may be given one large weight, which is then no code


class Query:
    """Some expressions, a condition and row weights, with the rules for reading their columns.

    Fits, analyses, views and exports all evaluate columns through this class, so missing codes,
    limits and weights mean the same in each. It holds no data, so it can be sent to workers.
    """

    def __init__(
        self,
        schema: Schema,
        sources: Mapping[str, Source],
        trees: Mapping[str, Node] | None = None,
        condition: Node | None = None,
        weights: Node | None = None,
        normalizer: Normalizer | None = None,
        features: Sequence[Source] = (),
    ) -> None:
        """`features` are columns that the caller reads itself, whose flags are checked too."""
        self.table, self.trees = schema.name, dict(trees or {})
        self.condition, self.weights, self.normalizer = condition, weights, normalizer
        normalized = normalizer.positions if normalizer else {}
        self._readers: dict[Column | Vector, SourceReader] = {}
        for leaf in _leaves_in(*self.trees.values(), condition, weights):
            raw = [sources[n]._replace(error=None) for n in names_of(leaf) if n not in normalized]
            if len(raw) == len(names_of(leaf)):
                self._readers[leaf] = SourceReader(raw, schema, sources)
            elif raw:
                raise ArmillaryError(
                    f"The model of {self.table} normalised some of {leaf}, but not {raw[0].name}, "
                    "so they cannot form one vector. Narrow the glob, or use the catalogue."
                )
        self._trusted = {n for leaf in self._readers for n in names_of(leaf) if sources[n].trusted}
        self._checks = self._plan_checks(schema)
        self._plan_flag_checks(schema, sources, features)
        own = [name for reader in self._readers.values() for name in reader.variables]
        self.variables = list(dict.fromkeys(own + (normalizer.variables if normalizer else [])))
        self._evaluate: Callable[[Node, Lookup], Any] = plain_values
        self.date_examples = date_examples(
            (*self.trees.values(), condition), schema, partial(_blocks_of, schema)
        )

    @property
    def has_checks(self) -> bool:
        """Whether any column could hold an undeclared sentinel or undeclared limits."""
        return bool(self._checks or self.unused_flags)

    @property
    def has_limits(self) -> bool:
        return any(reader.has_limits for reader in self._readers.values())

    def using(self, evaluate: Callable[[Node, Lookup], Any]) -> Self:
        """The same query, with another function in place of `plain_values`."""
        query = copy(self)
        query._evaluate = evaluate
        return query

    def lookup(self, arrays: Arrays) -> Lookup:
        """A function that reads a column or a vector of the block by name, at most once."""
        normalized, by_column = cache(partial(self._normalized, arrays)), arrays
        if sum(isinstance(leaf, Column) for leaf in self._readers) > 1:
            by_column = {**arrays, **{name: _by_column(arrays[name]) for name in self.variables}}
        column, vector = partial(self._column, by_column), partial(self._vector, arrays)

        def read(name: Any) -> Measured:
            if isinstance(name, DateExample):
                return Measured(self.date_examples.get(name.column))
            return (column if isinstance(name, str) else vector)(normalized, name)

        return cache(read)

    def values(self, lookup: Lookup) -> dict[str, Any]:
        """Each expression's values: booleans for a condition, and NaN for all but measurements."""
        return {
            key: (holds if is_condition(tree) else self._evaluate)(tree, lookup)
            for key, tree in self.trees.items()
        }

    def row_weights(self, lookup: Lookup, given: Any = None) -> NDArray[np.float64] | None:
        """The product of the query's weights and any `given` ones, or None if all rows count once.

        A row weighs 0 if it fails the condition or its weight is missing.
        """
        factors = {} if given is None else {"sample_weight": given}
        if self.weights is not None:
            values, _, limits, unknown = calculate(self.weights, lookup)
            blank = either(unknown, None if limits is None else limits != 0)
            values = values if blank is None else np.where(blank, 0, values)
            factors[f"--weights in {self.table}"] = values
        chosen = None if self.condition is None else holds(self.condition, lookup)
        weights = None if chosen is None else chosen.astype(np.float64)
        for name, factor in factors.items():
            factor = np.asarray(factor if chosen is None else np.where(chosen, factor, 0), float)
            if not ((factor >= 0) & (factor < np.inf)).all():
                factor = _without_missing(factor, name)
            weights = factor if weights is None else weights * factor
        return weights

    def scan(self, lookup: Lookup, chosen: Chosen = None) -> SumDict:
        """The extremes of the columns among the `chosen` rows, for `validate`.

        It stops at once at a flagged limit that would be taken for a measurement.
        """
        for flag, name in self.unused_flags.items():
            marks, _, _, blank = lookup(flag)
            skipped = either(blank, None if chosen is None or flag in self._deciding else ~chosen)
            refuse_if_flagged(marks if skipped is None else marks[~skipped], flag, name, self.table)
        found = SumDict()
        for number, (names, condition, _, is_vector, is_weight) in enumerate(self._checks):
            if is_vector:
                columns = plain_values(Vector(tuple(names)), lookup)
            else:
                columns = [plain_values(Column(name), lookup) for name in names]
            values = np.array(columns, np.result_type(np.float32, *{c.dtype for c in columns}))
            rows = chosen if condition is None else holds(condition, lookup)
            extremes = Extremes.of(values.T, None, rows)
            found[number] = replace(extremes, outermost=None) if is_weight else extremes
        return found

    def validate(self, found: SumDict, *, partial: bool = False) -> None:
        """Stop at an undeclared sentinel, given the sum of the scans of all blocks, or of some."""
        for number, extremes in found.items():
            names, _, real, *_ = self._checks[number]
            suspects = [
                suspect
                for suspect in extremes.suspects()
                if suspect.value not in real and names[suspect.column] not in self._trusted
            ]
            refuse(suspects, names, self.table, partial, limits=False)

    def _plan_flag_checks(
        self, schema: Schema, sources: Mapping[str, Source], features: Sequence[Source]
    ) -> None:
        read = (sources[name] for leaf in self._readers for name in names_of(leaf))
        found = unused_flags([*features, *read], schema)

        def overlooked(tree: Node | None) -> set[str]:
            # An expression that names the flag, as in `l_x != '<' and x < 26`, allows for it.
            names = set(names_of(tree) if found else ())
            return {flag for flag, name in found.items() if name in names and flag not in names}

        # A limit can change which rows the condition chooses, so these count in all rows.
        self._deciding = overlooked(self.condition)
        flags = self._deciding.union(*map(overlooked, (*self.trees.values(), self.weights)))
        given = {source.name for source in features}
        self.unused_flags = {f: name for f, name in found.items() if f in flags or name in given}
        for flag in self.unused_flags:
            self._readers.setdefault(Column(flag), SourceReader([Source(flag)], schema, {}))

    def _plan_checks(self, schema: Schema) -> list[_SentinelCheck]:
        def doubtful(*trees: Node | None) -> list[str]:
            read = (leaf for leaf in _leaves_in(*trees) if leaf in self._readers)
            names = (leaf.name for leaf in read if isinstance(leaf, Column))
            return [name for name in names if schema.is_numeric(name) and name not in self._trusted]

        def has_doubts(vector: Vector) -> bool:
            # Checking an expression matrix would make it dense, and 99 is just a count there.
            is_matrix = is_gene(vector.names[0]) and schema.variable(vector.names[0]).labels
            return vector in self._readers and not (is_matrix or self._trusted >= {*vector.names})

        def is_gene(name: str) -> bool:
            return len(schema.members[schema.addresses[name].variable]) >= WIDE

        conditions = [tree for tree in self.trees.values() if is_condition(tree)]
        conditions += [] if self.condition is None else [self.condition]
        names = doubtful(*(tree for tree in self.trees.values() if not is_condition(tree)))
        checks = [
            # `mag < 90` avoids a code of 99, and `mag == 99` spells it out and so may select it.
            *(_SentinelCheck(doubtful(tree), tree, numbers_of(tree)) for tree in conditions),
            _SentinelCheck(doubtful(self.weights), None, [0], is_weight=True),
            _SentinelCheck([name for name in names if not is_gene(name)], None, []),
            # Counts and their logarithms often rest on 0 or -1.
            _SentinelCheck([name for name in names if is_gene(name)], None, [0, -1]),
        ]
        for tree in (*self.trees.values(), self.condition, self.weights):
            rows, real = (tree, numbers_of(tree)) if tree and is_condition(tree) else (None, [])
            for leaf in _leaves_in(tree):
                if isinstance(leaf, Vector) and has_doubts(leaf):
                    floors = [0, -1] if is_gene(leaf.names[0]) else []
                    checks.append(_SentinelCheck([*leaf.names], rows, [*real, *floors], True))
        return [check for check in checks if check.names]

    def _normalized(self, arrays: Arrays) -> Any:
        assert self.normalizer
        return _by_column(self.normalizer.values(arrays))

    def _column(self, arrays: Arrays, normalized: Callable[[], Any], name: str) -> Measured:
        if reader := self._readers.get(Column(name)):
            return reader.measured(arrays)
        assert self.normalizer
        position = self.normalizer.positions[name]
        values = normalized()[:, position : position + 1]
        return Measured((values.toarray() if hasattr(values, "toarray") else values)[:, 0])

    def _vector(
        self, arrays: Arrays, normalized: Callable[[], Any], names: tuple[str, ...]
    ) -> Measured:
        if reader := self._readers.get(Vector(names)):
            return reader.vector(arrays)
        assert self.normalizer
        values = normalized()[:, [self.normalizer.positions[name] for name in names]]
        return Measured(_by_column(values.T))


def date_examples(
    trees: Iterable[Node | None], schema: Schema, blocks_of: Callable[[str], Iterable[Any]]
) -> dict[str, str]:
    """For each column of text that is compared as dates, one that shows its order of day and month.

    A block's own dates may all be ambiguous, so the order is judged once, for the whole column.
    """
    names = dict.fromkeys(name for tree in trees for name in _maybe_dates(tree))
    texts = (name for name in names if kind_of(schema.variable(name).data) == "text")
    return {name: cell for name in texts if (cell := dates.example_of_order(blocks_of(name)))}


def _maybe_dates(node: Node | None) -> Iterator[str]:
    """The columns that are compared with a quoted date, or with each other."""
    if not isinstance(node, Call):
        return
    parts = node.operands
    if node.operator in COMPARE and all(isinstance(p, Column) or dates.is_date(p) for p in parts):
        yield from names_of(node)
    for part in parts:
        yield from _maybe_dates(part)


def _blocks_of(schema: Schema, name: str) -> Iterator[Any]:
    data, index = schema.variable(name).data, schema.addresses[name][1]
    column = data if data.ndim == 1 else data[:, index]
    return map(np.asarray, getattr(column, "blocks", [column]))


def _leaves_in(*trees: Node | None) -> list[Column | Vector]:
    return list(dict.fromkeys(leaf for tree in trees for leaf in leaves_of(tree)))


def names_in(*trees: Node | None) -> list[str]:
    """The columns that any of these trees reads, in order of first use."""
    return names_of(Call("list", tuple(tree for tree in trees if tree is not None)))


def _by_column(array: Any) -> Any:
    """A sparse matrix in the layout in which single columns are cheap to take."""
    return array.tocsc() if hasattr(array, "tocsc") else array


def _without_missing(weights: NDArray[np.float64], name: str) -> NDArray[np.float64]:
    if (wrong := (weights < 0) | (weights == np.inf)).any():
        raise ArmillaryError(
            f"Negative values and infinity cannot be weights, but {name} gives "
            f"{weights[wrong][0]:g}. Correct those rows, leave them out with --where, or declare "
            "a code for missing weights with --missing."
        )
    return np.nan_to_num(weights)
