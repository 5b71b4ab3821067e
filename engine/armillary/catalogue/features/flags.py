"""Columns that flag limits: what their marks mean, and finding those left unused."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armillary.catalogue.features.definition import Source
from armillary.catalogue.features.devices import type_of
from armillary.catalogue.features.schema import Schema
from armillary.errors import ArmillaryError

_MARKS = {
    **dict.fromkeys(["<", "<=", "≤", "u", "ul", "upper"], -1),
    **dict.fromkeys([">", ">=", "≥", "l", "ll", "lower", "1", "true", "t", "y", "yes"], 1),
    **dict.fromkeys(["", "=", ":", "?", "*", "~", "-", "--", "0", "false", "f", "n", "no"], 0),
}
_SIDES = {">": 1, "<": -1, "<>": 1, "><": -1}
# A column of one of these names flags limits, whatever its type, unless it holds measurements.
_LIMIT_NAMES = ("l_{}", "{}_lim", "{}_limit", "lim_{}", "limit_{}", "{}_ul", "{}_uplim")
# These are mostly quality flags, so they count only where they hold < or >.
_FLAG_NAMES = ("f_{}", "{}_flag", "flag_{}")


def sides(flags: NDArray[Any], source: Source, table: str) -> NDArray[np.int8]:
    """The `limits` of a Block, from a column of flags."""
    if flags.dtype.kind in "fiub":
        marks = (flags > 0).view(np.int8) - (flags < 0)
    else:
        marks = _text_marks(flags, source, table)
    if len(source.side) == 1:
        if marks.max(initial=0) > 0 > marks.min(initial=0):
            raise ArmillaryError(
                f"{source.flag} in {table} flags limits on both sides. Pass --limit "
                f"'{source.name}<>' if < marks a truth that is less than the value, or "
                f"'{source.name}><' if it marks a greater one (a fainter magnitude)."
            )
        marks = np.abs(marks)
    return marks * np.int8(_SIDES[source.side])


def _text_marks(flags: NDArray[Any], source: Source, table: str) -> NDArray[np.int8]:
    marks = np.zeros(flags.shape, np.int8)
    written = flags != ""
    texts, which = np.unique(flags[written].astype(object).astype(str), return_inverse=True)
    words = [text.strip().lower() for text in texts]
    if strange := [word for word in words if word not in _MARKS]:
        raise ArmillaryError(
            f"{source.flag} in {table} holds {strange[0]!r}, which is not a known flag. "
            "Limits are marked by <, >, true or 1, and measurements by a blank, false or 0."
        )
    marks[written] = np.array([_MARKS[word] for word in words], np.int8)[which]
    return marks


def unused_flags(sources: Iterable[Source], schema: Schema) -> dict[str, str]:
    """Columns that look like the limit flags of a source that has none, each with that source."""
    columns = {name.lower(): name for name, data in schema.variables.items() if data[0].ndim == 1}
    found = {}
    for source in sources if columns else ():
        if source.flag or source.ignores_flag:
            continue
        for template in (*_LIMIT_NAMES, *_FLAG_NAMES):
            if column := columns.get(template.format(source.name.lower())):
                kinds = "OUTS" if template in _FLAG_NAMES else "OUTSbiu"
                if (
                    column not in source.partners
                    and type_of(schema.variable(column).data).kind in kinds
                ):
                    found[column] = source.name
    return found


def refuse_if_flagged(flags: NDArray[Any], flag: str, name: str, table: str) -> None:
    if flags.dtype.kind in "iub":
        flagged = bool(np.isin(flags, (-1, 1)).any())
    else:
        flagged = any(sign in str(text) for text in set(flags[flags != ""]) for sign in "<>≤≥")
    if flagged:
        raise ArmillaryError(
            f"{flag} in {table} flags some values of {name} as limits, which would be taken for "
            f"measurements. Add --limit-flags '{name}={flag}' and --limit '{name}>{name}' (if the "
            f"truth is greater, as for a fainter magnitude) or '{name}<{name}'. Both take globs. "
            f"To use the values as they are, pass --limit-flags '{name}=none'."
        )
