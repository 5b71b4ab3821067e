"""How true each model's picture is, beside UMAP's and t-SNE's, and how fast the embedding is.

Arguments choose among the parts: quality, lattice, costs, speed. Any others choose tables.
"""

import logging
import sys
import time
import warnings
from functools import partial

import anndata
import flowio
import numpy as np
import pandas as pd
from benchmarks import datasets
from benchmarks.clustering import spleen
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from sklearn.preprocessing import scale

import armillary as arm

SAMPLE_ROWS, DISTANCE_ROWS, NEIGHBORS = 5000, 1000, 15
MAX_TSNE_ROWS = 10_000
MODELS = arm.NeighborEmbedding, arm.SOM, arm.GTM, arm.PPS


def sdss():
    table = pd.read_csv(datasets.public("survey/sdss_dr14_star_galaxy_qso.csv"))
    return scale(np.c_[-np.diff(table[list("ugriz")]), table["r"]]), table["class"]


def quasars():
    table = pd.read_csv(datasets.public("survey/sdss_dr5_quasars.tab.gz"), sep=r"\s+")
    bands = [f"{band}_mag" for band in "ugriz"]
    table = table[(table[bands] > 0).all(axis=1)]
    return scale(np.c_[-np.diff(table[bands]), table["i_mag"]]), pd.qcut(table["z"], 8, False)


def atlas():
    table = pd.read_parquet(datasets.public("survey/vst_atlas_wise_classes.parquet"))
    return scale(table.drop(columns="class")), table["class"]


def pbmc3k():
    table = pd.read_csv(datasets.public("expression/pbmc3k_pca50.csv"))
    return table.filter(like="PC_").to_numpy()[:, :9], table["cluster"]


def raw_counts(name):
    cells = anndata.read_h5ad(datasets.public(f"expression/{name}.h5ad"))
    pca = arm.PCA(n_components=50, normalize=True, transforms="log1p", min_cells=3)
    return pca.fit_transform(cells), cells.obs["label"]


def samusik():
    table = pd.read_csv(datasets.public("cytometry/samusik_2000.csv"))
    return table.drop(columns="label"), table["label"]


def bodenmiller():
    """The label says whether the sample was stimulated."""
    rows, labels = [], []
    for path in sorted(datasets.public("cytometry/bodenmiller").glob("*.fcs")):
        file = flowio.FlowData(str(path))
        rows.append(np.reshape(file.events, (-1, file.channel_count)).astype(float))
        labels += ["BCRXL" in path.name] * len(rows[-1])
    return np.arcsinh(np.vstack(rows) / 5), labels


def simulator():
    """Only complete rows, since the peers take no others."""
    sky = arm.simulate(rows=30_000).compute()
    fluxes = [sky[f"flux_{band}"] / np.nanmedian(sky[f"fluxerr_{band}"]) for band in "UBVRIJK"]
    bands = np.arcsinh(np.stack(fluxes, 1))
    rows = np.c_[np.diff(bands), bands[:, 4], np.log(sky["kron_I"])]
    complete = np.isfinite(rows).all(1)
    return scale(rows[complete]), sky["group"].values[complete]


TABLES = {  # the defaults were chosen on the first five
    "digits": partial(load_digits, return_X_y=True),
    "sdss": sdss,
    "quasars": quasars,
    "pbmc3k-raw": partial(raw_counts, "pbmc3k_raw"),
    "spleen": spleen,
    "pbmc3k": pbmc3k,
    "atlas": atlas,
    "sorted-pbmc": partial(raw_counts, "pbmc_facs_raw"),
    "samusik": samusik,
    "bodenmiller": bodenmiller,
    "simulator": simulator,
}


def load(name):
    """Rows in float32, and labels that count from 0, with −1 for none."""
    rows, labels = TABLES[name]()
    return np.asarray(rows, np.float32), pd.factorize(np.asarray(labels, object), sort=True)[0]


def neighbors(points):
    jitter = np.random.default_rng(1).normal(0, 1e-7 * points.std(), points.shape)  # breaks ties
    return NearestNeighbors(n_neighbors=NEIGHBORS).fit(points + jitter).kneighbors()[1]


