"""Rows per second in a batch iteration and in a projection, beside the peers, at two threads each.

Our time is that of the whole `fit`, with its checks, start and scoring pass, over its iterations.
"""

import argparse
import time
from functools import partial

import dask
import numpy as np
import torch
from benchmarks import datasets, peers
from sklearn.metrics import pairwise_distances_argmin
from threadpoolctl import threadpool_limits

import armillary as arm
from armillary.kernels import dispatch
from armillary.kernels.mixture import Mixture
from armillary.parallel.block import Block
from armillary.parallel.blocks import MemoryBlocks

THREADS = 2
PEER_ROWS = 60_000  # of a projection; below 128,000 values, faiss would take a far slower route
BATCH = {"algorithm": "batch", "tol": 0, "scale": "none"}
MODELS = {
    "SOM 32x32": arm.SOM(grid=(32, 32), max_iter=10, **BATCH),
    "SOM 100x100": arm.SOM(grid=(100, 100), max_iter=10, **BATCH),
    "GTM 32x32": arm.GTM(grid=(32, 32), basis=(8, 8), training="em", max_iter=10, **BATCH),
    "PPS 1,024": arm.PPS(n_nodes=1024, basis=64, training="em", max_iter=10, **BATCH),
}


def share_threads():
    torch.set_num_threads(THREADS)
    threadpool_limits(THREADS)
    dask.config.set(num_workers=THREADS)


def seconds(work, *arguments, repeats=2, **options):
    """The best of a few runs."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work(*arguments, **options)
        times.append(time.perf_counter() - began)
    return min(times)


def our_rate(model, rows, **arrays):
    return len(rows) * model.max_iter / seconds(model.fit, rows, **arrays)


def peer_rates(rows):
    """The GTMs hold rows × nodes in memory, so they get fewer rows, and their start is free."""
    few, half, some = rows[:10_000].astype(float), rows[:100_000], rows[:200_000]
    start = peers.ugtm_start(few)
    ugtm = seconds(peers.ugtm, few, start, 6, repeats=1) - seconds(peers.ugtm, few, start, 1)
    kit = seconds(peers.chemographykit, few, 7) - seconds(peers.chemographykit, few, 2)
    gtms = {"ugtm": 5 * len(few) / ugtm, "chemographykit": 5 * len(few) / kit}
    return {
        "SOM 32x32": {"fastersom": 10 * len(some) / seconds(peers.fastersom, some, 32, repeats=1)},
        "SOM 100x100": {
            "fastersom": 10 * len(half) / seconds(peers.fastersom, half, 100, repeats=1)
        },
        "GTM 32x32": gtms,
        "PPS 1,024": {"ugtm": gtms["ugtm"]},
    }


def compare_projections(title, rows):
    """Exactness is judged in float64, on the rows that the peers get."""
    som = arm.SOM(grid=(75, 150), scale="none").fit(rows[:100_000])
    some, nodes = rows[:PEER_ROWS], som.nodes_.astype(rows.dtype)
    ours = len(rows) / seconds(som.predict, rows)
    faiss = partial(peers.faiss_search, threads=THREADS)
    searches = {"faiss": faiss, "scikit-learn": pairwise_distances_argmin}
    theirs = {name: len(some) / seconds(search, some, nodes) for name, search in searches.items()}
    truth = pairwise_distances_argmin(some.astype(float), som.nodes_)
    found = som.predict(some), faiss(some, nodes)
    wrong = "wrong nodes: ours {}, faiss {}".format(*((one != truth).sum() for one in found))
    print(f"  {title}, {len(rows):,} rows: {with_ratios(ours, theirs)}; {wrong}", flush=True)


def compare_with_products():
    """Rows and nodes from one wide Gaussian, and noise so wide that every node takes a share.

    The work is counted as the plain formula's matrix products would do it.
    """
    square = datasets.noise(2000, 2000)
    products = partial(np.matmul, square, square), partial(torch.mm, *[torch.tensor(square)] * 2)
    peak = 2 * 2000**3 / min(seconds(product, repeats=3) for product in products)
    print(f"Dense kernels at 1,024 nodes, as shares of the faster sgemm's {peak / 1e9:.0f} GFLOP/s")
    for n_features in (21, 200, 2000):
        rows = datasets.noise(4_000_000 // n_features, n_features)
        blocks = MemoryBlocks([Block(part) for part in np.array_split(rows, THREADS)], ())
        nodes = datasets.noise(1024, n_features, seed=1).astype(float)
        mixture = Mixture(nodes, np.full(n_features, n_features**0.5))
        kernels = {  # with their counts of (row, node, feature) products
            "nearest": (1, partial(dispatch.nearest, mixture=mixture)),
            "SOM sums": (1, partial(dispatch.sum_rows, mixture=mixture, hard=True)),
            "posterior": (1, partial(dispatch.posterior, mixture=mixture, table=nodes[:, :2])),
            "GTM sums": (2, partial(dispatch.sum_rows, mixture=mixture)),
        }
        shares = (
            f"{name} {2 * count * rows.size * 1024 / seconds(blocks.reduce, kernel) / peak:.2f}"
            for name, (count, kernel) in kernels.items()
        )
        print(f"  {n_features:5,} features: {', '.join(shares)}", flush=True)


def with_ratios(ours, theirs):
    ratios = (f"{ours / rate:.1f}x {peer} ({rate / 1e3:,.0f}k)" for peer, rate in theirs.items())
    return f"{ours / 1e6:5.2f}M rows/s: {', '.join(ratios)}"


def usual_inputs():
    return {
        "sheet, 21 columns": datasets.sheet(500_000),
        "sheet, 7 columns": datasets.sheet(500_000, 7),
        "SDSS quasars, 6 columns": datasets.quasars(),
        "noise, 21 columns": datasets.noise(200_000),
    }


def compare_iterations():
    for title, rows in usual_inputs().items():
        print(f"{title}, {len(rows):,} rows")
        for name, theirs in peer_rates(rows).items():
            ours = our_rate(MODELS[name], rows)
            print(f"  {name:12} {with_ratios(ours, theirs)}", flush=True)


def compare_all_projections():
    print("Projection onto 75x150 nodes")
    long = {f"sheet, {n} columns": datasets.sheet(2_000_000, n) for n in (21, 7)}
    for title, rows in (usual_inputs() | long).items():
        compare_projections(title, rows)


def compare_with_complete_rows():
    print("Share of the complete-data rate, on the sheet of 21 columns")
    rows = datasets.sheet(500_000)
    gappy, (noisy, errors) = datasets.with_gaps(rows), datasets.with_errors(rows)
    censored, limits = datasets.with_limits(rows)
    varied = censored - limits * np.abs(datasets.noise(len(rows))) / 20
    for name in ("SOM 32x32", "GTM 32x32", "PPS 1,024"):
        model = MODELS[name]
        complete = our_rate(model, rows)
        rates = {
            "30% missing": our_rate(model, gappy),
            "errors": our_rate(model, noisy, errors=errors),
            "10% limits": our_rate(model, censored, limits=limits),
            "each at its own bound": our_rate(model, varied, limits=limits),
        }
        shares = ", ".join(f"{case} {rate / complete:.2f}" for case, rate in rates.items())
        print(f"  {name:12} {complete / 1e6:5.2f}M rows/s: {shares}", flush=True)


PARTS = {
    "iterations": compare_iterations,
    "projections": compare_all_projections,
    "products": compare_with_products,
    "incomplete": compare_with_complete_rows,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of {', '.join(PARTS)}")
    share_threads()
    for part in parser.parse_args().parts:
        PARTS[part]()


if __name__ == "__main__":
    main()
