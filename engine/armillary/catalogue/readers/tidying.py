"""A block of a text table without its comments, repeated headers and padding."""

import re

import numpy as np

from armillary.catalogue.readers.layout import Layout
from armillary.catalogue.readers.records import BLANKS


def tidy(data: bytes, layout: Layout) -> bytes:
    """Only the rows, with one delimiter between cells."""
    delimiter = layout.delimiter.encode()
    if b"\n" not in data:
        data = data.replace(b"\r", b"\n")
    if layout.header and len(layout.columns) > 1 and (header := layout.header.encode()) in data:
        data = _without(rb"(?:\xef\xbb\xbf)?" + re.escape(header), data)
    if b"#" in data:
        # A cell may start with "#", as "#N/A" does, so a full row is a comment only after "# ".
        mark, count = re.escape(delimiter), len(layout.columns) - 1
        full = rb"(?![^\s](?:[^\n%b]*+%b){%d})" % (mark, mark, count)
        data = _without(rb"[ \t]*#%b[^\n]*" % (b"" if delimiter == b" " else full), data)
    if layout.delimiter == BLANKS:
        return _single_spaced(data).strip(b"\n")
    if len(layout.columns) == 1:
        return data if data.strip() else b""
    octets = np.frombuffer(data, np.uint8)
    starts = np.append(octets[np.flatnonzero(octets[:-1] == ord("\n")) + 1], octets[:1])
    if np.isin(starts, list(b' \t"\x1a' + delimiter)).any():
        # A spreadsheet's empty row is no object, for it lacks even an id.
        blanks = b" \t\x1a".replace(delimiter, b"") + re.escape(delimiter) * layout.has_ids
        data = _without(rb'(?:[%b]|"")++' % blanks, data)
    if b' "' in data and delimiter + b' "' in data:
        data = re.sub(rb'("[^"]*+")|(?<=%b) +(?=")' % re.escape(delimiter), rb"\1", data)
    return data if data.strip(b"\r\n") else b""


def _without(line: bytes, data: bytes) -> bytes:
    """Drop the lines that match, but not from within a quoted cell."""
    pattern = re.compile(rb"\n%b(?=\r?\n|\r?\Z)" % line)
    data = b"\n" + data
    if b'"' not in data:
        return pattern.sub(b"", data)[1:]
    kept, start, quotes = [], 0, 0
    for found in pattern.finditer(data):
        kept.append(data[start : found.start()])
        quotes += kept[-1].count(b'"')
        start = found.start() if quotes % 2 else found.end()
    return b"".join([*kept, data[start:]])[1:]


def _single_spaced(data: bytes) -> bytes:
    """Each run of blanks as one space, and none at the ends of lines. Quoted cells stay as is."""
    octets = np.frombuffer(data.replace(b"\t", b" ").replace(b"\r", b" ") + b"\n", np.uint8)
    blank = octets == ord(" ")
    if b'"' in data:
        quotes = np.cumsum(octets == ord('"'), dtype=np.uint8)
        at_line_start = np.maximum.accumulate(
            np.where(octets == ord("\n"), np.arange(len(octets), dtype=np.int32), 0)
        )
        blank &= (quotes - np.where(at_line_start, quotes[at_line_start], 0)) % 2 == 0
    spare = blank.copy()
    spare[1:] &= blank[:-1] | (octets[:-1] == ord("\n"))
    return octets[~spare].tobytes().replace(b" \n", b"\n")
