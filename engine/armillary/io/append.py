"""`ingest --append`: the record by which a store adds each file once, and with the same options."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import xarray as xr

from armillary.errors import ArmillaryError, preview
from armillary.features.options import listed, parse_rules
from armillary.io import opener
from armillary.io.fingerprints import Fingerprint, digest_of, fingerprints
from armillary.io.options import IngestSelection, ReadOptions, join_keys
from armillary.io.sources import expand, partitions_of
from armillary.options.spelling import spell
from armillary.store.arrays import StoredArray
from armillary.store.atomic import PathLike
from armillary.store.files import SourceFile
from armillary.store.stores import stored_arrays

UNKNOWN_TABLE = "*"  # of a file that an earlier version took in from Python


class IngestedFile(NamedTuple):
    """A file that went into a store, with the options on which its rows depend."""

    fingerprint: Fingerprint
    table: str | int | None
    decimal: str | None

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        known = Fingerprint(**{key: record[key] for key in Fingerprint._fields if key in record})
        return cls(known, record.get("table"), record.get("decimal"))

    def record(self) -> dict[str, Any]:
        return self.fingerprint._asdict() | {"table": self.table, "decimal": self.decimal}


@dataclass(frozen=True)
class AppendState:
    """The catalogue to append to and its record, or an empty state if there is none yet."""

    name: str
    catalogue: xr.Dataset | None
    arrays: dict[str, StoredArray]
    files: list[IngestedFile]
    options: dict[str, Any] | None  # None, unless `ingest` made it
    is_all_files: bool = True  # none of its rows came from Python or from another command
    joined: str | None = None  # identifies the second table of the last batch
    reading: str | None = None  # identifies the last batch's options for reading

    @classmethod
    def of(cls, path: PathLike | None) -> Self:
        folder = None if path is None else Path(path).expanduser().resolve()
        if folder is None or not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return cls("", None, {}, [], None)
        catalogue = opener.open(folder) if folder.is_dir() else None
        if catalogue is None or catalogue.attrs["kind"] != "catalogue":
            raise ArmillaryError(
                f"{path} is not a catalogue store, so nothing can be appended to it."
            )
        record = catalogue.attrs.get("ingested", {})
        # Up to version 0.2, only the record of the last command said how files were read.
        step = catalogue.attrs.get("provenance", {}).get("step", {})
        settings = step.get("settings", {"table": UNKNOWN_TABLE})
        files = [IngestedFile.of(settings | file) for file in record.get("files", ())]
        return cls(
            str(path),
            catalogue,
            stored_arrays(folder),
            files,
            record.get("options"),
            record.get("is_all_files", False),
            record.get("joined"),
            record.get("reading"),
        )

    def lacking(
        self, options: ReadOptions, files: Mapping[SourceFile, Fingerprint]
    ) -> set[SourceFile]:
        """Return the files whose rows the store does not hold yet."""
        tables = self._tables_meant(options)
        lacking, copies = set(), []
        for source, file in files.items():
            twins = [twin for twin in self._twins(file) if _spelling(twin.table) in tables]
            paths = [twin.fingerprint.path for twin in twins]
            if not twins:
                lacking.add(source)
            elif file.path not in paths and any(Path(path).exists() for path in paths):
                copies.append(f"{source} (a copy of {paths[0]})")
        if copies:
            warnings.warn(
                f"Left out, since {self.name} holds the same rows already: {preview(copies)}.",
                stacklevel=3,
            )
        return lacking

    def identified(
        self, files: Sequence[SourceFile], *, whole: bool
    ) -> dict[SourceFile, Fingerprint]:
        """Fingerprint the files. With `whole`, read all of those that are new or were touched."""
        known = dict(zip(files, fingerprints(files), strict=True))
        held = {(one.path, one.changed) for one, _, _ in self.files}
        new = [
            file
            for file, one in known.items()
            if whole and not one.is_exact and (one.path, one.changed) not in held
        ]
        return known | dict(zip(new, fingerprints(new, whole=True), strict=True))

    def is_among(self, files: Iterable[Fingerprint]) -> bool:
        """Return whether the whole store could be made again from these files."""
        paths = {file.path for file in files}
        return self.is_all_files and paths.issuperset(file.fingerprint.path for file in self.files)

    def is_current(
        self, selection: IngestSelection, options: ReadOptions, files: Collection[Fingerprint]
    ) -> bool:
        """Return whether the rows that it holds are what these files and options would give."""
        is_alike = self.options == _lasting(selection) and not self._joins_anew(selection)
        is_read_alike = self.reading in (None, _reading(options))
        return is_alike and is_read_alike and not self._conflict(selection, options, files)

    def check(
        self, selection: IngestSelection, options: ReadOptions, files: Iterable[Fingerprint]
    ) -> None:
        if conflict := self._conflict(selection, options, files):
            raise ArmillaryError(f"{conflict} To start afresh, name all files with --overwrite.")
        if self.catalogue is not None and self._joins_anew(selection):
            warnings.warn(
                spell(
                    f"The rows that {self.name} already holds keep what was joined to them before. "
                    "To join them to this table too, name all files with --overwrite."
                ),
                stacklevel=2,
            )

    def _joins_anew(self, selection: IngestSelection) -> bool:
        return selection.join is not None and (not self.joined or self.joined != _joined(selection))

    def _conflict(
        self, selection: IngestSelection, options: ReadOptions, files: Iterable[Fingerprint]
    ) -> str | None:
        """Explain why these files cannot be added with these options, or return None."""
        paths = {file.fingerprint.path for file in self.files}
        tables = self._tables_meant(options)
        for file in files:
            twins = self._twins(file)
            if not twins and file.path in paths:
                return f"{file.path} has changed since it went into {self.name}."
            if twins and (doubt := self._doubt(file, twins, tables, options)):
                return doubt
        for option, value in _lasting(selection).items():
            if self.options is None or value == (before := self.options.get(option)):
                continue
            if value or option == "join_on":  # which cannot be filled in without its table
                flag = "--" + option.replace("_", "-")
                was = f"{flag} {before!r}" if before else f"no {flag}"
                if not (option == "columns" and value == ["*"] and not before):
                    return f"{self.name} was made with {was}, and its new rows must be too."
        return None

    def _doubt(
        self, file: Fingerprint, twins: list[IngestedFile], tables: set[str], options: ReadOptions
    ) -> str | None:
        """Explain why it is unclear whether the store holds this file's rows, or return None."""
        twin = next((one for one in twins if _spelling(one.table) in tables), twins[0])
        known = twin.fingerprint
        is_exact = file.is_exact and known.is_exact
        is_namesake = Path(known.path).name == Path(file.path).name
        if not (file.matches(known) and (is_exact or is_namesake)):
            return (
                f"{file.path} has the size and both ends of {known.path} as {self.name} holds it, "
                "but it has been moved or touched since. If it is the same, leave it out."
            )
        # A name, a number and no choice at all may mean the same table.
        if _spelling(twin.table) not in tables and _kind(twin.table) != _kind(options.table):
            was = "no --table" if twin.table is None else f"--table {twin.table!r}"
            return f"{file.path} went into {self.name} with {was}. Choose its tables in that way."
        if options.decimal and twin.decimal not in (None, options.decimal):
            return (
                f"{file.path} went into {self.name} with --decimal {twin.decimal!r}. "
                "Name only the new files."
            )
        return None

    def completed(self, selection: IngestSelection) -> IngestSelection:
        """Fill in the options that were not given from those that made the store."""
        given = _lasting(selection)
        taken = {k: v for k, v in (self.options or {}).items() if not given.get(k)}
        limits = {k: taken.pop(k, v) for k, v in (selection.limits or {}).items()}
        return replace(selection, **taken, limits=limits)

    def completed_reading(self, options: ReadOptions) -> ReadOptions:
        """Fill in the table and the decimal mark from the earlier files, if they were not given.

        Leaving out any other option causes an error, but leaving out these would change values.
        """
        for name in ("table", "decimal"):
            used = {getattr(file, name) for file in self.files} - {None, UNKNOWN_TABLE}
            if getattr(options, name) is None and len(used) == 1:
                options = replace(options, **{name: used.pop()})
        return options

    def attrs(
        self, selection: IngestSelection, options: ReadOptions, added: Sequence[IngestedFile | None]
    ) -> dict[str, Any]:
        """Return the store's record once these files are added. None stands for a Python table."""
        record = {
            "files": [file.record() for file in (*self.files, *added) if file],
            "options": _lasting(selection),
            "is_all_files": self.is_all_files and all(added),
            "joined": _joined(selection),
            "reading": _reading(options),
        }
        attrs: dict[str, Any] = {"ingested": record}
        if self.catalogue is not None:
            before = self.catalogue.attrs
            attrs["grew_from"] = [*before.get("grew_from", ()), before["id"]]
        return attrs

    def _tables_meant(self, options: ReadOptions) -> set[str]:
        """The ways in which the record may name the table that these options choose."""
        tables = (options.table, self.completed_reading(options).table, UNKNOWN_TABLE)
        return set(map(_spelling, tables))

    def _twins(self, file: Fingerprint) -> list[IngestedFile]:
        """List the ingested files that seem to have this content and are in the same partition."""
        return [
            held
            for held in self._by_digest.get(file.digest, ())
            if not _is_other_partition(file, held.fingerprint)
            and (file.matches(held.fingerprint) or not (file.content and held.fingerprint.content))
        ]

    @cached_property
    def _by_digest(self) -> dict[str, list[IngestedFile]]:
        by_digest = defaultdict(list)
        for file in self.files:
            by_digest[file.fingerprint.digest].append(file)
        return by_digest


