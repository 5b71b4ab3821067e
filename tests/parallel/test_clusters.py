import json
import os
import socket
import ssl
import subprocess
from unittest.mock import Mock
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import dask
import numpy as np
import psutil
import pytest
from dask.sizeof import sizeof
from dask_jobqueue import JobQueueCluster
from distributed import LocalCluster
from scipy import sparse

from armillary import ArmillaryError
from armillary.parallel import clusters, gpu
from armillary.parallel.block import Block
from armillary.parallel.cluster_config import ClusterFile, resolve
from armillary.parallel.clusters import connect, worker_environments
from armillary.parallel.jobqueue import cluster_keywords
from processes import (
    ROOT,
    alive,
    assert_only_tls_ports,
    free_port,
    listening_addresses,
    scratch_folder,
    until,
)

CONFIG = ROOT / "cluster-config"


def turns_away_a_stranger(address):
    """Dask greets whoever it admits."""
    keyless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    keyless.check_hostname, keyless.verify_mode = False, ssl.CERT_NONE
    with socket.create_connection(("127.0.0.1", urlsplit(address).port)) as plain:
        try:
            with keyless.wrap_socket(plain) as stranger:
                return not stranger.recv(1)
        except OSError:
            return True


def test_local_workers_are_private_each_see_one_gpu_and_end(tmp_path, monkeypatch):
    def pretend_that_only_device_3_exists():
        cupy = gpu._cupy = Mock()
        exists = os.environ["CUDA_VISIBLE_DEVICES"] == "3"
        cupy().cuda.runtime.memGetInfo.side_effect = [(9, 9)] * 2 if exists else RuntimeError

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    file = tmp_path / "here.toml"
    file.write_text((CONFIG / "workstation.toml").read_text().replace("workers = 4", "workers = 2"))
    before = listening_addresses([psutil.Process()])
    with connect(file, gpu=True) as client:
        workers = list(map(psutil.Process, client.run(os.getpid).values()))
        assert dask.delayed(os.getpid)().compute() in [worker.pid for worker in workers]
        assert_only_tls_ports(client, before)
        assert all(map(turns_away_a_stranger, [client.scheduler.address, *client.nthreads()]))
        scratch = scratch_folder(client)
        assert not scratch.stat().st_mode & 0o077
        client.run(pretend_that_only_device_3_exists)
        with pytest.raises(ArmillaryError, match="1 of 2 workers cannot use a GPU"):
            gpu.require_gpu()
        assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["3", "5"]
        assert all(client.run(os.getenv, "MALLOC_MMAP_MAX_").values())
        assert list(client.nthreads().values()) == [2, 2]
    assert not alive(workers)
    assert not scratch.exists()
    assert dask.delayed(os.getpid)().compute() == os.getpid()


def test_more_workers_than_gpus_are_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(ArmillaryError, match="2 workers need a GPU each"):
        worker_environments(2, gpu=True)
    with (
        pytest.raises(ArmillaryError, match="would share one GPU"),
        connect(CONFIG / "slurm.toml", gpu=True),
    ):
        pass


def test_a_scheduler_is_reached_by_address_or_file_and_left_running(cluster, tmp_path):
    file = tmp_path / "scheduler.json"
    file.write_text(json.dumps({"address": cluster.scheduler_address}))
    for on in (cluster.scheduler_address, cluster.scheduler_address.removeprefix("tcp://"), file):
        with connect(on) as client:
            assert len(client.nthreads()) == 2


def test_an_address_with_no_scheduler_is_named():
    address = f"tcp://127.0.0.1:{free_port()}"
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
        pytest.raises(ArmillaryError, match=f"Cannot reach the scheduler of on=.{address}"),
        connect(address),
    ):
        pass


def test_a_task_that_kills_every_worker_suggests_memory():
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        pytest.raises(ArmillaryError, match="lack of memory"),
        connect(1),
    ):
        dask.delayed(os._exit)(1).compute()


def one_worker(folder, memory):
    file = folder / "small.toml"
    file.write_text(f'kind = "local"\nworkers = 1\n[options]\nmemory_limit = "{memory}"')
    return file


