"""Checks that a table can give a useful map, and that a new table matches a model's fit."""

import math
import re
from os.path import commonprefix
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview
from armillary.estimators.inputs import Input
from armillary.estimators.scan import ScanStats, median_sizes
from armillary.features import FeatureOptions, Features
from armillary.features.adapt import Translation
from armillary.features.definition import Feature, Source
from armillary.features.expression import Column, names_of
from armillary.features.extractor import Deriver
from armillary.features.options import listed
from armillary.features.schema import Schema
from armillary.parallel.block import Block, is_measured, weights_of
from armillary.stats.moments import Floats, Moments
from armillary.stats.quantiles import quantiles
from armillary.stats.sentinels import WIDE

TAIL_SHARE = 0.01  # of the rows
# The shares of the variance that this tail may hold before a map is poor, and before it is useless.
POOR, USELESS = 0.5, 0.7
FLATTENED = 0.9  # the tail's share of one feature's variance at which that feature is reported
SWAMPING = 100  # a scaled variance at which even a plain array is refused
MIN_CHECKED_ROWS = 100
MIN_CHECKED_MEASUREMENTS = 10
MAX_CHECKED_VALUES = 2**19
MAX_ERROR_RATIO = 2.0  # to a feature's spread, which already includes any true errors
HEAVY_ROWS, MAX_HEAVY_SHARE = 10, 0.99  # so few rows may not hold more of the total weight
# For comparing a new table with the fit:
MIN_VALUES = 20  # a handful of odd objects is no reason to stop
MAX_SIZE_RATIO = 100
MARGIN = 0.25  # of the fit's range, on either side


def require_rows(table: Input, features: Features, stats: ScanStats) -> None:
    if not table.n_rows:
        raise ArmillaryError(f"{table.name} has no rows (n_samples=0).")
    if not stats.n_selected:
        reasons = [f"fail --where {features.where!r}"] * bool(features.where)
        if features.weights is not None or "sample_weight" in table.beside:
            reasons.append("have a weight of zero")
        raise ArmillaryError(f"All {table.n_rows:,} rows of {table.name} {' or '.join(reasons)}.")
    if not stats.n_usable:
        raise ArmillaryError(f"No row of {table.name} has a value of {preview(features.names)}.")
    if stats.n_usable == 1:
        raise ArmillaryError(f"{table.name} has only one usable row (n_samples=1).")


