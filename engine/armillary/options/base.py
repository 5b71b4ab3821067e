"""`Option`, and the functions that declare options as the fields of a group."""

import inspect
import math
from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, dataclass_transform, get_args, get_origin

Group = TypeVar("Group", bound=type)

# An input is a file whose content matters, an output is written, and an execution option leaves
# the result as it is. Only settings and inputs decide whether a recipe's step is out of date.
Role = Literal["setting", "input", "output", "execution"]

MODEL = "Model"
TRAINING = "Training"
FEATURES = "Features"
MEASUREMENTS = "Errors, missing values and limits"
COUNTS = "Raw counts, as from single cells"
READING = "Reading table files"
RUNNING = "Output and execution"
# Help lists these headings last, in this order.
COMMON_HEADINGS = (MODEL, TRAINING, FEATURES, MEASUREMENTS, COUNTS, READING, RUNNING)


@dataclass(frozen=True)
class Option:
    """All that is known about one option. Descriptions name other options by their flags."""

    description: str
    default: Any = None
    automatic: str = ""  # what a default of None stands for, in words
    heading: str = ""
    choices: tuple[str, ...] = ()
    least: float | None = None
    above: float | None = None
    most: float | None = None  # math.inf admits infinity, which is otherwise refused
    below: float | None = None

    key: str = ""  # the name in commands, with underscores, if it is not the Python keyword
    short: str = ""
    metavar: str = ""
    role: Role = "setting"
    positional: bool = False
    python_only: bool = False
    always_recorded: bool = False  # provenance holds the default too, not only a given value
    syntax: Literal["rules", "condition"] | None = None
    parse: Callable[[Any], Any] | None = None  # text to Python value; may raise a ValueError
    text_type: Any = None  # the type in commands, if it does not follow from the annotation

    name: str = ""  # the Python keyword, and
    annotation: Any = None  # its type: both come from the field

    @property
    def flag(self) -> str:
        return flag(self.key)

    @property
    def types(self) -> tuple[Any, ...]:
        """The types that a value may have, apart from None."""
        is_union = get_origin(self.annotation) in (Union, UnionType)
        members = get_args(self.annotation) if is_union else (self.annotation,)
        return tuple(member for member in members if member is not NoneType)

    @property
    def is_switch(self) -> bool:
        return self.types == (bool,)

    @property
    def default_text(self) -> str:
        """The default as help shows it. It is empty if the option is simply off or absent."""
        is_off = self.default is False or self.default in (None, "", (), MISSING)
        if self.automatic or is_off:
            return self.automatic
        values = self.default if isinstance(self.default, tuple) else [self.default]
        return ",".join(map(str, values))

    @property
    def bounds_text(self) -> str:
        """The bounds in words, such as "above 0 and at most 1"."""
        bounds = {"at least": self.least} if self.above is None else {"above": self.above}
        bounds |= {"at most": self.most, "below": self.below}
        return " and ".join(
            f"{words} {bound:,}" for words, bound in bounds.items() if bound not in (None, math.inf)
        )

    def fault(self, value: Any) -> str | None:
        """What is wrong with a value, as the rest of a sentence that starts with the name."""
        if value is None and self.default is None:
            return None
        if self.choices and not (isinstance(value, str) and value in self.choices):
            return f"is {value!r}. Choose from {', '.join(map(repr, self.choices))}."
        # A value of another admitted type, such as the edges in place of a count of bins.
        is_other = not isinstance(value, Real) and set(self.types) - {int, float}
        if not self.bounds_text or is_other or self._is_within_bounds(value):
            return None
        is_unlimited = self.most is None and self.below is None
        number = "whole" if int in self.types else "finite" * is_unlimited
        wanted = f"{number} number {'of ' * (self.above is None)}{self.bounds_text}"
        return f"is {value!r}. Give a {wanted.strip()}."

    def _is_within_bounds(self, value: Any) -> bool:
        is_number = isinstance(value, Integral if int in self.types else Real)
        return (
            is_number
            and (self.least is None or self.least <= value)
            and (self.above is None or self.above < value)
            and (value < math.inf if self.most is None else value <= self.most)
            and (self.below is None or value < self.below)
        )


def option(description: str, default: Any = None, **details: Any) -> Any:
    """Declare an option as a dataclass field. `details` are the attributes of `Option`."""
    return as_field(Option(description, default, **details))


def rules(description: str, metavar: str = "[COLUMNS=]VALUE", **details: Any) -> Any:
    """Declare an option that repeats, and says something about some columns each time."""
    return option(description, metavar=metavar, syntax="rules", **details)


def condition(description: str, **details: Any) -> Any:
    """Declare an option that selects rows."""
    return option(description, metavar="CONDITION", syntax="condition", **details)


def changed(group: type, name: str, **changes: Any) -> Any:
    """Declare another group's option again, with some attributes changed."""
    return as_field(replace(options_of(group)[name], **changes))


def as_field(declared: Option) -> Any:
    return field(default=declared.default, metadata={Option: declared})


@dataclass_transform(kw_only_default=True, eq_default=False)
def group(heading: str) -> Callable[[Group], Group]:
    """Make a class a group of options. `Group.name` is then that option's default."""

    def declare(cls: Group) -> Group:
        for name, value in list(vars(cls).items()):
            if isinstance(value, Field) and not value.metadata[Option].heading:
                setattr(cls, name, as_field(replace(value.metadata[Option], heading=heading)))
        dataclass(cls, kw_only=True, init=False, eq=False, repr=False)
        return cls

    return declare


@cache
def options_of(cls: Any) -> dict[str, Option]:
    """The options of a group by Python keyword: its own first, and then those of its bases."""
    order = [name for base in cls.__mro__ for name in inspect.get_annotations(base)]
    declared = [one for one in fields(cls) if Option in one.metadata]
    return {
        one.name: replace(
            one.metadata[Option],
            name=one.name,
            annotation=one.type,
            key=one.metadata[Option].key or one.name,
        )
        for one in sorted(declared, key=lambda one: order.index(one.name))
    }


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")
