"""Reads source columns from the raw arrays of a block: missing codes, errors and limits."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.features.definition import Source
from armillary.features.measured import Measured, either
from armillary.features.schema import Schema
from armillary.parallel.block import Block
from armillary.parallel.gpu import type_of

_MARKS = {
    **dict.fromkeys(["u", "ul", "upper"], -1),
    **dict.fromkeys(["l", "ll", "lower", "1", "true", "t", "y", "yes"], 1),
    **dict.fromkeys(["", "=", ":", "?", "*", "~", "-", "--", "0", "false", "f", "n", "no"], 0),
    "<na>": 0,  # a blank, as pandas and R print it
}
_SIGNS = {"<": -1, "≤": -1, ">": 1, "≥": 1}  # a flag may go on after its sign, as <LOD does
MAX_FLAG_LEVELS = 5
_SIDES = {">": 1, "<": -1, "<>": 1, "><": -1}
# A column of one of these names flags limits, whatever its type, unless it holds measurements.
_LIMIT_NAMES = ("l_{}", "{}_lim", "{}_limit", "lim_{}", "limit_{}", "{}_ul", "{}_uplim")
# These are mostly quality flags, so they count only where they hold < or >.
_FLAG_NAMES = ("f_{}", "{}_flag", "flag_{}")


def sides(flags: NDArray[Any], source: Source, table: str) -> NDArray[np.int8]:
    """Convert a column of flags to the `limits` of a Block."""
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
    if strange := [text.strip().lower() for text in texts if _mark_of(text) is None]:
        raise ArmillaryError(
            f"{source.flag} in {table} holds {strange[0]!r}, which is not a known flag. "
            "Limits are marked by <, >, true or 1, and measurements by a blank, false or 0."
        )
    marks[written] = np.array([*map(_mark_of, texts)], np.int8)[which]
    return marks


def _mark_of(text: str) -> int | None:
    word = text.strip().lower()
    return _MARKS.get(word, _SIGNS.get(word[:1]))


def unused_flags(sources: Iterable[Source], schema: Schema) -> dict[str, str]:
    """Columns named like the limit flags of a source that has none, each with that source."""
    kinds = {name: type_of(v.data).kind for name, v in schema.variables.items() if v.data.ndim == 1}
    columns = {name.lower(): name for name, kind in kinds.items() if kind in "OUTSbiu"}
    found = {}
    for source in sources if columns else ():
        if source.flag or source.ignores_flag:
            continue
        for template in (*_LIMIT_NAMES, *_FLAG_NAMES):
            if column := columns.get(template.format(source.name.lower())):
                may_flag = template in _LIMIT_NAMES or kinds[column] in "OUTS"
                if may_flag and column not in source.partners:
                    found[column] = source.name
    return found


def refuse_if_flagged(flags: NDArray[Any], flag: str, name: str, table: str) -> None:
    if flags.dtype.kind in "iub":
        # Flags take few values and 0 is among them, unlike those of `volume_ul` or `time_limit`.
        levels = set(np.unique(flags).tolist() if np.isin(flags, (-1, 1)).any() else ())
        flagged = 0 < len(levels) <= MAX_FLAG_LEVELS and (0 in levels or levels <= {-1, 1})
    else:
        is_general = flag.lower() in (template.format(name.lower()) for template in _FLAG_NAMES)
        texts = (str(text).strip() for text in set(flags[flags != ""]))
        flagged = any(_mark_of(text) and (text[0] in _SIGNS or not is_general) for text in texts)
    if flagged:
        raise ArmillaryError(
            f"{flag} in {table} flags some values of {name} as limits, which would be taken for "
            f"measurements. Add --limit-flags '{name}={flag}' and --limit '{name}>{name}' (if the "
            f"truth is greater, as for a fainter magnitude) or '{name}<{name}'; --limit-flags "
            f"and --limit take globs. To use the values as they are, pass --limit-flags "
            f"'{name}=none'. Limits that are declared to `ingest` hold for every later command."
        )


Arrays = Mapping[str, Any]


class ColumnSlice(NamedTuple):
    """Some columns of one variable."""

    variable: str
    columns: Any
    missing: tuple[str, ...] = ()

    def raw(self, arrays: Arrays) -> tuple[NDArray[Any], Any]:
        """(row, column) values in their own type, and where they are null."""
        values = self._cut(arrays[self.variable])
        nulls = arrays.get(_nulls_key(self.variable))
        return values, None if nulls is None else self._cut(nulls)

    def numbers(self, arrays: Arrays, dtype: Any) -> NDArray[Any]:
        values, nulls = self.raw(arrays)
        return _blanked(
            values.astype(dtype, copy=False), either(nulls, is_code(values, self.missing))
        )

    def flags(self, arrays: Arrays) -> NDArray[Any]:
        values, nulls = self.raw(arrays)
        blank = 0 if values.dtype.kind in "fiub" else ""
        return values if nulls is None else np.where(nulls, blank, values)

    def _cut(self, array: Any) -> NDArray[Any]:
        if hasattr(array, "toarray"):
            return (array if array.format == "csc" else array.tocsr())[:, self.columns].toarray()
        array = np.asarray(array)
        array = array[:, None] if array.ndim == 1 else array[:, self.columns]
        return np.strings.strip(array.astype("T")) if array.dtype.kind == "S" else array


class SourceGroup(NamedTuple):
    """Sources in one variable that have the same rules, and so are read in one step."""

    source: Source  # the first of them
    positions: Any  # among the reader's sources
    values: ColumnSlice
    error: ColumnSlice | float | None
    flag: ColumnSlice | None
    limit: ColumnSlice | float | None

    @property
    def is_plain(self) -> bool:
        source = self.source
        return self.error is None and not (source.missing or source.undetected or source.flag)

    def only_copies(self, schema: Schema) -> bool:
        """Whether these are all the columns of a matrix, as they are."""
        whole, columns = slice(0, len(schema.members[self.values.variable])), self.values.columns
        return self.is_plain and isinstance(columns, slice) and columns == whole


class SourceReader:
    """Reads some sources as the columns of a Block. It holds no data, only the rules.

    In that Block, an error that is zero, negative or blank is NaN.
    """

    def __init__(
        self, sources: Sequence[Source], schema: Schema, known: Mapping[str, Source]
    ) -> None:
        """`known` supplies the missing codes of the sources' partner columns."""
        self.table, self.width = schema.name, len(sources)
        self.groups = _group(sources, schema, known)
        self.absent = [index for index, source in enumerate(sources) if source.absent]
        self.is_one_piece = len(self.groups) == 1 and not self.absent
        self.has_errors = any(source.error is not None for source in sources)
        self.has_limits = any(source.has_limits for source in sources)
        places = [part for group in self.groups for part in group if isinstance(part, ColumnSlice)]
        self.variables = list(dict.fromkeys(place.variable for place in places))
        types = {
            type_of(schema.variables[part.variable].data)
            for group in self.groups
            for part in (group.values, group.error, group.limit)
            if isinstance(part, ColumnSlice)
        }
        narrow = all(np.can_cast(dtype, np.float32) for dtype in types)
        self.dtype = np.float32 if narrow else np.float64
        self.only_copies = self.is_one_piece and self.groups[0].only_copies(schema)

    def read(self, arrays: Arrays) -> Block:
        if self.is_one_piece:
            return self._read(self.groups[0], arrays)
        shape = (next(iter(arrays.values())).shape[0], self.width)
        values = np.empty(shape, self.dtype, "F")
        values[:, self.absent] = np.nan
        errors = np.zeros(shape, self.dtype, "F") if self.has_errors else None
        limits = np.zeros(shape, np.int8, "F") if self.has_limits else None
        for group in self.groups:
            part = self._read(group, arrays)
            for whole, some in (
                (values, part.values),
                (errors, part.errors),
                (limits, part.limits),
            ):
                if whole is not None and some is not None:
                    whole[:, group.positions] = some
        return Block(values, errors, limits)

    def measured(self, arrays: Arrays) -> Measured:
        """Read this reader's only source. Text and integers keep their type."""
        if self.groups and not (group := self.groups[0]).source.has_limits:
            values, nulls = group.values.raw(arrays)
            codes = (*group.source.missing, *group.source.undetected)
            unknown = either(nulls, is_code(values, codes))
            return Measured(values[:, 0], unknown=None if unknown is None else unknown[:, 0])
        block = self.read(arrays)
        return Measured(
            block.values[:, 0], {}, None if block.limits is None else block.limits[:, 0]
        )

    def vector(self, arrays: Arrays) -> Measured:
        """Read all the sources as one vector, which is sparse if they are."""
        if (matrix := self.sparse(arrays)) is not None:
            return Measured(matrix.T)
        block = self.read(arrays)
        return Measured(block.values.T, {}, None if block.limits is None else block.limits.T)

    def sparse(self, arrays: Arrays) -> Any:
        """The sources as a CSR matrix, or None unless they are plain columns of a sparse one."""
        if self.is_one_piece and (group := self.groups[0]).is_plain:
            matrix = arrays[group.values.variable]
            if hasattr(matrix, "toarray"):
                return matrix.tocsr()[:, group.values.columns].astype(self.dtype)
        return None

    @np.errstate(all="ignore")
    def _read(self, group: SourceGroup, arrays: Arrays) -> Block:
        source = group.source
        values = group.values.numbers(arrays, self.dtype)
        errors = limits = None
        if group.error is not None:
            errors = np.broadcast_to(self._numbers(group.error, arrays), values.shape)
            errors = 1 / np.sqrt(errors) if source.is_ivar else errors
            values = _blanked(values, errors == np.inf)  # no information
            if isinstance(group.error, ColumnSlice):
                errors = _blanked(errors, errors <= 0)
        if source.undetected or group.flag:
            limits = self._limits(group, arrays, values.shape)
        if limits is not None and (limited := limits != 0).any():
            bounds = group.values if group.limit is None else group.limit
            # A limit takes the place of a value, so the value's missing codes apply to it too.
            if isinstance(bounds, ColumnSlice):
                bounds = bounds._replace(missing=tuple({*bounds.missing, *source.missing}))
            values = np.where(limited, self._numbers(bounds, arrays), values)
            if errors is not None:
                # A limit needs no error, and the column of errors may be holding the limit.
                lacks = limited & (~(errors < np.inf) | (source.limit == source.error))
                errors = np.where(lacks, 0, errors)
        return Block(values, errors, limits)

    def _numbers(self, place: ColumnSlice | float, arrays: Arrays) -> Any:
        return (
            place.numbers(arrays, self.dtype)
            if isinstance(place, ColumnSlice)
            else self.dtype(place)
        )

    def _limits(self, group: SourceGroup, arrays: Arrays, shape: tuple[int, ...]) -> Any:
        source = group.source
        limits = None
        if group.flag:
            limits = np.broadcast_to(sides(group.flag.flags(arrays), source, self.table), shape)
        if not source.undetected:
            return limits
        coded = is_code(group.values.raw(arrays)[0], source.undetected)
        if source.side:
            side = np.int8(1 if source.side == ">" else -1)
            return coded * side if limits is None else np.where(coded, side, limits)
        if coded.any():
            raise ArmillaryError(
                f"{source.name} in {self.table} has undetected values but no limits for them. Add "
                f"--limit '{source.name}>COLUMN' if the truth is greater (a fainter magnitude) or "
                f"'{source.name}<COLUMN' if it is less. A number may stand for the column."
            )
        return None


