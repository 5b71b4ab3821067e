"""k-means as a model of your own. Run: python new_model.py [FOLDER]"""

import sys
from pathlib import Path

import numpy as np
from sklearn.cluster import kmeans_plusplus

import armillary as arm


class KMeans(arm.Model):
    """Clusters, shown on the plane in which their centres lie furthest apart."""

    n_clusters: int = 8

    def start(self, rows, rng):
        filled = np.nan_to_num(rows.values)  # features are centred, so 0 is typical
        centres, _ = kmeans_plusplus(filled, self.n_clusters, random_state=rng.integers(2**31))
        return {"centres": centres}

    def sums(self, parameters, rows):
        squares = squared_distances(rows.values, parameters["centres"])
        members = np.eye(self.n_clusters)[squares.argmin(1)] * rows.weights[:, None]
        return {
            "total": members.T @ np.nan_to_num(rows.values),
            "count": members.T @ ~np.isnan(rows.values),
            "objective": rows.weights @ squares.min(1),
        }

    def update(self, parameters, sums):
        centres, seen = parameters["centres"], sums["count"] > 0
        centres[seen] = sums["total"][seen] / sums["count"][seen]
        return {"centres": centres}

    def place(self, parameters, rows):
        centres = parameters["centres"]
        nearest = squared_distances(rows.values, centres).argmin(1)
        filled = np.where(np.isnan(rows.values), centres[nearest], rows.values)
        plane = np.linalg.svd(centres - centres.mean(0), full_matrices=False).Vh[:2]
        return {"coordinates": filled @ plane.T, "centre": nearest}


def squared_distances(values, centres):
    """(row, centre), over the features that each row holds."""
    return np.column_stack([np.nansum((values - centre) ** 2, axis=1) for centre in centres])


if __name__ == "__main__":
    from distributed import Client

    folder = Path(*sys.argv[1:])
    sky = arm.simulate(rows=20_000)
    with Client(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"):
        model = KMeans(n_clusters=6, features="true_mag_*")
        model.fit(sky, checkpoint=folder / "checkpoints")
        model.save(folder / "kmeans.zarr", overwrite=True)
        placed = arm.load(folder / "kmeans.zarr").project(sky)
        arm.write_projection(placed, folder / "placed.zarr", overwrite=True)
    print(f"{model.n_iter_} passes. Now: armillary explore {folder / 'placed.zarr'} --color centre")
