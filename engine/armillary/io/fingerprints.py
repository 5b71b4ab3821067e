"""Fingerprints of files, by which projections, appends and recipes notice that one has changed."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from armillary.io.sources import companions_of, expand, is_own_store, is_zarr, map_files
from armillary.store.atomic import recover, store_files
from armillary.store.files import HEAD_BYTES, SourceFile, read_errors, walk
from armillary.store.stores import has_store

SMALL_BYTES = 2**22  # such a file is always read whole
MAX_HASHED_BYTES = 2**28  # of larger files together. Beyond it, hashing would rival the real work


class Fingerprint(NamedTuple):
    """What is recorded of one file, or of a folder that holds one table."""

    path: str
    digest: str  # of the size and the content; of only both ends, if `modified` is set
    modified: str
    content: str = ""  # of the bytes that `digest` leaves out, if they were read
    constants: tuple[tuple[str, str], ...] = ()  # columns that its folders' names stand for

    @property
    def is_exact(self) -> bool:
        """Whether every byte went into it."""
        return bool(self.content) or not self.modified

    def matches(self, other: "Fingerprint") -> bool:
        if self.content and other.content:
            return (self.digest, self.content) == (other.digest, other.content)
        return (self.digest, self.modified) == (other.digest, other.modified)


def fingerprints(sources: Sequence[SourceFile]) -> list[Fingerprint]:
    """Fingerprint each source. Large files are hashed whole if local and within a total size."""
    parts = {source: _parts(source) for source in sources}
    large = [file for files in parts.values() for file in files if not _is_small(file)]
    reads_all = not any(file.is_remote for file in large) and (
        sum(file.info["size"] for file in large) <= MAX_HASHED_BYTES
    )
    return map_files(lambda source: _fingerprint(source, parts[source], reads_all), sources)


def fingerprint_of(path: str, *, strict: bool = False) -> str:
    """Return a store's id, or one digest of the files that a path, glob or URL stands for.

    With `strict`, a file that is too large to hash counts as changed whenever the file system
    reports any change to it. That catches every edit, but a copy then also looks like an edit.
    """
    from armillary.store.stores import store_attrs

    recover(path)
    if has_store(path):
        return store_attrs(path)["id"]
    sources = expand(path)
    facts: list[object] = []
    for source, known in zip(sources, fingerprints(sources), strict=True):
        facts.append((PurePosixPath(known.path).name, known.constants, known.digest))
        if known.is_exact:
            facts.append(known.content)
        else:
            facts.append(known.modified)
            facts += [_version(file.absolute) for file in _parts(source) if strict]
    return digest_of(facts)


def store_digest(store: Path) -> str:
    """A digest of a store's files. Of a large store, it covers only their names and sizes."""
    sizes = {name: (store / name).stat().st_size for name in sorted(store_files(store))}
    is_read = sum(sizes.values()) <= MAX_HASHED_BYTES
    return digest_of((sizes, [_hash(str(store / name)) for name in sizes if is_read]))


def digest_of(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _fingerprint(source: SourceFile, files: list[SourceFile], reads_all: bool) -> Fingerprint:
    digest, contents = hashlib.sha256(), []
    for file in files:
        digest.update(f"{file.info['size']}".encode())
        with read_errors(file), file.open_raw() as content:
            digest.update(content.read(-1 if _is_small(file) else HEAD_BYTES))
            if not (_is_small(file) or file.is_remote):
                content.seek(file.info["size"] - HEAD_BYTES)
                digest.update(content.read())
                if reads_all:
                    contents.append(_remembered_hash(file.absolute, _version(file.absolute)))
    is_whole = all(map(_is_small, files))
    if (is_whole or reads_all) and not source.is_remote:
        contents += [_hash(str(one)) for one in companions_of(Path(source.url).expanduser())]
    modified = "" if is_whole else max(file.modified for file in files) or "unknown"
    rest = digest_of(contents) if contents else ""
    return Fingerprint(source.public, digest.hexdigest()[:32], modified, rest, source.constants)


def _parts(source: SourceFile) -> list[SourceFile]:
    with read_errors(source):
        if is_own_store(source):
            return [source / "zarr.json"]
        if not source.is_folder:
            return [source]
        has_hidden_metadata, start = is_zarr(source), len(source.url) - 1
        return [
            file for file in walk(source) if has_hidden_metadata or "/." not in file.url[start:]
        ]


def _is_small(file: SourceFile) -> bool:
    with read_errors(file):
        return file.info["size"] is not None and file.info["size"] <= SMALL_BYTES


def _version(path: str) -> tuple[int, ...]:
    """Unlike the time of modification, the time of the last change cannot be set back."""
    if "://" in path:
        return ()
    status = Path(path).stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash(path: str) -> str:
    with read_errors(path), Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=MAX_HASHED_BYTES // SMALL_BYTES)
def _remembered_hash(path: str, version: tuple[int, ...]) -> str:
    return _hash(path)