def arrays_of(variables: Iterable[str], schema: Schema) -> dict[str, Any]:
    """The whole arrays whose blocks a reader of these variables needs."""
    arrays = {}
    for name in variables:
        arrays[name], nulls, *_ = schema.variables[name]
        if nulls is not None:
            arrays[_nulls_key(name)] = nulls
    return arrays


def fingerprint(arrays: Arrays) -> str | None:
    """A hash of the Dask names of lazy arrays, or None if any array is in memory."""
    names = [getattr(array, "name", None) for array in arrays.values()]
    return sha256(repr(sorted(map(str, names))).encode()).hexdigest()[:32] if all(names) else None


def _group(
    sources: Sequence[Source], schema: Schema, known: Mapping[str, Source]
) -> list[SourceGroup]:
    def home(part: Any) -> Any:
        if not isinstance(part, str):
            return part
        return schema.addresses[part].variable, known[part].missing if part in known else ()

    def place(parts: tuple[Any, ...]) -> Any:
        if not isinstance(parts[0], str):
            return parts[0]
        variable, missing = home(parts[0])
        return ColumnSlice(
            variable, as_index([schema.addresses[p].position or 0 for p in parts]), missing
        )

    alike = defaultdict(list)
    for position, source in enumerate(sources):
        if not source.absent:
            parts = (source.name, source.error, source.flag, source.limit)
            manner = (source.undetected, source.is_ivar, source.side, source.error == source.limit)
            alike[(*map(home, parts), *manner)].append((position, *parts))
    columns = (tuple(zip(*members, strict=True)) for members in alike.values())
    return [SourceGroup(sources[at[0]], as_index(at), *map(place, parts)) for at, *parts in columns]


def as_index(positions: Sequence[int]) -> Any:
    """The positions as a slice if they are consecutive, since slicing copies nothing."""
    first, count = positions[0] if positions else 0, len(positions)
    consecutive = list(positions) == list(range(first, first + count))
    return slice(first, first + count) if consecutive else np.array(positions)


def _nulls_key(variable: str) -> str:
    return f"\0{variable}"


@np.errstate(over="ignore")
def is_code(values: NDArray[Any], codes: Sequence[str]) -> Any:
    """Where the values equal any of the codes, compared in the values' own type."""
    if values.dtype.kind not in "fiu":
        return np.zeros(values.shape, bool) if codes else None
    numbers = [int(c) if c.lstrip("+-").isdigit() and len(c) < 22 else float(c) for c in codes]
    # The column may have been float32 once, in which -99.9 is a slightly different number.
    if values.dtype == np.float64:
        rounded = (float(np.float32(code)) for code in numbers if isinstance(code, float))
        numbers = list({*numbers, *(code for code in rounded if 0 < abs(code) < np.inf)})
    return either(*(values == code if code == code else values != values for code in numbers))


def _blanked(values: NDArray[Any], where: Any) -> NDArray[Any]:
    return values if where is None or not where.any() else np.where(where, np.nan, values)
