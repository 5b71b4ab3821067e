"""Annotations as pairs of a term and a gene's name."""

import logging
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import fsspec
import pandas as pd

from armillary.errors import ArmillaryError, preview

ASPECTS = {"P": "process", "F": "function", "C": "component"}
# A gene at the root of an aspect is one of which nothing is known.
UNKNOWN = (
    "biological_process",
    "molecular_function",
    "cellular_component",
    "other",
    "not_yet_annotated",
)

log = logging.getLogger(__name__)


def memberships(sets: Any) -> pd.DataFrame:
    """`term` and `name`, from a GMT file, SGD's GO-slim mapping, or a mapping of terms to names."""
    if isinstance(sets, Mapping):
        pairs = [(str(term), str(name)) for term, names in sets.items() for name in names]
    else:
        lines = _lines(sets)
        is_gmt = ".gmt" in map(str.lower, Path(sets).suffixes)
        pairs = list(_of_gmt(lines, sets) if is_gmt else _of_go_slim(lines, sets))
        if not pairs:
            raise ArmillaryError(f"{sets} holds no gene set. Its columns must be parted by tabs.")
    table = pd.DataFrame(pairs, columns=["term", "name"], dtype=object)
    return table.assign(name=comparable(table["name"])).query("name != ''")


def comparable(names: pd.Series) -> pd.Series:
    return names.astype(str).str.strip().str.upper()


def _lines(path: Any) -> list[list[str]]:
    """Neither format quotes, so an open quote must not swallow lines. Spreadsheets add some."""
    try:
        with fsspec.open(str(path), "rt", "infer", "utf-8-sig") as file:
            return [[cell.strip('" \n') for cell in line.split("\t")] for line in file]
    except UnicodeError as error:
        raise ArmillaryError(f"Cannot read the gene sets in {path}. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise ArmillaryError(f"Cannot read the gene sets in {path}: {error}") from error


def _of_gmt(lines: list[list[str]], path: Any) -> Iterator[tuple[str, str]]:
    """A line is a term, its description, and its genes. Unlike sets of one name stay apart."""
    terms: dict[str, dict[frozenset[str], int]] = {}  # the first line of each set
    for number, (term, *cells) in enumerate(lines, 1):
        if names := frozenset(name.upper() for name in cells[1:] if name):
            terms.setdefault(term, {}).setdefault(names, number)
    if shared := [term for term, sets in terms.items() if len(sets) > 1]:
        log.warning("%s has unlike sets named %s. Each is tested apart.", path, preview(shared))
    for term, sets in terms.items():
        for names, number in sets.items():
            label = f"{term} (line {number})" if len(sets) > 1 else term
            yield from ((label, name) for name in sorted(names))


def _of_go_slim(lines: list[list[str]], path: Any) -> Iterator[tuple[str, str]]:
    """A line is three names of a gene, an aspect, and a term."""
    for number, cells in enumerate(lines, 1):
        if not any(cells) or cells[0].startswith(("!", "#")):
            continue
        if len(cells) < 5 or cells[3] not in ASPECTS:
            raise ArmillaryError(
                f"{path}, line {number}: a GO-slim mapping has P, F or C in the fourth of its "
                "tab-separated columns. If this is a GMT file, end its name in .gmt."
            )
        if cells[4] not in UNKNOWN:
            yield from ((f"{cells[4]} ({ASPECTS[cells[3]]})", name) for name in cells[:3])
