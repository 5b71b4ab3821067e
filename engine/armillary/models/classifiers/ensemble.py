"""An ensemble of surfaces for each class: how they are fitted in shared passes, and evaluated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy.special import softmax
from scipy.stats import poisson

from armillary.estimators.labels import LabeledBlock, uniform
from armillary.estimators.learner import Iteration
from armillary.kernels.dispatch import nearest, posterior, sum_rows
from armillary.kernels.mixture import Mixture
from armillary.models.geometry import Geometry
from armillary.models.manifold import Basis, ExpectationMaximization, Manifold
from armillary.parallel.block import Block
from armillary.stats.additive import SumDict
from armillary.stats.moments import Floats
from armillary.stats.quantiles import quantiles
from armillary.stats.sampling import taken

EVEN_SHARE = 0.02  # the share of a surface's density that is spread evenly over its nodes
N_FOLDS = 5
MARGINS, MAX_MEAN_CHANGE = (6, 8, 11, 16, 23, 32, 45, 64, 90, 128, 180, 256), 1e-3
MIN_ROWS_FOR_MARGIN, MIN_MARGIN_TIMES_ROWS = 300, 20_000  # few rows may hold no hard case
SIGMAS_PER_DEVIATION = 1.4826  # of a Gaussian, for its median absolute deviation
_POISSON = poisson.cdf(np.arange(20), 1)


class Prediction(NamedTuple):
    log_density: Floats
    misfit: Floats  # the RMS residual from the likeliest node, in σ of noise and errors together


class Surface(NamedTuple):
    """A PPS with weighted nodes. A smooth surface crosses empty space, where nodes count less."""

    manifold: Manifold
    node_weights: Floats  # (node,), 1 on average

    @classmethod
    def of(cls, manifold: Manifold, hits: Floats) -> Self:
        return cls(manifold, EVEN_SHARE + (1 - EVEN_SHARE) * hits / hits.mean())


def evaluate_surface(surface: Surface, block: Block) -> Prediction:
    """Return each row's density and misfit; NaN for a row that has no values."""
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
    reach: Floats  # (class,) a high quantile of the misfit of the class's own rows
    margin: float = np.inf  # the log odds at which one member of each class settles a row

    def evaluate(self, block: Block) -> Prediction:
        """Return, for each (row, class), the members' mixed density and their mean misfit.

        The first member, whose round noise is the quickest to evaluate, is always consulted, and
        then the others from the last. After n of them, the error of their mean is about 1/√n of one
        member's, so a class that trails by `margin`/√n needs no more.
        """
        first = [evaluate_surface(members[0], block) for members in self.surfaces]
        log_density = np.array([one.log_density for one in first])
        misfit = np.array([one.misfit for one in first], np.float64)
        consulted = self.shares[:, :1].repeat(len(block), 1)  # the sum of those members' shares
        rows = np.flatnonzero(~np.isnan(log_density[0]))
        for n_consulted, member in enumerate(reversed(range(1, self.shares.shape[1])), 1):
            so_far = log_density.take(rows, 1), misfit.take(rows, 1)
            in_doubt = self._in_doubt(*so_far, self.margin / np.sqrt(n_consulted))
            for number in np.flatnonzero(in_doubt.any(1) * self.shares[:, member]):
                own, share = rows[in_doubt[number]], self.shares[number, member]
                one = evaluate_surface(self.surfaces[number][member], taken(block, own))
                consulted[number, own] += share
                part = share / consulted[number, own]
                with np.errstate(divide="ignore"):
                    earlier = log_density[number, own] + np.log1p(-part)
                log_density[number, own] = np.logaddexp(earlier, one.log_density + np.log(part))
                misfit[number, own] += part * (one.misfit - misfit[number, own])
            rows = rows[in_doubt.any(0)]
        return Prediction(np.where(np.isnan(log_density), 0, log_density).T, misfit.T)

    def _in_doubt(self, log_density: Floats, misfit: Floats, margin: float) -> NDArray[np.bool_]:
        """Mark, in (class, row), the rivals for a row; and all classes of a row that fits none."""
        if margin == np.inf:
            return np.ones(misfit.shape, bool)
        joint = log_density + self._log_priors[:, None]
        rivals = joint > joint.max(0) - margin
        return (rivals & (rivals.sum(0) > 1)) | (misfit > self.reach[:, None]).all(0)

    def with_margin(self, rows: Block) -> Self:
        """Choose the least margin that leaves the probabilities of these rows almost unchanged."""
        if len(rows) < MIN_ROWS_FOR_MARGIN:
            return self
        margins = [margin for margin in MARGINS if margin * len(rows) >= MIN_MARGIN_TIMES_ROWS]
        exact = self.probabilities(rows, self.evaluate(rows), "posterior")
        for quicker in (replace(self, margin=margin) for margin in margins):
            changes = quicker.probabilities(rows, quicker.evaluate(rows), "posterior") - exact
            if np.abs(changes).max(1).mean() <= MAX_MEAN_CHANGE:
                return quicker
        return self

    @property
    def _log_priors(self) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(self.priors)

    def probabilities(self, block: Block, evaluated: Prediction, rule: str) -> Floats:
        """Return (row, class) probabilities, by Bayes' rule or by distance from the surfaces."""
        if rule == "posterior":
            return softmax(evaluated.log_density + self._log_priors, axis=1)
        # Treat each class as a Gaussian about its nearest node, with one width for all classes.
        manifolds = [surface.manifold for (surface,) in self.surfaces]
        variance = np.mean([manifold.variance for manifold in manifolds])
        noise = np.full(block.values.shape[1], variance)
        distances: NDArray[Any] = np.array(
            [nearest(block, Mixture(one.nodes, noise)).distance for one in manifolds],
            np.float64,
        )
        return softmax(-(np.nan_to_num(distances.T) ** 2) / (2 * variance), axis=1)

    def log_density(self, evaluated: Prediction) -> Floats:
        """Return each row's log density under all classes together."""
        joint = evaluated.log_density + self._log_priors
        top = joint.max(1, keepdims=True)
        return top[:, 0] + np.log(np.exp(joint - top).sum(1))

    def variables(self) -> dict[str, Any]:
        """Return the arrays to save. The classes' nodes and functions lie end to end."""
        manifolds = [[one.manifold for one in members] for members in self.surfaces]
        weights = [[one.weights for one in members] for members in manifolds]
        of_nodes = [[one.node_weights for one in members] for members in self.surfaces]
        return {
            "class_weights": (("member", "class_function", "feature"), np.concatenate(weights, 1)),
            "node_weights": (("member", "class_node"), np.concatenate(of_nodes, 1)),
            "class_nodes": ("class", [len(members[0].nodes) for members in manifolds]),
            "class_centres": ("class", [len(members[0].basis.centres) for members in manifolds]),
            "variances": (("class", "member"), [[one.variance for one in m] for m in manifolds]),
            "alphas": ("member", [one.alpha for one in manifolds[0]]),
            "shares": (("class", "member"), self.shares),
            "priors": ("class", self.priors),
            "reach": ("class", self.reach),
            "margin": ((), self.margin),
        }

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        values = {str(name): variable.values for name, variable in dataset.data_vars.items()}
        sizes = zip(values["class_nodes"].tolist(), values["class_centres"].tolist(), strict=True)
        bases = [sphere(*size, dataset.attrs["settings"]["basis_width"]) for size in sizes]
        ends = np.cumsum([basis.design.shape[1] for basis in bases])
        weights = np.split(values["class_weights"], ends[:-1], axis=1)
        of_nodes = np.split(values["node_weights"], np.cumsum(values["class_nodes"])[:-1], axis=1)
        manifolds = (
            map(partial(Manifold, basis), own, variances, values["alphas"])
            for basis, own, variances in zip(bases, weights, values["variances"], strict=True)
        )
        surfaces = tuple(tuple(map(Surface, *own)) for own in zip(manifolds, of_nodes, strict=True))
        margin = float(values.get("margin", np.inf))  # 0.2.0 always consulted every member
        return cls(surfaces, values["shares"], values["priors"], values["reach"], margin)


