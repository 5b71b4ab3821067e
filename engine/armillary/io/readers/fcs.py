"""Flow and mass cytometry events in FCS files, which FlowIO parses."""

import re
import warnings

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
METAL = re.compile(r"\d\)?D[di]$")  # a mass cytometer's channels, such as Nd142Di or CD4(Nd145)Dd
METAL_PREFIX = re.compile(r"^\d{2,3}[A-Z][a-z]?_(?=.)")  # as in 142Nd_CD19
NOT_STAINED = re.compile(r"(?i)time|v?[fs]sc?\d?(\b|_)|event|width")


def read(source: SourceFile, options: ReadOptions) -> SourceTable:
    """Read a column for each channel, named by its marker. `--table raw` skips the compensation."""
    compensates = chosen(
        {"compensated": True, "raw": False}, options.table or "compensated", source, "table"
    )
    with loading(source, "valid FCS"):
        # Many instruments put the end of the data one byte too far.
        file = FlowData(source.local, ignore_offset_error=True, nextdata_offset=0)
        events = file.as_array()
        if len(events) != file.event_count:
            raise ValueError(f"it holds {len(events):,} of its {file.event_count:,} events")
    if int(file.text.get("nextdata", 0)):
        warnings.warn(f"{source} holds several data sets. Only the first is read.", stacklevel=2)
    channels = [name.strip() for name in file.pnn_labels]
    if compensates and (spillover := file.text.get("spillover") or file.text.get("spill")):
        _compensate(events, channels, spillover, source)

    metals = [name for name in channels if METAL.search(name)]
    stained = metals or [name for name in channels if not NOT_STAINED.match(name)]
    labels = (METAL_PREFIX.sub("", label.strip()) for label in file.pns_labels)
    markers = _markers(stained, dict(zip(channels, labels, strict=True)))
    names = unique_names(markers.get(channel, channel) for channel in channels)
    cofactor = {"cofactor": MASS_COFACTOR if metals else FLOW_COFACTOR}
    fields = {}
    for name, channel in zip(names, channels, strict=True):
        attrs = described(None, channel) | (cofactor if channel in stained else {})
        fields[name] = Field(name, pa.float32(), nullable=False, attrs=attrs)
    record = {
        "features": [n for n, channel in zip(names, channels, strict=True) if channel in markers],
        "missing": dict.fromkeys(names, "none"),  # an intensity of 0 or 999 is a measurement
    }
    values = pa.table(list(events.T.astype(np.float32, order="C")), list(names))
    piece = MemoryPiece(str(source), frozenset(names), len(values), values)
    return SourceTable(str(source), fields, [piece], xr.Dataset(attrs={"features": record}))


def _markers(stained: list[str], labels: dict[str, str]) -> dict[str, str]:
    """The marker of each channel that has one. If none has, the channels' names stand in."""
    # A pulse's height and width repeat what its area says.
    areas = [c for c in stained if not (c.endswith(("-H", "-W")) and f"{c[:-1]}A" in stained)]
    return {c: labels[c] for c in areas if labels[c]} or {c: c for c in areas}


def _compensate(
    events: NDArray[np.float64], channels: list[str], spillover: str, source: SourceFile
) -> None:
    """Unmix the events in place. The keyword lists a count, the channels, and then the matrix."""
    count, *cells = (cell.strip() for cell in spillover.split(","))
    try:
        size = int(count)
        names, matrix = cells[:size], np.array(cells[size:], float).reshape(size, size)
        if lacking := [name for name in names if name not in channels]:
            raise ValueError(f"the file has no channel {preview(lacking, 3)}")
        places = [channels.index(name) for name in names]
        events[:, places] = events[:, places] @ np.linalg.inv(matrix)
    except ValueError as error:
        raise ArmillaryError(
            f"The spillover matrix of {source} cannot be applied: {error}. If the events are "
            "compensated already, pass --table raw to read them as they are."
        ) from error
