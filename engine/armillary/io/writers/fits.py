"""FITS binary tables. Astropy writes the headers; it has no way to stream a table's rows."""

import re
from pathlib import Path

from astropy import units
from astropy.io import fits

from armillary.errors import ArmillaryError, preview
from armillary.io.writers import OutputTable, note
from armillary.io.writers.fixed_width import Slot, pack_rows, plan_slots

MAX_COLUMNS = 999
MAX_NAME_LENGTH = 68
BLOCK_BYTES = 2880
CODES = {"b1": "L", "i2": "I", "i4": "J", "i8": "K", "f4": "E", "f8": "D"}


def write(table: OutputTable, path: Path) -> int:
    _check(table.schema.names)
    slots = plan_slots(table, unicode="utf-8")
    header = _header(slots)
    header.append(("PROVENAN", table.provenance), end=True)
    with path.open("wb") as file:
        file.write(fits.PrimaryHDU().header.tostring().encode())
        start = file.tell()
        file.write(header.tostring().encode())
        for records in pack_rows(table, slots, null_flags=False):
            file.write(records.data)
            header["NAXIS2"] += len(records)
        file.write(bytes(-file.tell() % BLOCK_BYTES))
        file.seek(start)
        file.write(header.tostring().encode())
    return header["NAXIS2"]


def _check(names: list[str]) -> None:
    remedy = "Write Parquet or VOTable, or leave columns out with --columns or --exclude."
    if len(names) > MAX_COLUMNS:
        raise ArmillaryError(f"FITS holds {MAX_COLUMNS} columns, not {len(names):,}. {remedy}")
    # A quote is written twice.
    if long := [name for name in names if len(_ascii(name)) + name.count("'") > MAX_NAME_LENGTH]:
        raise ArmillaryError(
            f"FITS allows {MAX_NAME_LENGTH} characters in a name, which is too few for "
            f"{preview(long, 3)}. {remedy}"
        )


def _header(slots: list[Slot]) -> fits.Header:
    header = fits.BinTableHDU().header
    header["NAXIS1"] = sum(slot.element.itemsize * slot.count for slot in slots)
    header["TFIELDS"] = len(slots)
    for number, slot in enumerate(slots, start=1):
        size, is_text = slot.element.itemsize, slot.element.kind == "S"
        code = "A" if is_text else CODES[slot.element.str[1:]]
        repeat = slot.count * size if is_text else slot.count
        cards = {
            "TTYPE": _ascii(slot.field.name),
            "TFORM": f"{repeat}{code}",
            "TDIM": f"({size},{slot.count})" if is_text and slot.is_vector else None,
            "TNULL": slot.null,
            "TUNIT": _ascii(_fits_unit(note(slot.field, "unit"))),
            "TCOMM": _ascii(note(slot.field, "description")),
            "TUCD": _ascii(note(slot.field, "ucd")),
        }
        # With `end`, Astropy appends without searching the header for the place.
        header.extend(
            [(f"{key}{number}", value) for key, value in cards.items() if value], end=True
        )
    return header


def _fits_unit(text: str) -> str:
    """The unit as FITS spells it, or as it stands if FITS has no word for it."""
    try:
        return units.Unit(text).to_string("fits")
    except ValueError:
        return text


def _ascii(text: str) -> str:
    return re.sub(r"[^ -~]", lambda match: match[0].encode("unicode_escape").decode(), text)
