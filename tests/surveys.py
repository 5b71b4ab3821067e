"""A catalogue and a fit with many full passes, for the tests that disturb one."""

import numpy as np
import pandas as pd

import armillary as arm


def long_catalogue(path):
    """Longer than a fit's sample, so that each pass reads its blocks and is logged."""
    rows = np.random.default_rng(0).normal(size=(120_000, 3)).cumsum(axis=1)
    return arm.ingest(pd.DataFrame(rows, columns=["a", "b", "c"]), path)


def patient_som(max_iter=6):
    return arm.SOM(grid=(6, 8), features="*", algorithm="batch", max_iter=max_iter, tol=0)
