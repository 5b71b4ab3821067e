"""The clusters' quality and speed beside Leiden's, NEC on yeast, and markers beside scanpy's.

Arguments choose among the parts: quality, yeast, speed, graph, markers. The last three take a
number of rows, as in graph=100000.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarks import datasets
from scipy.optimize import linear_sum_assignment
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsTransformer
from sklearn.preprocessing import scale

import armillary as arm
from armillary.estimators.inputs import accept
from armillary.estimators.new_data import read
from armillary.kernels.dispatch import sum_rows
from armillary.models.nec.nec import moments

MAPS = arm.SOM, arm.GTM, arm.PPS
RESOLUTIONS = 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5
SCANPY_COLUMNS = {
    "score": "scores",
    "q": "pvals_adj",
    "log2_fold_change": "logfoldchanges",
    "share": "pct_nz_group",
    "share_rest": "pct_nz_reference",
}
YEAST_SERIES = ["alpha*", "cdc15_*", "cdc28_*", "elu*"]
YEAST_PERIODS = ["alpha=50:80", "cdc15=90:130", "cdc28=70:100"]


def components_of(name):
    """30 components of the 2,000 most variable genes, prepared by scanpy."""
    import scanpy as sc

    cells = sc.read_h5ad(datasets.public(f"expression/{name}.h5ad"))
    sc.pp.filter_genes(cells, min_cells=3)
    sc.pp.normalize_total(cells, target_sum=1e4)
    sc.pp.log1p(cells)
    sc.pp.highly_variable_genes(cells, n_top_genes=2000, subset=True)
    genes = np.minimum(scale(cells.X.toarray()), 10)
    return sc.pp.pca(genes, 30, svd_solver="randomized"), cells.obs["label"]


def spleen():
    """FlowSOM's example: seven compensated markers, and the manual gates."""
    import flowio

    file = flowio.FlowData(str(datasets.public("cytometry/flowsom_68983.fcs")))
    events = np.reshape(file.events, (-1, file.channel_count)).astype(float)
    count, *spill = file.text["spill"].split(",")
    channels = [file.pnn_labels.index(name) for name in spill[: int(count)]]
    matrix = np.array(spill[int(count) :], float).reshape(int(count), -1)
    events[:, channels] = events[:, channels] @ np.linalg.inv(matrix)
    names = ["CD8", "TCRyd", "TCRb", "NK1/1", "CD4", "CD19", "CD3"]
    gates = pd.read_csv(datasets.public("cytometry/flowsom_68983_gates.csv"), header=None)[0]
    rows = scale(np.arcsinh(events[:, [*map(file.pns_labels.index, names)]] / 150))
    return rows, gates.where(gates != "Unlabeled")


def labelled_sets():
    """Yield each table's name, rows and labels. The default was chosen on the first six."""
    olive = pd.read_csv(datasets.public("classic/olive_oils.csv"))
    oil = pd.read_csv(datasets.public("classic/oil_flow.csv"))
    small = pd.read_csv(datasets.public("expression/pbmc3k_pca50.csv"))
    large = pd.read_csv(datasets.public("expression/pbmc68k_reduced_pca50.csv"))
    marrow = pd.read_csv(datasets.public("cytometry/samusik_2000.csv"))
    digits, tumours = load_digits(), load_breast_cancer()
    atlas = pd.read_parquet(datasets.public("survey/vst_atlas_wise_classes.parquet"))
    atlas = atlas.sample(2000, random_state=0)
    files = sorted(datasets.public("survey/sdss_dr10_star_galaxy").iterdir())
    sdss = pd.concat(pd.read_csv(file, skiprows=[1], na_values=-9999) for file in files)
    sdss = sdss.dropna().sample(2000, random_state=0)
    yield "PBMC3k, 30", *components_of("pbmc3k_raw")
    yield "PBMC3k, 9", small.filter(like="PC_").to_numpy()[:, :9], small["cluster"]
    yield "Samusik", marrow.drop(columns="label").to_numpy(), marrow["label"]
    yield "olive areas", scale(olive.drop(columns=["region", "area"])), olive["area"]
    yield "tumours", scale(tumours.data), pd.Series(tumours.target)
    yield "SDSS", scale(sdss.loc[:, "psfMag_r":"mRrCc_r"]), sdss["#class"]
    yield "sorted PBMC", *components_of("pbmc_facs_raw")
    yield "PBMC68k", large.filter(like="PC_").to_numpy(), large["cell_type"]
    yield "spleen", *spleen()
    yield "oil flow", scale(oil.drop(columns="class")), oil["class"]
    yield "digits", digits.data, pd.Series(digits.target)
    yield "ATLAS", atlas.drop(columns="class").to_numpy(), atlas["class"]


