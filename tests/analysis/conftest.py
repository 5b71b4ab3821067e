import numpy as np
import pandas as pd
import pytest

import armillary as arm


@pytest.fixture(scope="session")
def frame():
    """A sheet in three features, with a value that follows it. The first rows hold nothing."""
    rng = np.random.default_rng(0)
    a, b = rng.uniform(size=(2, 6000))
    frame = pd.DataFrame({"a": a, "b": b, "c": a * b + rng.normal(0, 0.02, len(a))})
    frame["z"] = 2 * a + rng.normal(0, 0.05, len(a))
    frame["w"] = rng.integers(0, 4, len(a)) / 2
    frame["kind"] = np.where(a + rng.normal(0, 0.05, len(a)) > 0.5, "high", "low")
    frame["field"] = rng.choice(["north", "south", ""], len(a))
    frame["source_id"] = 2**60 + np.arange(len(a))
    frame.loc[:4, ["a", "b", "c"]] = np.nan
    return frame


@pytest.fixture(scope="session")
def som(frame):
    return arm.SOM(features=["a", "b", "c"], grid=(8, 8)).fit(frame)


@pytest.fixture(scope="session")
def gtm(frame):
    return arm.GTM(features=["a", "b", "c"], grid=(6, 6), max_iter=8).fit(frame)


@pytest.fixture(scope="session")
def placed(frame, som):
    return som.project(frame.to_xarray().rename(index="row").drop_vars("row").chunk(row=1700))


@pytest.fixture(scope="session")
def rows(frame, placed):
    """The placed rows with their nodes."""
    return frame.assign(node=placed["node"].values).query("node >= 0")
