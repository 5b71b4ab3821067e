"""How a pass scales: with worker processes, from disk, and by projection to a large cluster.

`benchmarks.scheduler` measures what the scheduler of such a cluster adds.
"""

import argparse
import math
import operator
import pickle
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import dask
import numpy as np
import pandas as pd
from benchmarks.datasets import sheet
from threadpoolctl import threadpool_limits

import armillary as arm
from armillary.estimators.inputs import accept
from armillary.estimators.training_data import prepare_data
from armillary.features import FeatureOptions
from armillary.parallel.allocator import keep_freed_memory
from armillary.parallel.blocks import FAN_IN
from armillary.parallel.clusters import connect
from armillary.store import columns

MODELS = {"SOM": arm.SOM(grid=(32, 32)), "GTM": arm.GTM(grid=(32, 32), basis=(8, 8), training="em")}
ROWS, WORKERS, LINK_BYTES = 10**10, 1_000, 1.25e9  # of the projection; links of 10 Gbit/s


class Work(NamedTuple):
    """One step of a fitted model."""

    statistics: object  # what a worker receives
    bytes_out: int
    bytes_back: int
    update_seconds: float


def stored(rows, path):
    frame = pd.DataFrame(rows).add_prefix("x")
    return prepare_data(accept(arm.ingest(frame, path)), FeatureOptions(features="*"))


def work_of(model, data):
    parameters = model.fit(data.sample.values).parameters_
    learner = model._learner(data, None)
    statistics = learner.statistics(parameters)
    sums = statistics(data.sample)
    (update,) = least_seconds([lambda: learner.update(parameters, sums, 1.0)], 9)
    return Work(statistics, len(pickle.dumps(statistics)), len(pickle.dumps(sums)), update)


def least_seconds(jobs, repeats):
    """The jobs take turns, so that a disturbance cannot favour one."""
    seconds = np.empty((repeats, len(jobs)))
    for repeat, index in np.ndindex(seconds.shape):
        began = time.perf_counter()
        jobs[index]()
        seconds[repeat, index] = time.perf_counter() - began
    return seconds.min(axis=0)


def one_pass(blocks, work, **settings):
    def job():
        with dask.config.set(**settings):
            blocks.reduce(operator.call, work.statistics)

    return job


def from_disk(data, works, repeats, manner):
    held = data.blocks.keep(0)
    print(f"\nTwo threads, {manner}\n{'M rows/s':22}  in memory  from Zarr  share")
    for name, work in works.items():
        jobs = [one_pass(blocks, work, num_workers=2) for blocks in (held, data.blocks)]
        memory, zarr = data.n_usable / least_seconds(jobs, repeats) / 1e6
        print(f"{name:22} {memory:10.2f} {zarr:10.2f} {zarr / memory:6.0%}")


def on_workers(data, works, repeats):
    """Returns each model's rows per second on one worker."""
    rates = {}
    print("\nFrom Zarr, M rows/s      1 worker  2 workers  ratio")
    with connect(1) as one, connect(2) as two:
        for name, work in works.items():
            jobs = [one_pass(data.blocks, work, scheduler=client) for client in (one, two)]
            rates[name], both = data.n_usable / least_seconds(jobs, repeats)
            print(
                f"{name:22} {rates[name] / 1e6:10.2f} {both / 1e6:10.2f} {both / rates[name]:6.2f}"
            )
    return rates


def project(works, rates):
    n_blocks = math.ceil(ROWS / columns.BLOCK_ROWS)
    print(f"\nProjection, in seconds a pass: {ROWS:.0e} rows on {WORKERS:,} one-thread workers")
    lines = {}
    for name, work in works.items():
        levels = math.ceil(math.log(n_blocks, FAN_IN))
        lines[name] = {
            "parameters, kB": work.bytes_out / 1e3,
            "statistics, kB": work.bytes_back / 1e3,
            "workers": math.ceil(n_blocks / WORKERS) * columns.BLOCK_ROWS / rates[name],
            "parameters out, all from one link": WORKERS * work.bytes_out / LINK_BYTES,
            "statistics back, up the tree": levels * FAN_IN * work.bytes_back / LINK_BYTES,
            "update": work.update_seconds,
        }
    print(pd.DataFrame(lines).round(4))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=48, help="48 are too many for a fit to keep")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, threadpool_limits(1):
        folder = Path(name)
        rows = np.concatenate([sheet(columns.BLOCK_ROWS, seed=n) for n in range(options.blocks)])
        data = stored(rows, folder / "sheet.zarr")
        works = {name: work_of(model, data) for name, model in MODELS.items()}
        from_disk(data, works, options.repeats, "in Python")
        keep_freed_memory()
        from_disk(data, works, options.repeats, "with the allocator as the commands set it")
        rates = on_workers(data, works, options.repeats)
        project(works, rates)


if __name__ == "__main__":
    main()
