import weakref

import dask
import dask.array as da
import numpy as np
import pytest

from armillary.catalogue.columns import even_chunks, lazy_column, per_block
from armillary.catalogue.ordered import in_runs

SIZES = even_chunks(1001, 10)
NUMBERS = lazy_column(np.arange, SIZES, np.empty(0, int), "numbers")
SHIFT = da.from_delayed(dask.delayed(np.int64)(5), (), np.int64)
COLUMNS = {
    "stored": NUMBERS,
    "computed": (NUMBERS[:, None] * np.ones(3) + SHIFT).max(axis=1) - SHIFT,
    "in other chunks": da.arange(1001, chunks=77),
    "in memory": np.arange(1001),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_runs_hold_every_block_once_and_in_order(kind, client):
    def listed(number, run):
        return number, [value for block in run for value in block.tolist()]

    blocks = per_block(lambda _, block: block["x"], {"x": COLUMNS[kind]}, SIZES)
    found = dask.compute(*in_runs(listed, blocks, 8))
    assert found == tuple((n, list(range(80 * n, min(80 * n + 80, 1001)))) for n in range(13))


def test_a_run_is_one_task_whose_memory_does_not_grow_with_its_length():
    alive = weakref.WeakValueDictionary()

    def make(first_row, block):
        made = alive[first_row] = block["pairs"].copy()
        return made

    def most_alive(number, run):
        return max(len(alive) for _ in run)

    pairs = NUMBERS.map_blocks(np.outer, [1, 1], new_axis=1, chunks=(SIZES, 2), dtype=int)
    with dask.config.set(scheduler="synchronous"):
        tasks = in_runs(most_alive, per_block(make, {"pairs": pairs + SHIFT}, SIZES), 8)
        assert dask.compute(*tasks) == (1,) * 13
    assert len(tasks[0].dask) == 13 + len(SHIFT.dask)
