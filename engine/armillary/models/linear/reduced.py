"""A map of the principal components of wide rows, fitted, saved and used as one model."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

import xarray as xr
from sklearn.base import TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted

from armillary.errors import ArmillaryError, preview
from armillary.estimators.inputs import Input, accept
from armillary.estimators.mixins import mean_score
from armillary.estimators.new_data import row_weights
from armillary.estimators.storage import Nested
from armillary.estimators.wrapper import Wrapper
from armillary.features import FeatureOptions
from armillary.features.projected import reading_of
from armillary.io.projections import attach
from armillary.models.linear.pca import PCA, PPCA
from armillary.models.maps import Map
from armillary.store.atomic import PathLike

REDUCTION = Nested("reduction")
# Components keep their variances, since the last ones are mostly noise. They hold no codes.
AS_THEY_ARE = {"scale": "none", "transforms": "none", "missing": "none"}


@dataclass(eq=False, repr=False)
class Reduced(TransformerMixin, Wrapper):
    """`Reduced(PCA(n_components=50), GTM())`. The reduction's settings say how to read the data.

    Attributes
    ----------
    reduction_, map_ : both, fitted. The map's features are PC1, PC2 and so on.
    """

    reduction: PCA
    map: Map

    @property
    def n_iter_(self) -> int:
        return self.map_.n_iter_

    def transform(self, X: Any, **arrays: Any) -> Any:
        components = self._components(X, **arrays)
        return self.map_.transform(components)

    def predict(self, X: Any, **arrays: Any) -> Any:
        components = self._components(X, **arrays)
        return self.map_.predict(components)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, **arrays: Any) -> float:
        """The map's score of the components."""
        table = accept(X, **arrays)
        components = self._components(table)
        return mean_score(self, self.map_.score_samples(components), table, sample_weight)

    def inverse_transform(self, X: Any) -> Any:
        check_is_fitted(self)
        return self.reduction_.inverse_transform(self.map_.inverse_transform(X))

    def project(self, X: Any, **reading: Any) -> xr.Dataset:
        """The map's results and the components. The keywords are those of `PCA.project`."""
        check_is_fitted(self)
        table = accept(X)
        reduced = self.reduction_.project(table, **reading)
        components = _labelled(reduced["coordinates"].data)
        placed = self.map_.project(components, force=True)
        own = [name for name in reduced.attrs["results"] if name in ("n_observed", "selected")]
        results = placed[placed.attrs["results"]].assign(reduced[own].reset_coords(drop=True))
        for number, name in enumerate(self.map_.features_.names):
            results[name] = "row", components.data[:, number]
        results.attrs["reading"] = reading_of(reduced)
        return attach(results, table.dataset, self.to_dataset())

    def describe(self, X: Any, sample_weight: Any = None, **arrays: Any) -> str:
        """What a fit would read from `X`, with counts."""
        self.check_settings()
        return self.reduction.describe(X, sample_weight, **arrays)

    def check_settings(self) -> None:
        if not (isinstance(self.reduction, PCA) and isinstance(self.map, Map)):
            raise ArmillaryError("Reduced takes a PCA or PPCA, and then a SOM, GTM or PPS.")
        names = [field.name for field in fields(FeatureOptions)]
        if given := [name for name in names if getattr(self.map, name) is not None]:
            raise ArmillaryError(f"The map sees only components. Give {preview(given)} to the PCA.")
        self.reduction.check_settings()
        self.map.check_settings()

    def to_dataset(self) -> xr.Dataset:
        """The map's, with the reduction's variables and dimensions under a prefix."""
        check_is_fitted(self)
        return REDUCTION.store(self.reduction_.to_dataset(), self.map_.to_dataset())

    @classmethod
    def around(cls, inner: Map, dataset: xr.Dataset) -> Self:
        part = REDUCTION.load(dataset)
        reduction = {"PCA": PCA, "PPCA": PPCA}[part.attrs["model"]].from_dataset(part)
        model = cls(clone(reduction), clone(inner).set_params(transforms=None, missing=None))
        model.reduction_, model.map_ = reduction, inner
        return model

    def _fit(self, table: Input, checkpoint: PathLike | None) -> None:
        reduction = clone(self.reduction).fit(table, checkpoint=checkpoint)
        reduced = reduction.project(table)
        factors = row_weights(reduction.features_, table)
        if "selected" in reduced.attrs["results"]:
            factors.append(reduced["selected"].data)
        self.map_ = clone(self.map).set_params(**AS_THEY_ARE)
        self.map_.fit(
            _labelled(reduced["coordinates"].data),
            sample_weight=math.prod(factors) if factors else None,
            checkpoint=checkpoint,
        )
        self.reduction_ = reduction

    @property
    def _first_step(self) -> PCA:
        return self.reduction_

    def _components(self, X: Any, **arrays: Any) -> xr.DataArray:
        check_is_fitted(self)
        return _labelled(self.reduction_.transform(X, **arrays))


def _labelled(components: Any) -> xr.DataArray:
    names = [f"PC{number + 1}" for number in range(components.shape[1])]
    return xr.DataArray(components, {"component": names}, ("row", "component"))
