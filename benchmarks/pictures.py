"""The maps' pictures beside UMAP's, and what an unfolded fit costs as a model of the data.

python -m benchmarks.pictures [pictures umap costs]

Recall is the share of a row's 15 nearest rows that are among its 15 nearest in the picture, within
a sample of 5,000. `umap` needs umap-learn, and takes a few minutes.
"""

import argparse
import logging

import anndata
import flowio
import numpy as np
import pandas as pd
from benchmarks.datasets import public, split, with_gaps
from scipy.spatial import KDTree
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import scale

import armillary as arm
from armillary.models import quality
from armillary.parallel.block import Block

SAMPLE_ROWS = 5000


def colours(bands, brightness):
    return scale(np.c_[np.diff(bands), bands[:, brightness]])


def components(name):
    pca = arm.PCA(n_components=50, normalize=True, transforms="log1p", min_cells=3)
    return np.asarray(pca.fit_transform(anndata.read_h5ad(public(f"expression/{name}.h5ad"))))


def events(path):
    file = flowio.FlowData(str(path))
    return np.reshape(file.events, (-1, file.channel_count)).astype(float), file


def spleen():
    values, file = events(public("cytometry/flowsom_68983.fcs"))
    count, *spill = file.text["spill"].split(",")
    mixed = [file.pnn_labels.index(name) for name in spill[: int(count)]]
    values[:, mixed] @= np.linalg.inv(np.array(spill[len(mixed) :], float).reshape(len(mixed), -1))
    markers = "CD8", "TCRyd", "TCRb", "NK1/1", "CD4", "CD19", "CD3"
    return scale(np.arcsinh(values[:, [file.pns_labels.index(name) for name in markers]] / 150))


def simulated():
    sky = arm.simulate(rows=30_000).compute()
    fluxes = [sky[f"flux_{band}"] / np.nanmedian(sky[f"fluxerr_{band}"]) for band in "UBVRIJK"]
    rows = np.c_[
        colours(np.arcsinh(np.stack(fluxes, 1, dtype=float)), 4),
        scale(np.log(sky["kron_I"].values, dtype=float)),
    ]
    return rows[np.isfinite(rows).all(1)]


def tables():
    """The defaults were chosen on the first five."""
    yield "digits", load_digits().data
    sdss = pd.read_csv(public("survey/sdss_dr14_star_galaxy_qso.csv"))
    yield "SDSS", colours(sdss[list("ugriz")].to_numpy(), 2)
    quasars = pd.read_csv(public("survey/sdss_dr5_quasars.tab.gz"), sep=r"\s+")
    bands = quasars[[f"{band}_mag" for band in "ugriz"]].to_numpy()
    yield "quasars", colours(bands[(bands > 0).all(1)], 3)
    yield "PBMC3k, raw", components("pbmc3k_raw")
    yield "spleen", spleen()
    yield (
        "PBMC3k",
        pd.read_csv(public("expression/pbmc3k_pca50.csv")).filter(like="PC_").values[:, :9],
    )
    atlas = pd.read_parquet(public("survey/vst_atlas_wise_classes.parquet"))
    yield "ATLAS", scale(atlas.drop(columns="class"))
    yield "sorted PBMC", components("pbmc_facs_raw")
    yield "marrow", pd.read_csv(public("cytometry/samusik_2000.csv")).drop(columns="label").values
    paths = sorted(public("cytometry/bodenmiller").glob("*.fcs"))
    yield "blood", np.arcsinh(np.vstack([events(path)[0] for path in paths]) / 5)
    yield "simulator", simulated()


def recall(rows, places):
    return quality.neighbors_kept(Block(rows), quality.map_neighbors(places))


def sampled(rows):
    return np.random.default_rng(0).permutation(len(rows))[:SAMPLE_ROWS]


def pictures(rows):
    sample = rows[sampled(rows)]
    for kind in arm.SOM, arm.GTM, arm.PPS:
        model = kind(scale="none").fit(rows)
        places, spacing = model.transform(sample), model.geometry_.spacing
        on_node = np.mean(KDTree(model.latent_ / spacing).query(places / spacing)[0] < 0.1)
        yield (
            f"{kind.__name__}: recall {recall(sample, places):.3f}, "
            f"folded {model.quality_.folded:.1%}, on a node {on_node:.1%}"
        )


def umap(rows):
    from umap import UMAP

    for is_older in True, False:
        places = UMAP(compatibility_layout=is_older).fit_transform(rows)
        found = recall(rows[sampled(rows)], places[sampled(rows)])
        yield f"UMAP(compatibility_layout={is_older}): recall {found:.3f}"


def costs(rows):
    """On held-out rows. An outlier is made by shuffling each column."""
    training, held = split(rows, min(len(rows) // 5, 2000))
    gappy, odd = with_gaps(held, 0.2), np.random.default_rng(0).permuted(held, axis=0)
    for method in "unfolded", "em":
        model = arm.GTM(scale="none", training=method).fit(training[:10_000])
        scores = model.score_samples(np.r_[held, odd])
        errors = (model.impute(gappy) - held)[np.isnan(gappy)]
        yield (
            f"GTM, {method}: median log-density {np.median(scores[: len(held)]):.2f}, "
            f"imputation error {np.abs(errors).mean():.3f}, "
            f"outliers' AUC {roc_auc_score(np.repeat([1, 0], len(held)), scores):.3f}"
        )


def main() -> None:
    parts = {part.__name__: part for part in (pictures, umap, costs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    chosen = parser.parse_args().parts
    logging.disable(logging.WARNING)
    for name, rows in tables():
        for part in chosen:
            for line in parts[part](rows):
                print(f"{name:12} {line}", flush=True)


if __name__ == "__main__":
    main()
