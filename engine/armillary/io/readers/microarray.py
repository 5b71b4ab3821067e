"""Expression matrices as annotated text: GCT, PCL and CDT, and GEO's series matrix and SOFT."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile
from typing import Any

import pandas as pd
import pyarrow as pa
import xarray as xr

from armillary.errors import ArmillaryError
from armillary.io.options import ReadOptions, chosen
from armillary.io.readers.arrays import MATRIX, matrix_catalogue
from armillary.io.readers.matrix import (
    annotations,
    cells_of,
    embedded_table,
    heading_cells,
    heading_rows,
    lines_of,
    matrix_of,
    sample_annotations,
)
from armillary.io.table import TEXT, Field
from armillary.store.files import SourceFile

NOTE_COLUMNS = {"NAME", "DESCRIPTION", "GWEIGHT", "GORDER"}
NOTE_ROWS = {"AID", "EWEIGHT", "EORDER"}
MAX_NOTE_ROWS = 100
Lines = Iterator[tuple[int, str]]
Facts = list[tuple[str, str]]
TABLE_EDGE = re.compile(r'(?i)"?!\w+_table_(begin|end)\b')
SAMPLE_FACT = re.compile(r'(?i)"?!sample_')


def read_gct(source: SourceFile, options: ReadOptions) -> xr.Dataset:
    """Read the Broad Institute's GCT, version 1.2 or 1.3."""
    lines = ((n, line) for n, line in enumerate(lines_of(source, options)) if line.strip())
    version, sizes = (" ".join(cells_of(next(lines, (0, ""))[1])).split() for _ in range(2))
    if version not in (["#1.2"], ["#1.3"]):
        raise ArmillaryError(f"Line 1 of {source} should be #1.2 or #1.3, as in any GCT file.")
    if len(sizes) not in (2, 4) or not all(size.isdecimal() and len(size) < 19 for size in sizes):
        raise ArmillaryError(f"Line 2 of {source} should give the numbers of rows and columns.")
    # Version 1.2 has one annotation, Description.
    implied = [1, 0] if version == ["#1.2"] else [0, 0]
    n_rows, n_columns, n_row_notes, n_column_notes = [*map(int, sizes), *implied][:4]
    top = list(islice(lines, 1 + n_column_notes))
    if len(top) <= n_column_notes:
        raise ArmillaryError(f"{source} is cut short: it ends before its first row.")
    with embedded_table(chain(top[:1], lines), source, options) as table:
        notes = list(table.fields)[: 1 + n_row_notes]
        _check_size(source, "columns", n_columns, len(table.fields) - len(notes))
        column_notes = heading_rows(top[1:], len(notes), n_columns, source)
        matrix = matrix_of(table, options, notes, column_notes)
    _check_size(source, "rows", n_rows, matrix.sizes["column" if options.transpose else "row"])
    return matrix


def _check_size(source: SourceFile, what: str, declared: int, found: int) -> None:
    if declared != found:
        raise ArmillaryError(
            f"Line 2 of {source} promises {declared:,} {what} of values, but it has {found:,}. "
            "It may be cut short. If you have edited it, correct line 2."
        )


def read_pcl(source: SourceFile, options: ReadOptions) -> xr.Dataset:
    """Read Stanford's PCL or Cluster's CDT. Annotations end at GWEIGHT and EWEIGHT, if present."""
    numbered = islice(enumerate(lines_of(source, options)), options.skip, None)
    lines = ((number, line) for number, line in numbered if line.strip())
    top = list(islice(lines, 1 + MAX_NOTE_ROWS))
    if not top:
        raise ArmillaryError(f"{source} is empty.")
    header, *below = top
    if "\t" not in header[1].rstrip():
        raise ArmillaryError(
            f"Line {header[0] + 1} of {source} should be its header, with tabs between the cells. "
            "Pass --skip for lines above the header, or --format 'matrix' for other delimiters."
        )
    n_note_rows = _n_notes([cells_of(line)[0] for _, line in below], "EWEIGHT", NOTE_ROWS)
    with embedded_table(chain([header], below[n_note_rows:], lines), source, options) as table:
        names = list(table.fields)
        n_ids = 2 if names[0].upper() == "GID" else 1  # the leaf of the tree, and then the gene
        n_notes = n_ids + _n_notes(names[n_ids:], "GWEIGHT", NOTE_COLUMNS)
        notes = [*reversed(names[:n_ids]), *names[n_ids:n_notes]]
        column_notes = heading_rows(below[:n_note_rows], n_notes, len(names) - n_notes, source)
        return matrix_of(table, options, notes, column_notes)


def _n_notes(names: list[str], weight: str, known: set[str]) -> int:
    """How many of the first rows or columns are annotations."""
    names = [name.upper() for name in names]
    n_certain = names.index(weight) if weight in names else 0
    return n_certain + len(list(takewhile(known.__contains__, names[n_certain:])))


def read_series_matrix(source: SourceFile, options: ReadOptions) -> xr.Dataset:
    """Read a series matrix from the Gene Expression Omnibus, with its samples' annotations."""
    lines = enumerate(lines_of(source, options))
    above = []
    for number, line in lines:
        if TABLE_EDGE.match(line):
            break
        if SAMPLE_FACT.match(line):
            above.append((number, line))
    else:
        raise ArmillaryError(f"{source} is cut short: it ends before !series_matrix_table_begin.")
    with embedded_table(_filled(_table_lines(lines, source), source), source, options) as table:
        ids, *samples = table.fields
        rows = [(cells_of(row[1])[0], heading_cells(row, 1, len(samples), source)) for row in above]
        facts = [[(key, cells[n]) for key, cells in rows] for n in range(len(samples))]
        return matrix_of(table, options, [ids], _sample_notes(facts))


