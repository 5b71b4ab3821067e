"""The work before a fit: the one pass that checks and samples a table, and making its blocks."""

import tempfile
from pathlib import Path
from timeit import repeat

import pandas as pd
from benchmarks.datasets import sheet, with_gaps

import armillary as arm
from armillary.estimators.inputs import accept
from armillary.estimators.training_data import prepare_data
from armillary.features import FeatureOptions


def measure(name, X, **options):
    def surveyed():
        return prepare_data(accept(X), FeatureOptions(**options))

    found = surveyed()
    seconds = [
        min(repeat(job, number=1, repeat=5)) for job in (surveyed, lambda: found.blocks.reduce(len))
    ]
    rates = (f"{1e3 * time:9.2f} ms {found.n_usable / time / 1e6:6.1f}M rows/s" for time in seconds)
    print(f"{name:<44}", *rates)


def main(rows=2_000_000):
    X = sheet(rows)
    frame = pd.DataFrame(X).add_prefix("x")
    print(f"{'':<44} {'survey':>26} {'scaled blocks':>26}")
    measure("array, 1,000 × 21", X[:1000])
    measure(f"array, {rows:,} × 21", X)
    measure("the same with 30% missing", with_gaps(X))
    measure("the same as a DataFrame", frame)
    with tempfile.TemporaryDirectory() as folder:
        measure("the same as a store", arm.ingest(frame, Path(folder, "X.zarr")), features="x*")
        sky = arm.simulate(Path(folder, "sky.zarr"), rows=rows)
        measure("simulated store: errors, limits and asinh", sky)


if __name__ == "__main__":
    main()
