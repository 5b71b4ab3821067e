"""A real SLURM on this machine, with all traffic on loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from numpy.testing import assert_array_equal

from armillary import ArmillaryError
from armillary.parallel import jobqueue
from armillary.parallel.cluster_config import ClusterFile, resolve
from armillary.parallel.clusters import connect
from processes import (
    ROOT,
    after_each_pass,
    assert_only_tls_ports,
    listening_addresses,
    private_slurm,
    scratch_folder,
    until,
)
from surveys import long_catalogue, patient_som


@pytest.fixture(scope="module")
def slurm_conf(require, tmp_path_factory):
    require(shutil.which("slurmctld") and os.geteuid() == 0, "SLURM and root")
    with private_slurm(tmp_path_factory.mktemp("slurm")) as conf:
        yield conf


@pytest.fixture
def slurm(slurm_conf, tmp_path, monkeypatch):
    """Makes a cluster file for the private SLURM, with more `settings` and `options`."""
    monkeypatch.setenv("SLURM_CONF", str(slurm_conf))
    monkeypatch.chdir(tmp_path)

    def file(settings="workers = 1", options=""):
        path = tmp_path / "slurm.toml"
        path.write_text(f"""
            kind = "slurm"
            poll = 0.3
            {settings}
            [options]
            cores = 1
            memory = "2 GB"
            interface = "lo"
            {options}
        """)
        return path

    return file


def jobs(state="pending,running"):
    listed = subprocess.check_output(["squeue", "--noheader", "--format=%i", f"--states={state}"])
    return listed.decode().split()


def test_a_fit_over_tls_outlives_a_walltime_and_a_cancelled_job(slurm):
    sky = long_catalogue("sky.zarr").chunk(row=20_000)
    undisturbed, used = patient_som().fit(sky), set()

    def retire_now(dask_worker):
        """What the worker's own timer does, shortly before the walltime."""
        assert 0.8 * 3600 < dask_worker.lifetime < 0.95 * 3600
        dask_worker.loop.call_later(0.1, dask_worker.close_gracefully)

    def disturb(number):
        used.update(jobs("running"))
        if number == 2:
            client.run(retire_now)
            until(lambda: not client.nthreads())
        if number == 4:
            subprocess.run(["scancel", *jobs()], check=True)

    before = listening_addresses([psutil.Process()])
    with connect(slurm('workers = 1\nwalltime = "01:00:00"')) as client:
        assert_only_tls_ports(client, before)
        scratch, (key,) = scratch_folder(client), Path().rglob("*.key.*")
        assert not (scratch.stat().st_mode | key.stat().st_mode) & 0o077
        with after_each_pass(disturb):
            assert_array_equal(patient_som().fit(sky).nodes_, undisturbed.nodes_)
    assert len(used) == 3
    assert not scratch.exists()
    assert not jobs()


def test_a_driver_job_that_is_cancelled_takes_its_workers_along(slurm, monkeypatch):
    Path("recipe.toml").write_text("""
        [steps.sky]
        command = "simulate"
        rows = 30_000_000
        output = "sky.zarr"
    """)
    monkeypatch.setenv("ARMILLARY", str(Path(sys.executable).with_name("armillary")))
    # Of its four processors, the node has two left for three jobs: one has to wait.
    batch = [ROOT / "cluster-config/run.sbatch", "recipe.toml", "--on", slurm("workers = 3")]
    driver = subprocess.check_output(["sbatch", "--parsable", *batch], text=True).strip()
    until(lambda: any(Path().glob(".sky.zarr.*/new/sky.zarr/id/c.*")))
    assert jobs("pending")
    subprocess.run(["scancel", driver], check=True)
    until(lambda: not jobs("pending,running,completing"), 40)
    assert "Stopped by SIGTERM" in Path(f"armillary-{driver}.log").read_text()
    assert not Path("sky.zarr").exists()
    assert not list(Path().rglob("*.key.*"))


def test_the_users_own_filters_hide_no_job_from_listing_or_cancelling(slurm, monkeypatch):
    file = resolve(slurm(options='job_extra_directives = ["--hold"]'))
    with monkeypatch.context() as patch:
        for name in ("SQUEUE_PARTITION", "SCANCEL_PARTITION"):
            patch.setenv(name, "other")
        patch.setenv("SQUEUE_STATES", "running")
        with jobqueue._cluster(file) as cluster:
            keeper = jobqueue.JobKeeper(cluster, file)
            keeper.replace_ended_jobs()
            (job,) = cluster.workers.values()
            assert keeper._queued() == {job.job_id}
    assert not jobs()


@pytest.mark.parametrize("kind", ["slurm", "pbs"])
def test_a_queue_that_hangs_counts_as_not_answering(kind, tmp_path, monkeypatch):
    command = tmp_path / jobqueue.JOBS[kind].list_command.split()[0]
    command.write_text("#!/bin/sh\nexec sleep 1000\n")
    command.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(jobqueue, "LISTING_SECONDS", 0.1)
    assert jobqueue.JobKeeper(None, ClusterFile(kind=kind, workers=1))._queued() is None


def test_jobs_that_die_at_once_end_the_wait_and_name_their_logs(slurm):
    with (
        pytest.raises(ArmillaryError, match=r"ended before their workers .* in .*armillary-jobs"),
        connect(slurm(options='job_script_prologue = ["exit 1"]')),
    ):
        pass
    assert not jobs()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('queue = "absent"', "(?i)refused the jobs.*partition"),
        ("processes = 20", "Each worker would have 100 MB"),
        ("corse = 2", "options are wrong.*corse"),
    ],
)
def test_wrong_options_are_named(slurm, options, message):
    with pytest.raises(ArmillaryError, match=message), connect(slurm(options=options)):
        pass
