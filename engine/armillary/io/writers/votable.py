"""VOTable 1.4 in its BINARY2 form. Astropy can only write one from a whole table in memory."""

from binascii import b2a_base64
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from armillary.errors import printable
from armillary.io.writers import OutputTable, note
from armillary.io.writers.fixed_width import Slot, pack_rows, plan_slots

OPENING = """<?xml version="1.0" encoding="utf-8"?>
<VOTABLE version="1.4" xmlns="http://www.ivoa.net/xml/VOTable/v1.3">
<RESOURCE><TABLE>
"""
CLOSING = "</TABLE></RESOURCE></VOTABLE>\n"
DATATYPES = {
    "b1": "boolean",
    "i2": "short",
    "i4": "int",
    "i8": "long",
    "f4": "float",
    "f8": "double",
}


def write(table: OutputTable, path: Path) -> int:
    slots = plan_slots(table, unicode="utf-16-be")
    n_rows, pending = 0, b""
    with path.open("wb") as file:
        file.write(f'{head(slots)}<DATA><BINARY2><STREAM encoding="base64">\n'.encode())
        for records in pack_rows(table, slots, null_flags=True):
            n_rows += len(records)
            pending += records.tobytes()
            whole = len(pending) - len(pending) % 3  # base64 pads anything but whole triples
            file.write(b2a_base64(memoryview(pending)[:whole]))
            pending = pending[whole:]
        file.write(b2a_base64(pending))
        info = tostring(Element("INFO", name="provenance", value=table.provenance), "unicode")
        file.write(f"</STREAM></BINARY2></DATA>\n{info}\n{CLOSING}".encode())
    return n_rows


def head(slots: Iterable[Slot], *, fixed_width: bool = True) -> str:
    """The document as far as its last column."""
    fields = (tostring(_field(slot, fixed_width), encoding="unicode") for slot in slots)
    return OPENING + "\n".join(fields) + "\n"


def _field(slot: Slot, fixed_width: bool) -> Element:
    sizes = [str(slot.count)] if slot.is_vector else []
    if slot.element.kind == "S":
        is_ascii = fixed_width and slot.encoding == "ascii"
        datatype, width = ("char", 1) if is_ascii else ("unicodeChar", 2)
        sizes = [str(slot.element.itemsize // width), *sizes] if fixed_width else ["*"]
    else:
        datatype = DATATYPES[slot.element.str[1:]]
    optional = {
        "arraysize": "x".join(sizes),
        **{key: note(slot.field, key) for key in ("unit", "ucd")},
    }
    field = Element("FIELD", name=printable(slot.field.name), datatype=datatype)
    field.attrib |= {key: value for key, value in optional.items() if value}
    if description := note(slot.field, "description"):
        SubElement(field, "DESCRIPTION").text = description
    if slot.null is not None:
        SubElement(field, "VALUES", null=str(slot.null))
    return field
