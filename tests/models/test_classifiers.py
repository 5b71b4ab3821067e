"""Classifiers, against dense Gaussians, Bayes' rule and classes whose truth is known."""

from copy import copy
from dataclasses import replace
from functools import partial

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal

import armillary as arm
from armillary.estimators import checkpoint, labels
from armillary.models.classifiers.ensemble import EnsembleLearner, RowChoice, stacking_shares
from armillary.stats.sampling import keys_of

SMALL = {"n_nodes": 48, "basis": 12, "max_iter": 8}
NAMES = np.array(["arc", "ball", "rod"], object)


def classes(n_rows, seed=0):
    """An arc around a ball, and a rod, in five features."""
    rng = np.random.default_rng(seed)
    code, turn = rng.choice(3, n_rows, p=[0.5, 0.3, 0.2]), rng.uniform(0, 5, n_rows)
    rows = rng.normal(0, 0.4, (n_rows, 5))
    rows[:, :2] += 3 * np.c_[np.cos(turn), np.sin(turn)] * (code == 0)[:, None]
    rows[:, 2] += (2 + turn) * (code == 2)
    return rows, NAMES[code]


X, Y = classes(900)
NEW, TRUTH = classes(600, 1)


def consulting_all(model):
    model, ensemble = copy(model), replace(model.parameters_.ensemble, margin=np.inf)
    model.parameters_ = model.parameters_._replace(ensemble=ensemble)
    return model


@pytest.fixture(scope="module")
def committee():
    return arm.PPSCommittee(n_members=3, folds=3, **SMALL).fit(X, Y)


@pytest.mark.parametrize("is_sampled", [False, True])
def test_training_rows_are_labelled_out_of_fold(is_sampled, monkeypatch):
    """The labels are noise, which only a classifier that has seen a row can get right."""
    if is_sampled:
        monkeypatch.setattr(labels, "SAMPLE_ROWS", 100)
        monkeypatch.setattr(labels, "MIN_SAMPLE_ROWS", 100)
    rng = np.random.default_rng(0)
    rows, truth = rng.normal(size=(450, 12)), rng.choice(["a", "b"], 450).astype(object)
    truth[::9] = ""
    known = truth != ""
    model = arm.PPSClassifier(folds=3, max_iter=8)
    found = model.fit_project(da.from_array(rows, (130, 12)), truth).compute()
    assert_array_equal(found["held_out"], known)
    assert_allclose(found["probabilities"][~known], model.predict_proba(rows[~known]), atol=1e-5)
    assert_array_equal(found["predicted"], model.classes_[found["probabilities"].values.argmax(1)])
    predicted = found["predicted"].values[known]
    # Over seeds, the accuracy out of fold is 0.5 ± 0.04, and in sample 0.71 ± 0.02.
    assert (predicted == truth[known]).mean() < 0.62 < model.score(rows[known], truth[known])
    if not is_sampled:
        assert_allclose(pd.crosstab(truth[known], predicted), model.confusion_)


@pytest.mark.parametrize(
    "model",
    [
        arm.PPSClassifier(),
        arm.PPSClassifier(rule="manifold"),
        arm.PPSCommittee(n_members=3),
        arm.PPSCommittee(n_members=3, method="stacking"),
    ],
    ids=repr,
)
def test_each_kind_learns_and_is_stored(model, tmp_path):
    model.set_params(**SMALL).fit(X, Y).save(tmp_path / "model.zarr")
    assert model.score(NEW, TRUTH) > 0.98
    loaded = arm.load(tmp_path / "model.zarr")
    assert_array_equal(loaded.predict(NEW), model.predict(NEW))
    for method in "predict_proba", "novelty", "transform":
        assert_allclose(getattr(loaded, method)(NEW), getattr(model, method)(NEW), atol=1e-6)


