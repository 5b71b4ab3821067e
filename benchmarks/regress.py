"""`MapRegressor` beside scikit-learn's default random forest: accuracy, coverage and speed.

Both are trained on the rows as observed. They then predict held-out rows as observed, with three
times their errors, and without one band. The forest gets the same features, with limits as values.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from astropy.table import Table
from benchmarks import datasets
from scipy.stats import median_abs_deviation, norm
from sklearn.datasets import load_diabetes, make_friedman2
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import KFold

import armillary as arm

NOISIER, TIMED_ROWS = 3, 100_000


class Case(NamedTuple):
    """A table with a `target`. Columns that have errors have them in `e_NAME`."""

    table: pd.DataFrame
    features: list[str]  # expressions that pandas reads too
    lacking: list[str]  # the columns to do without, one at a time
    options: dict
    is_redshift: bool = True


def photometry(bands, values, errors, target):
    names = [*bands, *(f"e_{band}" for band in bands), "target"]
    return pd.DataFrame(np.c_[values, errors, target].astype(float), columns=names)


def colours(bands, magnitude):
    return [*(f"{a} - {b}" for a, b in pairwise(bands)), magnitude]


def dc2():
    rows, bands = pd.read_parquet(datasets.public("formats/parquet/dc2_training_9816.pq")), "ugrizy"
    values, errors = (rows[[f"{kind}_{b}_lsst" for b in bands]] for kind in ("mag", "mag_err"))
    options = {"errors": "?=e_?", "undetected": "?=99", "limit": "?>e_?"}
    table = photometry(bands, values, errors, rows.redshift)
    return Case(table, colours(bands, "i"), ["u", "r"], options)


def quasars():
    rows = pd.read_csv(datasets.public("survey/sdss_dr5_quasars.tab.gz"), sep=r"\s+")
    values, errors = (rows[[f"{kind}{b}_mag" for b in "ugriz"]] for kind in ("", "sig_"))
    table = photometry("ugriz", values.replace(0, np.nan), errors, rows.z)
    return Case(table, colours("ugriz", "i"), ["u", "r"], {"errors": "?=e_?"})


def sdss():
    rows = Table.read(datasets.public("survey/galex_sdss_2mass.fits"))
    flux, ivar = (np.array(rows[name], float) for name in ("MODELFLUX", "MODELFLUX_IVAR"))
    flux = np.where((flux > 0) & (ivar > 0), flux, np.nan)
    values, errors = 22.5 - 2.5 * np.log10(flux), 1.0857 / (flux * np.sqrt(ivar))
    table = photometry("ugriz", values, errors, rows["Z"])
    return Case(table, colours("ugriz", "r"), ["u", "r"], {"errors": "?=e_?"})


def combo17():
    """Fluxes in 17 bands. The target is the survey's own photometric redshift."""
    rows = pd.read_csv(datasets.public("survey/combo17_cdfs.csv"), low_memory=False)
    bands = list(rows.loc[:, "W462FE":].columns[::2])
    table = photometry(bands, rows[bands], rows[[f"e.{band}" for band in bands]], rows.Mcz)
    options = {"errors": {band: f"e_{band}" for band in bands}, "transforms": "asinh"}
    return Case(table, bands, ["UFS"], options)


def plain(X, y):
    table = pd.DataFrame(X).add_prefix("x")
    return Case(table.assign(target=y), list(table), ["x2"], {}, is_redshift=False)


CASES = {
    "dc2": dc2,
    "quasars": quasars,
    "sdss": sdss,
    "combo17": combo17,
    "diabetes": lambda: plain(*load_diabetes(return_X_y=True)),
    "friedman2": lambda: plain(*make_friedman2(5000, noise=50, random_state=0)),
}


def without(case, band):
    """The case as if that band had never been observed: its neighbours make a new colour."""
    if " - " not in case.features[0]:
        return case._replace(features=[name for name in case.features if name != band])
    bands = [name for name in measured(case.table) if name != band]
    return case._replace(features=colours(bands, "i"))


def forest_features(case, table):
    limits = {b: table[b].mask(table[b] == 99, table[f"e_{b}"]) for b in measured(table)}
    return np.column_stack([table.assign(**limits).eval(text) for text in case.features])


def measured(table):
    return [name for name in table if f"e_{name}" in table]


def noisier(table, rng):
    table = table.copy()
    for band in measured(table):
        seen = table[band] != 99
        errors = table.loc[seen, f"e_{band}"]
        table.loc[seen, band] += rng.normal(size=len(errors)) * errors * (NOISIER**2 - 1) ** 0.5
        table.loc[seen, f"e_{band}"] *= NOISIER
    return table


def crps(draws, truth):
    """E|X − y| − E|X − X′| / 2 of (row, draw) samples, without the bias of a draw with itself."""
    draws, n = np.sort(draws), draws.shape[1]
    spread = draws @ (2 * np.arange(n) - n + 1) / (n * (n - 1))
    return abs(draws - truth[:, None]).mean(1) - spread


