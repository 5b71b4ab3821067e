"""The commands side by side: each must read a column, a condition and a weight as the others do."""

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import armillary as arm
from armillary.views import Atlas

N_ROWS = 400
FEATURES = ["a", "b", "c"]


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(20 + rng.normal(size=(N_ROWS, 3)), columns=FEATURES)
    return table.assign(z=rng.random(N_ROWS), w=rng.uniform(10, 20, N_ROWS))


def small_som(**options):
    return arm.SOM(grid=(3, 3), **{"features": FEATURES} | options)


def counts_of(projection, where, folder):
    """The number of rows that meet a condition, according to each command."""
    return {
        "summarize": int(arm.summarize(projection, where=where)["rows"].sum()),
        "export": arm.export(projection, folder / "rows.csv", where=where, overwrite=True),
        "ingest": arm.ingest(projection, folder / "rows.zarr", where=where, overwrite=True).sizes[
            "row"
        ],
        "views": int(Atlas(projection).table.condition(where).sum()),
    }


def mean_of(projection, column, **options):
    return arm.summarize(projection, column, n_clusters=1, **options)[f"{column}_mean"].item()


@pytest.mark.parametrize("is_stored", [False, True])
def test_no_condition_takes_a_limit_for_a_value(frame, tmp_path, is_stored):
    is_limit = np.arange(N_ROWS) % 5 == 0
    frame["l_a"] = np.where(is_limit, "<", "")
    projection = small_som(limit_flags="a=l_a", limit="a>a").fit(frame).project(frame)
    if is_stored:
        arm.write_projection(projection, tmp_path / "projection.zarr")
        projection = tmp_path / "projection.zarr"
    for where, expected in ("a < 20", (frame.a < 20) & ~is_limit), ("a > 20", frame.a > 20):
        assert set(counts_of(projection, where, tmp_path).values()) == {expected.sum()}


def test_a_models_limit_flags_hold_for_columns_that_are_not_its_features(frame, tmp_path):
    is_limit = np.arange(N_ROWS) % 5 == 0
    frame["l_a"] = frame["l_z"] = np.where(is_limit, "<", "")
    projection = small_som(limit_flags="*=l_*", limit="*>*").fit(frame).project(frame)
    expected = (frame.z < 0.5) & ~is_limit
    assert set(counts_of(projection, "z < 0.5", tmp_path).values()) == {expected.sum()}
    assert_allclose(mean_of(projection, "z"), frame.z[~is_limit].mean())


def test_ids_that_xarray_has_rounded_are_never_written(frame, tmp_path):
    projection = small_som().fit(frame).project(frame.assign(objid=2**60 + np.arange(N_ROWS)))
    rounded = projection.where(projection["z"] > 0.5, drop=True)
    for changed in rounded, arm.cluster(rounded, n_clusters=2):
        for write, name in (arm.export, "rows.csv"), (arm.write_projection, "rows.zarr"):
            with pytest.raises(arm.ArmillaryError, match="objid have been rounded"):
                write(changed, tmp_path / name)
    n_rows = (frame.z > 0.5).sum()
    assert arm.export(rounded, tmp_path / "rows.csv", exclude="objid") == n_rows
    assert arm.export(projection.isel(row=projection["z"] > 0.5), tmp_path / "ids.csv") == n_rows


def test_a_projection_keeps_the_limits_that_its_catalogue_records(tmp_path):
    sky = arm.ingest(arm.simulate(rows=N_ROWS), tmp_path / "sky.zarr")
    som = small_som(features=["mag_V", "mag_R"]).fit(sky)
    arm.write_projection(som.project(sky), tmp_path / "projection.zarr")
    is_limit = sky["mag_U"] == 99
    expected = int((sky["mag_U"].where(~is_limit, sky["magerr_U"]) > 24).sum())
    assert is_limit.any()
    assert arm.export(sky, tmp_path / "sky.csv", where="mag_U > 24") == expected
    for projection in som.project(sky), arm.cluster(tmp_path / "projection.zarr", n_clusters=2):
        assert set(counts_of(projection, "mag_U > 24", tmp_path).values()) == {expected}


