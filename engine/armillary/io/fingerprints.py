"""Fingerprints of files, by which projections, appends and recipes notice that one has changed."""

import hashlib
import os
import warnings
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from armillary.errors import ArmillaryError
from armillary.io.sources import companions_of, expand, is_own_store, is_zarr, map_files
from armillary.store.atomic import recover, store_files
from armillary.store.files import HEAD_BYTES, SourceFile, read_errors, walk
from armillary.store.stores import has_store, store_attrs

SMALL_BYTES = 2**22  # such a file is always read whole
MAX_HASHED_BYTES = 2**28  # of larger files together. Beyond it, they are read only on request


class Fingerprint(NamedTuple):
    """What is recorded of one file, or of a folder that holds one table."""

    path: str
    digest: str  # of the size and the content; of only both ends, if `modified` is set
    modified: str
    content: str = ""  # of the bytes that `digest` leaves out, if they were read
    constants: tuple[tuple[str, str], ...] = ()  # columns that its folders' names stand for
    changed: str = ""  # when a large local file last changed in any way, which cannot be set back

    @property
    def is_exact(self) -> bool:
        """Whether every byte went into it."""
        return bool(self.content) or not self.modified

    def matches(self, other: "Fingerprint") -> bool:
        if self.content and other.content:
            return (self.digest, self.content) == (other.digest, other.content)
        is_untouched = self.changed == other.changed or not (self.changed and other.changed)
        return is_untouched and (self.digest, self.modified) == (other.digest, other.modified)


def fingerprints(sources: Sequence[SourceFile], *, whole: bool = False) -> list[Fingerprint]:
    """Fingerprint each source. Large local files are read `whole` on request, or if few."""
    parts = {source: _parts(source) for source in sources}
    large = [file for files in parts.values() for file in files if not _is_small(file)]
    read = _noted_checksum if whole else None
    if any(file.is_remote for file in large):
        read = None
    elif sum(file.info["size"] for file in large) <= MAX_HASHED_BYTES:
        read = _remembered_checksum
    return map_files(lambda source: _fingerprint(source, parts[source], read), sources)


def times_of(known: Sequence[Fingerprint]) -> str:
    """A digest that stays the same for as long as nothing touches the large ones of these files."""
    return digest_of([(one.modified, one.changed) for one in known if one.modified])


def content_of(path: str, table_id: str) -> str | None:
    """A digest of all bytes of a table whose id rests on its times, or None for any other table."""
    if "@" not in table_id or "://" in path:
        return None
    with warnings.catch_warnings(action="ignore"):  # opening the table has given them
        known = fingerprints(expand(path), whole=True)
    if not table_id.endswith(times_of(known)):
        raise ArmillaryError(f"{path} was changed while open. Open it again.")
    return digest_of([table_id.partition("@")[0], *(one.content for one in known)])


def fingerprint_of(path: str, *, strict: bool = False) -> str:
    """Return a store's id, or one digest of the files that a path, glob or URL stands for.

    With `strict`, a file that is too large to hash counts as changed whenever the file system
    reports any change to it. That catches every edit, but a copy then also looks like an edit.
    """
    recover(path)
    if has_store(path):
        return store_attrs(path)["id"]
    facts: list[object] = []
    for known in fingerprints(expand(path)):
        facts.append((PurePosixPath(known.path).name, known.constants, known.digest))
        if known.is_exact:
            facts.append(known.content)
        else:
            facts += [known.modified, known.changed * strict]
    return digest_of(facts)


def store_digest(store: Path) -> str:
    """A digest of a store's files. Of a large store, it covers only their names and sizes."""
    sizes = {name: (store / name).stat().st_size for name in sorted(store_files(store))}
    is_read = sum(sizes.values()) <= MAX_HASHED_BYTES
    return digest_of((sizes, [_checksum(str(store / name)) for name in sizes if is_read]))


def digest_of(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _fingerprint(
    source: SourceFile, files: list[SourceFile], read: Callable[..., str] | None
) -> Fingerprint:
    digest, contents = hashlib.sha256(), []
    for file in files:
        digest.update(f"{file.info['size']}".encode())
        with read_errors(file), file.open_raw() as content:
            digest.update(content.read(-1 if _is_small(file) else HEAD_BYTES))
            if not (_is_small(file) or file.is_remote):
                content.seek(file.info["size"] - HEAD_BYTES)
                digest.update(content.read())
                if read:
                    contents.append(read(file.absolute, _version(file.absolute)))
    is_whole = all(map(_is_small, files))
    if (is_whole or read) and not source.is_remote:
        contents += [_checksum(str(one)) for one in companions_of(Path(source.url).expanduser())]
    modified = "" if is_whole else max(file.modified for file in files) or "unknown"
    rest = digest_of(contents) if contents else ""
    changed = (
        "" if is_whole or source.is_remote else digest_of([_version(f.absolute) for f in files])
    )
    return Fingerprint(
        source.public, digest.hexdigest()[:32], modified, rest, source.constants, changed
    )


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
    status = Path(path).stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _checksum(path: str) -> str:
    """CRC-32 is several times faster than a cryptographic hash, and these edits are accidents."""
    total = 0
    with read_errors(path), Path(path).open("rb") as file:
        while part := file.read(2**20):
            total = zlib.crc32(part, total)
    return f"{total:08x}"


@lru_cache(maxsize=MAX_HASHED_BYTES // SMALL_BYTES)
def _remembered_checksum(path: str, version: tuple[int, ...]) -> str:
    return _checksum(path)


def _noted_checksum(path: str, version: tuple[int, ...]) -> str:
    """The user's cache folder saves later commands from reading the same version again."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    note = Path(cache, "armillary", "checksums", digest_of(path))
    with suppress(OSError, ValueError):
        noted, checksum, _ = note.read_text().split("\n")
        if noted == str(version):
            return checksum
    checksum = _checksum(path)
    with suppress(OSError):  # without the note, it is only slower
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{version}\n{checksum}\n")
    return checksum
