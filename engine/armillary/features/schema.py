"""`Schema`: the names of a table's columns, their lookup by name or glob, and their types."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import numpy as np

from armillary.errors import ArmillaryError, preview
from armillary.features import dates
from armillary.features.expression import (
    COMPARISONS,
    REDUCTIONS,
    Call,
    Column,
    Node,
    Vector,
    free_vectors,
    is_condition,
    parse,
    substitute,
)
from armillary.features.sky import with_positions
from armillary.parallel.gpu import type_of

if TYPE_CHECKING:
    from xarray import Dataset


UNNAMED = ""  # the key of a matrix that is the whole table
_SLICE = re.compile(r"(.+)\[(-?\d{1,18})?:(-?\d{1,18})?\]")


class Variable(NamedTuple):
    """A column, or a matrix of columns: dense, sparse or lazy."""

    data: Any
    nulls: Any = None  # a mask of the same shape
    unit: str = ""
    labels: Sequence[str] | None = None  # of a matrix's columns; without them, NAME[0], NAME[1]...
    cofactor: float | None = None  # of a cytometer's channel, whose usual scale is asinh(x / this)
    ucd: str = ""  # what it holds, in the Virtual Observatory's Unified Content Descriptors


class Address(NamedTuple):
    """The variable that holds a column, and the column's position if that is a matrix."""

    variable: str
    position: int | None


class Match(NamedTuple):
    """A column that a pattern names."""

    column: str
    wildcards: tuple[str, ...] = ()
    position: int | None = None  # in its matrix, if the pattern named all of that


