"""Nothing that is being read is ever written over, and nobody else's files are deleted."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import armillary as arm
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
    os.link("parts/a.csv", "hard.csv")
    yield
    assert Path("parts/a.csv").read_bytes() == (original / "parts/a.csv").read_bytes()


@pytest.mark.parametrize("step", READERS, ids=lambda step: step.command)
@pytest.mark.parametrize("source", ["p.zarr", "parts/*.csv", "parts"])
def test_no_command_writes_over_what_it_reads(step, source):
    inputs = " ".join(source for spec in step.options().values() if spec.positional)
    line = f"{step.command} {inputs} {NEEDED_OPTIONS.get(step.command, '')} --overwrite -o"
    outputs = ["soft.html"] if step.command == "report" else ["parts/a.csv", "soft.csv", "hard.csv"]
    for output in outputs:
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
