"""Read recipes and cluster files, which are TOML, with errors that name the file and the key."""

import tomllib
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from armillary.errors import ArmillaryError, preview

Settings = TypeVar("Settings")

MAX_BYTES = 2**20


def read(path: Path) -> dict[str, Any]:
    """Parse a TOML file."""
    if not path.is_file():
        raise ArmillaryError(f"There is no file {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise ArmillaryError(f"{path} is over {MAX_BYTES:,} bytes: too large for settings.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ArmillaryError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:  # an integer with thousands of digits raises this too
        raise ArmillaryError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise ArmillaryError(f"{path} nests its values hundreds deep. Flatten them.") from None


def validate(kind: type[Settings], table: dict[str, Any], path: Path, *place: str) -> Settings:
    """Build a `kind` from a TOML table. `path` and the keys `place` locate it in messages."""
    try:
        made = TypeAdapter(kind).validate_python(table, extra="forbid")
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            keys = map(key_of, fault["loc"][:1])
            faults.append(f"{path}: {'.'.join([*place, *keys])} {_explain(fault, kind)}")
        raise ArmillaryError("\n".join(dict.fromkeys(faults))) from None
    for name, value in table.items():
        if isinstance(value, bool) and not isinstance(getattr(made, name), bool):
            key = ".".join([*place, key_of(name)])
            raise ArmillaryError(f"{path}: {key} is {value}. It should be a number.")
    return made


def key_of(name: object) -> str:
    """A field's name as a TOML key, with hyphens in place of underscores."""
    return str(name).replace("_", "-")


def suggest(word: str, known: list[str]) -> str:
    """A sentence that offers the closest known word, or else all of them."""
    close = get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {preview(known, 40)}."


def _explain(fault: Any, kind: Any) -> str:
    if fault["type"] == "missing":
        return "is missing."
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        names = [field.name for field in fields(kind)] if is_dataclass(kind) else kind.model_fields
        return f"is not a setting. {suggest(key_of(fault['loc'][0]), [*map(key_of, names)])}"
    return f"is {fault['input']!r:.80}. {fault['msg']}."
