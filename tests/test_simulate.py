import dask
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

import armillary as arm
from armillary.datasets import STREAM_ROWS
from armillary.datasets.survey import observe

BANDS = "UBVRIJK"


@pytest.fixture(scope="module")
def sky():
    return arm.simulate(rows=STREAM_ROWS + 1000, seed=3).to_dataframe()


def test_the_seed_fixes_every_value_on_any_scheduler(client):
    on_workers = arm.simulate(rows=2000, seed=1).compute()
    with dask.config.set(scheduler="synchronous"):
        xr.testing.assert_identical(arm.simulate(rows=2000, seed=1).compute(), on_workers)
        assert not (arm.simulate(rows=2000, seed=2)["flux_I"] == on_workers["flux_I"]).any()


def test_a_huge_survey_is_lazy_and_any_block_can_be_drawn():
    last = arm.simulate(rows=10**9).isel(row=slice(-3, None)).compute()
    assert last["id"].values.tolist() == [10**9 - 2, 10**9 - 1, 10**9]
    assert (np.abs(last["dec"]) < 90).all()


def test_a_few_columns_have_the_values_that_they_have_among_all(tmp_path):
    few = arm.simulate(tmp_path / "few.zarr", rows=50, columns="id,kron_?")
    assert list(few) == ["id", *(f"kron_{band}" for band in "UBVRIJK")]
    xr.testing.assert_equal(few, arm.simulate(rows=50)[list(few)])
    with pytest.raises(arm.ArmillaryError, match="no column krom"):
        arm.simulate(rows=50, columns="krom")


@given(rows=st.integers(1, 300), seed=st.integers(0, 2**64))
def test_magnitudes_follow_from_fluxes_or_state_a_limit(rows, seed):
    table = observe(range(rows), rows, seed)
    for band in BANDS:
        mag, error, flux, noise, kron = (
            table[f"{name}_{band}"] for name in ("mag", "magerr", "flux", "fluxerr", "kron")
        )
        faint, found = flux < 3 * noise, flux >= 3 * noise
        assert (mag[faint] == 99).all()
        np.testing.assert_allclose(error[faint], 23.9 - 2.5 * np.log10(3 * noise[faint]), 1e-5)
        np.testing.assert_allclose(mag[found], 23.9 - 2.5 * np.log10(flux[found]), 1e-5)
        np.testing.assert_array_equal(np.isnan(mag), np.isnan(flux))
        np.testing.assert_array_equal(kron > 0, found)


def test_the_quoted_errors_are_the_true_scatter(sky):
    for band in BANDS:
        truth = 10 ** (0.4 * (23.9 - sky[f"true_mag_{band}"]))
        pulls = ((sky[f"flux_{band}"] - truth) / sky[f"fluxerr_{band}"]).dropna()
        assert kstest(pulls, "norm").statistic < 0.005


def test_rows_are_in_sky_order_and_blocks_do_not_repeat(sky):
    assert sky["id"].is_unique
    assert np.corrcoef(sky.index, sky["dec"])[0, 1] > 0.999
    stars = sky["class"] == "star"
    assert stars[:20_000].mean() > 2 * stars[-20_000:].mean()
    assert not np.isin(sky["ra"][STREAM_ROWS:], sky["ra"][:STREAM_ROWS]).any()


def test_the_four_groups_follow_from_class_and_detections(sky):
    dropped = (sky.filter(regex="^mag_") == 99).any(axis=1)
    assert (sky["group"].str.endswith("drop-out") == dropped).all()
    assert (sky["group"].str.startswith("star") == (sky["class"] == "star")).all()
    assert sky["group"].value_counts(normalize=True).min() > 0.05
    assert 0.02 < sky["mag_K"].isna().mean() < 0.06


def test_the_sky_obeys_some_astronomy(sky):
    usual = sky[sky["oddity"] == "none"]
    stars, galaxies = (usual[usual["class"] == name] for name in ("star", "galaxy"))
    assert (stars["redshift"] == 0).all()
    assert stars["kron_I"].quantile(0.99) < galaxies["kron_I"].median()
    assert (galaxies.query("3.5 < redshift")["mag_U"].dropna() == 99).mean() > 0.98
    by_magnitude = galaxies.groupby(np.floor(galaxies["true_mag_I"].clip(upper=24.9)))
    assert by_magnitude.size().is_monotonic_increasing
    assert by_magnitude["redshift"].median().is_monotonic_increasing
    assert by_magnitude["kron_I"].median().is_monotonic_decreasing


def test_oddities_are_strange_jointly_and_not_in_any_one_column(sky):
    from sklearn.neighbors import NearestNeighbors

    seen = sky[(sky.filter(regex="^mag_") < 99).all(axis=1)]
    values = seen.filter(regex="^(mag|kron)_")
    odd = seen["oddity"] != "none"
    assert 0.001 < odd.mean() < 0.004
    usual = values[~odd]
    assert ((values[odd] >= usual.min()) & (values[odd] <= usual.max())).all(axis=1).mean() > 0.85

    neighbours = NearestNeighbors(n_neighbors=1).fit(usual[::5])
    typical = np.quantile(neighbours.kneighbors(usual[1::100])[0], 0.99)
    assert (neighbours.kneighbors(values[odd])[0] > typical).mean() > 0.9


@pytest.mark.parametrize("settings", [{"rows": 0}, {"rows": 10**15}, {"rows": 5, "seed": -1}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(arm.ArmillaryError, match="Give a whole number"):
        arm.simulate(**settings)
