"""A user's own model: the manual's example, and the mistakes that one can make."""

import importlib.util
import logging
import site
import sys

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster as peer
from sklearn.datasets import make_blobs

import armillary as arm
from armillary.estimators import checkpoint
from processes import ROOT, after_each_pass

EXAMPLE = ROOT / "docs/examples/new_model.py"
X = make_blobs(900, 4, centers=3, random_state=0)[0]


@pytest.fixture
def KMeans(monkeypatch):
    """The example's class, imported for one test."""
    spec = importlib.util.spec_from_file_location("new_model", EXAMPLE)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "new_model", module)
    spec.loader.exec_module(module)
    return module.KMeans


def test_the_example_is_k_means(KMeans):
    weights = np.arange(len(X)) % 3 + 1.0
    ours = KMeans(n_clusters=3, scale="none", tol=1e-12).fit(X, sample_weight=weights)
    centres = ours.scaling_.restore(ours.parameters_["centres"])
    theirs = peer.KMeans(3, init=centres, tol=0).fit(X, sample_weight=weights)
    assert_allclose(centres, theirs.cluster_centers_, atol=1e-5)
    placed = ours.project(np.vstack([X, np.full(4, np.nan)]))
    assert_array_equal(placed["centre"], [*theirs.labels_, -1])
    assert np.isnan(placed["coordinates"][-1]).all()


def test_a_fit_on_workers_resumes_to_the_same_bits(KMeans, client, tmp_path, monkeypatch, caplog):
    def interrupt(number):
        if number == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("armillary.estimators.base.MIN_SAMPLE_ROWS", 100)
    monkeypatch.setattr(checkpoint, "MAX_SHARE_OF_TIME", np.inf)
    model, rows = KMeans(algorithm="batch", max_iter=4, tol=0), da.from_array(X, (300, -1))
    with pytest.raises(arm.ArmillaryError, match="workers cannot import new_model"):
        model.fit(rows)
    client.run(site.addsitedir, str(EXAMPLE.parent))
    with after_each_pass(interrupt), pytest.raises(KeyboardInterrupt):
        model.fit(rows, checkpoint=tmp_path)
    with caplog.at_level(logging.INFO):
        resumed = model.fit(rows, checkpoint=tmp_path).parameters_
        assert "Resuming after step 2" in caplog.text
        assert_array_equal(resumed["centres"], model.fit(rows).parameters_["centres"])
        model.save(tmp_path / "model.zarr")
        assert type(arm.load(tmp_path / "model.zarr")) is KMeans


def test_an_edited_model_starts_anew(KMeans, tmp_path, caplog):
    KMeans(max_iter=2).fit(X, checkpoint=tmp_path)
    KMeans.update = lambda self, parameters, sums: parameters
    with caplog.at_level(logging.INFO):
        edited = KMeans(max_iter=2).fit(X, checkpoint=tmp_path)
    assert "Resuming" not in caplog.text
    assert not edited.history_.movement.any()


def test_a_namesake_of_ours_stays_apart(KMeans, tmp_path):
    mine = sys.modules["new_model"].PCA = type("PCA", (KMeans,), {"__module__": "new_model"})
    mine(max_iter=1).fit(X).save(tmp_path / "mine.zarr")
    arm.PCA().fit(X).save(tmp_path / "ours.zarr")
    assert type(arm.load(tmp_path / "mine.zarr")) is mine
    assert type(arm.load(tmp_path / "ours.zarr")) is arm.PCA


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("sums", {"objective": np.nan}, "Allow for missing values"),
        ("sums", {"total": 1}, 'one "objective"'),
        ("update", {"centers": 1}, "every parameter"),
        ("place", {"coordinates": [1.0]}, r"gave coordinates \(1,\)"),
    ],
)
def test_mistakes_are_named(KMeans, method, result, message):
    setattr(KMeans, method, lambda *_: result)
    with pytest.raises(arm.ArmillaryError, match=message):
        KMeans(max_iter=1).fit_transform(X)


def test_what_it_cannot_use_or_save_is_refused(KMeans):
    with pytest.raises(arm.ArmillaryError, match="cannot use measurement errors"):
        KMeans().fit(X, errors=np.ones_like(X))
    with pytest.raises(arm.ArmillaryError, match="could not be saved"):
        KMeans(n_clusters=len).fit(X)
