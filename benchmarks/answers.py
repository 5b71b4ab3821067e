"""Calibration against the truth, outliers beside scikit-learn's, and the time of each answer.

python -m benchmarks.answers [speed widths] [--rows 10000000]     the timings, which are the default
python -m benchmarks.answers calibration dc2 outliers             the accuracies
"""

import argparse
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarks import datasets
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors

import armillary as arm
from armillary.analysis.similarity import nearest
from armillary.views.data.atlas import Atlas

COLOURS = [f"mag_{a} - mag_{b}" for a, b in zip("UBVRIJ", "BVRIJK", strict=True)]
EDGES = [0.1, 0.5, 0.7, 0.9, 1.2, 2]
GALAXIES = "class == 'galaxy'"
BRIGHT = "{lot} < 33 / (1 + 10 ** (0.6 * (mag_I - 23.5)))"
SPECTRA = f"{GALAXIES} and {BRIGHT.format(lot='id % 100')}"
COLUMNS = ["id", "class", "redshift", "mag_*", "magerr_*"]
SPLITS, FOREST_ROWS = 200, 200_000


def misses(found):
    """For each bin, the estimates less the true mean of the gold rows, and their errors."""
    rows = found.gold[["redshift", "gold", "tomographic_bin"]].to_dataframe()
    truth = rows[rows.gold].groupby("tomographic_bin").redshift.mean()
    means = found.bins[["unweighted_mean", "mean", "adjusted_mean"]].sub(truth, axis=0)
    return means.join(found.bins[["error", "adjusted_error"]])


def stored(model, catalogue, path):
    arm.write_projection(model.project(catalogue), path)
    return arm.open(path)


def calibration(folder, _):
    """Three pairs of fields, and from each, three samples of spectra that share no galaxy."""
    samples = {
        "drawn fairly": "{lot} < 12",
        "mostly bright": BRIGHT,
        "and none with 1 < V − I < 1.5": BRIGHT + " and abs(mag_V - mag_I - 1.25) > 0.25",
        "and none with 0.9 < z < 1.2": BRIGHT + " and abs(redshift - 1.05) > 0.15",
    }
    runs = {label: [] for label in samples}
    for seed in 0, 2, 4:
        skies = [arm.simulate(rows=10**6, seed=seed + field) for field in (0, 1)]
        wide, deep = (
            arm.ingest(sky, folder / f"{seed}-{field}.zarr", columns=COLUMNS, where=GALAXIES)
            for field, sky in enumerate(skies)
        )
        som = arm.SOM(features=[*COLOURS, "mag_I"], n_nodes=2500).fit(wide)
        both = [som.project(galaxies).compute() for galaxies in (wide, deep)]
        for (label, condition), shift in product(samples.items(), (0, 33, 66)):
            spectra = condition.format(lot=f"(id + {shift}) % 100")
            found = arm.compare(*both, "redshift", edges=EDGES, reference_where=spectra)
            runs[label].append((misses(found), found.coverage, found.bins.reference_rows.sum()))
    for label, lines in runs.items():
        tables, coverages, counts = zip(*lines, strict=True)
        print(f"\n{label}: {np.mean(counts):,.0f} spectra, coverage {np.mean(coverages):.2f}")
        print_misses(tables)


def print_misses(tables):
    table = pd.concat(tables)
    means = table[["unweighted_mean", "mean", "adjusted_mean"]]
    lines = {
        "average": table.groupby(level=0).mean().T,
        "scatter": means.groupby(level=0).std().T,
        "worst": means.abs().groupby(level=0).max().T,
    }
    print(pd.concat(lines).round(4).to_string(header=False))
    print(f"Misses over 0.01, of {len(means)}:", (means.abs() > 0.01).sum().to_dict())


def dc2(*_):
    """Half of the galaxies stand for the survey, and the brighter of the rest for its spectra."""
    frame = pd.read_parquet(datasets.public("formats/parquet/dc2_training_9816.pq"))
    colours = [f"mag_{a}_lsst - mag_{b}_lsst" for a, b in zip("ugriz", "grizy", strict=True)]
    som = arm.SOM(
        features=[*colours, "mag_i_lsst"],
        errors="mag_?_lsst=mag_err_?_lsst",
        undetected="mag_?_lsst=99",
        limit="mag_?_lsst>mag_err_?_lsst",
        n_nodes=100,
    ).fit(frame)
    placed, tables, coverages = som.project(frame), [], []
    for seed in range(SPLITS):
        halves, lot = np.random.default_rng(seed).random((2, len(frame)))
        has_spectrum = lot < 1 / (1 + 10 ** (0.6 * (frame["mag_i_lsst"].to_numpy() - 24.5)))
        both = placed.isel(row=halves < 0.5), placed.isel(row=(halves >= 0.5) & has_spectrum)
        found = arm.compare(*both, "redshift", edges=EDGES, n_bootstrap=50)
        tables.append(misses(found))
        coverages.append(found.coverage)
    print(f"\nDC2 in {SPLITS} splits, coverage {np.mean(coverages):.2f}")
    print_misses(tables)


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
            lof = LocalOutlierFactor().fit(rows).negative_outlier_factor_
            for peer, found in ("forest", forest(rows)), ("LOF", lof):
                scores[peer + name] = np.full(len(is_odd), np.inf)
                scores[peer + name][used] = found
        tops = {name: np.argsort(score)[: is_odd.sum()] for name, score in scores.items()}
        print(", ".join(f"{name} {is_odd[top].mean():.2f}" for name, top in tops.items()))


