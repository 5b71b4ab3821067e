"""Cell Ranger's counts, and other Matrix Market files. Cells are the rows, unless transposed."""

import io
import re
from collections.abc import Iterator
from typing import IO, Any

import h5py
import numpy as np
import pandas as pd
import xarray as xr
from scipy.io import mmread
from scipy.sparse import coo_array

from armillary.errors import ArmillaryError
from armillary.io.options import ReadOptions, chosen
from armillary.io.readers import arrays
from armillary.io.readers.arrays import matrix_catalogue, native, unique_names
from armillary.io.readers.hdf5 import compressed_rows
from armillary.store.files import SourceFile, read_errors

PIECE_BYTES = 2**25
MAX_EMPTY = 2**23  # rows or columns beyond the count of values; a raw 10x run has 7M barcodes
NUMERALS = b"0123456789+-.eE \t\r\nnaifNAIFtyTY"  # with the letters of nan and infinity
MATRIX_FILE = r"(.*)matrix\.mtx(\.\w+)?"
GENE_NOTES = ("gene_id", "gene_symbol", "feature_type", "chromosome", "start", "end")
# Their places in the HDF5 of Cell Ranger 3 and later, and of Cell Ranger 2.
HDF5_NOTES = {
    "features/id": "gene_id",
    "features/name": "gene_symbol",
    "features/feature_type": "feature_type",
    "features/genome": "genome",
    "genes": "gene_id",
    "gene_names": "gene_symbol",
}


def read(source: SourceFile, options: ReadOptions) -> xr.Dataset:
    """Read Cell Ranger's .h5, or its folder of matrix.mtx, barcodes.tsv and features.tsv."""
    if source.is_folder:
        names = {name: name for name in source.children if re.fullmatch(MATRIX_FILE, name)}
        return read_market(source / chosen(names, options.table, source, "matrix.mtx"), options)
    if source.head.startswith(b"%%MatrixMarket") or source.suffix == ".mtx":
        return read_market(source, options)
    return _read_hdf5(source, options)


def read_market(source: SourceFile, options: ReadOptions) -> xr.Dataset:
    """Read a Matrix Market file. One that is named as Cell Ranger's has its lists beside it."""
    place, _, name = source.url.rpartition("/")
    folder, named = SourceFile(place or "."), re.fullmatch(MATRIX_FILE, name)
    barcodes = _beside(folder, named[1], "barcodes") if named else None
    features = _beside(folder, named[1], "features|genes") if named else None
    if barcodes is None and features is None:
        return matrix_catalogue(_market(source, options.transpose))
    if barcodes is None or features is None:
        lacking = "features.tsv (or genes.tsv)" if barcodes else "barcodes.tsv"
        raise ArmillaryError(f"{source} needs its {lacking} beside it.")
    cells = _listing(barcodes, options).iloc[:, :1].set_axis(["barcode"], axis=1)
    genes = _listing(features, options).rename(columns=dict(enumerate(GENE_NOTES)))
    counts = _market(source, not options.transpose)
    n_genes, n_cells = counts.shape if options.transpose else counts.shape[::-1]
    if (len(genes), len(cells)) != (n_genes, n_cells):
        raise ArmillaryError(
            f"{source} has {n_genes:,} genes × {n_cells:,} cells, but {features} lists "
            f"{len(genes):,} and {barcodes} {len(cells):,}."
        )
    return _catalogue(counts, cells, genes, options)


def _read_hdf5(source: SourceFile, options: ReadOptions) -> xr.Dataset:
    with h5py.File(source.local) as file:
        group = chosen(dict(file), options.table, source, "genome")
        cells = pd.DataFrame({"barcode": native(group["barcodes"][:].astype(bytes))})
        notes = {name: group[key][:] for key, name in HDF5_NOTES.items() if key in group}
        genes = pd.DataFrame({name: native(text.astype(bytes)) for name, text in notes.items()})
        counts = compressed_rows(group, (len(cells), len(genes)), options.transpose)
    return _catalogue(counts, cells, genes, options)


def _catalogue(
    counts: Any, cells: pd.DataFrame, genes: pd.DataFrame, options: ReadOptions
) -> xr.Dataset:
    genes.insert(0, "var_names", unique_names(genes.get("gene_symbol", genes["gene_id"])))
    if options.transpose:
        return matrix_catalogue(counts, genes, cells)
    catalogue = matrix_catalogue(counts, cells, genes)
    # Antibodies, sample tags and peaks are counted on other scales, and would govern the map.
    if "feature_type" in genes:
        is_gene = genes["feature_type"] == "Gene Expression"
        if is_gene.any() and not is_gene.all():
            catalogue.attrs["features"]["exclude"] = genes["var_names"][~is_gene].tolist()
    return catalogue


