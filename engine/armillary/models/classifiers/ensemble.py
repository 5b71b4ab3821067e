"""Many surfaces, several to a class: how they share each pass, and what they say about rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax
from scipy.stats import poisson

from armillary.estimators.labels import LabeledBlock, uniform
from armillary.estimators.learner import Iteration
from armillary.kernels.dispatch import nearest, posterior, sum_rows
from armillary.kernels.mixture import Mixture
from armillary.models.geometry import Floats
from armillary.models.manifold import ExpectationMaximization, Manifold
from armillary.parallel.block import Block
from armillary.stats.additive import SumDict
from armillary.stats.moments import quantiles
from armillary.stats.sampling import taken

EVEN_SHARE = 0.02  # of a surface's density, so that no node is ruled out


class Prediction(NamedTuple):
    log_density: Floats
    misfit: Floats  # the RMS residual from the likeliest node, in σ of noise and errors together


class Surface(NamedTuple):
    """A smooth surface must cross empty space, so each node counts by the rows that it drew."""

    manifold: Manifold
    node_weights: Floats  # (node,), 1 on average

    @classmethod
    def of(cls, manifold: Manifold, hits: Floats) -> Self:
        return cls(manifold, EVEN_SHARE + (1 - EVEN_SHARE) * hits / hits.mean())


def opinion(surface: Surface, block: Block) -> Prediction:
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
    return Prediction(found.log_density + np.log(found.mean[:, 0], dtype=np.float64), misfit)


@dataclass(frozen=True)
class Ensemble:
    surfaces: tuple[tuple[Surface, ...], ...]  # (class, member)
    shares: Floats  # (class, member)
    priors: Floats  # (class,)
    reach: Floats  # (class,) the misfit that few of its own rows exceed

    def hear(self, block: Block) -> Prediction:
        """(row, class): the members' densities mixed, and their misfits averaged."""
        shape = len(self.surfaces), len(block)
        log_density, misfit = np.full(shape, -np.inf), np.zeros(shape)
        for number, member in np.argwhere(self.shares):
            one = opinion(self.surfaces[number][member], block)
            share = self.shares[number, member]
            weighted = np.nan_to_num(one.log_density) + np.log(share)
            np.logaddexp(log_density[number], weighted, out=log_density[number])
            misfit[number] += share * one.misfit
        return Prediction(log_density.T, misfit.T)

    def by_posterior(self, heard: Prediction) -> Floats:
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


N_FOLDS = 5
SIGMAS_PER_DEVIATION = 1.4826  # of a Gaussian, for its median absolute deviation
_POISSON = poisson.cdf(np.arange(20), 1)


class RowChoice(NamedTuple):
    """Which rows a surface learns from."""

    of_class: int | None  # None: all
    bag: int | None = None  # the number of its bootstrap sample
    fold: int | None = None  # the one that it does without

    def repeats(self, keys: Any) -> Any:
        """How often each row of the class counts. Hashing spares a stored table of them."""
        if self.bag is not None:
            return np.searchsorted(_POISSON, uniform(keys, 1 + self.bag))
        if self.fold is not None:
            return (uniform(keys, 0) * N_FOLDS).astype(int) != self.fold
        return np.ones(len(keys))


class Member(NamedTuple):
    diet: RowChoice
    learner: ExpectationMaximization


@dataclass(frozen=True)
class Surfaces:
    each: tuple[Manifold, ...]
    hits: Floats  # the nodes of one surface after another

    def weighted(self) -> list[Surface]:
        ends = np.cumsum([len(manifold.nodes) for manifold in self.each])
        return list(map(Surface.of, self.each, np.split(self.hits, ends[:-1])))


@dataclass(frozen=True)
class EnsembleLearner:
    """The noise of n rows is at least `spread` / (n + 1), lest a surface shrink onto a few."""

    members: Sequence[Member]
    spread: float

    @classmethod
    def on(cls, sample: LabeledBlock, members: Sequence[Member]) -> Self:
        return cls(members, spread_within(sample))

    def start(self, sample: Any, rng: np.random.Generator) -> Surfaces:
        meals = _meals([member.diet for member in self.members], sample)
        each = [m.learner.start(rows, rng) for m, rows in zip(self.members, meals, strict=True)]
        return Surfaces(tuple(each), np.ones(sum(len(manifold.nodes) for manifold in each)))

    def statistics(self, parameters: Surfaces) -> Callable[[Any], SumDict]:
        mixtures = [surface.mixture for surface in parameters.each]
        return partial(_sum_each, [member.diet for member in self.members], mixtures)

    def update(self, parameters: Surfaces, statistics: SumDict, elapsed: float) -> Surfaces:
        updated = []
        for number, before in enumerate(parameters.each):
            sums = statistics[number]
            after = self.members[number].learner.update(before, sums, elapsed)
            least = self.spread / (1 + float(sums.hits.sum()))
            updated.append(replace(after, variance=max(after.variance, least)))
        hits = [statistics[number].hits for number in range(len(updated))]
        return Surfaces(tuple(updated), np.concatenate(hits))

    def assess(self, before: Surfaces, statistics: SumDict, after: Surfaces) -> tuple[float, float]:
        """Means over the surfaces."""
        steps = [
            member.learner.assess(before.each[at], statistics[at], after.each[at])
            for at, member in enumerate(self.members)
        ]
        objective, movement = np.mean(steps, axis=0)
        return float(objective), float(movement)

    def converged(self, steps: Sequence[Iteration], elapsed: float, tol: float) -> bool:
        return steps[-1].movement ** 2 < tol


def spread_within(sample: LabeledBlock) -> float:
    """The typical variance of a feature within a class, whatever the outliers."""
    offsets = sample.values.astype(np.float64)
    for number in np.unique(sample.classes):
        own = sample.classes == number
        offsets[own] -= quantiles(offsets[own], 0.5)
    deviations = np.nan_to_num(quantiles(np.abs(offsets), 0.5))
    return float(np.mean((SIGMAS_PER_DEVIATION * deviations) ** 2)) or 1.0


def _meals(diets: Sequence[RowChoice], block: LabeledBlock) -> Any:
    """The weighted rows of each diet. Those of one class come together."""
    of_class, rows = None, block
    for diet in diets:
        if diet.of_class != of_class:
            of_class = diet.of_class
            rows = block if of_class is None else rows_of(block, of_class)
        yield Block(rows.values, rows.errors, rows.limits, rows.weights * diet.repeats(rows.keys))


def rows_of(block: LabeledBlock, number: int) -> Any:
    return taken(block, np.flatnonzero(block.classes == number))


def _sum_each(
    diets: Sequence[RowChoice], mixtures: Sequence[Mixture], block: LabeledBlock
) -> SumDict:
    meals = enumerate(_meals(diets, block))
    return SumDict({at: sum_rows(rows, mixtures[at]) for at, rows in meals if rows.weights.any()})


def stacking_shares(log_densities: Floats, weights: Floats, n_steps: int = 200) -> Floats:
    """The mixture of (member, row) densities under which the rows are likeliest, found by EM."""
    densities = np.exp(log_densities - log_densities.max(0))
    shares = np.full(len(densities), 1 / len(densities))
    for _ in range(n_steps):
        shares *= densities @ (weights / (shares @ densities)) / weights.sum()
    return shares
