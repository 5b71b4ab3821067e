"""The steps of a mixture of subspaces, against dense Gaussians written out row by row."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from armillary.models.linear import subspaces as inference
from armillary.models.linear.em import SubspaceLearner, starved
from armillary.models.linear.subspaces import Subspaces, infer, sum_rows
from armillary.parallel.block import Block
from sheets import sheet, with_gaps

RNG = np.random.default_rng(0)
MODEL = Subspaces(
    np.array([0.2, 0.3, 0.5]),
    RNG.normal(size=(3, 6)),
    RNG.normal(size=(3, 6, 2)),
    np.array([0.1, 0.5, 1.0]),
)
ROWS, ERRORS = MODEL.draw(30, RNG)[0], RNG.uniform(0, 1, (30, 6))
BLOCKS = {
    "complete": Block(ROWS),
    "one column absent": Block(np.where(np.arange(6) == 2, np.nan, ROWS)),
    "gaps": Block(with_gaps(ROWS)),
    "gaps and errors": Block(with_gaps(ROWS), ERRORS),
}
EVERY_BLOCK = pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)


def conditioned(values, errors, mean, loadings, variance):
    """The row's log density, and the posterior means of z and of the true values."""
    seen = ~np.isnan(values)
    true = loadings @ loadings.T + variance * np.eye(len(mean))
    observed = (true + np.diag(errors**2))[seen][:, seen]
    pull = np.linalg.solve(observed, (values - mean)[seen])
    density = multivariate_normal(mean[seen], observed).logpdf(values[seen])
    return density, loadings[seen].T @ pull, mean + true[:, seen] @ pull


def assert_same_sums(one, other):
    for name in ("latent", "weight", "total", "fine_weight", "fine_total", "fine_square"):
        assert_allclose(getattr(one, name), getattr(other, name), atol=1e-9)
    assert one.objective == pytest.approx(other.objective)


@EVERY_BLOCK
def test_inference_is_that_of_the_dense_gaussians(block):
    found = infer(block, MODEL, fill=True)
    errors = 0 * ROWS if block.errors is None else block.errors
    for row, line in enumerate(zip(block.values, errors, strict=True)):
        parts = zip(MODEL.means, MODEL.loadings, MODEL.variances, strict=True)
        each = (conditioned(*line, *part) for part in parts)
        densities, places, filled = map(np.array, zip(*each, strict=True))
        whole = logsumexp(densities, b=MODEL.shares)
        assert_allclose(found.log_densities[row], densities)
        assert_allclose(found.places[row], places)
        assert_allclose(found.log_density[row], whole)
        assert_allclose(found.filled[row], MODEL.shares * np.exp(densities - whole) @ filled)


@EVERY_BLOCK
@given(cut=st.integers(0, 30), seed=st.integers(0, 9))
def test_sums_add_over_blocks_and_weights_repeat_rows(block, cut, seed):
    weights = np.random.default_rng(seed).integers(0, 3, 30)
    weighted = Block(block.values, block.errors, None, weights.astype(float))
    repeated = sum_rows(MODEL, block[np.arange(30).repeat(weights)])
    assert_same_sums(sum_rows(MODEL, weighted[:cut]) + sum_rows(MODEL, weighted[cut:]), repeated)


def test_tiles_and_shortcuts_change_nothing(monkeypatch):
    whole = sum_rows(MODEL, Block(ROWS))
    monkeypatch.setattr(inference, "TILE_VALUES", 1)
    monkeypatch.setattr(inference, "MIN_TILE_ROWS", 7)
    assert_same_sums(sum_rows(MODEL, Block(ROWS, 0 * ERRORS)), whole)


@pytest.mark.parametrize(("count", "elapsed"), [(1, 1), (3, 1), (3, 0.5)])
def test_no_step_lowers_the_likelihood(count, elapsed):
    rows, learner = Block(with_gaps(sheet(500)[0])), SubspaceLearner(count, 2)
    model, objectives = learner.start(rows, np.random.default_rng(0)), []
    for _ in range(30):
        objectives.append((sums := sum_rows(model, rows)).objective)
        model = learner.update(model, sums, elapsed)
    assert np.diff(objectives).min() > -1e-6
    assert objectives[-1] > objectives[0]


def test_from_any_start_em_reaches_the_closed_form():
    rows = sheet(500)[0]
    start = Subspaces(np.ones(1), MODEL.means[:1], MODEL.loadings[:1], np.ones(1))
    model, _ = SubspaceLearner(1, 2).run(start, Block(rows), 60, 0)
    variances, axes = np.linalg.eigh(np.cov(rows.T, bias=True))
    noise = variances[:4].mean()
    signal = axes[:, 4:] * (variances[4:] - noise) @ axes[:, 4:].T
    assert_allclose(model.loadings[0] @ model.loadings[0].T, signal, atol=1e-7)
    assert_allclose(model.variances, noise)
    assert_allclose(model.means[0], rows.mean(0))


@pytest.mark.parametrize("elapsed", [0, 1])
def test_an_empty_subspace_is_reseeded_early_and_harmless_late(elapsed):
    rows, learner = Block(MODEL.draw(600, np.random.default_rng(1))[0]), SubspaceLearner(3, 2)
    model = Subspaces(MODEL.shares, MODEL.means + np.c_[[1e3, 0, 0]], MODEL.loadings, np.ones(3))
    assert starved(sum_rows(model, rows)).tolist() == [True, False, False]
    for _ in range(3):
        model = learner.update(model, sum_rows(model, rows), elapsed)
    sums = sum_rows(model, rows)
    assert np.isfinite(sums.objective)
    assert starved(sums).sum() == elapsed
