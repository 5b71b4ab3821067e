"""What PCA, PPCA and their mixture share: a Gaussian density, fitted by EM if necessary."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from sklearn.utils.validation import check_is_fitted

from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_count, check_memory
from armillary.estimators.iterative import IterativeEstimator
from armillary.estimators.mixins import ScoreMixin
from armillary.estimators.training_data import TrainingData
from armillary.models.linear.em import SubspaceLearner
from armillary.models.linear.subspaces import Subspaces
from armillary.options.models import LinearOptions
from armillary.stats.moments import Floats

SUMS_HELD = 24  # how many copies of the largest sums a few threads hold at once


@dataclass(kw_only=True, eq=False, repr=False)
class Linear(ScoreMixin, IterativeEstimator):
    n_components: int = LinearOptions.n_components

    _default_max_iter = 200
    _uses = frozenset({"errors"})
    _tempers_errors = True
    _slice_values = 2**17

    @property
    @abstractmethod
    def _subspaces(self) -> Subspaces: ...

    def sample(self, n_samples: int = 1, random_state: Any = None) -> tuple[Floats, Any]:
        """Draw random rows from the fitted density.

        Parameters
        ----------
        n_samples : int, default=1
            The number of rows.
        random_state : int or Generator, optional
            The random seed. By default, that of the model.

        Returns
        -------
        values : array of shape (n_samples, n_features)
            The rows, in the input's units.
        subspace : array of shape (n_samples,)
            The subspace that each row was drawn from.
        """
        check_is_fitted(self)
        check_count("n_samples", n_samples, 0)
        rng = np.random.default_rng(self._seed() if random_state is None else random_state)
        rows, source = self._subspaces.draw(n_samples, rng)
        return self._in_input_units(rows), source

    def _check_components(self, n_features: int, n_rows: int) -> None:
        if self.n_components > min(n_features, n_rows):
            raise ArmillaryError(
                f"{n_rows:,} rows of {n_features:,} feature(s) cannot have "
                f"{self.n_components:,} components. Choose at most {min(n_features, n_rows):,}."
            )

    def _learner(self, data: TrainingData, previous: Any) -> SubspaceLearner:
        count, size = self._n_nodes(data.n_usable), int(self.n_components)
        self._check_components(len(data.features), data.n_usable)
        n_bytes = SUMS_HELD * 8 * count * len(data.features) * (size + 1) ** 2
        check_memory(n_bytes, f"{count * size:,} components by EM", "components")
        return SubspaceLearner(count, size)

    def _set_scores(self, scores: float) -> None:
        self.log_likelihood_ = scores

    def _parameters_dataset(self) -> xr.Dataset:
        return xr.Dataset(attrs={"scores": {"log_likelihood": self.log_likelihood_}})

    def _load_scores(self, dataset: xr.Dataset) -> None:
        self.log_likelihood_ = dataset.attrs["scores"]["log_likelihood"]

    @property
    def _n_features_out(self) -> int:
        return self._subspaces.loadings.shape[2]