def forest(rows):
    return IsolationForest(random_state=0).fit(rows).score_samples(rows)


def neighbours(rows):
    return NearestNeighbors(algorithm="brute").fit(rows).kneighbors(rows[:1], 11)


def grouped(frame, columns):
    groups = frame.groupby("node")[columns]
    return groups.count(), groups.mean(), groups.std(), groups.quantile([0.16, 0.5, 0.84])


def race(label, ours, peer=None, repeats=1, peer_factor=1):
    """The least CPU time of some runs."""

    def seconds(work):
        start = time.process_time()
        work()
        return time.process_time() - start

    own = min(seconds(ours) for _ in range(repeats))
    theirs = peer and min(seconds(peer) for _ in range(repeats)) * peer_factor
    beside = f"{theirs:9.3f} {theirs / own:7.1f}×" if peer else ""
    print(f"{label:52} {own:9.3f} {beside}", flush=True)


def speed(folder, n_rows):
    """Pandas reads its columns from the same store. scikit-learn starts from rows in memory."""
    sky = arm.ingest(arm.simulate(rows=n_rows), folder / "sky.zarr", columns=COLUMNS)
    deep = arm.simulate(rows=min(n_rows, 10**6), seed=1).compute()
    som = arm.SOM(features=[*COLOURS, "mag_I"], n_nodes=1024).fit(deep)
    known = stored(som, arm.ingest(deep, folder / "z.zarr", where=SPECTRA), folder / "known.zarr")
    arm.summarize(known, "redshift", bins=2), arm.outliers(known), arm.compare(known, known)
    path = folder / "placed.zarr"
    print(f"\n{f'{n_rows:,} stored rows, 7 features':52} {'CPU s':>9} {'peer':>9}")
    race("project", lambda: stored(som, sky, path))
    placed = arm.open(path)

    def read(*names):
        return placed[["node", *names]].to_dataframe()

    rows = np.nan_to_num(som.measurements(sky).values).astype(np.float32)
    summarize = partial(arm.summarize, placed)
    race(
        "summarize a number",
        lambda: summarize("redshift"),
        lambda: grouped(read("redshift"), "redshift"),
    )
    race("summarize text", lambda: summarize("class"), lambda: read("class").value_counts())
    compare = partial(arm.compare, placed, known, "redshift", edges=EDGES)
    race("compare", lambda: compare().bins)
    race("compare, and write gold", lambda: arm.write_projection(compare().gold, folder / "g.zarr"))
    race("compare, tolerance=inf", lambda: compare(tolerance=np.inf).bins)
    race(
        "crosstab",
        lambda: arm.crosstab(placed, placed),
        lambda: read().groupby(["node", "node"]).size(),
    )
    some = rows[:: n_rows // FOREST_ROWS + 1]
    strangest = lambda: arm.outliers(placed).strangest()  # noqa: E731
    race("outliers (the peer's, scaled up)", strangest, lambda: forest(some), 1, n_rows / len(some))
    race("look_alikes, building the index", lambda: arm.look_alikes(path, 0))
    race("look_alikes, from the path", lambda: arm.look_alikes(path, 1), lambda: neighbours(rows))
    atlas = Atlas(placed)
    counts = [
        nearest(atlas.projection, row, 11).n_compared for row in range(0, n_rows, n_rows // 50)
    ]
    print(
        f"rows compared: median {np.median(counts) / n_rows:.3%}, most {max(counts) / n_rows:.2%}"
    )


def widths(*_):
    """Of a DataFrame in memory, on both sides."""
    print(f"\n{'rows × features':52} {'CPU s':>9} {'peer':>9}")
    for shape in (1000, 4), (1000, 200), (1000, 2000), (200_000, 4), (50_000, 200):
        rng = np.random.default_rng(0)
        rows = rng.normal(size=(shape[0], 3)) @ rng.normal(size=(3, shape[1]))
        frame = pd.DataFrame(rng.normal(rows, 0.3).astype(np.float32)).add_prefix("x")
        at_width(frame, arm.SOM(grid=(16, 16), max_iter=2).fit(frame[:1000]).project(frame))


def at_width(frame, placed):
    names, size = list(frame), "{:,} × {:,}".format(*frame.shape)
    table = pd.concat([frame, pd.DataFrame({"node": placed["node"].values})], axis=1)
    run = partial(race, repeats=2)
    run(
        f"{size}: summarize all", lambda: arm.summarize(placed, "x*"), lambda: grouped(table, names)
    )
    run(f"{size}: look_alikes", lambda: arm.look_alikes(placed, 0), lambda: neighbours(frame))
    run(f"{size}: outliers", lambda: arm.outliers(placed).strangest(), lambda: forest(frame))


def main():
    parts = {part.__name__: part for part in (calibration, dc2, outliers, speed, widths)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "widths"])
    parser.add_argument("--rows", type=int, default=10**7)
    arguments = parser.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), arguments.rows)


if __name__ == "__main__":
    main()
