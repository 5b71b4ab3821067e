"""`periodicity` scores how well each time course repeats, by overlaying it one period later."""

import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import dask
import numpy as np
import xarray as xr

from armillary.analysis.series.design import (
    Experiment,
    as_record,
    experiments_of,
    scan_experiments,
    spans_of,
    with_columns,
)
from armillary.checks import takes
from armillary.errors import ArmillaryError, preview
from armillary.estimators.inputs import accept
from armillary.estimators.new_data import read
from armillary.features.options import Names, Rules, listed
from armillary.io import opener
from armillary.models.geometry import Floats
from armillary.options.analysis import PeriodicityOptions
from armillary.parallel.block import Block

N_LAGS = 31
MIN_PAIRS = 5
MIN_PERIODS = 1.5
MAX_MISSING = 0.3

Range = tuple[float, float]

log = logging.getLogger(__name__)


class Overlay(NamedTuple):
    """The best period of each row. All fields are NaN if the row has too few values."""

    period: Floats
    signal: Floats  # the standard deviation of the two pieces' mean
    noise: Floats  # and of half their difference


@takes(PeriodicityOptions)
def periodicity(
    catalogue: Any,
    *,
    period: Any,
    series: Names = None,
    sheet: Any = None,
    keep: float = PeriodicityOptions.keep,
    missing: Rules = None,
) -> xr.Dataset:
    """Score how well each row, such as a gene, repeats over time, and flag the best rows.

    Parameters
    ----------
    catalogue : catalogue, table or path
        A row for each time course, and a column for each sample.

    Returns
    -------
    xarray.Dataset
        The catalogue with `signal`, `noise`, a period for each experiment, the score `periodicity`
        (signal² − noise², each summed over the experiments) and the flag `periodic`.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> import armillary as arm
    >>> times = np.arange(0, 120, 5)
    >>> genes = np.random.default_rng(0).normal(0, 0.1, (10, len(times)))
    >>> genes[3] += np.sin(2 * np.pi * times / 40)
    >>> table = pd.DataFrame(genes, columns=[f"heat_{time}" for time in times])
    >>> found = arm.periodicity(table, series="heat_*", period=(30, 50), keep=0.1)
    >>> np.flatnonzero(found["periodic"]).tolist()
    [3]
    """
    dataset = opener.open(catalogue)
    experiments = experiments_of(dataset, series, sheet)
    ranges = _long_enough(experiments, _ranges(experiments, period))
    blocks = read(accept(dataset), scan_experiments(dataset, experiments, missing).features)
    like = _scored(experiments, ranges, Block(np.empty((0, spans_of(experiments)[-1].stop))))
    (found,) = dask.compute(blocks.per_row(_scored, experiments, ranges, like=like))

    found["periodicity"] = score = found["signal"] ** 2 - found["noise"] ** 2
    if np.isnan(score).all():
        raise ArmillaryError(
            f"No row could be scored: each needs {1 - MAX_MISSING:.0%} of an experiment's values, "
            f"and {MIN_PAIRS} pairs of times one period apart."
        )
    rank = (-score).argsort(kind="stable").argsort()
    found["periodic"] = (rank < math.ceil(keep * len(score))) & ~np.isnan(score)
    columns = {name: xr.Variable("row", values) for name, values in found.items()}
    columns["periodicity"].attrs = as_record(experiments)
    return with_columns(dataset, columns)


def overlay(times: Floats, values: Floats, periods: Range) -> Overlay:
    """Compare each (row, time) series with itself, at the lag of the highest correlation."""
    times, values = _without_replicates(times, values)
    is_full = np.isnan(values).mean(1) <= MAX_MISSING
    interpolated = _interpolated(times, values)
    best, found = np.full(len(values), -np.inf), np.full((3, len(values)), np.nan)
    for lag in np.unique(np.linspace(*periods, N_LAGS)):
        ends = times[times + lag <= times[-1]] + lag
        after = np.searchsorted(times, ends).clip(1)
        share = (ends - times[after - 1]) / (times[after] - times[after - 1])
        pieces = np.stack(
            [
                values[:, : len(ends)],
                (1 - share) * interpolated[:, after - 1] + share * interpolated[:, after],
            ]
        )
        paired = ~np.isnan(pieces).any(0)
        n_pairs, pieces = paired.sum(1), np.where(paired, pieces, 0)
        with np.errstate(invalid="ignore", divide="ignore"):
            first, second = (pieces - pieces.sum(2, keepdims=True) / n_pairs[:, None]) * paired
            lengths = np.sqrt(np.vecdot(first, first) * np.vecdot(second, second))
            correlation = np.nan_to_num(np.vecdot(first, second) / lengths)
        better = is_full & (n_pairs >= MIN_PAIRS) & (correlation > best)
        best[better], found[0, better] = correlation[better], lag
        for line, half in enumerate(((first + second) / 2, (first - second) / 2), 1):
            found[line, better] = np.sqrt(np.vecdot(half, half)[better] / n_pairs[better])
    return Overlay(*found)


