"""A saved model, back as an estimator. The store names its class from a fixed table."""

import os
from pathlib import Path
from typing import Any

from armillary.catalogue import opening
from armillary.catalogue.columns import source_name
from armillary.catalogue.projection import model_of
from armillary.errors import ArmillaryError
from armillary.models.autoencoder import Autoencoder
from armillary.models.clustering.nec import NEC
from armillary.models.clustering.tree import tree_of
from armillary.models.committee import PPSClassifier, PPSCommittee
from armillary.models.gtm import GTM
from armillary.models.hierarchy import Hierarchy
from armillary.models.isomap import Isomap
from armillary.models.lifted_mesh import LiftedMesh
from armillary.models.mixture import MixturePPCA
from armillary.models.pca import PCA, PPCA
from armillary.models.pps import PPS
from armillary.models.reduced import Reduced
from armillary.models.som import SOM

MODELS: dict[str, Any] = {
    "Autoencoder": Autoencoder,
    "GTM": GTM,
    "Hierarchy": Hierarchy,
    "Isomap": Isomap,
    "LiftedMesh": LiftedMesh,
    "MixturePPCA": MixturePPCA,
    "PCA": PCA,
    "PPCA": PPCA,
    "PPS": PPS,
    "PPSClassifier": PPSClassifier,
    "PPSCommittee": PPSCommittee,
    "SOM": SOM,
}


def load(source: Any) -> Any:
    """Load a model from its store, or the one that a projection holds."""
    is_path = isinstance(source, str | os.PathLike)
    if is_path and not opening.is_store(source) and Path(source).exists():
        raise ArmillaryError(
            f"{source} is no store, so it holds no model. Name the output of `armillary fit`."
        )
    opened = opening.open(source)
    name, kind = source_name(opened), opened.attrs.get("kind", "table")
    dataset = opened if kind == "model" else model_of(opened)
    if dataset is None:
        raise ArmillaryError(
            f"{name} is a {kind} that holds no model. Make one with `armillary fit`."
        )
    if (model := dataset.attrs.get("model")) not in list(MODELS):
        raise ArmillaryError(
            f"{name} holds a model of the unknown kind {model!r}. Upgrade Armillary."
        )
    try:
        fitted = MODELS[model].from_dataset(dataset)
        fitted = Reduced.around(fitted, dataset) if "reduction" in dataset.attrs else fitted
        return (
            NEC.around(fitted, tree) if kind == "model" and (tree := tree_of(dataset)) else fitted
        )
    except (KeyError, TypeError) as error:
        raise ArmillaryError(f"{name} is damaged: its model lacks or misstates {error}.") from error
