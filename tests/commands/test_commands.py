import inspect
import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
from dataclasses import fields
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import armillary as arm
from armillary.commands.application import COMMANDS
from armillary.io.options import ReadOptions
from armillary.options.base import flag
from armillary.views.report import report
from command_line import refusal, type_in
from processes import ARMILLARY, ROOT, listening_hosts, running

COLOURS = "--features u-g --features g-r --features r-i --features i-z --features r"
BY_COMMAND = {step.command: step for step in COMMANDS}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = np.random.default_rng(0).normal(size=(400, 3)).cumsum(axis=1)
    pd.DataFrame(rows, columns=["a", "b", "c"]).assign(name="x").to_csv("t.csv", index=False)
    return tmp_path


@pytest.fixture
def som():
    type_in("fit som t.csv -o som.zarr --features ? --grid 4x5")
    return arm.load("som.zarr")


@pytest.mark.parametrize("model", ["som --grid 24x24", "gtm --max-iter 30", "pps --max-iter 30"])
def test_the_main_job_separates_stars_galaxies_and_quasars(data, model):
    said = type_in(f"ingest {data}/survey/sdss_dr14_star_galaxy_qso.csv -o sky.zarr").out
    assert "10,000 rows and 18 columns" in said
    type_in(f"fit {model} sky.zarr -o map.zarr {COLOURS}")
    type_in("project map.zarr sky.zarr -o placed.zarr")
    type_in("export placed.zarr -o placed.parquet")
    table = pd.read_parquet("placed.parquet")
    places = table.filter(regex="^map_[xyz]$")
    assert cross_val_score(KNeighborsClassifier(), places, table["class"]).mean() > 0.85


@pytest.mark.parametrize(
    ("options", "estimator"),
    [
        (
            "som --grid 4x6 --lattice hexagonal --toroidal --sigma-end 0.5 --scale robust --seed 3",
            arm.SOM(
                grid=(4, 6),
                lattice="hexagonal",
                toroidal=True,
                sigma_end=0.5,
                scale="robust",
                random_state=3,
            ),
        ),
        (
            "gtm --grid 5x4 --basis 3x2 --max-iter 4 --tol 0 --regularization 0 --where a>0",
            arm.GTM(grid=(5, 4), basis=(3, 2), max_iter=4, tol=0, regularization=0, where="a>0"),
        ),
        (
            "pps --nodes 40 --basis 9 --alpha 0.7 --algorithm online --passes 0 --max-iter 3",
            arm.PPS(n_nodes=40, basis=9, alpha=0.7, algorithm="online", n_passes=0, max_iter=3),
        ),
    ],
)
def test_a_command_fits_what_python_fits(options, estimator):
    type_in(f"fit {options} t.csv -o map.zarr --features a --features b --features c")
    expected = estimator.set_params(features=["a", "b", "c"]).fit(arm.open("t.csv"))
    assert_array_equal(arm.load("map.zarr").nodes_, expected.nodes_)


@pytest.mark.parametrize(
    ("command", "function"),
    [
        ("simulate", arm.simulate),
        ("ingest", arm.ingest),
        ("ingest", ReadOptions),
        ("fit som", arm.SOM),
        ("fit gtm", arm.GTM),
        ("fit pps", arm.PPS),
        ("explore", arm.explore),
        ("report", report),
        ("export", arm.export),
    ],
)
def test_every_python_keyword_is_an_option(command, function):
    spelled = {"n_nodes": "nodes", "n_passes": "passes", "random_state": "seed"}
    spelled |= {"transforms": "transform", "browser": "no_browser", "blanks": "missing"}
    parameters = inspect.signature(function).parameters.values()
    keywords = {spelled.get(p.name, p.name) for p in parameters if p.kind != p.VAR_KEYWORD}
    assert keywords - {"block", "provenance"} <= set(BY_COMMAND[command].options())


@pytest.mark.parametrize("command", BY_COMMAND)
def test_help_and_manual_cover_each_command(command):
    shown, step = type_in(f"{command} --help").out, BY_COMMAND[command]
    assert f"armillary {command.split()[0]}" in (ROOT / "docs/commands.md").read_text()
    for field in fields(step):
        if not step.options()[field.name].positional:
            assert flag(field.name) in shown


def test_help_loads_nothing_heavy():
    loaded = subprocess.run(
        [sys.executable, "-X", "importtime", *ARMILLARY[1:], "fit", "som", "--help"],
        capture_output=True,
        text=True,
    ).stderr
    packages = set(re.findall(r"\| +(\w+)$", loaded, re.MULTILINE))
    assert "typer" in packages
    assert not packages & {"numpy", "dask", "pandas", "rich", "numba"}


def test_info_describes_tables_models_and_projections(som):
    type_in("project som.zarr t.csv -o placed.zarr")
    columns = json.loads(type_in("info t.csv --json").out)["columns"]
    assert [column["name"] for column in columns] == ["a", "b", "c", "name"]
    assert columns[0]["max"] == pytest.approx(pd.read_csv("t.csv")["a"].max())
    assert re.search(r"^nodes +20$", type_in("info som.zarr").out, re.MULTILINE)
    assert re.search(r"^node +int32", type_in("info placed.zarr").out, re.MULTILINE)


