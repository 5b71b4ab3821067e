"""Workers as SLURM or PBS jobs: submitted, replaced as they end, and cancelled afterwards."""

import getpass
import logging
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dask.utils import parse_bytes
from dask_jobqueue import JobQueueCluster
from dask_jobqueue.core import Job
from dask_jobqueue.pbs import PBSJob
from dask_jobqueue.slurm import SLURMJob
from distributed import Client, Status

from armillary.errors import ArmillaryError
from armillary.parallel.allocator import WORKER_ENVIRONMENT
from armillary.parallel.cluster_config import LOOPBACK, NO_HTTP, ClusterFile
from armillary.parallel.workers import require_memory, watchdog

log = logging.getLogger(__name__)

LISTING_SECONDS = 30
# Dask imports from its scratch folder, whose usual name another user may have taken first.
PRIVATE_SCRATCH = [
    'armillary_scratch="$(mktemp -d)"',
    """trap 'rm -rf "$armillary_scratch"' EXIT""",
    'export DASK_TEMPORARY_DIRECTORY="$armillary_scratch"',
]


class QueuedJob(Job):
    """A job that records the queue's refusal. Raising it would keep the cluster from closing."""

    submit_command: Any
    list_command: str  # prints a user's unfinished jobs, each starting with its number
    refusal = ""

    async def start(self) -> None:
        try:
            await super().start()
        except RuntimeError as error:
            self.refusal = str(error).rpartition("stderr:")[2].strip()
            self.status = Status.running

    async def close(self) -> None:
        await super().close()
        self.status = Status.closed

    @staticmethod
    async def _call(cmd: list[str], **keywords: Any) -> str:
        return await Job._call(cmd, env=_without_filters(), **keywords)


def _without_filters() -> dict[str, str]:
    """The environment without variables such as SQUEUE_STATES, which would hide some jobs."""
    filters = ("SQUEUE_", "SCANCEL_")
    return {name: value for name, value in os.environ.items() if not name.startswith(filters)}


class Slurm(QueuedJob, SLURMJob):
    list_command = "squeue --noheader --all --format=%i --user"


class Pbs(QueuedJob, PBSJob):
    list_command = "qselect -u"


JOBS: dict[str, type[QueuedJob]] = {"slurm": Slurm, "pbs": Pbs}


@contextmanager
def submit(file: ClusterFile) -> Iterator[Client]:
    """Submit the jobs, and yield a client as soon as the first worker has connected."""
    with _cluster(file) as cluster, Client(cluster) as client:
        keeper = JobKeeper(cluster, file)
        keeper.wait_for_first_worker()
        with watchdog(client, keeper.replace_ended_jobs, file.poll):
            yield client


def cluster_keywords(file: ClusterFile) -> dict[str, Any]:
    """The keywords for dask-jobqueue: Armillary's defaults, overridden by the file's options."""
    options = dict(file.options)
    hours, minutes, seconds = map(int, file.walltime.split(":"))
    walltime = 3600 * hours + 60 * minutes + seconds
    # A worker that retires before the walltime hands its blocks on; one that is killed cannot.
    retire = ["--lifetime", f"{0.9 * walltime:.0f}s", "--lifetime-stagger", f"{walltime // 25}s"]
    private = ["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0", "--preload", NO_HTTP]
    prologue = [f"cd {shlex.quote(str(Path.cwd()))}", *PRIVATE_SCRATCH]
    prologue += [f"export {name}={size}" for name, size in WORKER_ENVIRONMENT.items()]
    return {
        "job_cls": JOBS[file.kind],
        "job_name": "armillary",
        "python": shlex.quote(sys.executable),
        "walltime": file.walltime,
        "security": file.tls or None,
        # Spelled so, it makes a worker listen on its route to the scheduler. With dask-jobqueue's
        # "tls://", a node without a default route may give the others its loopback address.
        "protocol": "tls" if file.tls else "tcp",
        "log_directory": file.logs,
        "shared_temp_directory": file.logs,
        "silence_logs": "critical",
        "job_script_prologue": [*prologue, *options.pop("job_script_prologue", [])],
        "worker_extra_args": [*retire, *private, *options.pop("worker_extra_args", [])],
        "scheduler_options": file.status_pages | options.pop("scheduler_options", {}),
    } | options


