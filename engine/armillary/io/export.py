"""Results out: table files for TOPCAT and spreadsheets, and annotations for an AnnData."""

import json
import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import dask
import xarray as xr

from armillary import __version__
from armillary.errors import ArmillaryError, preview
from armillary.features.options import Names, Rules, listed
from armillary.features.reader import ColumnReader
from armillary.io import opener
from armillary.io.projections import require_catalogue
from armillary.io.sources import is_path, linked_paths
from armillary.io.writers.layout import choose_columns, flattened, node_table
from armillary.io.writers.stream import OutputTable
from armillary.store.atomic import PathLike, replacing

WRITERS = {
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".fits", ".fit"], "fits"),
    **dict.fromkeys([".vot", ".xml"], "votable"),
    **dict.fromkeys([".csv", ".tsv", ".csv.gz", ".tsv.gz"], "delimited"),
    ".h5ad": "h5ad",
}


def export(
    source: Any,
    output: Any,
    *,
    columns: Names = None,
    exclude: Names = None,
    where: str | None = None,
    missing: Rules = None,
    nodes: bool = False,
    into: PathLike | None = None,
    prefix: str = "map",
    overwrite: bool = False,
) -> int:
    """Write a projection, a catalogue or a map's nodes, and return the number of rows written.

    Parameters
    ----------
    source
        A projection, a catalogue, a table, or a fitted map; as a path or as an object.
    output
        A file, whose suffix gives the format: .parquet, .fits, .vot, .csv, .tsv (those two also
        with .gz) or .h5ad. Or an AnnData object, to which the results are added.
    columns
        Names or globs of the catalogue's columns to write beside the results. By default a table
        gets all of them, and an AnnData none.
    exclude
        Names or globs of columns to leave out, results among them.
    where
        A condition on any column, written or not, that picks the rows.
    missing
        Values that `where` takes as not observed, as `[COLUMNS=]VALUE`. They are written unchanged.
    nodes
        Write the nodes of a projection's map instead of its rows.
    into
        For an .h5ad output: the AnnData file of which it is to be an annotated copy.
    prefix
        The start of the coordinates' names (`map_x`) and of the keys in an AnnData (`X_map`).
    overwrite
        Replace an output that exists, and an AnnData's keys of the same names.
    """
    writer = writer_of(output, into)
    opened = source.to_dataset() if hasattr(source, "fit") else opener.open(source)
    wants_nodes = nodes or opened.attrs.get("kind") == "model"
    if not (wants_nodes or (columns and writer != "h5ad")):
        require_catalogue(opened, ", or name the results to write with --columns")
    dataset = flattened(node_table(opened) if wants_nodes else opened, prefix)
    module = import_module(f"armillary.io.writers.{writer}")
    chosen = listed(columns)
    if writer == "h5ad":
        chosen = _annotations(dataset, chosen, module.names_column(dataset))
    stream = OutputTable(
        choose_columns(dataset, chosen, listed(exclude), vectors=writer != "delimited"),
        ColumnReader(dataset, missing).read(where=where) if where else None,
        _provenance(opened),
    )
    if not is_path(output):
        return module.annotate(output, dataset, stream, prefix, overwrite)
    with replacing(output, overwrite, linked_paths(source, opened, into)) as draft:
        if into is None:
            return module.write(stream, draft)
        original = Path(into).expanduser().resolve()
        return module.write(original, draft, dataset, stream, prefix, overwrite)


def writer_of(output: Any, into: PathLike | None) -> str:
    if not is_path(output):
        if not hasattr(output, "obsm"):
            raise ArmillaryError(f"Export to a path or an AnnData, not a {type(output).__name__}.")
        return "h5ad"
    name = os.fspath(output).lower()
    writer = next((WRITERS[suffix] for suffix in WRITERS if name.endswith(suffix)), None)
    if writer is None:
        raise ArmillaryError(f"{output} names no format. End it in one of {preview(WRITERS)}.")
    if (writer == "h5ad") != (into is not None):
        raise ArmillaryError(
            f"Cannot write {output}: an .h5ad output and --into go together, as in "
            "`-o mapped.h5ad --into cells.h5ad`, which copies cells.h5ad and adds the results."
        )
    if into is not None and not Path(into).expanduser().is_file():
        raise ArmillaryError(f"--into {into}: there is no such file.")
    return writer


def _provenance(source: xr.Dataset) -> str:
    step = json.loads(dask.config.get("armillary.step", "null") or "null")
    return json.dumps({"armillary": __version__, "source": source.attrs.get("id"), "step": step})


def _annotations(dataset: xr.Dataset, chosen: Sequence[str], named_by: str | None) -> list[str]:
    """What an AnnData gets, with the names by which its rows are matched."""
    wanted = [*dataset.attrs["results"], *chosen]
    if not wanted:
        raise ArmillaryError(
            f"{dataset.encoding['source']} holds no results for an AnnData. "
            "Export a projection, or name columns with --columns."
        )
    return [*wanted, named_by] if named_by else wanted
