"""The notebooks run from top to bottom, on fewer rows and nodes."""

from pathlib import Path

import nbformat
import pandas as pd
from astropy.table import Table
from nbclient import NotebookClient

import armillary as arm

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def execute(name, folder):
    notebook = nbformat.read(NOTEBOOKS / name, as_version=4)
    (parameters,) = (
        cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())
    )
    parameters.source += "\nROWS, NODES = 8000, 100"
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    (shown,) = (cell for cell in notebook.cells if "arm.explore" in cell.source)
    assert "application/vnd.holoviews_exec.v0+json" in shown.outputs[-1].data


def test_the_first_tour(tmp_path):
    execute("first_tour.ipynb", tmp_path)
    sky = arm.open(tmp_path / "sky.zarr")[["id", "class", "redshift"]].to_dataframe()
    expected = sky.id[(sky["class"] == "quasar") & (sky.redshift > 3)]
    assert list(Table.read(tmp_path / "quasars.fits")["id"]) == list(expected)
    assert (tmp_path / "map.png").stat().st_size > 10_000


def test_the_huge_catalogue(tmp_path):
    execute("huge_catalogue.ipynb", tmp_path)
    scores = arm.open(tmp_path / "huge/placed.zarr")["log_density"].values
    improbable = pd.read_parquet(tmp_path / "huge/improbable.parquet")
    assert len(improbable) == (scores < scores.mean() - 4 * scores.std()).sum() > 0


def test_the_calibration_of_redshifts(tmp_path):
    execute("photoz.ipynb", tmp_path)
    assert set(arm.open(tmp_path / "spectra.zarr")["class"].values) == {"galaxy"}
