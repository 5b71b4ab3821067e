import logging
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import armillary as arm
from armillary.estimators import base, checkpoint, iterative
from armillary.estimators.loop import Loop
from sheets import sheet

X, HELD_OUT = sheet(24_000)[0], sheet(5000, seed=1)[0]
ALGORITHMS = pytest.mark.parametrize("algorithm", ["auto", "batch", "online"])


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    """So that these few rows take the stages that millions do."""
    monkeypatch.setattr(base, "MIN_SAMPLE_ROWS", 1000)
    monkeypatch.setattr(iterative, "MIN_MINIBATCH_ROWS", 1000)
    monkeypatch.setattr(checkpoint, "MAX_SHARE_OF_TIME", np.inf)


@pytest.mark.parametrize("kind", [arm.SOM, arm.GTM, arm.PPS])
@pytest.mark.parametrize("algorithm", ["auto", "online"])
def test_sorted_rows_give_as_good_a_map_as_all_rows_shuffled(kind, algorithm):
    settings = {"n_nodes": 64, "max_iter": 40}
    best = kind(algorithm="batch", **settings).fit(X).score(HELD_OUT)
    in_order = da.from_array(X[X[:, 0].argsort()], (4000, -1))
    model = kind(algorithm=algorithm, **settings).fit(in_order)
    assert model.score(HELD_OUT) > best - (0.003 if kind is arm.SOM else 0.05)
    last = [6400, 6400, 24_000] if algorithm == "auto" else [1280, 24_000, 24_000]
    assert model.history_.rows.tolist()[-3:] == last
    assert model.hits_.sum() == pytest.approx(24_000)


def test_minibatches_of_all_rows_are_batch_em():
    settings = {"n_nodes": 64, "max_iter": 10, "tol": 0, "n_passes": 0}
    online = arm.GTM(algorithm="online", **settings).fit(X[:1000])
    assert_allclose(
        online.nodes_, arm.GTM(algorithm="batch", **settings).fit(X[:1000]).nodes_, atol=1e-4
    )


@ALGORITHMS
def test_workers_and_threads_give_the_same_bits(algorithm, cluster):
    from distributed import Client

    model = arm.PPS(n_nodes=50, max_iter=3, algorithm=algorithm)
    rows = da.from_array(X, (600, -1))
    with dask.config.set(num_workers=1):
        alone = replace(model).fit(rows).nodes_
    with dask.config.set({"armillary.keep": "0 B"}):
        assert_array_equal(replace(model).fit(rows).nodes_, alone)
    with Client(cluster):
        assert_array_equal(model.fit(rows).nodes_, alone)
    assert (replace(model, random_state=1).fit(rows).nodes_ != alone).any()


def interrupt(model, rows, after, folder, monkeypatch, **arrays):
    advance = Loop._advance

    def failing(loop, *arguments):
        if len(loop._state.history) == after:
            raise KeyboardInterrupt
        return advance(loop, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "_advance", failing)
        replace(model).fit(rows, checkpoint=folder, **arrays)


@pytest.mark.parametrize("kind", [arm.SOM, arm.PPS])
@pytest.mark.parametrize(
    ("algorithm", "after"),
    [("auto", 4), ("auto", 16), ("auto", 20), ("batch", 7), ("online", 18), ("online", 21)],
)
def test_a_fit_resumes_to_the_same_bits(kind, algorithm, after, tmp_path, monkeypatch, caplog):
    model = kind(n_nodes=30, max_iter=20, tol=0, algorithm=algorithm)
    interrupt(model, X, after, tmp_path, monkeypatch)
    with caplog.at_level(logging.INFO):
        resumed = replace(model).fit(X, checkpoint=tmp_path)
    assert f"Resuming after step {after}" in caplog.text
    assert_array_equal(resumed.nodes_, model.fit(X).nodes_)
    assert resumed.history_.equals(model.history_)


@pytest.mark.parametrize("change", ["setting", "one error", "damage"])
def test_a_checkpoint_of_anything_else_is_not_used(change, tmp_path, monkeypatch, caplog):
    model, errors = arm.GTM(n_nodes=9, max_iter=4, algorithm="batch"), np.full(X.shape, 0.1)
    interrupt(model, X, 2, tmp_path, monkeypatch, errors=errors)
    if change == "setting":
        model.regularization = 1.0
    elif change == "one error":
        errors[12_345, 2] = 0.2
    else:
        (file,) = tmp_path.iterdir()
        file.write_bytes(file.read_bytes()[:300])
    with caplog.at_level(logging.INFO):
        model.fit(X, errors=errors, checkpoint=tmp_path)
    assert "Resuming" not in caplog.text
    assert_array_equal(model.nodes_, replace(model).fit(X, errors=errors).nodes_)


def test_progress_shows_a_time_estimate(capsys, monkeypatch):
    monkeypatch.setattr("armillary.progress.QUIET_SECONDS", 0)
    with dask.config.set({"armillary.progress": True}):
        arm.SOM(n_nodes=30, max_iter=5, n_passes=2).fit(X)
    shown = capsys.readouterr().err
    assert "Fitting: 100%" in shown and "Pass 2 of 2" in shown and "<00:00" in shown
