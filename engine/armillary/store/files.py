"""A file or folder on a disk or at a URL, whatever its compression."""

import atexit
import io
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any
from zipfile import ZipFile

import fsspec
from fsspec.compression import compr
from fsspec.utils import infer_compression

from armillary.errors import ArmillaryError, preview
from armillary.store.atomic import PathLike

HEAD_BYTES = 2**16
# Cell Ranger gives every sample's output these names.
SAME_FOR_ALL = re.compile(
    r"(/(outs|count|(sample_)?(filtered|raw)_\w+_bc_\w+(\.h5)?|matrix\.mtx[.\w]*))+$"
)


@contextmanager
def read_errors(origin: object) -> Iterator[None]:
    """Turn any error that a library raises for a bad file into one that names the file."""
    try:
        yield
    except (ArmillaryError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise ArmillaryError(f"{origin} does not exist.") from error
    except Exception as error:  # each parser has its own kinds
        cause = (
            " ".join(without_secrets(str(error)).split())[:300].rstrip(".") or type(error).__name__
        )
        raise ArmillaryError(f"Cannot read {origin}: {cause}.") from error


@dataclass(frozen=True)
class SourceFile:
    """A local path or an fsspec URL. `str` gives its name for messages, without any password."""

    url: str
    constants: tuple[tuple[str, str], ...] = ()  # columns that its folders' names stand for

    def __str__(self) -> str:
        return without_secrets(self.url)

    def __truediv__(self, name: str) -> "SourceFile":
        return SourceFile(f"{self.url.rstrip('/')}/{name}")

    @property
    def location(self) -> tuple[Any, str]:
        """The fsspec file system, and the path within it."""
        return fsspec.url_to_fs(self.url)

    @cached_property
    def absolute(self) -> str:
        """An address that is also valid in a process with another working folder."""
        return self.url if self.is_remote else str(Path(self.url).expanduser().resolve())

    @property
    def public(self) -> str:
        """The address to record in a store."""
        return without_secrets(self.absolute)

    @property
    def is_remote(self) -> bool:
        return "://" in self.url

    @property
    def is_on_web(self) -> bool:
        return self.url.startswith(("http://", "https://"))

    @cached_property
    def compression(self) -> str | None:
        return infer_compression(str(self))

    @property
    def plain_name(self) -> str:
        """The file's name, less the suffix of any compression."""
        path = PurePosixPath(str(self))
        return path.stem if self.compression else path.name

    @cached_property
    def suffix(self) -> str:
        return PurePosixPath(self.plain_name.lower()).suffix

    @cached_property
    def info(self) -> dict[str, Any]:
        system, path = fsspec.url_to_fs(self.absolute)
        return system.info(path)

    @property
    def is_folder(self) -> bool:
        return self.info["type"] == "directory"

    @property
    def modified(self) -> str:
        """A time or tag from the file system that changes when the file does."""
        marks = ("mtime", "LastModified", "ETag", "updated", "last_modified", "created")
        return str(next((self.info[mark] for mark in marks if mark in self.info), ""))

    @property
    def version(self) -> tuple[Any, ...]:
        return self.info["size"], self.modified

    def check_version(self, version: tuple[Any, ...]) -> None:
        """Refuse a file that has changed, since offsets into it are no longer valid."""
        if not self.is_remote and SourceFile(self.absolute).version != version:
            raise ArmillaryError(f"{self} was changed while open. Open it again.")

    def beside(self, name: str) -> "SourceFile":
        return SourceFile(f"{self.absolute.rpartition('/')[0]}/{name}")

    @cached_property
    def children(self) -> list[str]:
        """The names in a folder. A file has none."""
        system, path = self.location
        listed = system.ls(path, detail=False) if self.is_folder else []
        return sorted(PurePosixPath(child).name for child in listed)

    @cached_property
    def head(self) -> bytes:
        """The first bytes, decompressed. A folder has none."""
        if self.is_folder:
            return b""
        with self.open() as file:
            return file.read(HEAD_BYTES)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The decompressed bytes."""
        with self.open_raw() as raw:
            if self.compression == "zip":
                yield _only_member(ZipFile(raw), self)
            else:
                yield compr[self.compression](raw, mode="rb")

    @contextmanager
    def open_text(self, encoding: str) -> Iterator[IO[str]]:
        """The decompressed text, in which every line ends in "\\n"."""
        with self.open() as file, io.TextIOWrapper(file, encoding) as text:
            try:
                yield text
            except UnicodeError as error:
                raise ArmillaryError(
                    f"{self} is not {encoding.removesuffix('-sig')} text. Name its encoding, as "
                    "in --encoding cp1252 or --encoding utf-16."
                ) from error

    def open_raw(self) -> IO[bytes]:
        if not self.is_remote:
            return Path(self.absolute).open("rb")
        if self._download:
            return self._download.open("rb")
        system, path = self.location
        return system.open(path, "rb")

    @cached_property
    def _download(self) -> Path | None:
        """A copy from a web server that cannot send parts of a file, as for a query's result."""
        if not self.is_on_web:
            return None
        system, path = self.location
        with suppress(ValueError), system.open(path, "rb", cache_type="none") as file:
            file.seek(1)
            file.read(1)
            return None
        copy = scratch_folder() / "download"
        system.get_file(path, str(copy))
        return copy

    @cached_property
    def local(self) -> Path:
        """A plain file on disk for libraries that need one: a temporary copy, if necessary."""
        if not (self.is_remote or self.compression):
            return Path(self.absolute)
        copy = scratch_folder() / f"copy{self.suffix}"
        with self.open() as original, copy.open("wb") as file:
            shutil.copyfileobj(original, file)
        return copy

    def __getstate__(self) -> dict[str, Any]:
        # What a worker needs.
        return {"url": self.url, "constants": self.constants, "absolute": self.absolute}


def address_of(path: PathLike) -> str:
    """Return a store's absolute path or URL."""
    return SourceFile(os.fspath(path)).absolute.rstrip("/")


def file_names(paths: Sequence[str]) -> list[str]:
    """Name each file, with as many of its folders as it takes to tell it from the others."""
    plain = [path.replace(os.sep, "/").rstrip("/") for path in paths]
    short = [SAME_FOR_ALL.sub("", path) for path in plain]
    parts = [path.split("/") for path in (short if len({*short}) == len({*plain}) else plain)]
    endings = Counter(tuple(p[start:]) for p in {*map(tuple, parts)} for start in range(len(p)))
    return [
        "/".join(next((p[s:] for s in range(len(p))[::-1] if endings[tuple(p[s:])] == 1), p))
        for p in parts
    ]


def walk(folder: SourceFile, enters: Callable[[SourceFile], object] = bool) -> Iterator[SourceFile]:
    """Yield everything below a folder, following links. A subfolder is entered if `enters` it."""

    def below(parent: SourceFile, above: tuple[str, ...]) -> Iterator[SourceFile]:
        with read_errors(parent):
            children = [parent / name for name in parent.children]
        for child in children:
            if not (_is_folder(child) and enters(child)):
                yield child
            elif not any(PurePosixPath(path).is_relative_to(child.absolute) for path in above):
                yield from below(child, (*above, child.absolute))  # but not by a link back up

    return below(folder, (folder.absolute,))


def _is_folder(source: SourceFile) -> bool:
    try:
        return source.is_folder
    except FileNotFoundError:  # a link to nothing
        return False


def scratch_folder() -> Path:
    """A temporary folder that lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="armillary-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _only_member(archive: ZipFile, source: SourceFile) -> IO[bytes]:
    names = [name for name in archive.namelist() if not re.search(r"(^|/)[._]|/$", name)]
    if len(names) != 1:
        raise ArmillaryError(f"{source} holds {len(names)} files: {preview(names)}. Unpack it.")
    return archive.open(names[0])


def without_secrets(text: str) -> str:
    """Remove passwords and signed queries from URLs, for use in messages and stores."""
    text = re.sub(r"(?<=://)[^/\s]*:[^/\s]*@", "", text)
    return re.sub(r"(https?://[^\s?]*)\?[^\s']*", r"\1", text)