def judged(truth, labels):
    """The adjusted Rand index, the mean F1 of classes matched one to one, and the count."""
    known = truth >= 0
    counts = pd.crosstab(truth[known], labels[known]).to_numpy()
    f1 = 2 * counts / (counts.sum(0) + counts.sum(1)[:, None])
    matched = f1[linear_sum_assignment(f1, maximize=True)].sum() / len(f1)
    return adjusted_rand_score(truth[known], labels[known]), matched, len(np.unique(labels))


def leiden(rows, resolutions):
    """Yield scanpy's clusters at each resolution, on its default graph of 15 neighbours."""
    import scanpy as sc

    cells = sc.AnnData(np.asarray(rows, np.float32))
    tree = KNeighborsTransformer(n_neighbors=14, algorithm="kd_tree")
    sc.pp.neighbors(cells, use_rep="X", transformer="sklearn" if len(rows) < 20_000 else tree)
    for resolution in resolutions:
        sc.tl.leiden(cells, resolution, flavor="igraph", n_iterations=2)
        yield cells.obs["leiden"].cat.codes.to_numpy()


def clusterings(rows, count):
    """Yield each method's name and labels."""
    for kind in arm.SOM, arm.GTM, arm.PPS, arm.NeighborEmbedding:
        model = kind(scale="none").fit(rows)
        nodes = model.predict(rows)
        for method in "modularity", "negentropy":
            tree = arm.NEC(model, method=method).fit(rows).tree_
            yield f"{method}, {kind.__name__}", tree.cut()[nodes]
            yield f"true count: {method}, {kind.__name__}", tree.cut(count)[nodes]
    for resolution, labels in zip(RESOLUTIONS, leiden(rows, RESOLUTIONS), strict=True):
        yield f"Leiden, {resolution}", labels


def quality():
    lines = []
    for number, (name, rows, labels) in enumerate(labelled_sets()):
        truth = pd.factorize(np.asarray(labels, object), sort=True)[0]
        half = "chosen on" if number < 6 else "held out"
        for method, found in clusterings(np.asarray(rows, np.float32), truth.max() + 1):
            lines.append((half, name, method, *judged(truth, found)))
    table = pd.DataFrame(lines, columns=["half", "table", "method", "index", "F1", "count"])
    cells = table.apply(lambda it: "{index:.2f} / {F1:.2f} ({count})".format(**it), axis=1)
    print(table.assign(cell=cells).pivot(index="method", columns="table")["cell"].to_string())
    means = table.pivot_table(["index", "F1"], "method", "half", margins=True)
    print(means.round(2).to_string())


def yeast():
    """The default cut on spheres of several sizes, and with the ratios changed in the 6th digit."""
    genes = pd.read_csv(datasets.public("expression/spellman_cell_cycle.tsv"), sep="\t")
    known = pd.read_csv(datasets.public("expression/spellman_800_phase.tsv"), sep="\t")
    known = known.set_index("orf").reindex(genes.pop("row.names"))
    is_histone, lines = known["cluster_order"].between(788, 796).to_numpy(), []
    for seed, sizes in enumerate([(1024, 128, 256, 512, 2048), (1024,), (1024,)]):
        jitter = 1e-6 * bool(seed) * np.random.default_rng(seed).normal(size=genes.shape)
        rows = (genes * (1 + jitter)).assign(peak=known["peak"].fillna("").to_numpy())
        scored = arm.periodicity(rows, series=YEAST_SERIES, period=YEAST_PERIODS)
        shapes = arm.series_features(scored, where="periodic", random_state=seed).compute()
        for size in sizes:
            model = arm.PPS(n_nodes=size, scale="none", random_state=seed)
            clustered = arm.NEC(model).fit(shapes).project(shapes).compute()
            labels = clustered["cluster"].values
            counts = np.bincount(labels[labels >= 0])
            tests = arm.enrich(clustered, reference="peak")
            lines.append(
                {
                    "seed": seed,
                    "nodes": size,
                    "clusters": len(counts),
                    "largest": counts.max() / counts.sum(),
                    "histones' clusters": len({*labels[is_histone]}),
                    "weakest phase's q": tests.groupby("term")["q"].min().max(),
                    "index": arm.agreement(clustered, "peak").adjusted_rand,
                }
            )
    print(pd.DataFrame(lines).to_string(index=False, float_format="{:.2g}".format))