@dataclass(frozen=True)
class Schema:
    """A table's columns by name. Each column of a matrix has a name of its own."""

    name: str
    variables: Mapping[str, Variable]
    is_positional: bool = False  # true for an array, whose columns are named x0, x1...

    @classmethod
    def of(cls, dataset: "Dataset") -> Self:
        from armillary.store.columns import source_name, visible

        variables = {}
        for name in visible(dataset):
            array = dataset.variables[name]
            if array.dims[:1] == ("row",) and array.ndim <= 2:
                mask = array.attrs.get("mask")
                variables[name] = Variable(
                    array.data,
                    dataset.variables[mask].data if mask else None,
                    str(array.attrs.get("units") or ""),
                    labels_of(dataset.indexes.get(array.dims[1])) if array.ndim == 2 else None,
                    array.attrs.get("cofactor"),
                    str(array.attrs.get("ucd") or ""),
                )
        return cls(source_name(dataset), variables)

    @cached_property
    def members(self) -> dict[str, list[str]]:
        """The names of each variable's columns: their labels if unique, or else NAME[0]..."""
        taken = Counter(self.variables.keys())
        for variable in self.variables.values():
            taken.update(variable.labels or ())
        members = {}
        for name, (data, _, _, labels, *_) in self.variables.items():
            if data.ndim == 1:
                members[name] = [name]
            else:
                members[name] = [
                    labels[i] if labels and taken[labels[i]] == 1 else f"{name}[{i}]"
                    for i in range(data.shape[1])
                ]
        return members

    @cached_property
    def addresses(self) -> dict[str, Address]:
        return {
            column: Address(name, None if self.variables[name].data.ndim == 1 else index)
            for name, columns in self.members.items()
            for index, column in enumerate(columns)
        }

    @property
    def listing(self) -> list[str]:
        """The names to list in a message. A named matrix is listed once, not by column."""
        return [*self.members.get(UNNAMED, ()), *filter(None, self.variables)]

    def variable(self, column: str) -> Variable:
        return self.variables[self.addresses[column].variable]

    def cofactor(self, tree: Node) -> float | None:
        """The customary cofactor of asinh, if the tree is just a cytometer's channel."""
        return self.variable(tree.name).cofactor if isinstance(tree, Column) else None

    def is_numeric(self, column: str) -> bool:
        return kind_of(self.variable(column).data) == "number"

    def exact(self, name: str) -> list[Match]:
        """The column of this name, or all the columns of the matrix of this name."""
        if name in self.addresses:
            return [Match(name)]
        return [Match(column, (), i) for i, column in enumerate(self.members.get(name, ()))]

    def patterns(self, texts: Iterable[str]) -> list[str]:
        """Split comma-separated lists, except where the whole text is a column's name."""
        return [
            pattern.strip()
            for text in texts
            for pattern in ([text] if self.exact(text) else text.split(","))
        ]

    def matches(self, pattern: str) -> list[Match]:
        """The columns that an exact name means, or else a slice, or a glob with `*` and `?`."""
        exact = self.exact(pattern) or self.exact(pattern.strip("`"))
        if not exact and (cut := _SLICE.fullmatch(pattern)) and cut[1] not in self.addresses:
            start, stop = (int(bound) if bound else None for bound in cut.groups()[1:])
            return [Match(column) for column in self.members.get(cut[1], [])[start:stop]]
        return exact or list(self._glob(pattern))

    def matching(self, patterns: Iterable[str]) -> dict[str, None]:
        """The columns that these names or globs mean, in order. Each must match some."""
        found = (self.matches(pattern) or self.lacks([pattern]) for pattern in patterns)
        return dict.fromkeys(match.column for matches in found for match in matches)

    def partner(self, match: Match, template: str) -> str | None:
        """The column that `template` names, with the wildcards of a match filled in."""
        names = self.exact(template) or self.exact(fill(template, match.wildcards))
        if len(names) == 1:
            return names[0].column
        position = len(names) if match.position is None else match.position
        return names[position].column if position < len(names) else None

    def _glob(self, pattern: str) -> Iterator[Match]:
        if not is_glob(pattern):
            return
        fits = glob_matcher(pattern)
        for name, columns in self.members.items():
            if name != UNNAMED and (found := fits(name)):
                yield from (m._replace(wildcards=found.groups()) for m in self.exact(name))
            elif columns != [name]:
                yield from (Match(c, found.groups()) for c in columns if (found := fits(c)))

    def tree(self, text: str) -> Node:
        """Parse a column's name, or an expression that gives one value for each row."""
        tree = self.tree_or_vector(text)
        for vector in free_vectors(tree):
            written, names = text[slice(*vector.span)], vector.names
            raise ArmillaryError(
                f"{written} in {self.name} has {len(names):,} elements. Name one, from {names[0]} "
                f"to {names[-1]}, or reduce them to one value, as mean({written}) does."
            )
        return tree

    def tree_or_vector(
        self, text: str, skipped: Container[str] = (), excluded: Container[str] = ()
    ) -> Node:
        """Parse any expression, and check its columns and their types.

        Its vectors leave out the `excluded` columns, and its globs the `skipped` ones too.
        """
        if text in self.addresses:
            return Column(text)
        locate = partial(self._locate, skipped, excluded, {})
        try:
            tree = substitute(parse(text), locate)
        except ArmillaryError:  # a star multiplies wherever that makes sense
            tree = substitute(parse(text, self.matches), locate)
        tree = with_positions(tree, self)
        self.check_types(tree, text)
        self._check_lengths(tree, text)
        return tree

    def _locate(
        self,
        skipped: Container[str],
        excluded: Container[str],
        orders: dict[Any, Any],
        column: Column,
    ) -> Node:
        name, element = column.name, column.element
        if str(column) in self.addresses:
            return Column(str(column))
        if name == "X" and name not in self.variables and UNNAMED in self.variables:
            name = UNNAMED
        if name in self.variables:
            found = self._elements(name, element)
            if isinstance(found, Column):
                return found
        elif element is None and (
            matches := [m for m in self.matches(name) if m.column not in skipped]
        ):
            # Globs pair by what their wildcards match, as flux_g with fluxerr_g, in any order.
            stems = [match.wildcards for match in matches]
            order = orders.setdefault(frozenset(stems), {stem: i for i, stem in enumerate(stems)})
            found = [m.column for m in sorted(matches, key=lambda m: order[m.wildcards])]
        else:
            self.lacks([name])
        if not (names := tuple(member for member in found if member not in excluded)):
            raise ArmillaryError(f"No element of {column.name} in {self.name} is left to use.")
        return Vector(names, column.span)

    def _elements(self, name: str, element: Any) -> Column | list[str]:
        """The element of a matrix at a position or label, or those of a slice or glob."""
        variable, members = self.variables[name], self.members[name]
        if variable.data.ndim == 1:
            raise ArmillaryError(f"{name} in {self.name} is not a vector: drop the brackets.")
        if element is None or isinstance(element, tuple):
            return members[slice(*element or [None])]
        if variable.labels and element in variable.labels:
            element = variable.labels.index(element)
        if isinstance(element, int) and -len(members) <= element < len(members):
            return Column(members[element])
        if isinstance(element, str) and is_glob(element):
            labelled = zip(members, variable.labels or (), strict=False)
            return [member for member, label in labelled if glob_matcher(element)(label)]
        raise ArmillaryError(
            f"{name} in {self.name} has {len(members):,} elements. "
            f"Name one, from {name}[0] to {name}[{len(members) - 1}]."
        )

    def _check_lengths(self, node: Node, text: str) -> None:
        if not isinstance(node, Call):
            return
        vectors = [vector for operand in node.operands for vector in free_vectors(operand)]
        lengths = {len(vector.names): text[slice(*vector.span)] for vector in vectors}
        if len(lengths) > 1:
            sizes = preview(f"{written} has {length:,}" for length, written in lengths.items())
            raise ArmillaryError(
                f"In {text!r} on {self.name}, the vectors must have equally many elements: {sizes}."
            )
        if node.operator in REDUCTIONS and not lengths:
            raise ArmillaryError(
                f"In {text!r} on {self.name}, {node.operator} works along each row, so it needs a "
                "matrix, a vector column or a glob."
            )
        for operand in node.operands:
            self._check_lengths(operand, text)

    def check_types(self, node: Node, text: str) -> str:
        """Refuse operands of the wrong type. Return "condition" or a result of `kind_of`."""
        if isinstance(node, Column):
            return kind_of(self.variable(node.name).data)
        if isinstance(node, Vector):
            homes = {self.addresses[name].variable: name for name in node.names}
            if others := [name for name in homes.values() if not self.is_numeric(name)]:
                raise ArmillaryError(
                    f"In {text!r} on {self.name}, a vector takes in {preview(others)}, where "
                    "numbers are needed. Narrow the glob."
                )
            return "number"
        if not isinstance(node, Call):
            return "text" if isinstance(node, str) else "number"
        kinds = [self.check_types(operand, text) for operand in node.operands]
        if node.operator in (*COMPARISONS, "isnull"):
            quoted = any(isinstance(operand, str) for operand in node.operands)
            fits = set(kinds) in ({"number"}, {"text"}, {"date"})
            fits |= quoted and set(kinds) == {"date", "text"}
        elif is_condition(node):
            fits = all(map(self._is_truth, node.operands))
        elif node.operator == "where":
            fits = self._is_truth(node.operands[0]) and kinds[1:] == ["number", "number"]
        elif node.operator in REDUCTIONS:
            fits = kinds in (["number"], ["condition"])
        elif node.operator in dates.ORDERS:
            fits = kinds in (["text"], ["date"])
        elif node.operator in ("hms", "dms"):
            fits = kinds == ["text"]
        else:
            fits = set(kinds) == {"number"}
        if not fits:
            operands = " and ".join(
                f"{operand} ({kind})" if not isinstance(operand, Call) else f"a {kind}"
                for operand, kind in zip(node.operands, kinds, strict=True)
            )
            hint = " To test bits, write bitand(flags, 4) == 0." * (node.operator == "and")
            if set(kinds) == {"text", "number"} and node.operator in ("==", "!="):
                hint = " Put text in quotes, as in class == 'star'."
            raise ArmillaryError(
                f"In {text!r} on {self.name}, '{node.operator}' cannot take {operands}.{hint}"
            )
        if node.operator in dates.ORDERS:
            return "date"
        return "condition" if is_condition(node) else "number"

    def condition(self, text: str) -> Node:
        tree = self.tree(text)
        if not self._is_truth(tree):
            raise ArmillaryError(f"--where {text!r} is not a condition, such as 'mag_i < 25'.")
        return tree

    def _is_truth(self, node: Node) -> bool:
        return is_condition(node) or (isinstance(node, Column) and self.is_numeric(node.name))

    def lacks(self, names: Sequence[str], remedy: str = "") -> NoReturn:
        """Raise the error for unknown columns, with the closest names that the table has."""
        known = {name.lower(): name for name in (*self.variables, *self.addresses)}
        close = [known[name] for name in get_close_matches(names[0].lower(), known, 3, 0.7)]
        hint = f"The closest: {preview(close)}" if close else f"It has {preview(self.listing)}"
        if whole := [name for name in known.values() if name.startswith(f"{names[0]}-")]:
            hint = f"In an expression, put backticks around a name such as `{whole[0]}`"
        raise ArmillaryError(f"{self.name} has no column {preview(names)}. {hint}.{remedy}")


