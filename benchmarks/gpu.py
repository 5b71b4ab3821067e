"""Rows per second on a GPU, beside the peers on the same device. `make gpu` runs this."""

import cupy
import torch
from benchmarks import datasets, peers
from benchmarks.passes import seconds
from xpysom import XPySom

import armillary as arm
from armillary.catalogue.block import Block
from armillary.kernels.dispatch import sum_rows

RESIDENT_ROWS, PEER_ROWS, DENSE_PEER_ROWS = 100_000_000, 2_000_000, 200_000


def finished(work, *arguments, **options):
    work(*arguments, **options)
    torch.cuda.synchronize()
    cupy.cuda.runtime.deviceSynchronize()


def rate(n_rows, work, *arguments, **options):
    return n_rows / seconds(finished, work, *arguments, **options)


def main():
    rows = datasets.sheet(PEER_ROWS)
    rows -= rows.mean(0)
    resident = Block(cupy.tile(cupy.asarray(rows), (RESIDENT_ROWS // PEER_ROWS, 1)))
    few, xpysom = rows[:DENSE_PEER_ROWS], XPySom(32, 32, rows.shape[1], xp=cupy)
    fused = {"device": "cuda", "batch_size": None}
    theirs = {
        arm.SOM: {
            "XPySom": rate(10 * len(rows), xpysom.train, rows, 10),
            "fastersom": rate(10 * len(rows), peers.fastersom, rows, 32, **fused),
        },
        arm.GTM: {"chemographykit": rate(20 * len(few), peers.chemographykit, few, 20, "cuda")},
    }
    print(torch.cuda.get_device_name())
    for kind, rates in theirs.items():
        mixture = kind(grid=(32, 32), scale="none").fit(few).parameters_.mixture
        ours = rate(len(resident), sum_rows, resident, mixture, hard=kind is arm.SOM)
        ratios = ", ".join(f"{ours / other:.2f}x {peer}" for peer, other in rates.items())
        print(f"{kind.__name__}: {len(resident):,} rows in {len(resident) / ours:.2f} s; {ratios}")


if __name__ == "__main__":
    main()