def test_a_worker_that_is_short_of_memory_finishes_its_work(tmp_path):
    def fill(share):
        return np.ones(int(share * 500e6) - psutil.Process().memory_info().rss, np.uint8)

    def has_paused(dask_worker):
        return dask_worker.status.name == "paused"

    def used():
        return psutil.Process().memory_info().rss / 500e6

    with connect(one_worker(tmp_path, "500 MB")) as client:
        client.submit(lambda: fill(0.87).size).result()
        until(lambda: client.submit(used, pure=False).result(60) < 0.6)  # freed, so given back

        client.run(lambda dask_worker: setattr(dask_worker, "held", fill(0.87)))
        until(lambda: all(client.run(has_paused).values()))
        assert client.submit(used, pure=False).result(60) > 0.8


def test_workers_with_too_little_memory_to_start_are_refused(tmp_path):
    with (
        pytest.raises(ArmillaryError, match="would have 60 MB"),
        connect(one_worker(tmp_path, "60 MB")),
    ):
        pass


def test_the_loss_of_all_local_workers_ends_the_wait(monkeypatch):
    monkeypatch.setattr(clusters, "RESTART_SECONDS", 0)
    with pytest.raises(ArmillaryError, match="All local workers have died"), connect(1) as client:
        client.retire_workers(list(client.nthreads()), close_workers=True)
        dask.delayed(abs)(-1).compute()


def test_dask_knows_the_size_of_a_block():
    values = np.ones((1000, 20), np.float32)
    assert sizeof(Block(values, values + 1, weights=np.ones(1000))) == pytest.approx(168_000, 0.01)
    assert sizeof(Block(sparse.csr_array(values))) == pytest.approx(164_000, 0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('kind = "slurm"', "workers is missing"),
        ('kind = "sge"\nworkers = 2', "kind is 'sge'"),
        ('kind = "pbs"\nworkers = 2\nwaltime = "1"', "waltime is not a setting. Did you mean wall"),
        ('kind = "pbs"\nworkers = 2\nwalltime = "2h"', "walltime is '2h'"),
        ('kind = "slurm"\nworkers = 2\nlogs = "a; touch b"', "logs is 'a; touch b'"),
        ('kind = "local"\nworkers = 5000', "from 1 to 1,024"),
        ("kind = slurm", "line 1"),
    ],
)
def test_a_bad_cluster_file_is_refused_by_key(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(ArmillaryError, match=message):
        resolve(tmp_path / "bad.toml")


@pytest.mark.parametrize("on", ["0", "-2", "four", "absent.toml", "absent.json", __file__])
def test_what_names_no_cluster_is_refused(on):
    with pytest.raises(ArmillaryError, match=r"^on\b"):
        resolve(on)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("slurm", ["#SBATCH -t 04:00:00", "--nworkers 8", "--lifetime 12960s"]),
        ("slurm-gpu", ["#SBATCH --gres=gpu:1", "--nthreads 4", "--lifetime 6480s"]),
        ("pbs", ["#PBS -l walltime=04:00:00", "#PBS -l select=1:ncpus=16", "--nworkers 8"]),
    ],
)
def test_shipped_files_make_jobs_with_tls_that_start_in_any_folder(
    tmp_path, monkeypatch, name, expected
):
    folder = tmp_path / "a folder; $(touch oops)"
    (folder / "armillary-jobs").mkdir(parents=True)
    monkeypatch.chdir(folder)
    file = resolve(CONFIG / f"{name}.toml")
    keywords = cluster_keywords(file) | {"interface": "lo", "python": "pwd; echo"}
    with JobQueueCluster(**keywords) as queue:
        script = queue.job_script()
        assert queue.scheduler_address.startswith("tls://")
    assert all(part in script for part in [*expected, "--protocol tls ", "--tls-key"])
    assert ("--nworkers" in script) == ("gpu" not in name)
    printed = subprocess.check_output(["bash"], input=script, text=True, cwd=tmp_path)
    assert printed.splitlines()[0] == str(folder)
    assert not list(tmp_path.rglob("oops"))


def test_the_dashboard_serves_nothing_without_its_secret(caplog):
    pages = ClusterFile(kind="local", workers=1, dashboard=free_port()).status_pages
    fetch = build_opener(ProxyHandler({})).open
    with LocalCluster(n_workers=0, host="127.0.0.1", scheduler_kwargs=pages):
        url = next(
            word
            for word in caplog.text.split()
            if word.endswith("/status") and pages["http_prefix"] in word
        )
        with fetch(url) as page:
            assert b"bokeh" in page.read()
        for path in "", "status", "status/ws", "sitemap.json", "json/counts.json":
            with pytest.raises(HTTPError, match="403") as refusal:
                fetch(f"http://{urlsplit(url).netloc}/{path}")
            refusal.value.close()
