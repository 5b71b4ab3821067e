"""Mixtures of Gaussians over the features and the target, and their training.

The formulas are in docs/methods.md.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.cluster.vq import vq
from scipy.special import log_softmax

from armillary.estimators.learner import Iteration
from armillary.kernels.distributions import Distributions, distributions
from armillary.kernels.gaussians import MAX_VALUE, as_table, condition, gradients
from armillary.parallel.block import Block, weights_of
from armillary.stats.moments import Floats
from armillary.stats.sampling import taken

CONDITIONING = 0.9  # 0 would fit the joint density, and 1 only that of the target given the row
RAMP = 0.25  # the share of the steps over which the conditioning is brought in
STEP_SIZE, MOMENTUM, LAST_STEP = 0.3, 0.8, 0.02
PRIOR_ROWS, PRIOR_VARIANCE = 3, 0.005
MIN_BATCH, MAX_BATCH, BATCHES_PER_PASS = 512, 2048, 16
START_ROWS, START_STEPS, START_PRIOR_ROWS, START_TARGET_WEIGHT = 4000, 4, 5, 2
FREE_WIDTH = 3  # of the directions that no feature measures, in their own standard deviations
LEAST_LOGIT = -40  # products of smaller weights would be subnormal, which is slow


class Mixtures(NamedTuple):
    """The members' nodes, in scaled inputs followed by the scaled target."""

    log_shares: Floats  # (member, node)
    means: Floats  # (member × node, variable)
    covariances: Floats  # (member × node, variable, variable)

    def predict(self, block: Block) -> tuple[Distributions, Any]:
        """Return each row's distribution, and its RMS residual in σ; NaN if it has no values."""
        table = as_table(self.means, self.covariances)
        found, misfit = distributions(table, self.log_shares, block)
        count = np.einsum("nd->n", block.values == block.values, dtype=np.float32)
        return found, np.sqrt(misfit.clip(0) / np.where(count > 0, count, np.nan))


@dataclass(frozen=True)
class Examples:
    """Shuffled training rows. Nodes are trained on scaled features, and evaluated on inputs."""

    inputs: Block  # scaled
    points: Floats  # (row, feature + 1) the scaled features, 0 where missing, and the target
    basis: Floats  # (input + 1, feature + 1) takes a point to the inputs and the target
    free: Floats  # the covariance of what the features ignore, such as the brightness of colours

    @classmethod
    def of(cls, inputs: Block, points: Floats, matrix: Floats) -> Self:
        """`matrix` takes the scaled inputs and target to the points."""
        basis: Any = np.linalg.pinv(matrix)
        ignored = np.eye(len(basis)) - basis @ matrix
        rest = np.nan_to_num(inputs.values).clip(-3, 3) @ ignored[:-1]
        free = FREE_WIDTH**2 * rest.T @ rest / len(rest)
        return cls(inputs, np.nan_to_num(points).clip(-MAX_VALUE, MAX_VALUE), basis, free)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.inputs[rows], self.points[rows], self.basis, self.free)

    @property
    def effective_rows(self) -> float:
        weights = weights_of(self.inputs) / weights_of(self.inputs).max()
        return float(weights.sum() ** 2 / (weights @ weights))

    def draw(self, count: int, rng: np.random.Generator) -> Any:
        """Return shuffled positions, in which each row occurs in proportion to its weight."""
        ends = np.cumsum(weights_of(self.inputs))
        marks = (np.arange(count) + rng.random()) / count * ends[-1]
        return rng.permutation(np.searchsorted(ends[:-1], marks))


class _Nodes(NamedTuple):
    """The parameters in training, or a change of them in each node's own whitened coordinates."""

    log_shares: Any  # (node,), of all members
    means: Any
    factors: Any  # a covariance is factor @ factor.T, which keeps it positive

    def mixtures(self, n_members: int, rows: Examples) -> Mixtures:
        factors, log_shares = rows.basis @ self.factors, self.log_shares.reshape(n_members, -1)
        covariances = factors @ factors.mT + rows.free
        return Mixtures(log_softmax(log_shares, 1), self.means @ rows.basis.T, covariances)


def fit_mixtures(
    rows: Examples, n_members: int, n_nodes: int, n_steps: int, seed: int
) -> tuple[Mixtures, list[Iteration]]:
    """Train all members on the same minibatches, by natural gradients with momentum."""
    rng, n_rows = np.random.default_rng(seed), rows.effective_rows
    starts = [_start(rows.points[rows.draw(START_ROWS, rng)], n_nodes) for _ in range(n_members)]
    nodes = _Nodes(*map(np.concatenate, zip(*starts, strict=True)))
    size = int(min(np.clip(n_rows / BATCHES_PER_PASS, MIN_BATCH, MAX_BATCH), n_rows + 1))
    counts, velocity, history = np.exp(nodes.log_shares) * n_rows, _Nodes(0, 0, 0), []
    for step, batch in enumerate(rows.draw(n_steps * size, rng).reshape(n_steps, size)):
        conditioning = CONDITIONING * min(step / (RAMP * n_steps), 1)
        mixtures = nodes.mixtures(n_members, rows)
        examples = taken(rows.inputs, batch), rows.points[batch, -1:].astype(np.float32)
        sums, seen, objective = _slopes(mixtures, *examples, conditioning)
        sums, seen = _Nodes(*(part * (n_rows / size) for part in sums)), seen * (n_rows / size)
        counts = MOMENTUM * counts + (1 - MOMENTUM) * seen
        change = _with_prior(sums, nodes, mixtures, rows.basis, conditioning)
        change = _per_row(change, np.maximum(counts, seen) + PRIOR_ROWS)
        velocity = _Nodes(*(MOMENTUM * v + c for v, c in zip(velocity, change, strict=True)))
        rate = STEP_SIZE * min(2 * (1 - step / n_steps) + LAST_STEP, 1)
        nodes = _moved(nodes, _Nodes(*(rate * part for part in velocity)))
        movement = rate * float(np.sqrt(np.mean(velocity.means**2)))
        history.append(Iteration("minibatch", size, objective, movement))
    return nodes.mixtures(n_members, rows), history


