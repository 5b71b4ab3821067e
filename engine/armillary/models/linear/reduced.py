"""A map of the principal components of a wide table, fitted, saved and used as one model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import pandas as pd
import xarray as xr
from sklearn.base import TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted

from armillary.errors import ArmillaryError, preview
from armillary.estimators.inputs import Input, accept
from armillary.estimators.mixins import ScoreMixin
from armillary.estimators.new_data import row_weights
from armillary.estimators.storage import Nested
from armillary.estimators.wrapper import Wrapper
from armillary.features import FeatureOptions
from armillary.features.projected import reading_of
from armillary.io.projections import attach
from armillary.models.linear.pca import PCA, PPCA
from armillary.models.maps import Map
from armillary.models.quality import Quality
from armillary.store.atomic import PathLike

REDUCTION = Nested("reduction")
# Components are not rescaled, because the last ones are mostly noise. They hold no sentinels.
MAP_SETTINGS = {"scale": "none", "transforms": "none", "missing": "none"}


@dataclass(eq=False, repr=False)
class Reduced(ScoreMixin, TransformerMixin, Wrapper):
    """A map of the principal components of a wide table, such as an expression matrix.

    Both steps are fitted, saved and applied as one model.

    Parameters
    ----------
    reduction : PCA or PPCA
        The first step. Its settings say which features to read, and how.
    map : SOM, GTM, PPS or NeighborEmbedding
        The second step. It sees only the components, and so takes no feature options.

    Attributes
    ----------
    reduction_ : PCA or PPCA
        The fitted reduction.
    map_ : SOM, GTM, PPS or NeighborEmbedding
        The fitted map, whose features are PC1, PC2 and so on.

    Examples
    --------
    >>> import armillary as arm
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> model = arm.Reduced(arm.PCA(n_components=3), arm.SOM(grid=(4, 4), max_iter=5)).fit(X)
    >>> model.map_.nodes_.shape
    (16, 3)
    """

    reduction: PCA
    map: Map

    @property
    def n_iter_(self) -> int:
        return self.map_.n_iter_

    @property
    def quality_(self) -> Quality | None:
        """How well the map shows the rows' components."""
        return self.map_.quality_

    def compare_sizes(
        self, X: Any, n_nodes: Sequence[int], sample_weight: Any = None, **arrays: Any
    ) -> pd.DataFrame:
        """Judge maps of several sizes, as `SOM.compare_sizes` does. The PCA sees all rows."""
        self.check_settings()
        table = accept(X, sample_weight=sample_weight, **arrays)
        components, weights = _components_to_fit(clone(self.reduction).fit(table), table)
        the_map = clone(self.map).set_params(**MAP_SETTINGS)
        return the_map.compare_sizes(components, n_nodes, weights)

    def transform(self, X: Any, **arrays: Any) -> Any:
        """Return each row's coordinates on the map.

        Parameters
        ----------
        X, **arrays
            The rows and their `errors`, as for `PCA.transform`.

        Returns
        -------
        array of shape (n_rows, n_axes)
        """
        components = self._components(X, **arrays)
        return self.map_.transform(components)

    def fit_transform(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        errors: Any = None,
        **options: Any,
    ) -> Any:
        """Fit, and return the same rows' coordinates. The arguments are those of `fit`."""
        table = accept(X, sample_weight=sample_weight, errors=errors)
        return self.fit(table, **options).transform(table)

    def predict(self, X: Any, **arrays: Any) -> Any:
        """Return each row's node on the map.

        Parameters
        ----------
        X, **arrays
            The rows and their `errors`, as for `PCA.transform`.

        Returns
        -------
        array of shape (n_rows,)
        """
        components = self._components(X, **arrays)
        return self.map_.predict(components)

    def score_samples(self, X: Any, **arrays: Any) -> Any:
        """Return how well the map explains each row's components. Higher is better.

        Parameters
        ----------
        X, **arrays
            The rows and their `errors`, as for `PCA.transform`.

        Returns
        -------
        array of shape (n_rows,)
        """
        components = self._components(X, **arrays)
        return self.map_.score_samples(components)

    def inverse_transform(self, X: Any) -> Any:
        """Return the feature values at positions on the map, as `PCA.inverse_transform` does."""
        check_is_fitted(self)
        return self.reduction_.inverse_transform(self.map_.inverse_transform(X))

    def project(self, X: Any, **reading: Any) -> xr.Dataset:
        """Return the map's results and the components of each row, beside the table's own columns.

        Parameters
        ----------
        X, **reading
            The rows and how to read them, as for `PCA.project`.

        Returns
        -------
        xarray.Dataset
            A projection, which also has the columns PC1, PC2 and so on.
        """
        check_is_fitted(self)
        table = accept(X)
        reduced = self.reduction_.project(table, **reading)
        components = _labelled(reduced["coordinates"].data)
        projection = self.map_.project(components, force=True)
        own = [name for name in reduced.attrs["results"] if name in ("n_observed", "selected")]
        results = projection[projection.attrs["results"]].assign(
            reduced[own].reset_coords(drop=True)
        )
        for number, name in enumerate(self.map_.features_.names):
            results[name] = "row", components.data[:, number]
        results.attrs["reading"] = reading_of(reduced)
        return attach(results, table.dataset, self.to_dataset())

    def describe(self, X: Any, sample_weight: Any = None, **arrays: Any) -> str:
        """Report what a fit would read from a table, as `PCA.describe` does."""
        self.check_settings()
        return self.reduction.describe(X, sample_weight, **arrays)

    def check_settings(self) -> None:
        """Raise an error for settings that cannot work with any data."""
        if not (isinstance(self.reduction, PCA) and isinstance(self.map, Map)):
            raise ArmillaryError(
                "Reduced takes a PCA or PPCA, and then a SOM, GTM, PPS or embedding."
            )
        names = [field.name for field in fields(FeatureOptions)]
        if given := [name for name in names if getattr(self.map, name) is not None]:
            raise ArmillaryError(f"The map sees only components. Give {preview(given)} to the PCA.")
        self.reduction.check_settings()
        self.map.check_settings()

    def to_dataset(self) -> xr.Dataset:
        """Return what `save` writes: the map's Dataset, with the reduction's nested in it."""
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
        components, weights = _components_to_fit(reduction, table)
        self.map_ = clone(self.map).set_params(**MAP_SETTINGS)
        self.map_.fit(components, sample_weight=weights, checkpoint=checkpoint)
        self.reduction_, self.map_._input_paths = reduction, table.paths

    @property
    def _first_step(self) -> PCA:
        return self.reduction_

    def _components(self, X: Any, **arrays: Any) -> xr.DataArray:
        check_is_fitted(self)
        return _labelled(self.reduction_.transform(X, **arrays))


def _components_to_fit(reduction: PCA, table: Input) -> tuple[xr.DataArray, Any]:
    """The rows' components, and the weights that the rows had in the fit of the reduction."""
    reduced = reduction.project(table)
    factors = row_weights(reduction.features_, table)
    if "selected" in reduced.attrs["results"]:
        factors.append(reduced["selected"].data)
    return _labelled(reduced["coordinates"].data), math.prod(factors) if factors else None


def _labelled(components: Any) -> xr.DataArray:
    names = [f"PC{number + 1}" for number in range(components.shape[1])]
    return xr.DataArray(components, {"component": names}, ("row", "component"))