def _beside(folder: SourceFile, prefix: str, stems: str) -> SourceFile | None:
    pattern = rf"{re.escape(prefix)}({stems})\.tsv(\.\w+)?"
    return next((folder / name for name in folder.children if re.fullmatch(pattern, name)), None)


def _listing(source: SourceFile, options: ReadOptions) -> pd.DataFrame:
    with read_errors(source), source.open_text(options.encoding) as text:
        return pd.read_csv(text, sep="\t", header=None, dtype=str, na_filter=False)


def _market(source: SourceFile, transpose: bool) -> Any:
    with read_errors(source), source.open() as file:
        banner, sizes, n_lines = file.readline(1024), b"%", 1
        while sizes.startswith(b"%") or sizes.isspace():
            sizes, n_lines = file.readline(), n_lines + 1
        if b"complex" in banner.lower():
            raise ValueError("it holds complex numbers")
        if b"coordinate" not in banner.lower():
            n_rows, n_columns = _sizes(sizes, n_lines, "rows", "columns")
            _check_numerals(entries := file.read().rstrip(), n_lines)
            count = _dense_count(banner.lower(), n_rows, n_columns)
            _check_filled(n_rows, n_columns, count == entries.count(b"\n") + 1)
            dense = mmread(io.BytesIO(b"%b%b%b\n" % (banner, sizes, entries)))
            return dense.T if transpose else dense
        n_rows, n_columns, n_values = _sizes(sizes, n_lines, "rows", "columns", "values")
        _check_filled(n_rows, n_columns, max(n_rows, n_columns) <= n_values + MAX_EMPTY)
        pieces = _pieces(file, banner + b"%d %d " % (n_rows, n_columns), n_lines, n_values)
        if transpose:
            return arrays.spill_sparse((piece.T for piece in pieces), (n_columns, n_rows))
        return arrays.spill_sparse(pieces, (n_rows, n_columns))


def _sizes(line: bytes, number: int, *names: str) -> list[int]:
    words = line.split()
    if len(words) != len(names) or not all(word.isdigit() and len(word) < 19 for word in words):
        raise ValueError(f"line {number} should give the numbers of {', '.join(names)}")
    return list(map(int, words))


def _dense_count(banner: bytes, n_rows: int, n_columns: int) -> int | None:
    """Of a symmetric matrix, which must be square, only a triangle is written."""
    if b"general" in banner:
        return n_rows * n_columns
    return (
        n_rows * (n_rows + (-1 if b"skew" in banner else 1)) // 2 if n_rows == n_columns else None
    )


def _check_numerals(entries: bytes, n_lines: int) -> None:
    """SciPy reads 1,5 as 1, and crashes the process at a null byte."""
    if stray := entries.translate(None, NUMERALS)[:1]:
        number = n_lines + entries.count(b"\n", 0, entries.index(stray)) + 1
        raise ValueError(f"line {number:,} has {repr(stray)[1:]}, which is not part of a number")


def _check_filled(n_rows: int, n_columns: int, has_enough: bool) -> None:
    """Memory is set aside for the size that a file declares, before any value is read."""
    if not (has_enough and n_rows and n_columns):
        raise ValueError(f"its values do not make a matrix of {n_rows:,} × {n_columns:,}")


def _pieces(file: IO[bytes], head: bytes, n_lines: int, n_values: int) -> Iterator[coo_array]:
    """SciPy reads only whole files, so each run of lines is given a header of its own."""
    n_read, more = 0, True
    while more:
        text = file.read(PIECE_BYTES)
        more = len(text) == PIECE_BYTES
        text += file.readline()
        entries = text.rstrip()
        _check_numerals(entries, n_lines)
        count = entries.count(b"\n") + bool(entries)
        try:
            piece = mmread(io.BytesIO(b"%b%d\n%b\n" % (head, count, entries)), spmatrix=False)
        except (ValueError, OverflowError) as error:
            raise ValueError(_renumbered(str(error), n_lines - 2)) from error
        n_lines, n_read = n_lines + text.count(b"\n"), n_read + count
        if piece.dtype.kind == "i" and np.abs(piece.data).max(initial=0) < 2**31:
            piece.data = piece.data.astype(np.int32)
        yield piece
    if n_read != n_values:
        raise ValueError(f"it ends at line {n_lines:,} with {n_read:,} of its {n_values:,} values")


def _renumbered(message: str, offset: int) -> str:
    return re.sub(r"Line (\d+)", lambda line: f"line {int(line[1]) + offset:,}", message)