def _without_replicates(times: Floats, values: Floats) -> tuple[Floats, Floats]:
    distinct, starts = np.unique(times, return_index=True)
    with np.errstate(invalid="ignore"):
        counts = np.add.reduceat(1.0 * ~np.isnan(values), starts, axis=1)
        return distinct, np.add.reduceat(np.nan_to_num(values), starts, axis=1) / counts


def _interpolated(times: Floats, values: Floats) -> Floats:
    """Interpolate missing values linearly, between a row's first and last values only."""
    known, places = ~np.isnan(values), np.arange(len(times))
    before = np.maximum.accumulate(np.where(known, places, 0), axis=1)
    after = np.minimum.accumulate(np.where(known, places, places[-1])[:, ::-1], axis=1)[:, ::-1]
    low, high = (np.take_along_axis(values, side, 1) for side in (before, after))
    lengths = np.where(after > before, times[after] - times[before], 1)
    return low + (high - low) * (times - times[before]) / lengths


def _scored(experiments: list[Experiment], ranges: dict[str, Range], block: Block) -> Any:
    overlays = {
        name: overlay(np.array(times), block.values[:, span].astype(np.float64), ranges[name])
        for (name, _, times), span in zip(experiments, spans_of(experiments), strict=True)
        if name in ranges
    }
    squares = np.array([one[1:] for one in overlays.values()]) ** 2
    signal, noise = np.where(np.isnan(squares).all(0), np.nan, np.sqrt(np.nansum(squares, 0)))
    periods = {f"period_{name}": one.period for name, one in overlays.items()}
    return {"signal": signal, "noise": noise} | periods


def parse_periods(period: Any) -> dict[str, Range]:
    """The range of periods for each experiment. The name "" applies to all of them."""
    if not isinstance(period, Mapping):
        texts = isinstance(period, str) or all(isinstance(part, str) for part in period)
        period = dict(t.rpartition("=")[::2] for t in listed(period)) if texts else {"": period}
    ranges = {}
    for name, given in period.items():
        try:
            least, most = map(float, given.split(":") if isinstance(given, str) else given)
        except (ValueError, TypeError):
            least = most = math.nan
        if not 0 < least <= most < math.inf:
            raise ArmillaryError(f"The period {given!r} is not a range. Give one such as 50:80.")
        ranges[name.strip()] = least, most
    return ranges


def _ranges(experiments: list[Experiment], period: Any) -> dict[str, Range]:
    given, names = parse_periods(period), [one.name for one in experiments]
    if unknown := set(given) - {"", *names}:
        raise ArmillaryError(
            f"--period names {preview(sorted(unknown))}. The experiments are {preview(names)}."
        )
    return {name: found for name in names if (found := given.get(name, given.get("")))}


def _long_enough(experiments: list[Experiment], ranges: dict[str, Range]) -> dict[str, Range]:
    """Trim each range to the periods that can repeat within its experiment."""
    kept = {}
    for name, _, times in (one for one in experiments if one.name in ranges):
        (least, most), longest = ranges[name], (times[-1] - times[0]) / MIN_PERIODS
        if least <= longest:
            kept[name] = least, min(most, longest)
        else:
            log.warning("%s is not scored: it lasts under %g periods", name, MIN_PERIODS)
    if not kept:
        raise ArmillaryError(
            f"No experiment lasts {MIN_PERIODS:g} periods. Give --period in the times' units."
        )
    return kept
