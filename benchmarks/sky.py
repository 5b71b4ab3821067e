"""`ingest --join-on sky`, from Parquet files to a store, beside astropy's match alone in memory.

python -m benchmarks.sky [--rows 100e6] [--spectra 1e6] [--peer-rows 4e6] [--folder DIR] [CASE...]

In `survey` each spectrum has one counterpart in 5,000 square degrees, and `reversed` gives the
large table to --join. In `crowded` every row lies near a spectrum, which is our worst case.
Astropy gets only --peer-rows, since it needs over 200 bytes for each.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from astropy.coordinates import SkyCoord
from benchmarks.ingest import measure

from armillary.io.ingest import ingest

BATCH_ROWS = 10**6
CASES = ("survey", "reversed", "crowded")


def positions(rng: np.random.Generator, count: int) -> np.ndarray:
    """Uniform in a footprint that crosses 0h."""
    return np.array(
        [rng.uniform(-50, 50, count) % 360, -np.degrees(np.arcsin(rng.uniform(0, 0.87, count)))]
    )


def write(folder: Path, n_rows: int, n_spectra: int, is_crowded: bool) -> None:
    rng = np.random.default_rng(0)
    spectra = positions(rng, n_spectra)
    columns = {"ra": spectra[0], "dec": spectra[1], "z": rng.random(n_spectra, np.float32)}
    pq.write_table(pa.table(columns), folder / "spectra.parquet")
    schema = pa.schema({"id": pa.int64(), "ra": pa.float64(), "dec": pa.float64()})
    with pq.ParquetWriter(folder / "rows.parquet", schema, use_dictionary=False) as file:
        for first in range(0, n_rows, BATCH_ROWS):
            ids = np.arange(first, min(first + BATCH_ROWS, n_rows))
            rows = positions(rng, len(ids))
            near = np.flatnonzero(is_crowded | (ids % max(n_rows // n_spectra, 1) == 0))
            offsets = rng.normal(0, 0.2 / 3600, (2, len(near)))
            rows[:, near] = spectra[:, ids[near] * n_spectra // n_rows * 7919 % n_spectra] + offsets
            file.write(pa.table([ids, *rows[:, rng.permutation(len(ids))]], schema=schema))


def match_with_astropy(folder: Path, n_rows: int, is_reversed: bool) -> None:
    rows = next(pq.ParquetFile(folder / "rows.parquet").iter_batches(n_rows))
    tables = [rows, pq.read_table(folder / "spectra.parquet")][:: -1 if is_reversed else 1]
    ours, theirs = (
        SkyCoord(*(np.asarray(t[n]) for n in ("ra", "dec")), unit="deg") for t in tables
    )
    ours.match_to_catalog_sky(theirs)


def compare(case: str, folder: Path, n_rows: int, n_spectra: int, peer_rows: int) -> None:
    is_reversed = case == "reversed"
    files = [folder / "rows.parquet", folder / "spectra.parquet"][:: -1 if is_reversed else 1]
    options = {"join": files[1], "join_on": "sky", "radius": "1arcsec", "overwrite": True}
    ours = measure(partial(ingest, files[0], folder / "matched.zarr", **options))
    # Two sizes separate astropy's cost for each row from that of the spectra alone.
    few, many = (
        measure(partial(match_with_astropy, folder, count, is_reversed))
        for count in (peer_rows // 4, peer_rows)
    )
    steps = (n_rows - peer_rows) / (peer_rows - peer_rows // 4)
    seconds, used = (b + (b - a) * steps for a, b in zip(few[:2], many[:2], strict=True))
    print(
        f"{case:9}{n_rows:,} rows against {n_spectra:,}: {ours}\n"
        f"{'':9}astropy on {peer_rows:,} rows: {many}; scaled to all rows, {seconds:.1f} s\n"
        f"{'':9}{seconds / ours.seconds:.1f}× its rate, "
        f"{used / ours.processor_seconds:.1f}× in CPU time",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    for flag, default in {"--rows": 10**8, "--spectra": 10**6, "--peer-rows": 4 * 10**6}.items():
        parser.add_argument(flag, type=lambda text: int(float(text)), default=default)
    parser.add_argument("--folder", type=Path)
    given = parser.parse_args()
    for is_crowded in (False, True):
        if cases := [case for case in given.cases if (case == "crowded") == is_crowded]:
            with tempfile.TemporaryDirectory(dir=given.folder) as name:
                write(Path(name), given.rows, given.spectra, is_crowded)
                for case in cases:
                    compare(
                        case,
                        Path(name),
                        given.rows,
                        given.spectra,
                        min(given.peer_rows, given.rows),
                    )


if __name__ == "__main__":
    main()
