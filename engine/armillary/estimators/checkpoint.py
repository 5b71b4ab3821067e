"""A fit's progress on disk, from which an interrupted fit resumes to the same model."""

import hashlib
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from armillary.errors import ArmillaryError
from armillary.estimators.learner import Iteration
from armillary.version import code_version

log = logging.getLogger(__name__)

MAX_SHARE_OF_TIME = 0.05


@dataclass
class LoopState:
    parameters: Any
    average: Any = None  # the running statistics of an online fit
    history: list[Iteration] = field(default_factory=list)


class Checkpoint:
    """One file in `folder`. Its name is a hash of all that decides the fit's result."""

    def __init__(self, folder: Path, *identity: Any) -> None:
        digest = hashlib.sha256(code_version().encode())
        for part in identity:
            digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
        self._file = folder / f"checkpoint-{digest.hexdigest()[:32]}.npz"
        self._due = 0.0

    def restore(self, start: Any, statistics: Any) -> LoopState:
        """Return the saved state, or a fresh one. `statistics` is an example of their type."""
        try:
            with np.load(self._file) as saved:
                history = [Iteration(*line) for line in saved["history"].tolist()]
                average = _unflatten(statistics, saved, "average") if saved["online"] else None
                state = LoopState(_unflatten(start, saved, "parameters"), average, history)
        except FileNotFoundError:
            return LoopState(start)
        except (BadZipFile, EOFError, KeyError, ValueError):
            log.warning("%s is damaged, so the fit starts from the beginning", self._file)
            return LoopState(start)
        log.info("Resuming after step %d, from %s", len(history), self._file.parent)
        return state

    def save(self, state: LoopState) -> None:
        """Save the state, unless the last save was so recent that this would slow the fit."""
        if (began := time.monotonic()) < self._due:
            return
        arrays = _flatten(state.parameters, "parameters") | _flatten(state.average, "average")
        history = np.rec.fromrecords(state.history, names=Iteration._fields)  # type: ignore[call-overload]
        draft = self._file.with_suffix(".draft")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                np.savez(file, history=history, online=state.average is not None, **arrays)
            draft.replace(self._file)
        except OSError as error:
            raise ArmillaryError(
                f"Cannot write a checkpoint in {draft.parent}: {error.strerror}."
            ) from error
        self._due = began + (time.monotonic() - began) / MAX_SHARE_OF_TIME


@contextmanager
def checkpoints_for(output: str) -> Iterator[Path]:
    """Yield the folder for an output's checkpoints. On success, delete only those files."""
    folder = Path(f"{Path(output).expanduser()}.partial")
    yield folder
    for file in list(folder.rglob("checkpoint-*")):
        if re.fullmatch(r"checkpoint-[0-9a-f]{32}\.(npz|draft)", file.name):
            with suppress(OSError):  # a folder that holds anything else stays
                file.unlink()
                for parent in file.relative_to(folder).parents:
                    (folder / parent).rmdir()


def _flatten(record: Any, key: str) -> dict[str, Any]:
    """Flatten the arrays and floats of a record, and of the records in its tuples."""
    if isinstance(record, np.ndarray | float):
        return {key: record}
    parts = (_flatten(part, f"{key}.{name}") for name, part in _parts(record).items())
    return {name: value for part in parts for name, value in part.items()}


def _unflatten(example: Any, saved: Any, key: str) -> Any:
    """Return a record like `example` that holds the saved numbers."""
    if isinstance(example, np.ndarray | float):
        return saved[key][()]
    parts = {
        name: _unflatten(part, saved, f"{key}.{name}") for name, part in _parts(example).items()
    }
    if isinstance(example, dict):
        return type(example)({name: np.asarray(part) for name, part in parts.items()})
    return tuple(parts.values()) if isinstance(example, tuple) else replace(example, **parts)


def _parts(record: Any) -> dict[str, Any]:
    if isinstance(record, dict):
        return record
    if isinstance(record, tuple):
        return {str(number): part for number, part in enumerate(record)}
    values = {} if record is None else {f.name: getattr(record, f.name) for f in fields(record)}
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, np.ndarray | float)
        or (type(value) is tuple and all(map(is_dataclass, value)))
    }
