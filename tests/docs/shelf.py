"""Small stand-ins for the files and variables that the topic pages take for granted."""

import json
import shutil
from contextlib import chdir
from functools import cache, cached_property
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse

import armillary as arm
from armillary import views

ROWS = 1500
BANDS = "UBVRIJK"
KINDS = ("mag", "magerr", "flux", "fluxerr", "kron", "kronerr")
PUBLIC = {
    "filtered_feature_bc_matrix": "formats/10x_mtx",
    "GSE285754_series_matrix.txt.gz": "formats/geo/GSE285754_series_matrix.txt.gz",
    "cell_cycle.tsv": "expression/spellman_cell_cycle.tsv",
    "phases.tsv": "expression/spellman_800_phase.tsv",
    "pbmc.h5ad": "formats/h5ad/pbmc68k_reduced.h5ad",
    "photometry.cat": "formats/sextractor/image_ascii_head.cat",
}


class Shelf:
    def __init__(self, folder, data):
        self.folder, self.data = folder, data
        self.variables = self._variables()
        with chdir(folder):
            self._stock_catalogues()
            self._stock_projections()
            self._stock_matrices()

    def lend(self, mention):
        """Copy here what a word names, if it is a file on the shelf or a glob in a folder of it."""
        name = mention.partition("/")[0] if isinstance(mention, str) else ""
        source = self.data / PUBLIC[name] if name in PUBLIC else self.folder / name[:99]
        if name.strip(".") and source.exists() and not Path(name).exists():
            (shutil.copytree if source.is_dir() else shutil.copy)(source, name)

    def define(self, name, names):
        if name in self.variables and name not in names:
            names[name] = self.variables[name]()

    def _variables(self):
        def stored(name, opening=arm.open):
            return lambda: opening(self.folder / name)

        return {
            "arm": lambda: arm,
            "views": lambda: views,
            "X": lambda: self.X,
            "new": lambda: self.X[:50],
            "w": lambda: self._noise(1)[:, 0] ** 2,
            "sigma": lambda: np.full_like(self.X, 0.1),
            "umap": lambda: self.X[:, :2],
            "tsne": lambda: self.X[:, 2:4],
            "dataframe": lambda: arm.open(self.folder / "north.fits").to_pandas().rename_axis(None),
            "adata": stored("cells.h5ad", anndata.read_h5ad),
            "som": stored("map.zarr", arm.load),
            **{name: stored(f"{name}.zarr") for name in ("sky", "placed", "deep", "wide")},
        }

    @cached_property
    def X(self):
        sky = arm.simulate(rows=ROWS)
        return np.column_stack([sky[f"true_mag_{band}"] for band in BANDS]).clip(max=30)

    @staticmethod
    @cache
    def _noise(width):
        return np.random.default_rng(width).normal(size=(ROWS, width))

    def _stock_catalogues(self):
        sky = arm.simulate(rows=ROWS).compute()
        sky = sky.assign(
            area=sky["class"],
            field=sky["id"] % 3,
            w=1 + sky["redshift"],
            z_spec=sky["redshift"].where(sky["id"] % 2 == 0, -1),
            UMAP1=("row", self.X[:, 0]),
            UMAP2=("row", self.X[:, 4]),
            u=sky["true_mag_U"],
            g=sky["true_mag_B"],
        )
        sky = arm.ingest(sky, "sky.zarr")
        for folder in ("gaia", "nightly", "release"):
            Path(folder).mkdir()
        detected = " and ".join(f"mag_{band} < 90" for band in BANDS)
        for name in (
            "goods.fits",
            "north.fits",
            "catalogue.parquet",
            "nightly/1.csv",
            "release/1.fits",
        ):
            arm.export(sky, name, where=detected, columns="id,class,mag*")

        table = sky[[f"{kind}_{band}" for kind in KINDS for band in BANDS]]
        other = table.to_dataframe().replace(99, -9999).assign(FK=lambda it: it["flux_K"] / 1000)
        other.columns = other.columns.str.replace(
            r"^(mag\w*)_", lambda m: f"{m[1].upper()}_AUTO_", regex=True
        )
        arm.export(other, "other.fits")

        sdss = pd.read_csv(self.data / "survey/sdss_dr14_star_galaxy_qso.csv")[::25]
        sdss.to_csv("sdss.csv", index=False)
        arm.ingest(sdss.drop(columns="class"), "other.zarr")
        arm.export(self.data / "formats/csv/gaia_archive.csv", "gaia/1.parquet")
        arm.export(sky, "spectra.fits", where="id % 5 == 0", columns="ra,dec,redshift")
        Path("specz.csv").write_text("id,z\n1,0.5\n2,1.2\n")
        Path("slurm.toml").write_text('kind = "local"\nworkers = 1\n')

    def _stock_projections(self):
        sky = arm.open("sky.zarr")
        som = arm.SOM(grid=(6, 6)).fit(sky)
        som.save("map.zarr")
        for name in ("placed.zarr", "deep.zarr"):
            arm.write_projection(som.project(sky), name)
        arm.write_projection(arm.SOM(grid=(4, 4)).fit(sky).project(sky), "wide.zarr")
        arm.write_projection(som.project(arm.simulate(rows=ROWS, seed=1)), "spectra.zarr")
        arm.write_projection(arm.cluster("placed.zarr", n_clusters=4), "clusters.zarr")
        red = {"steps": [["new", {"kind": "where", "expression": "class == 'star'"}]]}
        saved = {"made_on": views.Atlas("placed.zarr").identity, "missing": []}
        Path("selections.json").write_text(json.dumps(saved | {"selections": {"red stars": red}}))

    def _stock_matrices(self):
        rng = np.random.default_rng(0)
        counts = rng.poisson(rng.gamma(1, 1, (3, 60))[np.arange(ROWS) % 3]).astype("f4")
        cells = anndata.AnnData(scipy.sparse.csr_matrix(counts), obsm={"X_umap": self.X[:, :2]})
        cells.obs["bulk_labels"] = pd.Categorical(np.array(["B", "T", "NK"])[np.arange(ROWS) % 3])
        cells.write_h5ad("cells.h5ad")

        for name, prefix, values in [
            ("cells.csv", "PC_", self.X),
            ("new.csv", "PC_", self.X[:50]),
            ("faces.csv", "pixel", self.X),
            ("umap.csv", "axis", self.X[:, :2]),
            ("tsne.csv", "axis", self.X[:, 2:4]),
        ]:
            pd.DataFrame(values).add_prefix(prefix).to_csv(name, index=False)
        solutions = np.empty((2, 1), object)
        solutions[0, 0], solutions[1, 0] = self.X[:, :1].T, self.X[:, :2].T
        scipy.io.savemat("result.mat", {"Y": {"coords": solutions, "index": 1.0 + np.arange(ROWS)}})

        times, names = np.arange(0, 160, 10), [f"g{number}" for number in range(300)]
        waves = np.sin(times / 10 + rng.uniform(0, 6, (300, 1))) + 0.3 * self._noise(16)[:300]
        genes = pd.DataFrame(waves, names, times).add_prefix("heat_")
        genes.to_csv("genes.tsv", sep="\t", index_label="gene")
        sets = [[f"set{part}", "", *names[part::5]] for part in range(5)]
        Path("pathways.gmt").write_text("\n".join(map("\t".join, sets)))