@contextmanager
def _cluster(file: ClusterFile) -> Iterator[JobQueueCluster]:
    if not shutil.which(command := JOBS[file.kind].submit_command):
        raise ArmillaryError(
            f"A {file.kind} cluster needs the command `{command}`, which this machine lacks. "
            "Run from a login node, or use local workers: --on 4."
        )
    Path(file.logs).mkdir(parents=True, exist_ok=True)
    try:
        cluster = JobQueueCluster(**cluster_keywords(file))
    except (ValueError, TypeError, RuntimeError) as error:
        reason = str(error).partition(" Very likely")[0]
        raise ArmillaryError(f"The cluster file's options are wrong: {reason}") from error
    with ExitStack() as stack:
        # dask-jobqueue leaves the deleting of its TLS files to the garbage collector.
        for name in {"_job_key", "_job_cert", "_job_ca_file"} & vars(cluster).keys():
            stack.enter_context(getattr(cluster, name))
        stack.enter_context(cluster)
        require_memory(parse_bytes(cluster._dummy_job.worker_process_memory))
        yield cluster


class JobKeeper:
    """Keeps the wanted number of workers in the queue.

    Dask's adaptive scaling would not do: it overlooks the end of a job that held several workers,
    and waits for ever on a job that fails before its workers connect.
    """

    def __init__(self, cluster: JobQueueCluster, file: ClusterFile) -> None:
        self.cluster, self.file = cluster, file
        self._worked: set[str] = set()
        self._failures = 0  # in a row

    def wait_for_first_worker(self) -> None:
        self._fill()
        jobs = list(self.cluster.workers.values())
        if not (accepted := sum(not job.refusal for job in jobs)):
            raise ArmillaryError(f"{self.file.kind} refused the jobs: {jobs[0].refusal}")
        log.info("Submitted %d %s job(s); waiting for a worker", accepted, self.file.kind)
        last_check = time.monotonic()
        while not self.cluster.observed:
            time.sleep(0.1)
            if time.monotonic() - last_check > self.file.poll:
                self.replace_ended_jobs()
                last_check = time.monotonic()
        self._idle_jobs()

    def replace_ended_jobs(self) -> None:
        idle = self._idle_jobs()
        if (queued := self._queued() if idle else set()) is None:
            return
        ended = {name: job for name, job in idle.items() if job.job_id not in queued}
        for job in ended.values():
            log.info("Replacing a job: %s", job.refusal or f"{job.job_id} has ended")
            self._failures = 0 if job.job_id in self._worked else self._failures + 1
        # A limit on queued jobs refuses some for as long as the others wait.
        waiting = len(ended) < len(idle) and all(job.refusal for job in ended.values())
        if self._failures > len(self.cluster.workers) and not (self.cluster.observed or waiting):
            raise ArmillaryError(
                f"{self._failures} {self.file.kind} jobs in a row ended before their workers "
                f"connected. Their logs are in {Path(self.file.logs).resolve()}."
            )
        if ended:
            self.cluster.sync(self.cluster.scale_down, list(ended))
        self._fill()

    def _idle_jobs(self) -> dict[str, QueuedJob]:
        """The jobs with no worker connected, by name. Remembers the others."""
        workers = self.cluster.observed
        busy = workers | {name.rpartition("-")[0] for name in workers}
        jobs = self.cluster.workers.copy()
        self._worked |= {job.job_id for name, job in jobs.items() if name in busy}
        return {name: job for name, job in jobs.items() if name not in busy}

    def _queued(self) -> set[str] | None:
        """The user's unfinished jobs; None while the queue does not answer."""
        command = [*JOBS[self.file.kind].list_command.split(), getpass.getuser()]
        try:
            listed = subprocess.check_output(
                command,
                env=_without_filters(),
                stderr=subprocess.DEVNULL,
                text=True,
                timeout=LISTING_SECONDS,
            )
        except subprocess.SubprocessError:
            return None
        return {job.split(".")[0] for job in listed.split()}

    def _fill(self) -> None:
        async def scale() -> None:
            self.cluster.scale(self.file.workers)
            await self.cluster

        self.cluster.sync(scale)
