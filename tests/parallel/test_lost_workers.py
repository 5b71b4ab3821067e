"""Whatever happens to the workers, a fit gives the bits that it gives on threads."""

import gc
import os
import random
import signal

import psutil
import pytest
from distributed import WorkerPlugin
from numpy.testing import assert_array_equal

from armillary.parallel.blocks import LazyBlocks
from armillary.parallel.clusters import connect
from processes import IS_LONG, after_each_pass, until
from surveys import long_catalogue, patient_som


@pytest.fixture(scope="module")
def sky(tmp_path_factory):
    return long_catalogue(tmp_path_factory.mktemp("sky") / "sky.zarr").chunk(row=6_000)


@pytest.fixture(scope="module")
def undisturbed(sky):
    return patient_som().fit(sky).nodes_


@pytest.fixture(scope="module")
def workers(undisturbed):
    with connect(1) as client:
        yield client


@pytest.mark.parametrize("seed", range(10 if IS_LONG else 1))
def test_a_worker_killed_in_the_middle_of_a_pass(workers, sky, undisturbed, seed):
    draw = random.Random(seed).randint
    last_pass, last_task = draw(1, 4), draw(1, 12)

    class Doom(WorkerPlugin):
        tasks_left = last_task

        def transition(self, key, start, finish, **_):
            self.tasks_left -= finish == "memory"
            if not self.tasks_left:
                os.kill(os.getpid(), signal.SIGKILL)

    def doom(number):
        if number == last_pass:
            workers.run(lambda dask_worker: dask_worker.plugins.update(doom=Doom()))

    before = set(workers.run(os.getpid).values())
    with after_each_pass(doom):
        assert_array_equal(patient_som().fit(sky).nodes_, undisturbed)
    assert not before & set(workers.run(os.getpid).values())


def test_200_passes_leave_the_scheduler_and_the_worker_level(workers, sky):
    def footprint():
        gc.collect()
        return psutil.Process().memory_info().rss, len(gc.get_objects())

    scheduler, seen = workers.cluster.scheduler, {}

    def measure(number):
        if number in (50, 200):
            (worker,) = workers.run(footprint).values()
            seen[number] = (*footprint(), *worker, len(scheduler.tasks))

    with after_each_pass(measure):
        patient_som(max_iter=200).fit(sky.chunk(row=40_000))
    assert seen[200] == pytest.approx(seen[50], rel=0.05)
    until(lambda: not scheduler.tasks)


def test_a_worker_that_joins_late_takes_part(workers, sky, undisturbed, monkeypatch):
    # Kept blocks as small as these would not be worth moving.
    monkeypatch.setattr(LazyBlocks, "keep", lambda blocks, *_: blocks)

    def join(number):
        if number == 1:
            workers.cluster.scale(2)
            workers.wait_for_workers(2)

    with after_each_pass(join):
        assert_array_equal(patient_som().fit(sky).nodes_, undisturbed)
    assert all(workers.run(lambda dask_worker: dask_worker.state.executed_count).values())
