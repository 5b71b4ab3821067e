"""Safeguards for Dask workers: no open HTTP port, and no endless wait for memory or for workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread
from typing import Any

from distributed import Client, Status, Worker, WorkerPlugin
from tornado.ioloop import PeriodicCallback

from armillary.errors import ArmillaryError
from armillary.parallel.allocator import release_freed_memory

RELEASE_SHARE = 0.6  # of a worker's memory; Dask spills blocks at 0.7 and pauses at 0.8
CHECK_MILLISECONDS = 50
MAX_IDLE_CHECKS = 40
MIN_WORKER_BYTES = 200_000_000  # the libraries alone take more


def dask_setup(server: Any) -> None:
    """Close the HTTP port of a scheduler or worker that preloads this module.

    Dask opens one even without a dashboard, and serves it to anyone, whatever the cluster's TLS.
    """
    server.http_server.stop()


def require_memory(limit: int | None) -> None:
    """Refuse workers with so little memory that Dask would kill them each time they start."""
    if limit and limit < MIN_WORKER_BYTES:
        raise ArmillaryError(
            f"Each worker would have {limit / 1e6:,.0f} MB of memory, too little to load its "
            "libraries. Ask for fewer workers or more memory; 2 GB a worker is a good start."
        )


class MemoryGuard(WorkerPlugin):
    """Release freed memory when a worker runs short, and resume one that is paused while idle.

    A resumed worker either finishes, or is stopped at 95% of its memory, which Dask reports.
    """

    name = "armillary-memory"

    def setup(self, worker: Worker) -> None:
        self._worker, self._idle_checks = worker, 0
        self._timer = PeriodicCallback(self._check, CHECK_MILLISECONDS)
        self._timer.start()

    def teardown(self, worker: Worker) -> None:
        self._timer.stop()

    def _check(self) -> None:
        worker, manager = self._worker, self._worker.memory_manager
        if not manager.memory_limit:
            return
        if worker.monitor.get_process_memory() > RELEASE_SHARE * manager.memory_limit:
            release_freed_memory()
        is_idle = worker.status == Status.paused and not worker.state.executing_count
        self._idle_checks = self._idle_checks + 1 if is_idle else 0
        if self._idle_checks > MAX_IDLE_CHECKS:
            manager.memory_pause_fraction = False
            worker.status = Status.running


@contextmanager
def watchdog(client: Client, check: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `check` every so many `seconds`. An error that it raises ends the computation."""
    finished = Event()
    faults: list[ArmillaryError] = []

    def watch() -> None:
        try:
            while not finished.wait(seconds):
                check()
        except ArmillaryError as fault:
            faults.append(fault)
            client.close()  # wakes the computation

    thread = Thread(target=watch, name="armillary-watchdog", daemon=True)
    thread.start()
    try:
        yield
    except Exception:
        if faults:
            raise faults[0] from None
        raise
    finally:
        finished.set()
        thread.join()
