"""What full passes over a sorted catalogue add to a map, judged on held-out rows."""

import argparse

import numpy as np
from scipy.spatial import KDTree
from sklearn.metrics import average_precision_score

import armillary as arm
from armillary.estimators import pool
from armillary.models import quality

MODELS = {"embedding": arm.NeighborEmbedding, "som": arm.SOM, "gtm": arm.GTM, "pps": arm.PPS}
HELD_OUT_ROWS, VOTERS = 200_000, 10


def is_rare(catalogue):
    """Distant quasars, which are about one row in 2,000."""
    return (catalogue["class"].values == "quasar") & (catalogue["redshift"].values > 4.2)


def judge(model, held_out):
    places, scores = (np.asarray(f(held_out)) for f in (model.transform, model.score_samples))
    rare, first = is_rare(held_out), slice(None, None, HELD_OUT_ROWS // quality.SAMPLE_ROWS)
    rows = model.measurements(held_out.isel(row=first))
    kept = quality.neighbors_kept(rows, quality.map_neighbors(places[first])[:2000])
    votes = rare[KDTree(places).query(places, VOTERS + 1)[1][:, 1:]].mean(1)
    return scores.mean(), scores[rare].mean(), kept, average_precision_score(rare, votes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, default=1e6)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--nodes", type=int, default=1024, help="The sample has 100 rows for each.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--pool", type=float, default=0.25, help="Its share of the rows.")
    options = parser.parse_args()
    pool.MAX_POOL_ROWS = int(options.pool * options.rows)  # as if the catalogue were longer
    catalogue = arm.simulate(rows=int(options.rows)).compute()
    catalogue = catalogue.isel(row=catalogue["redshift"].values.argsort())
    held_out = arm.simulate(rows=HELD_OUT_ROWS, seed=1).compute()
    print("model      seed  passes     score  of rare rows  neighbours kept  rare rows found")
    for name in options.models:
        for seed in options.seeds:
            for n_passes in None, 2:
                model = MODELS[name](n_nodes=options.nodes, n_passes=n_passes, random_state=seed)
                score, of_rare, kept, found = judge(model.fit(catalogue), held_out)
                figures = f"{score:9.4f} {of_rare:13.4f} {kept:16.3f} {found:16.3f}"
                print(f"{name:10} {seed:4} {n_passes or 0:7} {figures}", flush=True)


if __name__ == "__main__":
    main()
