import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from armillary.fitting.blocks import Blocks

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
