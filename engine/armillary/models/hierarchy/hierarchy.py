"""A hierarchy of maps as an estimator."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import logsumexp

from armillary.estimators.inputs import accept
from armillary.estimators.projector import Scorer
from armillary.models.hierarchy.growth import KINDS, Grower
from armillary.models.hierarchy.tree import ROOT, Family, MapTree, children_of
from armillary.models.parts import adopted, packed, unpacked
from armillary.parallel.block import Block


@dataclass(kw_only=True, eq=False, repr=False)
class Hierarchy(Grower, Scorer):
    """A map of all rows, and below it maps that each show one part of them in detail.

    The root is called "root", its children "1", "2"…, and theirs "1.1", "1.2"….

    Parameters
    ----------
    kind : "gtm", "pps" (spheres) or "ppca" (planes; siblings are a mixture of PPCA).
    depth : the levels, the root's included, down to which maps are split automatically.
    n_children : of each split. By default 2 to 5 or none, whichever held-out rows favour.
    centres : for a map's name, the (child, axis) places on it where its children start.
    n_nodes, basis : the most nodes and basis functions of a GTM or PPS. Each gets 2√rows
        functions, and 16 nodes for each function.

    Attributes
    ----------
    maps_ : each map by its name, as a fitted GTM, PPS or one-subspace MixturePPCA.
    shares_ : each map's share of the rows.
    leaves_ : the names of the maps that have no children.
    """

    @property
    def map_(self) -> Any:
        """The root, on which `transform` places rows."""
        return self.maps_[ROOT]

    @property
    def shares_(self) -> dict[str, float]:
        return {name: self.parameters_.share(name) for name in self.parameters_.names}

    @property
    def leaves_(self) -> list[str]:
        return self.parameters_.leaves

    def predict(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """The position in `leaves_` of each row's likeliest leaf; −1 if the row holds nothing."""
        return self._column("leaf_number", accept(X, errors=errors, limits=limits))

    def responsibilities(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """(row, leaf) probabilities that a row belongs to each leaf."""
        return self._column("responsibilities", accept(X, errors=errors, limits=limits))

    def score_samples(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Each row's log probability density under the mixture of the leaves."""
        return self._column("log_density", accept(X, errors=errors, limits=limits))

    def _keep_scores(self, scores: dict[str, Any]) -> None:
        self.maps_ = self._maps()
        for name, sums in scores.items():
            self.maps_[name]._keep_scores(sums.log_likelihood if self.kind == "ppca" else sums)

    def _scores_from(self, dataset: xr.Dataset) -> None:
        self.maps_ = self._maps()
        for name, model in self.maps_.items():
            model._scores_from(_part(dataset, name))

    def _maps(self) -> dict[str, Any]:
        tree, kind = self.parameters_, KINDS[self.settings_["kind"]]
        return {name: adopted(kind(), self, tree.sheet(name)) for name in tree.names}

    @property
    def _n_features_out(self) -> int:
        return self.map_._n_features_out

    def _surface_attrs(self) -> dict[str, Any]:
        return self.map_._surface_attrs()

    def _results(self) -> list[str]:
        of_root = ["coordinates", *["node"] * (self.settings_["kind"] != "ppca")]
        return [*of_root, "leaf", "leaf_responsibility", "leaf_coordinates", "log_density"]

    def _place(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        results = self.map_._place(block, wanted) if "coordinates" in wanted else {}
        if wanted == ["coordinates"]:
            return results
        tree, rows = self.parameters_, np.arange(len(block))
        found = tree.walk(block)
        shares, seen = zip(*map(found.get, tree.leaves), strict=True)
        responsibilities = np.stack(shares, axis=1)
        best = np.where(np.isnan(responsibilities[:, 0]), -1, responsibilities.argmax(1))
        leaves = Family(np.array([tree.share(name) for name in tree.leaves]), ())
        return results | {
            "leaf": np.array([*tree.leaves, ""], object)[best],
            "leaf_number": best,
            "leaf_responsibility": responsibilities[rows, best],
            "leaf_coordinates": np.array([one.places for one in seen])[best, rows],
            "responsibilities": responsibilities,
            "log_density": logsumexp(leaves.joint(seen), axis=0),
        }

    def _own_dataset(self) -> xr.Dataset:
        """The root's variables, and those of each other map under a prefix."""
        root, *others = (model._own_dataset() for model in self.maps_.values())
        for name, part in zip(list(self.maps_)[1:], others, strict=True):
            renamed = packed(part, _prefix(name))
            root = root.assign(renamed.data_vars).assign_attrs(renamed.attrs)
        families = self.parameters_.families
        return root.assign_attrs(shares={name: f.shares.tolist() for name, f in families.items()})

    @classmethod
    def _parameters_in(cls, dataset: xr.Dataset) -> MapTree:
        model = KINDS[dataset.attrs["settings"]["kind"]]()
        families = {}
        for parent, shares in dataset.attrs["shares"].items():
            names = children_of(parent, len(shares))
            sheets = (model._parameters_in(_part(dataset, name)) for name in names)
            families[parent] = Family(np.array(shares), tuple(sheets))
        return MapTree(model._parameters_in(dataset), families)


def _prefix(name: str) -> str:
    return f"map{name}"


def _part(dataset: xr.Dataset, name: str) -> xr.Dataset:
    return dataset if name == ROOT else unpacked(dataset, _prefix(name))
