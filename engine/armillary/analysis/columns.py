"""Many columns and expressions at once. Each block is read once, and evaluated in its task."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import xarray as xr

from armillary.errors import ArmillaryError
from armillary.features.algebra import holds, plain_values
from armillary.features.expression import Call, Column, is_condition, names_of
from armillary.features.options import Names, Rules, listed
from armillary.features.reader import sources_of
from armillary.features.resolve import columns_named
from armillary.features.schema import Schema, kind_of
from armillary.features.sources import Lookups, arrays_of
from armillary.features.validation import ExpressionValidator
from armillary.parallel.blocks import Part
from armillary.stats.additive import SumDict

_KEY = "column "  # apart from the names of a pass's own arrays


def expanded(schema: Schema, columns: Names) -> list[str]:
    """With each glob, or name of a matrix, replaced by its columns."""
    each = (columns_named(text, schema) or [text] for text in listed(columns))
    return list(dict.fromkeys(chain.from_iterable(each)))


class Columns:
    """They are read as `evaluate` reads one."""

    def __init__(
        self, dataset: xr.Dataset, schema: Schema, texts: Iterable[str], missing: Rules
    ) -> None:
        self.schema, self.trees = schema, {text: schema.tree(text) for text in texts}
        for text, tree in self.trees.items():
            if not names_of(tree):
                raise ArmillaryError(f"{text!r} names no column of {schema.name}.")
        every = Call("list", tuple(self.trees.values()))
        self.sources = sources_of(every, dataset, schema, missing) if self.trees else {}

    def holds_numbers(self, text: str) -> bool:
        tree = self.trees[text]
        if not isinstance(tree, Column):
            return not is_condition(tree)
        data = self.schema.variable(tree.name).data
        return kind_of(data) == "number" and data.dtype.kind != "b"

    def reading(self, texts: Iterable[str]) -> tuple["Reading", dict[str, Any]]:
        """Some of them, with the arrays whose blocks they need."""
        trees = {text: self.trees[text] for text in texts}
        lookups = Lookups(names_of(Call("list", (*trees.values(),))), self.schema, self.sources)
        return Reading(trees, lookups), self._arrays([lookups])

    def screening(self) -> tuple["Screening", dict[str, Any]]:
        """The search for undeclared sentinels. A condition counts only the rows that it picks."""
        conditions = [tree for tree in self.trees.values() if is_condition(tree)]
        others = Call(
            "list", tuple(t for text, t in self.trees.items() if self.holds_numbers(text))
        )
        each = (ExpressionValidator(t, self.schema, self.sources) for t in (others, *conditions))
        screens = [screen for screen in each if screen.names]
        return Screening(screens), self._arrays([screen.lookups for screen in screens])

    def _arrays(self, lookups: list[Lookups]) -> dict[str, Any]:
        variables = chain.from_iterable(one.variables for one in lookups)
        return {_KEY + name: array for name, array in arrays_of(variables, self.schema).items()}


class Reading:
    def __init__(self, trees: dict[str, Any], lookups: Lookups) -> None:
        self.trees, self.lookups = trees, lookups

    def each(self, part: Part) -> Iterator[tuple[str, Any]]:
        arrays = _own(part)
        for text, tree in self.trees.items():
            yield (
                text,
                (holds if is_condition(tree) else plain_values)(tree, self.lookups.on(arrays)),
            )


class Screening:
    def __init__(self, screens: list[ExpressionValidator]) -> None:
        self.screens = screens

    def scan(self, part: Part) -> SumDict:
        return SumDict(dict(enumerate(screen.scan(_own(part)) for screen in self.screens)))

    def judge(self, found: SumDict) -> None:
        for number, screen in enumerate(self.screens):
            screen.judge(found[number])


def _own(part: Part) -> dict[str, Any]:
    columns = part.columns.items()
    return {name.removeprefix(_KEY): a for name, a in columns if name.startswith(_KEY)}