def sphere(n_nodes: int, n_centres: int, width: float) -> Basis:
    return Basis.on(Geometry("sphere", n_nodes), Geometry("sphere", n_centres), width)


class RowChoice(NamedTuple):
    """Which rows a surface learns from."""

    of_class: int | None  # None: all
    bag: int | None = None  # the number of its bootstrap sample
    fold: int | None = None  # the fold that is held out

    def repeats(self, keys: Any) -> Any:
        """Return how often each row counts. It is hashed from the row's key, not stored."""
        if self.bag is not None:
            return np.searchsorted(_POISSON, uniform(keys, 1 + self.bag))
        if self.fold is not None:
            return (uniform(keys, 0) * N_FOLDS).astype(int) != self.fold
        return np.ones(len(keys))


class Member(NamedTuple):
    choice: RowChoice
    learner: ExpectationMaximization


@dataclass(frozen=True)
class Surfaces:
    each: tuple[Manifold, ...]
    hits: Floats  # of all surfaces' nodes, end to end

    def weighted(self) -> list[Surface]:
        ends = np.cumsum([len(manifold.nodes) for manifold in self.each])
        return list(map(Surface.of, self.each, np.split(self.hits, ends[:-1])))


@dataclass(frozen=True)
class EnsembleLearner:
    """Fits many surfaces in the same passes.

    The variance of a surface with n rows is at least `spread` / (n + 1), so that it cannot collapse
    onto a few rows.
    """

    members: Sequence[Member]
    spread: float

    @classmethod
    def on(cls, sample: LabeledBlock, members: Sequence[Member]) -> Self:
        return cls(members, spread_within(sample))

    def start(self, sample: Any, rng: np.random.Generator) -> Surfaces:
        shuffled = taken(sample, rng.permutation(len(sample)))  # a start uses only the first rows
        weighted = _weighted_rows([member.choice for member in self.members], shuffled)
        each = [m.learner.start(rows, rng) for m, rows in zip(self.members, weighted, strict=True)]
        return Surfaces(tuple(each), np.ones(sum(len(manifold.nodes) for manifold in each)))

    def statistics(self, parameters: Surfaces) -> Callable[[Any], SumDict]:
        mixtures = [surface.mixture for surface in parameters.each]
        return partial(_sum_each, [member.choice for member in self.members], mixtures)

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
        """Return the mean objective and movement of the surfaces."""
        steps = [
            member.learner.assess(before.each[at], statistics[at], after.each[at])
            for at, member in enumerate(self.members)
        ]
        objective, movement = np.mean(steps, axis=0)
        return float(objective), float(movement)

    def converged(self, steps: Sequence[Iteration], elapsed: float, tol: float) -> bool:
        return steps[-1].movement ** 2 < tol