@dataclass
class _Entity:
    """What follows a line such as `^SAMPLE = GSM1`."""

    kind: str
    name: str
    facts: Facts = field(default_factory=list)
    table: Any = None  # a platform's annotations, or a sample's values by id

    def fact(self, key: str) -> str:
        return ",".join(text for name, text in self.facts if name.lower() == key)


def read_soft(source: SourceFile, options: ReadOptions) -> xr.Dataset:
    """Read a DataSet's one table, or join the tables of a series' samples."""
    lines = enumerate(lines_of(source, options))
    entities = [entity := _Entity("", "")]
    for _, line in lines:
        key, _, text = (part.strip() for part in line.partition("="))
        if line.startswith("^"):
            entities.append(entity := _Entity(key[1:].upper(), text))
        elif TABLE_EDGE.match(line) and entity.kind == "DATASET":
            return _dataset(_table_lines(lines, source), entities, source, options)
        elif TABLE_EDGE.match(line):
            entity.table = _own_table(_table_lines(lines, source), entity, source, options)
        elif line.startswith("!"):
            entity.facts.append((key, text))
    return _series(entities, source, options)


def _dataset(
    lines: Lines, entities: list[_Entity], source: SourceFile, options: ReadOptions
) -> xr.Dataset:
    with embedded_table(_filled(lines, source), source, options) as table:
        samples = [name for name in table.fields if re.fullmatch(r"GSM\d+", name)]
        facts: dict[str, Facts] = {sample: [] for sample in samples}
        for subset in (entity for entity in entities if entity.kind == "SUBSET"):
            for sample in re.split(r"\s*,\s*", subset.fact("!subset_sample_id")):
                fact = subset.fact("!subset_type"), subset.fact("!subset_description")
                facts.get(sample, []).append(fact)
        notes = [name for name in table.fields if name not in facts]
        return matrix_of(table, options, notes, _sample_notes(list(facts.values())))


def _own_table(lines: Lines, entity: _Entity, source: SourceFile, options: ReadOptions) -> Any:
    origin, held = f"the table of {entity.name} in {source}", [line for _, line in lines]
    if len(held) < 2:
        return None
    with embedded_table(enumerate(held), origin, options) as table:
        if entity.kind != "SAMPLE":
            words = [Field(name, TEXT) for name in table.fields]
            return pa.concat_tables(table.batches(words)).to_pandas()
        if not {"ID_REF", "VALUE"} <= set(table.fields):
            raise ArmillaryError(f"There is no column ID_REF or VALUE in {origin}.")
        values = matrix_of(table.only(["ID_REF", "VALUE"]), ReadOptions(text=["*"]), ["ID_REF"])
    ids = pd.Index(values["ID_REF"].values, dtype="string[pyarrow]")
    if ids.has_duplicates:
        raise ArmillaryError(f"The id {ids[ids.duplicated()][0]} is repeated in {origin}.")
    return pd.Series(values[MATRIX].values[:, 0], ids)


def _series(entities: list[_Entity], source: SourceFile, options: ReadOptions) -> xr.Dataset:
    by_platform = defaultdict(list)
    for entity in entities:
        if entity.kind == "SAMPLE" and entity.table is not None:
            by_platform[entity.fact("!sample_platform_id")].append(entity)
    if not by_platform:
        raise _no_values(source)
    samples = chosen(by_platform, options.table, source, "platform")
    values = pd.concat([sample.table for sample in samples], axis=1, sort=False)
    notes = {"ID_REF": values.index.tolist()}
    for platform in entities:
        if platform.name == samples[0].fact("!sample_platform_id") and platform.table is not None:
            ids = platform.table.columns[0]
            probes = platform.table.drop_duplicates(ids).set_index(ids).reindex(notes["ID_REF"])
            notes |= probes.fillna("").to_dict("list")
    names, facts = [sample.name for sample in samples], [sample.facts for sample in samples]
    axes = [annotations(notes, options), sample_annotations(names, _sample_notes(facts))]
    if options.transpose:
        return matrix_catalogue(values.to_numpy().T, *axes[::-1])
    return matrix_catalogue(values.to_numpy(), *axes)


def _table_lines(lines: Lines, source: SourceFile) -> Lines:
    for number, line in lines:
        if TABLE_EDGE.match(line):
            return
        if line.strip():
            yield number, line
    raise ArmillaryError(f"{source} is cut short: it ends inside a table, before `_table_end`.")


def _filled(lines: Lines, source: SourceFile) -> Lines:
    top = list(islice(lines, 2))
    if len(top) < 2:
        raise _no_values(source)
    return chain(top, lines)


def _no_values(source: SourceFile) -> ArmillaryError:
    return ArmillaryError(
        f"The table of values in {source} is empty, as is usual for RNA-seq: the file only "
        "describes the samples. Ingest the series' supplementary file of counts instead."
    )


def _sample_notes(facts: Sequence[Facts]) -> dict[str, list[str]]:
    """A column for each kind of fact. A characteristic such as "tissue: liver" is its own kind."""
    notes: dict[str, list[list[str]]] = defaultdict(lambda: [[] for _ in facts])
    for position, known in enumerate(facts):
        for key, text in known:
            key = SAMPLE_FACT.sub("", key)
            if (channel := re.fullmatch(r"characteristics(_ch1)?(.*)", key)) and ":" in text:
                kind, _, text = text.partition(":")
                key = kind.strip() + channel[2]
            if text.strip() and not key.startswith("contact_"):
                notes[key][position].append(text.strip())
    return {key: ["; ".join(texts) for texts in column] for key, column in notes.items()}
