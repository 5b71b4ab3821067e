"""Every method of maps of 1,024 nodes, on small, large, wide and awkward tables.

A cell holds our seconds, then the peer's and the ratio. A SOM and its peer, fastersom, run their
default schedule. A GTM or PPS and its peer, ugtm, run 20 iterations; the peer for the density is
scikit-learn's `GaussianMixture`. A peer gets only so many rows as it can hold, and its time is
scaled up to all. The peers take no gaps, so they get zeros.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarks import datasets, peers
from benchmarks.passes import seconds, share_threads

import armillary as arm

SOM_PEER_ROWS, SOM_PEER_VALUES = 100_000, 2_000_000
GTM_PEER_ROWS, GTM_PEER_VALUES = 1000, 400_000
FEW_VALUES = 300_000  # a run on fewer is repeated, and the best counts


def yeast():
    table = pd.read_csv(datasets.public("expression/spellman_cell_cycle.tsv"), sep="\t")
    return table.iloc[:, 1:].dropna(how="all").to_numpy(np.float32)


def cells():
    table = pd.read_csv(datasets.public("expression/pbmc3k_pca50.csv"))
    return table.filter(like="PC_").to_numpy()


def long_sheet():
    return np.concatenate([datasets.sheet(1_000_000, seed=seed) for seed in range(10)])


CASES = {
    **{f"small sheet {n}": partial(datasets.sheet, 1000, n) for n in (4, 21, 200, 2000)},
    **{f"small noise {n}": partial(datasets.noise, 1000, n) for n in (21, 2000)},
    "small sheet 3000": partial(datasets.sheet, 800, 3000),
    "real quasars": datasets.quasars,
    "real yeast": yeast,
    "real cells": cells,
    "wide sheet 200": partial(datasets.sheet, 50_000, 200),
    "wide noise 200": partial(datasets.noise, 20_000, 200),
    "wide sheet 2000": partial(datasets.sheet, 5000, 2000),
    "large sheet 4": partial(datasets.sheet, 1_000_000, 4),
    "large float64": lambda: datasets.sheet(1_000_000).astype(float),
    "large noise 21": partial(datasets.noise, 1_000_000),
    "huge sheet 21": long_sheet,
}


def best(work, rows, *arguments, **options):
    return seconds(work, *arguments, repeats=3 if rows.size < FEW_VALUES else 1, **options)


def our_times(model, rows):
    times = {"fit": best(model.fit, rows, rows)}
    for name in ("transform", "predict", "score_samples", "project"):
        times[name] = best(getattr(model, name), rows, rows)
    # These give float64 tables, for which a million rows will do.
    some, gain = rows[:1_000_000], max(len(rows) / 1_000_000, 1)
    times["impute"] = gain * best(model.impute, rows, datasets.with_gaps(some, 0.1))
    times["inverse_transform"] = gain * best(model.inverse_transform, rows, model.transform(some))
    if hasattr(model, "sample"):
        times["sample"] = gain * best(model.sample, rows, len(some))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "map.zarr")
        times["save"] = seconds(model.save, path, overwrite=True, repeats=1)
        times["load"] = seconds(arm.load, path, repeats=1)
    return times


def som_peer_times(rows):
    some = np.nan_to_num(rows[: min(SOM_PEER_VALUES // rows.shape[1], SOM_PEER_ROWS)])
    fitted = []
    fit = best(lambda: fitted.append(peers.fastersom(some, 32)), some)
    search = best(fitted[0].predict, some, some, return_distance=True)
    times = dict.fromkeys(("transform", "predict", "score_samples", "project"), search)
    return {name: took * len(rows) / len(some) for name, took in (times | {"fit": fit}).items()}


def gtm_peer_times(rows):
    """The fit is that of one iteration."""
    from ugtm import ugtm_gtm

    few = np.nan_to_num(rows[: min(GTM_PEER_ROWS, GTM_PEER_VALUES // rows.shape[1])].astype(float))
    start = peers.ugtm_start(few)
    fitted = peers.ugtm(few, start, 1)
    mixture = peers.gaussian_mixture(fitted.matY.T, fitted.betaInv)
    placing = seconds(ugtm_gtm.projection, fitted, few, repeats=1)
    times = {
        "fit": seconds(peers.ugtm, few, start, 2, repeats=1) / 3,  # it has a last E-step
        "transform": placing,
        "project": placing,
    }
    some = np.nan_to_num(rows[: 5 * GTM_PEER_ROWS].astype(float))
    n_drawn = min(len(rows), SOM_PEER_VALUES // rows.shape[1])
    return {
        **{name: took * len(rows) / len(few) for name, took in times.items()},
        "predict": seconds(mixture.predict, some) * len(rows) / len(some),
        "score_samples": seconds(mixture.score_samples, some) * len(rows) / len(some),
        "sample": seconds(mixture.sample, n_drawn) * len(rows) / n_drawn,
    }


def cell(ours, theirs):
    return f"{ours:.2g}" if theirs is None else f"{ours:.2g} | {theirs:.2g} = {theirs / ours:.1f}x"


def compare_som_fits(title, rows):
    """Both are judged in the units that the peer is given, so ours is not scaled."""
    rows = rows[:SOM_PEER_ROWS]
    filled, som, fitted = np.nan_to_num(rows), arm.SOM(grid=(32, 32), scale="none"), []
    ours = seconds(som.fit, rows, repeats=3)
    theirs = seconds(lambda: fitted.append(peers.fastersom(filled, 32)), repeats=3)
    errors = (peers.som_errors(filled[:2000], at, 32) for at in (som.nodes_, fitted[0].weights_))
    quality = "QE {0[0]:.4g} | {1[0]:.4g}, TE {0[1]:.3f} | {1[1]:.3f}".format(*errors)
    print(f"{title}: {cell(ours, theirs)}, {quality}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[""], help="their names, or parts of those")
    parser.add_argument("--som-fit", action="store_true", help="only the SOM's fit and its errors")
    given = parser.parse_args()
    cases = {title: CASES[title] for title in CASES if any(word in title for word in given.cases)}
    share_threads()
    if given.som_fit:
        for title, make in cases.items():
            compare_som_fits(title, make())
        return
    for model in (arm.SOM(), arm.GTM(max_iter=2)):
        our_times(model, datasets.sheet(100))  # load the compiled kernels
    for title, make in cases.items():
        rows, table = make(), {}
        of_som, of_gtm = som_peer_times(rows), gtm_peer_times(rows)
        for model in (arm.SOM(grid=(32, 32)), arm.GTM(max_iter=20), arm.PPS(max_iter=20)):
            ours = our_times(model, rows)
            is_som = isinstance(model, arm.SOM)
            theirs = of_som if is_som else of_gtm | {"fit": of_gtm["fit"] * model.n_iter_}
            cells = {name: cell(took, theirs.get(name)) for name, took in ours.items()}
            table[type(model).__name__] = cells
        print(f"\n{title}: {len(rows):,} x {rows.shape[1]:,} {rows.dtype}")
        print(pd.DataFrame(table).fillna("").to_string(), flush=True)


if __name__ == "__main__":
    main()
