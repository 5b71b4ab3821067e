"""The columns and rows that `ingest` keeps, and the values that it stores as missing."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview
from armillary.features.algebra import COMPARE, holds
from armillary.features.expression import Call, Column, Node, Vector, leaves_of, names_of, parse
from armillary.features.options import Names, Rules, listed, number_in, parse_rules
from armillary.features.query import Query, date_examples
from armillary.features.reader import ColumnReader
from armillary.features.resolve import matches_of
from armillary.features.schema import Schema
from armillary.features.sources import arrays_of, is_code
from armillary.io.table import (
    TEXT,
    Field,
    Piece,
    SourceTable,
    as_found,
    elements,
    from_elements,
    read_batches,
    strays_in,
    to_numpy,
)
from armillary.stats.additive import SumDict
from armillary.store.sparse import columns_at

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "=="}


def chosen_columns(table: SourceTable, columns: Names, exclude: Names) -> list[str]:
    """The names that `columns` matches, in its order, less those that `exclude` matches.

    A vector is kept whole if any of its elements is wanted.
    """
    if not (listed(columns) or listed(exclude)):
        return list(table.fields)
    names = list(_matched(table, columns) if listed(columns) else table.fields)
    if "*" in listed(columns):
        names += [name for name in table.fields if len(table.fields[name].shape) > 1]
    dropped = _matched(table, exclude)
    if not (kept := [name for name in names if not dropped.get(name)]):
        raise ArmillaryError(f"--exclude leaves no column of {table.name}.")
    return kept


def narrowed(
    dataset: xr.Dataset, columns: Names, exclude: Names, condition: Node | None
) -> xr.Dataset:
    """A catalogue whose labelled matrices have only the chosen of their columns.

    Any other that the `condition` reads is set beside its matrix.
    """
    schema = Schema.of(dataset)

    def named(given: Names) -> set[str]:
        return {m.column for text in schema.patterns(listed(given)) for m in schema.matches(text)}

    wanted, dropped = named(columns), named(exclude)
    leaves = list(leaves_of(condition))
    read = {leaf.name for leaf in leaves if isinstance(leaf, Column)}
    vectors = {name for leaf in leaves if isinstance(leaf, Vector) for name in leaf.names}
    for name, members in schema.members.items():
        kept = [
            i for i, m in enumerate(members) if m not in dropped and (m in wanted or not wanted)
        ]
        if schema.variables[name].labels and 0 < len(kept) < len(members):
            if lost := vectors.intersection(members).difference(members[i] for i in kept):
                raise ArmillaryError(
                    f"--where needs {preview(sorted(lost), 3)}, which --columns or --exclude drops "
                    f"from {name}. Ingest with --where first, and choose the columns afterwards."
                )
            whole = dataset.variables[name]
            dataset = dataset.isel({whole.dims[1]: kept})
            if whole.attrs.get("sparse"):
                dataset[name] = columns_at(whole, kept)
            for label in read.intersection(members).difference(members[i] for i in kept):
                dataset[label] = "row", whole.data[:, members.index(label)]
    return dataset


def _matched(table: SourceTable, patterns: Names) -> dict[str, bool]:
    """The fields that the patterns touch, and whether they name all of each one's elements."""
    schema = schema_of(table)
    found: dict[str, set[str]] = {}
    for pattern in schema.patterns(listed(patterns)):
        matches = schema.matches(pattern)
        for match in matches:
            found.setdefault(schema.addresses[match.column].variable, set()).add(match.column)
        if pattern in table.fields:
            found.setdefault(pattern, set())
        elif not matches:
            schema.lacks([pattern])
    return {name: len(found[name]) == len(schema.members.get(name, ())) for name in found}


def schema_of(table: SourceTable) -> Schema:
    return Schema.of(table.dataset())


def flags_of(table: SourceTable, names: Iterable[str]) -> list[str]:
    """As `ColumnReader.flags_of`, for a table whose flags may not have shown their type yet."""
    return ColumnReader(_blanks_as_text(table, table.fields).dataset()).flags_of(names)


def _blanks_as_text(table: SourceTable, names: Iterable[str]) -> SourceTable:
    """Give a type to those of these columns that are blank in the first rows of a text table."""
    blank = (f for name in names if (f := table.fields.get(name)) and f.type == pa.null())
    return dataclasses.replace(
        table, fields=table.fields | {f.name: f._replace(type=TEXT) for f in blank}
    )


def _compared_with_text(node: Node) -> Iterator[str]:
    if isinstance(node, Call):
        if any(isinstance(part, str) for part in node.operands):
            yield from (part.name for part in node.operands if isinstance(part, Column))
        for part in node.operands:
            yield from _compared_with_text(part)


def missing_words(missing: Rules) -> list[tuple[str, str]]:
    """List the missing codes that are words, which a text reader needs to detect types."""
    return [
        (rule.pattern, word)
        for rule in parse_rules("missing", missing)
        for word in map(str.strip, rule.value.split(","))
        if number_in(word) is None and not rule.is_none
    ]


