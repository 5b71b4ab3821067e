"""A default fit reads its table once, and scores the map on the pool that the scan has drawn."""

from collections import Counter

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import armillary as arm
from armillary.estimators import base, pool
from armillary.store.arrays import StoredArray
from command_line import type_in
from sheets import sheet

ROWS = sheet(12_000)[0]
ROWS = ROWS[ROWS[:, 0].argsort()]
FRAME = pd.DataFrame(ROWS).add_prefix("c")


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    """So that these few rows take the stages that millions do."""
    monkeypatch.setattr(base, "MIN_SAMPLE_ROWS", 1000)
    monkeypatch.setattr(pool, "MAX_POOL_ROWS", 6000)
    monkeypatch.setattr(pool, "MIN_BLOCK_ROWS", 1000)


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """Counts how often each chunk of the store `sky.zarr` is read."""
    monkeypatch.chdir(tmp_path)
    arm.ingest(FRAME, "sky.zarr")
    counts, read = Counter(), StoredArray._chunk

    def counting(array, number):
        counts[array.key, number] += array.group.endswith("sky.zarr")
        return read(array, number)

    monkeypatch.setattr(StoredArray, "_chunk", counting)
    return counts


@pytest.mark.parametrize("model", ["embedding", "som", "gtm", "pps"])
def test_map_reads_the_catalogue_twice_and_equals_fit_then_project(model, reads):
    options = "sky.zarr --features 'c*' --nodes 16 --max-iter 3"
    type_in(f"fit {model} {options} -o model.zarr")
    assert reads["c0", 0] == max(reads.values()) == 1
    type_in("project model.zarr sky.zarr -o steps.zarr")
    assert max(reads.values()) == 2
    reads.clear()
    type_in(f"map {options} --model {model} -o once.zarr")
    assert max(reads.values()) == 2
    assert_array_equal(*(arm.open(name)["coordinates"] for name in ("once.zarr", "steps.zarr")))
    assert_array_equal(*(arm.load(name).hits_ for name in ("once.zarr", "model.zarr")))


@pytest.mark.parametrize("kind", [arm.SOM, arm.NeighborEmbedding])
def test_hits_and_errors_are_estimated_from_the_pool_unless_passes_are_asked_for(kind):
    weights = np.linspace(0, 2, len(ROWS))
    for n_passes, tolerance in (None, 0.15), (0, 1e-5):
        model = kind(n_nodes=9, n_passes=n_passes).fit(ROWS, sample_weight=weights)
        assert_allclose(model.hits_.sum(), weights.sum())
        assert_allclose(model.hits_, np.bincount(model.predict(ROWS), weights), tolerance)
        error = -model.score(ROWS, sample_weight=weights)
        assert_allclose(model.quantization_error_, error, tolerance / 5)


def test_the_pool_depends_on_neither_the_workers_nor_the_chunks(cluster):
    from distributed import Client

    rows = da.from_array(ROWS, (250, -1))
    with dask.config.set(num_workers=1):
        alone = arm.SOM(n_nodes=9).fit(rows)
    with Client(cluster):
        assert_array_equal(arm.SOM(n_nodes=9).fit(rows).nodes_, alone.nodes_)
    n_pooled = alone.history_.rows.iloc[-1]
    assert n_pooled == arm.SOM(n_nodes=9).fit(ROWS).history_.rows.iloc[-1]
    assert n_pooled == pytest.approx(6000, abs=200)


def test_a_pool_whose_weight_lies_in_few_rows_gives_way_to_full_passes():
    weights = np.where(np.arange(len(ROWS)) % 50, 1.0, 1000)
    model = arm.SOM(n_nodes=9).fit(ROWS, sample_weight=weights)
    assert model.history_.rows.tolist()[-3:] == [1000, 12_000, 12_000]


def test_the_pool_has_only_the_selected_rows_and_the_features_that_are_kept():
    rows, selected = np.c_[np.ones(5000), ROWS[:5000]], np.arange(5000) % 3 > 0
    table = xr.Dataset({"X": (("row", "column"), rows), "good": ("row", selected)})
    model = arm.SOM(n_nodes=9, features="X", where="good").fit(table)
    assert len(model.features_) == ROWS.shape[1]
    assert_array_equal(model.hits_, np.bincount(model.predict(table)[selected]))