def test_a_dry_run_counts_the_features_and_writes_nothing(folder):
    said = type_in("fit gtm t.csv --features a-b --features c --dry-run").out
    assert "400" in said
    assert re.search(r"^a ?- ?b ", said, re.MULTILINE)
    assert list(folder.iterdir()) == [folder / "t.csv"]


def test_another_survey_is_projected_under_its_own_names(som):
    pd.read_csv("t.csv").rename(columns={"a": "A_AUTO"}).drop(columns="c").to_csv("other.csv")
    type_in("project som.zarr other.csv -o p.zarr --column a=A_AUTO --absent c --where b>0")
    placed, table = arm.open("p.zarr"), pd.read_csv("t.csv")
    assert_array_equal(placed["node"], som.predict(table[["a", "b"]].assign(c=np.nan)))
    assert_array_equal(placed["selected"], table["b"] > 0)


def test_a_codebook_is_adopted_as_it_is():
    Path("map.cod").write_text("2 rect 2 1 gaussian\n#n a b\n-1 -2\n1 2\n")
    type_in("fit som t.csv -o map.zarr --codebook map.cod")
    np.testing.assert_allclose(arm.load("map.zarr").nodes_, [[-1, -2], [1, 2]])


def test_new_rows_are_never_added_to_another_projection(som):
    type_in("ingest t.csv -o sky.zarr")
    type_in("ingest t.csv -o other.zarr")
    type_in("fit som t.csv -o second.zarr --start-from som.zarr")
    add = "project som.zarr sky.zarr -o placed.zarr --new-rows"
    type_in(add)
    assert "all 400 rows already" in type_in(add).out
    assert "another model" in refusal(add.replace("som.zarr", "second.zarr"))
    assert "first rows of other.zarr" in refusal(add.replace("sky.zarr", "other.zarr"))
    assert "other settings" in refusal(f"{add} --projection triangle")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("info absent.csv", "absent.csv"),
        ("ingest t.csv", "--output is missing"),
        ("ingest t.csv -o t.csv --overwrite", "would destroy the input"),
        ("simulate --rows 0 -o new.zarr", "--rows is 0"),
        ("simulate --rows 100000000000 -o som.zarr", "som.zarr exists"),
        ("simulate -o new.zarr --on nowhere", "--on nowhere"),
        ("fit som t.csv -o new.zarr", "--features"),
        ("fit som t.csv -o new.zarr --features d", "d"),
        ("fit som t.csv -o new.zarr --features name", "text"),
        ("fit som t.csv -o new.zarr --features a --grid 32", "--grid is '32'"),
        ("fit som t.csv -o new.zarr --features a --grid 99999x99999", "at most"),
        ("fit gtm t.csv -o new.zarr --features a --tol nan", "--tol is nan"),
        ("fit gtm t.csv -o new.zarr --start-from som.zarr", "only from a fitted GTM"),
        ("fit pps t.csv -o new.zarr --grid 8x8", "sphere has no grid"),
        ("fit som som.zarr -o new.zarr", "som.zarr"),
        ("fit som t.csv -o som.zarr --on tcp://127.0.0.1:1", "som.zarr exists"),
        ("project t.csv som.zarr -o new.zarr", "t.csv"),
        ("project som.zarr t.csv -o new.zarr --projection mean", "projection is 'mean'"),
        ("drift t.csv t.csv", "not a projection"),
        ("export som.zarr -o new.xlsx", "names no format"),
        ("explore t.csv --no-browser", "t.csv"),
        ("run t.csv", "not valid TOML"),
    ],
)
def test_bad_input_gets_a_short_message_and_changes_nothing(som, folder, line, message):
    before = {path: path.stat().st_size for path in folder.rglob("*")}
    said = refusal(line)
    assert message in said
    assert len(said) < 400
    assert {path: path.stat().st_size for path in folder.rglob("*")} == before


def test_without_cupy_the_gpu_is_refused_before_workers_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "needs CuPy" in refusal("fit som t.csv -o new.zarr --gpu --on 1000")


def test_a_terminal_sees_progress_with_a_time_estimate():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    line = [*ARMILLARY, "simulate", "--rows", "100000000", "-o", "sky.zarr"]
    with running(*line, stderr=terminal), os.fdopen(screen, "rb", 0) as shown:
        os.close(terminal)
        seen = b""
        while not re.search(rb"\d+%.*<\d\d:\d\d", seen):
            seen += shown.read(999)
    assert b"rows/s" in seen


def test_the_demo_serves_its_map_on_loopback_until_ctrl_c():
    with running(*ARMILLARY, "demo", "--rows", "3000", "--no-browser") as demo:
        url = demo.stdout.readline().split()[-1]
        assert listening_hosts([psutil.Process(demo.pid)]) == {"127.0.0.1"}
        with build_opener(ProxyHandler({})).open(url) as page:
            assert b"<title>Armillary</title>" in page.read()
        demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 0
    assert arm.open("armillary-demo/placed.zarr")["coordinates"].shape == (3000, 2)
