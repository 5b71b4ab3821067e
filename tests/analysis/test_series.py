import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import armillary as arm
from armillary.analysis.series.periodicity import overlay
from armillary.analysis.series.shapes import robust_axes

TIMES = np.array([0, 10, 20, 25, 30, 40, 50, 60, 75, 80, 90, 100, 110, 120, 135, 150.0])
NAMES = [f"heat_{time:g}" for time in TIMES]


def waves(n_rows, noise, seed=0):
    rng = np.random.default_rng(seed)
    clean = np.sin(2 * np.pi * (TIMES / 60 + rng.random((n_rows, 1))))
    return clean, clean + noise * rng.normal(size=clean.shape)


@pytest.fixture(scope="module")
def genes():
    """A hundred that cycle, a hundred that do not, and one that was never measured."""
    flat = 0.5 * np.random.default_rng(1).normal(size=(100, len(TIMES)))
    return pd.DataFrame(np.vstack([waves(100, 0.15)[1], flat, TIMES * np.nan]), columns=NAMES)


def test_a_clean_sinusoid_gives_its_period_and_no_noise():
    times = np.arange(0, 181.0, 5)
    found = overlay(times, 3 + 2 * np.sin(2 * np.pi * times / 60)[None], (45, 75))
    assert_allclose(np.ravel(found), [60, 2**0.5, 0], atol=0.03)


def test_gaps_are_bridged_as_by_a_literal_interpolation():
    values = waves(40, 0.3)[1]
    values[np.random.default_rng(2).random(values.shape) < 0.2] = np.nan
    found = overlay(TIMES, values, (57, 57))
    for row, signal, noise in zip(values, found.signal, found.noise, strict=True):
        known = ~np.isnan(row)
        later = np.interp(TIMES + 57, TIMES[known], row[known], right=np.nan)
        expected = [np.nanstd((row + later) / 2), np.nanstd((row - later) / 2)]
        is_scored = known.mean() >= 0.7 and np.isfinite(row + later).sum() >= 5
        assert_allclose([signal, noise], expected if is_scored else np.nan)


def test_the_filter_keeps_what_cycles_by_patterns_or_by_a_sheet(genes, tmp_path):
    scored = arm.periodicity(genes, series="heat_*", period=(45, 75))
    assert scored["periodic"][:100].all()
    assert not scored["periodic"][-1]
    assert np.median(scored["period_heat"][:100]) == pytest.approx(60, abs=2)

    renamed = genes.set_axis([f"GSM{n}" for n in range(len(TIMES))], axis=1).assign(
        again=lambda frame: frame["GSM3"]
    )
    sheet = pd.DataFrame({"Sample": renamed.columns, "Experiment": "heat", "Time": [*TIMES, 25]})
    sheet[::-1].to_csv(tmp_path / "sheet.csv", index=False, sep=";", encoding="utf-8-sig")
    again = arm.periodicity(renamed, sheet=tmp_path / "sheet.csv", period="heat=45:75")
    assert_allclose(again["periodicity"], scored["periodicity"])


def test_stray_values_hardly_move_the_robust_fit():
    clean, rows = waves(400, 0.05)
    rng = np.random.default_rng(3)
    rows += 5 * (rng.random(rows.shape) < 0.03) * rng.choice([-1, 1], rows.shape)

    def misfit(robust):
        scores = robust_axes(rows, 2, rng, robust=robust).scores(rows)
        design = np.column_stack([scores, np.ones(len(rows))])
        return np.std(clean - design @ np.linalg.lstsq(design, clean)[0])

    assert misfit(True) < misfit(False) / 2


def test_the_robust_fit_keeps_weak_components_of_rows_of_unequal_amplitude():
    rng = np.random.default_rng(4)
    rows = rng.normal(size=(1000, 13)) * [0.8, 0.6, *np.linspace(0.35, 0.14, 11)]
    rows *= rng.lognormal(0, 0.4, (1000, 1))
    plain, robust = (robust_axes(rows, 6, rng, robust=r).scores(rows).std(0) for r in (False, True))
    assert (robust > plain / 2).all()


def test_shapes_ignore_level_and_amplitude_and_leave_out_the_filtered(genes):
    varied = genes.copy()
    varied.iloc[1] = 7 + 1.5 * genes.iloc[0]
    scored = arm.periodicity(varied, series="heat_*", period="45:75")
    shapes = arm.series_features(scored, n_components=2, where="periodic")["shape"].values
    assert_array_equal(np.isfinite(shapes).all(1), scored["periodic"])
    assert_allclose(np.linalg.norm(shapes[:100], axis=1), 1, rtol=1e-6)
    assert_allclose(shapes[1], shapes[0], atol=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"series": None}, "Say which columns"),
        ({"series": "cold_*"}, "fits no column"),
        ({"series": "heat*"}, "not a number"),
        ({"series": "heat_10"}, "needs one"),
        ({"series": ["heat_*", "other=heat_*"]}, "one time"),
        ({"series": "heat_2*"}, "2 time"),
        ({"series": None, "sheet": pd.DataFrame({"sample": ["x"]})}, "lacks the column"),
        ({"period": "cold=40:50"}, "The experiments are heat"),
        ({"period": "70:40"}, "not a range"),
        ({"period": 60}, "not a range"),
        ({"period": "3600:4800"}, "No experiment lasts"),
        ({"keep": 50}, "above 0 and at most 1"),
    ],
)
def test_bad_designs(genes, settings, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.periodicity(genes, **{"series": "heat_*", "period": "45:75"} | settings)
