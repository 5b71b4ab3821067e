"""The models other than maps, on small, large, wide and awkward tables, beside their peers.

python -m benchmarks.model_corners [--cpu] [MODEL...] [WORD OF A CASE...]

A cell holds our seconds, the peer's, and how many times faster we are. A peer that cannot hold a
table gets its first rows, and its time is scaled up in proportion, which flatters it; such a cell
is marked ~. Only PCA meets every table unless cases are named, as in `isomap huge`.
With --cpu, all runs on one thread and is timed by the processor's clock.
"""

import logging
import sys
import time
import warnings
from functools import partial

import dask
import numpy as np
import pandas as pd
from benchmarks import datasets
from benchmarks.passes import share_threads
from sklearn import decomposition, manifold, mixture, neighbors, neural_network
from threadpoolctl import threadpool_limits

import armillary as arm

CLOCK = time.process_time if "--cpu" in sys.argv else time.perf_counter
LEAST_SECONDS = 0.5  # quicker work is repeated, and the best run counts


def tiled(make, n_rows, n_features):
    """Making rows takes longer than most work on them, so long tables repeat a part."""
    rows = make(min(n_rows, 250_000), n_features)
    return np.tile(rows, (n_rows // len(rows), 1))


def cells():
    table = pd.read_csv(datasets.public("expression/pbmc3k_pca50.csv"))
    return table.filter(like="PC_").to_numpy()


sheet, noise = partial(tiled, datasets.sheet), partial(tiled, datasets.noise)
CASES = {
    **{f"small 1k x {n}": partial(sheet, 1000, n) for n in (4, 21, 200, 2000)},
    "small noise 1k x 2000": partial(noise, 1000, 2000),
    "real quasars": datasets.quasars,
    "real cells": cells,
    "wide 200k x 200": partial(sheet, 200_000, 200),
    "wide 20k x 2000": partial(sheet, 20_000, 2000),
    "long 100k x 21": partial(sheet, 100_000, 21),
    "large 1M x 21": partial(sheet, 1_000_000, 21),
    "large noise 1M x 21": partial(noise, 1_000_000, 21),
    "huge 10M x 4": partial(sheet, 10_000_000, 4),
    "huge 10M x 21": partial(sheet, 10_000_000, 21),
    "huge float64 5M x 21": lambda: sheet(5_000_000, 21).astype(float),
}


def seconds(work, rows):
    times = []
    while sum(times) < LEAST_SECONDS and len(times) < 5:
        began = CLOCK()
        work(rows)
        times.append(CLOCK() - began)
    return min(times)


def cell(name, ours, theirs, rows, most=None):
    """The peer gets at most so many rows."""
    mine, share = seconds(ours, rows), len(rows[:most]) / len(rows)
    if theirs is None:
        return f"{name} {mine:.3g}"
    peer = seconds(theirs, rows[:most]) / share
    return f"{name} {mine:.3g} / {'~' * (share < 1)}{peer:.3g} = {peer / mine:.3g}x"


def both(model, peer, rows, *methods, most=None):
    return [cell(name, getattr(model, name), getattr(peer, name), rows, most) for name in methods]


def pca(rows):
    """scikit-learn's PCA."""
    model, peer = arm.PCA(3), decomposition.PCA(3)
    yield from both(model, peer, rows, "fit", "transform", "score_samples")
    yield from both(model, peer, model.transform(rows), "inverse_transform")


def ppca(rows):
    """30% missing. ppca-rs, for as many iterations as we took."""
    import ppca_rs

    rows, model, most = datasets.with_gaps(rows), arm.PPCA(3), 100_000 // rows.shape[1]

    def given(some):
        return ppca_rs.Dataset(some.astype(float))

    def train(some):
        trainer = ppca_rs.PPCATrainer(given(some))
        train.model = trainer.train(state_size=3, n_iters=model.n_iter_, quiet=True)

    yield cell("fit", model.fit, train, rows, most)
    yield cell("transform", model.transform, lambda x: train.model.infer(given(x)), rows, most)
    yield cell("impute", model.impute, lambda x: train.model.extrapolate(given(x)), rows, most)


def mppca(rows):
    """8 subspaces. scikit-learn's GaussianMixture of 8 full covariances."""
    peer = mixture.GaussianMixture(8, tol=1e-4, random_state=0)
    yield from both(arm.MixturePPCA(n_subspaces=8), peer, rows, "fit", "predict", most=20_000)


def reduced(rows):
    """A SOM of 20 components. It has no peer."""
    model = arm.Reduced(arm.PCA(20), arm.SOM(n_nodes=1024))
    yield from (cell(name, getattr(model, name), None, rows) for name in ("fit", "predict"))


def isomap(rows):
    """scikit-learn's, with a graph of at most 2,000 rows against our 20,000."""
    model, peer = arm.Isomap(bridge=True), manifold.Isomap(n_neighbors=10)
    yield from both(model, peer, rows, "fit", "transform", most=2000)


def autoencoder(rows):
    """scikit-learn's MLP of the same widths, for as many batches. It must run both halves."""
    model = arm.Autoencoder(max_iter=5, n_init=1)
    units = min(max(2 * rows.shape[1], 16), 256)
    peer = neural_network.MLPRegressor(
        hidden_layer_sizes=(units, 2, units), activation="tanh", batch_size=256, max_iter=1
    )
    shown = np.resize(np.arange(len(rows)), 5 * 100 * 256)
    yield cell("fit", model.fit, lambda x: peer.fit(some := x[shown], some), rows)
    yield cell("score_samples", model.score_samples, peer.predict, rows)


def classifier(rows, kind=arm.PPSClassifier):
    """Three classes. 5-NN, among as many rows as our sample; its fit only stores them."""
    labels = np.digitize(rows[:, 0] + rows[:, 1], np.quantile(rows[:, :2].sum(1), [0.3, 0.7]))
    model, peer = kind(), neighbors.KNeighborsClassifier().fit(rows[:102_400], labels[:102_400])
    yield cell("fit", lambda x: model.fit(x, labels), None, rows)
    yield cell("predict_proba", model.predict_proba, peer.predict_proba, rows, 2000)


def committee(rows):
    """The same, with ten surfaces for each class."""
    return classifier(rows, arm.PPSCommittee)


def hierarchy(rows):
    """Two levels of GTM. It has no peer."""
    model = arm.Hierarchy()
    yield from (cell(name, getattr(model, name), None, rows) for name in ("fit", "predict"))


def diagnose(rows):
    """Twelve grids and both scores, beside scikit-learn's trustworthiness on our samples alone."""

    def trustworthiness(given):
        for start in range(0, min(len(given), 25_000), 5000):
            some = given[start : start + 5000]
            manifold.trustworthiness(some, some[:, :2], n_neighbors=10)

    yield cell("all", lambda x: arm.diagnose(x, x[:, :2]), trustworthiness, rows)


FEW = ("1k x 21", "quasars", "long")
MODELS = {
    pca: ("",),
    ppca: ("1k x 4", "1k x 2", "real", "large 1M"),
    mppca: (*FEW, "1k x 200 "),
    reduced: ("20k x 2000",),
    isomap: (*FEW, "1k x 4", "1k x 200", "cells"),
    autoencoder: (*FEW, "1k x 4", "cells"),
    classifier: (*FEW, "cells"),
    committee: ("1k x 21", "cells"),
    hierarchy: ("1k x 21", "cells"),
    diagnose: ("1k x 21", "cells", "long"),
}


def main():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    share_threads()
    if "--cpu" in sys.argv:
        threadpool_limits(1)
        dask.config.set(num_workers=1)
    names = {model.__name__ for model in MODELS}
    chosen, words = names & {*sys.argv} or names, {*sys.argv[1:]} - names - {"--cpu"}
    for model, usual in MODELS.items():
        if model.__name__ not in chosen:
            continue
        print(f"{model.__name__}: {model.__doc__}")
        list(model(sheet(200, 21)))  # it compiles the kernels
        for case, make in CASES.items():
            if any(word in f"{case} " for word in words or usual):
                print(f"  {case:22}", " | ".join(model(make())), flush=True)


if __name__ == "__main__":
    main()
