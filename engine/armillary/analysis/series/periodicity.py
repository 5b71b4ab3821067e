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
from armillary.kernels.compiler import lean
from armillary.models.geometry import Floats
from armillary.options.analysis import PeriodicityOptions
from armillary.parallel.block import Block

N_LAGS = 31
MIN_PAIRS = 5
MIN_PERIODS = 1.5
MAX_MISSING = 0.3
TILE_ROWS = 256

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
    found["periodic"] = _is_among_best(score, math.ceil(keep * len(score)))
    columns = {name: xr.Variable("row", values) for name, values in found.items()}
    columns["periodicity"].attrs = as_record(experiments)
    return with_columns(dataset, columns)


def _is_among_best(scores: Floats, count: int) -> Any:
    """Flag the `count` highest scores that are not NaN. Of equal ones, the first rows are taken."""
    count = min(count, int(np.count_nonzero(scores == scores)))
    least = -np.partition(-scores, count - 1)[count - 1]
    is_best = scores > least
    is_best[np.flatnonzero(scores == least)[: count - is_best.sum()]] = True
    return is_best


def overlay(times: Floats, values: Floats, periods: Range) -> Overlay:
    """Compare each (row, time) series with itself, at the lag of the highest correlation."""
    times, values = _without_replicates(times, values)
    values = np.array(values.T, order="C")
    interpolated, gaps = values.copy(), np.isnan(values).sum(0)
    interpolated[:, gaps > 0] = _interpolated(times, values[:, gaps > 0].T).T
    lags = np.unique(np.linspace(*periods, N_LAGS))
    ends = times + lags[:, None]
    after = np.searchsorted(times, ends).clip(1, len(times) - 1)
    shares = (ends - times[after - 1]) / (times[after] - times[after - 1])
    found, work = np.full((4, values.shape[1]), -np.inf), np.empty((8, TILE_ROWS))
    _overlay(values, interpolated, lags, (ends <= times[-1]).sum(1), after, shares, work, found)
    is_scored = (gaps / len(times) <= MAX_MISSING) & (found[0] > -np.inf)
    found[1:, ~is_scored] = np.nan
    return Overlay(found[1], *np.sqrt(found[2:]))


@lean
def _overlay(
    values: Any, interpolated: Any, lags: Any, n_times: Any, after: Any, shares: Any, work: Any,
    found: Any,
) -> None:  # fmt: skip
    """Keep each row's highest correlation in `found`, with its lag, signal² and noise².

    Rows lie along the last axis, so that each step is one vector operation. The value one lag
    after a time lies by `shares` between those at `after` and just before it.
    """
    for start in range(0, values.shape[1], TILE_ROWS):
        tile = slice(start, start + TILE_ROWS)
        best, period, signal, noise = found[0, tile], found[1, tile], found[2, tile], found[3, tile]
        count, mean_x, mean_y = work[0], work[1], work[2]
        xx, yy, xy, sums, differences = work[3], work[4], work[5], work[6], work[7]
        for lag in range(len(lags)):
            work.fill(0)
            for is_centred in range(2):
                for time in range(n_times[lag]):
                    first, share = values[time, tile], shares[lag, time]
                    low = interpolated[after[lag, time] - 1, tile]
                    high = interpolated[after[lag, time], tile]
                    for row in range(0 if is_centred else len(first)):
                        x, y = first[row], (1 - share) * low[row] + share * high[row]
                        is_pair = x + y == x + y
                        count[row] += is_pair
                        mean_x[row] += x if is_pair else 0.0
                        mean_y[row] += y if is_pair else 0.0
                    for row in range(len(first) if is_centred else 0):
                        x = first[row] - mean_x[row]
                        y = (1 - share) * low[row] + share * high[row] - mean_y[row]
                        x, y = (x, y) if x + y == x + y else (0.0, 0.0)
                        xx[row] += x * x
                        yy[row] += y * y
                        xy[row] += x * y
                        sums[row] += (x + y) ** 2
                        differences[row] += (x - y) ** 2
                for row in range(0 if is_centred else len(best)):
                    mean_x[row] /= count[row]
                    mean_y[row] /= count[row]
            for row in range(len(best)):
                xy[row] = xy[row] / np.sqrt(xx[row] * yy[row]) if xx[row] * yy[row] else 0.0
            for row in range(len(best)):
                if count[row] >= MIN_PAIRS and xy[row] > best[row]:
                    best[row], period[row] = xy[row], lags[lag]
                    signal[row] = sums[row] / (4 * count[row])
                    noise[row] = differences[row] / (4 * count[row])


def _without_replicates(times: Floats, values: Floats) -> tuple[Floats, Floats]:
    distinct, starts = np.unique(times, return_index=True)
    if len(distinct) == len(times):
        return times, values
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
        texts = all(isinstance(part, str) for part in listed(period))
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
