"""Reads columns, expressions and conditions of a catalogue or a projection, block by block."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple, Self, TypeVar

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.features.adapt import Translation, adapt, carried_sources
from armillary.features.definition import Feature, Features, Source
from armillary.features.expression import (
    Column,
    Node,
    Vector,
    element_texts,
    is_condition,
    names_of,
)
from armillary.features.extractor import CountPreparation, Extractor
from armillary.features.options import FeatureOptions, Names, Rule, Rules, listed, parse_rules
from armillary.features.projected import Adaptation, ModelTag, reading_of
from armillary.features.query import SAMPLE_WEIGHT, Query, names_in
from armillary.features.resolve import (
    apply_rules,
    columns_named,
    quantity,
    recorded_options,
    rules_of,
)
from armillary.features.schema import Schema, kind_of
from armillary.features.sources import Arrays, arrays_of, unused_flags
from armillary.options.base import options_of
from armillary.options.data import LimitOptions
from armillary.parallel.blocks import Blocks, Part
from armillary.stats.additive import SumDict
from armillary.store.sparse import csr_blocks

Result = TypeVar("Result")
Expressions = Iterable[str] | Mapping[str, str]

_OWN = "column "  # keeps the keys of a query's arrays apart from those that a caller adds


class ColumnBlock(NamedTuple):
    """One block of rows, as a `ColumnReader` reads it."""

    first_row: int
    columns: dict[str, Any]  # the arrays that the caller added, unchanged
    values: dict[str, Any]  # of each expression; NaN for missing values and limits
    weights: NDArray[np.float64] | None  # 0 for a row that does not count; None if all count once


class ColumnReader:
    """Reads a Dataset's columns with its missing codes, limits and normalisation.

    A catalogue is read as it records. A projection is read as its model read it, so after a fit to
    normalised counts, the model's genes are normalised too. `missing` declares further codes.
    """

    def __init__(self, dataset: xr.Dataset, missing: Rules = None) -> None:
        self.dataset, self.schema = dataset, Schema.of(dataset)
        self.missing = parse_rules("missing", missing)
        self._tag = ModelTag.of(dataset)

    def with_missing(self, missing: Rules) -> Self:
        """The same reader, with more codes for missing values."""
        reader = copy(self)
        reader.missing = self.missing + parse_rules("missing", missing)
        return reader

    def expand(self, columns: Names) -> list[str]:
        """The names and expressions, with each glob, matrix or vector replaced by its elements."""
        each = (
            columns_named(text, self.schema) or self._elements(text) for text in listed(columns)
        )
        return list(dict.fromkeys(chain.from_iterable(each)))

    def _elements(self, text: str) -> list[str]:
        try:
            tree = self.schema.tree_or_vector(text)
        except ArmillaryError:  # reading it will say what is wrong
            return [text]
        return names_of(tree) if isinstance(tree, Vector) else element_texts(text, tree) or [text]

    def is_numeric(self, expression: str) -> bool:
        """Whether it gives numbers, and not text, dates or booleans."""
        tree = self._tree(expression)
        if not isinstance(tree, Column):
            return not is_condition(tree)
        data = self.schema.variable(tree.name).data
        return kind_of(data) == "number" and data.dtype.kind != "b"

    def units(self, expression: str) -> str:
        tree = self._tree(expression)
        return Features((Feature(expression, tree),), self._sources(names_of(tree))).units[0]

    def flags_of(self, names: Iterable[str]) -> list[str]:
        """The columns that are named like the limit flags of these, unless declared to be none."""
        likely = unused_flags((Source(n) for n in names if n in self.schema.addresses), self.schema)
        sources = self._sources([*likely.values()]) if likely else {}
        return [flag for flag, name in likely.items() if not sources[name].ignores_flag]

    def query(
        self, expressions: Expressions = (), where: str | None = None, weights: str | None = None
    ) -> Query:
        """How to evaluate these on a block. A mapping gives the expressions keys of their own."""
        texts = expressions if isinstance(expressions, Mapping) else {e: e for e in expressions}
        trees = {key: self._tree(text) for key, text in texts.items()}
        condition = self._checked(self.schema.condition(where), where) if where else None
        factor = quantity(weights, self.schema) if weights else None
        names = names_in(*trees.values(), condition, factor)
        normalizer = self._normalizer if self._genes.intersection(names) else None
        return Query(self.schema, self._sources(names), trees, condition, factor, normalizer)

    def read(
        self, expressions: Expressions = (), where: str | None = None, weights: str | None = None
    ) -> "ColumnBlocks":
        """The blocks of some expressions, with weights that are 0 where the condition fails."""
        query = self.query(expressions, where, weights)
        arrays = arrays_of(query.variables, self.schema)
        for name in query.variables:
            if "csr" in (variable := self.dataset.variables[name]).encoding:
                arrays[name] = csr_blocks(variable)
        return ColumnBlocks.of(query, arrays)

    def evaluate(self, expression: str) -> Any:
        """The values of one expression, lazy if its columns are. Sentinels are not checked.

        A column of text, or of whole numbers that cannot be missing, keeps its type.
        """
        return self.read([expression]).array(partial(_value, expression))

    def select(self, where: str) -> Any:
        """Whether each row meets a condition, lazily, without a check for sentinels."""
        return self.read(where=where).array(_is_selected)

    def _tree(self, expression: str) -> Node:
        return self._checked(self.schema.tree(expression), expression)

    def _checked(self, tree: Node, text: str) -> Node:
        if not names_of(tree):
            raise ArmillaryError(f"{text!r} names no column of {self.schema.name}.")
        return tree

    def _sources(self, names: list[str]) -> dict[str, Source]:
        known = self._model_sources
        sources = {
            name: known.get(name, Source(name))._replace(unit=self.schema.variable(name).unit)
            for name in names
        }
        partners = (name for source in sources.values() for name in source.partners)
        sources = {name: known[name] for name in partners if name in known} | sources
        if (tag := self._tag) is not None:
            sources |= self._flagged({n: s for n, s in sources.items() if n not in known}, tag)
            some = {n: s for n, s in sources.items() if tag.has_new_record or n not in known}
            sources |= apply_rules(some, _recorded_rules(tag.record), self.schema, set())
        rules = _recorded_rules(self.dataset.attrs.get("features"))
        rules += _recorded_rules(reading_of(self.dataset))
        return apply_rules(sources, rules + self.missing, self.schema, set())

    def _flagged(self, others: dict[str, Source], tag: ModelTag) -> dict[str, Source]:
        """The columns outside the model for which its rules name limit flags and their side.

        The model's missing codes do not spread in this way: a 0 may be real in another column.
        """
        options = recorded_options(tag.input_attrs.get("settings"), facts_only=True)
        flags, sides = options.rules("limit_flags"), options.rules("limit")
        if not flags:
            return {}
        sided = {match.column for rule in sides for match in self.schema.matches(rule.pattern)}
        numeric = {n: s for n, s in others.items() if n in sided and self.schema.is_numeric(n)}
        rules = [rule._replace(recorded=True) for rule in (*flags, *sides)]
        described = apply_rules(numeric, rules, self.schema, set())
        ignored = {m.column for r in flags if r.is_none for m in self.schema.matches(r.pattern)}
        unflagged = {n: s._replace(ignores_flag=True) for n, s in others.items() if n in ignored}
        return unflagged | {name: source for name, source in described.items() if source.flag}

    @cached_property
    def _translation(self) -> Translation:
        assert self._tag is not None
        adaptation = Adaptation.of(reading_of(self.dataset))
        return adaptation.translation(self._tag.input_features, self.schema, self._tag.results)

    @cached_property
    def _model_sources(self) -> dict[str, Source]:
        if self._tag is None:
            return {}
        return carried_sources(self._tag.input_features, self._translation, self.schema)

    @cached_property
    def _genes(self) -> set[str]:
        """The columns that the model normalised."""
        if self._tag is None or not self._tag.input_attrs.get("counts", {}).get("library_size"):
            return set()
        trees = (item.tree for item in self._tag.input_features.items)
        here = (self._translation.get(t.name, t) for t in trees if isinstance(t, Column))
        return {tree.name for tree in here if isinstance(tree, Column)}

    @cached_property
    def _normalizer(self) -> "_CountNormalizer":
        assert self._tag is not None
        raw = replace(self._tag.input_features.without("log1p"), where=None, condition=None)
        overrides = recorded_options(reading_of(self.dataset), facts_only=True)
        features = adapt(raw, self.schema, self._translation, None, overrides)
        counts = CountPreparation(**self._tag.input_attrs["counts"])
        return _CountNormalizer(features, self.schema, counts)


class _CountNormalizer:
    """Normalises the counts of a block with the same code as the fit did."""

    def __init__(self, features: Features, schema: Schema, counts: CountPreparation) -> None:
        self.extractor, self.counts = Extractor(features, schema, weighs=False), counts
        self.variables = self.extractor.variables
        trees = enumerate(item.tree for item in features.items)
        self.positions: Mapping[str, int] = {t.name: i for i, t in trees if isinstance(t, Column)}

    def values(self, arrays: Arrays) -> Any:
        block = self.extractor.sparse_features(arrays)
        block = self.extractor.features(arrays) if block is None else block
        return self.counts.prepare(block).values


@dataclass
class ColumnBlocks:
    """The blocks of a query. The first pass over them also looks for sentinels and flags."""

    query: Query
    arrays: dict[str, Any]
    is_checked: bool = False
    sizes: tuple[int, ...] | None = None  # of the blocks, as in `Blocks.of`

    @classmethod
    def of(cls, query: Query, arrays: Arrays) -> Self:
        return cls(query, {_OWN + name: array for name, array in arrays.items()})

    def beside(self, arrays: Arrays) -> Self:
        """The same blocks, with slices of further arrays in their `columns`."""
        return replace(self, arrays={**arrays, **self.arrays})

    @property
    def n_rows(self) -> int:
        return next(iter(self.arrays.values())).shape[0]

    @property
    def is_lazy(self) -> bool:
        return any(isinstance(array, da.Array) for array in self.arrays.values())

    @property
    def _parts(self) -> Blocks[Part]:
        return Blocks.of(self.arrays, self.sizes)

    @property
    def blocks(self) -> Blocks[ColumnBlock]:
        """The blocks, without any check for sentinels."""
        return self._parts.map(partial(_read, self.query))

    def reduce(
        self, function: Callable[..., Result], *shared: Any, description: str | None = None
    ) -> Result:
        """Add up `function(*shared, block)` over the blocks."""
        if self.is_checked:
            return self.blocks.reduce(function, *shared, description=description)
        work = partial(function, *shared)
        found = self._parts.reduce(_scan, self.query, work, description=description)
        self.query.validate(found["extremes"])
        self.is_checked = True
        return found["result"]

    def in_order(
        self, function: Callable[[ColumnBlock], Result], description: str | None = None
    ) -> Iterator[Result]:
        """Yield `function(block)` in row order. A sentinel stops it after the last block."""
        extremes = SumDict()
        for found in self._parts.map(partial(_scan, self.query, function)).in_order(description):
            extremes += found["extremes"]
            yield found["result"]
        self.query.validate(extremes)

    def check(self) -> None:
        """Look for sentinels in a pass of its own, unless a pass has been made already."""
        if self.query.has_checks and not self.is_checked:
            self.reduce(_nothing, description="Checking")

    def per_row(
        self, function: Callable[..., Mapping[str, Any]], *shared: Any, like: Mapping[str, Any]
    ) -> dict[str, Any]:
        """As `Blocks.per_row`. A lazy result cannot stop at a sentinel, so the check is first."""
        self.check()
        return self.blocks.per_row(function, *shared, like=like)

    def array(self, function: Callable[[ColumnBlock], Any]) -> Any:
        """One value for each row, lazy if the columns are, without any check for sentinels."""
        if not self.is_lazy:
            return function(_read(self.query, Part(0, self.arrays)))
        empty = {name: np.empty((0, *a.shape[1:]), a.dtype) for name, a in self.arrays.items()}
        like = function(_read(self.query, Part(0, empty)))
        return self.blocks.per_row(_unnamed, function, like={"": like})[""]


def with_limits(dataset: xr.Dataset, *, strict: bool = True, **limits: Rules) -> xr.Dataset:
    """The Dataset with `LimitOptions` added to its record, which every reader of it follows.

    With `strict`, a rule that matches none of its columns is an error.
    """
    if unknown := limits.keys() - options_of(LimitOptions).keys():
        raise ArmillaryError(f"There is no option {min(unknown)!r}.")
    given = {option: parse_rules(option, rules) for option, rules in limits.items()}
    if not any(given.values()):
        return dataset
    if strict:
        apply_rules({}, [*chain(*given.values())], Schema.of(dataset), set())
    record = dict(dataset.attrs.get("features") or {})
    for option, rules in given.items():
        earlier = [rule for rule in parse_rules(option, record.get(option)) if rule not in rules]
        record |= {option: [rule.text for rule in earlier + rules]} if rules else {}
    return dataset.assign_attrs(features=record)


def _recorded_rules(record: Mapping[str, Any] | None) -> list[Rule]:
    return rules_of(recorded_options(record, facts_only=True), FeatureOptions())


def _read_with_lookup(query: Query, part: Part) -> tuple[ColumnBlock, Any]:
    own = {key.removeprefix(_OWN): a for key, a in part.columns.items() if key.startswith(_OWN)}
    added = {key: array for key, array in part.columns.items() if not key.startswith(_OWN)}
    lookup = query.lookup(own)
    weights = query.row_weights(lookup, added.get(SAMPLE_WEIGHT))
    return ColumnBlock(part.first_row, added, query.values(lookup), weights), lookup


def _read(query: Query, part: Part) -> ColumnBlock:
    return _read_with_lookup(query, part)[0]


def _scan(query: Query, work: Callable[[ColumnBlock], Any], part: Part) -> SumDict:
    block, lookup = _read_with_lookup(query, part)
    extremes = query.scan(lookup, None if block.weights is None else block.weights > 0)
    return SumDict(result=work(block), extremes=extremes)


def _nothing(block: ColumnBlock) -> int:
    return 0


def _unnamed(function: Callable[[ColumnBlock], Any], block: ColumnBlock) -> dict[str, Any]:
    return {"": function(block)}


def _value(key: str, block: ColumnBlock) -> Any:
    return block.values[key]


def _is_selected(block: ColumnBlock) -> Any:
    return np.greater(block.weights, 0)  # type: ignore[arg-type]
