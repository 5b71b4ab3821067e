"""The folds of a cross-validation, and the fold that each training row belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from armillary.estimators.labels import LabeledData, LabelledRows
from armillary.models.classifiers.ensemble import Ensemble
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks
from armillary.stats.sampling import Keys

NO_FOLD = -1


@dataclass(frozen=True, slots=True)
class FoldedBlock(Block):
    """Unscaled rows with their folds."""

    folds: Any = None  # (row,), NO_FOLD for a row that took no part in training


class CrossValidation(NamedTuple):
    juries: Sequence[Ensemble]  # each was trained without its own fold
    blocks: Blocks[FoldedBlock]  # every row of the training table


def folds_of(classes: NDArray[np.intp], n_folds: int) -> NDArray[np.intp]:
    """Deal shuffled rows out in turn, class by class, so that each fold has its share of each."""
    folds = np.empty(len(classes), np.intp)
    folds[np.argsort(classes, kind="stable")] = np.arange(len(classes)) % n_folds
    return folds


def folded_blocks(classes: LabeledData, sample_folds: NDArray[np.intp]) -> Blocks[FoldedBlock]:
    """All rows, given the folds of the sample that was cross-validated."""
    sample: Any = classes.data.sample
    order = np.argsort(sample.keys)
    return classes.rows.map(partial(_with_folds, sample.keys[order], sample_folds[order]))


def _with_folds(
    sample_keys: Keys, sample_folds: NDArray[np.intp], rows: LabelledRows
) -> FoldedBlock:
    # No fold was trained on a labelled row outside the sample, so any fold may take it.
    at_random = (rows.keys % np.uint64(sample_folds.max() + 1)).astype(np.intp)
    at = np.searchsorted(sample_keys, rows.keys).clip(max=len(sample_keys) - 1)
    block, folds = rows.block, np.full(len(rows.block), NO_FOLD)
    folds[rows.positions] = np.where(sample_keys[at] == rows.keys, sample_folds[at], at_random)
    return FoldedBlock(block.values, block.errors, block.limits, block.weights, folds)
