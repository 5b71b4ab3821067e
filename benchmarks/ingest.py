"""Ingest beside a plain read of the same file into memory, each in a fresh process.

python -m benchmarks.ingest [--gigabytes 2] [--repeats 3] [--folder DIR] [CASE...]
"""

import argparse
import multiprocessing
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import distributed  # noqa: F401  Dask would import it while being timed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from astropy.io import fits
from astropy.table import Table
from pyarrow import csv

from armillary.io.ingest import ingest
from armillary.parallel.blocks import Blocks

BANDS = [f"band{number}" for number in range(21)]
BATCH_ROWS = 500_000


def objects(first: int, n_rows: int) -> pa.Table:
    """An id, a position, a class and 21 measurements in single precision."""
    rng = np.random.default_rng(first)
    columns = {
        "id": 2**60 + np.arange(first, first + n_rows),
        "ra": rng.uniform(0, 360, n_rows),
        "dec": rng.uniform(-90, 90, n_rows),
        "class": pa.array(["STAR", "GALAXY", "QSO"]).take(rng.integers(0, 3, n_rows)),
    }
    return pa.table(columns | {band: rng.normal(22, 2, n_rows).astype("f4") for band in BANDS})


def batches(path: Path, n_bytes: float) -> Iterator[pa.Table]:
    """Rows for as long as the file is too short."""
    first = 0
    while path.stat().st_size < n_bytes:
        yield objects(first, BATCH_ROWS)
        first += BATCH_ROWS


def write_arrow(writer: Callable[..., object], path: Path, n_bytes: float) -> None:
    with writer(path, objects(0, 1).schema) as file:
        for batch in batches(path, n_bytes):
            file.write(batch)


def write_fits(path: Path, n_bytes: float) -> None:
    def records(batch: pa.Table) -> np.ndarray:
        columns = {name: batch[name].to_numpy() for name in batch.column_names}
        array = Table(columns | {"class": columns["class"].astype("S6")}).as_array()
        return array.astype(array.dtype.newbyteorder(">"))

    header = fits.BinTableHDU(records(objects(0, 1))).header
    start = fits.PrimaryHDU().header.tostring().encode()
    with path.open("wb") as file:
        file.write(start + header.tostring().encode())
        header["NAXIS2"] = 0
        for batch in batches(path, n_bytes):
            file.write(records(batch).data)
            header["NAXIS2"] += len(batch)
        file.write(bytes(-file.tell() % 2880))
        file.seek(len(start))
        file.write(header.tostring().encode())


def write_wide(path: Path, n_bytes: float) -> None:
    values = np.random.default_rng(0).normal(size=(20_000, 1000)).round(4)
    csv.write_csv(pa.table(list(values), [f"c{number}" for number in range(len(values))]), path)


def write_many(path: Path, n_bytes: float) -> None:
    path.mkdir()
    for number in range(1000):
        csv.write_csv(objects(1000 * number, 1000), path / f"{number}.csv")


def read_many(path: Path) -> pa.Table:
    return pa.concat_tables(map(csv.read_csv, path.iterdir()))


CASES = {
    "csv": (partial(write_arrow, csv.CSVWriter), csv.read_csv),
    "parquet": (partial(write_arrow, pq.ParquetWriter), pq.read_table),
    "fits": (write_fits, partial(Table.read, format="fits", memmap=False)),
    "wide": (write_wide, csv.read_csv),
    "many": (write_many, read_many),
}


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    peak_mebibytes: float

    def __str__(self) -> str:
        return "{:5.1f} s {:5.1f} CPU s {:6,.0f} MiB".format(*self)


def _timed(work: Callable[[], object]) -> Cost:
    start, used = time.perf_counter(), time.process_time()
    held = work()  # freeing it is not timed
    times = time.perf_counter() - start, time.process_time() - used
    del held
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return Cost(*times, int(peak[1]) / 2**10)


def measure(work: Callable[[], object]) -> Cost:
    """The cost in a fresh process, not counting the time of imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_timed, work).result()


def compare(name: str, folder: Path, n_bytes: float, repeats: int) -> None:
    write, read = CASES[name]
    path, store = folder / name, folder / "sky.zarr"
    write(path, n_bytes)
    size = sum(file.stat().st_size for file in (path, *path.glob("*")))
    runs = []
    for _ in range(repeats):
        runs.append((measure(partial(read, path)), measure(partial(ingest, path, store))))
        shutil.rmtree(store)
    theirs, ours = map(min, zip(*runs, strict=True))
    ratio = ours.seconds / theirs.seconds
    print(
        f"{name:8}{size / 1e9:5.2f} GB   read {theirs}   ingest {ours}   {ratio:.2f}×", flush=True
    )


def read_store(folder: Path) -> None:
    """The rate at which a pass gets its columns."""
    sky = ingest([objects(n * BATCH_ROWS, BATCH_ROWS) for n in range(20)], folder / "sky.zarr")
    blocks = Blocks.of({band: sky[band].data for band in BANDS})
    cost = min(_timed(partial(blocks.reduce, len)) for _ in range(3))
    rates = (sky.sizes["row"] / seconds / 1e6 for seconds in cost[:2])
    print("store   21 float32 columns: {:.0f}M rows/s, {:.0f}M rows per CPU s".format(*rates))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, "store"])
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run counts")
    parser.add_argument("--folder", type=Path)
    given = parser.parse_args()
    for name in given.cases:
        with tempfile.TemporaryDirectory(dir=given.folder) as folder:
            if name == "store":
                read_store(Path(folder))
            else:
                compare(name, Path(folder), given.gigabytes * 1e9, given.repeats)


if __name__ == "__main__":
    main()
