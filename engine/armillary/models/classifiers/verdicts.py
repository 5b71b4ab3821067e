"""What fitted surfaces, several to a class, say about rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from armillary.catalogue.block import Block
from armillary.kernels.dispatch import nearest, posterior
from armillary.kernels.mixture import Mixture
from armillary.models.geometry import Floats
from armillary.models.manifold import Manifold

EVEN_SHARE = 0.02  # of a surface's density, so that no node is ruled out


class Opinion(NamedTuple):
    log_density: Floats
    misfit: Floats  # the RMS residual from the likeliest node, in σ of noise and errors together


class Surface(NamedTuple):
    """A smooth surface must cross empty space, so each node counts by the rows that it drew."""

    manifold: Manifold
    node_weights: Floats  # (node,), 1 on average

    @classmethod
    def of(cls, manifold: Manifold, hits: Floats) -> Self:
        return cls(manifold, EVEN_SHARE + (1 - EVEN_SHARE) * hits / hits.mean())


def opinion(surface: Surface, block: Block) -> Opinion:
    """NaN for a row that holds nothing."""
    # Σ weight × p(row | node) is the density with even weights, times the posterior mean weight.
    found = posterior(block, surface.manifold.mixture, surface.node_weights[:, None])
    variance = surface.manifold.variance
    precision: Any = 1 / variance
    if block.errors is not None:
        present = ~np.isnan(block.values)
        each = np.where(present, 1 / (variance + block.errors**2), 0)
        precision = each.sum(1) / np.maximum(present.sum(1), 1)
    misfit = found.distance * np.sqrt(precision / block.values.shape[1])
    return Opinion(found.log_density + np.log(found.mean[:, 0], dtype=np.float64), misfit)


@dataclass(frozen=True)
class Jury:
    surfaces: tuple[tuple[Surface, ...], ...]  # (class, member)
    shares: Floats  # (class, member)
    priors: Floats  # (class,)
    reach: Floats  # (class,) the misfit that few of its own rows exceed

    def hear(self, block: Block) -> Opinion:
        """(row, class): the members' densities mixed, and their misfits averaged."""
        shape = len(self.surfaces), len(block)
        log_density, misfit = np.full(shape, -np.inf), np.zeros(shape)
        for number, member in np.argwhere(self.shares):
            one = opinion(self.surfaces[number][member], block)
            share = self.shares[number, member]
            weighted = np.nan_to_num(one.log_density) + np.log(share)
            np.logaddexp(log_density[number], weighted, out=log_density[number])
            misfit[number] += share * one.misfit
        return Opinion(log_density.T, misfit.T)

    def by_posterior(self, heard: Opinion) -> Floats:
        """Bayes' rule. A row that holds nothing keeps the priors."""
        with np.errstate(divide="ignore"):
            return softmax(heard.log_density + np.log(self.priors), axis=1)

    def by_distance(self, block: Block) -> Floats:
        """As if each class were a Gaussian about its nearest node, all of the same width."""
        manifolds = [surface.manifold for (surface,) in self.surfaces]
        variance = np.mean([manifold.variance for manifold in manifolds])
        noise = np.full(block.values.shape[1], variance)
        distances: NDArray[Any] = np.array(
            [nearest(block, Mixture(one.nodes, noise)).distance for one in manifolds],
            np.float64,
        )
        return softmax(-(np.nan_to_num(distances.T) ** 2) / (2 * variance), axis=1)
