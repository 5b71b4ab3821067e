from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor

import armillary as arm
from armillary.analysis.outlier_model import OutlierModel, residuals
from armillary.models.linear.subspaces import Subspaces
from armillary.parallel.block import Block


def test_planted_oddities_are_found_better_than_by_the_peers():
    sky = arm.simulate(rows=20_000, seed=5).compute()
    som = arm.SOM(grid=(5, 5), max_iter=3).fit(sky)
    is_odd = (sky["oddity"] != "none").values
    top = arm.outliers(som.project(sky)).strangest(is_odd.sum(), "oddity")
    assert top["id"].tolist() == (top["row_number"] + 1).tolist()
    filled = np.nan_to_num(som.measurements(sky).values)
    peers = (
        IsolationForest(random_state=0).fit(filled).score_samples(filled),
        LocalOutlierFactor().fit(filled).negative_outlier_factor_,
    )
    best = max(is_odd[np.argsort(scores)[: len(top)]].mean() for scores in peers)
    assert (top["oddity"] != "none").mean() > max(best, 0.4)


def test_gaps_and_errors_neither_win_nor_lose():
    rng, n_rows = np.random.default_rng(0), 12_000
    group = np.arange(n_rows) % 3
    errors = np.repeat(np.where(group == 1, 0.8, 0.05)[:, None], 8, 1)
    values = rng.normal(size=(n_rows, 2)) @ rng.normal(size=(2, 8)) + rng.normal(0, errors)
    values[group == 2, 5:] = np.nan
    values[300, 3] += 1
    values[1] = np.nan
    som = arm.SOM(grid=(4, 4), max_iter=3, errors="x*=e*", features="x*")
    frame = pd.DataFrame(values).add_prefix("x").join(pd.DataFrame(errors).add_prefix("e"))
    found = arm.outliers(som.fit(frame).project(frame))
    top = found.strangest(600)
    assert top.loc[0, ["row_number", "blame_1"]].tolist() == [300, "x3"]
    assert top.pull_1[0] > 5
    assert_allclose(np.bincount(group[top.row_number]), 200, rtol=0.25)
    scored = found.scored.compute()
    assert_allclose(scored["strangeness"].values[top.row_number], top.strangeness, rtol=1e-5)
    assert np.isnan(scored["strangeness"][1])
    assert scored["blame"].values[[1, 300]].tolist() == ["", "x3"]


def test_a_clump_of_like_oddities_is_found_among_a_thousand_features():
    rng = np.random.default_rng(0)
    values = rng.normal(rng.normal(size=(3, 1000))[np.arange(1500) % 3])
    odd = np.arange(7, 1500, 150)
    values[odd, :30] += 4
    placed = arm.SOM(grid=(3, 3), max_iter=2).fit(values).project(values)
    top = arm.outliers(placed).strangest(len(odd))
    assert {*top.row_number} == {*odd}
    assert {*top.blame_1} <= {f"x{number}" for number in range(30)}


def test_pulls_are_those_of_the_conditional_normal():
    rng = np.random.default_rng(0)
    loadings, (row, errors) = rng.normal(size=(5, 2)), rng.uniform(size=(2, 5))
    subspaces = Subspaces(np.ones(1), np.zeros((1, 5)), loadings[None], np.array([0.1]))
    judge = OutlierModel(subspaces, np.zeros(5), np.zeros(1), np.zeros(1), np.ones(1))
    precision = np.linalg.inv(loadings @ loadings.T + np.diag(0.1 + errors**2))
    pulls = judge.misfit(Block(row[None], errors[None])).pulls[0]
    assert_allclose(pulls, precision @ row / np.sqrt(np.diag(precision)))
    sides = np.array([[1, 0, 0, 0, 0], [-1, 0, 0, 0, 0]], np.int8)
    limited = judge.misfit(Block(np.array([row, row]), np.array([errors, errors]), sides))
    assert_allclose(limited.pulls[:, 0], [max(pulls[0], 0), min(pulls[0], 0)])


@pytest.mark.parametrize(("width", "size"), [(2, 1), (9, 4), (300, 6)])
@pytest.mark.parametrize("is_exact", [False, True])
def test_chi_squares_are_those_of_the_likeliest_normal(width, size, is_exact):
    rng, shape = np.random.default_rng(width), (35, width)
    means, loadings = rng.normal(size=(3, width)), rng.normal(size=(3, width, size))
    subspaces = Subspaces(np.array([0.1, 0.3, 0.6]), means, loadings, np.array([0.6, 0.5, 0.55]))
    values, errors = rng.normal(size=shape), rng.uniform(size=shape) * (not is_exact)
    values[:, 1:][rng.random(shape)[:, 1:] < (0 if is_exact else 0.6)] = np.nan
    squares = residuals(Block(values, errors), subspaces)[0]
    for row, error, found in zip(values, errors, squares, strict=True):
        has, costs = ~np.isnan(row), {}
        for share, mean, axes, variance in zip(*astuple(subspaces), strict=True):
            covariance = axes[has] @ axes[has].T + np.diag(variance + error[has] ** 2)
            square = (row - mean)[has] @ np.linalg.solve(covariance, (row - mean)[has])
            costs[square] = square + np.linalg.slogdet(covariance)[1] - 2 * np.log(share)
        assert_allclose(found, min(costs, key=costs.get))


def test_only_chosen_rows_are_judged(placed, frame, client):
    top = arm.outliers(placed, where="a > 0.5").strangest(10_000)
    assert sorted(top.row_number) == frame.index[frame.a > 0.5].tolist()
    assert (top.source_id == 2**60 + top.row_number).all()
    with pytest.raises(arm.ArmillaryError, match="Only 0 rows"):
        arm.outliers(placed, where="a > 5")


@pytest.mark.parametrize("reduced", [False, True])
def test_any_model_of_an_array_serves(reduced):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(400, 6)) * [3, 2, 1, 1, 0.1, 0.1]
    rows[7, 2] = 12
    model = arm.PCA(n_components=4, scale="none")
    model = arm.Reduced(model, arm.SOM(grid=(3, 3))) if reduced else model
    assert arm.outliers(model.fit(rows).project(rows)).strangest(1).row_number[0] == 7
