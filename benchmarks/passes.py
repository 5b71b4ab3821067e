"""Rows per second in one batch iteration, beside the peers, at two threads each.

Our time is that of the whole `fit`, with its checks, start and scoring pass, over its iterations.
"""

import time

import dask
import torch
from benchmarks import datasets, peers
from threadpoolctl import threadpool_limits

import armillary as arm

THREADS = 2
BATCH = {"algorithm": "batch", "tol": 0, "scale": "none"}
MODELS = {
    "SOM 32x32": arm.SOM(grid=(32, 32), max_iter=10, **BATCH),
    "SOM 100x100": arm.SOM(grid=(100, 100), max_iter=10, **BATCH),
    "GTM 32x32": arm.GTM(grid=(32, 32), basis=(8, 8), max_iter=10, **BATCH),
    "PPS 1,024": arm.PPS(n_nodes=1024, basis=64, max_iter=10, **BATCH),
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


def main():
    share_threads()
    inputs = {
        "sheet, 21 columns": datasets.sheet(500_000),
        "sheet, 7 columns": datasets.sheet(500_000, 7),
        "SDSS quasars, 6 columns": datasets.quasars(),
        "noise, 21 columns": datasets.noise(200_000),
    }
    for title, rows in inputs.items():
        print(f"{title}, {len(rows):,} rows")
        for name, theirs in peer_rates(rows).items():
            ours = our_rate(MODELS[name], rows)
            ratios = (
                f"{ours / rate:.0f}x {peer} ({rate / 1e3:,.0f}k)" for peer, rate in theirs.items()
            )
            print(f"  {name:12} {ours / 1e6:5.2f}M rows/s: {', '.join(ratios)}", flush=True)

    print("Share of the complete-data rate, on the sheet of 21 columns")
    rows = inputs["sheet, 21 columns"]
    gappy, (noisy, errors) = datasets.with_gaps(rows), datasets.with_errors(rows)
    censored, limits = datasets.with_limits(rows)
    for name in ("SOM 32x32", "GTM 32x32", "PPS 1,024"):
        model = MODELS[name]
        complete = our_rate(model, rows)
        rates = {
            "30% missing": our_rate(model, gappy),
            "errors": our_rate(model, noisy, errors=errors),
            "10% limits": our_rate(model, censored, limits=limits),
        }
        print(
            f"  {name:12}",
            ", ".join(f"{case} {rate / complete:.2f}" for case, rate in rates.items()),
        )


if __name__ == "__main__":
    main()
