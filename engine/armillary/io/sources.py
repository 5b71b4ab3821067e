"""Which files a path, glob, folder or URL stands for, and the Hive partitions they are in."""

import glob
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import xarray as xr
from dask.system import CPU_COUNT
from fsspec.utils import glob_translate

from armillary.errors import ArmillaryError, NoFilesError, preview
from armillary.io import readers
from armillary.io.readers import FORMATS
from armillary.store.arrays import group_metadata
from armillary.store.atomic import FileSet, PathLike, is_store
from armillary.store.files import SourceFile, address_of, read_errors, walk
from armillary.store.links import source_paths
from armillary.store.stores import has_store

# Hidden files, what other programs keep beside their output, and the notes of a data release.
NOT_DATA = re.compile(
    r"\..*|~\$.*|_SUCCESS|_(common_|spark_)?metadata|_temporary|__MACOSX|lost\+found"
    r"|_?(readme.*|(licen[cs]e|citation|disclaimer|(md5|sha\d+)sums?)(\.txt|\.md)?)",
    re.IGNORECASE,
)
TABLE_SUFFIXES = {suffix for known in FORMATS.values() for suffix in known.suffixes}


def is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def expand(sources: Any) -> list[Any]:
    """List each file once, in natural order, as a `SourceFile`. Python tables pass through."""
    listed = sources if isinstance(sources, list | tuple) else [sources]
    # A shell turns 'field=*/*.parquet' into paths, whose folders still stand for a column.
    paths = [os.fspath(given) for given in listed if is_path(given)]
    varying = distinguishing(paths)
    found: dict[object, Any] = {}
    for given in listed:
        if is_path(given):
            for file in _files(SourceFile(path := os.fspath(given))):
                found[file.absolute] = with_partitions(file, varying[path])
        else:
            found[len(found)] = given
    if not found:
        raise ArmillaryError("Name at least one file to read.")
    return list(found.values())


def needs_file_column(sources: Sequence[Any]) -> bool:
    """Return whether rows get the column `file` unasked. The parts of one table do not."""
    files = [source for source in sources if isinstance(source, SourceFile)]
    return not all(file.constants or file.suffix in FORMATS["parquet"].suffixes for file in files)


def map_files(function: Any, items: Sequence[Any]) -> list[Any]:
    """Call `function` on each file, in threads that hide the wait for a disk or a server."""
    if len(items) == 1:
        return [function(items[0])]
    is_remote = any(getattr(item, "is_remote", False) for item in items)
    # Libraries change the warning filters, which they cannot restore from several threads.
    with warnings.catch_warnings(), ThreadPoolExecutor(8 if is_remote else CPU_COUNT) as pool:
        return list(pool.map(function, items))


def is_own_store(source: SourceFile) -> bool:
    """Return whether it is an Armillary store. A web server cannot say which URLs are folders."""
    return (source.is_on_web or source.is_folder) and has_store(source.url)


def _files(source: SourceFile) -> list[SourceFile]:
    """The files that a path, glob or URL stands for."""
    with read_errors(source):
        system, path = source.location
        if re.search(r"\*" if source.is_on_web else r"[*?[]", path) and not system.exists(path):
            start = len(re.split(r"[^/]*[*?[]", path)[0])
            return _within_partitions(_matches(source, start), lambda f: f.location[1][start:])
        if is_own_store(source):
            return [source]
        if not source.is_folder:
            if not (source.is_remote or Path(source.absolute).is_file()):
                raise ArmillaryError(
                    f"{source} is not a regular file. Save the table in one first."
                )
            return [source]
        if (kind := readers.format_of(source)) == "hats":
            files = hats_partitions(source)
        elif kind:
            files = [source]
        else:
            files = _within_partitions(tables_in(source), lambda f: f.url[len(source.url) :])
    if not files:
        raise NoFilesError(f"{source} holds no table files.")
    return files


