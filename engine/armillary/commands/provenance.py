"""What an output was made from: the command, its settings, its inputs and the code."""

from typing import Any

from armillary.commands.base import Command
from armillary.io.fingerprints import fingerprint_of
from armillary.version import code_version


def record_of(step: Command) -> dict[str, Any]:
    """Two runs with equal records give the same output, wherever their files lie."""
    inputs: dict[str, list[str]] = {}
    for name, path in step.keyed_paths("input"):
        inputs.setdefault(name, []).append(fingerprint_of(path, strict=True))
    return {
        "command": step.command,
        "settings": step.given("setting"),
        "inputs": inputs,
        "code": code_version(),
    }
