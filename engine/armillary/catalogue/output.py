"""Outputs that appear whole or not at all, and never at the cost of other data."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from armillary.errors import ArmillaryError

PathLike = str | os.PathLike[str]


class Unchanged(Exception):
    """Raised within `replacing` to leave the output as it is."""


def local_path(path: PathLike) -> Path:
    """The path with any `~` spelled out, unless no file could have it."""
    try:
        local = Path(path).expanduser()
        with suppress(FileNotFoundError, NotADirectoryError):
            local.stat()
    except RuntimeError:
        raise ArmillaryError(f"{path} starts with no user's home. Write ./{path}.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ArmillaryError(f"Cannot use the path {str(path)!r}: {cause}.") from None
    return local


def is_store(path: Path) -> bool:
    """Whether this folder is one that Armillary wrote."""
    try:
        attrs = json.loads((path / "zarr.json").read_bytes())["attributes"]
        return "format_version" in attrs and "kind" in attrs and "id" in attrs
    except (OSError, ValueError, KeyError, TypeError):
        return False


def check_output(path: PathLike, overwrite: bool = False, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse, before the long work, an output that could not be written or must not be replaced."""
    with _claimed(path) as (target, _):
        _check_replaceable(path, target, overwrite, inputs)


@contextmanager
def replacing(
    path: PathLike, overwrite: bool = False, inputs: Iterable[PathLike] = ()
) -> Iterator[Path]:
    """Give a place at which to make a file or a folder, and on success move that to `path`.

    The place has the name of `path`. Its parent is free for scratch files.
    """
    with _claimed(path) as (target, work):
        _check_replaceable(path, target, overwrite, inputs)
        draft = work / "new" / target.name
        draft.parent.mkdir()
        try:
            yield draft
        except Unchanged:
            return
        if target.is_dir() or (draft.is_dir() and target.exists()):
            target.rename(work / "old")  # a rename cannot replace a folder
        draft.replace(target)


def recover(path: PathLike) -> None:
    """Complete the swap of a run that died between its two renames."""
    if "://" in str(path):
        return
    target = local_path(path).resolve()
    if not target.exists() and (_work_folder(target) / "old").exists():
        with _claimed(path):
            pass


@contextmanager
def locked(path: PathLike, purpose: str) -> Iterator[Path]:
    """Hold an output against other runs. The system frees the lock of a run that dies."""
    if "://" in str(path):
        raise ArmillaryError(f"Cannot write {path}: outputs go to a local or mounted disk.")
    target = local_path(path).resolve()
    if target.suffix == ".partial":
        raise ArmillaryError(f"Cannot write {path}: names ending in .partial are for checkpoints.")
    lock = FileLock(target.parent / f".{target.name}.{purpose}.lock", blocking=False)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise ArmillaryError(
            f"Another run is writing {path}. Wait for it, or choose another output."
        ) from None
    except OSError as error:
        raise ArmillaryError(f"Cannot write {path}: {error.strerror}.") from error
    try:
        yield target
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


@contextmanager
def _claimed(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """Hold the output and an empty work folder."""
    with locked(path, "writing") as target:
        work = _work_folder(target)
        try:
            _settle(target, work)
            work.mkdir()
            yield target, work
        except OSError as error:
            raise ArmillaryError(f"Cannot write {path}: {error}. Nothing was changed.") from error
        finally:
            _settle(target, work)


def _work_folder(target: Path) -> Path:
    return target.parent / f".{target.name}.writing"


def _settle(target: Path, work: Path) -> None:
    """Clear the work folder. The old output is moved there only once the new one is complete."""
    if (work / "old").exists() and not target.exists():
        draft = work / "new" / target.name
        (draft if draft.exists() else work / "old").rename(target)
    if (work / "new" / target.name).is_dir():
        with suppress(OSError):  # out of the reach of any task that is still writing
            (work / "new").rename(work / "discarded")
    shutil.rmtree(work, ignore_errors=True)


def _check_replaceable(
    path: PathLike, target: Path, overwrite: bool, inputs: Iterable[PathLike]
) -> None:
    if (target.parent / "zarr.json").exists():
        raise ArmillaryError(f"{path} lies inside a store. Choose another output.")
    if not target.exists():
        return
    for source in inputs:
        if Path(source).expanduser().resolve().is_relative_to(target):
            raise ArmillaryError(f"Writing {path} would destroy the input {source}.")
    if target.is_dir() and not is_store(target) and any(target.iterdir()):
        raise ArmillaryError(
            f"{path} is a folder that Armillary did not write, so it is never replaced. "
            "Choose another output."
        )
    if not (target.is_dir() or target.is_file()):
        raise ArmillaryError(f"{path} is not a regular file. Choose another output.")
    if not overwrite:
        raise ArmillaryError(f"{path} exists. Pass --overwrite (overwrite=True) to replace it.")