def test_probabilities_are_bayes_rule_on_dense_gaussians(committee):
    rng, ensemble = np.random.default_rng(2), committee.parameters_.ensemble
    rows, errors = rng.normal(1, 1, (6, 5)), rng.uniform(0, 0.5, (6, 5))
    rows[::2, 1] = np.nan
    scaling, log_joint = committee.scaling_, np.empty((6, 3))
    for (at, row), number in ((pair, number) for pair in enumerate(rows) for number in range(3)):
        seen, terms = ~np.isnan(row), []
        for manifold, weights in ensemble.surfaces[number]:
            mixture = manifold.mixture
            frames = np.zeros((len(weights), 2, 5)) if manifold.alpha == 1 else mixture.tangents
            for node, frame, weight in zip(mixture.nodes, frames, weights, strict=True):
                noise = mixture.across * mixture.variance + (errors[at] / scaling.scale) ** 2
                noise = np.diag(noise) + mixture.excess * frame.T @ frame
                noise = (noise * np.outer(scaling.scale, scaling.scale))[np.ix_(seen, seen)]
                density = multivariate_normal.logpdf(row[seen], scaling.restore(node)[seen], noise)
                terms.append(density + np.log(weight / len(weights) / 3))
        log_joint[at, number] = logsumexp(terms) + np.log(np.mean(NAMES[number] == Y))
    placed = consulting_all(committee).project(rows, errors=errors)
    assert_allclose(placed["probabilities"], softmax(log_joint, axis=1), atol=2e-3)
    assert_allclose(placed["log_density"], logsumexp(log_joint, axis=1), atol=5e-3)
    assert list(placed["candidate"].values) == list(NAMES)


def test_priors_change_the_odds_by_their_ratio():
    usual = arm.PPSClassifier(**SMALL).fit(X, Y)
    given = arm.PPSClassifier(priors={"rod": 8, "arc": 1, "ball": 1}, **SMALL).fit(X, Y)
    odds = usual.predict_proba(NEW) / usual.priors_ * [0.1, 0.1, 0.8]
    assert_allclose(given.predict_proba(NEW), odds / odds.sum(1, keepdims=True), atol=1e-6)
    assert_allclose(given.predict_proba(np.full((1, 5), np.nan)), [[0.1, 0.1, 0.8]])


def test_weights_set_the_priors_and_a_zero_drops_a_row():
    wrong = np.where(np.arange(900) % 2, Y, "junk")
    weights = 1e-9 * (wrong != "junk") * np.where(Y == "rod", 5, 1)
    model = arm.PPSClassifier(**SMALL).fit(X, wrong, weights)
    assert_allclose(model.priors_, [weights[name == Y].sum() / weights.sum() for name in NAMES])
    assert model.score(NEW, TRUTH) > 0.97


def test_strangers_are_flagged_and_ordinary_rows_are_not(committee):
    gappy = np.where(np.random.default_rng(0).random(NEW.shape) < 0.3, np.nan, NEW)
    strangers = NEW + np.array([0, 0, 0, 4, 0])
    assert committee.project(NEW)["unlike_any"].mean() < 0.01
    assert committee.project(gappy)["unlike_any"].mean() < 0.02
    assert committee.project(strangers)["unlike_any"].mean() > 0.99
    assert (committee.novelty(strangers, errors=[0, 0, 0, 4, 0]) > 1).mean() < 0.01


def test_a_limit_tells_what_a_gap_cannot(committee):
    row = np.array([[0, 0, 2.5, 0, 0]])
    assert committee.predict(row, limits=[0, 0, 1, 0, 0]) == ["rod"]
    assert committee.predict(row, limits=[0, 0, -1, 0, 0]) == ["ball"]


def test_cross_validation_cannot_learn_noise(committee):
    assert_allclose(committee.confusion_.sum(axis=1), pd.Series(Y).value_counts()[NAMES])
    assert np.trace(committee.confusion_) > 0.98 * 900
    rng = np.random.default_rng(0)
    rows, coins = rng.normal(size=(300, 20)), rng.integers(2, size=300)
    model = arm.PPSClassifier(folds=3, max_iter=8).fit(rows, coins)
    assert model.score(rows, coins) > 0.7
    assert np.trace(model.confusion_) < 0.6 * 300


