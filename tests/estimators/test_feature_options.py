"""What each option does to the values, errors and limits that a model sees."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from armillary.errors import ArmillaryError
from surveying import catalogue, extracted, joined, reread, surveyed

nan = np.nan
DROP_OUTS = {
    "errors": "mag_*=mag_err_*",
    "missing": -99,
    "undetected": 99,
    "limit": "mag_*>mag_err_*",
}


@pytest.fixture
def sky():
    return catalogue(
        id=np.arange(5),
        mag_u=[24.0, 99, 25, 99, -99],
        mag_g=[23.0, 24.5, 99, 99, 22],
        mag_err_u=[0.3, 27, 0.2, 26, -99],
        mag_err_g=[0.4, 0.1, 28, 28, 0.2],
        FLUX=np.arange(15.0).reshape(5, 3) ** 2,
        FLUX_IVAR=np.array([[4.0, 0, 25]] + [[4, 16, 25]] * 4),
        kind=["a", "b", "a", "b", "a"],
        w=[1, 2, 0, 1, 0.5],
        **{"[Fe/H]": [0.1, 0.2, 0.3, 0.4, 0.5], "g-r": [1.0, 2, 3, 4, 5]},
    )


def test_names_come_before_globs_and_globs_before_expressions(sky):
    wanted = ["g-r", "[Fe/H]", "mag_*", "FLUX", "`g-r` * FLUX[2]"]
    names = surveyed(sky, features=wanted, exclude="FLUX[1]", **DROP_OUTS).features.names
    assert names == ["g-r", "[Fe/H]", "mag_u", "mag_g", "FLUX[0]", "FLUX[2]", "`g-r` * FLUX[2]"]


def test_text_that_is_both_glob_and_product_is_refused():
    sky = catalogue(a=[1.0, 2], b=[3.0, 5], a_b=[1.0, 0])
    with pytest.raises(ArmillaryError, match="both a glob"):
        surveyed(sky, features="a*b")
    assert_array_equal(extracted(sky, features="a * b").values[:, 0], [3, 10])
    assert_array_equal(extracted(sky.drop_vars("a_b"), features="a*b").values[:, 0], [3, 10])


def test_99_with_the_limit_in_the_error_column(sky):
    block = extracted(sky, features="mag_*", **DROP_OUTS)
    assert_array_equal(block.values.T, [[24, 27, 25, 26, nan], [23, 24.5, 28, 28, 22]])
    assert_array_equal(block.limits.T, [[0, 1, 0, 1, 0], [0, 0, 1, 1, 0]])
    assert_array_equal(block.errors[:4].T, [[0.3, 0, 0.2, 0], [0.4, 0.1, 0, 0]])


def test_a_colour_with_one_undetected_band_is_a_limit_and_with_two_is_missing(sky):
    block = extracted(sky, features=["mag_u - mag_g", "mag_g"], **DROP_OUTS)
    assert_array_equal(block.values[:, 0], [1, 2.5, -3, nan, nan])
    assert_array_equal(block.limits[:, 0], [0, 1, -1, 0, 0])
    assert_allclose(block.errors[:3, 0], [0.5, 0.1, 0.2])


def test_a_limit_changes_side_from_magnitude_to_flux(sky):
    block = extracted(sky, features="10 ** (-0.4 * mag_g)", **DROP_OUTS)
    assert_array_equal(block.limits[:, 0], [0, 0, -1, -1, 0])
    assert_allclose(block.errors[0], 0.4 * np.log(10) * 10**-9.2 * 0.4)


def test_a_limit_column_may_itself_hold_codes_or_blanks(caplog):
    options = {"features": "m", "undetected": "m=99", "limit": "m>e"}
    sky = catalogue(m=[20, 21.5, 99, 99, 99, 99], e=[0.1, 0.1, 26, 99, -99, nan])
    with pytest.raises(ArmillaryError, match='missing="e=99"'):
        surveyed(sky, missing="m=-99", **options)
    block = extracted(sky, missing=["m=-99", "e=99"], **options)
    assert_array_equal(block.values[2:, 0], [26, nan, nan, nan])
    assert "limit is blank count as not observed: 3 in m" in caplog.text


def test_a_catalogues_record_outlives_the_columns_that_it_names(sky):
    sky.attrs["features"] = {
        "features": ["mag_?", "flux_*"],
        "transforms": "flux_*=log",
    } | DROP_OUTS
    assert surveyed(sky).features.names == ["mag_u", "mag_g"]
    bare = sky.drop_vars(["mag_err_u", "mag_err_g"])
    assert surveyed(bare.isel(row=[0, 4])).n_usable == 2
    with pytest.raises(ArmillaryError, match="no limits for them"):
        surveyed(bare)


def test_one_limit_for_each_band_as_dicts(sky):
    limit = {"mag_u": ">26.5", "mag_g": (">", 27)}
    block = extracted(
        sky, features="mag_?", missing={"mag_u": -99}, undetected={"mag_?": 99}, limit=limit
    )
    assert_array_equal(block.values.T, [[24, 26.5, 25, 26.5, nan], [23, 24.5, 27, 27, 22]])
    assert block.errors is None


@pytest.mark.parametrize(
    "flags",
    [["", "<", " ", "<"], [b"", b"< ", b"", b"<"], [False, True, False, True], [0, 1, 0, 1]],
)
def test_a_flag_column_marks_limits_on_the_side_that_is_given(flags):
    sky = catalogue(
        F1=[20, 25.5, 21, nan], l_F1=flags, e_F1=[0.1, nan, 0.3, nan], F2=[1.0, 2, 3, 4]
    )
    options = {"features": "F*", "errors": ["F*=e_F*", "F2=none"], "limit_flags": "F*=l_F*"}
    assert_array_equal(extracted(sky, limit="F*>F*", **options).limits[:, 0], [0, 1, 0, 0])
    assert_array_equal(extracted(sky, limit="F*<", **options).limits[:, 0], [0, -1, 0, 0])
    with pytest.raises(ArmillaryError, match="their side is not given"):
        surveyed(sky, **options)
    with pytest.raises(ArmillaryError, match=r"l_F1 .* flags some values of F1.*limit_flags="):
        surveyed(sky, features=["F1 - F2"])
    assert extracted(sky, features="F*", limit_flags="none").limits is None


def test_flags_of_both_sides_need_a_rule_for_both():
    sky = catalogue(m=[1.0, 2, 3], l_m=["<", "", ">"])
    options = {"features": "m", "limit_flags": "m=l_m"}
    assert_array_equal(extracted(sky, limit="m<>", **options).limits[:, 0], [-1, 0, 1])
    assert_array_equal(extracted(sky, limit="m><", **options).limits[:, 0], [1, 0, -1])
    with pytest.raises(ArmillaryError, match="both sides"):
        surveyed(sky, limit="m>m", **options)


def test_inverse_variances_pair_by_element_and_zero_means_missing(sky):
    block = extracted(sky, features="FLUX*", ivar="FLUX=FLUX_IVAR")
    assert_array_equal(block.values[:2], [[0, nan, 4], [9, 16, 25]])
    assert_array_equal(block.errors[1], [0.5, 0.25, 0.2])


def test_an_unusable_error_is_never_a_perfect_measurement(caplog):
    sky = catalogue(m=np.arange(20.0, 27), e=[0.1, 0, -1, nan, 0.2, 0.6, -99])
    errors = extracted(sky, features="m", errors="m=e").errors[:, 0]
    assert_array_equal(errors, [0.1, 0.2, 0.2, 0.2, 0.2, 0.6, 0.2])
    assert "median error: 4 in m" in caplog.text


def test_floors_add_in_quadrature_and_errors_may_be_numbers(sky):
    block = extracted(sky, features=["g-r", "w"], errors=["g-r=0.3"], error_floor=[0.4, "g-r=10%"])
    assert_allclose(block.errors[:, 0], np.hypot(0.5, 0.1 * sky["g-r"]))
    assert_array_equal(block.errors[:, 1], 0)


def test_asinh_is_softened_by_the_median_error_and_can_be_undone():
    flux, errors = np.array([-3.0, 0.5, 2, 4000, 9]), np.array([1.0, 2, 2, 30, 3])
    sky = catalogue(f=flux, e=errors)
    options = {"features": "f", "errors": "f=e", "transforms": "f=asinh"}
    found, block = surveyed(sky, **options), extracted(sky, **options)
    assert_allclose(block.values[:, 0], np.arcsinh(flux / 2))
    assert_allclose(block.errors[:, 0], errors / np.hypot(flux, 2))
    assert_allclose(found.scaling.scale, np.arcsinh(flux / 2).std())
    assert_allclose(found.features.untransform(block.values)[:, 0], flux)
    assert surveyed(sky, features="f", transforms="asinh").features.items[0].softening == 3


@pytest.mark.parametrize(
    "options", [{"features": "log10(f)"}, {"features": "f", "transforms": "log10"}]
)
def test_invalidated_values_are_missing_and_counted(options, caplog):
    block = extracted(catalogue(f=[10, -1, 0, nan, 100]), **options)
    assert_array_equal(block.values[:, 0], [1, nan, nan, nan, 2])
    assert "count as missing: 2 in" in caplog.text


def test_weights_and_where_multiply(sky):
    found = surveyed(sky, features="g-r", weights="w", where="kind == 'a' or id == 1")
    assert_array_equal(joined(found.blocks).weights, [1, 2, 0.5])
    assert_allclose(found.scaling.center, (1 + 4 + 2.5) / 3.5)


def test_sentinels_are_found_in_sources_and_in_conditions(sky):
    message = r"mag_u in .* holds -99 in 1 row.*missing=.mag_u=-99.*99 in mag_g \(2\)"
    with pytest.raises(ArmillaryError, match=message):
        surveyed(sky, features="mag_u - mag_g")
    with pytest.raises(ArmillaryError, match=r"mag_u in .* holds -99"):
        surveyed(sky, features="g-r", where="mag_u < 30")
    assert surveyed(sky, features="mag_u", where="0 < mag_u < 30").n_usable == 2
    assert surveyed(sky, features="mag_u", missing="mag_u=none").n_usable == 5


def test_repeated_zeros_with_zero_error_are_a_sentinel():
    sky = catalogue(f=[0, 0, 0, -0.5, 3], e=[0, 0, 0.3, 0.2, 0.1])
    with pytest.raises(
        ArmillaryError, match=r"f in .* holds 0 in 2 rows, with no error.*missing=.f=0"
    ):
        surveyed(sky, features="f", errors="f=e")
    assert surveyed(sky.isel(row=slice(1, None)), features="f", errors="f=e").n_usable == 4


@pytest.mark.parametrize(
    "name", ["FLUXERR_AUTO", "e_FLUX_AUTO", "flux_auto_error", "FLUX_AUTO_IVAR"]
)
def test_zero_errors_betray_zeros_even_if_they_are_not_used(name):
    def sky(errors):
        return catalogue(FLUX_AUTO=[0, 0, 0.4, -0.5, 3], **{name: errors})

    fitted = surveyed(sky([0.1] * 5), features="FLUX_AUTO")
    uncovered = sky([0, 0, 0.3, 0.2, 0.1])
    with pytest.raises(ArmillaryError, match="holds 0 in 2 rows"):
        surveyed(uncovered, features="FLUX_AUTO")
    with pytest.raises(ArmillaryError, match="holds 0 in 2 rows"):
        reread(uncovered, fitted)
    assert surveyed(uncovered, features="FLUX_AUTO", missing=0).n_usable == 3


def test_a_code_matches_whatever_precision_it_was_stored_in():
    values = np.array([1, 2, -99.9], np.float32)
    for column in values, values.astype(float):
        assert surveyed(catalogue(x=column), features="x", missing=-99.9).n_usable == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "mag_U"}, "no column mag_U. The closest: mag_u"),
        ({"features": "flux_*"}, r"no column flux_\*"),
        ({"features": "mag_u,mag_g"}, "Repeat the option"),
        ({"features": "w", "weights": np.ones(5)}, "Pass arrays to `fit`"),
        ({"features": "w", "errors": np.ones((5, 1))}, "Pass arrays to `fit`"),
        ({"features": "kind"}, "text in kind"),
        ({"features": "id > 1"}, "belongs in `where`"),
        ({"features": "w", "exclude": "w"}, "leaves none"),
        ({"features": "w", "exclude": "ww"}, "Check `exclude`"),
        ({"features": "w", "errors": "w"}, "should pair"),
        ({"features": "w", "errors": "w=e_w"}, "no column e_w"),
        ({"features": "w", "errors": "w=kind"}, "text in kind"),
        ({"features": "w", "error_floor": 0.1}, "needs errors"),
        ({"features": "w", "missing": "w=x"}, "needs a number"),
        ({"features": "w", "missing": "v=1"}, "Check missing="),
        ({"features": "w", "transforms": "sqrt"}, "names no transform"),
        ({"features": "w", "transforms": "id=log"}, "matches none of the features"),
        ({"features": "w", "limit": "w>1"}, "no value is marked"),
        ({"features": "w", "weights": "id - 2"}, "cannot be weights"),
        ({"features": "mag_g", "undetected": 99}, "no limits for them.*limit="),
        ({"features": "mag_g", "undetected": 99, "limit": "mag_g=27"}, "gives no side"),
        ({"features": "mag_g", "undetected": 99, "limit": "mag_g>mag_g"}, "limit from elsewhere"),
    ],
)
def test_mistakes_are_named(sky, options, message):
    with pytest.raises(ArmillaryError, match=message):
        surveyed(sky, **options)