@dataclass(frozen=True)
class MissingCodes:
    """The values to store as nulls: for each column, its elements (None for all) and a code."""

    by_column: dict[str, list[tuple[int | None, str]]] = dataclasses.field(default_factory=dict)
    trusted: frozenset[str] = frozenset()  # the columns that were said to have no codes

    @classmethod
    def of(cls, table: SourceTable, missing: Rules) -> Self:
        codes: dict[str, list[tuple[int | None, str]]] = {}
        trusted = set()
        rules = parse_rules("missing", missing)
        schema = schema_of(table) if rules else Schema(table.name, {})
        for rule in rules:
            matches = matches_of(rule, schema)
            addresses = [schema.addresses[match.column] for match in matches]
            if rule.is_none:
                trusted |= {match.column for match in matches}
                continue
            for match, (name, index) in zip(matches, addresses, strict=True):
                if table.fields[name].attrs.get("sparse"):
                    raise ArmillaryError(f"{rule} cannot apply to {name}, which is sparse.")
                if not match.position:  # a whole matrix is named once
                    element = index if match.position is None else None
                    found = [(element, code.strip()) for code in rule.value.split(",")]
                    codes.setdefault(name, []).extend(found)
        return cls(codes, frozenset(trusted))

    def blank(self, batch: pa.Table, fields: Iterable[Field], origin: str) -> pa.Table:
        """Replace the codes in these fields of a batch by nulls."""
        if not self.by_column:
            return batch
        columns = dict(zip(batch.column_names, batch.columns, strict=True))
        for field in fields:
            if field.name in self.by_column and field.name in columns:
                values = elements(batch, as_found(field, batch), origin)
                width = math.prod(field.shape)
                hits = np.zeros((len(batch), width), bool)
                for element, code in self.by_column[field.name]:
                    where = slice(None) if element is None else element
                    hits[:, where] |= _equals(values, code).reshape(hits.shape)[:, where]
                values = pc.if_else(hits.ravel(), None, values)
                columns[field.name] = from_elements(values, field)
        return pa.table(columns, metadata=batch.schema.metadata)


def _equals(values: pa.ChunkedArray, code: str) -> NDArray[np.bool_]:
    if values.type == TEXT:
        return pc.equal(values, code).fill_null(False).to_numpy()
    if number_in(code) is None or not (
        pa.types.is_floating(values.type) or pa.types.is_integer(values.type)
    ):
        return np.zeros(len(values), bool)
    return is_code(values.fill_null(0).to_numpy(), [code])


def _cells_of(table: SourceTable, name: str) -> Iterator[NDArray[np.object_]]:
    """Read a column from its sources, a batch at a time."""
    for given in table.pieces:
        piece = given if isinstance(given, Piece) else given.compute()
        if name in piece.names:
            for batch in read_batches(piece, [table.fields[name]]):
                yield batch[name].to_numpy()


@dataclass(frozen=True)
class WhereFilter:
    """The condition of --where, tested one batch at a time."""

    where: str
    tree: Node
    table: SourceTable  # of the columns that it reads, without rows
    trusted: frozenset[str]  # the columns in which not to look for sentinels
    date_examples: dict[str, str]
    has_limits: bool
    # For each set of the columns' types. A query of thousands of genes is slow to make.
    _queries: dict[Any, Query] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, table: SourceTable, where: str, trusted: frozenset[str]) -> Self:
        with suppress(ArmillaryError):  # the query reports what is wrong
            tree = parse(where, schema_of(table).matches)
            table = _blanks_as_text(table, _compared_with_text(tree))
        reader = ColumnReader(table.dataset())
        query = reader.query(where=where)
        assert query.condition is not None
        flags = flags_of(table, names_of(query.condition))
        fields = table.only([*query.variables, *flags]).fields
        needed = SourceTable(table.name, fields, [], table.frame)
        examples = date_examples([query.condition], reader.schema, partial(_cells_of, table))
        return cls(where, query.condition, needed, trusted, examples, query.has_limits)

    def may_hold(self, piece: Piece) -> bool:
        """Return False if the bounds that a piece records rule out all its rows."""
        return self.has_limits or self._is_possible(self.tree, piece)

    def apply(self, batch: pa.Table, origin: str) -> tuple[NDArray[np.bool_], SumDict]:
        """Return which rows meet the condition, and the extremes of its columns among those."""
        fields = {name: as_found(field, batch) for name, field in self.table.fields.items()}
        for name, stray in strays_in(batch).items():
            if name in fields and fields[name].type != self.table.fields[name].type:
                raise ArmillaryError(
                    f"--where needs numbers in {name}, which holds {stray}. "
                    "Fix that cell, or name its word with --missing."
                )
        columns = {name: to_numpy(elements(batch, f, origin), f) for name, f in fields.items()}
        dataset = SourceTable(origin, fields, [], self.table.frame).dataset(columns)
        types = tuple(field.type for field in fields.values())
        query = self._queries[types] = self._queries.get(types) or self._query(dataset)
        lookup = query.lookup(arrays_of(query.variables, Schema.of(dataset)))
        return holds(self.tree, lookup), query.scan(lookup)

    def refuse_sentinels(self, extremes: Sequence[SumDict]) -> None:
        self._query(self.table.dataset()).validate(sum(extremes, SumDict()))

    def _query(self, dataset: xr.Dataset) -> Query:
        reader = ColumnReader(dataset)
        trusted = dict.fromkeys(self.trusted.intersection(reader.schema.addresses), "none")
        query = reader.with_missing(trusted).query(where=self.where)
        query.date_examples = self.date_examples
        return query

    def _is_possible(self, node: Node, piece: Piece) -> bool:
        match node:
            case Call("and", operands):
                return all(self._is_possible(part, piece) for part in operands)
            case Call("or", operands):
                return any(self._is_possible(part, piece) for part in operands)
            case Call(sign, (int() | float() as number, Column() as column)) if sign in _MIRRORED:
                return self._is_possible(Call(_MIRRORED[sign], (column, number)), piece)
            case Call(sign, (Column(name), int() | float() as number)) if sign in _MIRRORED:
                field, bounds = self.table.fields.get(name), piece.bounds(name)
                if field and bounds and all(type(end) in (int, float) for end in bounds):
                    low, high = np.array(bounds, field.dtype)  # compared as the rows would be
                    if sign == "==":
                        return not (number < low or number > high)
                    return bool(COMPARE[sign](low if "<" in sign else high, number))
        return True
