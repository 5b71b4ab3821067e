"""The hierarchy of maps."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xarray as xr
from scipy.special import logsumexp

from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.estimators.base import Job, Trained
from armillary.estimators.inputs import accept
from armillary.estimators.iterative import IterativeEstimator
from armillary.estimators.mixins import ScoreMixin
from armillary.estimators.storage import Nested
from armillary.estimators.training_data import TrainingData
from armillary.models.gtm import STRIDE
from armillary.models.hierarchy.growth import KINDS, Grower
from armillary.models.hierarchy.tree import (
    ROOT,
    Family,
    FamilyLearner,
    MapTree,
    children_of,
    lineage_of,
)
from armillary.options.models import HierarchyOptions
from armillary.parallel.block import Block


@takes(HierarchyOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class Hierarchy(ScoreMixin, IterativeEstimator):
    """A tree of maps: one of all rows, and below it maps that each show one part in detail.

    The root is called "root", its children "1", "2" and so on, and theirs "1.1", "1.2" and so on.

    Attributes
    ----------
    maps_ : dict
        Each map by name, as a fitted GTM, PPS or one-subspace MixturePPCA.
    shares_ : dict
        Each map's share of the rows.
    leaves_ : list of str
        The names of the maps that have no children.

    References
    ----------
    Bishop & Tipping (1998). A hierarchical latent variable model for data visualization. IEEE
    Transactions on Pattern Analysis and Machine Intelligence 20, 281.

    Tiňo & Nabney (2002). Hierarchical GTM. IEEE Transactions on Pattern Analysis and Machine
    Intelligence 24, 639.

    Examples
    --------
    >>> import armillary as arm
    >>> from sklearn.datasets import make_blobs
    >>> X, y = make_blobs(300, n_features=5, centers=3, random_state=0)
    >>> arm.Hierarchy(n_children=3, n_nodes=25, max_iter=5).fit(X).leaves_
    ['1', '2', '3']
    """

    kind: str = HierarchyOptions.kind
    depth: int = HierarchyOptions.depth
    n_children: int | None = HierarchyOptions.n_children
    centres: Mapping[str, Any] | None = HierarchyOptions.centres
    n_nodes: int = HierarchyOptions.n_nodes
    basis: int = HierarchyOptions.basis
    n_passes: int | None = HierarchyOptions.n_passes

    _default_max_iter = 100
    _rough_share = 0.8
    _uses = frozenset({"errors", "limits"})
    _tempers_errors = True

    @property
    def map_(self) -> Any:
        """The root map, whose coordinates `transform` returns."""
        return self.maps_[ROOT]

    @property
    def shares_(self) -> dict[str, float]:
        return {name: self.parameters_.share(name) for name in self.parameters_.names}

    @property
    def leaves_(self) -> list[str]:
        return self.parameters_.leaves

    def predict(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Return each row's most probable leaf.

        Parameters
        ----------
        X, errors, limits
            The rows, as for `transform`.

        Returns
        -------
        array of shape (n_rows,)
            An index into `leaves_`; −1 for a row that has no values.
        """
        return self._column("leaf_number", accept(X, errors=errors, limits=limits))

    def responsibilities(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Return the probability that each row belongs to each leaf.

        Parameters
        ----------
        X, errors, limits
            The rows, as for `transform`.

        Returns
        -------
        array of shape (n_rows, n_leaves)
        """
        return self._column("responsibilities", accept(X, errors=errors, limits=limits))

    def check_settings(self) -> None:
        super().check_settings()
        if not isinstance(self.centres, Mapping | None):
            raise ArmillaryError("Give centres by map, as in {'root': [(-0.5, 0), (0.5, 0)]}.")
        for name, places in (self.centres or {}).items():
            self._grower.checked_centres(name, places)

    @property
    def _grower(self) -> Grower:
        settings = self.kind, self.depth, self.n_children, self.centres, self.n_nodes, self.basis
        stride = STRIDE if self.algorithm == "auto" else 1.0
        return Grower(*settings, stride, self._loop, self._fit_in_memory)

    def regrown(self, name: str, places: Any, rows: Block) -> Self:
        """Return a copy with new children for one map, fitted to a sample of scaled rows."""
        model = copy(self)
        model.parameters_ = tree = self._grower.regrown(self.parameters_, name, places, rows)
        earlier = (self.settings_["centres"] or {}).items()
        model.centres = {k: v for k, v in earlier if name not in lineage_of(k)} | {name: places}
        model.settings_, model._stamp = self.settings_ | {"centres": model.centres}, {}
        new = {child: part for child, part in model._maps().items() if child in tree.children(name)}
        for child, part in new.items():
            if self.kind == "ppca":
                part._set_scores(np.nan)
                continue
            nodes = part._project_block(rows, ["node"])["node"]
            hits = np.bincount(nodes, tree.responsibility(child, rows), len(part.nodes_))
            part.hits_, part.log_likelihood_ = hits * self.map_.hits_.sum() / len(rows), np.nan
        model.maps_ = {one: (self.maps_ | new)[one] for one in tree.names}
        return model

    def _n_nodes(self, n_rows: int) -> int:
        return self.n_nodes

    def _check_usable(self, block: Block) -> None:
        KINDS[self.kind]()._check_usable(block)

    def _learner(self, data: TrainingData, previous: Any) -> FamilyLearner:
        return self._grower.root_learner(data)

    def _train(self, job: Job) -> Trained:
        return self._grower.grow(self._learner(job.data, None), job)

    def _set_scores(self, scores: dict[str, Any]) -> None:
        self.maps_ = self._maps()
        for name, sums in scores.items():
            self.maps_[name]._set_scores(sums.log_likelihood if self.kind == "ppca" else sums)

    def _load_scores(self, dataset: xr.Dataset) -> None:
        self.maps_ = self._maps()
        for name, model in self.maps_.items():
            model._load_scores(_part(dataset, name))

    def _maps(self) -> dict[str, Any]:
        tree, kind = self.parameters_, KINDS[self.settings_["kind"]]
        return {name: self._as_part(kind(), tree.sheet(name)) for name in tree.names}

    @property
    def _n_features_out(self) -> int:
        return self.map_._n_features_out

    def _surface_attrs(self) -> dict[str, Any]:
        return self.map_._surface_attrs()

    def _result_names(self) -> list[str]:
        of_root = ["coordinates", *["node"] * (self.settings_["kind"] != "ppca")]
        return [*of_root, "leaf", "leaf_responsibility", "leaf_coordinates", "log_density"]

    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        results = self.map_._project_block(block, wanted) if "coordinates" in wanted else {}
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

    def _parameters_dataset(self) -> xr.Dataset:
        """Return the root's variables, with each other map nested under a prefix."""
        root, *others = (model._parameters_dataset() for model in self.maps_.values())
        for name, part in zip(list(self.maps_)[1:], others, strict=True):
            root = _nested(name).store(part, root)
        families = self.parameters_.families
        return root.assign_attrs(shares={name: f.shares.tolist() for name, f in families.items()})

    @classmethod
    def _load_parameters(cls, dataset: xr.Dataset) -> MapTree:
        model = KINDS[dataset.attrs["settings"]["kind"]]()
        families = {}
        for parent, shares in dataset.attrs["shares"].items():
            names = children_of(parent, len(shares))
            sheets = (model._load_parameters(_part(dataset, name)) for name in names)
            families[parent] = Family(np.array(shares), tuple(sheets))
        return MapTree(model._load_parameters(dataset), families)


def _nested(name: str) -> Nested:
    return Nested(f"map{name}", unprefixed=("feature", "axis"))


def _part(dataset: xr.Dataset, name: str) -> xr.Dataset:
    return dataset if name == ROOT else _nested(name).load(dataset)