def timed(work, *arguments):
    began, used = time.perf_counter(), time.process_time()
    work(*arguments)
    return f"{time.perf_counter() - began:.2f} s ({time.process_time() - used:.2f} s of CPU)"


def speed(n_rows=10_000_000):
    with tempfile.TemporaryDirectory() as folder:
        rows = np.tile(datasets.sheet(n_rows // 10), (10, 1))
        store, sample = arm.ingest(rows, Path(folder) / "sheet.zarr"), rows[:100_000].copy()
        del rows
        for kind in MAPS:
            model = kind(n_nodes=1024, scale="none", max_iter=30, n_passes=0).fit(sample)
            moments(model, accept(sample))
            blocks = read(accept(store), model.features_).map(model.scaling_.apply)
            step = partial(sum_rows, mixture=model.parameters_.mixture, hard=kind is arm.SOM)
            print(kind.__name__, "training pass", timed(blocks.reduce, step))
            print(kind.__name__, "moment pass", timed(moments, model, accept(store)), flush=True)
    model = arm.SOM(grid=(100, 100), scale="none", max_iter=10).fit(sample)
    print("10,000 nodes, the whole fit on 100,000 rows", timed(arm.NEC(model).fit, sample))


def graph(n_rows=1_000_000):
    """A default map and its clusters, beside Leiden with its neighbour graph."""

    def ours(rows):
        arm.NEC(arm.SOM(scale="none"), method="modularity").fit(rows)

    def theirs(rows):
        next(leiden(rows, [1]))

    rows = datasets.sheet(n_rows)
    for work in ours, theirs:
        work(rows[:2000])
        print(f"{n_rows:,} rows,", work.__name__, timed(work, rows), flush=True)


def markers(n_cells=100_000):
    """Markers of PBMC3k's cells, repeated, beside scanpy's of counts normalised beforehand."""
    import scanpy as sc

    few = sc.read_h5ad(datasets.public("expression/pbmc3k_raw.h5ad"))
    pca = arm.PCA(30, library_size=1e4, transforms="log1p", variable_genes=2000)
    nec = arm.NEC(arm.Reduced(pca, arm.SOM()), method="modularity").fit(few)
    cells = sc.AnnData(few.X[np.arange(n_cells) % len(few)].astype(np.float32), var=few.var)
    clustered = nec.project(cells)
    clustered = clustered.assign(clustered[clustered.attrs["results"]].compute())
    found = arm.markers(clustered).set_index(["cluster", "feature"])
    print(f"{n_cells:,} cells, ours", timed(arm.markers, clustered))

    arm.export(clustered, cells)
    sc.pp.normalize_total(cells, target_sum=1e4)
    sc.pp.log1p(cells)
    rank = partial(sc.tl.rank_genes_groups, groupby="map_cluster", method="t-test", pts=True)
    rank(cells[: len(few)].copy())
    print("scanpy", timed(rank, cells))
    print("scanpy without the shares", timed(partial(rank, pts=False, key_added="bare"), cells))
    theirs = sc.get.rank_genes_groups_df(cells, None)
    found = found.loc[zip(theirs["group"].astype(int), theirs["names"], strict=True)]
    for own, other in SCANPY_COLUMNS.items():
        gaps = np.abs(found[own].to_numpy() - theirs[other]) / (1 + theirs[other].abs())
        print(f"{own} differs by at most {gaps.max():.1g}")


def main():
    parts = {part.__name__: part for part in (quality, yeast, speed, graph, markers)}
    for argument in sys.argv[1:] or parts:
        name, *rows = argument.split("=")
        parts[name](*map(int, rows))


if __name__ == "__main__":
    main()
