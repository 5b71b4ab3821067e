"""A model's features, read from tables other than its own."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from armillary.errors import ArmillaryError
from armillary.estimators import new_data
from armillary.estimators.inputs import accept
from surveying import catalogue, joined, reread, surveyed

RANDOM = np.random.default_rng(0)
THEIR_NAMES = {"mag_g": "G_g", "mag_r": "G_r", "err_g": "E_g", "err_r": "E_r", "flux": "F"}
THEIR_RULES = ["mag_*=G_*", "err_*=E_*", "flux=F"]


@pytest.fixture
def sky():
    rng = np.random.default_rng(0)
    r = rng.normal(23, 1, 400)
    sky = catalogue(
        mag_g=np.append([99] * 10, r[10:] + rng.normal(0.5, 0.3, 390)),
        mag_r=r,
        err_g=np.append([26.5] * 10, [0.1] * 390),
        err_r=np.full(400, 0.05),
        flux=rng.normal(3, 2, 400),
    )
    sky["flux"].attrs["units"], sky["mag_r"].attrs["units"] = "uJy", "mag"
    return sky


@pytest.fixture
def fitted(sky):
    return surveyed(
        sky,
        features=["mag_g - mag_r", "mag_r", "flux"],
        errors="mag_*=err_*",
        undetected="mag_g=99",
        limit="mag_g>err_g",
        transforms="flux=asinh",
        where="mag_r < 24",
    )


def assert_same(block, expected):
    for part in "values", "errors", "limits", "weights":
        assert_allclose(getattr(block, part), getattr(expected, part), rtol=1e-12)


def test_every_row_is_read_and_those_outside_the_selection_weigh_nothing(sky, fitted):
    block = reread(sky, fitted)
    assert_array_equal(block.weights, sky.mag_r < 24)
    assert_array_equal(
        fitted.scaling.apply(block[block.weights > 0]).values, joined(fitted.blocks).values
    )


def test_the_selection_can_be_replaced_but_the_features_cannot(sky, fitted):
    assert_array_equal(reread(sky, fitted, where="err_g > 1").weights, sky.err_g > 1)
    with pytest.raises(ArmillaryError, match="cannot change transforms"):
        reread(sky, fitted, transforms="log")


def test_rows_do_not_depend_on_their_company_or_the_order_of_columns(sky, fitted):
    few = sky[list(sky)[::-1]].isel(row=slice(8, 12))
    assert_same(reread(few, fitted), reread(sky, fitted)[8:12])


@pytest.mark.parametrize("columns", [THEIR_NAMES, THEIR_RULES])
def test_another_surveys_names(sky, fitted, columns):
    assert_same(reread(sky.rename(THEIR_NAMES), fitted, columns=columns), reread(sky, fitted))


def test_names_may_be_swapped(sky, fitted):
    swap = {"mag_g": "mag_r", "mag_r": "mag_g", "err_g": "err_r", "err_r": "err_g"}
    assert_same(reread(sky.rename(swap), fitted, columns=swap), reread(sky, fitted))


def test_another_surveys_sentinels_errors_and_limits(sky, fitted):
    other = catalogue(
        G=sky.mag_g.where(sky.mag_g != 99, -999),
        R=sky.mag_r,
        flux=sky.flux,
        IVAR_G=np.full(400, 100),
        IVAR_R=np.full(400, 400),
    )
    columns = {"mag_g": "G", "mag_r": "R"}
    with pytest.raises(ArmillaryError, match=r"G in .* holds -999 in 10 rows"):
        reread(other, fitted, columns=columns)
    block = reread(
        other, fitted, columns=columns, ivar="?=IVAR_?", undetected="G=-999", limit="G>26.5"
    )
    expected = reread(sky, fitted)
    assert_same(block[10:], expected[10:])
    assert_array_equal(block.values, expected.values)
    assert_array_equal(block.limits, expected.limits)


def test_the_models_code_may_mean_something_else_here(sky, fitted):
    assert np.isnan(reread(sky, fitted, missing="mag_g=99").values[:10, 0]).all()
    with pytest.raises(ArmillaryError, match="undetected values but no limits"):
        reread(sky.drop_vars("err_g"), fitted)


def test_lacking_errors_are_those_of_the_fit(sky, fitted, caplog):
    assert_same(reread(sky.drop_vars("err_r"), fitted), reread(sky, fitted))
    assert "lacks err_r" in caplog.text


def test_an_absent_band_must_be_declared_and_is_then_missing(sky, fitted):
    shallow = sky.drop_vars(["mag_g", "err_g"])
    with pytest.raises(ArmillaryError, match=r"no column mag_g.*columns=.mag_g=NAME.*absent="):
        reread(shallow, fitted)
    block = reread(shallow, fitted, absent="mag_g")
    assert np.isnan(block.values[:, 0]).all()
    assert_array_equal(block.values[:, 1:], reread(sky, fitted).values[:, 1:])
    assert reread(sky, fitted, absent="mag_*").weights is None
    with pytest.raises(ArmillaryError, match="leaves none"):
        reread(sky, fitted, absent="*")
    with pytest.raises(ArmillaryError, match="model has no column G"):
        reread(sky, fitted, columns="G=mag_g")


def test_unused_flags_stop_a_projection_too(sky, fitted):
    with pytest.raises(ArmillaryError, match="flags some values of flux"):
        reread(sky.assign(l_flux=("row", ["<"] + [""] * 399)), fitted)


@pytest.mark.parametrize(
    ("column", "unit", "differs"),
    [
        ("flux", "mJy", True),
        ("flux", "mag", True),
        ("mag_r", "nanomaggy", True),
        ("flux", "counts per pixel", False),
        ("mag_r", "Jy", True),
        ("flux", "1e-6 Jy", False),
        ("flux", "", False),
        ("mag_r", "mag(AB)", False),
        ("mag_r", "ABmag", False),
    ],
)
def test_units_that_plainly_differ_stop(sky, fitted, column, unit, differs):
    sky[column].attrs["units"] = unit
    assert len(reread(sky, fitted, force=True)) == 400
    if differs:
        with pytest.raises(ArmillaryError, match=f"{column} in .* is in {unit}, but"):
            reread(sky, fitted)
    else:
        assert len(reread(sky, fitted)) == 400


@pytest.mark.parametrize("factor", [1e-6, 1e-3, 1e3])
def test_ranges_that_plainly_differ_stop_until_converted(sky, fitted, factor):
    other = sky.assign(flux=sky.flux * factor).chunk(row=150)
    with pytest.raises(ArmillaryError, match=r"flux in .* gives values near.*force=True"):
        reread(other, fitted)
    assert_same(reread(other, fitted, columns=f"flux=flux / {factor}"), reread(sky, fitted))


def test_expressions_convert_whole_families_of_columns_with_their_errors(sky, caplog):
    sky = sky.isel(row=slice(10, None))
    fitted = surveyed(sky, features="mag_*", errors="mag_*=err_*")
    other = catalogue()
    for band in "gr":
        other[f"F_{band}"] = 10 ** (-0.4 * sky[f"mag_{band}"])
        other[f"E_{band}"] = other[f"F_{band}"] * sky[f"err_{band}"] * 0.4 * np.log(10)
    columns = "mag_*=-2.5 * log10(F_*)"
    block, expected = reread(other, fitted, columns=columns, errors="F_*=E_*"), reread(sky, fitted)
    assert_allclose([block.values, block.errors], [expected.values, expected.errors])
    assert not caplog.text
    assert reread(other, fitted, columns=columns).errors is None
    assert 'Pass errors="F_g=COLUMN"' in caplog.text


def test_fluxes_are_not_magnitudes_but_a_deeper_survey_is_welcome(sky, fitted):
    with pytest.raises(ArmillaryError, match="model's mag_r ran from"):
        reread(sky.assign(mag_r=("row", 10 ** (0.4 * (23.9 - sky.mag_r.values)))), fitted)
    assert len(reread(sky.assign(mag_r=sky.mag_r + 2.5, flux=sky.flux / 10), fitted)) == 400


def test_a_sentinel_that_the_first_look_misses_stops_its_block(monkeypatch):
    monkeypatch.setattr(new_data, "PILOT_VALUES", 400)
    sky = catalogue(m=RANDOM.normal(23, 1, 5000))
    fitted = surveyed(sky, features="m")
    sky["m"][200] = 99
    blocks = new_data.read(accept(sky.chunk(row=500)), fitted.features)
    with pytest.raises(ArmillaryError, match="holds 99 in at least 1 row"):
        joined(blocks)


@pytest.mark.parametrize("wrap", [sparse.csr_array, lambda X: AnnData(sparse.csr_matrix(X))])
def test_a_long_sparse_table_is_checked_in_places(monkeypatch, wrap):
    monkeypatch.setattr(new_data, "PILOT_VALUES", 400)
    X = RANDOM.poisson(0.5, (3000, 4)).astype(float)
    assert_array_equal(reread(wrap(X), surveyed(X)).values, X)
    with pytest.raises(ArmillaryError, match="holds -99 in at least"):
        new_data.read(accept(wrap(np.where(X == 2, -99, X))), surveyed(X).features)


@pytest.mark.parametrize("row", [0, 200])  # where the first look falls, and where it does not
@pytest.mark.parametrize("bad", [np.inf, -99])
def test_every_array_is_checked_although_their_plan_is_kept(monkeypatch, row, bad):
    monkeypatch.setattr(new_data, "PILOT_VALUES", 400)
    X = RANDOM.normal(size=(5000, 3))
    fitted = surveyed(X)
    for same in X.astype(np.float32), X, np.asfortranarray(X), X[:10]:
        assert_array_equal(reread(same, fitted).values, same)
    with pytest.raises(ArmillaryError, match="X has 2 features"):
        reread(X[:, :2], fitted)
    X[row, 1] = bad
    with pytest.raises(ArmillaryError, match=f"x1 in X holds {bad} in at least 1 row"):
        reread(X, fitted)
    with pytest.raises(ArmillaryError, match=f"x1 in X holds {bad} in 1 row"):
        reread(X[:201], fitted)
    assert np.isnan(reread(X, surveyed(X, missing=f"x1={bad}")).values[row, 1])


def test_lazy_arrays_and_the_fits_own_catalogue_are_not_read_early(sky):
    def refuse(*_, **__):
        raise AssertionError("computed")

    for table, names in (sky.chunk(row=100), ["mag_r"]), (da.random.normal(size=(50, 2)), None):
        features = surveyed(table, features=names).features
        with dask.config.set(scheduler=refuse):
            blocks = new_data.read(accept(table), features)
        assert len(joined(blocks)) == accept(table).n_rows


def test_arrays_go_by_position_and_frames_by_name():
    X = RANDOM.normal(size=(50, 3))
    frame = pd.DataFrame(X, columns=list("abc"))
    assert_array_equal(reread(frame, surveyed(X)).values, X)
    assert_array_equal(reread(X, surveyed(frame)).values, X)
    assert_array_equal(reread(frame[list("cab")], surveyed(frame)).values, X)
    assert_array_equal(reread(X, surveyed(frame, features=["c", "a"])).values, X[:, [2, 0]])
    assert_array_equal(reread(X * 1e6, surveyed(frame)).values, X * 1e6)
    with pytest.raises(ValueError, match=r"X has 2 features, but \w+ is expecting 3 features"):
        reread(X[:, :2], surveyed(X))
    with pytest.raises(ArmillaryError, match="holds inf"):
        reread(np.array([[0, np.inf, 0]]), surveyed(X))


def test_an_array_of_feature_values_is_valid_input(sky, fitted):
    values = reread(sky, fitted).values
    block = reread(fitted.features.untransform(values), fitted)
    assert_allclose(block.values, values)
    assert block.errors is block.limits is block.weights is None


def test_error_arrays_belong_to_one_call():
    X = RANDOM.normal(size=(50, 2))
    beside = {"errors": [0.1, 0.2], "limits": X > 1}
    block = reread(X, surveyed(X, beside))
    assert block.errors is block.limits is None
    errors = np.array([[0.0, 0.3]] + [[0.5, 0.3]] * 49)
    assert_array_equal(reread(X, surveyed(X), {"errors": errors}).errors[0], [0.5, 0.3])
