"""`Features`: what a model stores about its features, so that it can read them from any table."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from armillary.features.expression import (
    REDUCTIONS,
    Column,
    Node,
    Vector,
    distinct,
    from_json,
    leaves_of,
    names_of,
    substitute,
    to_json,
)

# The inverse of each transform.
INVERSES: dict[str, Any] = {
    "asinh": np.sinh,
    "log": np.exp,
    "log2": np.exp2,
    "log10": partial(np.power, 10.0),
    "log1p": np.expm1,
}
_KEEP_UNITS = ("+", "-", "negative", "abs", "minimum", "maximum", *REDUCTIONS)


class Source(NamedTuple):
    """A column that features are made from, and the rules for reading it.

    Its partners are the columns that hold its errors, limit flags and limits.
    """

    name: str
    unit: str = ""
    missing: tuple[str, ...] = ()  # codes as text, which keeps "inf" and long integers exact
    undetected: tuple[str, ...] = ()
    trusted: bool = False  # skip the sentinel check
    error: str | float | None = None
    is_ivar: bool = False
    floor: float = 0.0
    relative_floor: float = 0.0
    flag: str | None = None
    ignores_flag: bool = False
    # Where the true value lies: "<", ">", as the flag says ("<>"), or opposite to it ("><").
    side: str = ""
    limit: str | float | None = None  # None if the column itself holds the limits
    absent: bool = False
    typical_error: float = 0.0  # stands in for an error that is zero, negative or blank
    seen: tuple[float, float, float] | None = None  # min, max and median |value| in the fit

    @property
    def has_limits(self) -> bool:
        return bool(self.side and (self.undetected or self.flag))

    @property
    def partners(self) -> list[str]:
        return [name for name in (self.error, self.flag, self.limit) if isinstance(name, str)]


class Feature(NamedTuple):
    name: str
    tree: Node
    transform: str = ""  # "none" also turns off the check for heavy tails
    softening: float = 1.0  # of asinh
    element: int | None = None  # its position, if the tree is a vector that several features share

    @property
    def columns(self) -> list[str]:
        """The columns that it reads, but for those that only a reduction reads."""
        leaves = leaves_of(self.tree, reduced=False)
        return [n.name if isinstance(n, Column) else n.names[self.element or 0] for n in leaves]


@dataclass(frozen=True)
class Features:
    """A model's features, the columns they are made from, and its condition and weights."""

    items: tuple[Feature, ...]
    sources: dict[str, Source]  # also those of the condition and of the weights
    where: str | None = None
    condition: Node | None = None
    weights: Node | None = None
    array_width: int | None = None  # if fitted on an array, whose columns go by position
    frame_columns: tuple[str, ...] | None = None  # if fitted on a frame, all its columns
    origin: str | None = field(default=None, compare=False)  # identifies the lazy arrays of the fit
    left_out: tuple[Feature, ...] = ()  # by --variable-genes; `markers` still tests them

    def __len__(self) -> int:
        return len(self.items)

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.items]

    @cached_property
    def labels(self) -> list[str]:
        """Short names for figures: a vector's elements go by their columns, if those differ."""
        short = [item.name if item.element is None else item.columns[0] for item in self.items]
        return short if len({*short}) == len(short) else self.names

    @property
    def trees(self) -> list[Node]:
        return distinct(feature.tree for feature in self.items)

    @cached_property
    def inputs(self) -> list[Source]:
        """The columns that the features are made from, in order of first use."""
        names = dict.fromkeys(name for tree in self.trees for name in names_of(tree))
        return [self.sources[name] for name in names]

    @property
    def n_features_in(self) -> int:
        return self.array_width or len(self.frame_columns or self.items)

    @property
    def feature_names_in(self) -> list[str] | None:
        return None if self.array_width else list(self.frame_columns or self.names)

    @property
    def units(self) -> list[str]:
        units = {id(tree): self._unit(tree) for tree in self.trees}
        return [
            "" if feature.transform not in ("", "none") else units[id(feature.tree)]
            for feature in self.items
        ]

    @property
    def has_errors(self) -> bool:
        return any(source.error is not None for source in self.inputs)

    @property
    def has_limits(self) -> bool:
        return any(source.has_limits for source in self.inputs)

    def under(self, transform: str) -> list[int]:
        """The positions of the features that have this transform."""
        if transform not in self._transforms:
            return []
        return [index for index, item in enumerate(self.items) if item.transform == transform]

    @cached_property
    def _transforms(self) -> set[str]:
        return {item.transform for item in self.items}

    def without(self, transform: str) -> Self:
        """The same features with this transform removed."""
        if not self.under(transform):
            return self
        items = (
            i._replace(transform="", softening=1.0) if i.transform == transform else i
            for i in self.items
        )
        return replace(self, items=tuple(items))

    def substituted(self, replacement: Callable[[Column], Node]) -> tuple[Feature, ...]:
        """The items, with each column replaced by what `replacement` returns for it."""
        trees = {id(tree): substitute(tree, replacement) for tree in self.trees}
        return tuple(item._replace(tree=trees[id(item.tree)]) for item in self.items)

    def with_sources(self, changed: Iterable[Source]) -> Self:
        return replace(self, sources=self.sources | {source.name: source for source in changed})

    @np.errstate(all="ignore")
    def untransform(self, values: Any) -> Any:
        """Undo the transforms of an array whose last axis is the features."""
        for transform, inverse in INVERSES.items():
            if places := self.under(transform):
                softening = np.array([item.softening for item in self.items])
                chosen = np.isin(np.arange(len(self)), places)
                values = np.where(chosen, inverse(values) * softening, values)
        return values

    def _unit(self, tree: Any) -> str:
        if isinstance(tree, Column):
            return self.sources[tree.name].unit
        units = set()
        if isinstance(tree, Vector):
            units = {self.sources[name].unit for name in tree.names}
        elif getattr(tree, "operator", None) in _KEEP_UNITS:
            units = {self._unit(part) for part in tree.operands if any(leaves_of(part))}
        return units.pop() if len(units) == 1 else ""

    def to_dict(self) -> dict[str, Any]:
        trees = {"condition": self.condition, "weights": self.weights}
        items, firsts = [], dict[int, int]()
        for number, item in enumerate(self.items + self.left_out):
            # A vector's tree is stored once, with the first of its elements.
            first = number if item.element is None else firsts.setdefault(id(item.tree), number)
            tree: Any = to_json(item.tree) if first == number else {"as_item": first}
            items.append(_changed(item._replace(tree=tree)))
        return {
            "items": items[: len(self)],
            **({"left_out": items[len(self) :]} if self.left_out else {}),
            "sources": [_changed(source) for source in self.sources.values()],
            "where": self.where,
            **{name: None if tree is None else to_json(tree) for name, tree in trees.items()},
            "array_width": self.array_width,
            "frame_columns": self.frame_columns and list(self.frame_columns),
            "origin": self.origin,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        items: list[Feature] = []
        for item in stored["items"] + stored.get("left_out", []):
            first = item["tree"].get("as_item") if isinstance(item["tree"], dict) else None
            tree = from_json(item["tree"]) if first is None else items[first].tree
            items.append(Feature(**item | {"tree": tree}))
        sources = (Source(**_with_tuples(source)) for source in stored["sources"])
        return cls(
            tuple(items[: len(stored["items"])]),
            {source.name: source for source in sources},
            stored["where"],
            from_json(stored["condition"]),
            from_json(stored["weights"]),
            stored["array_width"],
            stored["frame_columns"] and tuple(stored["frame_columns"]),
            stored["origin"],
            tuple(items[len(stored["items"]) :]),
        )


def _with_tuples(record: dict[str, Any]) -> dict[str, Any]:
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in record.items()
    }


def _changed(record: Source | Feature) -> dict[str, Any]:
    """The fields of a record that differ from their defaults, in a form that JSON takes."""
    defaults = record._field_defaults
    return {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in record._asdict().items()
        if key not in defaults or value != defaults[key]
    }
