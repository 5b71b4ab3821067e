"""Draw the gallery from the simulated survey: `python docs/site/gallery.py [NAME...]`."""

import sys
from functools import cache
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

import armillary as arm
from armillary import views

FOLDER = Path(__file__).parents[1] / "images"
COLOURS = [f"mag_{blue} - mag_{red}" for blue, red in pairwise("UBVRIJK")]
COLUMNS = {"features": [*COLOURS, "mag_I"], "errors": {"mag_*": "magerr_*"}}


@cache
def sky(seed=0):
    return arm.simulate(rows=600_000, seed=seed).compute()


@cache
def on(model, **settings):
    fitted = model(**COLUMNS, **settings).fit(sky())
    return views.Atlas(fitted.project(sky()).compute())


def sphere():
    return on(arm.PPS, max_iter=40, n_passes=0)


def cells():
    return on(arm.SOM, grid=(26, 32), lattice="hexagonal")


@cache
def clusters():
    return views.Atlas(arm.cluster(cells().table.dataset, n_clusters=8).compute())


@cache
def calibration():
    placed, deep = cells().table.dataset, sky(seed=1)
    chance = 1 / (1 + 10 ** (0.6 * (deep["true_mag_I"] - 23.5)))
    spectra = deep.isel(row=((deep["class"] == "galaxy") & (deep["id"] % 100 < 60 * chance)).values)
    known = arm.load(placed).project(spectra)
    edges = [0.1, 0.5, 0.8, 1.2, 2]
    return arm.compare(placed, known, "redshift", edges=edges, where="class == 'galaxy'", bins=120)


def tree():
    some = sky().isel(row=slice(None, None, 12))
    model = arm.Hierarchy(**COLUMNS, n_children=3, n_nodes=400, max_iter=30)
    return model.fit(some).project(some).compute()


PICTURES = {
    "all-sky": lambda: views.map(sphere(), color="class", width=760, height=400),
    "globe": lambda: views.map(sphere(), color="redshift", facing=(0, 0), width=440, height=400),
    "u-matrix": lambda: views.map(cells(), layer="U-matrix"),
    "redshifts": lambda: views.node_statistic(cells(), "redshift", "median"),
    "planes": lambda: views.component_planes(cells(), height=400),
    "curves": lambda: views.parallel_coordinates(cells(), color="class", height=320),
    "clusters": lambda: views.cluster_map(clusters()),
    "dendrogram": lambda: views.dendrogram(clusters()),
    "coverage": lambda: views.coverage(calibration()),
    "distribution": lambda: views.distribution(calibration()),
    "hierarchy": lambda: views.hierarchy(tree(), color="class", height=520),
}


def draw(name):
    with TemporaryDirectory() as scratch:
        views.save(PICTURES[name](), f"{scratch}/full.png", dpi=110)
        with Image.open(f"{scratch}/full.png") as full:
            few_colours = full.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3)
    few_colours.save(FOLDER / f"{name}.png", optimize=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or PICTURES:
        draw(name)
