import json
import os
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from astropy.io import fits

import armillary as arm
from armillary import version
from armillary.io import fingerprints
from armillary.store.atomic import locked
from command_line import refusal, type_in
from processes import ROOT

RECIPE = """
[steps.sky]
command = "ingest"
sources = "sky.csv"
output = "sky.zarr"

[steps.map]
command = "fit som"
catalogue = "sky.zarr"
features = ["a", "b"]
grid = "3x4"
output = "map.zarr"

[steps.placed]
command = "project"
model = "map.zarr"
catalogue = "sky.zarr"
output = "placed.zarr"

[steps.table]
command = "export"
source = "placed.zarr"
output = "placed.csv"
"""


GROWING = """
[steps]
map = { command = "fit som", catalogue = "ref.csv", features = "*", grid = "3x4", output = "m" }
reference = { command = "project", model = "m", catalogue = "ref.csv", output = "r" }
sky = { command = "ingest", sources = ["in/*.csv", "late"], append = true, output = "s" }
placed = { command = "project", model = "m", catalogue = "s", new-rows = true, output = "p" }
drift = { command = "drift", reference = "r", placed = "p", max-score-shift = 1, output = "d.json" }
table = { command = "export", source = "p", output = "placed.csv" }
"""


def write_sky(path, seed=0, shift=0):
    rows = np.random.default_rng(seed).normal(shift, size=(300, 2))
    np.savetxt(path, rows, delimiter=",", header="a,b", comments="")


def steps_run(line="run recipe.toml", status=0):
    return re.findall(r"(\w+): running", type_in(line, status).err)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, in which the recipe has run once."""
    monkeypatch.chdir(tmp_path)
    write_sky("sky.csv")
    (tmp_path / "recipe.toml").write_text(RECIPE)
    assert steps_run() == ["sky", "map", "placed", "table"]
    return tmp_path


@pytest.fixture
def growing(tmp_path, monkeypatch):
    """The working folder, in which a growing survey has passed with its first 600 rows."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["ref.csv", "in/1.csv", "late/1.csv"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_sky(name, seed)
    (tmp_path / "recipe.toml").write_text(GROWING)
    steps_run()
    return tmp_path


def test_only_what_changed_runs_again(folder, monkeypatch):
    assert steps_run() == []
    (folder / "placed.csv").unlink()
    assert steps_run() == ["table"]
    assert steps_run("run recipe.toml --set map.seed=1") == ["map", "placed", "table"]
    assert steps_run("run recipe.toml --set map.seed=1 --on 2") == []
    write_sky("sky.csv", seed=1)
    assert steps_run() == ["sky", "map", "placed", "table"]
    monkeypatch.setattr(version, "code_version", lambda: "9.9")
    assert steps_run() == ["sky", "map", "placed", "table"]


def test_a_copied_folder_is_still_up_to_date(folder, tmp_path_factory):
    moved = tmp_path_factory.mktemp("moved") / "survey"
    shutil.copytree(folder, moved, copy_function=shutil.copyfile)
    assert steps_run(f"run {moved}/recipe.toml") == []


@pytest.mark.parametrize("hashed_bytes", [2**28, 0])
def test_an_edit_that_keeps_size_and_time_is_noticed(tmp_path, monkeypatch, hashed_bytes):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fingerprints, "MAX_HASHED_BYTES", hashed_bytes)
    recipe = 'steps.sky = {command = "ingest", sources = "sky.npy", output = "sky.zarr"}'
    (tmp_path / "recipe.toml").write_text(recipe)
    values = np.zeros((600_000, 1))
    for _ in range(2):
        values[300_000] += 1
        np.save("sky.npy", values)
        os.utime("sky.npy", (1e9, 1e9))
        assert steps_run() == ["sky"]
    assert steps_run() == []


