"""Completeness and purity, against scikit-learn's recall and precision."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import precision_score, recall_score

import armillary as arm

rng = np.random.default_rng(0)
KIND = rng.choice(["a", "b", "c", ""], 800)
ROWS = pd.DataFrame(rng.normal(size=(800, 3)) + 2 * (KIND[:, None] == [*"abc"]), columns=[*"xyz"])
ROWS = ROWS.assign(kind=KIND, w=rng.uniform(1, 3, 800), field=rng.choice(["north", "south"], 800))


@pytest.fixture(scope="module")
def labelled():
    model = arm.PPSClassifier(features=[*"xyz"], weights="w", folds=2, n_nodes=16, max_iter=4)
    return model.fit_project(ROWS, "kind").chunk(row=300)


def expected(is_selected, name, among=True):
    rows = (KIND != "") & among
    pair = KIND[rows] == name, np.asarray(is_selected)[rows]
    return [score(*pair, sample_weight=ROWS.w[rows]) for score in (recall_score, precision_score)]


def test_against_the_threshold(labelled):
    table = arm.completeness_and_purity(labelled, where="y < 1").set_index(["class", "threshold"])
    for name, threshold in ("a", 0), ("b", 0.5), ("c", 0.83):
        is_selected = labelled["probabilities"].sel(candidate=name) >= threshold
        found = table.loc[(name, threshold), ["completeness", "purity"]]
        assert_allclose(found, expected(is_selected, name, ROWS.y < 1))


def test_against_numbers_and_text(labelled):
    table = arm.completeness_and_purity(labelled, "x", bins=3)
    assert table.members.sum() == pytest.approx(ROWS.w[KIND != ""].sum())
    for line in table.query("`class` == 'a'").itertuples():
        among = ROWS.x.between(line.low, line.high, "both" if line.Index == 2 else "left")
        assert among[KIND != ""].mean() == pytest.approx(1 / 3, abs=0.01)
        assert_allclose(line[-2:], expected(labelled["predicted"] == "a", "a", among))
    table = arm.completeness_and_purity(labelled, "field", threshold=0.7)
    is_selected = labelled["probabilities"].sel(candidate="c") >= 0.7
    assert table.iloc[-1, :2].tolist() == ["c", "south"]
    assert_allclose([*table.iloc[-1, -2:]], expected(is_selected, "c", ROWS.field == "south"))


def test_a_few_whole_numbers_get_a_bin_each(labelled):
    table = arm.completeness_and_purity(labelled, "where(x > 1, 3, where(x > 0, 2, 1))").query(
        "`class` == 'a'"
    )
    assert table["low"].tolist() == table["median"].tolist() == [1, 2, 3]
    assert table.members.iloc[-1] == pytest.approx(ROWS.w[(KIND == "a") & (ROWS.x > 1)].sum())


def test_results_in_sample_are_refused():
    model = arm.PPSClassifier(features=[*"xyz"], n_nodes=16, max_iter=2)
    with pytest.raises(arm.ArmillaryError, match="no out-of-fold results"):
        arm.completeness_and_purity(model.fit_project(ROWS, "kind"))
