"""Apply the declarations in `options/` to an estimator or a function: checks and docstrings."""

import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar, cast, get_origin

from armillary.errors import ArmillaryError, OptionError
from armillary.options.base import Option, options_of
from armillary.options.data import Names, Rules
from armillary.options.spelling import spell

Target = TypeVar("Target", bound=Callable[..., Any])

SECTION = re.compile(r"^(?=\w[\w ]*\n-{3,}$)", re.MULTILINE)
PARAMETERS = "Parameters\n----------\n"
TYPE_NAMES = {Names: "str or list of str", Rules: "str, list or dict"}
TYPE_WORDS = {"Any": "object", "Sequence": "list", "Mapping": "dict"}


def takes(group: type) -> Callable[[Target], Target]:
    """Say which group of options an estimator or a public function takes.

    The options are added to the Parameters of its docstring. A function checks them when it is
    called, and its errors advise no others. An estimator checks them in `check_settings`.
    """

    def apply(target: Any) -> Any:
        entries = {name: _entry(option, group) for name, option in options_of(group).items()}
        target.__doc__ = with_parameters(target, entries)
        target.option_group = group
        return target if inspect.isclass(target) else _checked(target, group)

    return apply


def check_options(group: type, values: Mapping[str, Any]) -> None:
    """Refuse any value that lies outside the declared bounds or choices of its option."""
    for name, option in options_of(group).items():
        if name in values and (fault := option.fault(values[name])):
            error = OptionError(option.key, fault)
            error.options = tuple(options_of(group).values())
            raise error


def _checked(function: Target, group: type) -> Target:
    positional = list(inspect.signature(function).parameters)

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        try:
            given = dict(zip(positional, args, strict=False)) | keywords
            check_options(group, given)
            return function(*args, **keywords)
        except ArmillaryError as error:
            error.options = tuple(options_of(group).values())
            raise

    return cast(Target, call)


def with_parameters(target: Any, shared: Mapping[str, str]) -> str:
    """The docstring with these numpydoc entries, unless it describes their names itself."""
    docstring = inspect.cleandoc(target.__doc__ or "")
    summary, *sections = (part.rstrip() for part in SECTION.split(docstring))
    entries: dict[str, str] = {}
    if sections and sections[0].startswith(PARAMETERS):
        entries = entries_in(sections.pop(0).removeprefix(PARAMETERS))
    entries |= {name: entry for name, entry in shared.items() if name not in entries}
    # An estimator lists its most particular options first, and a function follows its signature.
    order = [*([] if inspect.isclass(target) else inspect.signature(target).parameters), *entries]
    listed = dict.fromkeys(entries[name] for name in order if name in entries)
    return "\n\n".join([summary, PARAMETERS + "\n".join(listed), *sections])


def entries_in(parameters: str) -> dict[str, str]:
    """The entries of a numpydoc section, by each name that they describe."""
    return {
        name: entry
        for entry in re.split(r"\n(?=\S)", parameters)
        for name in re.findall(r"\w+", re.split(r" : |\n", entry)[0])
    }


def _entry(option: Option, group: type) -> str:
    text = spell(option.description, options_of(group).values())
    if option.bounds_text:
        text += f" It must be {option.bounds_text}."
    if option.automatic:
        text += f" Default: {option.automatic}."
    default = "optional" if option.default is None else f"default={option.default!r}"
    body = textwrap.fill(text, 92, initial_indent="    ", subsequent_indent="    ")
    return f"{option.name} : {_type_name(option)}, {default}\n{body}"


def _type_name(option: Option) -> str:
    if option.choices:
        return f"{{{', '.join(map(repr, option.choices))}}}"
    names = ((get_origin(kind) or kind).__name__ for kind in option.types)
    return TYPE_NAMES.get(option.annotation) or " or ".join(TYPE_WORDS.get(n, n) for n in names)
