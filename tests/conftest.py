import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.register_profile("long", max_examples=2000, deadline=None)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
gc.set_threshold(50_000)


def pytest_collection_finish():
    """Spare the garbage collector its searches of all the libraries and tests."""
    gc.freeze()


@pytest.fixture(scope="session")
def require():
    """Skip a test for want of something, except in CI, where all must be present."""

    def check(present, what):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
        return present

    return check


@pytest.fixture(scope="session")
def data(require):
    """The folder of public catalogues."""
    return Path(require(os.environ.get("ARMILLARY_DATA"), "public data in $ARMILLARY_DATA"))


@pytest.fixture(scope="session")
def cluster():
    from distributed import LocalCluster

    no_pages = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", scheduler_kwargs=no_pages
    ) as workers:
        yield workers


@pytest.fixture
def client(cluster):
    """Two worker processes, as the current Dask client."""
    from distributed import Client

    with Client(cluster) as connection:
        yield connection
