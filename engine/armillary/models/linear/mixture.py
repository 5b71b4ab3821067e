"""The mixture of probabilistic PCA."""

import logging
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.estimators.base import Job, Trained
from armillary.estimators.inputs import accept
from armillary.estimators.mixins import DecoderMixin
from armillary.estimators.scan import has_values
from armillary.models.linear.base import Linear
from armillary.models.linear.em import starved
from armillary.models.linear.subspaces import Subspaces, infer
from armillary.options.models import MixtureOptions
from armillary.parallel.block import Block
from armillary.stats.moments import Floats

DIMENSIONS = ("subspace", "feature", "component")

log = logging.getLogger(__name__)


@takes(MixtureOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class MixturePPCA(Linear):
    """A mixture of probabilistic PCA: clusters that each lie near a flat subspace of their own.

    A row's coordinates are its posterior mean within its most probable subspace.

    Attributes
    ----------
    weights_ : array of shape (n_subspaces,)
        Each subspace's share of the rows.
    means_ : array of shape (n_subspaces, n_features)
        Their centres, in the input's units.
    components_ : array of shape (n_subspaces, n_components, n_features)
        Their orthonormal axes, in the space of the scaled features.
    loadings_ : array of shape (n_subspaces, n_features, n_components)
        Their matrices W, in scaled units.
    noise_variance_ : array of shape (n_subspaces,)
        Their noise variances, in scaled units.
    log_likelihood_ : float
        The mean log-likelihood of the training rows, in scaled units.

    References
    ----------
    Tipping & Bishop (1999). Mixtures of probabilistic principal component analyzers. Neural
    Computation 11, 443.

    Examples
    --------
    >>> import armillary as arm
    >>> from sklearn.datasets import make_blobs
    >>> X, y = make_blobs(300, n_features=5, centers=3, random_state=0)
    >>> arm.MixturePPCA(n_subspaces=3).fit(X).weights_.round(2)
    array([0.33, 0.33, 0.33])
    """

    n_subspaces: int = MixtureOptions.n_subspaces

    _rough_share = 0.5

    # There is no `inverse_transform`, because coordinates do not say which subspace they are in.
    impute: ClassVar[Any] = DecoderMixin.impute

    @property
    def weights_(self) -> Floats:
        return self._subspaces.shares

    @property
    def means_(self) -> Floats:
        return self._in_input_units(self._subspaces.means)

    @property
    def components_(self) -> Floats:
        lengths = np.linalg.norm(self._subspaces.loadings, axis=1, keepdims=True)
        return (self._subspaces.loadings / np.where(lengths > 0, lengths, 1)).mT

    @property
    def loadings_(self) -> Floats:
        return self._unit * self._subspaces.loadings

    @property
    def noise_variance_(self) -> Floats:
        return self._unit**2 * self._subspaces.variances

    def scree(self) -> Floats:
        """Return the share of each subspace's variance that lies along each of its components.

        Returns
        -------
        array of shape (n_subspaces, n_components)
        """
        signals, noise = (self.loadings_**2).sum(1), self.noise_variance_[:, None]
        return (signals + noise) / (signals.sum(1, keepdims=True) + len(self.features_) * noise)

    def predict(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Return each row's most probable subspace.

        Parameters
        ----------
        X, errors, limits
            The rows, as for `transform`.

        Returns
        -------
        array of shape (n_rows,)
            −1 for a row that has no values.
        """
        return self._column("subspace", accept(X, errors=errors, limits=limits))

    def responsibilities(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Return the posterior probability that each row belongs to each subspace.

        Parameters
        ----------
        X, errors, limits
            The rows, as for `transform`.

        Returns
        -------
        array of shape (n_rows, n_subspaces)
        """
        return self._column("responsibilities", accept(X, errors=errors, limits=limits))

    @property
    def _subspaces(self) -> Subspaces:
        return self.parameters_

    def _n_nodes(self, n_rows: int) -> int:
        return int(self.n_subspaces)

    def _train(self, job: Job) -> Trained:
        each = self.n_components + 2
        if max(job.data.n_usable, job.data.total_weight) < self.n_subspaces * each:
            raise ArmillaryError(
                f"{self.n_subspaces:,} subspaces need {each} rows each, and only "
                f"{job.data.n_usable:,} can be used. Choose fewer subspaces or components."
            )
        subspaces, history, sums = super()._train(job)
        if count := starved(sums).sum():
            log.warning(
                f"{count} of the {self.n_subspaces} subspaces hold fewer than {each} rows, and "
                "are unreliable. Choose fewer subspaces, or leave out the outliers."
            )
        return Trained(subspaces.orthogonal(), history, sums.log_likelihood)

    def _result_names(self) -> list[str]:
        return ["coordinates", "subspace", "responsibility", "log_density"]

    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        inferred = infer(block, self._subspaces, fill="imputed" in wanted)
        shares, empty = inferred.responsibilities, ~has_values(block)
        likeliest = np.arange(len(block)), shares.argmax(1)
        results = {"subspace": np.where(empty, -1, likeliest[1])}
        if wanted == ["subspace"]:
            return results
        return results | {
            "coordinates": np.where(empty[:, None], np.nan, inferred.places[likeliest]),
            "responsibility": np.where(empty, np.nan, shares[likeliest]),
            "responsibilities": shares,
            "log_density": np.where(empty, np.nan, inferred.log_density),
            "imputed": inferred.filled,
        }

    def _parameters_dataset(self) -> xr.Dataset:
        arrays = {field.name: getattr(self._subspaces, field.name) for field in fields(Subspaces)}
        variables = {f"scaled_{name}": (DIMENSIONS[: a.ndim], a) for name, a in arrays.items()}
        return super()._parameters_dataset().assign(variables)

    @classmethod
    def _load_parameters(cls, dataset: xr.Dataset) -> Subspaces:
        return Subspaces(*(dataset[f"scaled_{field.name}"].values for field in fields(Subspaces)))