def _matches(pattern: SourceFile, start: int) -> list[SourceFile]:
    """Expand a glob as a shell would. Its first wildcard is after character `start`."""
    system, path = pattern.location
    if pattern.is_remote:
        found = [m for m in system.glob(path) if "/." in path or "/." not in m[start - 1 :]]
        found = [system.unstrip_protocol(match) for match in found]
    else:  # fsspec's glob would not enter a linked folder
        found = glob.glob(path, recursive=True)  # noqa: PTH207
    if not found:
        raise NoFilesError(f"No file matches {pattern}.")
    return [SourceFile(match) for match in found]


def _within_partitions(
    found: list[SourceFile], relative: Callable[[SourceFile], str]
) -> list[SourceFile]:
    """Expand and sort these matches, and give each file the partitions in its `relative` path."""
    return [
        with_partitions(file, partitions_of(relative(file)))
        for one in _in_order(found)
        for file in _files(one)
    ]


def _in_order(files: Iterable[SourceFile]) -> list[SourceFile]:
    """Sort files so that part2 comes before part10."""
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda m: m[0].zfill(24), file.url))


def tables_in(folder: SourceFile) -> list[SourceFile]:
    """List a folder's files that are named like tables (or all, if none is). Warn of the rest."""
    if "_delta_log" in folder.children:
        raise ArmillaryError(
            f"{folder} is a Delta Lake table, whose files also hold rows that were since changed "
            "or deleted. Export it as plain Parquet."
        )
    matrices = set()  # Cell Ranger's folders, each of which is one table

    def enters(child: SourceFile) -> bool:
        if not _is_data(child) or is_zarr(child):
            return False
        if FORMATS["10x"].recognises(child):
            matrices.add(child)
        return child not in matrices

    found = list(walk(folder, enters))
    data = [file for file in found if _is_data(file)]
    tables = [file for file in data if file.suffix in TABLE_SUFFIXES or file in matrices] or data
    if len(tables) < len(found):
        kept, start = set(tables), len(folder.url.rstrip("/")) + 1
        skipped = [file for file in found if file not in kept]
        skipped.sort(key=_is_data, reverse=True)  # those that might be tables are named first
        warnings.warn(
            f"Skipped {len(skipped):,} of the {len(found):,} entries in {folder}, which are not "
            f"named like tables: {preview(file.url[start:] for file in skipped)}. "
            "To read one, give its path.",
            stacklevel=2,
        )
    return tables


def is_zarr(source: SourceFile) -> bool:
    return bool(FORMATS["zarr"].recognises(source))


def _is_data(source: SourceFile) -> bool:
    return not NOT_DATA.fullmatch(PurePosixPath(source.url).name)


def hats_partitions(folder: SourceFile) -> list[SourceFile]:
    """List the data files of a HATS catalogue in sky order, without its statistics and indexes."""
    if "collection.properties" in folder.children:
        primary = re.search(
            rb"hats_primary_table_url\s*=\s*(\S+)", (folder / "collection.properties").head
        )
        if not primary:
            raise ArmillaryError(f"{folder}/collection.properties names no primary table.")
        return hats_partitions(folder / primary[1].decode().rstrip("/").rpartition("/")[2])
    pixels = {}
    for path in walk(folder):
        found = re.search(r"Norder=(\d+)/Dir=\d+/Npix=(\d+)(?!.*/[._])", path.url)
        if found:
            order, pixel = map(int, found.groups())
            pixels[path] = (pixel << 2 * (29 - order), path.url)
    if "partition_info.csv" in folder.children:
        with (folder / "partition_info.csv").open() as listing:
            listed = sum(1 for line in listing if line.strip()) - 1
        if listed > (present := len({place for place, _ in pixels.values()})):
            raise ArmillaryError(
                f"{folder} lists {listed:,} partitions but holds {present:,}. Copy it again, or "
                f"name the files that are there: '{folder}/dataset/Norder=*'."
            )
    return sorted(pixels, key=pixels.__getitem__)


def partitions_of(path: str) -> dict[str, str]:
    """Return the columns and values that folders such as `class=STAR` in this path stand for."""
    pairs = re.findall(r"([^/=]+)=([^/]*)(?=/)", path)
    return {unquote(name): unquote(value) for name, value in pairs}


def with_partitions(file: SourceFile, partitions: Mapping[str, str]) -> SourceFile:
    if not partitions:
        return file
    return replace(file, constants=tuple({**partitions, **dict(file.constants)}.items()))


