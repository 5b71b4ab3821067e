"""Base classes for the results of blocks, which a pass combines with `+`."""

from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass(frozen=True, slots=True)
class Additive:
    """A dataclass whose instances are added, and multiplied by a number, field by field.

    Fields that are tuples or lists are concatenated. A field that is None stays None.
    """

    def __add__(self, other: Self) -> Self:
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return type(self)(*(None if a is None or b is None else a + b for a, b in pairs))

    def __mul__(self, factor: float) -> Self:
        return type(self)(*(getattr(self, f.name) * factor for f in fields(self)))


class SumDict(dict[Any, Any]):
    """A dictionary whose values are added key by key. A block may leave out any key."""

    def __add__(self, other: Self) -> Self:
        shared = {key: self[key] + value for key, value in other.items() if key in self}
        return type(self)({**self, **other, **shared})

    def __mul__(self, factor: float) -> Self:
        return type(self)({key: value * factor for key, value in self.items()})
