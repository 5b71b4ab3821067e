"""The cell-cycle study, from the recipe and from the notebook."""

from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient

import armillary as arm
from command_line import type_in

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def study(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    for file in (data / "expression").glob("s*"):
        (folder / file.name).symlink_to(file.resolve())
    type_in(f"run {ROOT}/pipelines/yeast.toml --folder {folder}")
    return folder / "yeast"


def test_the_genes(study):
    genes = pd.read_csv(study / "genes.csv")
    assert genes["periodic"].sum() == (genes["cluster"] >= 0).sum() == 3089
    assert genes["periodic"][genes["peak"].notna()].sum() >= 720
    (histones,) = genes["cluster"][genes["cluster_order"].between(788, 796)].unique()
    assert histones >= 0
    assert genes["cluster"][genes["periodic"]].value_counts(normalize=True).max() <= 1 / 3


def test_every_phase_and_the_known_functions_are_enriched(study):
    found = {*pd.read_csv(study / "enrichment.csv").query("q <= 0.001")["term"]}
    assert {"G1", "S", "S/G2", "G2/M", "M/G1", "DNA replication (process)"} <= found
    page = (study / "report.html").read_text()
    assert all(text in page for text in ("Noise against signal", "Rand index", "nucleolus"))
    assert "Not drawn" not in page


def test_shuffled_genes_give_discoveries_only_at_the_chosen_rate(study):
    """At q ≤ 0.05, at most one shuffle in twenty may give any, from both sources together."""
    clustered, rng = arm.open(study / "clusters.zarr").compute(), np.random.default_rng(0)
    least = []
    for _ in range(10):
        order = rng.permutation(clustered.sizes["row"])
        for name in "row.names", "peak":
            clustered[name].values = clustered[name].values[order]
        tests = arm.enrich(clustered, study.parent / "sgd_go_slim_mapping.tab", reference="peak")
        assert len(tests) > 500
        least.append(tests["q"].min())
    assert np.count_nonzero(np.array(least) <= 0.05) <= 2


def test_the_notebook(data, tmp_path):
    notebook = nbformat.read(ROOT / "notebooks/yeast.ipynb", as_version=4)
    (parameters,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", ()))
    parameters.source += f"\nDATA = Path({str(data.resolve() / 'expression')!r})"
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert pd.read_csv(tmp_path / "enrichment.csv")["term"][0] == "G1"
