"""Flow and mass cytometry events in FCS files, which FlowIO parses."""

import re
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import xarray as xr
from flowio import FlowData
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview
from armillary.io.options import ReadOptions, chosen
from armillary.io.readers.arrays import loading, unique_names
from armillary.io.table import Field, MemoryPiece, SourceTable, described
from armillary.store.files import SourceFile

# The customary cofactors of asinh (Bendall et al. 2011, Science 332, 687).
MASS_COFACTOR, FLOW_COFACTOR = 5.0, 150.0
DIGITAL_RANGE = 2**18  # of the cytometers for which 150 is customary
METAL = re.compile(r"\d\)?D[di]$")  # a mass cytometer's channels, such as Nd142Di or CD4(Nd145)Dd
METAL_PREFIX = re.compile(r"^\d{2,3}[A-Z][a-z]?_(?=.)")  # as in 142Nd_CD19
NOT_STAINED = re.compile(r"(?i)time|v?[fs]sc?\d?(\b|_)|event|width")
# What instruments call a channel that nobody has labelled: FL2-Area, 131Xe or 190BCKG.
NO_MARKER = re.compile(r"FL\d+-(A|Area|H|Height|W|Width)|\d{2,3}([A-Z][a-z]?|BCKG)")
BYTE_ORDERS = ("1,2,3,4", "4,3,2,1", "1,2", "2,1")


class _File(FlowData):
    """FlowIO's reader, whose keywords are repaired and checked before it uses them."""

    def __init__(self, stream: BinaryIO, source: SourceFile) -> None:
        self.stream, self.source = stream, source
        # Many instruments put the end of the data one byte too far.
        super().__init__(stream, ignore_offset_error=True, nextdata_offset=0)

    @property
    def text(self) -> dict[str, str]:
        return self.keywords

    @text.setter
    def text(self, parsed: dict[str, str]) -> None:
        # The standard forbids empty values, so FlowIO joins such a keyword to the next one.
        self.stream.seek(self.header["text_start"])
        delimiter = self.stream.read(1).decode("latin-1")
        found = {key.rpartition(delimiter)[2]: value.strip() for key, value in parsed.items()}
        found["byteord"] = found["byteord"].replace(" ", "")
        allowed = {"byteord": BYTE_ORDERS, "mode": ("L",), "datatype": ("I", "F", "D")}
        if found["datatype"].upper() == "I":
            allowed |= {key: ("8", "16", "32") for key in found if re.fullmatch(r"p\d+b", key)}
        for key, choices in allowed.items():
            if found[key].upper() not in choices:
                raise ArmillaryError(
                    f"{self.source} has ${key.upper()} {found[key]}, but only "
                    f"{' or '.join(choices)} can be read. Export it again as FCS 3.0 or 3.1."
                )
        self.keywords = found


def read(source: SourceFile, options: ReadOptions) -> SourceTable:
    """Read a column for each channel, named by its marker. `--table raw` skips the compensation."""
    compensates = chosen(
        {"compensated": True, "raw": False}, options.table or "compensated", source, "table"
    )
    with loading(source, "valid FCS"), Path(source.local).open("rb") as stream:
        try:
            file = _File(stream, source)
        except KeyError as error:
            raise ValueError(f"it lacks the keyword ${error.args[0].upper()}") from error
        if len(file.channels) != file.channel_count:
            raise ValueError(f"it names {len(file.channels)} of its {file.channel_count} channels")
        events = file.as_array()
        if len(events) != file.event_count:
            raise ValueError(f"it holds {len(events):,} of its {file.event_count:,} events")
    if int(file.text.get("nextdata", 0)):
        warnings.warn(f"{source} holds several data sets. Only the first is read.", stacklevel=2)
    channels = file.pnn_labels
    if compensates and (spillover := file.text.get("spillover") or file.text.get("spill")):
        _compensate(events, channels, spillover, source)

    metals = [name for name in channels if METAL.search(name)]
    stained = metals or [name for name in channels if not NOT_STAINED.match(name)]
    labels = (
        "" if NO_MARKER.fullmatch(label) else METAL_PREFIX.sub("", label)
        for label in file.pns_labels
    )
    markers = _markers(stained, dict(zip(channels, labels, strict=True)))
    names = unique_names(markers.get(channel, channel) for channel in channels)
    fields = {}
    for number, (name, channel) in enumerate(zip(names, channels, strict=True), 1):
        cofactor = {"cofactor": MASS_COFACTOR if metals else _flow_cofactor(file.channels[number])}
        attrs = described(None, channel) | (cofactor if channel in stained else {})
        fields[name] = Field(name, pa.float32(), nullable=False, attrs=attrs)
    record = {
        "features": [n for n, channel in zip(names, channels, strict=True) if channel in markers],
        "missing": dict.fromkeys(names, "none"),  # an intensity of 0 or 999 is a measurement
    }
    values = pa.table(list(events.T.astype(np.float32, order="C")), list(names))
    piece = MemoryPiece(str(source), frozenset(names), len(values), values)
    return SourceTable(str(source), fields, [piece], xr.Dataset(attrs={"features": record}))


def _flow_cofactor(channel: dict[str, Any]) -> float:
    """A log amplifier's values end at about 10,000, so its cofactor is smaller in proportion."""
    decades, lowest = channel["pne"]
    highest = lowest * 10**decades / (channel["png"] or 1)
    return FLOW_COFACTOR * (highest / DIGITAL_RANGE if decades > 0 else 1)


def _markers(stained: list[str], labels: dict[str, str]) -> dict[str, str]:
    """The marker of each channel that has one. If none has, the channels' names stand in."""
    named = {c: labels[c] for c in stained if labels[c]} or {c: c for c in stained}
    # A pulse's height and width repeat what its area says.
    repeats = {c[:-1] + part for c in named if c.endswith("-A") for part in "HW"}
    return {channel: marker for channel, marker in named.items() if channel not in repeats}


def _compensate(
    events: NDArray[np.float64], channels: list[str], spillover: str, source: SourceFile
) -> None:
    """Unmix the events in place. The keyword lists a count, the channels, and then the matrix."""
    count, *cells = (cell.strip() for cell in spillover.rstrip(",").split(","))
    try:
        size = int(count)
        names, matrix = cells[:size], np.array(cells[size:], float).reshape(size, size)
        if not np.isfinite(matrix).all():
            raise ValueError("some of its values are missing")
        if lacking := [name for name in names if name not in channels]:
            raise ValueError(f"the file has no channel {preview(lacking, 3)}")
        places = [channels.index(name) for name in names]
        events[:, places] = events[:, places] @ np.linalg.inv(matrix)
    except ValueError as error:
        raise ArmillaryError(
            f"The spillover matrix of {source} cannot be applied: {error}. If the events are "
            "compensated already, pass --table raw to read them as they are."
        ) from error
