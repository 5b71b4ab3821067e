"""A fitted classifier as plain arrays, and back."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from armillary.models.classifiers.ensemble import Ensemble, Surface
from armillary.models.classifiers.trainer import sphere
from armillary.models.geometry import Floats
from armillary.models.manifold import Manifold
from armillary.models.pps import PPS


class Fitted(NamedTuple):
    classes: NDArray[Any]
    jury: Ensemble
    overview: Manifold
    confusion: Floats | None


def beside(overview: xr.Dataset, fitted: Fitted) -> xr.Dataset:
    """The overview map's variables, and beside them those of the classes."""
    classes, jury, _, confusion = fitted
    manifolds = [[one.manifold for one in members] for members in jury.surfaces]
    weights = [[one.weights for one in members] for members in manifolds]
    of_nodes = [[one.node_weights for one in members] for members in jury.surfaces]
    variables = {
        "class_weights": (("member", "class_function", "feature"), np.concatenate(weights, 1)),
        "node_weights": (("member", "class_node"), np.concatenate(of_nodes, 1)),
        "class_nodes": ("class", [len(members[0].nodes) for members in manifolds]),
        "class_centres": ("class", [len(members[0].basis.centres) for members in manifolds]),
        "variances": (("class", "member"), [[one.variance for one in m] for m in manifolds]),
        "alphas": ("member", [one.alpha for one in manifolds[0]]),
        "shares": (("class", "member"), jury.shares),
        "priors": ("class", jury.priors),
        "reach": ("class", jury.reach),
    }
    if confusion is not None:
        variables["confusion"] = ("class", "predicted"), confusion
    return overview.assign(variables).assign_attrs(classes=classes.tolist())


def fitted_in(dataset: xr.Dataset) -> Fitted:
    values = {str(name): variable.values for name, variable in dataset.data_vars.items()}
    sizes = zip(values["class_nodes"].tolist(), values["class_centres"].tolist(), strict=True)
    bases = [sphere(*size, dataset.attrs["settings"]["basis_width"]) for size in sizes]
    ends = np.cumsum([basis.design.shape[1] for basis in bases])
    weights = np.split(values["class_weights"], ends[:-1], axis=1)
    of_nodes = np.split(values["node_weights"], np.cumsum(values["class_nodes"])[:-1], axis=1)
    manifolds = (
        map(partial(Manifold, basis), own, variances, values["alphas"])
        for basis, own, variances in zip(bases, weights, values["variances"], strict=True)
    )
    surfaces = tuple(tuple(map(Surface, *own)) for own in zip(manifolds, of_nodes, strict=True))
    names = dataset.attrs["classes"]
    return Fitted(
        np.array(names, object if isinstance(names[0], str) else None),
        Ensemble(surfaces, values["shares"], values["priors"], values["reach"]),
        PPS._parameters_in(dataset),
        values.get("confusion"),
    )