def kind_of(data: Any) -> str:
    """What a column holds, as a message names it."""
    others = {"M": "date", "m": "duration", "c": "complex number"}
    kind = type_of(data).kind
    return "number" if kind in "fiub" else others.get(kind, "text")


def labels_of(index: Any) -> list[str] | None:
    """The labels in a matrix's coordinate, or None if it is just 0, 1, 2..."""
    if index is None or np.array_equal(index, np.arange(len(index))):
        return None
    return [str(label) for label in index]


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


@lru_cache(maxsize=1024)
def glob_matcher(pattern: str) -> Any:
    """Like fnmatch, but it captures the wildcards, and brackets are letters, as in `FLUX[2]`."""
    first, *rest = (re.escape(run).replace(r"\?", "(.)") for run in re.split(r"\*+", pattern))
    # Only the last star may backtrack; otherwise the time would grow exponentially with the stars.
    middle = "".join(f"(?>(.*?){run})" for run in rest[:-1])
    return re.compile(first + middle + (f"(.*){rest[-1]}" if rest else ""), re.DOTALL).fullmatch


def fill(template: str, wildcards: Sequence[str]) -> str:
    """Put what a glob matched into a template, in which a star between spaces is arithmetic."""
    remaining = iter(wildcards)
    signs = r"(\s\*\*?\s)|[*?]"
    return re.sub(signs, lambda sign: sign[1] or next(remaining, sign[0]), template)
