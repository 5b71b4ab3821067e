"""End a computation that would otherwise wait for ever for workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

from distributed import Client

from armillary.errors import ArmillaryError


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
