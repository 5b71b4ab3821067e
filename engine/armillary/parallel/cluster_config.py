"""Parses and validates the value of `--on` and cluster files, without starting any workers."""

import json
import os
import re
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from armillary import config
from armillary.errors import ArmillaryError

LOOPBACK = "127.0.0.1"
NO_HTTP = "armillary.parallel.workers"  # as a Dask preload, this module closes the HTTP port
MAX_WORKERS = 10_000
MAX_LOCAL_WORKERS = 1_024


class ClusterFile(BaseModel):
    """The settings of a cluster that Armillary starts. See `cluster-config/` for examples."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: Literal["local", "slurm", "pbs"]
    workers: int = Field(ge=1, le=MAX_WORKERS)  # processes; a queue rounds up to whole jobs
    walltime: str = Field("04:00:00", pattern=r"^\d{1,4}:[0-5]\d:[0-5]\d$")  # of each job
    tls: bool = True
    dashboard: int = Field(0, ge=0, le=65_535)  # its port on loopback; 0 for none
    # Job scripts name this folder unquoted.
    logs: str = Field("armillary-jobs", pattern=r"^[\w./][\w./-]*$")
    poll: float = Field(30, gt=0)  # seconds between checks of the queue
    options: dict[str, Any] = {}  # keywords of Dask's cluster class

    @property
    def status_pages(self) -> dict[str, Any]:
        """The scheduler's keywords for a private dashboard, or else for no HTTP port."""
        from distributed.scheduler import DEFAULT_EXTENSIONS

        from armillary.parallel.secret import guard_dashboard, new_secret

        pages: dict[str, Any] = {"dashboard_address": f"{LOOPBACK}:{self.dashboard}"}
        if not self.dashboard:
            return pages | {"dashboard": False, "preload": NO_HTTP}
        secret = new_secret()
        extensions = DEFAULT_EXTENSIONS | {"secret": partial(guard_dashboard, secret)}
        return pages | {"dashboard": True, "http_prefix": f"/{secret}", "extensions": extensions}


def resolve(on: int | str | os.PathLike[str]) -> ClusterFile | Path | str:
    """Interpret `--on` as a cluster to start, or as a running scheduler's file or address."""
    text = str(on)
    if re.fullmatch(r"\d{1,9}", text):
        target = ClusterFile.model_construct(kind="local", workers=int(text))
    elif re.fullmatch(r"(\w+://)?[^/]+:\d+", text):
        return text
    # Unlike pathlib, os.path raises nothing for an unknown ~user or an overlong name.
    elif not os.path.isfile(path := Path(os.path.expanduser(text))):  # noqa: PTH111, PTH113
        raise ArmillaryError(
            f"--on {text} is not a number of workers, an address (tcp://HOST:PORT), or an "
            "existing scheduler file or cluster file (.toml)."
        )
    elif path.suffix.lower() == ".toml":
        target = config.validate(ClusterFile, config.read(path), path)
    else:
        return _scheduler_file(path)
    if target.kind == "local" and not 1 <= target.workers <= MAX_LOCAL_WORKERS:
        raise ArmillaryError(f"--on {text}: choose from 1 to {MAX_LOCAL_WORKERS:,} local workers.")
    return target


def is_here(on: str | None) -> bool:
    """Whether the work stays on this machine."""
    return on is None or getattr(resolve(on), "kind", None) == "local"


def _scheduler_file(path: Path) -> Path:
    try:
        json.loads(path.read_bytes())["address"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ArmillaryError(
            f"--on {path} is neither a cluster file (.toml) nor the JSON that "
            "`dask scheduler --scheduler-file` writes."
        ) from None
    return path
