"""From paths, globs, folders, URLs and Python objects to the files and tables behind them."""

import hashlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import xarray as xr
from dask.system import CPU_COUNT

from armillary.catalogue import readers
from armillary.catalogue.readers import objects
from armillary.catalogue.readers.source import HEAD_BYTES, ReadOptions, Source, blaming
from armillary.catalogue.table import Field, Held, Piece, Table, Wrapped
from armillary.errors import ArmillaryError, NoFilesError

MOST_HASHED_BYTES = 2**22
MOST_HELD_BYTES = 2**20  # of each of many files that a library can only read whole
_NO_TABLES = re.compile(r"(?i)readme|licen[cs]e|(md5|sha\d+)sum")


class Identity(NamedTuple):
    """What a store remembers of a file that it holds."""

    path: str
    digest: str  # of the size and the content; of only both ends, if `modified` is set
    modified: str


def is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def expand(sources: Any) -> list[Any]:
    """Each file as a Source, once and in natural order. Python objects pass through."""
    found: dict[object, Any] = {}
    for given in sources if isinstance(sources, list | tuple) else [sources]:
        if is_path(given):
            with blaming(source := Source(os.fspath(given))):
                found |= {file.absolute: file for file in _files(source)}
        else:
            found[len(found)] = given
    if not found:
        raise ArmillaryError("Name at least one file to read.")
    return list(found.values())


def fingerprint(source: str) -> str:
    """A digest of the names, sizes and times of the files that a path, glob or URL stands for."""
    files = [file for found in expand(source) for file in _within(found)]
    return digest_of([(PurePosixPath(f.url).name, *f.version) for f in files])


def identify(source: Source) -> Identity:
    digest, is_whole, files = hashlib.sha256(), True, _within(source)
    for file in files:
        size = file.info["size"]
        digest.update(f"{size}".encode())
        with blaming(file), file.open_raw() as content:
            if size is not None and size <= MOST_HASHED_BYTES:
                digest.update(content.read())
                continue
            is_whole = False
            digest.update(content.read(HEAD_BYTES))
            if not file.is_remote:
                content.seek(size - HEAD_BYTES)
                digest.update(content.read())
    modified = "" if is_whole else max(file.modified for file in files) or "unknown"
    return Identity(source.public, digest.hexdigest()[:32], modified)


def digest_of(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def side_by_side(function: Any, items: Sequence[Any]) -> list[Any]:
    """`function` of each file. Threads hide the wait for a disk or a server."""
    if len(items) == 1:
        return [function(items[0])]
    is_remote = any(getattr(item, "is_remote", False) for item in items)
    # Libraries change the warning filters, which they cannot restore from several threads.
    with warnings.catch_warnings(), ThreadPoolExecutor(8 if is_remote else CPU_COUNT) as pool:
        return list(pool.map(function, items))


def read_all(sources: Sequence[Any], options: ReadOptions) -> list[Table | xr.Dataset]:
    """The layout of each source. Rows are read later, wherever a format allows it."""

    def read(source: Any) -> Table | xr.Dataset:
        table = _read(source, options)
        is_large = isinstance(source, Source) and (source.info["size"] or 0) > MOST_HELD_BYTES
        if len(sources) > 1 and is_large and isinstance(table, Table) and _is_held(table):
            again = _Again(table.name, frozenset(table.fields), None, source, options)
            return replace(table, pieces=[again])
        return table

    return side_by_side(read, sources)


def _read(source: Any, options: ReadOptions) -> Table | xr.Dataset:
    if not isinstance(source, Source):
        return objects.read(source, options)
    with blaming(source):
        if "zarr.json" in source.children:
            return _stored(source)
        if source.info["size"] == 0 and not source.is_folder:
            raise ArmillaryError(f"{source} is empty.")
        if source.head.startswith(b"\x1f\x8b"):
            raise ArmillaryError(f"{source} is compressed with gzip. Add .gz to its name.")
        table = readers.read(source, options)
    if isinstance(table, xr.Dataset):
        table.encoding["source"] = str(source)
        return table
    return _with_constants(table, source.constants) if source.constants else table


def _stored(source: Source) -> xr.Dataset:
    from armillary.catalogue import opening

    if source.is_remote:
        raise ArmillaryError(f"{source} is a store, and stores are read from a mounted disk.")
    return opening.open(source.url)


def _files(source: Source) -> list[Source]:
    system, path = source.location
    if re.search(r"\*" if source.is_on_web else r"[*?[]", path) and not system.exists(path):
        matches = [
            Source(system.unstrip_protocol(match) if source.is_remote else match)
            for match in system.glob(path)
            if "/." in path or "/." not in match[len(re.split(r"[^/]*[*?[]", path)[0]) - 1 :]
        ]
        if not matches:
            raise NoFilesError(f"No file matches {source}.")
        return [file for match in _in_order(matches) for file in _files(match)]
    if not source.is_folder:
        if not (source.is_remote or Path(source.absolute).is_file()):
            raise ArmillaryError(f"{source} is not a regular file. Save the table in one first.")
        return [source]
    if "zarr.json" in source.children:
        return [source]
    if (kind := readers.format_of(source)) == "hats":
        from armillary.catalogue.readers.parquet import hats_partitions

        files = hats_partitions(source)
    else:
        files = [source] if kind else _tables_in(source)
    if not files:
        raise NoFilesError(f"{source} holds no table files.")
    return files


def _tables_in(folder: Source) -> list[Source]:
    files = [file for file in folder.files() if not _NO_TABLES.match(PurePosixPath(file.url).name)]
    suffixes = {suffix for known in readers.FORMATS.values() for suffix in known.suffixes}
    tables = [file for file in files if file.suffix in suffixes] or files
    # Folders named "class=STAR" stand for a column, as Spark, Dask and Arrow write them.
    return [
        Source(file.url, tuple(re.findall(r"([^/=]+)=([^/]*)(?=/)", file.url[len(folder.url) :])))
        for file in _in_order(tables)
    ]


def _within(source: Source) -> list[Source]:
    if "zarr.json" in source.children:
        return [source / "zarr.json"]
    return source.files() if source.is_folder else [source]


def _in_order(files: Iterable[Source]) -> list[Source]:
    """So that part2 comes before part10."""
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda m: m[0].zfill(24), file.url))


def _is_held(table: Table) -> bool:
    return any(isinstance(piece, Held) for piece in table.pieces)


@dataclass(frozen=True)
class _Again(Piece):
    """A whole file, read once more when its turn comes, so that many never fill the memory."""

    source: Source
    options: ReadOptions

    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        for piece in _read(self.source, self.options).pieces:
            yield from piece.batches(fields)


def _with_constants(table: Table, constants: Iterable[tuple[str, str]]) -> Table:
    values = {
        unquote(name): pa.scalar(_constant(text))
        for name, text in constants
        if unquote(name) not in table.fields
    }
    fields = table.fields | {n: Field(n, v.type, (), not v.is_valid) for n, v in values.items()}
    pieces = [_Constants(p.origin, frozenset(fields), p.rows, p, values) for p in table.pieces]
    return replace(table, fields=fields, pieces=pieces)


def _constant(text: str) -> int | str | None:
    if text == "__HIVE_DEFAULT_PARTITION__":
        return None
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else unquote(text)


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
