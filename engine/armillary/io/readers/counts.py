"""Files that each hold one sample's count for every gene, as one matrix of genes × samples."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os.path import commonprefix
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr
from numpy.typing import NDArray
from toolz import partition_all

from armillary.errors import ArmillaryError, preview
from armillary.io.options import ReadOptions, chosen
from armillary.io.readers import format_of, text
from armillary.io.readers.arrays import MATRIX, matrix_catalogue, spill_dense
from armillary.io.readers.matrix import ID_HEADING, UNNAMED, matrix_of, value_fields
from armillary.io.table import TEXT, SourceTable
from armillary.store.files import SourceFile, file_names, read_errors

MAX_BYTES = 2**26  # a larger file is not taken for one sample's counts
SAMPLES_AT_ONCE = 128


def are_samples(sources: Sequence[Any], options: ReadOptions) -> bool:
    """Return whether the first two files give one number for each of much the same genes."""
    if options.format or len(sources) < 2 or not all(isinstance(s, SourceFile) for s in sources):
        return options.format == "counts"
    for source in sources[:2]:
        with _reading(source):
            is_small = not source.is_folder and 0 < (source.info["size"] or 0) < MAX_BYTES
            if not (is_small and format_of(source) == "text"):
                return False
            if not _has_layout(text.read(source, options)):
                return False
    try:
        first, second = (_sample(source, options)[0].iloc[:, 0] for source in sources[:2])
    except ArmillaryError:  # such as repeated ids, which an ordinary table may have
        return False
    return bool(first.isin(second).sum() > min(len(first), len(second)) / 2)


def read(sources: Sequence[SourceFile], options: ReadOptions) -> xr.Dataset:
    """Read the files as the columns of a matrix, with the genes in the order of the first."""
    genes = _sample(sources[0], options)[0]
    columns = _aligned(sources, pd.Index(genes.iloc[:, 0]), options)
    pieces = map(np.array, partition_all(SAMPLES_AT_ONCE, columns))
    values = spill_dense(pieces, not options.transpose)
    files = file_names([source.public for source in sources])
    samples = pd.DataFrame({"sample": _without_suffix(files), "file": files})
    matrix = matrix_catalogue(
        values, *((samples, genes) if options.transpose else (genes, samples))
    )
    matrix.encoding["source"] = f"{sources[0]} and {len(sources) - 1:,} more"
    return matrix


@contextmanager
def _reading(source: SourceFile) -> Iterator[None]:
    """Read without the warnings that every file of counts would repeat."""
    with read_errors(source), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*(has no header|, '(__|N_)\w+'.* as a summary)")
        yield


def _has_layout(table: SourceTable) -> bool:
    first = next(iter(table.fields.values()))
    values = value_fields(table)
    if first.name == UNNAMED:  # HTSeq writes no header
        return first.type == TEXT and [field.type for field in values] == [pa.int64()]
    return bool(ID_HEADING.fullmatch(first.name)) and len(values) == 1


def _sample(source: SourceFile, options: ReadOptions) -> tuple[pd.DataFrame, NDArray[np.float64]]:
    """One file's genes, with their ids first, and their counts."""
    with _reading(source):
        table = text.read(source, options)
        numeric = {field.name: field.name for field in value_fields(table)}
        counts = chosen(numeric, options.table, source, "column of counts")
        notes = [name for name in table.fields if name not in numeric]
        one = matrix_of(table.only([*notes, counts]), ReadOptions(text=options.text), notes)
    genes = one.drop_dims("column").to_dataframe().rename(columns={"id": "gene"})
    if len(repeated := genes.iloc[:, 0][genes.iloc[:, 0].duplicated()]):
        raise ArmillaryError(
            f"{source} lists {repeated.iloc[0]} twice. Keep one line of each gene."
        )
    return genes, one[MATRIX].values[:, 0]


def _aligned(
    sources: Sequence[SourceFile], ids: pd.Index, options: ReadOptions
) -> Iterator[NDArray[np.float64]]:
    for source in sources:
        genes, counts = _sample(source, options)
        own = pd.Index(genes.iloc[:, 0])
        if len(odd := ids.symmetric_difference(own, sort=False)):
            raise ArmillaryError(
                f"{source} and {sources[0]} do not list the same genes: only one of them has "
                f"{preview(odd, 3)}. Count all samples against one annotation, or pass "
                "--format text to stack the files as tables."
            )
        yield counts[own.get_indexer(ids)]


def _without_suffix(files: list[str]) -> list[str]:
    """The names without the ending that they share, such as `.counts.txt` or `/counts.txt`."""
    shared = commonprefix([name[::-1] for name in files])[::-1]  # noqa: RUF071 - letters, not folders
    ending = re.search(r"[./].*|$", shared)
    return [name.removesuffix(ending[0] if ending else "") for name in files]
