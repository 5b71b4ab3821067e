"""What a store remembers of its ingest, so that a later batch is added once and in the same way."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import xarray as xr

from armillary.catalogue import opening
from armillary.catalogue.features.options import FeatureOptions, listed
from armillary.catalogue.gathering import Request
from armillary.catalogue.groups import stored_arrays
from armillary.catalogue.joining import keys_of
from armillary.catalogue.output import PathLike
from armillary.catalogue.readers.source import Source
from armillary.catalogue.shards import ShardedArray
from armillary.catalogue.sources import Identity, digest_of, expand, identify
from armillary.errors import ArmillaryError


@dataclass(frozen=True)
class Holdings:
    """A catalogue to append to, or none."""

    name: str
    catalogue: xr.Dataset | None
    arrays: dict[str, ShardedArray | None]
    files: list[Identity]
    options: dict[str, Any] | None  # None, unless `ingest` made it
    is_all_files: bool = True  # none of its rows came from Python or from another command
    joined: str | None = None  # identifies the second table of the last batch

    @classmethod
    def of(cls, path: PathLike | None) -> Self:
        folder = None if path is None else Path(path).expanduser().resolve()
        if folder is None or not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return cls("", None, {}, [], None)
        catalogue = opening.open(folder) if folder.is_dir() else None
        if catalogue is None or catalogue.attrs["kind"] != "catalogue":
            raise ArmillaryError(f"{path} is no catalogue store, so nothing can be appended to it.")
        record = catalogue.attrs.get("ingested", {})
        files = [Identity(**file) for file in record.get("files", ())]
        return cls(
            str(path),
            catalogue,
            stored_arrays(folder),
            files,
            record.get("options"),
            record.get("is_all_files", False),
            record.get("joined"),
        )

    def has(self, file: Identity) -> bool:
        return file.digest in self._by_digest

    def is_among(self, files: Iterable[Identity]) -> bool:
        """Whether these files could make all of it afresh."""
        paths = {file.path for file in files}
        return self.is_all_files and paths.issuperset(file.path for file in self.files)

    def is_current(self, request: Request, files: Collection[Identity]) -> bool:
        is_alike = self.options == _lasting(request) and not self._joins_anew(request)
        return is_alike and not self._conflict(request, files)

    def check(self, request: Request, files: Iterable[Identity]) -> None:
        if conflict := self._conflict(request, files):
            raise ArmillaryError(f"{conflict} To start afresh, name all files with --overwrite.")
        if self.catalogue is not None and self._joins_anew(request):
            warnings.warn(
                f"The rows that {self.name} already holds keep what was joined to them before. "
                "To join them to this table too, name all files with --overwrite.",
                stacklevel=2,
            )

    def _joins_anew(self, request: Request) -> bool:
        return request.join is not None and (not self.joined or self.joined != _joined(request))

    def _conflict(self, request: Request, files: Iterable[Identity]) -> str | None:
        """Why these files and options cannot simply be added."""
        by_path = {file.path: file for file in self.files}
        for file in files:
            twin = self._by_digest.get(file.digest)
            if twin is None and file.path in by_path:
                return f"{file.path} has changed since it went into {self.name}."
            if twin and twin.modified != file.modified:  # only its ends were compared
                return (
                    f"{file.path} looks like {twin.path} as {self.name} holds it, but has another "
                    "time of modification. If it is the same, leave it out."
                )
        for option, value in _lasting(request).items():
            if self.options is None or value == (before := self.options.get(option)):
                continue
            if value or option == "join_on":  # which cannot be filled in without its table
                flag = "--" + option.replace("_", "-")
                was = f"{flag} {before!r}" if before else f"no {flag}"
                if not (option == "columns" and value == ["*"] and not before):
                    return f"{self.name} was made with {was}, and its new rows must be too."
        return None

    def completed(self, request: Request) -> Request:
        """The request, with the store's options for those that it leaves open."""
        given = _lasting(request)
        return replace(request, **{k: v for k, v in (self.options or {}).items() if not given[k]})

    def attrs(self, request: Request, added: Sequence[Identity | None]) -> dict[str, Any]:
        """The record of the store once these are added. None stands for a Python table."""
        record = {
            "files": [file._asdict() for file in (*self.files, *added) if file],
            "options": _lasting(request),
            "is_all_files": self.is_all_files and all(added),
            "joined": _joined(request),
        }
        attrs: dict[str, Any] = {"ingested": record}
        if self.catalogue is not None:
            before = self.catalogue.attrs
            attrs["grew_from"] = [*before.get("grew_from", ()), before["id"]]
        return attrs

    @cached_property
    def _by_digest(self) -> dict[str, Identity]:
        return {file.digest: file for file in self.files}


def _lasting(request: Request) -> dict[str, Any]:
    """The options that hold for every batch."""
    return {
        "columns": listed(request.columns),
        "exclude": listed(request.exclude),
        "where": request.where,
        "sample": request.sample,
        "join_on": "=".join(dict.fromkeys(keys_of(request.join_on))) if request.join_on else None,
        "missing": [rule.text for rule in FeatureOptions(missing=request.missing).rules("missing")],
    }


def _joined(request: Request) -> str | None:
    """A digest of the second table, if that lies in files."""
    given = [] if request.join is None else expand(request.join)
    if not given or not all(isinstance(one, Source) for one in given):
        return None
    return digest_of([(file.digest, file.modified) for file in map(identify, given)])
