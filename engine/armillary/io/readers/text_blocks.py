"""Cutting a text table into blocks of rows, and removing comments, padding and summaries."""

import re
import warnings
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple, NoReturn

import numpy as np

from armillary.errors import ArmillaryError
from armillary.io.readers.text_cells import BLANKS, COMMENT, REMARK, records
from armillary.io.readers.text_layout import TextLayout
from armillary.store.files import SourceFile

# Labels with which a footer begins: a spreadsheet's, and those of HTSeq's first versions.
FOOTER = r"(?i:((grand )?totals?( \(.*\))?|sum|mean|average):?|(sources?|notes?):|no_feature)"
# These may be names, as the gene MAX is, so they count only further down in a footer.
IN_FOOTER = (
    r"(?i:median|min(imum)?|max(imum)?|count|n|sd|sem?|st(an)?d(ard)?\.? ?(dev.*|err.*)?"
    r"|ambiguous|too_low_aQual|not_aligned|alignment_not_unique):?"
)
# The reads that STAR and HTSeq could give to no gene.
COUNTERS = (
    *(b"N_unmapped", b"N_multimapping", b"N_noFeature", b"N_ambiguous"),
    *(b"__no_feature", b"__ambiguous", b"__too_low_aQual", b"__not_aligned"),
    b"__alignment_not_unique",
)
# The comment with which VizieR says that it stopped at its row limit.
TRUNCATED = re.compile(rb"#(?:INFO|\+\+)[^\r\n]*(?:truncated|QUERY_STATUS\W+OVERFLOW)")

PARSE_BYTES = 2**20
SCAN_BYTES = 2**20
MAX_LINE_BYTES = 2**26


class TextBlock(NamedTuple):
    line: int  # of its start, from 0
    data: bytes
    is_last: bool = False


def read_blocks(file: IO[bytes], line: int, source: SourceFile, size: int) -> Iterator[TextBlock]:
    """Yield whole rows, about `size` bytes at a time. A short last block joins the one before."""
    held: list[TextBlock] = []
    for block in _cut(file, line, source, size):
        held.append(block)
        if len(block.data) > size // 2:
            yield from held[:-1]
            del held[:-1]
    if held:
        yield TextBlock(held[0].line, b"".join(block.data for block in held), is_last=True)


def _cut(file: IO[bytes], line: int, source: SourceFile, size: int) -> Iterator[TextBlock]:
    rest = b""
    while more := file.read(size):
        data = rest + more
        newline = b"\n" if b"\n" in data else b"\r"
        end = _last_record_end(data, newline)
        if end:
            yield TextBlock(line, data[:end])
            line += count_byte(newline, data, end)
        elif len(data) > MAX_LINE_BYTES:
            refuse_long_line(source, line)
        rest = data[end:]
    if rest:
        yield TextBlock(line, rest)


def _last_record_end(data: bytes, newline: bytes) -> int:
    """Just past the last line end that lies outside quotation marks."""
    last = end = data.rfind(newline) + 1
    quotes = count_byte(b'"', data, end)
    while quotes % 2 and end > max(last - PARSE_BYTES, 0):
        earlier = data.rfind(newline, 0, data.rfind(b'"', 0, end)) + 1
        quotes -= data.count(b'"', earlier, end)
        end = earlier
    return end if end and not quotes % 2 else last  # a lone mark, as in 5", quotes nothing


def count_byte(sign: bytes, data: bytes, end: int) -> int:
    """Count a byte in `data[:end]`, ten times as fast as `bytes.count`."""
    octets = np.frombuffer(data, np.uint8, end if sign in data else 0)
    tiles = (octets[start : start + SCAN_BYTES] for start in range(0, len(octets), SCAN_BYTES))
    return sum(int(np.count_nonzero(tile == ord(sign))) for tile in tiles)


def refuse_long_line(source: SourceFile, line: int) -> NoReturn:
    raise ArmillaryError(
        f"Line {line + 1:,} of {source} is longer than {MAX_LINE_BYTES >> 20} MiB: "
        "is this a text table?"
    )


def refuse_truncated(source: SourceFile, format: str, is_allowed: bool) -> None:
    """Stop at a query's result that was cut short, or only warn if its format was named."""
    fault = f"{source} is incomplete: the archive cut it at a row limit."
    if not is_allowed:
        raise ArmillaryError(
            f"{fault} Repeat the query with a larger limit (MAXREC, or VizieR's -out.max), or as "
            f"an asynchronous job. To read the rows that are there, pass --format '{format}'."
        )
    warnings.warn(fault, stacklevel=2)


