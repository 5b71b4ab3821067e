"""A command is stopped at a random moment. Its output is the old or the new, and a rerun ends it.

`HYPOTHESIS_PROFILE=long` makes many rounds of it.
"""

import random
import shlex
import shutil
import signal
from contextlib import chdir, suppress
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import xarray as xr

import armillary as arm
from armillary.store.atomic import recover
from armillary.store.stores import read_store
from command_line import type_in
from processes import ARMILLARY, IS_LONG, running, until

FIT = "--features * --grid 6x8 --algorithm batch --tol 0"
RECIPE = """
[steps]
sky = { command = "ingest", sources = "../*.csv", output = "sky.zarr" }
map = { command = "fit pca", catalogue = "sky.zarr", features = "*", output = "map.zarr" }
out = { command = "project", model = "map.zarr", catalogue = "sky.zarr", output = "out.zarr" }
"""
# What makes an old output, and what is stopped while it replaces that.
JOBS = {
    "ingest": ("ingest ../first.csv -o out.zarr", "ingest ../second.csv -o out.zarr --overwrite"),
    "append": ("ingest ../first.csv -o out.zarr", "ingest ../second.csv -o out.zarr --append"),
    "fit": (
        f"fit som ../sky.zarr -o out.zarr {FIT} --max-iter 2",
        f"fit som ../sky.zarr -o out.zarr {FIT} --max-iter 20 --overwrite",
    ),
    "project": (
        "project ../map.zarr ../first.csv -o out.zarr",
        "project ../map.zarr ../sky.zarr -o out.zarr --overwrite",
    ),
    "export": (
        "export ../first.csv -o out.parquet",
        "export ../sky.zarr -o out.parquet --overwrite",
    ),
    "run": ("run ../job.toml --folder . --set sky.sample=500", "run ../job.toml --folder ."),
}
STOPS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
ROUNDS = list(product(range(3), JOBS, STOPS)) if IS_LONG else [(0, "append", signal.SIGKILL)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("kills")):
        rows = np.random.default_rng(0).normal(size=(300_000, 3)).cumsum(axis=1).round(3)
        table = pd.DataFrame(rows, columns=["a", "b", "c"])
        arm.export(arm.open(table[:1000]), "first.csv")
        arm.export(arm.open(table[1000:]), "second.csv")
        Path("job.toml").write_text(RECIPE)
        if IS_LONG:
            type_in("ingest *.csv -o sky.zarr")
            type_in(f"fit som first.csv -o map.zarr {FIT} --max-iter 2")
    return folder


def results():
    """What the output holds. A recipe's earlier stores must open too."""
    if Path("out.parquet").exists():
        return arm.open("out.parquet").compute()
    stores = {path.name: arm.open(path).compute() for path in Path().glob("[sm]*.zarr")}
    assert all(store.attrs["id"] for store in stores.values())
    recover("out.zarr")
    return read_store(Path("out.zarr")).compute()  # without the columns of its catalogue


def work_until(driver, enough):
    """Seconds of computing from the claim of the output. Unlike the clock, they ignore the load."""
    process, spent = psutil.Process(driver.pid), 0
    until(lambda: any(Path().glob(".*.lock")), pause=0.001)
    start = sum(process.cpu_times())

    def is_time():
        nonlocal spent
        with suppress(psutil.NoSuchProcess):
            spent = sum(process.cpu_times()) - start
        return spent >= enough or driver.poll() is not None

    until(is_time, pause=0.001)
    return spent


@cache
def undisturbed(root, job):
    """A folder with the old output, that output, the new one, and the work between them."""
    (before := root / f"{job}-before").mkdir()
    with chdir(before):
        type_in(JOBS[job][0])
        old = results()
    with (
        chdir(shutil.copytree(before, root / f"{job}-after")),
        running(*ARMILLARY, *shlex.split(JOBS[job][1])) as driver,
    ):
        work = work_until(driver, float("inf"))
        assert driver.wait() == 0, driver.stderr.read()
        return before, old, results(), work, set(Path().iterdir())


@pytest.mark.parametrize(("turn", "job", "stop"), ROUNDS, ids=str)
def test_a_command_stopped_at_a_random_moment(root, turn, job, stop, monkeypatch, record_property):
    before, old, new, work, files = undisturbed(root, job)
    assert not old.equals(new)
    monkeypatch.chdir(shutil.copytree(before, root / f"{job}-{stop}-{turn}"))
    moment = work * random.Random(f"{job} {stop} {turn}").random()
    with running(*ARMILLARY, *shlex.split(JOBS[job][1])) as driver:
        work_until(driver, moment)
        driver.send_signal(stop)
        status, said = driver.wait(120), driver.stderr.read()
    record_property("status", status)
    assert status in (0, -stop, 128 + stop), said
    assert "Traceback" not in said
    assert "error" not in said
    if status == 128 + stop:
        assert not list(Path().glob(".*"))
    left = results()
    assert left.equals(new) or (status and left.equals(old))

    type_in(JOBS[job][1])
    xr.testing.assert_equal(results(), new)
    assert set(Path().iterdir()) == files
