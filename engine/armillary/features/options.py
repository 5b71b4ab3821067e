"""The feature options, and the parsing of their rules, such as `mag_*=magerr_*`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from armillary.errors import ArmillaryError, preview
from armillary.options.base import options_of
from armillary.options.data import TRANSFORMS, FeatureSettings
from armillary.options.data import Names as Names
from armillary.options.data import Rules as Rules

EVERY = "*"
NONE = "none"
SIDES = ("<>", "><", "<", ">")


@dataclass(kw_only=True)
class FeatureOptions(FeatureSettings):
    """The settings once they are checked. An estimator may hold wrong ones until it fits."""

    def __post_init__(self) -> None:
        wrong = [
            name for name in ("weights", "where") if not isinstance(getattr(self, name), str | None)
        ]
        wrong += [
            name for name in ("errors", "ivar", "limit") if getattr(getattr(self, name), "ndim", 0)
        ]
        if wrong:
            raise ArmillaryError(
                f"The setting `{wrong[0]}` names columns. Pass arrays to `fit`, as sample_weight, "
                "errors or limits."
            )

    def rules(self, option: str) -> list["Rule"]:
        """One option's rules, in order."""
        return parse_rules(option, getattr(self, option))


class Rule(NamedTuple):
    """One rule of an option: a pattern of columns, and the value that it gives them."""

    option: str
    pattern: str
    value: str
    side: str = ""
    recorded: bool = False  # by a catalogue, which may since have lost the columns that it names

    def __str__(self) -> str:
        declared = options_of(FeatureSettings).get(self.option)
        return f"{declared.flag if declared else '--' + self.option} '{self.text}'"

    @property
    def text(self) -> str:
        return f"{self.pattern}{self.side or '='}{self.value}"

    @property
    def is_none(self) -> bool:
        return self.value.lower() == NONE


def parse_rules(option: str, given: Any) -> list[Rule]:
    rules = _spelled(option, given)
    for rule in rules if option == "transforms" else ():
        if rule.value.lower() not in TRANSFORMS:
            raise ArmillaryError(f"{rule} names no transform. Choose from {preview(TRANSFORMS)}.")
    return rules


def _spelled(option: str, given: Any) -> list[Rule]:
    if given is None:
        return []
    if not isinstance(given, Mapping):
        texts = map(str, listed(given))
        return [_limit_rule(text) if option == "limit" else _rule(option, text) for text in texts]
    if option == "limit":
        return [_limit_rule(f"{key}{''.join(map(str, listed(given[key])))}") for key in given]
    return [Rule(option, str(key), str(one)) for key in given for one in listed(given[key])]


def listed(given: Any) -> list[Any]:
    """None, one item or several items, as a list."""
    if given is None:
        return []
    return [given] if isinstance(given, str) or not hasattr(given, "__iter__") else list(given)


def number_in(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _rule(option: str, text: str) -> Rule:
    pattern, equals, value = text.rpartition("=")
    pairs = option in ("errors", "ivar", "limit_flags", "column")
    if pairs and not equals and text != NONE and number_in(text) is None:
        raise ArmillaryError(
            f"--{option.replace('_', '-')} {text!r} should pair columns with their partners, "
            "as in 'mag_*=other_*'."
        )
    return Rule(option, pattern.strip() or EVERY, value.strip())


def _limit_rule(text: str) -> Rule:
    for side in SIDES:
        pattern, found, source = text.partition(side)
        if found:
            return Rule("limit", pattern.strip() or EVERY, source.strip(), side)
    raise ArmillaryError(
        f"--limit {text!r} gives no side. Write 'mag_*>magerr_*' if the truth lies above the "
        "limit, as for an undetected magnitude, or 'flux_*<0.5' if it lies below."
    )
