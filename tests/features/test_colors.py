"""The shorthand for adjacent colours."""

import numpy as np
import pandas as pd
import pytest

import armillary as arm


def test_colours_carry_their_bands_errors_and_limits():
    sky = arm.simulate(rows=300).compute()
    som = arm.SOM(
        grid=(3, 3),
        max_iter=2,
        features="colors(mag*)",
        exclude="mag_V",
        errors="mag_*=magerr_*",
        undetected="mag_*=99",
        limit="mag_*>magerr_*",
    ).fit(sky)
    assert som.features_.names[:3] == ["mag_U - mag_B", "mag_B - mag_R", "mag_R - mag_I"]
    assert len(som.features_) == 5

    (rows,) = som.blocks_of(sky)
    u, b, u_error, b_error = (sky[n].values for n in ("mag_U", "mag_B", "magerr_U", "magerr_B"))
    both, dropouts = (abs(u) < 90) & (abs(b) < 90), (u == 99) & (abs(b) < 90)
    assert dropouts.any()
    np.testing.assert_allclose(rows.values[both, 0], (u - b)[both], atol=1e-5)
    np.testing.assert_allclose(rows.errors[both, 0], np.hypot(u_error, b_error)[both], rtol=1e-5)
    np.testing.assert_allclose(rows.values[dropouts, 0], (u_error - b)[dropouts], atol=1e-5)
    assert (rows.limits[dropouts, 0] == 1).all()


@pytest.fixture
def table():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=["[3,6]", "J", "K"])


def test_bands_go_in_the_order_given_whatever_their_names(table):
    som = arm.SOM(grid=(2, 2), features="colours(K, J, `[3,6]`)").fit(table)
    assert som.features_.names == ["K - J", "J - [3,6]"]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ("colors(J)", "needs two or more columns"),
        ("colors()", "needs two or more columns"),
        ("colors(J, 2 * K)", "needs two or more columns"),
        ("colors(J, H)", "has no column H"),
    ],
)
def test_anything_but_two_or_more_columns_is_refused(table, features, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.SOM(features=features).fit(table)
