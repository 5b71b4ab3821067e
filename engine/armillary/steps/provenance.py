"""What an output was made from: the command, its settings, its inputs and the code."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import armillary
from armillary.catalogue import sources
from armillary.catalogue.output import is_store, recover
from armillary.catalogue.store import store_attrs
from armillary.steps.step import Step


def record_of(step: Step) -> dict[str, Any]:
    """Two runs with equal records give the same output, wherever their files lie."""
    inputs: dict[str, list[str]] = {}
    for name, path in step.keyed_inputs():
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


@cache
def code_version() -> str:
    """The release alone would not tell two checkouts apart."""
    digest = hashlib.sha256()
    for module in sorted(Path(armillary.__file__).parent.rglob("*.py")):
        digest.update(module.read_bytes())
    return f"{armillary.__version__}+{digest.hexdigest()[:12]}"
