"""Hive partitions: folders named like `class=STAR`, which stand for a column of their files."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import xarray as xr

from armillary.features.schema import glob_matcher
from armillary.io.arrow import to_numpy
from armillary.io.readers.source import ReadOptions, SourceFile
from armillary.io.table import TEXT, Field, SourceTable, Wrapped

NULL = "__HIVE_DEFAULT_PARTITION__"
INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partitions_of(path: str) -> dict[str, str]:
    """The column and the value for which each folder of this path stands."""
    pairs = re.findall(r"([^/=]+)=([^/]*)(?=/)", path)
    return {unquote(name): unquote(value) for name, value in pairs}


def with_partitions(file: SourceFile, partitions: Mapping[str, str]) -> SourceFile:
    if not partitions:
        return file
    return replace(file, constants=tuple({**partitions, **dict(file.constants)}.items()))


def distinguishing(paths: Sequence[str]) -> dict[str, dict[str, str]]:
    """Each path's partitions, of the columns that all the paths have and in which they differ."""
    found = {path: partitions_of(_as_named(SourceFile(path))) for path in paths}
    values = {
        name: {one.get(name) for one in found.values()} for name in set().union(*found.values())
    }
    varying = {name for name, seen in values.items() if len(seen) > 1 and None not in seen}
    return {path: {n: v for n, v in one.items() if n in varying} for path, one in found.items()}


def _as_named(source: SourceFile) -> str:
    is_folder = not source.is_remote and Path(source.url).expanduser().is_dir()
    return f"{source}/" if is_folder else str(source)


def partition_types(files: Iterable[SourceFile], options: ReadOptions) -> dict[str, pa.DataType]:
    """One type for each column in all the files: integers if every value is one, or else text."""
    types: dict[str, pa.DataType] = {}
    as_text = [glob_matcher(pattern) for pattern in options.text]
    for name, value in {pair for file in files for pair in file.constants}:
        if value == NULL:
            types.setdefault(name, pa.null())
        elif types.get(name) != TEXT:
            is_number = INTEGER.fullmatch(value) and not any(fits(name) for fits in as_text)
            types[name] = pa.int64() if is_number else TEXT
    return types


def with_partition_columns(
    table: SourceTable | xr.Dataset, file: SourceFile, types: Mapping[str, pa.DataType]
) -> SourceTable | xr.Dataset:
    """The file's table with a column for each partition, unless it has one of that name."""
    own = table.variables if isinstance(table, xr.Dataset) else table.fields
    values = {
        name: pa.scalar(None if value == NULL else value).cast(types[name])
        for name, value in file.constants
        if name not in own
    }
    added = {name: Field(name, v.type, (), not v.is_valid) for name, v in values.items()}
    if isinstance(table, xr.Dataset):
        for name, field in added.items():
            column = pa.repeat(values[name].cast(field.stored), table.sizes["row"])
            table = table.assign(field.variables(*to_numpy(pa.chunked_array([column]), field)))
        return table
    fields = table.fields | added
    pieces = [_Constants(p.origin, frozenset(fields), p.rows, p, values) for p in table.pieces]
    return replace(table, fields=fields, pieces=pieces)


@dataclass(frozen=True)
class _Constants(Wrapped):
    values: dict[str, pa.Scalar]

    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        own = [field for field in fields if field.name not in self.values]
        for batch in self.inner.batches(own or [Field(min(self.inner.names), pa.null())], start):
            for name, value in self.values.items():
                batch = batch.append_column(name, pa.repeat(value, len(batch)))
            yield batch.select([field.name for field in fields])

    def bounds(self, name: str) -> tuple[Any, Any] | None:
        return (self.values[name].as_py(),) * 2 if name in self.values else self.inner.bounds(name)
