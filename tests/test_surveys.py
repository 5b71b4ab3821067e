"""The commands of docs/surveys.md, as the page shows them, and the maps that they make."""

import re
from contextlib import chdir
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.stats import spearmanr
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import armillary as arm
from command_line import refusal, type_in

PAGE = (Path(__file__).parents[1] / "docs" / "surveys.md").read_text(encoding="utf-8")
COMMANDS = {
    re.search(r"(\w+)-placed", block)[1]: block.replace("\\\n", " ").splitlines()
    for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
}
# The column that each map must predict, and the least score. Chance gives a ρ of 0, and for
# the classes 0.50, 0.53 and 0.73.
PREDICTS = {
    "hdfn": ("z_spec", 0.7),
    "alhambra": ("zb1", 0.47),
    "hudf": ("zspec", 0.4),
    "dr14": ("class", 0.88),
    "dr10": ("class", 0.97),
    "dr5": ("z", 0.6),
    "combo": ("Mcz", 0.45),
    "galex": ("Z", 0.7),
    "atlas": ("class", 0.9),
}


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("surveys")
    (folder / "survey").symlink_to(data / "survey")
    return folder


@pytest.fixture(scope="module")
def placed(folder):
    @cache
    def run(name):
        with chdir(folder):
            for line in COMMANDS[name]:
                type_in(line.removeprefix("armillary "))
        return arm.open(folder / f"{name}-placed.zarr").compute()

    return run


def score(places, truth):
    known = np.isfinite(places).all(axis=1)
    folds = KFold(5, shuffle=True, random_state=0)
    if truth.dtype.kind != "f":
        labels = np.array(truth[known].tolist())
        return np.mean(
            cross_val_predict(KNeighborsClassifier(), places[known], labels, cv=folds) == labels
        )
    known &= truth > 0
    guess = cross_val_predict(KNeighborsRegressor(), places[known], truth[known], cv=folds)
    return spearmanr(guess, truth[known]).statistic


def test_the_page_covers_every_survey(data):
    assert COMMANDS.keys() == PREDICTS.keys()
    assert all(f"survey/{path.name} " in PAGE for path in (data / "survey").iterdir())


@pytest.mark.parametrize("name", PREDICTS)
def test_neighbours_on_the_map_predict_a_column_that_the_fit_never_saw(placed, name):
    column, least = PREDICTS[name]
    assert score(placed(name).coordinates.values, placed(name)[column].values) > least


def test_hdfn_gathers_its_u_drop_outs(placed):
    sky = placed("hdfn")
    dropped = np.where(sky.f_f300w < 2 * sky.e_f300w, "out", "in")
    assert (dropped == "out").sum() == 408
    assert score(sky.coordinates.values, dropped) > 0.8  # chance gives 0.62


def test_hdfn_is_not_sorted_by_brightness(placed):
    sky = placed("hdfn")
    assert score(sky.coordinates.values, sky.f_f814w.values) < 0.5  # a map of fluxes gives 0.98


def test_alhambra_limits_lie_on_the_faint_side(placed, folder):
    sky = placed("alhambra")
    limited = ((sky.l_F365W == "<") & (sky.l_F458W != "<")).values
    imputed = np.asarray(arm.load(folder / "alhambra.zarr").impute(sky))[:, 0]
    assert limited.sum() > 150
    assert (imputed > (sky.F365W - sky.F458W).values)[limited].all()


def test_hudf_tells_not_detected_from_not_observed(placed):
    sky = placed("hudf")
    assert_array_equal(sky.n_limits, sky.b == 99)
    assert (sky.n_observed[sky.j.values == -99] <= 3).all()


def test_dr5_rows_without_a_colour_are_unplaced(placed):
    sky = placed("dr5")
    held = np.array([sky[f"{band}_mag"] != 0 for band in "ugriz"])
    assert_array_equal(sky.node == -1, ~(held[1:] & held[:-1]).any(axis=0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hdfn_fs99_eazy.cat --features 'f_*'", "hold 91% .* --transform 'asinh'"),
        ("alhambra_field2.csv --features 'F*W'", "l_F365W .* --limit-flags"),
        ("hudf_coe_zspec.cat --features j-h", "j in .* holds -99 in 25 rows"),
        ("sdss_dr10_star_galaxy --features 'petroR*'", "petroR50_r in .* holds -9999 in 1 row"),
        ("sdss_dr5_quasars.tab.gz --features '*_mag'", "holds 0 in 137 rows"),
        ("galex_sdss_2mass.fits --features 'FUV_FLUX_AUTO'", "holds -99 in 284 rows"),
        ("galex_sdss_2mass.fits --features FUV_FLUX_AUTO --missing -99", "holds 0 in 9,186 rows"),
        ("galex_sdss_2mass.fits --features '*_M_EXT'", "J_M_EXT in .* holds 0 in 1 row"),
        ("combo17_cdfs.csv --features 'W*' --errors '*=e.*'", r"text in e\.W420FE"),
    ],
)
def test_a_naive_command_stops_and_names_the_trap(folder, arguments, message):
    with chdir(folder):
        said = refusal(f"fit som survey/{arguments} -o naive.zarr")
    assert re.search(message, " ".join(said.split()))
    assert not (folder / "naive.zarr").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "classic/olive_oils.csv --features '*ic'",
        "survey/sdss_dr14_star_galaxy_qso.csv --features field --features fiberid",
        "formats/geo/GSE285754_series_matrix.txt.gz",
    ],
)
def test_a_real_99_passes(data, tmp_path, arguments):
    with chdir(data):
        assert "usable rows" in type_in(f"fit som {arguments} -o {tmp_path}/m.zarr --dry-run").out
