"""What an output was made from: the command, its settings, its inputs and the code."""

from pathlib import Path
from typing import Any

from armillary.catalogue import sources
from armillary.catalogue.output import is_store, recover
from armillary.catalogue.store import store_attrs
from armillary.steps.step import Step
from armillary.version import code_version


def record_of(step: Step) -> dict[str, Any]:
    """Two runs with equal records give the same output, wherever their files lie."""
    inputs: dict[str, list[str]] = {}
    for name, path in step.keyed_paths("input"):
        inputs.setdefault(name, []).append(fingerprint(path))
    return {
        "command": step.command,
        "settings": step.given("setting"),
        "inputs": inputs,
        "code": code_version(),
    }


def fingerprint(path: str) -> str:
    """A store's id; for other files, a digest of their names, sizes and times."""
    recover(path)
    local = Path(path).expanduser()
    return store_attrs(local)["id"] if is_store(local) else sources.fingerprint(path)
