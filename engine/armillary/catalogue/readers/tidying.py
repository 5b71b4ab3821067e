"""A block of a text table without its comments, repeated headers and padding."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable

import numpy as np

from armillary.catalogue.readers.layout import Layout
from armillary.catalogue.readers.records import BLANKS, REMARK

TILE_BYTES = 2**20
# What a spreadsheet or HTSeq calls a row below the last object.
SUMMARY = (
    rb"(?i:(?:grand )?totals?|sum|mean|average):?"
    rb"|__(?:no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique)"
)


def tidy(data: bytes, layout: Layout) -> bytes:
    """Only the rows, with one delimiter between cells. A clean block is not even copied."""
    delimiter = layout.delimiter.encode()
    mark, n_marks = re.escape(delimiter), len(layout.columns) - 1
    if b"\n" not in data:
        data = data.replace(b"\r", b"\n")
    begins = _line_test(data)
    header = (layout.header or "").encode()
    if header and n_marks and begins(header, BOM_UTF8):
        data = _without(rb"(?:%b)?%b" % (BOM_UTF8, re.escape(header)), data)
    if b"#" in data:
        # A cell may start with "#", as "#N/A" does, so a full row is a comment only after "# ".
        full = rb"(?![^\s](?:[^\n%b]*+%b){%d})" % (mark, mark, n_marks)
        data = _without(rb"[ \t]*#%b[^\n]*" % (b"" if delimiter == b" " else full), data)
    if layout.delimiter == BLANKS:
        data = re.sub(REMARK.encode(), rb"\1", data) if b"#" in data else data
        data = _single_spaced(data)
    elif n_marks and begins(b" ", b"\t", b'""', b"\x1a", delimiter):
        # A spreadsheet's empty row is no object, for it lacks even an id.
        blanks = b" \t\x1a".replace(delimiter, b"") + mark * layout.has_ids
        data = _without(rb'(?:[%b]|"")++' % blanks, data)
    if b'"' in data and b" " in data and delimiter + b' "' in data:
        data = re.sub(rb'("[^"]*+")|(?<=%b) +(?=")' % mark, rb"\1", data)
    return data if re.search(rb"[^\r\n]", data) else b""


def without_summaries(data: bytes, layout: Layout) -> tuple[bytes, list[str]]:
    """A table's last tidy block without the totals that end it, and their labels."""
    mark = re.escape(layout.delimiter.encode())
    starts = rb'(?m)^[ %b]*"?(%%b)"? *%b' % (mark, mark)
    labels: list[str] = []
    end = len(data)
    while True:
        while data.endswith((b"\n", b"\r"), 0, end):
            end -= 1
        last = data.rfind(b"\n", 0, end) + 1
        found = re.compile(starts % SUMMARY).match(data, last, end)
        is_lone = found and not re.compile(starts % found[1]).search(data, 0, last)  # not a class
        if not (found and is_lone) or data.count(b'"', last, end) % 2:
            return (data[:end], labels) if labels else (data, [])
        labels, end = [found[1].decode(), *labels], last


def _line_test(data: bytes) -> Callable[..., bool]:
    """Whether any line may begin with one of some prefixes, without a search for each."""
    octets = np.frombuffer(data, np.uint8)
    tiles = range(0, len(octets), TILE_BYTES)
    ends = [
        start + np.flatnonzero(octets[start : start + TILE_BYTES] == ord("\n")) for start in tiles
    ]
    starts = np.concatenate([[-1], *ends]) + 1

    def begins(prefix: bytes) -> bool:
        left = starts[starts + len(prefix) <= len(octets)]
        for offset, octet in enumerate(prefix[:8]):
            left = left[octets[left + offset] == octet]
        return len(left) > 0

    return lambda *prefixes: any(map(begins, prefixes))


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
