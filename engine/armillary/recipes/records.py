"""The record that a recipe keeps beside each output, and what it says is out of date."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from armillary.catalogue.output import recover, replacing
from armillary.errors import ArmillaryError, preview
from armillary.settings import key_of
from armillary.steps.provenance import fingerprint, record_of
from armillary.steps.step import Writer


def record_path(step: Writer) -> Path:
    return Path(f"{step.output}.provenance.json")


def note_start(step: Writer) -> dict[str, Any]:
    """Own the output from now on, so that a run that dies at any moment can be repeated."""
    record = record_of(step) | {"paths": step.given("input"), "started": _now()}
    _write(step, record)
    return record


def note_finish(step: Writer, record: dict[str, Any]) -> None:
    _write(step, record | {"finished": _now(), "output": fingerprint(step.output)})


def is_foreign(step: Writer) -> bool:
    """Whether something lies at the output that no recipe put there."""
    record = _read(step)
    if not _exists(step):
        return False
    return not record or ("output" in record and record["output"] != fingerprint(step.output))


def staleness(step: Writer) -> str | None:
    """Why the step must run, or None if its output is up to date."""
    before = _read(step)
    if not _exists(step):
        return f"{step.output} does not exist"
    if is_foreign(step):
        return f"{step.output} is not what the recipe wrote"
    if "finished" not in before:
        return "its last run did not finish"
    now = record_of(step)
    if before["command"] != now["command"]:
        return f"its command was {before['command']}"
    for part, noun in (("settings", "a setting"), ("inputs", "an input")):
        if changed := _differences(before[part], now[part]):
            return f"{noun} changed: {changed}"
    return None if before["code"] == now["code"] else f"the code was {before['code']}"


def changed_settings(step: Writer) -> str:
    """Those in which the step differs from the one that wrote its output."""
    before = _read(step).get("settings") if _exists(step) else None
    return "" if before is None else _differences(before, step.given("setting"))


def _differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    return preview(key_of(key) for key in old | new if old.get(key) != new.get(key))


def _exists(step: Writer) -> bool:
    recover(step.output)
    return Path(step.output).exists()


def _read(step: Writer) -> dict[str, Any]:
    try:
        return json.loads(record_path(step).read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError:
        raise ArmillaryError(f"{record_path(step)} is damaged. Delete it.") from None


def _write(step: Writer, record: dict[str, Any]) -> None:
    with replacing(record_path(step), overwrite=True) as draft:
        draft.write_text(json.dumps(record, indent=2))


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
