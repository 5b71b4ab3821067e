"""The mixture of probabilistic principal component analysers as an estimator."""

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
from armillary.models.linear.base import Linear
from armillary.models.linear.subspaces import Subspaces, infer, starved
from armillary.options.models import MixtureOptions
from armillary.parallel.block import Block
from armillary.stats.moments import Floats

DIMENSIONS = ("subspace", "feature", "component")

log = logging.getLogger(__name__)


@takes(MixtureOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class MixturePPCA(Linear):
    """Clusters that each lie near a flat subspace of their own.

    A row is placed within its likeliest subspace, at the posterior mean of z.

    Attributes
    ----------
    weights_ : (subspace,) their shares of the rows.
    means_ : (subspace, feature), in the input's units.
    components_ : (subspace, component, feature), orthonormal, among the scaled features.
    loadings_, noise_variance_ : (subspace, feature, component) and (subspace,), in scaled units.
    log_likelihood_ : the mean over the training rows, in scaled units.
    """

    n_subspaces: int = MixtureOptions.n_subspaces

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
        """(subspace, component): the share of its subspace's variance along each axis."""
        signals, noise = (self.loadings_**2).sum(1), self.noise_variance_[:, None]
        return (signals + noise) / (signals.sum(1, keepdims=True) + len(self.features_) * noise)

    def predict(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Each row's likeliest subspace; −1 for a row that holds nothing."""
        return self._column("subspace", accept(X, errors=errors, limits=limits))

    def responsibilities(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """(row, subspace) posterior probabilities."""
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
                "mean nothing. Choose fewer subspaces, or leave out the outliers."
            )
        return Trained(subspaces.orthogonal(), history, sums.log_likelihood)

    def _result_names(self) -> list[str]:
        return ["coordinates", "subspace", "responsibility", "log_density"]

    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        inferred = infer(block, self._subspaces, fill="imputed" in wanted)
        shares, empty = inferred.responsibilities, np.isnan(block.values).all(1)
        likeliest = np.arange(len(block)), shares.argmax(1)
        return {
            "coordinates": np.where(empty[:, None], np.nan, inferred.places[likeliest]),
            "subspace": np.where(empty, -1, likeliest[1]),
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
