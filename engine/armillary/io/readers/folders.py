"""The files below a folder, and which of them are tables."""

import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

from armillary.errors import ArmillaryError, preview
from armillary.io.readers import FORMATS
from armillary.io.readers.source import SourceFile, blaming

# Hidden files, what other programs keep beside their output, and the notes of a data release.
NOT_DATA = re.compile(
    r"\..*|~\$.*|_SUCCESS|_(common_|spark_)?metadata|_temporary|__MACOSX|lost\+found"
    r"|_?(readme.*|(licen[cs]e|citation|disclaimer|(md5|sha\d+)sums?)(\.txt|\.md)?)",
    re.IGNORECASE,
)


def walk(folder: SourceFile, enters: Callable[[SourceFile], object] = bool) -> Iterator[SourceFile]:
    """Everything below a folder, through links too. A subfolder is given whole unless `enters`."""

    def below(parent: SourceFile, above: tuple[str, ...]) -> Iterator[SourceFile]:
        with blaming(parent):
            children = [parent / name for name in parent.children]
        for child in children:
            if not (_is_folder(child) and enters(child)):
                yield child
            elif not any(PurePosixPath(path).is_relative_to(child.absolute) for path in above):
                yield from below(child, (*above, child.absolute))  # but not by a link back up

    return below(folder, (folder.absolute,))


def tables_in(folder: SourceFile) -> list[SourceFile]:
    """The files with a table's suffix, or all of them if none has one. The rest are reported."""
    if "_delta_log" in folder.children:
        raise ArmillaryError(
            f"{folder} is a Delta Lake table, whose files also hold rows that were since changed "
            "or deleted. Export it as plain Parquet."
        )
    found = list(walk(folder, lambda child: _is_data(child) and not is_zarr(child)))
    data = [file for file in found if _is_data(file)]
    suffixes = {suffix for known in FORMATS.values() for suffix in known.suffixes}
    tables = [file for file in data if file.suffix in suffixes] or data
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


def _is_folder(source: SourceFile) -> bool:
    try:
        return source.is_folder
    except FileNotFoundError:  # a link to nothing
        return False
