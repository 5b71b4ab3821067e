"""Print the results of a command as aligned text or as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from armillary.errors import preview, printable

MAX_LINES = 500


def as_json(summary: Mapping[str, Any]) -> str:
    return json.dumps(summary, indent=2, ensure_ascii=False)


def as_text(summary: Mapping[str, Any]) -> str:
    """One line for each entry; then a table for each that is a list of records."""
    filled = {key: value for key, value in summary.items() if _cell(value)}
    tables = {
        key: value
        for key, value in filled.items()
        if isinstance(value, list) and isinstance(value[0], Mapping)
    }
    facts = [[_label(key), _cell(value)] for key, value in filled.items() if key not in tables]
    return "\n\n".join([_aligned(facts), *map(_table, tables.values())])


def as_records(table: Any) -> list[dict[str, Any]]:
    """A DataFrame as a summary holds it, with None for its missing values."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _table(records: Sequence[Mapping[str, Any]]) -> str:
    shown = records[:MAX_LINES]
    keys = dict.fromkeys(key for record in shown for key in record)
    filled = [key for key in keys if any(_cell(record.get(key)) for record in shown)]
    rows = [[_cell(record.get(key)) for key in filled] for record in shown]
    rest = f"\nand {len(records) - MAX_LINES:,} more" if len(records) > MAX_LINES else ""
    return _aligned([list(map(_label, filled)), *rows]) + rest


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _label(key: object) -> str:
    return printable(key).replace("_", " ")


def _cell(value: Any) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.6g}"
        case Mapping():
            return preview(
                f"{printable(k)}: {_cell(one)}" for k, one in value.items() if _cell(one)
            )
        case list() | tuple():
            return preview(map(_cell, value))
    return printable(value)