def test_a_colour_cut_in_alhambra(data, tmp_path):
    path, colours = data / "survey/alhambra_field2.csv", ["F365W - F458W", "F458W - F644W"]
    som = small_som(features=[*colours, "F814W"], limit_flags="*=l_*", limit="*>*")
    where = "F365W - F458W > 1 and F458W - F644W < 1.2"
    assert set(counts_of(som.fit(path).project(path), where, tmp_path).values()) == {57}


def test_a_sentinel_in_a_condition_stops_an_export_and_leaves_no_file(frame, tmp_path):
    projection = small_som().fit(frame).project(frame.assign(z=frame.z.mask(frame.w > 19, 99)))
    with pytest.raises(arm.ArmillaryError, match=r"z in .* holds 99"):
        arm.export(projection, tmp_path / "rows.csv", where="z > 0.5")
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("as_matrix", [np.asarray, sparse.csr_matrix])
def test_genes_are_normalised_in_every_analysis_after_a_normalised_fit(as_matrix, tmp_path):
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.uniform(1, 9, (N_ROWS, 1)) * rng.uniform(1, 9, 12)).astype("f4")
    cells = anndata.AnnData(as_matrix(counts), var=pd.DataFrame(index=[*"ABCDEFGHIJKL"]))
    pca = arm.PCA(3, library_size=100, transforms="log1p")
    model = arm.Reduced(pca, arm.SOM(grid=(3, 3))).fit(cells)
    projection = arm.cluster(model.project(cells), n_clusters=1)
    expected = np.log1p(100 * counts[:, 1] / counts.sum(1))

    assert_allclose(mean_of(projection, "B"), expected.mean(), rtol=1e-5)
    assert_allclose(arm.prototypes(projection, "B")["mean"], expected.mean(), rtol=1e-5)
    assert_allclose(Atlas(projection).table.numbers("B"), expected, rtol=1e-5)
    alike = arm.look_alikes(projection, 0, columns="B")
    assert_allclose(alike["B"], expected[alike["row_number"]], rtol=1e-5)
    where = f"B > {expected.mean()}"
    assert set(counts_of(projection, where, tmp_path).values()) == {
        (expected > expected.mean()).sum()
    }


def total_weights(frame, **options):
    """For each command, a function that returns the total weight that it finds in the frame."""
    projection = small_som().fit(frame).project(frame)
    options["weights"] = "w"
    return [
        lambda: small_som(**options).fit(frame).hits_.sum(),
        lambda: (
            arm.Reduced(arm.PCA(features=FEATURES, **options), arm.SOM(grid=(3, 3)))
            .fit(frame)
            .map_.hits_.sum()
        ),
        lambda: arm.summarize(projection, **options)["weight"].sum().item(),
        lambda: arm.compare(projection, projection, "z", **options).cells["target_weight"].sum(),
        lambda: arm.crosstab(projection, projection, **options)["weight"].sum(),
    ]


@pytest.mark.parametrize(
    ("value", "options"),
    [(0, {}), (np.nan, {}), (9999, {"missing": "w=9999"}), (-5, {"where": "w > 0"})],
)
def test_rows_without_a_weight_count_nowhere(frame, value, options):
    expected = frame.w[10:].sum()
    frame.loc[:9, "w"] = value
    assert_allclose([find() for find in total_weights(frame, **options)], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("value", "message"),
    [(9999, "w in .* holds 9999"), (-5, "cannot be weights"), (np.inf, "cannot be weights")],
)
def test_bad_weights_stop_every_command(frame, value, message):
    frame.loc[:9, "w"] = value
    for find in total_weights(frame):
        with pytest.raises(arm.ArmillaryError, match=message):
            find()