def test_the_copies_of_a_row_are_held_out_together():
    rng = np.random.default_rng(0)
    rows, coins = np.tile(rng.normal(size=(100, 20)), (3, 1)), np.tile(rng.integers(2, size=100), 3)
    model = arm.PPSClassifier(folds=3, max_iter=8).fit(rows, coins)
    assert np.trace(model.confusion_) < 0.65 * 300


def test_a_class_that_is_one_row_twice_can_be_cross_validated():
    model = arm.PPSClassifier(folds=3, **SMALL).fit(np.r_[X, NEW[[0, 0]] + 9], [*Y, "twin", "twin"])
    assert model.confusion_.loc["twin"].sum() == pytest.approx(2)


def test_a_class_of_three_rows_is_recognised(caplog):
    rare = np.random.default_rng(3).normal([0, 0, 0, 3, 0], 0.4, (103, 5))
    model = arm.PPSCommittee(n_members=3, folds=2, **SMALL)
    model.fit(np.r_[X, rare[:3]], [*Y, *["rare"] * 3])
    assert "'rare' has only 3 rows" in caplog.text
    assert np.mean(model.predict(rare[3:]) == "rare") > 0.9
    assert model.score(NEW, TRUTH) > 0.98


def test_a_sorted_lazy_catalogue_beyond_the_sample(monkeypatch, client):
    """Each class is sampled on its own, and blank labels and empty blocks do no harm."""
    monkeypatch.setattr(labels, "SAMPLE_ROWS", 250)
    rows, names = classes(4000)
    order = np.argsort(names)
    rows, names = rows[order], np.where(np.arange(4000) < 1000, "", names[order])
    chunks = (900, 0, 1100, 2000)
    columns = {f"x{at}": ("row", da.from_array(rows[:, at], (chunks,))) for at in range(5)}
    sky = xr.Dataset(columns | {"kind": ("row", da.from_array(names, (chunks,)))})
    model = arm.PPSCommittee(features="x*", n_members=2, n_passes=2, **SMALL).fit(sky, "kind")
    assert list(model.history_.stage[-3:]) == ["sample", "pass", "pass"]
    assert_allclose(model.priors_, [np.sum(names == name) / 3000 for name in NAMES])
    assert_allclose(model.map_.hits_.sum(), 3000, rtol=1e-4)
    predicted = model.predict(sky)
    assert isinstance(predicted, da.Array)
    assert np.mean(predicted.compute()[:1000] == "arc") > 0.98


def test_large_classes_take_two_folds_and_a_pool(monkeypatch):
    for name, rows in {"SAMPLE_ROWS": 150, "MIN_SAMPLE_ROWS": 150, "POOL_ROWS": 400}.items():
        monkeypatch.setattr(labels, name, rows)
    rows, truth = classes(3000)
    model = arm.PPSCommittee(folds="auto")
    labelled = model.fit_project(rows, truth)
    assert model.shares_.shape == (3, 5)
    assert model.history_.iloc[-1][["stage", "rows"]].tolist() == ["pass", 1200]
    assert_allclose([model.map_.hits_.sum(), model.confusion_.to_numpy().sum()], 3000, rtol=1e-4)
    assert_array_equal(NAMES[labelled["label_index"]], truth)
    assert np.mean(labelled["predicted"] == truth) > 0.98
    assert model.score(NEW, TRUTH) > 0.98


def test_settling_clear_rows_early_changes_little(tmp_path):
    arm.PPSCommittee(n_members=4, **SMALL).fit(*classes(3500)).save(tmp_path / "model.zarr")
    model, rows = arm.load(tmp_path / "model.zarr"), np.r_[classes(3000, 1)[0], NEW[:50] + 4]
    quick, exact = model.project(rows), consulting_all(model).project(rows)
    assert (quick["log_density"] != exact["log_density"]).mean() > 0.5
    assert abs(quick["probabilities"] - exact["probabilities"]).max("candidate").mean() < 2e-3
    assert_allclose(quick["novelty"][-50:], exact["novelty"][-50:], rtol=1e-6)
    assert (quick["unlike_any"] != exact["unlike_any"]).mean() < 0.005


