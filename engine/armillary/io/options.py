"""The options of `open` and `ingest`, and the choice of a table within a file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from armillary.errors import ArmillaryError, preview
from armillary.features.angles import DEGREES
from armillary.features.options import number_in
from armillary.features.schema import glob_matcher
from armillary.options.data import Names, Rules, TableOptions

T = TypeVar("T")


@dataclass(kw_only=True, unsafe_hash=True)
class ReadOptions(TableOptions):
    """How to read a file whose layout is not detected. These are keywords of `ingest` and `open`.

    Stores record a digest of this class's `repr`, so its name and its fields' order must stay.
    """

    blanks: Sequence[tuple[str, str]] = ()  # (columns, word): further spellings of an empty cell

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "ReadOptions":
        known = [field.name for field in fields(cls) if field.name != "blanks"]
        if unknown := [key for key in keywords if key not in known]:
            raise ArmillaryError(
                f"There is no option {unknown[0]!r}. For reading: {preview(known)}."
            )
        given = {key: value for key, value in keywords.items() if value is not None}
        for key in given.keys() & {"names", "text"}:
            given[key] = (given[key],) if isinstance(given[key], str) else tuple(given[key])
        return cls(**given)

    def is_text(self, column: str) -> bool:
        return any(glob_matcher(pattern)(column) for pattern in self.text)


@dataclass(frozen=True)
class IngestSelection:
    """The keywords of `ingest` that choose a catalogue's rows and columns."""

    columns: Names = None
    exclude: Names = None
    where: str | None = None
    sample: float | None = None
    seed: int = 0
    missing: Rules = None
    join: Any = None
    join_on: str | Mapping[str, str] | None = None
    limits: Mapping[str, Rules] | None = None  # the `LimitOptions`
    radius: Any = None  # given exactly if the join is by position
    sky: str | tuple[str, str] | None = None

    def __post_init__(self) -> None:
        size = self.sample
        if size is not None and not (0 < size < 1 or (size >= 1 and float(size).is_integer())):
            raise ArmillaryError(
                f"--sample takes a fraction below 1 or a count of rows, not {size}."
            )
        if self.join is not None:
            join_keys(self.join_on)
        elif self.join_on:
            raise ArmillaryError("--join-on needs a table to --join.")
        if self.join_on != "sky" and (self.radius is not None or self.sky):
            raise ArmillaryError(
                "--radius and --sky are only for a join by position, with --join-on 'sky'."
            )
        if self.join_on == "sky" and self.radius is None:
            raise ArmillaryError(
                "A join by position needs a radius, such as --radius '1arcsec'. To join by a "
                "column named sky, pass --join-on 'sky=sky'."
            )
        if self.radius is not None and not 0 < self.radius_degrees <= 1:
            raise ArmillaryError(
                f"--radius '{self.radius}' must be above 0 and at most 1 degree. Optical positions "
                "usually agree within 1arcsec."
            )

    @property
    def radius_degrees(self) -> float:
        found = re.fullmatch(r"([-+]?[\d.]+(?:e[-+]?\d+)?) *([a-z]+)", str(self.radius).lower())
        if not (found and found[2] in DEGREES and (number := number_in(found[1])) is not None):
            raise ArmillaryError(
                f"--radius '{self.radius}' needs a number and a unit, as in 1arcsec. The units are "
                "mas, arcsec, arcmin and deg."
            )
        return number * DEGREES[found[2]]

    @property
    def sky_text(self) -> str:
        return self.sky if isinstance(self.sky, str) else ",".join(self.sky or ())

    @property
    def sky_record(self) -> dict[str, str]:
        """The options of a join by position, in one spelling."""
        if self.radius is None:
            return {}
        return {"radius": f"{self.radius_degrees * 3600:.12g}arcsec", "sky": self.sky_text}


def join_keys(join_on: str | Mapping[str, str] | None) -> tuple[str, str]:
    """Return the names of the id column in the catalogue and in the joined table."""
    if not join_on:
        raise ArmillaryError(
            "--join needs the id to join by: --join-on ID or OURS=THEIRS. To match positions, "
            "pass --join-on sky."
        )
    if isinstance(join_on, Mapping):
        if len(join_on) > 1:
            raise ArmillaryError(f"--join-on takes one pair of columns, not {len(join_on)}.")
        return next(iter(join_on.items()))
    ours, _, theirs = join_on.partition("=")
    return ours.strip(), (theirs or ours).strip()


def choose_table(tables: Mapping[int, str], wanted: str | int | None, origin: object) -> int:
    """Return the number of the table with the wanted name or number, or of the only table."""
    if not tables:
        raise ArmillaryError(f"{origin} holds no table.")
    asked = str(wanted).lower()
    found = [n for n, name in tables.items() if wanted is None or asked in (str(n), name.lower())]
    if len(found) == 1:
        return found[0]
    listed = preview(f"{number} {name}".strip() for number, name in tables.items())
    fault = "several tables" if found else f"no table {wanted!r}"
    raise ArmillaryError(f"{origin} holds {fault}. Choose one with --table: {listed}.")


def chosen(candidates: Mapping[str, T], wanted: object, source: object, kind: str) -> T:
    """Return the candidate that --table names, or the only one."""
    if wanted is None and len(candidates) == 1:
        return next(iter(candidates.values()))
    if str(wanted) in candidates:
        return candidates[str(wanted)]
    if not candidates:
        raise ArmillaryError(f"{source} holds no {kind}.")
    trouble = f"more than one {kind}" if wanted is None else f"no {kind} named {wanted}"
    raise ArmillaryError(f"{source} has {trouble}. Choose with --table: {preview(candidates, 30)}.")


def selected(arrays: Mapping[str, T], wanted: object, source: object) -> Mapping[str, T]:
    """Return the array that --table names, or all of them."""
    return arrays if wanted is None else {str(wanted): chosen(arrays, wanted, source, "array")}