def of_regressor(model, table, rng):
    found = model.project(table, force=True)
    weights, means, widths = (found[f"pdf_{n}"].values for n in ("weights", "means", "widths"))
    picks = (rng.random((len(table), 100, 1)) > weights.cumsum(1)[:, None, :-1]).sum(2)
    draws = rng.normal(*(np.take_along_axis(part, picks, 1) for part in (means, widths)))
    pit = (weights * norm.cdf(table.target.values[:, None], means, widths)).sum(1)
    return found.predicted.values, crps(draws, table.target.values), pit


def of_forest(forest, X, truth):
    trees = np.column_stack([tree.predict(X.astype(np.float32)) for tree in forest.estimators_])
    return trees.mean(1), crps(trees, truth), (trees < truth[:, None]).mean(1)


def figures(case, truth, predicted, scores, pit):
    residuals = (predicted - truth) / (1 + truth if case.is_redshift else 1)
    found = {"σ_NMAD": median_abs_deviation(residuals, scale="normal")}
    if case.is_redshift:
        found["outliers %"] = 100 * np.mean(abs(residuals) > 0.15)
    else:
        found["RMS"] = np.sqrt(np.mean(residuals**2))
    inside = {f"in {level}%": 100 * np.mean(abs(200 * pit - 100) <= level) for level in (68, 95)}
    return found | {"CRPS": scores.mean()} | inside


def cpu_seconds(work, *arguments):
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


def compare(name, n_folds, refits):
    case, rng, results = CASES[name](), np.random.default_rng(0), defaultdict(list)
    residuals = "redshift" if case.is_redshift else "plain"
    model = arm.MapRegressor(features=case.features, residuals=residuals, **case.options)
    forest = RandomForestRegressor(random_state=0, n_jobs=-1)
    for rows in list(KFold(5, shuffle=True, random_state=0).split(case.table))[:n_folds]:
        train, test = (case.table.iloc[part] for part in rows)
        truth = test.target.values
        fits = (
            cpu_seconds(model.fit, train, "target"),
            cpu_seconds(forest.fit, forest_features(case, train), train.target),
        )
        trials = {"as observed": test}
        trials |= {f"errors × {NOISIER}": noisier(test, rng)} if measured(test) else {}
        trials |= {f"without {band}": test.assign(**{band: np.nan}) for band in case.lacking}
        for trial, table in trials.items():
            results[trial, "regressor"].append((truth, *of_regressor(model, table, rng)))
            X = forest_features(case, table)
            results[trial, "forest"].append((truth, *of_forest(forest, X, truth)))
        for band in case.lacking if refits else ():
            other, rest = RandomForestRegressor(random_state=0, n_jobs=-1), without(case, band)
            other.fit(forest_features(rest, train), train.target)
            found = of_forest(other, forest_features(rest, test), truth)
            results[f"without {band}", "forest, refitted"].append((truth, *found))
    lines = {key: figures(case, *np.concatenate(parts, 1)) for key, parts in results.items()}
    print(f"\n{name}: {len(case.table):,} rows, {n_folds} of 5 folds")
    print(pd.DataFrame(lines).T.sort_index().to_string(float_format="{:.4g}".format))
    many = test.sample(TIMED_ROWS, replace=True, random_state=0)
    X = forest_features(case, many)
    works = (model.predict, many), (model.project, many), (forest.set_params(n_jobs=1).predict, X)
    ours, whole, theirs = (1e6 * min(cpu_seconds(*w) for _ in "12") / len(X) for w in works)
    print(f"CPU for a fit: {fits[0]:.1f} s with its cross-validation, the forest {fits[1]:.1f} s")
    print(
        f"CPU for a row: predict {ours:.2f} µs ({theirs / ours:.1f}× the forest's rate), project "
        f"{whole:.2f} µs ({theirs / whole:.1f}×), the forest {theirs:.1f} µs",
        flush=True,
    )


def memory(sizes):
    """`armillary project` from a simulated store to a store."""
    with tempfile.TemporaryDirectory() as folder:
        arm.MapRegressor().fit(arm.simulate(rows=20_000), "redshift").save(f"{folder}/model.zarr")
        for size in sizes:
            for words in (
                f"simulate --rows {size} -o sky.zarr",
                "project model.zarr sky.zarr -o predicted.zarr",
            ):
                command = [sys.executable, "-m", "armillary", *words.split(), "--overwrite"]
                began = time.perf_counter()
                with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
                    _, status, usage = os.wait4(process.pid, 0)
                assert not status
            seconds = time.perf_counter() - began
            print(
                f"{size:,} rows: {seconds:.1f} s, peak {usage.ru_maxrss / 1e6:.2f} GB", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--folds", type=int, default=5, help="how many of the five folds to run")
    parser.add_argument("--refit", action="store_true", help="also refit forests without the band")
    parser.add_argument("--memory", type=int, nargs="+", metavar="ROWS", help="only project stores")
    options = parser.parse_args()
    if options.memory:
        return memory(options.memory)
    for name in options.cases or CASES:
        compare(name, options.folds, options.refit)


if __name__ == "__main__":
    main()