def test_a_damaged_store_is_not_up_to_date(folder):
    (folder / "sky.zarr/NOTES.txt").write_text("mine")
    assert steps_run() == []
    chunk = next((folder / "sky.zarr/a").glob("c*"))
    chunk.write_bytes(bytes(chunk.stat().st_size))
    assert "sky.zarr is damaged" in refusal("run recipe.toml")
    assert steps_run("run recipe.toml --overwrite") == ["sky", "map", "placed", "table"]


def test_a_file_that_an_earlier_version_recorded_is_still_the_recipes(folder):
    path, status = folder / "placed.csv.provenance.json", (folder / "placed.csv").stat()
    former = fingerprints.digest_of([("placed.csv", status.st_size, str(status.st_mtime))])
    path.write_text(json.dumps(json.loads(path.read_text()) | {"output": former, "code": "0.2.0"}))
    assert steps_run() == ["table"]


def test_a_dry_run_says_which_and_why_and_changes_nothing(folder):
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    assert type_in("run recipe.toml --dry-run --set map.grid=5x5").out.splitlines() == [
        "sky: up to date",
        "map: a setting changed: grid",
        "placed: it follows map",
        "table: it follows placed",
    ]
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def test_outputs_record_how_they_were_made(folder):
    made = arm.open("map.zarr").attrs["provenance"]["step"]
    assert made["command"] == "fit som"
    assert made["settings"] == {"features": ["a", "b"], "grid": "3x4", "seed": 0}
    assert made["inputs"] == {"catalogue": [arm.open("sky.zarr").attrs["id"]]}
    assert made["code"].startswith(arm.__version__)
    table = json.loads((folder / "placed.csv.provenance.json").read_text())
    assert table["inputs"] == {"source": [arm.open("placed.zarr").attrs["id"]]}


def test_an_output_that_someone_has_edited_is_kept(folder):
    (folder / "placed.csv").write_text("my notes")
    assert "steps.table.output" in refusal("run recipe.toml --set map.seed=1")
    assert (folder / "placed.csv").read_text() == "my notes"
    assert arm.load("map.zarr").random_state == 0
    assert steps_run("run recipe.toml --overwrite") == ["table"]


