"""A file to be read, wherever it lies and however it is compressed, and the options for it."""

import atexit
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any

import fsspec
from fsspec.utils import infer_compression

HEAD_BYTES = 2**16


@dataclass(frozen=True)
class ReadOptions:
    """What a file cannot say for itself. Each is a keyword of `ingest` and `open`."""

    format: str | None = None  # a name in FORMATS
    table: str | int | None = None  # which HDU, VOTable table, array, group or layer
    transpose: bool = False  # a matrix's columns become the rows
    delimiter: str | None = None  # of text; " " is any run of blanks
    decimal: str | None = None  # "." or ","
    names: Sequence[str] | None = None  # for text without a header
    skip: int | None = None  # lines above the header, or above the rows if `names` is given
    text: Sequence[str] = ()  # names or globs of text columns that look like numbers
    encoding: str = "utf-8-sig"


@dataclass(frozen=True)
class Source:
    """One file or folder: a local path or an fsspec URL. Its text is how messages name it."""

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Source":
        return Source(f"{self.url.rstrip('/')}/{name}")

    @property
    def location(self) -> tuple[Any, str]:
        """The fsspec file system, and the path within it."""
        return fsspec.url_to_fs(self.url)

    @cached_property
    def absolute(self) -> str:
        """An address that holds in a process with another working folder."""
        return self.url if self.is_remote else str(Path(self.url).expanduser().resolve())

    @property
    def is_remote(self) -> bool:
        return "://" in self.url

    @property
    def compression(self) -> str | None:
        return infer_compression(self.url)

    @property
    def suffix(self) -> str:
        """In lower case, and before that of any compression."""
        path = PurePosixPath(self.url.lower())
        return PurePosixPath(path.stem).suffix if self.compression else path.suffix

    @cached_property
    def info(self) -> dict[str, Any]:
        system, path = fsspec.url_to_fs(self.absolute)
        return system.info(path)

    @property
    def is_folder(self) -> bool:
        return self.info["type"] == "directory"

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
        system, path = fsspec.url_to_fs(self.absolute)
        with fsspec.core.OpenFile(system, path, "rb", compression=self.compression) as file:
            yield file

    @cached_property
    def local(self) -> Path:
        """A plain file on disk, for libraries that need one: a temporary copy if it must be."""
        if not (self.is_remote or self.compression):
            return Path(self.absolute)
        folder = tempfile.mkdtemp(prefix="armillary-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        copy = Path(folder) / f"copy{self.suffix}"
        with self.open() as original, copy.open("wb") as file:
            shutil.copyfileobj(original, file)
        return copy

    def __getstate__(self) -> dict[str, Any]:
        return {"url": self.url, "absolute": self.absolute}  # what a worker needs
