"""The design of time courses: the columns of each experiment, and their sampling times."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from armillary.errors import ArmillaryError, preview
from armillary.estimators.inputs import accept
from armillary.estimators.training_data import TrainingData, prepare_data
from armillary.features import FeatureOptions
from armillary.features.options import Names, Rules, listed, number_in
from armillary.features.schema import Schema, glob_matcher
from armillary.io import opener
from armillary.store.columns import source_name

DESIGN = "experiments"  # the attribute that carries a design with the columns made from it
MIN_TIMES = 3
SAMPLE_ROWS = 20_000
SHEET_HEADINGS = ("sample", "experiment", "time")


class Experiment(NamedTuple):
    name: str
    columns: list[str]
    times: list[float]  # in rising order; replicates have equal times


def experiments_of(catalogue: xr.Dataset, series: Names, sheet: Any) -> list[Experiment]:
    """The design from name patterns or a sample sheet, or else the one stored in the data."""
    if series and sheet is not None:
        raise ArmillaryError("Give --series patterns or a --sheet, not both.")
    if not series and sheet is None:
        if found := recorded_in(catalogue):
            return found
        raise ArmillaryError(
            f"Say which columns of {source_name(catalogue)} are time courses: with --series "
            "'heat_*', where * is the time, or with a --sheet of sample, experiment and time."
        )
    schema = Schema.of(catalogue)
    samples = list(_by_name(schema, series) if series else _by_sheet(schema, sheet))
    columns = [column for column, _, _ in samples]
    if twice := {column for column in columns if columns.count(column) > 1}:
        raise ArmillaryError(f"Each sample has one time, but {preview(sorted(twice))} got more.")
    experiments = []
    for name in dict.fromkeys(name for _, name, _ in samples):
        own = sorted((time, column) for column, its, time in samples if its == name)
        if len(times := {time for time, _ in own}) < MIN_TIMES:
            raise ArmillaryError(
                f"The experiment {name} has {len(times)} time(s), and a series needs "
                f"{MIN_TIMES}. Leave it out."
            )
        experiments.append(Experiment(name, [c for _, c in own], [time for time, _ in own]))
    return experiments


def recorded_in(dataset: xr.Dataset) -> list[Experiment]:
    designs = [v.attrs[DESIGN] for v in dataset.variables.values() if DESIGN in v.attrs]
    return [Experiment(**fields) for fields in designs[-1]] if designs else []


def as_record(experiments: list[Experiment]) -> dict[str, Any]:
    return {DESIGN: [experiment._asdict() for experiment in experiments]}


def spans_of(experiments: list[Experiment]) -> list[slice]:
    """The slice of each experiment among the columns of all experiments."""
    stops = np.cumsum([len(one.columns) for one in experiments]).tolist()
    return list(map(slice, [0, *stops], stops))


def scan_experiments(
    catalogue: xr.Dataset,
    experiments: list[Experiment],
    missing: Rules,
    where: str | None = None,
    seed: int = 0,
) -> TrainingData:
    """Validate and sample the experiments' columns, as a fit would."""
    columns = [column for experiment in experiments for column in experiment.columns]
    options = FeatureOptions(features=columns, missing=missing, where=where)
    return prepare_data(
        accept(catalogue), options, scale="none", sample_rows=SAMPLE_ROWS, seed=seed
    )


def with_columns(catalogue: xr.Dataset, columns: dict[str, Any]) -> xr.Dataset:
    if taken := sorted(set(columns) & {*catalogue.variables, *Schema.of(catalogue).addresses}):
        raise ArmillaryError(
            f"{source_name(catalogue)} has the column(s) {preview(taken)} already. "
            "Start from the data without them."
        )
    return catalogue.assign(columns)


def _by_name(schema: Schema, patterns: Names) -> Iterator[tuple[str, str, float]]:
    for text in listed(patterns):
        name, _, pattern = text.rpartition("=")
        if pattern.count("*") != 1 or "?" in pattern:
            raise ArmillaryError(f"--series {text!r} needs one *, which stands for the time.")
        found = [fit for fit in map(glob_matcher(pattern), schema.addresses) if fit]
        if not found:
            raise ArmillaryError(
                f"--series {text!r} fits no column of {schema.name}: {preview(schema.addresses)}."
            )
        name = name or pattern.replace("*", "").strip("_-. ") or "series"
        for fit in found:
            where = f"--series {text!r} gives {fit.string}"
            # The dash in heat-30 is a separator, so negative times need a sample sheet.
            if fit[1].startswith("-"):
                raise ArmillaryError(f"{where} a negative time. Fix the pattern, or use --sheet.")
            yield fit.string, name, _time(fit[1], where)


def _by_sheet(schema: Schema, sheet: Any) -> Iterator[tuple[str, str, float]]:
    table = opener.open(sheet)
    name = source_name(table)
    headings = {str(key).strip().lower(): str(key) for key in table.variables}
    if lacking := [heading for heading in SHEET_HEADINGS if heading not in headings]:
        raise ArmillaryError(
            f"The sample sheet {name} lacks the column(s) {preview(lacking)}. "
            f"It has {preview(table.variables)}."
        )
    variables = Schema.of(table).variables
    cells = [variables[headings[heading]] for heading in SHEET_HEADINGS]
    texts = [np.array(np.asarray(cell.data), object) for cell in cells]
    for text, cell in zip(texts, cells, strict=True):
        if cell.nulls is not None:
            text[np.asarray(cell.nulls)] = ""
    for line in zip(*texts, strict=True):
        column, experiment, time = (str(cell).strip() if cell == cell else "" for cell in line)
        if column not in schema.addresses:
            raise ArmillaryError(
                f"{name} lists the sample {column!r}, which {schema.name} lacks. "
                f"It has {preview(schema.addresses)}."
            )
        yield column, experiment or "series", _time(time, f"{name} gives {column}")


def _time(text: str, where: str) -> float:
    if (time := number_in(text)) is not None and math.isfinite(time):
        return time
    raise ArmillaryError(f"{where} the time {text!r}, which is not a number.")