def test_a_failed_step_ends_the_run_and_leaves_its_old_output(folder):
    before = arm.open("map.zarr").attrs["id"]
    said = refusal("run recipe.toml --set map.features=absent")
    assert re.search(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d map: failed", said, re.MULTILINE)
    assert "placed:" not in said
    assert arm.open("map.zarr").attrs["id"] == before
    assert steps_run() == []


def test_rows_whose_files_are_gone_are_never_dropped_from_a_growing_catalogue(tmp_path):
    recipe, run = tmp_path / "grow.toml", f"run {tmp_path}/grow.toml"
    recipe.write_text(RECIPE.split("[steps.map]")[0].replace("sky.csv", "*.csv") + "append = true")
    write_sky(tmp_path / "1.csv")
    type_in(run)
    (tmp_path / "1.csv").unlink()
    write_sky(tmp_path / "2.csv", seed=2)
    type_in(run)
    assert "added with another where" in refusal(f"{run} --set sky.where=a>0")
    write_sky(tmp_path / "2.csv", seed=3)
    assert "2.csv has changed" in refusal(run)
    assert arm.open(tmp_path / "sky.zarr").sizes["row"] == 600


def test_a_drifted_batch_is_not_cleared_by_the_next_nor_by_an_upgrade(growing, monkeypatch):
    write_sky("in/2.csv", seed=3, shift=4)
    assert steps_run(status=3) == ["sky", "placed", "drift"]
    assert "drift: its last run failed" in type_in("run recipe.toml --dry-run").out
    write_sky("in/3.csv", seed=4)
    assert "Rows 600 to 899 of p have drifted" in type_in("run recipe.toml", 3).err
    monkeypatch.setattr(version, "code_version", lambda: "9.9")
    assert "Rows 600 to 899 of p have drifted" in type_in("run recipe.toml", 3).err
    assert arm.open("placed.csv").sizes["row"] == 600

    assert steps_run("run recipe.toml --set drift.accept=true") == ["drift", "table"]
    assert steps_run() == []
    write_sky("in/4.csv", seed=5)
    steps_run()
    assert arm.open("placed.csv").sizes["row"] == 1500


def test_a_batch_that_a_stopped_run_placed_is_still_judged(growing):
    (growing / "stopped.toml").write_text(GROWING.split("drift =")[0])
    write_sky("in/2.csv", seed=3, shift=4)
    assert steps_run("run stopped.toml") == ["sky", "placed"]
    write_sky("in/3.csv", seed=4)
    assert "Rows 600 to 899" in type_in("run recipe.toml", 3).err


def test_emptied_sources_add_nothing_but_lost_or_mistyped_ones_fail(growing):
    (growing / "in/1.csv").unlink()
    (growing / "late/1.csv").unlink()
    assert steps_run() == []
    write_sky("late/2.csv", seed=3)
    steps_run()
    assert arm.open("placed.csv").sizes["row"] == 900
    assert steps_run() == []
    assert "No file matches" in refusal("run recipe.toml --set sky.sources=in/*.cvs")
    (growing / "in").rmdir()
    assert "steps.sky.sources: No file matches" in refusal("run recipe.toml")


def test_a_second_run_of_a_recipe_is_refused(folder):
    with locked("placed.csv", "recipe"):
        assert "Another run" in refusal("run recipe.toml --set map.seed=1")
    assert steps_run() == []


def test_goods_maps_a_deep_survey_onto_a_sphere(tmp_path):
    type_in(f"run {ROOT}/pipelines/goods.toml --folder {tmp_path} --set map.max-iter=40")
    pps = arm.load(tmp_path / "goods/map.zarr")
    assert (pps.nodes_.shape, pps.latent_.shape) == ((1024, 21), (1024, 3))
    table = fits.getdata(tmp_path / "goods/placed.fits")
    assert len(table) == 28_405
    _, group = np.unique(table["group"], return_inverse=True)
    counts = np.zeros((1024, 4))
    np.add.at(counts, (table["node"], group), 1)
    assert counts.max(axis=1).sum() / len(table) > 0.85  # the largest group alone has about half
    assert (tmp_path / "goods/report.html").stat().st_size


def test_reprocess_places_only_new_rows_and_stops_at_drift(tmp_path):
    run, home = f"run {ROOT}/pipelines/reprocess.toml --folder {tmp_path}", tmp_path / "reprocess"
    type_in(run)
    assert steps_run(run) == []
    first, refitted = arm.load(home / "map.zarr"), arm.load(home / "refitted.zarr")
    for before, after in zip(first.nodes_.T, refitted.nodes_.T, strict=True):
        assert np.corrcoef(before, after)[0, 1] > 0.9  # node by node, so the map has not turned

    arm.export(arm.simulate(rows=5_000, seed=2), home / "incoming/night-002.parquet")
    log = type_in(run).err
    assert "map: up to date" in log
    assert "Placed 5,000 rows" in log
    placed, whole = arm.open(home / "placed.zarr"), first.project(arm.open(home / "catalogue.zarr"))
    np.testing.assert_array_equal(placed["node"], whole["node"])
    np.testing.assert_array_equal(placed["id"], whole["id"])
    assert json.loads((home / "drift.json").read_text())["rows"] == 5_000

    bright = "mag_I < 23"
    night = arm.simulate(rows=20_000, seed=3)
    arm.export(night, home / "incoming/night-003.parquet", where=bright, missing=99)
    assert steps_run(run, status=3) == ["catalogue", "placed", "drift"]
    assert json.loads((home / "drift.json").read_text())["occupancy_shift"] > 0.5
    assert pq.read_metadata(home / "placed.parquet").num_rows == 25_000
    assert steps_run(run, status=3) == ["drift"]
