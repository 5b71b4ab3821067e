"""Time and peak memory for sparse counts of 20,000 genes, each step in a fresh process.

python -m benchmarks.single_cell [--cells 1000000] [csr csc mtx map]
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
from benchmarks.ingest import measure
from pyarrow import csv
from scipy.sparse import csr_matrix, vstack

import armillary as arm
from armillary.io.ingest import ingest

GENES = 20_000
DETECTED = 200  # genes in each cell
BATCH_CELLS = 50_000


def batches(n_cells: int) -> Iterator[csr_matrix]:
    rng, stride = np.random.default_rng(0), GENES // DETECTED
    for _ in range(n_cells // BATCH_CELLS):
        genes = np.arange(0, GENES, stride) + rng.integers(stride, size=(BATCH_CELLS, DETECTED))
        counts = rng.integers(1, 9, genes.size).astype("f4")
        bounds = np.arange(BATCH_CELLS + 1) * DETECTED
        yield csr_matrix((counts, genes.ravel(), bounds), (BATCH_CELLS, GENES))


def names(kind: str, count: int) -> list[str]:
    return [f"{kind}{number}" for number in range(count)]


def write_h5ad(path: Path, n_cells: int, layout: str) -> None:
    obs, var = (pd.DataFrame(index=names(*axis)) for axis in [("cell", n_cells), ("gene", GENES)])
    counts = vstack(list(batches(n_cells))).asformat(layout)
    anndata.AnnData(counts, obs, var).write_h5ad(path)


def write_market(folder: Path, n_cells: int) -> None:
    folder.mkdir()
    (folder / "barcodes.tsv").write_text("\n".join(names("cell", n_cells)))
    (folder / "features.tsv").write_text("\n".join(names("gene", GENES)))
    with (folder / "matrix.mtx").open("wb") as file:
        file.write(b"%%MatrixMarket matrix coordinate integer general\n")
        file.write(b"%d %d %d\n" % (GENES, n_cells, n_cells * DETECTED))
        for number, batch in enumerate(map(csr_matrix.tocoo, batches(n_cells))):
            entries = [batch.col + 1, batch.row + 1 + number * BATCH_CELLS, batch.data.astype(int)]
            options = csv.WriteOptions(include_header=False, delimiter=" ")
            csv.write_csv(pa.table(entries, ["gene", "cell", "count"]), file, options)


def map_cells(store: Path) -> None:
    """Fit 100 of the genes, place every cell, and export the results."""
    cells = arm.open(store)
    som = arm.SOM(features="gene10??").fit(cells)
    arm.export(som.project(cells), store.with_suffix(".parquet"), columns="obs_names")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["csr", "csc", "mtx", "map"])
    parser.add_argument("--cells", type=int, default=1_000_000)
    given = parser.parse_args()
    for case in given.cases:
        with tempfile.TemporaryDirectory() as folder:
            path, store = Path(folder, "counts"), Path(folder, "cells.zarr")
            if case == "mtx":
                write_market(path, given.cells)
            else:
                write_h5ad(path, given.cells, "csc" if case == "csc" else "csr")
            seconds, _, peak = measure(partial(ingest, path, store))
            if case == "map":
                seconds, _, peak = measure(partial(map_cells, store))
        print(f"{case}  {given.cells:9,} cells {seconds:6.1f} s {peak:6,.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
