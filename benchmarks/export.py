"""Export from a store, beside the usual writer given the same table in memory.

python -m benchmarks.export [--rows 4000000] [parquet fits vot csv]
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
from astropy.table import Table
from benchmarks.ingest import BATCH_ROWS, measure, objects
from pyarrow import csv

from armillary.io.export import export
from armillary.io.ingest import ingest

PEERS = {
    "parquet": pq.write_table,
    "fits": lambda table, path: table.write(path),
    "vot": lambda table, path: table.write(path, format="votable", tabledata_format="binary2"),
    "csv": csv.write_csv,
}
VOTABLE_ROWS = 20_000  # astropy would need minutes for all


def peer_rate(suffix: str, path: Path, n_rows: int) -> float:
    table = objects(0, n_rows)
    if suffix in ("fits", "vot"):
        columns = {name: table[name].to_numpy() for name in table.column_names}
        table = Table(columns | {"class": columns["class"].astype("S6")})
    start = time.perf_counter()
    PEERS[suffix](table, path)
    return n_rows / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(PEERS))
    parser.add_argument("--rows", type=int, default=4_000_000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "sky.zarr")
        batches = [objects(first, BATCH_ROWS) for first in range(0, given.rows, BATCH_ROWS)]
        n_rows = ingest(batches, store).sizes["row"]
        for suffix in given.formats:
            path = store.with_suffix(f".{suffix}")
            seconds, _, peak = measure(partial(export, store, path))
            path.unlink()
            theirs = peer_rate(suffix, path, VOTABLE_ROWS if suffix == "vot" else n_rows)
            path.unlink()
            print(
                f"{suffix:8}{n_rows / seconds / 1e6:5.2f}M rows/s {peak:5,.0f} MiB   "
                f"peer {theirs / 1e6:6.3f}M rows/s",
                flush=True,
            )


if __name__ == "__main__":
    main()
