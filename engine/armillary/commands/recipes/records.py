"""The record that a recipe keeps beside each output, which shows whether it is out of date."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from armillary.commands.base import Writer
from armillary.commands.io import Ingest
from armillary.config import key_of
from armillary.errors import ArmillaryError, NoFilesError, preview
from armillary.io.fingerprints import digest_of, fingerprint_of, store_digest
from armillary.store.atomic import is_store, recover, replacing
from armillary.store.files import SourceFile


def record_path(step: Writer) -> Path:
    return Path(f"{step.output}.provenance.json")


def without_emptied_sources(step: Writer) -> Writer:
    """An appending step without the globs and folders that it read before and are now empty."""
    if not (isinstance(step, Ingest) and step.accumulates and _output(step)):
        return step
    known = _read(step).get("paths", [])
    emptied = [
        path for path in step.sources if SourceFile(path).public in known and _is_emptied(path)
    ]
    return replace(step, sources=[path for path in step.sources if path not in emptied])


@contextmanager
def recording(step: Writer) -> Iterator[None]:
    """Record the step before it runs too, so that a run killed at any moment can be repeated."""
    earlier, found = _read(step), _output(step)
    paths = [SourceFile(path).public for path in step.inputs]
    record = without_emptied_sources(step).record() | {"paths": paths, "started": _now()}
    _write(step, record)
    try:
        yield
    except BaseException:
        unchanged = (left := _output(step)) == found
        _write(step, earlier if unchanged else record | {"failed": _now(), "output": left})
        raise
    _write(step, record | {"finished": _now(), "output": _output(step), "files": _files(step)})


def is_foreign(step: Writer) -> bool:
    """Whether something lies at the output that no recipe put there."""
    record, found = _read(step), _output(step)
    if found is None or (record and record.get("output", found) == found):
        return False
    # Up to version 0.2, a file was recorded by its name, size and time.
    former = digest_of([(Path(step.output).name, *SourceFile(step.output).version)])
    return record.get("output") != former


def is_damaged(step: Writer) -> bool:
    """Whether the output is the store that the recipe wrote, but its files have changed since."""
    record = _read(step)
    is_ours = record.get("files") and record.get("output") == _output(step)
    return bool(is_ours) and record["files"] != _files(step)


def staleness(step: Writer) -> str | None:
    """Why the step must run, or None if its output is up to date."""
    before = _read(step)
    if _output(step) is None:
        return f"{step.output} does not exist"
    if is_foreign(step):
        return f"{step.output} is not what the recipe wrote"
    if is_damaged(step):
        return f"{step.output} is damaged, or has been edited"
    if isinstance(step := without_emptied_sources(step), Ingest) and not step.sources:
        return None
    if "finished" not in before:
        return "its last run failed" if "failed" in before else "its last run did not finish"
    now = step.record()
    if before["command"] != now["command"]:
        return f"its command was {before['command']}"
    for part, noun in (("settings", "a setting"), ("inputs", "an input")):
        if changed := _differences(before[part], now[part]):
            return f"{noun} changed: {changed}"
    return None if before["code"] == now["code"] else f"the code was {before['code']}"


def changed_settings(step: Writer) -> str:
    """The settings in which the step differs from the one that wrote its output."""
    before = _read(step).get("settings") if _output(step) else None
    return "" if before is None else _differences(before, step.given("setting"))


def _is_emptied(source: str) -> bool:
    """Whether a source matches no file although its folder exists, unlike an unmounted disk."""
    try:
        fingerprint_of(source)
    except NoFilesError:
        return "://" in source or Path(re.split(r"[^/]*[*?[]", source)[0]).is_dir()
    except ArmillaryError:
        pass  # reported by key, when the recipe is read
    return False


def _differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    return preview(key_of(key) for key in old | new if old.get(key) != new.get(key))


def _output(step: Writer) -> str | None:
    """The fingerprint of what lies at the output."""
    recover(step.output)
    path = Path(step.output)
    return fingerprint_of(step.output) if path.is_file() or any(path.glob("*")) else None


def _files(step: Writer) -> str | None:
    return store_digest(path) if is_store(path := Path(step.output)) else None


def _read(step: Writer) -> dict[str, Any]:
    if not (path := record_path(step)).exists():
        return {}
    with suppress(ValueError, RecursionError):
        match record := json.loads(path.read_bytes()):
            case {"command": _, "code": _, "settings": {}, "inputs": {}, "paths": [*_]}:
                return record
    raise ArmillaryError(f"{path} is damaged. Delete it.")


def _write(step: Writer, record: dict[str, Any]) -> None:
    if not record:
        record_path(step).unlink()
        return
    with replacing(record_path(step), overwrite=True) as draft:
        draft.write_text(json.dumps(record, indent=2))


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
