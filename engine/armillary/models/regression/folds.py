"""Prepares a regressor's training rows, and predicts and judges them fold by fold."""

from typing import Any

import numpy as np
from scipy.linalg import block_diag

from armillary.estimators.labels import uniform
from armillary.estimators.scaling import Scaling
from armillary.kernels.distributions import Distributions
from armillary.models.regression.inputs import Inputs
from armillary.models.regression.mixtures import Examples, Mixtures, fit_mixtures
from armillary.models.regression.validation import (
    Calibration,
    HeldOut,
    Validation,
)
from armillary.parallel.block import Block, weights_of
from armillary.stats.moments import Moments


def spread_out(targets: Any, keys: Any) -> Any:
    """Spread counts or rounded values over their step. Nodes would collapse onto single values."""
    steps = np.diff(np.unique(targets))
    has_ties = 0 < len(steps) < len(targets) / 2
    return targets + steps.min() * (uniform(keys, 0) - 0.5) if has_ties else targets


def examples(
    inputs: Inputs, raw: Block, targets: Any, of_features: Scaling
) -> tuple[Scaling, Examples]:
    """Scale the labelled rows. Return the scaling of the inputs and the target, and the rows."""
    both = Block(np.column_stack([raw.values, targets]), weights=raw.weights)
    moments = Moments.of(both.values, both.weights)
    scaling = Scaling.choose("robust", np.nan_to_num(moments.mean), moments.deviation, both)
    center, scale = scaling.center[:-1], scaling.scale[:-1]
    features = (inputs.features_of(raw).values - inputs.matrix @ center) / of_features.scale
    points = np.column_stack([features, (targets - scaling.center[-1]) / scaling.scale[-1]])
    matrix = block_diag(inputs.matrix * scale / of_features.scale[:, None], 1)
    return scaling, Examples.of(Scaling(center, scale).apply(raw), points, matrix)


def fit_without(rows: Examples, folds: Any, settings: tuple[int, ...], fold: int) -> Any:
    return fit_mixtures(rows[folds != fold], *settings)


def held_out_rows(by_fold: list[Mixtures], rows: Examples, folds: Any) -> HeldOut:
    """Predict each row by the mixtures that were fitted without its fold."""
    each = [one.predict(rows.inputs[folds == fold]) for fold, one in enumerate(by_fold)]
    found, misfit = (np.concatenate(parts, -1) for parts in zip(*each, strict=True))
    order = np.argsort(np.argsort(folds, kind="stable"))
    targets, weights = rows.points[:, -1], weights_of(rows.inputs)
    return HeldOut(Distributions(*found[..., order]), misfit[order], targets, weights)


def validated(
    rows: HeldOut, folds: Any, each: list[Calibration], scaling: Scaling, is_redshift: bool
) -> Validation:
    """Calibrate each fold's scaled distributions, and measure them against unscaled targets."""
    center, unit = scaling.center[-1], scaling.scale[-1]
    stretches = np.array([own.stretch for own in each], np.float32)
    weights, means, widths = found = rows.found._replace(
        widths=rows.found.widths * stretches[folds]
    )
    peaks = np.empty(len(folds))
    for fold, own in enumerate(each):
        peaks[folds == fold] = (
            rows._replace(found=found).at(folds == fold).found.peak(own.smoothing)
        )
    unscaled = Distributions(weights, center + unit * means, unit * widths)
    return Validation.of(rows._replace(found=unscaled), center + unit * peaks, is_redshift)
