"""Classes stay together on the default maps: better than on ugtm's, whose scores are the bounds."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import armillary as arm

CASES = {
    "oil flow": ("classic/oil_flow.csv", {"features": "x*"}, "class", 0.96),
    "olive oils": ("classic/olive_oils.csv", {"features": "*ic"}, "area", 0.92),
    "sdss": (
        "survey/sdss_dr14_star_galaxy_qso.csv",
        {"features": ["u - g", "g - r", "r - i", "i - z", "r"]},
        "class",
        0.88,
    ),
}


@pytest.mark.parametrize("kind", [arm.SOM, arm.GTM, arm.PPS])
@pytest.mark.parametrize("case", CASES)
def test_neighbours_on_the_map_share_their_class(data, kind, case):
    file, options, label, bound = CASES[case]
    table = pd.read_csv(data / file)
    # How one map folds turns on the processor's rounding, so three are averaged.
    parts = [table, *(table.sample(frac=0.95, random_state=seed) for seed in (1, 2))]
    assert np.mean([accuracy(kind(**options), part, label) for part in parts]) > bound


def accuracy(model, table, label):
    places = np.asarray(model.fit_transform(table))
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return cross_val_score(KNeighborsClassifier(), places, table[label], cv=folds).mean()


def test_a_som_with_errors_maps_every_feature_of_the_quasars(data):
    table = pd.read_csv(data / "survey/sdss_dr5_quasars.tab.gz", sep=r"\s+")
    table = table[(table.filter(regex="^._mag") > 0).all(axis=1)]
    bands, errors = (table.filter(regex=start).to_numpy() for start in ("^._mag", "^sig_"))
    rows = np.c_[-np.diff(bands), bands[:, 3]]
    errors = np.c_[np.hypot(errors[:, 1:], errors[:, :-1]), errors[:, 3]]
    som = arm.SOM(n_nodes=400).fit(rows, errors=errors)
    residuals = rows - som.nodes_[som.predict(rows, errors=errors)]
    assert (residuals.var(0) < 0.2 * rows.var(0)).all()  # a GTM leaves as much of u − g
