"""Keep a Dask worker from waiting for ever for its memory use to fall."""

from distributed import Status, Worker, WorkerPlugin
from tornado.ioloop import PeriodicCallback

from armillary.errors import ArmillaryError
from armillary.parallel.allocator import release_freed_memory

RELEASE_SHARE = 0.6  # of a worker's memory; Dask spills blocks at 0.7 and pauses at 0.8
CHECK_MILLISECONDS = 50
MAX_IDLE_CHECKS = 40
MIN_WORKER_BYTES = 200_000_000  # the libraries alone take more


def require_memory(limit: int | None) -> None:
    """Refuse workers so small that Dask would stop them as they start, time after time."""
    if limit and limit < MIN_WORKER_BYTES:
        raise ArmillaryError(
            f"Each worker would have {limit / 1e6:,.0f} MB of memory, too little to load its "
            "libraries. Ask for fewer workers or more memory; 2 GB a worker is a good start."
        )


class MemoryGuard(WorkerPlugin):
    """Release freed memory when a worker runs short, and end a pause that has nothing to wait for.

    A worker that goes on either finishes, or is stopped at 95% of its memory, which Dask reports.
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
