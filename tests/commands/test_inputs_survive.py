"""Nothing that is being read is ever written over, and nobody else's files are deleted."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import armillary as arm
from armillary import views
from armillary.commands import STEPS
from armillary.commands.base import Writer
from armillary.views.report import report
from command_line import refusal, type_in

NEEDED_OPTIONS = {
    "classify": "--label a",
    "regress": "--target a",
    "alike": "--row 0",
    "enrich": "--reference a",
    "series filter": "--period 5:8",
}
# These commands write no tables.
ONLY_OUTPUTS = {"report": ["soft.html"], "classify": ["soft.zarr"], "regress": ["soft.zarr"]}
READERS = [step for step in STEPS if issubclass(step, Writer) and step.command != "simulate"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A projection of a glob, and other names for one of the glob's files."""
    folder = tmp_path_factory.mktemp("original")
    (folder / "parts").mkdir()
    for seed, name in enumerate("ab"):
        rows = pd.DataFrame(np.random.default_rng(seed).normal(size=(40, 3)), columns=list("abc"))
        rows.to_csv(folder / f"parts/{name}.csv", index=False)
    table = arm.open(folder / "parts/*.csv")
    arm.write_projection(
        arm.PCA(n_components=2, features="*").fit(table).project(table), folder / "p.zarr"
    )
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "copy"))
    Path("soft.csv").symlink_to("parts/a.csv")
    Path("soft.html").symlink_to("parts/a.csv")
    Path("soft.zarr").symlink_to("parts/a.csv")
    os.link("parts/a.csv", "hard.csv")
    yield
    assert Path("parts/a.csv").read_bytes() == (original / "parts/a.csv").read_bytes()


@pytest.mark.parametrize("step", READERS, ids=lambda step: step.command)
@pytest.mark.parametrize("source", ["p.zarr", "parts/*.csv", "parts"])
def test_no_command_writes_over_what_it_reads(step, source):
    inputs = " ".join(source for spec in step.options().values() if spec.positional)
    line = f"{step.command} {inputs} {NEEDED_OPTIONS.get(step.command, '')} --overwrite -o"
    for output in ONLY_OUTPUTS.get(step.command, ["parts/a.csv", "soft.csv", "hard.csv"]):
        assert "would destroy the input" in refusal(f"{line} {output}")


@pytest.mark.parametrize(
    "write",
    [
        lambda: arm.export("p.zarr", "parts/a.csv", overwrite=True),
        lambda: arm.export(arm.open("p.zarr").isel(row=[1]), "soft.csv", overwrite=True),
        lambda: arm.export(arm.open(["parts/b.csv", "parts/a.csv"]), "hard.csv", overwrite=True),
        lambda: arm.ingest("p.zarr", "parts/a.csv", overwrite=True),
        lambda: arm.ingest(arm.open("p.zarr"), "p.zarr", overwrite=True),
        lambda: arm.write_projection(arm.open("p.zarr"), "parts/a.csv", overwrite=True),
        lambda: report("p.zarr", "soft.html", overwrite=True),
    ],
)
def test_no_function_writes_over_what_it_reads(write):
    with pytest.raises(arm.ArmillaryError, match="would destroy the input"):
        write()


@pytest.mark.parametrize(
    "fitted_part",
    [
        lambda X: arm.NEC(arm.SOM(grid=(3, 3), features="*")).fit(X).cut(2),
        lambda X: arm.Reduced(arm.PCA(features="*"), arm.SOM(grid=(3, 3))).fit(X).map_,
        lambda X: arm.Hierarchy(kind="ppca", depth=1, features="*").fit(X).map_,
        lambda X: arm.SOM.from_codebook(np.eye(4, 2).reshape(2, 2, 2), X, features=["a", "b"]),
    ],
    ids=["cut", "reduced", "hierarchy", "codebook"],
)
def test_no_part_of_a_model_is_saved_over_its_table(fitted_part):
    arm.ingest("parts/a.csv", "a.zarr")
    with pytest.raises(arm.ArmillaryError, match="would destroy the input"):
        fitted_part("a.zarr").save("a.zarr", overwrite=True)


def test_the_labels_beside_a_matrix_are_inputs_too():
    Path("matrix.mtx").write_text(
        "%%MatrixMarket matrix coordinate integer general\n1 1 1\n1 1 5\n"
    )
    Path("barcodes.tsv").write_text("AAC\n")
    Path("genes.tsv").write_text("G1\tg\n")
    assert "would destroy the input" in refusal("export matrix.mtx -o genes.tsv --overwrite")


def test_a_fit_removes_only_its_checkpoints():
    Path("m.zarr.partial/drafts").mkdir(parents=True)
    Path("m.zarr.partial/checkpoint-notes.npz").write_text("mine")
    type_in("fit som parts --features * --grid 3x4 -o m.zarr")
    assert {one.name for one in Path("m.zarr.partial").iterdir()} == {
        "checkpoint-notes.npz",
        "drafts",
    }


@pytest.mark.filterwarnings("ignore:Skipped 1")
@pytest.mark.parametrize("source", ["nights/*/*.csv", "nights/*", "nights"])
def test_no_new_output_joins_the_files_of_a_catalogue(source):
    Path("nights/1").mkdir(parents=True)
    pd.DataFrame({"a": [1.0, 2, 4], "b": [3.0, 1, 2]}).to_csv("nights/1/a.csv", index=False)
    arm.write_projection(arm.PCA(features=["a", "b"]).fit(source).project(source), "placed.zarr")
    assert "would become part of the input" in refusal("export placed.zarr -o nights/1/all.csv")
    with pytest.raises(arm.ArmillaryError, match="would become part of the input"):
        arm.export(arm.open("placed.zarr"), "nights/1/all.csv")
    assert arm.export("placed.zarr", "nights/1/.all.csv") == 3
    assert arm.ingest(source, "nights/1/sky.zarr").sizes["row"] == 3


def test_files_in_the_work_folder_are_not_deleted(tmp_path):
    (notes := tmp_path / ".sky.csv.writing/notes.txt").parent.mkdir()
    notes.write_text("mine")
    with pytest.raises(arm.ArmillaryError, match="holds files that Armillary did not write"):
        arm.export({"a": [1]}, tmp_path / "sky.csv")
    assert notes.read_text() == "mine"


def test_a_diagnosis_is_not_saved_over_its_data_or_its_layouts(tmp_path):
    rows = np.random.default_rng(0).normal(size=(200, 2))
    table, layout = tmp_path / "rows.csv", tmp_path / "layout.csv"
    pd.DataFrame(rows, columns=["a", "b"]).to_csv(table, index=False)
    pd.DataFrame(rows, columns=["x", "y"]).to_csv(layout, index=False)
    diagnosis = arm.diagnose(table, {"umap": layout}, features=["a", "b"], sweep=[5])
    for path in table, layout:
        with pytest.raises(arm.ArmillaryError, match="would destroy the input"):
            diagnosis.save(path, overwrite=True)


def test_an_image_replaces_only_an_image():
    Path("soft.svg").symlink_to("parts/a.csv")
    view = views.scree("p.zarr")
    with pytest.raises(arm.ArmillaryError, match="is not an image"):
        views.save(view, "soft.svg", overwrite=True)
    for _ in range(2):
        views.save(view, "scree.svg", overwrite=True)
