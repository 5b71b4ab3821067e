"""Real files from many archives, ingested with no options, against facts known of each."""

import numpy as np
import pytest

import armillary as arm
from armillary.features.schema import Schema
from armillary.store.columns import visible
from surveying import evaluate


def mean(name):
    return lambda sky: float(evaluate(sky, name).mean())


def count(name, value):
    return lambda sky: int((sky[name] == value).sum())


def gaps(name):
    return lambda sky: int(np.isnan(evaluate(sky, name)).sum())


def first(name):
    return lambda sky: sky[name].values.tolist()[0]


def everywhere(test):
    def total(sky):
        numbers = [name for name in visible(sky) if sky[name].dtype.kind in "fi"]
        columns = (column for name in numbers for column in Schema.of(sky).members[name])
        return sum(int(test(evaluate(sky, name).values).sum()) for name in columns)

    return total


def unit(name):
    return lambda sky: sky[name].attrs["units"]


def negative_fluxes(sky):
    return sum(int((sky[name] < 0).sum()) for name in sky if name.startswith("f_"))


FACTS = {
    "survey/hdfn_fs99_eazy.cat": (
        (1067, 16),
        {count("z_spec", -1): 1067 - 114, negative_fluxes: 1032},
    ),
    "survey/alhambra_field2.csv": (
        (817, 143),
        {count("l_F365W", "<"): 218, gaps("F768W"): 17, gaps("Starflag"): 18},
    ),
    "survey/hudf_coe_zspec.cat": (
        (57, 34),
        {count("b", 99): 1, mean("zspec"): 0.85498, everywhere(lambda x: x == -99): 53},
    ),
    "survey/sdss_dr14_star_galaxy_qso.csv": (
        (10000, 18),
        {count("class", "QSO"): 850, mean("r"): 16.841},
    ),
    "survey/sdss_dr10_star_galaxy": (
        (12800, 19),  # with the column `file`
        {count("class", "STAR"): 6800, everywhere(lambda x: x == -9999): 2},
    ),
    "survey/sdss_dr5_quasars.tab.gz": (
        (77429, 15),
        {count("u_mag", 0): 137, mean("z"): 1.53752, first("SDSS"): "000006.53+003055.2"},
    ),
    "survey/combo17_cdfs.csv": ((3462, 65), {mean("Rmag"): 23.9393, everywhere(np.isnan): 50}),
    "survey/galex_sdss_2mass.fits": (
        (10000, 18),
        {count("FUV_FLUX_AUTO", -99): 284, mean("Z"): 0.109127},
    ),
    "survey/vst_atlas_wise_classes.parquet": ((35056, 8), {count("class", "White Dwarf"): 590}),
    "expression/spellman_800_phase.tsv": (
        (800, 7),
        {count("peak", "G1"): 300, count("gene", ""): 1},
    ),
    "expression/sgd_go_slim_mapping.tab": (
        (41737, 7),
        {lambda sky: len(set(sky["col1"].values)): 7014},
    ),
    "expression/pbmc3k_pca50.csv": ((2622, 52), {count("cluster", 0): 602}),
    "expression/pbmc68k_reduced_pca50.csv": ((700, 52), {count("cell_type", "Dendritic"): 240}),
    "classic/olive_oils.csv": (
        (572, 10),
        {count("area", "South-Apulia"): 206, mean("oleic"): 7311.75},
    ),
    "classic/oil_flow.csv": ((1000, 13), {count("class", 1): 343, mean("x1"): 0.496805}),
    "quollr/scurve.csv": ((1000, 8), {first("x1"): -0.119702}),
    "quollr/model_parameters.csv": ((1, 14), {first("b2"): 20, first("a1"): 0.083411}),
    "quollr/scurve_errors_by_b1.csv": ((94, 10), {}),
    "formats/fits/cosmos2015_forced_phot.fits": (
        (481, 37),
        {gaps("id_chandra09"): 461, count("type", 0): 448},
    ),
    "formats/fits/sdss_vector_columns.fits": (
        (640, 35),
        {everywhere(lambda x: x == -9999): 48, count("RA", 0): 44},
    ),
    "formats/votable/vizier_kang2010.xml": ((50, 22), {gaps("Jmag"): 37, unit("Jmag"): "mag"}),
    "formats/votable/gaia_dr3_result.vot": (
        (2, 152),
        {mean("parallax"): 1.68694, first("source_id"): 4583627001381815936},
    ),
    "formats/sextractor/image_ascii_head.cat": (
        (65, 21),
        {mean("X_IMAGE"): 122.442, first("FLUX_RADIUS_2"): 4.704, unit("FLUX_AUTO"): "ct"},
    ),
    "formats/sextractor/decam_ldac.fits": (
        (950, 99),
        {count("MAG_PSF", 99): 77, lambda sky: sky["MAG_APER"].shape[1]: 12},
    ),
    "formats/ecsv/gaia_dr3_result.ecsv": ((5, 153), {gaps("parallax"): 2, unit("parallax"): "mas"}),
    "formats/ipac/ptf_images.tbl": ((21, 45), {mean("seeing"): 2.63524, unit("seeing"): "arcsec"}),
    "formats/mrt/taurus_spitzer_mrt.txt": (
        (215, 29),
        {gaps("e_3.6mag"): 22, mean("3.6mag"): 9.11386},
    ),
    "formats/csv/skyserver_table1.csv": ((18, 7), {first("objid"): 1237653651835781245}),
    "formats/csv/gaia_archive.csv": ((1000, 6), {mean("phot_g_mean_mag"): 18.899}),
    "formats/parquet/dc2_training_9816.pq": ((10225, 14), {count("mag_u_lsst", 99): 714}),
    "formats/hats/small_sky_order1": ((131, 6), {mean("id"): 765}),
}
WARNINGS = {
    "survey/combo17_cdfs.csv": r"'e.W420FE' is kept as text, because of '.*' in line \d+",
    "expression/sgd_go_slim_mapping.tab": "has no header",
}


@pytest.mark.parametrize("name", FACTS)
def test_a_public_table_ingests_with_no_options(name, data, tmp_path, recwarn):
    shape, facts = FACTS[name]
    if name in WARNINGS:
        with pytest.warns(UserWarning, match=WARNINGS[name]):
            sky = arm.ingest(data / name, tmp_path / "sky.zarr").load()
    else:
        sky = arm.ingest(data / name, tmp_path / "sky.zarr").load()
    assert not [str(warning.message) for warning in recwarn]
    assert (sky.sizes["row"], len(visible(sky))) == shape
    for measure, known in facts.items():
        assert measure(sky) == (pytest.approx(known, 3e-5) if isinstance(known, float) else known)


@pytest.mark.parametrize("name", [name for name in FACTS if name.startswith("formats")])
def test_a_file_opens_as_its_store_does(name, data, tmp_path):
    stored = arm.ingest(data / name, tmp_path / "sky.zarr").load()
    assert arm.open(data / name).load().equals(stored)