def test_an_interrupted_fit_resumes_to_the_same_model(tmp_path, monkeypatch):
    model = arm.PPSCommittee(n_members=2, **SMALL)
    expected, update, calls = model.fit(X, Y).predict_proba(NEW), EnsembleLearner.update, []

    def failing(*arguments):
        calls.append(1)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return update(*arguments)

    monkeypatch.setattr(checkpoint, "MAX_SHARE_OF_TIME", np.inf)
    monkeypatch.setattr(EnsembleLearner, "update", failing)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y, checkpoint=tmp_path)
    assert_array_equal(model.fit(X, Y, checkpoint=tmp_path).predict_proba(NEW), expected)
    assert len(calls) == 9
    assert model.fit(X, Y[::-1], checkpoint=tmp_path).score(NEW, TRUTH) < 0.7


def test_bootstrap_counts_are_independent_poisson_draws():
    keys = keys_of(0, 50_000, 1)
    counts = np.array([RowChoice(0, bag).repeats(keys) for bag in range(10)])
    assert_allclose(np.cov(counts), np.eye(10), atol=0.04)
    assert_allclose((counts == 0).mean(1), np.exp(-1), atol=0.01)
    assert_array_equal(sum(RowChoice(0, fold=fold).repeats(keys) for fold in range(5)), 4)


def test_stacking_climbs_to_the_true_shares():
    rng = np.random.default_rng(0)
    values = rng.normal(rng.choice([0, 3], 5000, p=[0.7, 0.3]))
    log_p, ones = -((values - np.array([[0], [3], [9]])) ** 2) / 2, np.ones(5000)
    path = [stacking_shares(log_p, ones, n_steps) for n_steps in range(0, 30, 3)]
    assert (np.diff([np.log(shares @ np.exp(log_p)).sum() for shares in path]) > -1e-8).all()
    assert_allclose(path[-1], [0.7, 0.3, 0], atol=0.02)


def test_a_frames_label_is_no_feature():
    frame = pd.DataFrame(X, columns=list("abcde")).assign(kind=pd.factorize(Y)[0] + 0.0)
    frame.loc[::7, "kind"] = np.nan
    model = arm.PPSClassifier(**SMALL).fit(frame, "kind")
    assert (model.features_.names, model.classes_.tolist()) == (list("abcde"), [0, 1, 2])
    with pytest.raises(arm.ArmillaryError, match="among the features"):
        arm.PPSClassifier(features="*").fit(frame, "kind")


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({}, X[:, 0], "continuous"),
        ({}, np.arange(900), "more than 100 classes"),
        ({}, np.ones(900), "1 class"),
        ({}, Y[1:], r"expected \(900,\)"),
        ({}, np.array([1, "a"] * 450, object), "mix of text and numbers"),
        ({"priors": {"arc": 1, "cube": 2}}, Y, "each of the classes"),
        ({"priors": [1, -1, 1]}, Y, "at least 0"),
        ({"priors": ["a", "b", "c"]}, Y, "at least 0"),
        ({"alpha": 2.5}, Y, "below half"),
        ({"algorithm": "online"}, Y, "Choose from 'auto', 'batch'"),
        ({"folds": "five"}, Y, "is 'five'. Give at least 2"),
        ({"folds": 5}, ["lone", *Y[1:]], "lone has one"),
    ],
)
def test_bad_input_is_refused(settings, y, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.PPSClassifier(**settings).fit(X, y)


@pytest.mark.parametrize("container", [pd.DataFrame, partial(dd.from_pandas, npartitions=2)])
@pytest.mark.parametrize("label", ["code", "code > 0"])
def test_a_frames_label_may_be_a_condition_and_have_rules(container, label):
    codes = np.searchsorted(NAMES, Y)
    frame = pd.DataFrame(X, columns=list("abcde")).assign(code=np.where(X[:, 4] > 0.5, -1, codes))
    model = arm.PPSClassifier(missing="code=-1", where="code < 2", **SMALL)
    model.fit(container(frame), label)
    assert model.features_.names == list("abcde")
    assert_array_equal(model.classes_, [0, 1])
    assert_array_equal(model.predict(frame), model.predict(X))
