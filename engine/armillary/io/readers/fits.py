"""FITS tables. astropy reads the headers, and binary rows are then taken a block at a time."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from astropy.io import fits
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.io.concat import concat
from armillary.io.options import ReadOptions, choose_table
from armillary.io.readers.objects import from_astropy, leave_out
from armillary.io.table import (
    TEXT,
    Field,
    Piece,
    SourceTable,
    by_name,
    described,
    from_numpy,
    plain_type,
)
from armillary.store.columns import block_rows
from armillary.store.files import SourceFile

MAX_COLUMNS = 999  # by the standard
PIECE_BYTES = 2**28
TILE_BYTES = 2**19  # rows are split into columns while they are still in the cache


def read(source: SourceFile, options: ReadOptions) -> SourceTable:
    if not source.head.startswith(b"SIMPLE"):
        raise ArmillaryError(f"{source} is not FITS, whatever its name. Give its --format.")
    with source.open() as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", fits.verify.AstropyUserWarning)  # lengths are checked below
        hdus = fits.open(file, memmap=False, lazy_load_hdus=False)
        _check_length(hdus, source)
        tables = [_table(hdus[number], source) for number in _chosen(hdus, source, options.table)]
    return replace(concat(tables, list(tables[0].fields)), name=str(source))


def _table(hdu: fits.BinTableHDU | fits.TableHDU, source: SourceFile) -> SourceTable:
    if hdu.header.get("TFIELDS") not in range(MAX_COLUMNS + 1):  # astropy would make them all
        raise ArmillaryError(f"{source} is damaged: TFIELDS should be from 0 to {MAX_COLUMNS}.")
    if hdu.header.get("ZTABLE"):
        raise ArmillaryError(f"{source} holds a table compressed by fpack. Unpack it with funpack.")
    _check_names(hdu.header, source)
    if isinstance(hdu, fits.TableHDU):
        from astropy.table import Table as AstropyTable

        return from_astropy(AstropyTable.read(hdu, unit_parse_strict="silent"), str(source))
    columns = {
        column.name: _Column.of(column, hdu.columns.dtype[number])
        for number, column in enumerate(hdu.columns)
        if column.format.format not in "PQCM" and column.format.repeat
    }
    leave_out([name for name in hdu.columns.names if name not in columns], source)
    record = hdu.columns.dtype.newbyteorder(">")
    if record.itemsize != hdu.header["NAXIS1"]:
        raise ArmillaryError(f"{source} is damaged: its columns do not add up to NAXIS1.")
    fields = [
        columns[column.name].field(
            column.name,
            described(column.unit, _comment(hdu.header, number), hdu.header.get(f"TUCD{number}")),
        )
        for number, column in enumerate(hdu.columns, 1)
        if column.name in columns
    ]
    n_rows, width = hdu.header["NAXIS2"], max(record.itemsize, 1)
    size = max(n_rows if source.compression else PIECE_BYTES // width, 1)
    streams = bool(source.compression or source.is_remote)
    names, pieces = frozenset(columns), []
    for start in range(0, n_rows, size):
        count, offset = min(size, n_rows - start), hdu.fileinfo()["datLoc"] + start * width
        rows = None if streams else count
        pieces.append(
            _FitsPiece(
                str(source), names, rows, source, source.version, offset, count, record, columns
            )
        )
    return SourceTable(str(source), by_name(fields, source), pieces)


def _check_names(header: fits.Header, source: SourceFile) -> None:
    """The standard allows columns without a name, and repeated names, but astropy does not."""
    numbers: dict[str, int] = {}
    for number in range(1, header["TFIELDS"] + 1):
        name = header.get(f"TTYPE{number}")
        if not name or name in numbers:
            fault = f"is named {name!r}, as column {numbers[name]} is" if name else "has no name"
            raise ArmillaryError(
                f"Column {number} of {source} {fault}. Give it a name of its own in the header's "
                f"TTYPE{number}, for example with astropy.io.fits.setval."
            )
        numbers[name] = number


class _Column(NamedTuple):
    """How to get from the stored bytes to the values."""

    code: str  # of TFORM
    raw: np.dtype[Any]
    scale: float
    zero: float
    null: int | None
    repeat: int

    @classmethod
    def of(cls, column: fits.Column, raw: np.dtype[Any]) -> "_Column":
        code = column.format.format
        null = column.null if code in "BIJK" and column.null != "" else None
        return cls(code, raw, column.bscale or 1, column.bzero or 0, null, column.format.repeat)

    def field(self, name: str, attrs: dict[str, str]) -> Field:
        like = self.decode(np.empty((0, *self.raw.shape), self.raw.base))[0]
        held = TEXT if self.code == "A" else plain_type(pa.from_numpy_dtype(like.dtype))
        return Field(name, held, like.shape[1:], self.null is not None or self.code == "L", attrs)

    def decode(self, raw: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        if self.code == "A":
            return np.strings.rstrip(_up_to_nul(raw), b" "), None
        if self.code == "L":
            return raw == ord("T"), raw == 0
        if self.code == "X":
            bits = np.unpackbits(raw if raw.ndim > 1 else raw[:, None], 1, self.repeat).view(bool)
            return bits if self.repeat > 1 else bits[:, 0], None
        nulls = None if self.null is None else raw == self.null  # TNULL is an unscaled value
        if (self.scale, self.zero) == (1, 0):
            return raw, nulls
        if self.scale == 1 and raw.dtype.kind in "iu" and self.zero == int(self.zero):
            size, top = raw.itemsize, 1 << 8 * raw.itemsize - 1
            if self.zero == (-top if self.code == "B" else top):  # the other signedness
                flipped = raw.view(f"u{size}") ^ top
                return flipped.view("i1") if self.code == "B" else flipped, nulls
            return raw.astype(np.int64) + int(self.zero), nulls
        return raw.astype(np.float64) * self.scale + self.zero, nulls


@dataclass(frozen=True)
class _FitsPiece(Piece):
    source: SourceFile
    version: tuple[Any, ...]
    offset: int
    count: int
    record: np.dtype[Any]
    columns: dict[str, _Column]

    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        self.source.check_version(self.version)
        names = [field.name for field in fields]
        size = block_rows([np.empty(0, self.record)])
        with self.source.open() as file:
            file.seek(self.offset + start * self.record.itemsize)
            for first in range(start, self.count, size):
                raw = self._split(file, names, min(size, self.count - first))
                arrays = [_to_arrow(*self.columns[name].decode(raw[name])) for name in names]
                yield pa.table(arrays, names)

    def _split(self, file: Any, names: list[str], count: int) -> dict[str, NDArray[Any]]:
        native = self.record.newbyteorder("=")
        columns = {name: np.empty(count, native[name]) for name in names}
        tile = np.empty(max(TILE_BYTES // self.record.itemsize, 1024), self.record)
        for first in range(0, count, len(tile)):
            rows = tile[: count - first]
            if file.readinto(rows.view(np.uint8)) < rows.nbytes:
                raise ArmillaryError(f"{self.source} is cut short: it ends within its table.")
            for name, column in columns.items():
                column[first : first + len(rows)] = rows[name]
        return columns


def _up_to_nul(text: NDArray[np.bytes_]) -> NDArray[np.bytes_]:
    """A NUL ends a FITS string. What follows is whatever the writer's buffer held."""
    octets = text[..., None].view(np.uint8)
    if np.count_nonzero(octets) == np.strings.str_len(text).sum():
        return text
    return (octets * np.logical_and.accumulate(octets != 0, axis=-1)).view(text.dtype)[..., 0]


