"""TOML files of settings, with errors that name the file and the key."""

import tomllib
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from armillary.errors import ArmillaryError, preview

Settings = TypeVar("Settings")

MOST_BYTES = 2**20


def read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ArmillaryError(f"There is no file {path}.")
    if path.stat().st_size > MOST_BYTES:
        raise ArmillaryError(f"{path} is over {MOST_BYTES:,} bytes: too large for settings.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ArmillaryError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ArmillaryError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise ArmillaryError(f"{path} nests its values hundreds deep. Flatten them.") from None


def validate(kind: type[Settings], table: dict[str, Any], path: Path, *place: str) -> Settings:
    """Make a `kind` of the table that lies under the keys `place` in the file `path`."""
    try:
        return TypeAdapter(kind).validate_python(table, extra="forbid")
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            keys = [key.replace("_", "-") for key in map(str, fault["loc"][:1])]
            faults.append(f"{path}: {'.'.join([*place, *keys])} {_explain(fault, kind)}")
        raise ArmillaryError("\n".join(dict.fromkeys(faults))) from None


def suggest(word: str, known: list[str]) -> str:
    close = get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {preview(known, 40)}."


def _explain(fault: Any, kind: Any) -> str:
    if fault["type"] == "missing":
        return "is missing."
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        names = [field.name for field in fields(kind)] if is_dataclass(kind) else kind.model_fields
        known = [name.replace("_", "-") for name in names]
        return f"is not a setting. {suggest(fault['loc'][0], known)}"
    if fault["type"] == "value_error":
        return f"is wrong. {fault['ctx']['error']}"
    return f"is {fault['input']!r:.80}. {fault['msg']}."
