"""PCA, PPCA and their mixture beside scikit-learn, dask-ml and ppca-rs, at two threads each.

python -m benchmarks.linear [pca em likelihood sparse]
"""

import os
import sys
from functools import partial

import dask.array as da
import numpy as np
from benchmarks import datasets
from benchmarks.passes import THREADS, seconds, share_threads
from scipy.sparse import csr_array, vstack
from sklearn import decomposition

import armillary as arm

os.environ["RAYON_NUM_THREADS"] = str(THREADS)


def pca():
    from dask_ml.decomposition import PCA

    for kind in (np.float32, np.float64):
        rows = np.concatenate([datasets.sheet(500_000, seed=n) for n in range(10)], dtype=kind)
        lazy, model = da.from_array(rows, (2**18, -1), name=False), arm.PCA(n_components=4)
        ours, theirs = (seconds(m.fit, rows, repeats=4) for m in (model, decomposition.PCA(4)))
        print(f"PCA of 5M x 21 {rows.dtype}: {ours:.2f} s, scikit-learn {theirs:.2f} s")
        ours, theirs = seconds(model.fit, lazy, repeats=4), seconds(PCA(4).fit, lazy, repeats=1)
        print(f"  as a Dask array: {ours:.2f} s, dask-ml {theirs:.2f} s ({theirs / ours:.0f}x)")


def em():
    """Our time is that of a whole fit of 10 iterations, with its survey, start and scoring."""
    import ppca_rs

    rows = datasets.with_gaps(datasets.sheet(500_000)).astype(float)
    batch = {"n_components": 4, "algorithm": "batch", "max_iter": 10, "tol": 0}
    many, few = ppca_rs.Dataset(rows[:200_000]), ppca_rs.Dataset(rows[:30_000])
    for model, start, given in (
        (arm.PPCA(**batch), ppca_rs.PPCAModel.init(4, many), many),
        (arm.MixturePPCA(n_subspaces=8, **batch), ppca_rs.PPCAMix.init(8, 4, few), few),
    ):
        ours = 10 * len(rows) / seconds(model.fit, rows)
        theirs = len(given) / seconds(start.iterate, given)
        print(
            f"{type(model).__name__}, 30% missing: {ours / 1e3:,.0f}k rows/s, "
            f"ppca-rs {theirs / 1e3:,.0f}k ({ours / theirs:.0f}x)"
        )


def likelihood():
    """Per row: ours at its defaults, and theirs after 200 iterations. ppca-rs judges both."""
    import ppca_rs

    for name, whole in {"sheet": datasets.sheet(3000), "quasars": datasets.quasars()[::25]}.items():
        rows = datasets.with_gaps(whole).astype(float)
        given, count = ppca_rs.Dataset(rows), min(4, rows.shape[1] // 2)
        model = arm.PPCA(n_components=count, scale="none").fit(rows)
        ours = ppca_rs.PPCAModel(model.noise_variance_**0.5, model.loadings_, model.mean_[None])
        theirs = ppca_rs.PPCATrainer(given).train(state_size=count, n_iters=200, quiet=True)
        print(
            f"Log-likelihood on {name}: {ours.llk(given) / len(rows):.6f} in {model.n_iter_} "
            f"iterations, ppca-rs {theirs.llk(given) / len(rows):.6f}"
        )


def counts(n_cells=50_000, n_genes=20_000, n_types=30):
    """Types of cell that differ in their genes' rates, with about 700 genes detected in each."""
    rng = np.random.default_rng(0)
    rates = rng.lognormal(0, 2, n_genes) * rng.lognormal(0, 0.5, (n_types, n_genes))
    parts = []
    for rate in rates:
        depths = rng.lognormal(6.8, 0.4, n_cells // n_types + 1).astype(int)
        cells = np.arange(len(depths), dtype=np.int32).repeat(depths)
        genes = rng.choice(n_genes, len(cells), p=rate / rate.sum()).astype(np.int32)
        ones = np.ones(len(cells), np.float32)
        parts.append(csr_array((ones, (cells, genes)), (len(depths), n_genes)))
    return vstack(parts)[:n_cells]


def sparse():
    logs = counts().log1p()
    ours, theirs = arm.PCA(n_components=50), decomposition.PCA(50)
    times = [seconds(partial(model.fit, logs), repeats=1) for model in (ours, theirs)]
    gaps = np.abs(ours.explained_variance_ / theirs.explained_variance_ - 1)
    print(
        f"50 components of {logs.shape} with {logs.nnz:,} values: {times[0]:.1f} s in "
        f"{ours.n_iter_} passes, scikit-learn {times[1]:.1f} s; variances within {gaps.max():.1e}"
    )


def main():
    share_threads()
    cases = {case.__name__: case for case in (pca, em, likelihood, sparse)}
    for name in sys.argv[1:] or cases:
        cases[name]()


if __name__ == "__main__":
    main()