def judged(rows, labels, places):
    """Recall of neighbours, 5-NN accuracy and the rank correlation of distances, in a sample."""
    sample = np.sort(np.random.default_rng(0).permutation(len(rows))[:SAMPLE_ROWS])
    rows, labels, places = rows[sample], labels[sample], np.asarray(places)[sample]
    recall = (neighbors(rows)[:, :, None] == neighbors(places)[:, None]).any(2).mean()
    known, folds = labels >= 0, StratifiedKFold(5, shuffle=True, random_state=0)
    accuracy = cross_val_score(KNeighborsClassifier(5), places[known], labels[known], cv=folds)
    few = np.random.default_rng(2).permutation(len(rows))[:DISTANCE_ROWS]
    arrangement = spearmanr(pdist(rows[few]), pdist(places[few]))[0]
    return f"recall {recall:.3f}, accuracy {accuracy.mean():.3f}, arrangement {arrangement:.3f}"


def quality(names):
    from openTSNE import TSNE
    from umap import UMAP

    for name in names or TABLES:
        rows, labels = load(name)
        models = {model.__name__: model(scale="none", missing="none") for model in MODELS}
        models |= {"UMAP": UMAP(), "UMAP, newer": UMAP(compatibility_layout=False)}
        print(f"\n{name}: {len(rows):,} × {rows.shape[1]}")
        for title, model in models.items():
            print(f"{title:>18}: {judged(rows, labels, model.fit_transform(rows))}", flush=True)
        if len(rows) <= MAX_TSNE_ROWS:
            print(f"{'openTSNE':>18}: {judged(rows, labels, TSNE(random_state=0).fit(rows))}")


def lattice(names):
    """How much each grid folds, and how many rows lie within a tenth of a spacing of a node."""
    for name in names or TABLES:
        rows = load(name)[0]
        for kind in arm.SOM, arm.GTM, arm.PPS:
            model = kind(scale="none", missing="none").fit(rows)
            places, spacing = model.transform(rows), model.geometry_.spacing
            on_node = np.mean(KDTree(model.latent_ / spacing).query(places / spacing)[0] < 0.1)
            folded = model.quality_.folded
            print(f"{name:12} {kind.__name__}: folded {folded:.1%}, on a node {on_node:.1%}")


def costs(names):
    """What unfolding costs on held-out rows. An outlier is made by shuffling each column."""
    for name in names or TABLES:
        rows = load(name)[0]
        training, held = datasets.split(rows, min(len(rows) // 5, 2000))
        gappy, odd = datasets.with_gaps(held, 0.2), np.random.default_rng(0).permuted(held, axis=0)
        for method in "unfolded", "em":
            model = arm.GTM(scale="none", missing="none", training=method).fit(training[:10_000])
            scores = model.score_samples(np.r_[held, odd])
            errors = (model.impute(gappy) - held)[np.isnan(gappy)]
            print(
                f"{name:12} {method}: median log-density {np.median(scores[: len(held)]):.2f}, "
                f"imputation error {np.abs(errors).mean():.3f}, "
                f"outliers' AUC {roc_auc_score(np.repeat([1, 0], len(held)), scores):.3f}"
            )


def clocked(work, rows):
    began, used = time.perf_counter(), time.process_time()
    work(rows)
    return f"{time.perf_counter() - began:.2f} s ({time.process_time() - used:.2f} s of CPU)"


def speed(names):
    """Fit and place a table, and then place new rows: twice, since the first may compile."""
    from umap import UMAP

    models = arm.NeighborEmbedding(scale="none", missing="none"), UMAP(compatibility_layout=False)
    for name in names or ["pbmc3k", "quasars", "sheet"]:
        rows = datasets.sheet(1_000_000) if name == "sheet" else load(name)[0]
        new = rows[:100_000] + np.random.default_rng(1).normal(0, 0.05, rows[:100_000].shape)
        print(f"\n{name}: {len(rows):,} × {rows.shape[1]}")
        for model in models * 2:
            fitting = clocked(model.fit_transform, rows)
            placing = clocked(model.transform, new.astype(np.float32))
            print(f"{type(model).__name__:>18}: {fitting}; {len(new):,} new rows in {placing}")


def main():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    parts = {part.__name__: part for part in (quality, lattice, costs, speed)}
    for name in [word for word in sys.argv[1:] if word in parts] or parts:
        parts[name]([word for word in sys.argv[1:] if word not in parts])


if __name__ == "__main__":
    main()
