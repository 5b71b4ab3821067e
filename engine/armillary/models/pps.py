"""The probabilistic principal surface."""

import warnings
from dataclasses import dataclass

from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_count
from armillary.models.geometry import Geometry
from armillary.models.gtm import GTM
from armillary.options.models import PPSOptions

MIN_STEADY_ALPHA = 0.3


@takes(PPSOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class PPS(GTM):
    """A probabilistic principal surface: a GTM with oriented noise, by default on a sphere.

    A sphere has no edge on which outlying rows could pile up. Its coordinates are unit vectors, and
    `n_nodes` and `basis` are then counts. A PPS needs at least three features.

    Attributes
    ----------
    nodes_ : array of shape (n_nodes, n_features)
        Each node's feature values, in the input's units.
    latent_ : array of shape (n_nodes, n_axes)
        Each node's coordinates on the map.
    hits_ : array of shape (n_nodes,)
        The weight of the training rows at each node. Beyond a million rows, this and the scores
        are estimated from a sample, unless `n_passes` is given.
    variance_ : float
        The variance of the noise about a node, in scaled units.
    log_likelihood_ : float
        The mean log-likelihood of the training rows, in scaled units.

    References
    ----------
    Chang & Ghosh (2001). A unified model for probabilistic principal surfaces. IEEE Transactions on
    Pattern Analysis and Machine Intelligence 23, 22.

    Examples
    --------
    >>> import armillary as arm
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> arm.PPS(n_nodes=50, max_iter=5).fit_transform(X).shape
    (200, 3)
    """

    surface: str = PPSOptions.surface
    alpha: float = PPSOptions.alpha

    def check_settings(self) -> None:
        super().check_settings()
        if self.alpha < MIN_STEADY_ALPHA:
            warnings.warn(f"Below alpha={MIN_STEADY_ALPHA}, a fit may not converge.", stacklevel=3)
        if self.surface == "sphere":
            if self.grid is not None or self._basis_is_grid:
                raise ArmillaryError(
                    "A sphere has no grid. Give counts, as in --nodes 1024 --basis 64, or "
                    "use --surface plane."
                )
            check_count("--nodes", self.n_nodes, 4)

    def _layouts(self, n_rows: int) -> tuple[Geometry, Geometry]:
        if self.surface == "plane":
            return super()._layouts(n_rows)
        return Geometry("sphere", self._n_nodes(n_rows)), Geometry("sphere", self._n_basis(n_rows))

    def _alpha(self, n_features: int) -> float:
        if n_features < 3:
            raise ArmillaryError(
                f"A PPS needs at least 3 features, and there are {n_features} feature(s). "
                "Use a GTM or a SOM."
            )
        if self.alpha >= n_features / 2:
            raise ArmillaryError(
                f"alpha is {self.alpha}. It must be below half the {n_features} features."
            )
        return float(self.alpha)
