"""Real processes for the tests of commands, clusters and faults. All stay on loopback."""

import logging
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
ARMILLARY = [sys.executable, "-m", "armillary"]
IS_LONG = os.environ.get("HYPOTHESIS_PROFILE") == "long"


def until(condition, seconds=180, pause=0.02):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return value


@contextmanager
def running(*command, **options):
    """A process in a group of its own, killed with its children at the end."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 9)


@contextmanager
def after_each_pass(action):
    """Call `action(number)` in the driver whenever a fit has logged a full pass."""

    def notice(record):
        if match := re.match(r"Pass (\d+)", record.getMessage()):
            action(int(match[1]))

    log = logging.getLogger("armillary.estimators.loop")
    log.setLevel(logging.INFO)
    log.addFilter(notice)
    try:
        yield
    finally:
        log.removeFilter(notice)
        log.setLevel(logging.NOTSET)


def alive(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


def listening_hosts(processes):
    return {address.ip for address in listening_addresses(processes)}


def listening_addresses(processes):
    return {
        connection.laddr
        for process in alive(processes)
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }


def assert_only_tls_ports(client, before):
    """Beyond the addresses `before`, the cluster listens only where it asks for its key."""
    workers = client.scheduler_info()["workers"]
    addresses = [client.scheduler.address, *workers, *(w["nanny"] for w in workers.values())]
    processes = list(map(psutil.Process, client.run(os.getpid).values()))
    processes += [psutil.Process(), *(process.parent() for process in processes)]
    opened = listening_addresses(processes) - before
    assert {f"tls://{host}:{port}" for host, port in opened} == set(addresses)
    assert {host for host, _ in opened} == {"127.0.0.1"}


def scratch_folder(client):
    """The folder that holds Dask's own scratch folder for the first worker."""
    folders = client.run(lambda dask_worker: dask_worker.local_directory)
    return Path(next(iter(folders.values()))).parents[1]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def private_slurm(folder):
    """A one-node SLURM with its own munge daemon. Yields the path for $SLURM_CONF."""
    host = socket.gethostname().split(".")[0]
    key, munge, conf = folder / "munge.key", folder / "munge.socket", folder / "slurm.conf"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    conf.write_text(f"""
        ClusterName=test
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={free_port()}
        SlurmdPort={free_port()}
        SlurmUser=root
        AuthInfo=socket={munge}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SchedulerParameters=batch_sched_delay=0,sched_interval=1
        SlurmdParameters=config_overrides
        MpiDefault=none
        StateSaveLocation={folder}/state
        SlurmdSpoolDir={folder}/spool
        SlurmctldPidFile={folder}/slurmctld.pid
        SlurmdPidFile={folder}/slurmd.pid
        NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000
        PartitionName=all Nodes=ALL Default=YES State=UP
    """)
    env = os.environ | {"SLURM_CONF": str(conf)}
    with ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            stack.enter_context(running(*command, env=env, cwd=folder, stdout=log, stderr=log))

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={munge}", *files)
        until(munge.exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        until(lambda: b"idle" in subprocess.run("sinfo", env=env, capture_output=True).stdout, 60)
        try:
            yield conf
        finally:
            subprocess.run(["scancel", "--me"], env=env)
            until(lambda: not subprocess.check_output(["squeue", "--noheader"], env=env))
