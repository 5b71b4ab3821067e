import threading

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import ThreadpoolController

import armillary as arm
from armillary.parallel.blocks import Blocks
from armillary.parallel.lazy import reader_of
from armillary.parallel.threads import one_blas_thread
from armillary.store import columns
from armillary.store.stores import read_store, write_store

VALUES = np.arange(60_000.0).reshape(20_000, 3)
LAYOUTS = {
    "memory": VALUES,
    "split columns": da.from_array(VALUES, chunks=(300, 2)),
    "empty chunks": da.from_array(VALUES, chunks=((0, 7000, 0, 13_000), 3)),
}


def check_passes(values):
    blocks = Blocks.of({"x": values, "id": np.arange(20_000)})
    in_order = blocks.reduce(lambda part: [(part.first_row, part.columns["id"])])
    assert_array_equal(np.concatenate([ids for _, ids in in_order]), np.arange(20_000))
    assert all(ids[0] == first for first, ids in in_order if len(ids))

    doubled = blocks.map(lambda part: 2 * part.columns["x"])
    for source in (doubled, doubled.keep(1), doubled.keep(10**15)):
        assert_array_equal(source.reduce(lambda k, x: k * x.sum(0), 3), 6 * VALUES.sum(0))
    longer = doubled.joined(np.concatenate, 3)
    assert longer.reduce(lambda x: (len(x),)) == longer.sizes
    assert_array_equal(np.concatenate(longer.keep(1).reduce(lambda x: [x])), 2 * VALUES)
    like = {"x": np.empty((0, 3)), "first": np.empty(0)}
    results = doubled.per_row(lambda k, x: {"x": x + k, "first": x[:, 0]}, 1, like=like)
    assert isinstance(results["x"], type(values))
    assert_array_equal(results["x"], 2 * VALUES + 1)
    assert_array_equal(results["first"], 2 * VALUES[:, 0])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pass_on_threads_sees_each_row_once_and_in_order(layout):
    check_passes(LAYOUTS[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pass_on_workers_sees_each_row_once_and_in_order(layout, client):
    check_passes(LAYOUTS[layout])


def stored(path, monkeypatch, block_rows):
    monkeypatch.setattr(columns, "BLOCK_ROWS", block_rows)
    write_store(xr.Dataset({"x": (("row", "axis"), VALUES)}), path, kind="catalogue")
    return read_store(path)["x"].data


def test_a_store_is_read_by_number_until_a_column_is_changed(tmp_path, monkeypatch):
    column = stored(tmp_path / "x.zarr", monkeypatch, 4096)
    for x, expected in [(column, VALUES), (-column, -VALUES), (column[7:], VALUES[7:])]:
        assert (reader_of(x) is None) == (x is not column)
        parts = Blocks.of({"x": x}).reduce(lambda part: [part])
        assert_array_equal(np.concatenate([part.columns["x"] for part in parts]), expected)
        assert parts[1].first_row == x.chunks[0][0]


def test_runs_of_blocks_take_fewer_tasks_and_give_the_same_bits(tmp_path, monkeypatch, client):
    monkeypatch.setattr("armillary.parallel.blocks.MIN_RUNS", 8)
    column = stored(tmp_path / "x.zarr", monkeypatch, 64)
    runs, singly = (
        Blocks.of({"x": x}).map(lambda part: np.sin(part.columns["x"])) for x in (column, +column)
    )
    expected, scheduler = singly.reduce(np.sum), client.cluster.scheduler
    before = scheduler.n_tasks
    assert runs.reduce(np.sum) == expected
    assert scheduler.n_tasks - before < len(runs.sizes) / 4
    kept = runs.keep(1)
    assert kept.reduce(np.sum) == expected
    assert_array_equal(kept.per_row(lambda x: {"x": x}, like={"x": VALUES})["x"], np.sin(VALUES))
    with dask.config.set(scheduler="threads"):
        assert runs.keep(1).reduce(np.sum) == expected


@pytest.mark.parametrize("layout", ["memory", "split columns"])
def test_blocks_are_worked_on_one_blas_thread_and_the_rest_keeps_its_own(layout):
    with one_blas_thread():
        pools = ThreadpoolController().select(user_api="blas").lib_controllers
    before = [pool.num_threads for pool in pools]

    def threads(part):
        return {"n": np.full(len(part.columns["x"]), max(pool.num_threads for pool in pools))}

    found = Blocks.of({"x": LAYOUTS[layout]}).per_row(threads, like={"n": np.empty(0)})
    assert set(np.asarray(found["n"])) == {1}
    assert [pool.num_threads for pool in pools] == before


@pytest.mark.parametrize("layout", LAYOUTS)
def test_iteration_gives_blocks_of_the_given_sizes_in_order_and_stays_a_few_ahead(layout):
    started = []

    def note(part):
        started.append(part.first_row)
        return part

    blocks = Blocks.of({"x": LAYOUTS[layout]}, (500,) * 40).map(note)
    for number, part in enumerate(blocks):
        assert_array_equal(part.columns["x"], VALUES[500 * number : 500 * (number + 1)])
        assert len(started) <= number + 8
    assert number == 39


def passes_within_a_block(layout, part):
    inner = Blocks.of({"x": LAYOUTS[layout]}).map(lambda _: threading.get_ident())
    threads = {*inner, *inner.reduce(lambda one: [one]), *inner.reduce_bulky(lambda one: [one])}
    return [threads == {threading.get_ident()}]


@pytest.mark.parametrize("layout", ["memory", "empty chunks"])
def test_a_pass_within_a_block_runs_in_that_thread(layout):
    assert all(Blocks.of({"x": VALUES}).reduce(passes_within_a_block, layout))


def test_a_model_may_call_another_estimator_for_each_block():
    rows = np.random.default_rng(0).normal(size=(100_000, 3))
    inner = arm.PCA(n_components=2).fit(rows[:500])

    class Outer(arm.Model):
        def start(self, rows, rng):
            return {"shift": np.zeros(1)}

        def sums(self, parameters, rows):
            return {"objective": np.zeros(())}

        def update(self, parameters, sums):
            return parameters

        def place(self, parameters, rows):
            return {"coordinates": inner.transform(rows.values) if len(rows) else np.empty((0, 2))}

    outer = Outer(max_iter=1).fit(rows[:500])
    scaled = (rows - outer.scaling_.center) / outer.scaling_.scale
    assert_allclose(outer.transform(rows), inner.transform(scaled), atol=1e-5)