def test_scores_use_the_weights_of_the_fit(frame):
    frame["w"] = np.where(frame.a > 20, 30, frame.z).astype(float)
    frame.loc[:9, "w"] = 9999
    som = small_som(weights="w", missing="w=9999").fit(frame)
    weights = frame.w.where(frame.w < 9999, 0)
    expected = np.average(-som.score_samples(frame), weights=weights)
    assert_allclose([som.quantization_error(frame), som.quantization_error_], expected, rtol=1e-5)
    assert_allclose(som.topographic_error(frame), som.topographic_error_, atol=1e-6)
    both = np.average(som.score_samples(frame), weights=weights * frame.z)
    assert_allclose(som.score(frame, sample_weight=frame.z), both, rtol=1e-5)


def test_a_code_is_found_in_a_column_that_was_once_float32(frame, tmp_path):
    frame["a"] = frame.a.mask(frame.w > 19, -99.9).astype(np.float32).astype(np.float64)
    catalogue = arm.ingest(frame, tmp_path / "sky.zarr", missing=-99.9)
    projection = small_som(missing=-99.9).fit(frame).project(frame)
    assert_array_equal(np.isnan(catalogue["a"]), frame.w > 19)
    assert_array_equal(projection["n_observed"] == 2, frame.w > 19)


@pytest.mark.parametrize("is_reduced", [False, True])
@pytest.mark.parametrize("renamed", ["", "a", "b"])
def test_a_projection_remembers_the_codes_of_its_model(frame, tmp_path, is_reduced, renamed):
    is_known = frame.w < 19
    frame["a"] = frame.a.where(is_known, -100)
    model = small_som(missing="a=-100")
    if is_reduced:
        model = arm.Reduced(arm.PCA(features=FEATURES, missing="a=-100"), arm.SOM(grid=(3, 3)))
    names = {renamed: "other"} if renamed else {}
    projection = model.fit(frame).project(frame.rename(columns=names), columns=names)
    column = names.get("a", "a")
    assert_allclose(mean_of(projection, column), frame.a[is_known].mean())
    assert set(counts_of(projection, f"{column} < 30", tmp_path).values()) == {is_known.sum()}
    assert len(arm.outliers(projection).strangest(3)) == 3


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_projection_keeps_its_model_in_xarray(frame, tmp_path, is_stored):
    som = small_som().fit(frame)
    projection = som.project(frame.assign(kind=np.where(frame.z > 0.5, "far", "near")))
    if is_stored:
        arm.write_projection(projection, tmp_path / "projection.zarr")
        projection = arm.open(tmp_path / "projection.zarr")
    more, is_far = (
        xr.Dataset({"y": ("row", frame.z.values)}),
        xr.DataArray(frame.z > 0.5, dims="row"),
    )
    is_far = is_far.drop_vars("row")
    for changed, column, rows in [
        (projection.where(is_far, drop=True), "z", frame.z > 0.5),
        (projection.where(is_far), "z", frame.z > 0.5),
        (xr.merge([projection, more]), "y", slice(None)),
        (xr.merge([more, projection]), "y", slice(None)),
    ]:
        assert_allclose(mean_of(changed, column), frame.z[rows].mean())
        assert arm.cluster(changed, n_clusters=2)["cluster"].max() == 1
        arm.write_projection(changed, tmp_path / "changed.zarr", overwrite=True)
        assert_array_equal(arm.load(tmp_path / "changed.zarr").nodes_, som.nodes_)


@pytest.mark.parametrize("scale", ["standard", "robust"])
def test_values_muted_by_their_errors_do_not_set_the_scale(frame, scale):
    is_muted = frame.w > 19
    frame["e_a"] = np.where(is_muted, 99, 0.1 + frame.z / 10)
    muted, blank = (
        small_som(errors="a=e_a", scale=scale).fit(frame.assign(a=frame.a.mask(is_muted, values)))
        for values in (frame.a + 20 * frame.z, np.nan)
    )
    assert_allclose(muted.scaling_.scale, blank.scaling_.scale)
    assert_allclose(muted.scaling_.center, blank.scaling_.center)
