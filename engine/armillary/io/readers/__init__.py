"""The input formats, and how each is recognised.

A reader is a function `(SourceFile, ReadOptions) -> SourceTable | xarray.Dataset`. It returns
either a table of pieces to stream, or a Dataset if there are labelled matrices and annotations.
To add a format, write its reader and add a line to `FORMATS`. A reader's module is imported only
when a file needs it, so each may import its library at the top.
"""

import codecs
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from fnmatch import fnmatch
from importlib import import_module
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr
from scipy.sparse import issparse

from armillary.errors import ArmillaryError, preview
from armillary.io.options import ReadOptions
from armillary.io.readers import objects
from armillary.io.readers.arrays import matrix_catalogue
from armillary.io.table import SourceTable
from armillary.store.files import SourceFile, read_errors


class Format(NamedTuple):
    reader: str  # "module:function" in this package
    suffixes: tuple[str, ...] = ()
    recognises: Callable[[SourceFile], object] = lambda source: False


def begins(pattern: bytes) -> Callable[[SourceFile], object]:
    """Recognise a file by a regular expression that its first bytes match."""

    def recognises(source: SourceFile) -> object:
        head = source.head.decode("utf-16", "ignore").encode() if _is_utf16(source) else source.head
        return re.match(pattern, head.removeprefix(codecs.BOM_UTF8), re.DOTALL)

    return recognises


def _is_utf16(source: SourceFile) -> bool:
    """Return whether it begins with a UTF-16 byte order mark, as Excel's "Unicode text" does."""
    return source.head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def holds(*names: str) -> Callable[[SourceFile], object]:
    """Recognise a folder by any of these names in it."""
    return lambda source: any(name in source.children for name in names)


def has_readme(source: SourceFile) -> bool:
    """Return whether a CDS ReadMe beside the file describes its columns."""
    if source.suffix != ".dat":
        return False
    readme = source.beside("ReadMe")
    if not readme.location[0].exists(readme.location[1]):
        return False
    with readme.open() as file:
        lists = re.findall(rb"(?i)Byte-by-byte Description of file:(.*)", file.read())
    names = b" ".join(lists).decode(errors="replace").replace(",", " ").split()
    return any(fnmatch(source.plain_name, name) for name in names)


# The dimension, alone or before a topology, and then a line of several numbers.
SOM_PAK = (
    rb"(\s|#[^\r\n]*)*+[1-9]\d*([ \t]+(rect|hexa)\b[^\r\n]*)?[ \t]*[\r\n]"
    rb"(\s|#[^\r\n]*)*+[-+.\deEx]+[ \t]+[-+.\dx]"
)
# Content outranks the suffix, and an earlier line outranks a later one. The rest is text.
FORMATS = {
    "zarr": Format("zarr:read", (), holds("zarr.json", ".zgroup", ".zarray")),
    "hats": Format(
        "parquet:read", (), holds("hats.properties", "collection.properties", "properties")
    ),
    "10x": Format("tenx:read", (), lambda s: any("matrix.mtx" in n for n in s.children)),
    "mtx": Format("tenx:read_market", (".mtx",), begins(b"%%MatrixMarket")),
    "mat": Format("matlab:read", (".mat",), begins(rb"MATLAB \d\.\d MAT-file")),
    "hdf5": Format("hdf5:read", (".h5", ".hdf5", ".hdf"), begins(b"\x89HDF")),
    "h5ad": Format("anndata:read", (".h5ad",)),
    "npy": Format("npy:read", (".npy",), begins(b"\x93NUMPY")),
    "npz": Format("npy:read_archive", (".npz",)),
    "gct": Format("microarray:read_gct", (".gct",), begins(rb"#1\.[23]\s+\d+\s+\d")),
    "geo": Format("microarray:read_series_matrix", (), begins(rb'\s*"?!(Series|Sample)_\w+"?\t')),
    "soft": Format("microarray:read_soft", (".soft",), begins(rb"\s*\^[A-Z]+ = ")),
    "pcl": Format("microarray:read_pcl", (".pcl", ".cdt"), begins(rb'[^\r\n]*\t"?GWEIGHT"?\t')),
    "som_pak": Format("som_pak:read", (".cod",), begins(SOM_PAK)),
    "fcs": Format("fcs:read", (".fcs", ".lmd"), begins(rb"FCS\d\.\d    ")),
    "matrix": Format("matrix:read"),
    "counts": Format("text:read"),  # `counts.read` takes all the files at once
    "parquet": Format("parquet:read", (".parquet", ".pq", ".parq"), begins(b"PAR1")),
    "fits": Format("fits:read", (".fits", ".fit", ".fts", ".ldac", ".fz"), begins(b"SIMPLE  =")),
    "votable": Format(
        "astropy:read_votable", (".vot", ".xml"), begins(rb"(?=\s*<).*<(\w+:)?VOTABLE")
    ),
    "ecsv": Format("astropy:read_ecsv", (".ecsv",), begins(rb"# %ECSV")),
    "mrt": Format("astropy:read_mrt", (".mrt",), begins(rb"(?i).*\nByte-by-byte Description")),
    "cds": Format("astropy:read_cds", (), has_readme),
    "ipac": Format("astropy:read_ipac", (".ipac",), begins(rb"(\\[^\n]*\n\s*)*\|[^\n]*\|\s*\n")),
    "workbook": Format(
        "workbook:read", (".xlsx", ".xlsm", ".xlsb", ".ods"), begins(b"\xd0\xcf\x11\xe0")
    ),
    "text": Format(
        "text:read",
        (".csv", ".tsv", ".txt", ".tab", ".cat", ".dat", ".tbl", ".asc", ".counts", ".count"),
    ),
}
# What people may take for a table file, by its first bytes, and the way to one.
UNREAD = {
    rb"[XB]\n\x00\x00\x00[\x02\x03]|RD[XB][23]\n[XB]\n": "R data. Write it as CSV or .h5ad",
    rb"(ARROW1|FEA1)\x00": "an Arrow or Feather file. Convert it to Parquet",
    rb"SQLite format 3": "an SQLite database. Export its table as CSV",
    rb"\x80[\x02-\x05]": "a Python pickle, which could run code if loaded. Save it as Parquet",
    rb"CDF[\x01\x02\x05]": "classic netCDF. Pass it to armillary.ingest as an xarray Dataset",
    rb"%PDF-": "a PDF document. Find its table as CSV or FITS",
    rb".{257}ustar *\x00": "a tar archive. Unpack it",
    rb"\x1f\x8b": "compressed with gzip. Add .gz to its name",
    rb"BZh\d1AY&SY": "compressed with bzip2. Add .bz2 to its name",
    rb"\xfd7zXZ\x00": "compressed with xz. Add .xz to its name",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it",
}


