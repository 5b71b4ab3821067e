"""Outputs appear whole or not at all, whatever happens to the process that writes them."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import pytest

import armillary as arm
from armillary.store import arrays
from armillary.store.atomic import replacing
from tables import contents

INGEST = "import armillary; armillary.ingest({source}, 'sky.zarr', overwrite=True)"
# Dies at the nth rename: the first moves the old store aside, and the second the new one in.
KILLED = """
import os, pathlib, signal
calls = []
def dying(move):
    def moved(self, target):
        calls.append(target)
        if len(calls) == {nth}:
            os.kill(os.getpid(), signal.SIGKILL)
        return move(self, target)
    return moved
pathlib.Path.rename, pathlib.Path.replace = map(dying, (pathlib.Path.rename, pathlib.Path.replace))
"""
KILLED_WITHOUT_FLOCK = """
import errno, fcntl, os, signal
def unsupported(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = unsupported
from armillary.store import arrays
from armillary.store.atomic import replacing
with replacing("sky.zarr", overwrite=True):
    os.kill(os.getpid(), signal.SIGKILL)
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))\n"


@pytest.fixture(autouse=True)
def old_store(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    arm.ingest({"x": [1]}, "sky.zarr")


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize(("nth", "survivor"), [(1, [1]), (2, [2])])
def test_a_killed_run_leaves_a_whole_store_and_blocks_no_other(nth, survivor, tmp_path):
    killed = run(KILLED.format(nth=nth) + INGEST.format(source={"x": [2]}))
    assert killed.returncode == -signal.SIGKILL
    assert contents(arm.open("sky.zarr")) == {"x": survivor}
    assert contents(arm.ingest({"x": [3]}, "sky.zarr", overwrite=True)) == {"x": [3]}
    assert [path.name for path in tmp_path.iterdir()] == ["sky.zarr"]


def test_a_second_run_on_one_output_is_refused():
    with pytest.raises(KeyboardInterrupt), replacing("sky.zarr", overwrite=True):
        second = run(INGEST.format(source={"x": [2]}))
        raise KeyboardInterrupt
    assert "Another run is writing sky.zarr" in second.stderr
    assert contents(arm.open("sky.zarr")) == {"x": [1]}


def test_a_disk_that_takes_no_more_changes_nothing(tmp_path):
    source = "{'x': __import__('numpy').random.default_rng(0).random(50_000)}"
    failed = run(FULL_DISK + INGEST.format(source=source))
    assert "ArmillaryError: Cannot write sky.zarr" in failed.stderr
    assert contents(arm.open("sky.zarr")) == {"x": [1]}
    assert [path.name for path in tmp_path.iterdir()] == ["sky.zarr"]


@pytest.mark.parametrize(
    ("output", "overwrite", "message"),
    [
        ("sky.zarr", False, "exists. Pass overwrite=True"),
        ("other", True, "folder that Armillary did not write"),
        ("sky.zarr/x", True, "inside a store"),
        ("notes/a.csv", True, "destroy the input"),
        ("memory://sky.zarr", True, "local or mounted disk"),
    ],
)
def test_what_must_not_be_replaced(output, overwrite, message, tmp_path):
    (tmp_path / "other/drafts").mkdir(parents=True)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.csv").write_text("x\n5\n")
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.ingest("notes/a.csv", output, overwrite=overwrite)
    assert (tmp_path / "notes/a.csv").read_text() == "x\n5\n"


def test_other_files_in_a_store_outlast_it():
    notes = [Path("sky.zarr", name) for name in ("NOTES.txt", "x/why.txt", "plots/c.0")]
    for note in notes:
        note.parent.mkdir(exist_ok=True)
        note.write_text("mine")
    shutil.move(arm.ingest({"z": [7]}, "guest.zarr").encoding["source"], "sky.zarr")
    arm.ingest({"x": [2]}, "sky.zarr", append=True)
    assert contents(arm.ingest({"y": [3]}, "sky.zarr", overwrite=True)) == {"y": [3]}
    assert [note.read_text() for note in notes] == ["mine"] * 3
    assert list(Path("sky.zarr/x").iterdir()) == [notes[1]]
    assert contents(arm.open("sky.zarr/guest.zarr")) == {"z": [7]}


def test_every_file_and_folder_is_synced_before_it_is_published(monkeypatch):
    synced = {}
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.update({os.fstat(file).st_ino: Path("new.zarr").exists()})
    )
    arm.ingest({f"x{number}": [1] for number in range(9)}, "new.zarr")
    made = [Path("new.zarr"), *Path("new.zarr").rglob("*")]
    assert synced == {path.stat().st_ino: False for path in made} | {Path().stat().st_ino: True}


def test_without_flock_a_lock_is_named_and_dies_with_its_run(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with warnings.catch_warnings(action="ignore"):
        named = pytest.raises(arm.ArmillaryError, match=r"its lock, .*/\.sky\.zarr\.writing\.lock")
        with replacing("sky.zarr", overwrite=True) as draft:
            draft.write_text("x\n2\n")
            with named:
                arm.ingest({"x": [3]}, "sky.zarr", overwrite=True)
        assert run(KILLED_WITHOUT_FLOCK).returncode == -signal.SIGKILL
        assert Path(".sky.zarr.writing.lock").exists()
        assert contents(arm.ingest({"x": [3]}, "sky.zarr", overwrite=True)) == {"x": [3]}


def test_a_chunk_in_the_writing_does_not_bring_back_a_discarded_draft(tmp_path, monkeypatch):
    begun, real = Event(), arrays._writer

    class Slow:
        def __init__(self, *arguments, **keywords):
            self.pipeline = real(*arguments, **keywords)

        def store_chunks_with_indices(self, *arguments, **keywords):
            begun.set()
            time.sleep(0.2)
            self.pipeline.store_chunks_with_indices(*arguments, **keywords)

    monkeypatch.setattr(arrays, "_writer", Slow)
    (folder := tmp_path / "outputs").mkdir()
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyboardInterrupt), replacing(folder / "out.zarr") as draft:
            draft.mkdir()
            layout = arrays.new_layout((8,), np.dtype("f4"), 4)
            array = arrays.StoredArray.create(draft / "x", layout)
            pool.submit(array.write, 0, np.ones(4))
            begun.wait()
            raise KeyboardInterrupt
        assert isinstance(pool.submit(array.write, 1, np.ones(4)).exception(), FileNotFoundError)
    assert not list(folder.iterdir())