def _to_arrow(values: NDArray[Any], nulls: NDArray[np.bool_] | None) -> pa.Array:
    return from_numpy(values, nulls if nulls is not None and nulls.any() else None)


def _chosen(hdus: fits.HDUList, source: SourceFile, wanted: str | int | None) -> list[int]:
    tables = {
        number: hdu.name
        for number, hdu in enumerate(hdus)
        if isinstance(hdu, fits.BinTableHDU | fits.TableHDU)
    }
    # SExtractor writes two tables for each chip: the header of its image, and its objects.
    chips = [number for number, name in tables.items() if name == "LDAC_OBJECTS"]
    if chips and str(wanted or "LDAC_OBJECTS").upper() == "LDAC_OBJECTS":
        return chips
    return [choose_table(tables, wanted, source)]


def _check_length(hdus: fits.HDUList, source: SourceFile) -> None:
    """A compressed file's length shows only as it is read."""
    place, size = hdus[-1].fileinfo(), source.info["size"]
    if source.compression or not size:
        return
    if size < (needed := place["datLoc"] + hdus[-1].size):
        raise ArmillaryError(
            f"{source} is cut short: its headers promise {needed:,} bytes, and it has {size:,}."
        )
    with source.open() as file:
        file.seek(place["datLoc"] + place["datSpan"])
        if file.read(8) == b"XTENSION":
            raise ArmillaryError(f"{source} is cut short or damaged in header {len(hdus)}.")


def _comment(header: fits.Header, number: int) -> str | None:
    """TOPCAT writes TCOMM; SExtractor comments on the name, where others only count fields."""
    beside_name = header.comments[f"TTYPE{number}"]
    return header.get(f"TCOMM{number}") or (None if "label for" in beside_name else beside_name)
