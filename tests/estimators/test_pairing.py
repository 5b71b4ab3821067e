"""Inputs that are paired row by row must not contradict each other's index or ids."""

import anndata
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import armillary as arm

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(60, 3)), columns=list("abc"))
ERRORS = pd.DataFrame(RNG.uniform(0.1, 1, (60, 3)), columns=list("abc"))
NAMES = pd.Index([f"cell{number}" for number in range(60)])
ORDER = RNG.permutation(60)


@pytest.fixture(scope="module")
def gtm():
    return arm.GTM(grid=(4, 4), max_iter=2).fit(FRAME)


CALLS = {
    "errors": lambda gtm, X, other: gtm.transform(X, errors=other),
    "project": lambda gtm, X, other: gtm.project(X, errors=other),
    "limits": lambda gtm, X, other: gtm.transform(X, limits=0 * other),
    "weights": lambda gtm, X, other: gtm.describe(X, other["a"]),
    "score": lambda gtm, X, other: gtm.score(X, sample_weight=other["a"]),
    "labels": lambda gtm, X, other: arm.PPSClassifier(max_iter=1).fit(X, other["a"] > 0.5),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_index_in_another_order_is_refused(gtm, call):
    for index in FRAME.index, NAMES:
        X, other = FRAME.set_axis(index), ERRORS.set_axis(index)
        for pair in (X, other.iloc[ORDER]), (X.iloc[ORDER], other), (X[:30], other[30:]):
            with pytest.raises(arm.ArmillaryError, match="in another order"):
                call(gtm, *pair)
    call(gtm, X.iloc[ORDER], other.iloc[ORDER])
    call(gtm, X.to_numpy()[ORDER], other.iloc[ORDER])


def test_an_index_is_checked_against_the_ids_of_a_catalogue():
    cells = anndata.AnnData(FRAME.to_numpy(), pd.DataFrame(index=NAMES))
    catalogue = arm.open(FRAME.assign(name=NAMES))
    for X, features, index in (cells, "X", NAMES), (catalogue, list("abc"), NAMES.rename("name")):
        model, weights = arm.GTM(features=features), ERRORS["a"].set_axis(index)
        model.describe(X, weights)
        with pytest.raises(arm.ArmillaryError, match="position 0 it has cell59, not cell0"):
            model.describe(X, weights[::-1])


def test_labelled_errors_are_matched_to_the_columns_by_name(gtm):
    line = ERRORS.iloc[0]
    assert_array_equal(
        gtm.transform(FRAME, errors=line[::-1]), gtm.transform(FRAME, errors=line.to_numpy())
    )
    reversed_columns = xr.DataArray(ERRORS[list("cba")], dims=("row", "band"))
    assert_array_equal(
        gtm.transform(FRAME, errors=reversed_columns.T), gtm.transform(FRAME, errors=ERRORS)
    )


def test_crosstab_refuses_projections_of_other_rows(gtm):
    renamed = {"a": "x", "b": "y", "c": "z"}
    with_ids = FRAME.assign(id=2**60 + np.arange(60))
    pairs = {
        "'id'": (with_ids, with_ids.assign(id=with_ids["id"] + 1)),
        "'index'": (FRAME.set_axis(NAMES), FRAME.set_axis(NAMES[::-1])),
        "'a'": (FRAME, FRAME.iloc[ORDER].reset_index(drop=True)),
    }
    for column, frames in pairs.items():
        with pytest.raises(arm.ArmillaryError, match=f"differ in {column}"):
            arm.crosstab(*map(gtm.project, frames))
    shuffled = gtm.project(FRAME.iloc[ORDER].rename(columns=renamed), columns=renamed)
    with pytest.raises(arm.ArmillaryError, match="differ in 'index'"):
        arm.crosstab(gtm.project(FRAME), shuffled)
    measured_again = gtm.project(with_ids.assign(a=FRAME["a"] + 0.1))
    assert arm.crosstab(gtm.project(with_ids), measured_again)["weight"].sum() == 60


def test_crosstab_refuses_a_reordered_store(gtm, tmp_path):
    catalogue = arm.ingest(FRAME.assign(id=np.arange(60)), tmp_path / "rows.zarr")
    arm.write_projection(gtm.project(catalogue), tmp_path / "placed.zarr")
    placed = arm.open(tmp_path / "placed.zarr")
    assert arm.crosstab(placed, tmp_path / "placed.zarr")["weight"].sum() == 60
    with pytest.raises(arm.ArmillaryError, match="differ in 'id'"):
        arm.crosstab(placed, placed.isel(row=slice(None, None, -1)))


def test_export_checks_a_frames_index_against_the_names_of_an_anndata(gtm):
    for index in FRAME.index, NAMES:
        frame = FRAME.set_axis(index)
        cells = anndata.AnnData(frame.to_numpy(), pd.DataFrame(index=index.astype(str)))
        with pytest.raises(arm.ArmillaryError, match="in another order"):
            arm.export(gtm.project(frame.iloc[ORDER]), cells)
        arm.export(gtm.project(frame), cells)
        assert_array_equal(cells.obs["map_node"], gtm.predict(frame))


def test_the_indexes_of_dask_frames_must_agree_too(gtm):
    X, weights = FRAME.set_axis(NAMES), ERRORS["a"].set_axis(NAMES)
    lazy, expected = dd.from_pandas(X, 3, sort=False), gtm.score(X, sample_weight=weights)
    shuffled = dd.from_pandas(weights.iloc[ORDER], 2, sort=False)
    for rows, other in (lazy, shuffled), (X, shuffled), (lazy, weights.iloc[ORDER]):
        with pytest.raises(arm.ArmillaryError, match="in another order"):
            gtm.score(rows, sample_weight=other)
    same = dd.from_pandas(weights, 2, sort=False)
    for rows, other in (lazy, same), (lazy, weights), (lazy.reset_index(drop=True), ERRORS["a"]):
        assert gtm.score(rows, sample_weight=other) == pytest.approx(expected)
