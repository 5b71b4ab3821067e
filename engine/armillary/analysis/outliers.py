"""The strangest rows of a projection, with the features to blame."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from armillary.analysis.outlier_model import Misfit, OutlierModel
from armillary.analysis.projection import Projection, block_in
from armillary.analysis.row_list import ROW_NUMBER, RowList, check_length
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_count
from armillary.features.options import Names, Rules
from armillary.features.reader import ColumnBlock, ColumnBlocks
from armillary.parallel.block import Block, is_measured
from armillary.parallel.threads import one_blas_thread
from armillary.stats.sampling import MAX_KEY, KeyedSample, keys_of, lowest, taken

SAMPLE_ROWS, SAMPLE_VALUES, MIN_ROWS = 12_000, 2**24, 20
MAX_FEATURES, MAX_LISTED = 5000, 10**5
BLAMED = 3
PIECE_VALUES = 2**17


def outliers(
    placed: Any, *, where: str | None = None, missing: Rules = None, seed: int = 0
) -> "Outliers":
    """Learn what is usual, in one pass. Only rows that meet `where` teach, and are judged."""
    check_count("seed", seed, 0)
    source = Projection.of(placed, missing)
    if not 2 <= (n_features := len(source.model.features_)) <= MAX_FEATURES:
        raise ArmillaryError(
            f"The model of {source.name} has {n_features:,} features, and outliers need 2 to "
            f"{MAX_FEATURES:,}. Fit a map of wider rows with --reduce."
        )
    blocks = source.reader.read(where=where).beside(source.scaled_features())
    sample = blocks.reduce(_entries, seed, description="Sampling").winners()
    if len(sample) < MIN_ROWS:
        raise ArmillaryError(
            f"Only {len(sample)} rows of {source.name} are measured and meet the condition. "
            f"It takes {MIN_ROWS} to tell what is usual."
        )
    with one_blas_thread():  # the matrices are small
        return Outliers(source, blocks, OutlierModel.of(sample, seed))


@dataclass(frozen=True, eq=False, repr=False)
class Outliers:
    """Each of `strangest` and `scored` is one more pass."""

    source: Projection
    blocks: ColumnBlocks
    judge: OutlierModel

    def strangest(self, count: int = 20, columns: Names = None) -> pd.DataFrame:
        """Rows by falling strangeness, with their ids, any more `columns`, and what to blame.

        A pull says by how many standard deviations a feature lies above what the others predict.
        """
        check_length(count, MAX_LISTED)
        listing = RowList(self.source, columns)
        top = self.blocks.reduce(_top, self.judge, count, description="Judging").lines
        features = np.array(self.source.model.features_.names, object)
        top = top.assign(**{name: features[top[name]] for name in top if name.startswith("blame")})
        return listing.described(top)

    @cached_property
    def scored(self) -> xr.Dataset:
        """The projection with `strangeness`, `blame` and `pull`; lazy if it is."""
        names = np.array([*self.source.model.features_.names, ""], object)
        like = {"strangeness": np.empty(0, "f4"), "blame": names, "pull": np.empty(0, "f4")}
        found = self.blocks.per_row(_scores, self.judge, names, like=like)
        descriptions = {
            "strangeness": "Misfit among equally well measured rows, in standard deviations",
            "blame": "The feature that fits worst",
            "pull": "By how many standard deviations it lies above what the others predict",
        }
        return self.source.with_results({name: (found[name], descriptions[name]) for name in like})


@dataclass(frozen=True)
class _Top:
    """Blocks add."""

    count: int
    lines: pd.DataFrame

    def __add__(self, other: Self) -> Self:
        both = pd.concat([self.lines, other.lines], ignore_index=True)
        return type(self)(self.count, both.nlargest(self.count, "strangeness"))


def _judged(part: ColumnBlock) -> tuple[Any, Block]:
    block, chosen = block_in(part), True if part.weights is None else part.weights > 0
    return np.flatnonzero(is_measured(block).any(1) & chosen), block


def _entries(seed: int, part: ColumnBlock) -> KeyedSample:
    rows, block = _judged(part)
    tickets = keys_of(part.first_row, len(block), seed)[rows]
    size = min(SAMPLE_ROWS, SAMPLE_VALUES // block.values.shape[1])
    best = lowest(tickets, size)[0]
    return KeyedSample(size, MAX_KEY + 1, (tickets[best],), (taken(block, rows[best]),))


def _verdicts(judge: OutlierModel, part: ColumnBlock) -> Iterator[tuple[Any, Misfit]]:
    """The judged rows and their misfits, in pieces that fit the cache. There is at least one."""
    rows, block = _judged(part)
    for some in np.array_split(rows, len(rows) * block.values.shape[1] // PIECE_VALUES + 1):
        yield some, judge.misfit(taken(block, some))


def _top(judge: OutlierModel, count: int, part: ColumnBlock) -> _Top:
    kept = []
    for rows, found in _verdicts(judge, part):
        best = _highest(found.strangeness, count)
        worst = np.argsort(-np.abs(found.pulls[best]), axis=1)[:, :BLAMED]
        kept.append((rows[best], found.strangeness[best], worst, found.pulls[best[:, None], worst]))
    rows, scores, worst, pulls = map(np.concatenate, zip(*kept, strict=True))
    lines = {ROW_NUMBER: part.first_row + rows, "strangeness": scores}
    for at in range(worst.shape[1]):
        lines |= {f"blame_{at + 1}": worst[:, at], f"pull_{at + 1}": pulls[:, at]}
    return _Top(count, pd.DataFrame(lines).nlargest(count, "strangeness"))


def _highest(scores: Any, count: int) -> Any:
    """In the order of the rows, and with any ties."""
    least = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    return np.flatnonzero(scores >= least)


def _scores(judge: OutlierModel, names: Any, part: ColumnBlock) -> dict[str, Any]:
    n_rows = len(part.columns["values"])
    (scores, pulls), worst = np.full((2, n_rows), np.nan, np.float32), np.full(n_rows, -1)
    for rows, found in _verdicts(judge, part):
        scores[rows], worst[rows] = found.strangeness, np.abs(found.pulls).argmax(1)
        pulls[rows] = found.pulls[np.arange(len(rows)), worst[rows]]
    return {"strangeness": scores, "blame": names[worst], "pull": pulls}
