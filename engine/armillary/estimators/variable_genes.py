"""`--variable-genes`: which features vary most."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from armillary.stats.moments import Floats

N_BINS = 20


def highest(scores: Floats, among: NDArray[np.bool_], count: int) -> NDArray[np.bool_]:
    """Return a mask of the `count` features with the highest scores, of those in `among`."""
    order = np.argsort(np.where(among, -scores, np.nan), kind="stable")  # NaN comes last
    return among & np.isin(np.arange(len(scores)), order[:count])


@np.errstate(all="ignore")
def normalized_dispersions(means: Floats, variances: Floats, among: NDArray[np.bool_]) -> Any:
    """Score genes by their variance over their mean, against the genes of similar mean.

    The variance of counts grows with their mean, so it would mostly pick the abundant genes. This
    is the method of Satija et al. (2015), Nature Biotechnology 33, 495, and scanpy's default.
    """
    dispersions = pd.Series(np.log(np.where(among & (variances > 0), variances / means, np.nan)))
    bins = pd.cut(np.where(among, np.log1p(means), np.nan), N_BINS, labels=False)
    peers = dispersions.groupby(bins)
    scores = (dispersions - peers.transform("mean")) / peers.transform("std")
    return scores.mask(dispersions.notna() & (peers.transform("count") == 1), 1).to_numpy()
