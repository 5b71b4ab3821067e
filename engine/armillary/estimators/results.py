"""The results that a projection can hold for each row, and the last steps that all models share."""

from typing import Any, NamedTuple

import numpy as np

from armillary.estimators.scaling import Scaling
from armillary.features import Features
from armillary.parallel.block import Block, weights_of


class Result(NamedTuple):
    dtype: type | None  # None keeps the type that the model returns
    description: str
    across: str = "axis"  # the name of the second dimension, if the result has one


RESULTS = {
    "coordinates": Result(np.float32, "Position on the map; NaN if the row has no values"),
    "node": Result(np.int32, "The row's node; -1 if the row has no values"),
    "bin": Result(np.int32, "The row's hexagon; -1 if the row has no values"),
    "distance": Result(np.float32, "Distance from that node, in scaled units"),
    "subspace": Result(np.int32, "The most probable subspace; -1 if the row has no values"),
    "responsibility": Result(np.float32, "The probability of that subspace"),
    "residual": Result(np.float32, "Distance from the span of the components, in scaled units"),
    "log_density": Result(np.float32, "Log probability density under the model"),
    "entropy": Result(np.float32, "Entropy of the posterior over nodes, in nats"),
    "confidence": Result(np.float32, "Length of the posterior mean: 1 if the position is certain"),
    "predicted": Result(None, "The most probable class"),
    "probability": Result(np.float32, "Probability of the predicted class"),
    "probabilities": Result(np.float32, "Probability of each class", "candidate"),
    "novelty": Result(np.float32, "Misfit to the closest class; above 1 the row fits no class"),
    "unlike_any": Result(np.bool_, "Whether the row fits no class"),
    "held_out": Result(np.bool_, "Whether it is a training row, with out-of-fold results"),
    "leaf": Result(object, "The last map on the most probable path; blank if there are no values"),
    "leaf_responsibility": Result(np.float32, "Probability that the row belongs to that map"),
    "leaf_coordinates": Result(np.float32, "Position on that map"),
    "n_observed": Result(np.int32, "Number of features measured"),
    "n_limits": Result(np.int32, "Number of features known only as limits"),
    "selected": Result(np.bool_, "Whether the row meets the condition that the fit used"),
}


def finish_results(
    results: dict[str, Any], names: list[str], raw: Block, features: Features, scaling: Scaling
) -> dict[str, Any]:
    """Undo the scaling of a model's results, and add those that need only the unscaled rows."""
    if {"n_observed", "log_density"} & {*names}:
        present = ~np.isnan(raw.values)
        measured = present if raw.limits is None else present & (raw.limits == 0)
        results["n_observed"] = n_observed = _count(measured)
        results["n_limits"] = (n_observed if raw.limits is None else _count(present)) - n_observed
        if "log_density" in names:
            log_jacobian = np.einsum("nd,d->n", measured, np.log(scaling.scale))
            results["log_density"] = results["log_density"] - log_jacobian
    if "selected" in names:
        results["selected"] = weights_of(raw) > 0
    if "imputed" in names:
        unknown = np.isnan(raw.values) | (False if raw.limits is None else raw.limits != 0)
        filled = np.where(unknown, scaling.restore(results["imputed"]), raw.values)
        results["imputed"] = features.untransform(filled)
    return {name: results[name] for name in names}


def _count(mask: Any) -> Any:
    """Count the true values in each row. Adding bytes is several times faster than widening."""
    narrowest = np.min_scalar_type(mask.shape[1])
    return np.einsum("nd->n", mask.view(np.uint8), dtype=narrowest).astype(np.int32)
