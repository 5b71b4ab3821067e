"""`outliers` finds the most unusual rows of a projection, and the features that make them so."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import starmap
from operator import add
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from armillary.analysis.outlier_model import Misfit, OutlierModel
from armillary.analysis.projection import Projection, block_in
from armillary.analysis.row_list import ROW_NUMBER, RowList, check_length
from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.features.options import Names, Rules
from armillary.features.reader import ColumnBlock, ColumnBlocks
from armillary.options.analysis import OutlierOptions
from armillary.parallel.block import is_measured
from armillary.parallel.blocks import Part
from armillary.parallel.threads import one_blas_thread
from armillary.stats.sampling import KeyedSample, keys_of, taken

SAMPLE_ROWS, SAMPLE_VALUES, MIN_ROWS = 12_000, 2**24, 20
MAX_FEATURES, MAX_LISTED = 5000, 10**5
BLAMED = 3
PIECE_VALUES = 2**17


@takes(OutlierOptions)
def outliers(
    placed: Any,
    *,
    where: str | None = None,
    missing: Rules = None,
    seed: int = OutlierOptions.seed,
    **limits: Any,
) -> "Outliers":
    """Learn what is usual from a sample of the rows, in order to score how unusual each one is.

    Parameters
    ----------
    placed : projection or path
        Projected rows. Their model supplies the features, errors and scaling.

    Returns
    -------
    Outliers
        Its method `strangest(count, columns)` lists the most unusual rows. Its attribute `scored`
        is the projection with the results `strangeness`, `blame` and `pull`.

    Examples
    --------
    >>> import armillary as arm
    >>> data = arm.simulate(rows=500)
    >>> placed = arm.SOM(grid=(4, 4)).fit(data).project(data)
    >>> len(arm.outliers(placed).strangest(5))
    5
    """
    source = Projection.of(placed, missing, **limits)
    if not 2 <= (n_features := len(source.model.features_)) <= MAX_FEATURES:
        raise ArmillaryError(
            f"The model of {source.name} has {n_features:,} features, and outliers need 2 to "
            f"{MAX_FEATURES:,}. Reduce wider rows first, as by `armillary fit --reduce`."
        )
    chosen, size = source.reader.read(where=where), min(SAMPLE_ROWS, SAMPLE_VALUES // n_features)
    counts = chosen.beside({"count": source.dataset["n_observed"].data})
    if len(rows := counts.reduce(_candidates, size, seed).winners()) < MIN_ROWS:
        raise ArmillaryError(
            f"Only {len(rows)} rows of {source.name} are measured and meet the condition. "
            f"It takes {MIN_ROWS} to tell what is usual."
        )
    blocks = chosen.beside(features := source.scaled_features())
    if blocks.is_lazy:
        sample = source.scaled_rows(rows)
    else:
        sample = block_in(Part(0, {name: taken(part, rows) for name, part in features.items()}))
    with one_blas_thread():  # the matrices are small
        return Outliers(source, blocks, OutlierModel.of(sample, seed))


@dataclass(frozen=True, eq=False, repr=False)
class Outliers:
    """The result of `outliers`. Each of `strangest` and `scored` takes one more pass."""

    source: Projection
    blocks: ColumnBlocks
    model: OutlierModel

    def strangest(self, count: int = 20, columns: Names = None) -> pd.DataFrame:
        """The `count` strangest rows, with their ids, any `columns` and their worst features.

        A pull says by how many standard deviations a feature lies above what the others predict.
        """
        check_length(count, MAX_LISTED)
        listing = RowList(self.source, columns)
        rows, scores, worst, pulls = self.blocks.reduce(
            _top, self.model, count, description="Scoring"
        ).columns
        names = np.array(self.source.model.features_.names, object)
        lines = {ROW_NUMBER: rows, "strangeness": scores}
        for at in range(worst.shape[1]):
            lines |= {f"blame_{at + 1}": names[worst[:, at]], f"pull_{at + 1}": pulls[:, at]}
        return listing.described(pd.DataFrame(lines))

    @cached_property
    def scored(self) -> xr.Dataset:
        """The projection with `strangeness`, `blame` and `pull`; lazy if it is."""
        names = np.array([*self.source.model.features_.names, ""], object)
        like = {"strangeness": np.empty(0, "f4"), "blame": names, "pull": np.empty(0, "f4")}
        found = self.blocks.per_row(_scores, self.model, names, like=like)
        descriptions = {
            "strangeness": "Misfit among equally well measured rows, in standard deviations",
            "blame": "The feature that fits worst",
            "pull": "By how many standard deviations it lies above what the others predict",
        }
        return self.source.with_results({name: (found[name], descriptions[name]) for name in like})


@dataclass(frozen=True)
class _Top:
    """The `count` strangest rows so far."""

    count: int
    columns: tuple[Any, ...]  # their numbers, scores, worst features, and the pulls of those

    def __add__(self, other: Self) -> Self:
        both = tuple(map(np.concatenate, zip(self.columns, other.columns, strict=True)))
        return type(self)(self.count, taken(both, _highest(both[1], self.count)))


def _eligible(part: ColumnBlock, has_values: Any) -> Any:
    """The rows that meet the condition and have a measured value."""
    return np.flatnonzero(has_values if part.weights is None else has_values & (part.weights > 0))


def _candidates(size: int, seed: int, part: ColumnBlock) -> KeyedSample:
    counts = part.columns["count"]
    rows, keys = _eligible(part, counts > 0), keys_of(part.first_row, len(counts), seed)
    return KeyedSample.of(size, keys[rows], part.first_row + rows)


def _misfits(model: OutlierModel, part: ColumnBlock) -> Iterator[tuple[Any, Misfit]]:
    """The eligible rows and their misfits, in pieces that fit the cache. There is at least one."""
    block = block_in(part)
    rows = _eligible(part, is_measured(block).any(1))
    for some in np.array_split(rows, len(rows) * block.values.shape[1] // PIECE_VALUES + 1):
        yield some, model.misfit(taken(block, some))


def _top(model: OutlierModel, count: int, part: ColumnBlock) -> _Top:
    def among(rows: Any, found: Misfit) -> _Top:
        best = _highest(found.strangeness, count)
        worst = np.argsort(-np.abs(found.pulls[best]), axis=1)[:, :BLAMED]
        pulls = found.pulls[best[:, None], worst]
        return _Top(count, (part.first_row + rows[best], found.strangeness[best], worst, pulls))

    return reduce(add, starmap(among, _misfits(model, part)))


def _highest(scores: Any, count: int) -> Any:
    """The positions of the highest scores, from the top. Of equal ones, the first come first."""
    least = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    best = np.flatnonzero(scores >= least)
    return best[np.argsort(-scores[best], kind="stable")[:count]]


def _scores(model: OutlierModel, names: Any, part: ColumnBlock) -> dict[str, Any]:
    n_rows = len(part.columns["values"])
    (scores, pulls), worst = np.full((2, n_rows), np.nan, np.float32), np.full(n_rows, -1)
    for rows, found in _misfits(model, part):
        scores[rows], worst[rows] = found.strangeness, np.abs(found.pulls).argmax(1)
        pulls[rows] = found.pulls[np.arange(len(rows)), worst[rows]]
    return {"strangeness": scores, "blame": names[worst], "pull": pulls}
