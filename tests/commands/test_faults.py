"""The driver or the scheduler dies. Each command here is a real process."""

import os
import shlex
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from numpy.testing import assert_array_equal

import armillary as arm
from command_line import refusal, type_in
from processes import ARMILLARY, alive, running, until
from surveys import long_catalogue, patient_som

FIT = "fit som sky.zarr -o map.zarr --grid 6x8 --features * --algorithm batch --max-iter 60 --tol 0"


@pytest.fixture(scope="module")
def sky(tmp_path_factory):
    path = tmp_path_factory.mktemp("sky") / "sky.zarr"
    long_catalogue(path)
    return path


@pytest.fixture(scope="module")
def undisturbed(sky):
    return patient_som(max_iter=60).fit(arm.open(sky))


@pytest.fixture(autouse=True)
def folder(sky, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sky.zarr").symlink_to(sky)
    return tmp_path


@contextmanager
def fitting(options=""):
    """The fit, once it has made a few passes."""
    with running(*ARMILLARY, *shlex.split(f"{FIT} {options}")) as driver:
        assert any("Pass 3 " in line for line in driver.stderr)
        yield driver


def assert_resumes(undisturbed, options=""):
    log = type_in(f"{FIT} {options}").err
    assert "Resuming" in log
    assert "Pass 1 " not in log
    assert_array_equal(arm.load("map.zarr").nodes_, undisturbed.nodes_)
    assert not [*Path().glob(".*"), *Path().glob("*.partial")]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=str)
def test_a_stopped_fit_leaves_no_worker_keeps_the_old_model_and_resumes(stop, undisturbed):
    undisturbed.save("map.zarr")
    old = arm.open("map.zarr").attrs["id"]
    with fitting("--overwrite --on 1") as driver:
        workers = psutil.Process(driver.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the workers too.
        (os.killpg if stop == signal.SIGINT else os.kill)(driver.pid, stop)
        status = driver.wait(60)
        until(lambda: not alive(workers), 30)
        said = [line for line in driver.stderr if "Pass" not in line]
    assert workers
    if stop != signal.SIGKILL:
        assert status == 128 + stop
        assert len(said) == 1, said
    assert arm.open("map.zarr").attrs["id"] == old
    assert_resumes(undisturbed, "--overwrite")


def test_ctrl_c_while_the_commands_load_shows_no_traceback():
    script = (
        "import signal, sys; from armillary.commands.cli import main; "
        "sys.addaudithook(lambda event, facts: event == 'import' and facts[0] == 'typer' "
        "and signal.raise_signal(signal.SIGINT)); main(['--help'])"
    )
    with running(sys.executable, "-c", script) as driver:
        assert driver.stderr.read().startswith("Stopped by SIGINT")
        assert driver.wait() == 130


def test_a_second_run_is_refused_and_a_checkpoint_serves_only_its_own_fit(folder):
    with fitting() as driver:
        driver.send_signal(signal.SIGSTOP)
        assert "Another run is writing map.zarr" in refusal(FIT)
    assert not Path("map.zarr").exists()
    checkpoint = {path: path.read_bytes() for path in Path("map.zarr.partial").iterdir()}
    assert checkpoint

    changed = arm.open("sky.zarr").compute()
    changed["a"][-1] += 1
    arm.ingest(changed, "other.zarr")
    for other in (f"{FIT} --seed 1", FIT.replace("sky.zarr", "other.zarr")):
        Path("map.zarr.partial").mkdir(exist_ok=True)
        for path, content in checkpoint.items():
            path.write_bytes(content)
        log = type_in(f"{other} --overwrite").err
        assert "Pass 1 " in log
        assert "Resuming" not in log


def test_a_fit_whose_scheduler_dies_says_so_and_resumes_elsewhere(undisturbed, monkeypatch):
    dask, file = [sys.executable, "-m", "dask"], "--scheduler-file=scheduler.json"
    private = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0", file]
    with (
        running(*dask, "scheduler", "--port=0", *private) as scheduler,
        running(*dask, "worker", "--nthreads=1", "--no-nanny", *private),
    ):
        until(Path("scheduler.json").exists)
        monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "3s")
        with fitting("--on scheduler.json") as driver:
            scheduler.kill()
            said = driver.stderr.read()
            assert driver.wait() == 1
    assert "error: Lost the scheduler" in said
    assert "Traceback" not in said
    assert not Path("map.zarr").exists()
    assert_resumes(undisturbed)


@pytest.mark.parametrize(
    ("line", "stop"),
    [
        ("simulate --rows 100000000 -o out.zarr", signal.SIGKILL),
        ("simulate --rows 100000000 -o out.zarr", signal.SIGTERM),
        ("ingest sky.zarr -o out.zarr", signal.SIGKILL),
        ("project map.zarr sky.zarr -o out.zarr", signal.SIGINT),
        ("export sky.zarr -o out.csv.gz", signal.SIGKILL),
    ],
)
def test_a_stopped_write_leaves_the_old_output_and_no_obstacle(line, stop, undisturbed):
    undisturbed.save("map.zarr")
    output = line.split()[-1]
    (arm.export if "csv" in output else arm.ingest)(arm.open("sky.zarr").head(row=7), output)
    with running(*ARMILLARY, *line.split(), "--overwrite") as driver:
        until(lambda: any(Path().glob(f".*/new/{output}")), pause=0.001)
        driver.send_signal(stop)
        assert driver.wait(60)
    assert arm.open(output).sizes["row"] == 7
    type_in(f"{line.replace('100000000', '120000')} --overwrite")
    assert arm.open(output).sizes["row"] == 120_000
    assert not list(Path().glob(".*"))
