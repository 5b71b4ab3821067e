"""Finds the columns that hold a table's positions on the sky, and converts them to degrees."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from armillary.errors import ArmillaryError, preview
from armillary.features.angles import DEGREES
from armillary.features.expression import SKY_FUNCTIONS, Call, Column, Node, parse, quoted
from armillary.parallel.gpu import type_of

MAIN = "meta.main"  # the word of a UCD that marks the column as the table's own position
NAME_THEM = "Name the two columns with --sky RA,DEC."


class Columns(Protocol):
    """The part of a `Schema` that says what its columns are."""

    @property
    def name(self) -> str: ...
    @property
    def variables(self) -> Mapping[str, Any]: ...


class Position(NamedTuple):
    """Expressions for a table's right ascension and declination, in degrees."""

    ra: str
    dec: str


class Axis(NamedTuple):
    """How tables name one of the two coordinates. The patterns are of lower-case names."""

    title: str
    ucd: str
    computed: str  # VizieR adds this column, always in degrees and for J2000
    usual: str
    word: str  # in other names, which count only if the column is in a unit of position
    sexagesimal: str


_FRAMES = r"(_?j?2000|_?icrs|_?deg|_?mean|_?obj|_?stack)?"
AXES = (
    Axis(
        "right ascension",
        "pos.eq.ra",
        r"_ra(j2000|\.icrs)?",
        rf"(coord_|obj_?|target_|plug_|s_)?ra{_FRAMES}|alpha_(j2000|sky)|right_ascension",
        r"(.*[_.])?(ra|alpha)(win)?([_.].*)?",
        "hms",
    ),
    Axis(
        "declination",
        "pos.eq.dec",
        r"_de(j2000|\.icrs)?",
        rf"(coord_|obj_?|target_|plug_|s_)?de(c|cl)?{_FRAMES}|delta_(j2000|sky)|declination",
        r"(.*[_.])?(de|dec|decl|delta)(win)?([_.].*)?",
        "dms",
    ),
)
_NOT_A_POSITION = re.compile(r"18[57]\d|19[05]0|err|sig|unc|off|^e_|^d(elta)?_(ra|dec)")
# The tables of journals spread a position over seven columns.
_PARTS = {"RAh", "RAm", "RAs", "DE-", "DEd", "DEm", "DEs"}
_FROM_PARTS = Position(
    "15 * (RAh + RAm / 60 + RAs / 3600)",
    "where(`DE-` == '-', -1, 1) * (DEd + DEm / 60 + DEs / 3600)",
)


def find_position(
    table: Columns, sky: str | Sequence[str] | None = None, remedy: str = NAME_THEM
) -> Position:
    """Find a table's position by UCDs, names and units, unless `sky` gives it as "RA,DEC".

    A part of `sky` that is not a column is taken for an expression in degrees. The values are not
    read here: pass them to `angles.check_position`.
    """
    if sky:
        given = [part.strip() for part in (sky.split(",") if isinstance(sky, str) else sky)]
        if len(given) != len(AXES) or not all(given):
            raise ArmillaryError(f"--sky {sky!r} must name two columns, as in 'ra,dec'.")
    elif table.variables.keys() >= _PARTS and not _candidates(table, AXES[0]):
        return _FROM_PARTS
    else:
        given = [_only_candidate(table, axis, remedy) for axis in AXES]
    pairs = zip(given, AXES, strict=True)
    return Position(*(_in_degrees(table, name, axis) for name, axis in pairs))


def with_positions(node: Node, table: Columns) -> Node:
    """The tree with every position in degrees, and the table's own wherever one is left out."""
    if not isinstance(node, Call):
        return node
    operands = [with_positions(operand, table) for operand in node.operands]
    if node.operator in SKY_FUNCTIONS:
        if len(operands) < SKY_FUNCTIONS[node.operator]:
            remedy = f"Name the two columns first, as in {node.operator}(RA, DEC, ...)."
            operands[:0] = map(parse, find_position(table, remedy=remedy))
        for place, operand in enumerate(operands):
            if isinstance(operand, Column) and operand.name in table.variables:
                operands[place] = parse(_in_degrees(table, operand.name, AXES[place % 2]))
            elif isinstance(operand, str):
                operands[place] = Call(AXES[place % 2].sexagesimal, (operand,))
    return Call(node.operator, tuple(operands))


def without_main(ucd: str) -> str:
    return re.sub(rf"(?i);\s*{MAIN}|_main", "", ucd)


def _only_candidate(table: Columns, axis: Axis, remedy: str) -> str:
    names = _candidates(table, axis)
    if not names:
        raise ArmillaryError(f"{table.name} has no column known as a {axis.title}. {remedy}")
    if len(names) > 1:
        raise ArmillaryError(
            f"In {table.name}, the {axis.title} could be any of {preview(names)}. {remedy}"
        )
    return names[0]


def _candidates(table: Columns, axis: Axis) -> list[str]:
    """The columns that have the best claim to be this coordinate."""
    claims = {}
    for name, variable in table.variables.items():
        lower = name.lower()
        if variable.data.ndim != 1 or _NOT_A_POSITION.search(lower):
            continue
        # The first version of UCDs wrote POS_EQ_RA_MAIN.
        ucd = variable.ucd.lower().replace("_main", f";{MAIN}").replace("_", ".")
        first, *others = (word.strip() for word in ucd.split(";"))
        claims[name] = (  # from the strongest to the weakest
            first == axis.ucd and MAIN in others,
            bool(re.fullmatch(axis.computed, lower)),
            bool(re.fullmatch(axis.usual, lower)),
            first == axis.ucd,
            DEGREES.get(variable.unit.lower(), 0) >= 1 and bool(re.fullmatch(axis.word, lower)),
        )
    best = max(claims.values(), default=())
    return [name for name, claim in claims.items() if claim == best and any(claim)]


def _in_degrees(table: Columns, name: str, axis: Axis) -> str:
    if (variable := table.variables.get(name)) is None:
        return name
    if type_of(variable.data).kind in "OSTU":
        return f"{axis.sexagesimal}({quoted(name)})"
    if (degrees := DEGREES.get(variable.unit.lower() or "deg")) is None:
        raise ArmillaryError(
            f"{name} in {table.name} is in {variable.unit}, so it cannot be a {axis.title}. "
            f"Give an expression in degrees in its place, such as '{quoted(name)} * 1'."
        )
    return quoted(name) if degrees == 1 else f"{quoted(name)} * {degrees:.17g}"