def spread_within(sample: LabeledBlock) -> float:
    """Return a robust estimate of a feature's variance within a class."""
    offsets = sample.values.astype(np.float64)
    for number in np.unique(sample.classes):
        own = sample.classes == number
        offsets[own] -= quantiles(offsets[own], 0.5)
    deviations = np.nan_to_num(quantiles(np.abs(offsets), 0.5))
    return float(np.mean((SIGMAS_PER_DEVIATION * deviations) ** 2)) or 1.0


def _weighted_rows(choices: Sequence[RowChoice], block: LabeledBlock) -> Any:
    """Yield the weighted rows of each choice. The choices of a class must be adjacent."""
    of_class, rows = None, block
    for choice in choices:
        if choice.of_class != of_class:
            of_class = choice.of_class
            rows = block if of_class is None else rows_of(block, of_class)
        yield Block(rows.values, rows.errors, rows.limits, rows.weights * choice.repeats(rows.keys))


def rows_of(block: LabeledBlock, number: int) -> Any:
    return taken(block, np.flatnonzero(block.classes == number))


def _sum_each(
    choices: Sequence[RowChoice], mixtures: Sequence[Mixture], block: LabeledBlock
) -> SumDict:
    weighted = enumerate(_weighted_rows(choices, block))
    return SumDict(
        {at: sum_rows(rows, mixtures[at]) for at, rows in weighted if rows.weights.any()}
    )


def stacking_shares(log_densities: Floats, weights: Floats, n_steps: int = 200) -> Floats:
    """Return the mixture weights of (member, row) densities that maximise the likelihood, by EM."""
    densities = np.exp(log_densities - log_densities.max(0))
    shares = np.full(len(densities), 1 / len(densities))
    for _ in range(n_steps):
        shares *= densities @ (weights / (shares @ densities)) / weights.sum()
    return shares
