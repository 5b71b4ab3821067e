import dask
import dask.array as da
import numpy as np
import pytest

from armillary.parallel.graphs import block_tasks, zip_columns
from armillary.parallel.lazy import even_chunks, lazy_column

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
def test_tasks_give_every_block_once_and_in_order(kind, client):
    blocks = zip_columns(lambda _, block: block["x"], {"x": COLUMNS[kind]}, SIZES)
    assert np.concatenate(dask.compute(*block_tasks(blocks))).tolist() == list(range(1001))


def test_a_block_is_one_task_with_all_that_only_it_needs():
    pairs = NUMBERS.map_blocks(np.outer, [1, 1], new_axis=1, chunks=(SIZES, 2), dtype=int)
    tasks = block_tasks(zip_columns(lambda _, block: block, {"pairs": pairs + SHIFT}, SIZES))
    assert len(tasks[0].dask) == len(SIZES) + len(SHIFT.dask)