def _start(points: Floats, n_nodes: int) -> _Nodes:
    """Return the moments of k-means' clusters. Outliers are pulled in, lest they take all nodes."""
    size = points.shape[1]
    places = 3 * np.arcsinh(points / 3) * np.r_[np.ones(size - 1), START_TARGET_WEIGHT]
    centres = places[:n_nodes]
    for _ in range(START_STEPS):
        members = np.eye(n_nodes)[vq(places, centres)[0]].T
        counts = members.sum(1)
        centres = (members @ places + centres) / (counts + 1)[:, None]
    means = (members @ points + points[:n_nodes]) / (counts + 1)[:, None]
    residuals = points - members.T @ means
    usual = residuals.clip(-3, 3)
    prior = usual.T @ usual / len(points) + PRIOR_VARIANCE * np.eye(size)
    squares = np.array([residuals[own > 0].T @ residuals[own > 0] for own in members])
    covariances = (squares + START_PRIOR_ROWS * prior) / (counts + START_PRIOR_ROWS)[:, None, None]
    return _Nodes(np.log((counts + 1) / (counts + 1).sum()), means, np.linalg.cholesky(covariances))


def _slopes(
    mixtures: Mixtures, inputs: Block, targets: Any, conditioning: float
) -> tuple[_Nodes, Floats, float]:
    """Return the objective's gradient, the rows at each node, and the targets' mean log-density."""
    table, shares = as_table(mixtures.means, mixtures.covariances), mixtures.log_shares
    found = condition(table, shares.size, inputs)
    logits = shares.ravel().astype(np.float32) + (found.log_precision - found.misfit) / 2
    pull = (targets - found.mean) / found.variance
    given_row, of_row = _posterior(logits, len(shares))
    logits -= (pull * pull * found.variance + np.log(2 * np.pi * found.variance)) / 2
    given_both, of_both = _posterior(logits, len(shares))
    by_density = given_both - conditioning * given_row
    by_variance = given_both * (pull * pull - 1 / found.variance)
    sums = gradients(table, inputs, by_density, given_both * pull, by_variance)
    seen = np.maximum(given_both.sum(0), given_row.sum(0))
    return _Nodes(by_density.sum(0), *sums), seen, of_both - of_row


def _posterior(logits: Any, n_members: int) -> tuple[Any, float]:
    """Return the (row, node) responsibilities within each member, and the mean log-density."""
    by_member = logits.reshape(len(logits), n_members, -1)
    top = by_member.max(2, keepdims=True)
    weights = np.exp(np.maximum(by_member - top, LEAST_LOGIT))
    total = weights.sum(2, keepdims=True)
    return (weights / total).reshape(logits.shape), float(np.mean(top + np.log(total)))


def _with_prior(
    sums: _Nodes, nodes: _Nodes, mixtures: Mixtures, basis: Floats, conditioning: float
) -> _Nodes:
    """Take the gradient to each node's whitened coordinates, and add that of the priors."""
    factors, inverse = basis @ nodes.factors, np.linalg.inv(nodes.factors)
    prior = PRIOR_VARIANCE * inverse @ inverse.mT - (1 - conditioning) * np.eye(basis.shape[1])
    shares = np.exp(mixtures.log_shares).ravel() * mixtures.log_shares.shape[1]
    left = sums.log_shares.reshape(mixtures.log_shares.shape)
    left = left - left.sum(1, keepdims=True) * np.exp(mixtures.log_shares)
    return _Nodes(
        left.ravel() + 1 - shares,
        np.einsum("kv,kvp->kp", sums.means, factors),
        factors.mT @ sums.factors @ factors + PRIOR_ROWS * prior,
    )


def _per_row(sums: _Nodes, counts: Floats) -> _Nodes:
    """Divide by each node's rows, or by more where an outlier would move it by over its width."""
    lengths = (np.linalg.norm(part.reshape(len(counts), -1), axis=1) for part in sums)
    return _Nodes(*((p.T / np.maximum(counts, n)).T for p, n in zip(sums, lengths, strict=True)))


def _moved(nodes: _Nodes, change: _Nodes) -> _Nodes:
    half = change.factors / 2
    return _Nodes(
        nodes.log_shares + change.log_shares,
        nodes.means + np.einsum("kpq,kq->kp", nodes.factors, change.means),
        nodes.factors + nodes.factors @ (half + half @ half / 2),
    )
