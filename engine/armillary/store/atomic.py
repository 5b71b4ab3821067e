"""Writing outputs atomically: whole or not at all, and never over an input."""

import errno
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import NamedTuple
from weakref import WeakSet

from filelock import FileLock, Timeout

from armillary.errors import ArmillaryError

PathLike = str | os.PathLike[str]
SYNCS_AT_ONCE = 16  # a journal commits syncs that wait together in one write
_admission, _writes = Lock(), WeakSet[Lock]()


class Unchanged(Exception):
    """Raised within `replacing` to leave the output as it is."""


class FileSet(NamedTuple):
    """A glob or a folder of tables, which a new file could join."""

    name: str
    admits: Callable[[Path], bool]


Inputs = Iterable[PathLike | FileSet]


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


def store_files(store: Path) -> set[str]:
    """The metadata and chunks of a store, as relative paths. What else lies in it is the user's."""
    files = _files_in(store)
    nodes = {name.removesuffix("zarr.json") for name in files if Path(name).name == "zarr.json"}
    guests = tuple(node for node in nodes if _is_guest(store, node))
    splits = (re.fullmatch(r"(|.*?/)(zarr\.json|c([./]\d+)*)", name) for name in files)
    return {
        split[0]
        for split in splits
        if split and split[1] in nodes and not split[0].startswith(guests)
    }


def check_output(path: PathLike, overwrite: bool = False, inputs: Inputs = ()) -> None:
    """Refuse, before the long work, an output that could not be written or must not be replaced."""
    with _claimed(path) as (target, _):
        _check_replaceable(path, target, overwrite, inputs)


@contextmanager
def replacing(path: PathLike, overwrite: bool = False, inputs: Inputs = ()) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, and move it to `path` on success.

    The temporary path has the same name as `path`, and its parent may hold scratch files. `inputs`
    are the files and folders that are being read, which must not be replaced.
    """
    with _claimed(path) as (target, work):
        _check_replaceable(path, target, overwrite, inputs)
        draft = work / "new" / target.name
        draft.parent.mkdir()
        try:
            yield draft
        except Unchanged:
            return
        if target.is_dir():
            _keep_other_files(path, target, draft)
        _sync_all(draft)
        if target.is_dir() or (draft.is_dir() and target.exists()):
            target.rename(work / "old")  # a rename cannot replace a folder
        draft.replace(target)
        with suppress(OSError):  # it is published, even if its folder cannot be read
            _sync(target.parent)


@contextmanager
def writing_into(draft: PathLike) -> Iterator[None]:
    """Fail if this folder has been discarded, and otherwise keep it until the write has ended.

    The tasks of a failed run go on for a while, and zarrs would make their folder again.
    """
    with (write := Lock()):
        with _admission:
            _writes.add(write)
        Path(draft).stat()
        yield


def recover(path: PathLike) -> None:
    """Finish replacing an output, if a run was killed between its two renames."""
    if "://" in str(path):
        return
    target = local_path(path).resolve()
    if not target.exists() and (_work_folder(target) / "old").exists():
        with _claimed(path):
            pass


@contextmanager
def locked(path: PathLike, purpose: str) -> Iterator[Path]:
    """Hold an output against other runs.

    The system frees the lock of a run that dies. On a disk without `flock`, the lock is a file with
    its owner's host and process, which filelock breaks once it sees that process gone.
    """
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
            f"Another run is writing {path}. Wait for it, or choose another output. "
            f"If that run has died, delete its lock, {lock.lock_file}."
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
    """Lock the output, and yield it with an empty work folder."""
    with locked(path, "writing") as target:
        work = _work_folder(target)
        try:
            _settle(target, work)
            if os.path.lexists(work):
                raise ArmillaryError(
                    f"Cannot write {path}: {work} holds files that Armillary did not write or "
                    "cannot delete. Move them."
                )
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
    if work.is_symlink():
        return
    if (work / "old").exists() and not target.exists():
        draft = work / "new" / target.name
        (draft if draft.exists() else work / "old").rename(target)
    if (work / "new" / target.name).is_dir():
        with _admission, suppress(OSError):  # out of the reach of any task that is still running
            for write in list(_writes):
                with write:
                    pass
            (work / "new").rename(work / "discarded")
    for own in work / "new", work / "discarded", work / "old":
        shutil.rmtree(own, ignore_errors=True)
    with suppress(OSError):  # whatever else lies there is the user's
        (work / "old").unlink(missing_ok=True)
        work.rmdir()


def _check_replaceable(path: PathLike, target: Path, overwrite: bool, inputs: Inputs) -> None:
    if (target.parent / "zarr.json").exists() or any(map(is_store, target.parents)):
        raise ArmillaryError(f"{path} lies inside a store. Choose another output.")
    exists = target.exists()
    for source in inputs:
        if isinstance(source, FileSet):
            if source.admits(target):
                raise ArmillaryError(
                    f"{path} would become part of the input {source.name}, and be read as more "
                    "of its rows. Choose another output."
                )
        elif exists:
            read = Path(source).expanduser().resolve()
            if read.exists() and (_lies_in(read, target) or _lies_in(target, read)):
                raise ArmillaryError(
                    f"Writing {path} would destroy the input {source}. Choose another output."
                )
    if not exists:
        return
    if target.is_dir() and not is_store(target) and any(target.iterdir()):
        raise ArmillaryError(
            f"{path} is a folder that Armillary did not write, so it is never replaced. "
            "Choose another output."
        )
    if not (target.is_dir() or target.is_file()):
        raise ArmillaryError(f"{path} is not a regular file. Choose another output.")
    if not overwrite:
        raise ArmillaryError(f"{path} exists. Pass --overwrite to replace it.")


def _lies_in(path: Path, place: Path) -> bool:
    """Compare by inode, which sees through hard links, bind mounts and disks that ignore case."""
    return any(map(place.samefile, (path, *path.parents) if place.is_dir() else [path]))


def _is_guest(store: Path, node: str) -> bool:
    """Whether this folder is another store, which someone has put into this one."""
    return node != "" and node.split("/")[0] != "model" and is_store(store / node)


def _files_in(folder: Path) -> set[str]:
    """Relative paths. A symbolic link counts as a file, and is not followed."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in paths}


def _keep_other_files(path: PathLike, store: Path, draft: Path) -> None:
    """Copy what Armillary did not write, such as notes, into the store's successor."""
    for name in _files_in(store) - store_files(store):
        if draft.is_file() or os.path.lexists(draft / name):
            raise ArmillaryError(f"Replacing {path} would delete {store / name}. Move that first.")
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(store / name, draft / name, follow_symlinks=False)


def _sync_all(draft: Path) -> None:
    """Flush everything to disk, or a power cut could keep the rename and lose the data."""
    paths = [path for path in (draft, *draft.rglob("*")) if path.is_file() or path.is_dir()]
    paths = [path for path in paths if not path.is_symlink()]
    with ThreadPoolExecutor(SYNCS_AT_ONCE) as pool:
        shares = (paths[first::SYNCS_AT_ONCE] for first in range(min(len(paths), SYNCS_AT_ONCE)))
        list(pool.map(lambda share: list(map(_sync, share)), shares))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # a file system that cannot sync
            raise
    finally:
        os.close(descriptor)