def distinguishing(paths: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return each path's partitions, for the columns that all paths have and that differ."""
    found = {path: partitions_of(_as_named(SourceFile(path))) for path in paths}
    values = {
        name: {one.get(name) for one in found.values()} for name in set().union(*found.values())
    }
    varying = {name for name, seen in values.items() if len(seen) > 1 and None not in seen}
    return {path: {n: v for n, v in one.items() if n in varying} for path, one in found.items()}


def _as_named(source: SourceFile) -> str:
    is_folder = not source.is_remote and Path(source.url).expanduser().is_dir()
    return f"{source}/" if is_folder else str(source)


def linked_paths(*sources: Any) -> Iterator[Path | FileSet]:
    """Yield the local files behind these paths, globs and Datasets, following projections' links.

    An output must never replace any of them, nor join the globs and folders, which come last.
    """
    waiting, seen, named = list(sources), set[Path](), set[str]()
    while waiting:
        source = waiting.pop()
        if isinstance(source, list | tuple):
            waiting += source
        elif isinstance(source, xr.Dataset):
            waiting += source_paths(source)
        elif is_path(source):
            files = set(_local_files(os.fspath(source)))
            named |= {os.fspath(source)} if files else set()
            for path in files - seen:
                seen.add(path)
                yield path
                waiting += places_of_catalogue(path) if path.is_dir() else []
    yield from (FileSet(name, partial(_would_read, name)) for name in named)


def _would_read(source: str, new: Path) -> bool:
    """Whether a local glob or folder would take in a file at this absolute path."""
    place = Path(SourceFile(source).location[1]).resolve()
    if not place.exists():
        fits = re.compile(glob_translate(str(place))).match
        if fits(str(new)):
            return not new.name.startswith(".")
        return any(
            fits(str(one)) and _would_read(str(one), new) for one in new.parents if one.exists()
        )
    folder = SourceFile(str(place))
    if place not in new.parents or readers.format_of(folder):
        return False
    is_hidden = any(map(NOT_DATA.fullmatch, new.relative_to(place).parts))
    return SourceFile(str(new)).suffix in TABLE_SUFFIXES and not is_hidden


def places_of_catalogue(store: PathLike) -> list[str]:
    """List where a projection's catalogue may be: moved along with it, or where it was."""
    address = address_of(store)
    attrs = group_metadata(address)["attributes"] if has_store(address) else {}
    if attrs.get("kind") != "projection" or not (link := attrs.get("catalogue")):
        return []
    if "://" in link["path"]:
        return [link["path"]]
    protocol, mark, folder = address.rpartition("://")
    near = protocol + mark + os.path.normpath(f"{folder}/{link['path']}")
    return list(dict.fromkeys([near, link["absolute_path"]]))


def is_present(place: str) -> bool:
    """Return whether a path, glob or URL matches anything. A remote glob is not expanded."""
    if "://" not in place:
        return Path(place).exists() or bool(_local_files(place))
    with read_errors(source := SourceFile(place)):
        system, path = source.location
        return glob.has_magic(path) or has_store(place) or system.exists(path)


def companions_of(file: Path) -> list[Path]:
    """List what is read along with a file: a CDS ReadMe, or a matrix's cell and gene names."""
    prefix, is_matrix, _ = file.name.rpartition("matrix.mtx")
    stems = ("barcodes", "features", "genes") if is_matrix else ()
    patterns = [f"{glob.escape(prefix)}{stem}.tsv*" for stem in stems]
    patterns += ["ReadMe"] if ".dat" in file.suffixes else []
    return sorted(found for pattern in patterns for found in file.parent.glob(pattern))


def _local_files(source: str) -> list[Path]:
    if "://" in source and not source.startswith("file://"):
        return []
    if is_store(path := Path(source).expanduser()):
        return [path.resolve()]
    try:
        with warnings.catch_warnings(action="ignore"):  # whatever reads them will warn
            files = [Path(file.location[1]) for file in expand(source)]
    except ArmillaryError:
        return []
    beside = [companion for file in files for companion in companions_of(file)]
    return [file.resolve() for file in (*files, *beside)]