def format_of(source: SourceFile) -> str | None:
    """Return the name of a file's format, or None for an ordinary folder of files."""
    by_content = (name for name, known in FORMATS.items() if known.recognises(source))
    if source.is_folder:
        return next(by_content, None)
    by_suffix = (name for name, known in FORMATS.items() if source.suffix in known.suffixes)
    return next(by_content, None) or next(by_suffix, "text")


def read(source: SourceFile, options: ReadOptions) -> SourceTable | xr.Dataset:
    """Read a file in whichever format it has."""
    name = options.format or format_of(source)
    if name not in FORMATS:
        raise ArmillaryError(f"There is no format {name!r}. Choose from: {preview(FORMATS, 99)}.")
    _refuse_unread(source, name, options)
    if _is_utf16(source):
        options = replace(options, encoding="utf-16")
    if name == "hdf5":
        from armillary.io.readers import hdf5

        name = hdf5.variant_of(source)
    module, function = FORMATS[name].reader.split(":")
    found = getattr(import_module(f"{__name__}.{module}"), function)(source, options)
    if isinstance(found, xr.Dataset):
        return found
    from armillary.io.readers import matrix

    is_matrix = name in ("text", "workbook") and not options.format and matrix.is_matrix(found)
    return matrix.matrix_of(found, options) if is_matrix or options.transpose else found


def read_object(given: Any, options: ReadOptions) -> SourceTable | xr.Dataset:
    """Read a table that is already in Python, such as a DataFrame or an AnnData."""
    name = f"the {type(given).__name__}"
    with read_errors(name):
        if isinstance(given, xr.Dataset):
            return given
        if hasattr(given, "obsm"):
            from armillary.io.readers.anndata import from_anndata

            cells = from_anndata(given, options)
            cells.encoding["source"] = name
            return cells
        if hasattr(given, "colnames"):
            return objects.from_astropy(given, name)
        if hasattr(given, "npartitions") and hasattr(given, "columns"):
            return objects.from_dask(given, name)
        if isinstance(given, pd.DataFrame):
            return objects.from_pandas(given, name)
        if isinstance(given, pa.Table | pa.RecordBatch):
            return objects.from_arrow(pa.table(given), name)
        if isinstance(given, Mapping):
            return objects.from_arrays(given, name)
        if isinstance(given, np.ndarray) and given.dtype.names:
            return objects.from_arrays({key: given[key] for key in given.dtype.names}, name)
        if (isinstance(given, np.ndarray | da.Array) or issparse(given)) and given.ndim == 2:
            if np.isnan(given.shape).any():
                given = given.copy().compute_chunk_sizes()
            return matrix_catalogue(given.T if options.transpose else given)
    raise ArmillaryError(
        f"This {type(given).__name__} is not a table. Pass a path, a DataFrame, an astropy or "
        "Arrow table, an AnnData, an xarray Dataset, a 2-D array or a dict of columns."
    )


def _refuse_unread(source: SourceFile, name: str, options: ReadOptions) -> None:
    """Refuse a file in a known but unsupported format, and say how to convert it."""
    if source.is_folder or FORMATS[name].recognises(source):
        return
    for pattern, kind in UNREAD.items():
        if begins(pattern)(source):
            raise ArmillaryError(f"{source} is {kind}.")
    # UTF-16 text has zero bytes too, and the text reader has advice for a zip archive.
    is_known = _is_utf16(source) or source.head.startswith(b"PK\x03\x04")
    top = source.head[:1024]
    is_guess = name == "text" and not options.format and options.encoding == ReadOptions.encoding
    if is_guess and not is_known and b"\0" in top and re.search(rb"[\x01-\x08]", top):
        raise ArmillaryError(
            f"{source} is a binary file in no format that Armillary recognises. Convert it to "
            "Parquet, FITS or CSV, or name its --format."
        )
