"""Isomap and the autoencoder beside their peers at two threads, and how `diagnose` grows.

`python -m benchmarks.layouts [isomap|million|autoencoder|diagnose]...` runs only those parts.
"""

import logging
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import dask.array as da
import numpy as np
import torch
import xarray as xr
from benchmarks import datasets
from benchmarks.fits import timed
from benchmarks.passes import share_threads
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

import armillary as arm

BLOCK_ROWS = 250_000
EPOCHS = 20


def stored(n_rows, folder):
    """A catalogue on disk, made a block at a time."""
    seeds = da.arange(n_rows // BLOCK_ROWS, chunks=1)[:, None]
    rows = seeds.map_blocks(
        lambda seed: datasets.sheet(BLOCK_ROWS, seed=seed.item()),
        chunks=(BLOCK_ROWS, 21),
        meta=np.empty((0, 0), np.float32),
    )
    catalogue = xr.Dataset({"X": (("row", "column"), rows)}, attrs={"features": {"features": "X"}})
    return arm.ingest(catalogue, Path(folder) / f"{n_rows}.zarr")


def clocked(work, *arguments, **options):
    began = time.process_time()
    result, took = timed(work, *arguments, **options)
    return result, f"{took:.2f} s ({time.process_time() - began:.2f} s of CPU)"


def peak():
    return f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"


def isomap():
    """Both are judged against the peer's exact geodesics. It bridges, so ours does too."""
    from sklearn.manifold import Isomap

    rows = datasets.sheet(10_000)
    arm.Isomap(bridge=True).fit_transform(rows[:500])
    ours, our_time = timed(arm.Isomap(bridge=True).fit_transform, rows)
    our_peak, peer = peak(), Isomap(n_neighbors=10, n_jobs=2)
    with warnings.catch_warnings(action="ignore"):
        theirs, their_time = timed(peer.fit_transform, rows)
    print(f"Isomap of 10,000 rows: {their_time / our_time:.0f}x")
    results = ("Armillary", our_time, ours, our_peak), ("scikit-learn", their_time, theirs, peak())
    for name, took, places, memory in results:
        pairs = peer.dist_matrix_[:1000].ravel(), cdist(places[:1000], places).ravel()
        left = 1 - np.corrcoef(*pairs)[0, 1] ** 2
        print(f"  {name}: {took:.2f} s, residual variance {left:.4f}, {memory}", flush=True)


def million():
    with tempfile.TemporaryDirectory() as folder:
        sky = stored(1_000_000, folder)
        model, fitting = clocked(arm.Isomap(bridge=True).fit, sky)
        _, placing = clocked(model.transform(sky).compute)
    print(f"Isomap of 1,000,000 rows: fit {fitting}, placing {placing}, {peak()}")


def sklearn_network(rows, rate):
    from sklearn.neural_network import MLPRegressor

    # It cannot make the bottleneck alone linear.
    network = MLPRegressor(
        hidden_layer_sizes=(64, 2, 64), activation="tanh", batch_size=256, random_state=0
    )
    with warnings.catch_warnings(action="ignore"):
        return (
            network.set_params(learning_rate_init=rate, max_iter=EPOCHS, tol=0)
            .fit(rows, rows)
            .predict
        )


def torch_network(rows, rate):
    """With our own falling rate."""
    from torch.nn import Linear, Sequential, Tanh

    torch.manual_seed(0)
    network = Sequential(
        Linear(21, 64), Tanh(), Linear(64, 2), Linear(2, 64), Tanh(), Linear(64, 21)
    )
    adam, rows = torch.optim.Adam(network.parameters(), rate, fused=True), torch.as_tensor(rows)
    for epoch in range(EPOCHS):
        adam.param_groups[0]["lr"] = rate * (1 - epoch / EPOCHS)
        for batch in rows[torch.randperm(len(rows))].split(256):
            adam.zero_grad()
            torch.nn.functional.mse_loss(network(batch), batch).backward()
            adam.step()
    return lambda others: network(torch.as_tensor(others)).detach().numpy()


def our_network(rows, settings):
    model = arm.Autoencoder(n_hidden=64, **settings).fit(rows)
    return lambda others: model.inverse_transform(model.transform(others))


def autoencoder():
    """Whole fits. Batches this small gain little from a second thread, so each has one."""
    rows = datasets.sheet(110_000)
    rows, held_out = datasets.split((rows - rows.mean(0)) / rows.std(0), 10_000)
    rounds, plain = round(EPOCHS * len(rows) / 25_600), {"n_init": 1, "dropout": 0}
    runs = {
        "Armillary, one start, no dropout": (our_network, plain | {"max_iter": rounds}),
        "  the same, a quarter of the epochs": (our_network, plain | {"max_iter": rounds // 4}),
        "Armillary, defaults (1.5 times the epochs)": (our_network, {}),
        "scikit-learn, rate 0.001": (sklearn_network, 0.001),
        "scikit-learn, rate 0.005": (sklearn_network, 0.005),
        "torch, rate 0.01": (torch_network, 0.01),
    }
    print(f"Autoencoder 21-64-2-64-21, {EPOCHS} epochs of {len(rows):,} rows")
    torch.set_num_threads(1)
    threadpool_limits(1)
    for name, (train, setting) in runs.items():
        train(rows[:300], setting)
        predict, times = clocked(train, rows, setting)
        error = np.mean((predict(held_out) - held_out) ** 2)
        print(f"  {name}: {times}, held-out MSE {error:.4f}", flush=True)


def diagnose():
    """The same twelve grids at each size, over the plane of two features."""
    sweep = np.geomspace(5, 200, 12).round().astype(int)
    rows = datasets.sheet(500)
    arm.diagnose(rows, rows[:, :2])
    for n_rows in 250_000, 1_000_000, 10_000_000:
        with tempfile.TemporaryDirectory() as folder:
            sky = stored(n_rows, folder)
            _, times = clocked(arm.diagnose, sky, sky["X"].data[:, :2], sweep=sweep)
        print(f"diagnose, {n_rows:,} rows: {times}, {peak()}", flush=True)


def main():
    logging.disable(logging.WARNING)
    parts = {part.__name__: part for part in (million, diagnose, autoencoder, isomap)}
    if len(names := sys.argv[1:] or parts) == 1:
        share_threads()
        return parts[sys.argv[1]]()
    for name in names:  # each in a process of its own, which has its own peak of memory
        subprocess.run([sys.executable, "-m", "benchmarks.layouts", name], check=True)


if __name__ == "__main__":
    main()
