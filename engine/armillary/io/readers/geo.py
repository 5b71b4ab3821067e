"""The Gene Expression Omnibus: series matrices, and SOFT files of DataSets and of series."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import pandas as pd
import pyarrow as pa
import xarray as xr

from armillary.errors import ArmillaryError
from armillary.io.arrow import read_batches
from armillary.io.readers.arrays import MATRIX, chosen, matrix_catalogue
from armillary.io.readers.matrix import (
    annotations,
    cells_of,
    embedded_table,
    heading_cells,
    lines_of,
    matrix_of,
    sample_annotations,
)
from armillary.io.readers.source import ReadOptions, SourceFile
from armillary.io.table import TEXT, Field

Lines = Iterator[tuple[int, str]]
Facts = list[tuple[str, str]]
TABLE_EDGE = re.compile(r'(?i)"?!\w+_table_(begin|end)\b')
SAMPLE_FACT = re.compile(r'(?i)"?!sample_')


def read_series_matrix(source: SourceFile, options: ReadOptions) -> xr.Dataset:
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
            batches = (batch for piece in table.pieces for batch in read_batches(piece, words))
            return pa.concat_tables(batches).to_pandas()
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
