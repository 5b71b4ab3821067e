"""Calibration against the truth, outliers beside scikit-learn's, and the time of each answer.

python -m benchmarks.answers [calibration dc2 outliers speed] [--rows 10000000]
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor

import armillary as arm
from armillary.analysis.atlas import Atlas
from armillary.catalogue.projection import write_projection

COLOURS = [f"mag_{a} - mag_{b}" for a, b in zip("UBVRIJ", "BVRIJK", strict=True)]
EDGES = [0.1, 0.5, 0.7, 0.9, 1.2, 2]
GALAXIES = "class == 'galaxy'"
SPECTRA = GALAXIES + " and id % 100 < 33 / (1 + 10 ** (0.6 * (mag_I - 23.5)))"


def report(label, found):
    rows = found.gold[["redshift", "gold", "tomographic_bin"]].to_dataframe()
    truth = rows[rows.gold].groupby("tomographic_bin").redshift.mean()
    lines = {
        "bias": found.bins["mean"] - truth,
        "error": found.bins["error"],
        "unweighted": found.bins["unweighted_mean"] - truth,
    }
    print(f"\n{label}: {found.bins.reference_rows.sum():,} spectra, coverage {found.coverage:.2f}")
    print(pd.DataFrame(lines).T.round(4).to_string(header=False))


def stored(model, catalogue, path):
    write_projection(model.project(catalogue), path)
    return arm.open(path)


def calibration(folder, _):
    wide, deep = (arm.simulate(folder / f"{seed}.zarr", rows=10**6, seed=seed) for seed in (0, 1))
    som = arm.SOM(features=[*COLOURS, "mag_I"], where=GALAXIES, n_nodes=2500).fit(wide)
    both = stored(som, wide, folder / "wide.zarr"), stored(som, deep, folder / "deep.zarr")
    compare = partial(arm.compare, *both, "redshift", edges=EDGES, where=GALAXIES)
    cuts = {
        "biased to the bright": "",
        "and none with 1 < V − I < 1.5": " and abs(mag_V - mag_I - 1.25) > 0.25",
        "and none with 0.9 < z < 1.2": " and abs(redshift - 1.05) > 0.15",
    }
    for label, cut in cuts.items():
        report(label, compare(reference_where=SPECTRA + cut))


def dc2(*_):
    """Half of the galaxies stand for the survey, and the brighter of the rest for its spectra."""
    frame = pd.read_parquet(
        Path(os.environ["ARMILLARY_DATA"], "formats/parquet/dc2_training_9816.pq")
    )
    colours = [f"mag_{a}_lsst - mag_{b}_lsst" for a, b in zip("ugriz", "grizy", strict=True)]
    som = arm.SOM(
        features=[*colours, "mag_i_lsst"],
        errors="mag_?_lsst=mag_err_?_lsst",
        undetected="mag_?_lsst=99",
        limit="mag_?_lsst>mag_err_?_lsst",
        n_nodes=100,
    ).fit(frame)
    halves, lot = np.random.default_rng(0).random((2, len(frame)))
    has_spectrum = lot < 1 / (1 + 10 ** (0.6 * (frame["mag_i_lsst"] - 24.5)))
    both = som.project(frame[halves < 0.5]), som.project(frame[(halves >= 0.5) & has_spectrum])
    report("DC2", arm.compare(*both, "redshift", edges=EDGES))


def outliers(*_):
    """The share of oddities among as many top rows as there are oddities."""
    for seed in (1, 2, 3):
        sky = arm.simulate(rows=50_000, seed=seed).compute()
        som, is_odd = arm.SOM(grid=(8, 8)).fit(sky), (sky["oddity"] != "none").values
        scaled = som.measurements(sky).values
        filled, magnitudes = np.nan_to_num(scaled), som.scaling_.restore(scaled)[:, :7]
        colours = np.column_stack([np.diff(magnitudes), scaled[:, 14:]])
        whole = ~np.isnan(colours).any(1)
        scores = {"armillary": -arm.outliers(som.project(sky)).scored["strangeness"].values}
        for name, rows, used in ("", filled, slice(None)), (" on colours", colours[whole], whole):
            forest = IsolationForest(random_state=0).fit(rows).score_samples(rows)
            for peer, found in (
                ("forest", forest),
                ("LOF", LocalOutlierFactor().fit(rows).negative_outlier_factor_),
            ):
                scores[peer + name] = np.full(len(is_odd), np.inf)
                scores[peer + name][used] = found
        tops = {name: np.argsort(score)[: is_odd.sum()] for name, score in scores.items()}
        print(", ".join(f"{name} {is_odd[top].mean():.2f}" for name, top in tops.items()))


def timed(label, work):
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    print(
        f"{label}: {time.perf_counter() - wall:.3f} s, {time.process_time() - cpu:.3f} s of CPU",
        flush=True,
    )
    return result


def speed(folder, n_rows):
    names = ["id", "class", "redshift", "mag_*", "magerr_*"]
    sky = arm.ingest(arm.simulate(rows=n_rows), folder / "sky.zarr", columns=names)
    deep = arm.simulate(rows=10**6, seed=1).compute()
    som = arm.SOM(features=[*COLOURS, "mag_I"], n_nodes=1024).fit(deep)
    known = stored(som, arm.ingest(deep, folder / "z.zarr", where=SPECTRA), folder / "known.zarr")
    placed = timed("project", lambda: stored(som, sky, folder / "placed.zarr"))
    timed("summarize", lambda: arm.summarize(placed, ["redshift", "class"], bins=50))
    compare = partial(arm.compare, placed, known, "redshift", edges=EDGES)
    found = timed("compare", compare)
    timed(
        "its tables, and writing gold", lambda: write_projection(found.gold, folder / "gold.zarr")
    )
    timed("compare, tolerance=inf", lambda: compare(tolerance=np.inf))
    atlas = Atlas(placed)
    timed("look-alikes, first", lambda: arm.look_alikes(atlas, 0))
    timed("look-alikes, next", lambda: arm.look_alikes(atlas, 1))


def main():
    parts = {part.__name__: part for part in (calibration, dc2, outliers, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rows", type=int, default=10**7)
    arguments = parser.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), arguments.rows)


if __name__ == "__main__":
    main()
