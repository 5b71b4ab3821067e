"""Progress bars with a time estimate, and Dask computations that drive one."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import dask
import dask.threaded
from dask.callbacks import Callback
from dask.delayed import Delayed
from tqdm import tqdm

from armillary.errors import ArmillaryError

if TYPE_CHECKING:
    from distributed import Client

QUIET_SECONDS = 0.5
# A file that takes the progress as plain text, in place of the terminal. The explorer shows it.
listener: ContextVar[Any] = ContextVar("listener", default=None)


def is_watched() -> bool:
    """Whether the output goes to a terminal or a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def bar(description: str | None, total: float | None, unit: str = "rows", done: int = 0) -> tqdm:
    """A bar for a terminal or a notebook. It stays hidden in logs, and for quick work.

    Work with no description has no bar. The Dask setting `armillary.progress` forces bars on
    or off.
    """
    if description and (file := listener.get()):
        text = "{desc}: {percentage:.0f}%" if total else "{desc}"
        return tqdm(desc=description, total=total, initial=done, file=file, bar_format=text)
    return tqdm(
        desc=description,
        total=total,
        initial=done,
        leave=None,  # only the outermost stays
        unit=f" {unit}",
        unit_scale=total is None or total >= 10_000,
        delay=QUIET_SECONDS,
        dynamic_ncols=True,
        disable=description is None or not dask.config.get("armillary.progress", is_watched()),
    )


def current_client() -> "Client | None":
    """The `distributed` client that Dask would compute on, if any."""
    client = getattr(dask.base.get_scheduler(), "__self__", None)
    if client and client.status == "connecting":  # any request would wait half a minute in vain
        raise ArmillaryError("The Dask client has lost its scheduler.")
    return client


def without_cluster() -> AbstractContextManager[Any]:
    """Set Dask's threaded scheduler if none is chosen, so that it need not import `distributed`."""
    is_unset = "distributed" not in sys.modules and not dask.config.get("scheduler", None)
    return dask.config.set({"scheduler": dask.threaded.get} if is_unset else {})


def compute(tasks: Sequence[Delayed], rows: Sequence[int], description: str | None) -> list[Any]:
    """Compute `tasks` on the current scheduler. Each advances the bar by its count of `rows`."""
    with bar(description, sum(rows)) as progress:
        if client := current_client():
            from distributed import as_completed

            futures = client.compute(list(tasks), optimize_graph=False)
            rows_of = dict(zip(futures, rows, strict=True))
            for future in as_completed(futures):
                if future.status != "finished":
                    future.result()
                progress.update(rows_of[future])
            return client.gather(futures)

        rows_of = {task.key: count for task, count in zip(tasks, rows, strict=True)}
        counter = Callback(posttask=lambda key, *_: progress.update(rows_of.get(key, 0)))
        return list(dask.compute(*tasks, optimize_graph=False, callbacks=[counter._callback]))