def _is_other_partition(file: Fingerprint, held: Fingerprint) -> bool:
    """Whether they lie in folders such as "night=2" and "night=1", whatever their bytes."""
    ours = partitions_of(f"{Path(file.path).parent.name}/") | dict(file.constants)
    theirs = partitions_of(held.path) | dict(held.constants)
    return any(theirs.get(name, value) != value for name, value in ours.items())


def _reading(options: ReadOptions) -> str:
    """A digest of the options for reading, but for those that are recorded with each file."""
    return digest_of(replace(options, table=None, decimal=None))


def _spelling(table: str | int | None) -> str:
    return "" if table is None else str(table).lower()


def _kind(table: str | int | None) -> tuple[bool, bool]:
    """Whether a table is chosen at all, and whether by number."""
    return table is None, str(table).isdecimal()


def _lasting(selection: IngestSelection) -> dict[str, Any]:
    """Return the options that must be the same for every batch."""
    rules = {"missing": selection.missing, **(selection.limits or {})}
    texts = {key: [rule.text for rule in parse_rules(key, rules[key])] for key in rules}
    return {
        "columns": listed(selection.columns),
        "exclude": listed(selection.exclude),
        "where": selection.where,
        "sample": selection.sample,
        "join_on": "=".join(dict.fromkeys(join_keys(selection.join_on)))
        if selection.join_on
        else None,
        **selection.sky_record,
        **{key: value for key, value in texts.items() if value or key == "missing"},
    }


def _joined(selection: IngestSelection) -> str | None:
    """A digest of the second table, if that lies in files."""
    given = [] if selection.join is None else expand(selection.join)
    if not given or not all(isinstance(one, SourceFile) for one in given):
        return None
    return digest_of(
        [(file.digest, file.content or file.modified) for file in fingerprints(given, whole=True)]
    )
