"""Whole default fits beside the peers, at two threads each, judged on held-out rows."""

import time

from benchmarks import datasets, peers
from benchmarks.passes import seconds, share_threads

import armillary as arm

UGTM_ROWS, UGTM_ITERATIONS = 10_000, 100


def timed(work, *arguments, **options):
    began = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - began


def compare_soms(rows, held_out, side):
    """With no `side`, our map has its default shape, and the peer's a square of as many nodes.

    On such a map fastersom runs out of memory, so it fits a tenth, and its time is scaled up.
    """
    ours, our_time = timed(arm.SOM(grid=side and (side, side), scale="none").fit, rows)
    part = rows if side else rows[: len(rows) // 10]
    side = side or round(len(ours.nodes_) ** 0.5)
    theirs, their_time = timed(peers.fastersom, part, side)
    their_time *= len(rows) / len(part)
    results = {
        f"Armillary {ours.geometry_.shape}": (our_time, ours.nodes_, ours.geometry_.shape[1]),
        f"fastersom {side, side}": (their_time, theirs.weights_, side),
    }
    print(f"  SOM of {len(rows):,} rows: {their_time / our_time:.0f}x")
    for name, (took, nodes, columns) in results.items():
        quantization, topographic = peers.som_errors(held_out, nodes, columns)
        print(f"    {name}: {took:.2f} s, QE {quantization:.4f}, TE {topographic:.4f}", flush=True)


def compare_gtms(rows, held_out):
    """ugtm cannot hold a million rows. It fits a few, and its time is scaled up to all of them."""
    ours, our_time = timed(arm.GTM(scale="none", training="em").fit, rows)
    goal = peers.log_likelihood(held_out, ours.nodes_, ours.variance_)
    few = rows[:UGTM_ROWS].astype(float)
    model, iterations, their_time = peers.ugtm_start(few, basis_side=10), 0, 0.0
    reached = -float("inf")
    while reached < goal and iterations < UGTM_ITERATIONS:
        fitted, took = timed(peers.ugtm, few, model, 20)
        model.matY, model.betaInv = fitted.matY, fitted.betaInv
        iterations, their_time = (
            iterations + 20,
            their_time + took * 20 / 21,
        )  # it has a last E-step
        reached = peers.log_likelihood(held_out, fitted.matY.T, fitted.betaInv)
    their_time *= len(rows) / len(few)
    bound = "" if reached >= goal else "at least "
    print(f"  GTM of {len(rows):,} rows: {bound}{their_time / our_time:,.0f}x")
    print(f"    Armillary: {our_time:.2f} s, log-likelihood {goal:.3f}")
    print(
        f"    ugtm: {their_time:,.0f} s extrapolated, {reached:.3f} after {iterations} iterations"
    )


def main():
    share_threads()
    for model in (arm.SOM(), arm.GTM()):
        seconds(model.fit, datasets.sheet(1000))  # load the compiled kernels
    quasars = datasets.quasars()
    inputs = {
        "sheet, 21 columns": (datasets.sheet(2_000_000), datasets.sheet(10_000, seed=1)),
        "sheet, 7 columns": (datasets.sheet(2_000_000, 7), datasets.sheet(10_000, 7, seed=1)),
        "SDSS quasars, 6 columns": datasets.split(quasars, 10_000),
    }
    for title, (rows, held_out) in inputs.items():
        print(title)
        compare_soms(rows, held_out, 32)
        compare_gtms(rows[:1_000_000], held_out)
    print("sheet, 21 columns, the default size")
    compare_soms(*inputs["sheet, 21 columns"], None)


if __name__ == "__main__":
    main()