def check_weights(table: Input, stats: ScanStats, sample: Block) -> None:
    """Stop if a few rows hold nearly all the weight, because a model would describe only them.

    The other rows are compared with the total weight, so the few need not be in the sample.
    """
    if sample.weights is None:
        return
    ordinary = np.sort(sample.weights)[: -min(HEAVY_ROWS, len(sample) // 2)]
    if ordinary.mean() * stats.n_usable < (1 - MAX_HEAVY_SHARE) * stats.weight:
        raise ArmillaryError(
            f"A few rows of {table.name} hold over {MAX_HEAVY_SHARE:.0%} of its weight, so a model "
            f"would describe only them. The weights add up to {stats.weight:.3g}, and their median "
            f"is {np.median(sample.weights):.3g}. Correct the largest weights, or leave out their "
            "rows with --where."
        )


def check_errors(table: Input, features: Features, sample: Block, deviation: Floats) -> list[str]:
    """Stop if every feature's errors are far above its spread, as errors in other units would be.

    If only some features' are, return a note, because a narrow selection has the same effect.
    """
    sample = sample[: max(MAX_CHECKED_VALUES // len(features), MIN_CHECKED_ROWS)]
    if sample.errors is None:
        return []
    # Look at the smallest tenth, because a huge error is also a way to mark a single bad value.
    errors = quantiles(np.where(is_measured(sample), sample.errors, np.nan), 0.1)[0]
    varies = deviation > 0
    swamped = varies & (errors > MAX_ERROR_RATIO * deviation)
    if not swamped.any():
        return []
    names = preview(np.array(features.names)[swamped], 6)
    ratio = np.median(errors[swamped] / deviation[swamped])
    problem = (
        f"Most errors of {names} in {table.name} are at least {ratio:.3g} times the spread of "
        "the values"
    )
    remedy = "Check that the errors are standard deviations, in the same units as the values."
    if swamped[varies].all():
        raise ArmillaryError(f"{problem}, so a model would see only noise. {remedy}")
    return [f"{problem}, so those values will hardly shape the model. {remedy}"]


def check_limits(table: Input, features: Features, sources: Block) -> None:
    """Stop at limits that lie far on the wrong side of all measurements."""
    if sources.limits is None:
        return
    for index in np.flatnonzero(sources.limits.any(axis=0)):
        values, sides = sources.values[:, index], sources.limits[:, index]
        measured = values[(sides == 0) & (values == values)]
        if len(measured) < MIN_CHECKED_MEASUREMENTS:
            continue
        low, high = measured.min(), measured.max()
        idle = np.where(sides > 0, values < 2 * low - high, values > 2 * high - low) & (sides != 0)
        if idle.sum() > np.count_nonzero(sides) / 2:
            raise ArmillaryError(
                f"The limits of {features.inputs[index].name} in {table.name} are about "
                f"{np.median(values[idle]):.4g}, but its measurements run from {low:.4g} to "
                f"{high:.4g}. Check the side and the column of --limit: it may hold errors."
            )


def check_columns(
    table: Input, options: FeatureOptions, features: Features, moments: Moments
) -> tuple[NDArray[np.bool_], list[str]]:
    """Return which features to keep, and notes. A feature that the user named is never dropped."""
    varies = moments.low < moments.high
    if varies.all():
        return varies, []
    names, empty = np.array(features.names), moments.count == 0
    if not varies.any():
        raise ArmillaryError(
            f"All usable rows of {table.name} have the same {preview(names[~empty])}, "
            "so there is nothing to map."
        )
    wanted = listed(options.features)
    whole = wanted and all(len(table.schema.members.get(name, ())) > 1 for name in wanted)
    whole = whole or all(item.element is not None for item in features.items)
    if table.is_catalogue and not table.is_frame and (whole or not wanted):
        idle = names[~varies]
        return varies, [f"Left out {len(idle):,} constant or empty features: {preview(idle, 6)}."]
    if empty.any():
        among = " among the selected rows" * bool(features.where)
        raise ArmillaryError(
            f"{table.name} has no value of {preview(names[empty])}{among}. "
            "Leave empty features out with --exclude."
        )
    return ~empty, [f"Constant features cannot shape the map: {preview(names[~varies], 6)}."]


def check_tails(
    table: Input,
    features: Features,
    sample: Block,
    mean: Floats,
    deviation: Floats,
    unit: Floats,
    only_note: bool,
) -> list[str]:
    """Stop if a few rows of a catalogue hold nearly all its variance. A matrix gets only a note.

    The other rows are compared with the variance of all rows, so the few need not be in the sample.
    If `unit` is below the deviation, as with robust scaling, they also swamp all other features.
    """
    checked = [
        i for i, item in enumerate(features.items) if item.transform != "none" and deviation[i]
    ]
    if len(sample) < MIN_CHECKED_ROWS or not checked:
        return []
    sample = sample[: max(MAX_CHECKED_VALUES // len(features), MIN_CHECKED_ROWS * 10)]
    values = sample.values if len(checked) == len(features) else sample.values[:, checked]
    squares = np.square((values - mean[checked]) / deviation[checked])
    present = squares == squares
    squares[~present] = 0
    n_ordinary = len(sample) - math.floor(TAIL_SHARE * len(sample))
    weights = weights_of(sample)
    ordinary = weights.copy()
    ordinary[np.argpartition(np.einsum("nd->n", squares), n_ordinary - 1)[n_ordinary:]] = 0
    held, expected = ordinary @ squares, np.einsum("n,nd->d", weights, present)
    gains = np.square(np.maximum(deviation[checked] / unit[checked], 1))
    share = 1 - held @ gains / (expected @ gains) if expected.any() else 0
    is_matrix = _is_matrix(table, features) or (table.is_array and len(features) >= WIDE)
    if share <= POOR and is_matrix:
        return []

    heavy_tailed = np.flatnonzero(held < expected * (1 - (POOR if share > POOR else FLATTENED)))
    items = (features.items[checked[index]] for index in heavy_tailed)
    if not (names := [item.name for item in items if not item.transform]):
        return []
    pattern = "" if len(names) == len(features) else f"{_pattern(names)}="
    few, remedy = (
        f"{TAIL_SHARE:.0%} of the rows of {table.name}",
        f"Pass --transform '{pattern}asinh'",
    )
    if share <= POOR:
        return [
            f"{few} hold nearly all the variance of {preview(names, 6)}. {remedy} to spread it."
        ]
    problem = (
        f"{few} hold {share:.0%} of its standardised variance, so a map would show little else. "
        f"{remedy} to compress {preview(names, 6)}"
    )
    if only_note or share <= USELESS or is_matrix or (table.is_array and gains.max() < SWAMPING):
        return [f"{problem}."]
    raise ArmillaryError(f"{problem}, or --transform none to continue.")


def _is_matrix(table: Input, features: Features) -> bool:
    """Whether the features are columns of an expression matrix rather than of a catalogue."""
    from_matrix = (table.schema.variable(source.name).labels for source in features.inputs)
    return table.is_catalogue and "features" in (table.recorded or ()) and all(from_matrix)


def _pattern(names: list[str]) -> str:
    """Return a glob that matches these features, or else a placeholder."""
    start = commonprefix(names)  # noqa: RUF071 - these are names, not paths
    if len(names) == 1:
        return start
    return f"{start}*" if start else "COLUMNS"


def check_units(model: Features, translation: Translation, schema: Schema) -> None:
    for source in model.inputs:
        here = translation.get(source.name, Column(source.name)) if source.unit else None
        if isinstance(here, Column) and _differ(
            source.unit, unit := schema.variable(here.name).unit
        ):
            _stop(
                f"{here.name} in {schema.name} is in {unit}, but the model's {source.name} is in "
                f"{source.unit}",
                source,
            )


def check_ranges(
    model: Features, translation: Translation, adapted: Features, sample: Block, table: str
) -> None:
    """Compare the sample's medians with the fit's ranges, so that outliers do not matter."""
    pairs = [
        (source, tree)
        for source in model.inputs
        if source.seen and (tree := translation.get(source.name, Column(source.name)))
    ]
    if not pairs or len(sample) < MIN_VALUES:
        return
    stand_ins = Features(tuple(Feature("", tree) for _, tree in pairs), adapted.sources)
    places = {source.name: index for index, source in enumerate(adapted.inputs)}
    columns = [places[source.name] for source in stand_ins.inputs]
    values = Deriver(stand_ins).derive(Block(sample.values[:, columns])).values

    low, high, size = np.array([source.seen for source, _ in pairs]).T
    median, sizes = quantiles(values, 0.5)[0], median_sizes(values)
    outside = (np.maximum(low - median, median - high) > MARGIN * (high - low)) & (low < high)
    smaller, larger = np.minimum(size, sizes), np.maximum(size, sizes)
    rescaled = (smaller > 0) & (larger > MAX_SIZE_RATIO * smaller)
    enough = np.count_nonzero(values == values, axis=0) >= MIN_VALUES
    differing = np.flatnonzero(enough & (outside | rescaled))
    # Among thousands of genes, some always differ between two samples.
    if len(differing) <= (len(pairs) / 2 if len(pairs) >= WIDE else 0):
        return
    first, *rest = differing
    source, tree = pairs[first]
    also = f" (and likewise {preview((pairs[i][0].name for i in rest), 6)})" * bool(rest)
    _stop(
        f"{', '.join(names_of(tree))} in {table} gives values near {median[first]:.4g}, but the "
        f"model's {source.name} ran from {low[first]:.4g} to {high[first]:.4g}, typically "
        f"{size[first]:.4g} in size{also}",
        source,
    )


def _differ(fitted: str, given: str) -> bool:
    """Return whether two units are known to differ. A blank or unknown unit never does."""
    if not given or fitted == given:
        return False
    from astropy import units

    # AB and Vega magnitudes are spelled in many ways, and most catalogues only say "mag".
    plain = (
        re.sub(r"(?i)^(ab|st|vega)?[ _]?mag(nitude)?s?\b.*", "mag", u) for u in (fitted, given)
    )
    first, second = (units.Unit(text, parse_strict="silent") for text in plain)
    known = not any(isinstance(unit, units.UnrecognizedUnit) for unit in (first, second))
    return known and first != second


def _stop(evidence: str, source: Source) -> NoReturn:
    raise ArmillaryError(
        f"{evidence}. Convert it with --column '{source.name}=EXPRESSION', or pass --force "
        "if these are the same quantity."
    )
