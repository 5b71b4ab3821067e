"""Passes and whole fits on a GPU, beside the peers on the same device. `make gpu` runs this.

Everyone is handed rows that lie on the device. A pass is what each further iteration adds to a fit.
"""

import time
from functools import partial

import cupy
import torch
from benchmarks import datasets, peers
from xpysom import XPySom

import armillary as arm

ROWS, DISTINCT_ROWS = 100_000_000, 2_000_000
FEW, MANY = 10, 40  # iterations
BATCH = {"algorithm": "batch", "tol": 0, "scale": "none"}


def ours(kind, **shape):
    return lambda rows, n, **arrays: kind(max_iter=n, **shape, **BATCH).fit(rows, **arrays)


def fastersom(side):
    return lambda rows, n: peers.fastersom(rows, side, n, device="cuda", batch_size=None)


def xpysom(rows, n):
    XPySom(32, 32, rows.shape[1], xp=cupy, n_parallel=2**18).train(rows, n)


def chemographykit(rows, n):
    peers.chemographykit(rows, n, "cuda")


SOM, GTM = ours(arm.SOM, grid=(32, 32)), ours(arm.GTM, grid=(32, 32), basis=(8, 8))
PPS = ours(arm.PPS, n_nodes=1024, basis=64)


def seconds(fit, *arguments):
    began = time.perf_counter()
    fit(*arguments)
    cupy.cuda.runtime.deviceSynchronize()
    return time.perf_counter() - began


def show(title, fit, rows, **arrays):
    fit(rows[:200_000], 2, **{name: array[:200_000] for name, array in arrays.items()})  # compiles
    whole = partial(fit, rows, **arrays)
    few, many = min(seconds(whole, FEW) for _ in range(2)), seconds(whole, MANY)
    per_pass = (many - few) / (MANY - FEW)
    print(
        f"  {title:24} {len(rows):>11,} rows: a pass {per_pass:6.3f} s,",
        f"{len(rows) / per_pass / 1e6:7.1f}M rows/s; a fit of {FEW} {few:5.2f} s",
        flush=True,
    )
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()


def resident(rows, n_rows):
    return cupy.tile(cupy.asarray(rows), (n_rows // len(rows), 1))


def main():
    print(torch.cuda.get_device_name())
    sheet = datasets.sheet(DISTINCT_ROWS)
    for title, rows in {"sheet": sheet, "noise": datasets.noise(DISTINCT_ROWS)}.items():
        print(f"{title}, 21 columns")
        rows = resident(rows, ROWS)
        show("SOM 32x32", SOM, rows)
        show("  fastersom", fastersom(32), rows)
        show("  XPySom", xpysom, rows[:DISTINCT_ROWS])
        show("GTM 32x32", GTM, rows)
        show("  chemographykit", chemographykit, rows[:500_000])

    print("sheet, other cases")
    rows = resident(sheet, ROWS // 5)
    show("PPS 1,024", PPS, rows)
    show("SOM 100x100", ours(arm.SOM, grid=(100, 100)), rows)
    show("  fastersom", fastersom(100), rows)
    noisy, errors = datasets.with_errors(sheet)
    tables = (*datasets.with_limits(noisy), errors)
    rows, limits, errors = (resident(table, ROWS // 5) for table in tables)
    show("GTM, errors and limits", GTM, rows, errors=errors, limits=limits)

    print("sheet, 200 columns")
    rows = cupy.asarray(datasets.sheet(DISTINCT_ROWS, 200))
    show("SOM 32x32", SOM, rows)
    show("  fastersom", fastersom(32), rows)
    show("GTM 32x32", GTM, rows)
    show("  chemographykit", chemographykit, rows[:500_000])


if __name__ == "__main__":
    main()
