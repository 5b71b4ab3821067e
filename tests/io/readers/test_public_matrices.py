"""The public files of expression data and of arrays, against facts counted from them elsewhere."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import armillary as arm
from armillary.io.readers.som_pak import read_codebook

MATRICES = {
    "expression/spellman_cell_cycle.tsv": (6178, 77, 28_127),
    "formats/10x_mtx": (1107, 507, 0),
    "formats/gct/p100_v1_3.gct": (96, 96, 1),
    "formats/gct/small_v1_2.gct": (10, 5, 0),
    "formats/geo/GDS5652.soft": (4100, 6, 2124),
    "formats/geo/GSE285754_series_matrix.txt.gz": (757, 18, 0),
    "formats/h5ad/pbmc68k_reduced.h5ad": (700, 765, 0),
    "formats/pcl_cdt/GSE17215.GPL3921.pcl": (12_033, 6, 0),
    "formats/som_pak/animal.dat": (16, 13, 0),
    "formats/som_pak/iris.data": (150, 4, 0),
}


@pytest.fixture
def ingested(data, tmp_path):
    def run(name, **options):
        return arm.ingest(data / name, tmp_path / "out.zarr", overwrite=True, **options).compute()

    return run


def counts(column):
    return pd.Series(column.values).value_counts().to_dict()


@pytest.mark.parametrize("name", MATRICES)
def test_a_matrix_ingests_either_way_round_as_its_own_features(ingested, name):
    matrix, turned = ingested(name), ingested(name, transpose=True)
    assert (*matrix["X"].shape, int(matrix["X"].isnull().sum())) == MATRICES[name]
    assert_array_equal(turned["X"].values, matrix["X"].values.T)
    assert matrix.attrs["features"] == turned.attrs["features"] == {"features": ["X"]}


@pytest.mark.parametrize("name", MATRICES)
def test_a_matrix_is_mapped_and_exported_with_no_options(data, tmp_path, name):
    matrix = arm.ingest(data / name, tmp_path / "matrix.zarr")
    som = arm.SOM(grid=(2, 3)).fit(matrix)
    assert set(som.features_.names) <= set(matrix["column"].values)
    arm.export(som.project(matrix), tmp_path / "placed.parquet")
    table = pd.read_parquet(tmp_path / "placed.parquet")
    assert_array_equal(table[matrix["column"].values], matrix["X"])
    assert_array_equal(table["node"] >= 0, matrix["X"].notnull().any("column"))


def test_spellman(ingested):
    genes = ingested("expression/spellman_cell_cycle.tsv")
    assert genes["X"].notnull().all("column").sum() == 509
    assert (genes["row.names"][0], genes["X"].sel(column="alpha0")[0]) == ("YAL001C", -0.15)


def test_tables_about_genes_stay_tables(ingested):
    phases = ingested("expression/spellman_800_phase.tsv")
    assert counts(phases["peak"]) == {"G1": 300, "G2/M": 195, "S/G2": 121, "M/G1": 113, "S": 71}
    assert counts(phases["gene"])[""] == 1
    assert counts(ingested("expression/pbmc3k_pca50.csv")["cluster"])[0] == 602
    assert counts(ingested("expression/pbmc68k_reduced_pca50.csv")["cell_type"])["Dendritic"] == 240
    with pytest.warns(UserWarning, match="no header"):
        terms = ingested("expression/sgd_go_slim_mapping.tab")
    assert (terms.sizes["row"], len(counts(terms["col1"]))) == (41_737, 7014)


def test_labels_join_a_matrix(ingested, data):
    labels = {"join": data / "expression/spellman_800_phase.tsv", "join_on": "row.names=orf"}
    genes = ingested("expression/spellman_cell_cycle.tsv", **labels)
    assert (genes["X"].shape, counts(genes["peak"])["G1"]) == ((6178, 77), 300)


def test_geo_series_matrix(ingested):
    genes = ingested("formats/geo/GSE285754_series_matrix.txt.gz")
    assert genes["X"].sel(column="GSM8708195").mean() == pytest.approx(528.669, abs=1e-3)
    assert genes["ID_REF"].values.tolist() == list(range(1, 758))
    samples = ingested("formats/geo/GSE285754_series_matrix.txt.gz", transpose=True).isel(row=4)
    notes = [samples[name].item() for name in ("sample", "title", "strain", "ev treatment")]
    assert notes == ["GSM8708199", "AD-hNSC-rep1", "5xFAD", "Yes"]


def test_an_empty_geo_table_is_explained(ingested):
    with pytest.raises(arm.ArmillaryError, match=r"GSE99709.* is empty.*supplementary file"):
        ingested("formats/geo/GSE99709_series_matrix.txt.gz")


def test_geo_dataset(ingested):
    genes = ingested("formats/geo/GDS5652.soft")
    assert genes["X"].isnull().sum("row").values.tolist() == [354] * 6
    assert genes["time"].values.tolist() == [f"{minutes} min" for minutes in range(0, 60, 10)]
    assert genes["ID_REF"][0] == genes["IDENTIFIER"][0] == "aadK"


def test_cdt_and_pcl(ingested):
    genes = ingested("formats/pcl_cdt/spellman.cdt")
    assert set(genes.data_vars) == {"GID", "YORF", "NAME", "GWEIGHT", "X"}
    assert (genes["X"].shape, genes["YORF"][0], genes["AID"][0]) == ((97, 60), "YKR091W", "ARRY16X")
    assert_array_equal(genes["X"][0, 7:10], [0.75, np.nan, -0.34])
    bare = ingested("formats/pcl_cdt/GSE17215.GPL3921.pcl")
    assert bare["X"].sel(column="GSM431121").mean() == pytest.approx(7.03714, abs=1e-5)
    assert bare["id"][0] == 10998


def test_gct(ingested):
    peptides = ingested("formats/gct/p100_v1_3.gct")
    notes = [name for name in peptides.data_vars if name.startswith("pr_") and "__" not in name]
    assert (len(notes), len(peptides.coords)) == (11, 1 + 19)
    assert (peptides["pert_iname"][0], peptides["pert_time"][0]) == ("DMSO", 3)
    small = ingested("formats/gct/small_v1_2.gct").isel(row=0)
    assert (small["Name"], small["Description"], small["X"][0]) == ("200814_at", "PSME1", 11.3819)


def test_h5ad(ingested):
    cells = ingested("formats/h5ad/pbmc68k_reduced.h5ad")
    kinds = counts(cells["bulk_labels"])
    assert (len(kinds), kinds["Dendritic"]) == (10, 240)
    converted = ingested("expression/pbmc68k_reduced_pca50.csv")
    assert_array_equal(cells["obs_names"], converted["barcode"])
    assert_allclose(cells["X_pca"][:, 49], converted["PC_50"], rtol=1e-5)


def test_10x(ingested):
    cells = ingested("formats/10x_mtx")
    assert (np.count_nonzero(cells["X"]), cells["X"].sum()) == (23_866, 41_549)
    assert (cells["barcode"][0], cells["X"][0, 457]) == ("AAACCCAAGGAGAGTA-1", 3)
    assert (cells["column"][0], cells["gene_id"][0]) == ("CH507-9B2.2", "ENSG00000279493")
    assert cells["X"].attrs["sparse"]


def test_hdf5(ingested, data):
    galaxies = ingested("formats/hdf5/dc2_training_9816.hdf5")
    assert [counts(galaxies[f"mag_{band}_lsst"])[99] for band in "ug"] == [714, 2]
    same = pd.read_parquet(data / "formats/parquet/dc2_training_9816.pq")
    pd.testing.assert_frame_equal(galaxies.to_pandas(), same, check_like=True, check_names=False)


def test_matlab(ingested, data):
    training = pd.read_csv(data / "classic/oil_flow.csv")
    arrays = ingested("formats/matlab/oil_3Class.mat")
    assert len(arrays.data_vars) == 9
    assert_array_equal(arrays["DataTrnLbls"].values.argmax(axis=1) + 1, training["class"])
    chosen = ingested("formats/matlab/oil_3Class.mat", table="DataTrn")
    assert_allclose(chosen["X"], training.drop(columns="class"))


def test_som_pak(ingested, data):
    iris = ingested("formats/som_pak/iris.data")
    assert iris["X"].sel(column="SepalL").mean() == pytest.approx(5.84333, abs=1e-5)
    assert ingested("formats/som_pak/animal.dat")["label"][0] == "Dove"
    nodes, *layout = read_codebook(data / "formats/som_pak/animal.cod")
    assert (nodes.shape, nodes[1, 0], layout) == ((12, 13), 0.135451, [(3, 4), False, None])


def test_a_codebook_places_its_data(data):
    animals = arm.open(data / "formats/som_pak/animal.dat")
    som = arm.SOM.from_codebook(data / "formats/som_pak/animal.cod")
    nodes = np.loadtxt(data / "formats/som_pak/animal.cod", skiprows=1)
    distances = np.linalg.norm(animals["X"].values[:, None] - nodes, axis=2)
    assert_array_equal(som.project(animals)["node"], distances.argmin(axis=1))