def tidy(data: bytes, layout: TextLayout) -> bytes:
    """Keep only the rows, with one delimiter between cells. A clean block is not copied."""
    delimiter = layout.delimiter.encode()
    mark, n_marks = re.escape(delimiter), len(layout.columns) - 1
    if b"\n" not in data:
        data = data.replace(b"\r", b"\n")
    begins = _line_test(data)
    header = (layout.header or "").encode()
    if header and n_marks and begins(header, BOM_UTF8):
        data = _without(rb"(?:%b)?%b" % (BOM_UTF8, re.escape(header)), data)
    if b"#" in data:
        # A cell may start with "#", as "#12" does, so a full row is a comment only after "# ".
        # VizieR's notes below the rows have tabs of their own.
        full = rb"(?:(?=INFO\t)|(?![^\s](?:[^\n%b]*+%b){%d}))" % (mark, mark, n_marks)
        data = _without(rb"%b%b[^\n]*" % (COMMENT.encode(), full * (delimiter != b" ")), data)
    if layout.delimiter == BLANKS:
        data = re.sub(REMARK.encode(), rb"\1", data) if b"#" in data else data
        data = _single_spaced(data)
    elif n_marks and begins(b" ", b"\t", b'""', b"\x1a", delimiter):
        # A spreadsheet's empty row is not a row of data, since it has no id.
        blanks = b" \t\x1a".replace(delimiter, b"") + mark * layout.has_ids
        data = _without(rb'(?:[%b]|"")++' % blanks, data)
    if b'"' in data and b" " in data and delimiter + b' "' in data:
        data = re.sub(rb'("[^"]*+")|(?<=%b) +(?=")' % mark, rb"\1", data)
    return data if re.search(rb"[^\r\n]", data) else b""


def without_counters(data: bytes, layout: TextLayout) -> tuple[bytes, list[str]]:
    """Remove STAR's and HTSeq's summary rows from a tidy block, and return their labels too."""
    begins = _line_test(data)
    names = [name for name in COUNTERS if begins(name, b'"' + name)]
    if not names:
        return data, []
    label = rb'"?(%b)"? *%b' % (b"|".join(names), re.escape(layout.delimiter.encode()))
    labels = [name.decode() for name in re.findall(b"(?m)^" + label, data)]
    return _without(label + rb"[^\n]*", data), labels


def without_footer(data: bytes, layout: TextLayout) -> tuple[bytes, list[str]]:
    """Remove the totals and notes that end a table's last block, and return their labels too."""
    mark = re.escape(layout.delimiter.encode())
    sign = rb"[^\n%b]" % mark
    prose = rb"%b*?: |(?:%b*? ++(?=\S)){2}" % (sign, sign)  # a colon, or three words
    labels: list[str] = []
    kept, n_left_out, end = len(data), 0, len(data)
    while len(layout.columns) > 1:
        while data.endswith((b"\n", b"\r"), 0, end):
            end -= 1
        start = data.rfind(b"\n", 0, end) + 1
        line = data[start:end].decode(errors="replace")
        row = next(records([line], layout.delimiter), None)
        if not (start and row and row.filled) or line.count('"') % 2:
            break
        label = next(filter(None, row.cells))
        is_footer = bool(re.fullmatch(FOOTER, label))
        if is_footer or re.fullmatch(IN_FOOTER, label):
            like = re.escape(label.encode()) + b'"? *' + mark
        elif row.filled == 1 and re.match(prose, label.encode()):  # a note
            is_footer, like = True, rb"(?=%b)%b*+%b+[^\s%b]" % (prose, sign, mark, mark)
        else:
            break
        if re.compile(rb'(?m)^[ %b]*"?%b' % (mark, like)).search(data, 0, start):
            break  # rows with values have such labels too
        labels, end = [label, *labels], start
        if is_footer:
            kept, n_left_out = start, len(labels)
    return data[:kept], labels[:n_left_out]


def _line_test(data: bytes) -> Callable[..., bool]:
    """Return a quick test of whether any line may begin with one of some prefixes."""
    octets = np.frombuffer(data, np.uint8)
    tiles = range(0, len(octets), SCAN_BYTES)
    ends = [
        start + np.flatnonzero(octets[start : start + SCAN_BYTES] == ord("\n")) for start in tiles
    ]
    starts = np.concatenate([[-1], *ends]) + 1
    starts = starts[starts < len(octets)]
    firsts = octets[starts]

    def begins(prefix: bytes) -> bool:
        left = starts[firsts == prefix[0]]
        left = left[left + len(prefix) <= len(octets)]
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
    """Reduce each run of blanks outside quotation marks to one space, and trim the lines."""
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
