"""`connect` starts or joins the Dask cluster that `--on` names, and cleans up afterwards."""

import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from pathlib import Path
from tempfile import TemporaryDirectory

import dask
from distributed import Client, KilledWorker, LocalCluster
from distributed.system import MEMORY_LIMIT
from distributed.utils import silence_logging_cmgr
from distributed.worker_memory import parse_memory_limit

from armillary.errors import ArmillaryError
from armillary.parallel.allocator import WORKER_ENVIRONMENT
from armillary.parallel.cluster_config import LOOPBACK, NO_HTTP, ClusterFile, resolve
from armillary.parallel.workers import MemoryGuard, require_memory, watchdog

log = logging.getLogger(__name__)

RESTART_SECONDS = 120


@contextmanager
def connect(on: int | str | os.PathLike[str], *, gpu: bool = False) -> Iterator[Client]:
    """Compute on a Dask cluster within a `with` block, and shut down what was started afterwards.

    Parameters
    ----------
    on : int, str or path-like
        A number of local workers, a Dask scheduler's address or file, or a cluster file (.toml).
    gpu : bool, default=False
        Give each local worker one GPU of its own.

    Yields
    ------
    distributed.Client
        The client, which every computation in the block uses.

    Examples
    --------
    >>> import armillary as arm
    >>> with arm.connect(4):  # doctest: +SKIP
    ...     model = arm.SOM().fit(arm.simulate(rows=10_000_000))
    """
    target = resolve(on)
    with ExitStack() as stack:
        stack.enter_context(_private_scratch())
        if not isinstance(target, ClusterFile):
            client = stack.enter_context(_join(target))
        elif target.kind == "local":
            client = stack.enter_context(_start_local(target, gpu))
        else:
            from armillary.parallel.jobqueue import submit

            client = stack.enter_context(submit(_one_worker_a_job(target) if gpu else target))
        client.register_plugin(MemoryGuard())
        try:
            yield client
        except KilledWorker as error:
            raise ArmillaryError(
                f"{error.allowed_failures + 1} workers in a row died on the same block, most "
                "likely from lack of memory. Give each worker more memory or fewer threads."
            ) from error


@contextmanager
def _private_scratch() -> Iterator[None]:
    """Dask imports from its scratch folder, whose usual name another user may have taken first."""
    if parent := dask.config.get("temporary-directory", None):
        Path(parent).mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(prefix="armillary-", dir=parent, ignore_cleanup_errors=True) as folder,
        dask.config.set({"temporary-directory": folder}),
    ):
        yield


@contextmanager
def _join(target: str | Path) -> Iterator[Client]:
    try:
        client = Client(scheduler_file=str(target)) if isinstance(target, Path) else Client(target)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ArmillaryError(f"Cannot reach the scheduler of --on {target}: {error}") from error
    with silence_logging_cmgr(logging.CRITICAL), client:
        try:
            if not client.nthreads():
                log.info("Waiting for a worker to join %s", target)
                client.wait_for_workers(1)
            yield client
        except Exception as error:
            if client.status == "running" and not client.scheduler_comm.closed():
                raise
            raise ArmillaryError(
                f"Lost the scheduler of --on {target}. Earlier outputs are intact. Start it again "
                "and repeat the command: a fit resumes from its checkpoint."
            ) from error


@contextmanager
def _start_local(file: ClusterFile, gpu: bool) -> Iterator[Client]:
    # Dask's default shares memory by cores, which strands most of it when workers are few.
    options = {"threads_per_worker": 1, "memory_limit": MEMORY_LIMIT // file.workers} | file.options
    preload = file.options.get("preload", [])
    options["preload"] = [NO_HTTP, *([preload] if isinstance(preload, str) else preload)]
    setting = "distributed.nanny.pre-spawn-environ"
    variables = {f"{setting}.{name}": value for name, value in WORKER_ENVIRONMENT.items()}
    with dask.config.set(variables), ExitStack() as stack:
        try:
            limit, threads = options["memory_limit"], options["threads_per_worker"]
            require_memory(parse_memory_limit(limit, threads, logger=log))
            with _ignoring_ctrl_c():
                cluster = LocalCluster(
                    n_workers=0,
                    host=LOOPBACK,
                    security=file.tls or None,
                    scheduler_kwargs=file.status_pages,
                    silence_logs=logging.CRITICAL,
                    **options,
                )
                stack.enter_context(cluster)
            spec = cluster.new_spec
            for number, env in enumerate(worker_environments(file.workers, gpu)):
                cluster.worker_spec[number] = spec | {"options": spec["options"] | {"env": env}}
            cluster.sync(cluster.__aenter__)
        except (RuntimeError, TypeError, ValueError) as error:
            raise ArmillaryError(f"Cannot start {file.workers} local workers: {error}") from error
        client = stack.enter_context(Client(cluster, direct_to_workers=True))
        with watchdog(client, _restart_check(cluster), seconds=1):
            yield client


def _restart_check(cluster: LocalCluster) -> Callable[[], None]:
    """Dask restarts a worker that dies, but gives up in silence if it dies again while starting."""
    empty_checks = 0  # counted, not timed, so that a suspended command may go on

    def check() -> None:
        nonlocal empty_checks
        empty_checks = 0 if cluster.scheduler.workers else empty_checks + 1
        if empty_checks > RESTART_SECONDS:
            raise ArmillaryError(
                "All local workers have died and none has started again, most likely from lack of "
                "memory. Ask for fewer workers, or give each more memory."
            )

    return check


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """Threads started meanwhile, and the processes that they spawn, leave Ctrl-C to the driver."""
    with ExitStack() as stack:
        if os.name == "posix":
            resource_tracker.ensure_running()  # starting it would unblock the signal
            before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def _one_worker_a_job(file: ClusterFile) -> ClusterFile:
    if (processes := file.options.get("processes", 1)) != 1:
        raise ArmillaryError(
            f"The cluster file puts {processes} workers in a job, and they would share one GPU. "
            "With --gpu, set processes = 1."
        )
    return file.model_copy(update={"options": file.options | {"processes": 1}})


def worker_environments(n_workers: int, gpu: bool) -> list[dict[str, str]]:
    """Variables for each local worker: with `gpu`, one of the devices that this process may use."""
    if not gpu:
        return [{} for _ in range(n_workers)]
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = list(filter(None, allowed.split(","))) if allowed is not None else range(n_workers)
    if len(devices) < n_workers:
        raise ArmillaryError(
            f"{n_workers} workers need a GPU each, and CUDA_VISIBLE_DEVICES={allowed} allows "
            f"{len(devices)}. Ask for fewer workers."
        )
    return [{"CUDA_VISIBLE_DEVICES": str(device)} for device in devices[:n_workers]]
