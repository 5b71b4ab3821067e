"""AnnData and Cell Ranger, and the sparse stores that they become."""

import tracemalloc

import anndata
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.io import mmwrite
from scipy.sparse import coo_array, csc_matrix, csr_array, csr_matrix, random_array

import armillary as arm
from armillary.io.readers import arrays as scratch
from armillary.io.readers import tenx
from armillary.store import columns, sparse

COUNTS = np.random.default_rng(0).poisson(0.6, (11, 4)).astype("i4")
BARCODES = [f"AAC-{n}" for n in range(11)]
SYMBOLS = ["CD3", "NA", "TBCE", "TBCE"]
UNIQUE = ["CD3", "NA", "TBCE", "TBCE-1"]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_ROWS", 4)
    monkeypatch.setattr(sparse, "CHUNK_VALUES", 5)
    monkeypatch.setattr(scratch, "PIECE_VALUES", 6)
    monkeypatch.setattr(tenx, "PIECE_BYTES", 40)


def cells(container=csr_matrix):
    obs = {
        "kind": pd.Categorical(["T", None, *"B" * 9]),
        "clone": pd.array([2**60 + 1, *[None] * 10]),
        "total": COUNTS.sum(axis=1),
    }
    adata = anndata.AnnData(
        container(COUNTS),
        pd.DataFrame(obs, BARCODES),
        pd.DataFrame({"total": COUNTS.sum(axis=0)}, UNIQUE),
        obsm={"X_pca": COUNTS[:, :2] / 2, "qc": pd.DataFrame({"depth": range(11)}, BARCODES)},
        layers={"twice": container(2 * COUNTS)},
    )
    adata.raw = anndata.AnnData(container(COUNTS[:, :3] + 1), var=pd.DataFrame(index=list("abc")))
    return adata


@pytest.fixture
def ingested(tmp_path, small_pieces):
    return lambda source, **more: arm.ingest(source, tmp_path / "out.zarr", overwrite=True, **more)


@pytest.mark.parametrize("form", ["object", "file", "backed", "zarr"])
@pytest.mark.parametrize("container", [np.array, csr_matrix, csc_matrix])
def test_anndata(tmp_path, ingested, container, form):
    source = cells(container)
    if form == "zarr":
        source.write_zarr(source := tmp_path / "cells.zarr")
    elif form != "object":
        source.write_h5ad(path := tmp_path / "cells.h5ad")
        source = path if form == "file" else anndata.read_h5ad(path, backed="r")
    table = ingested(source).compute()
    assert_array_equal(table["X"], COUNTS, strict=True)
    assert bool(table["X"].attrs.get("sparse")) == (container is not np.array)
    assert table["obs_names"].values.tolist() == BARCODES
    assert table["kind"].values.tolist()[:3] == ["T", "", "B"]
    assert (table["clone"][0], table["clone__null"].sum()) == (2**60 + 1, 10)
    assert_array_equal(table["X_pca"], COUNTS[:, :2] / 2)
    assert_array_equal(table["qc_depth"], range(11))
    assert_array_equal(table["column_total"], COUNTS.sum(axis=0))

    genes = ingested(source, table="twice", transpose=True)
    assert_array_equal(genes["X"], 2 * COUNTS.T)
    assert genes["var_names"].values.tolist() == UNIQUE
    assert_array_equal(ingested(source, table="raw")["X"].sel(column="c"), COUNTS[:, 2] + 1)
    with pytest.raises(arm.ArmillaryError, match="`table`: X, raw, twice"):
        ingested(source, table="counts")


def test_no_annotation_of_the_cells_is_lost(ingested):
    adata = cells()
    adata.obs["obs_names"] = "other"
    adata.obsm["tcr"] = pd.DataFrame({"chain": "TRB", "id": adata.obs["clone"]}, BARCODES)
    table = ingested(adata).compute()
    assert table["obs_names"].values.tolist() == BARCODES
    assert (table["obs_names-1"][0], table["tcr_chain"][0]) == ("other", "TRB")
    assert table["tcr_id"][0] == 2**60 + 1


def test_annotations_of_genes_that_differ_between_batches_are_named(ingested):
    other = cells()
    other.var["total"] += 1
    with pytest.warns(UserWarning, match="left out column_total"):
        ingested([cells(), other])


def test_views_and_dask_arrays(ingested):
    assert_array_equal(ingested(cells()[::2, 1:])["X"], COUNTS[::2, 1:])
    lazy = da.from_array(COUNTS, (3, 2)).map_blocks(csr_matrix, meta=csr_matrix((0, 0), dtype="i4"))
    matrix = ingested(anndata.AnnData(lazy))["X"]
    assert_array_equal(matrix, COUNTS)
    assert matrix.attrs["sparse"]


def test_rows_and_genes_can_be_chosen(ingested):
    table = ingested(cells(), columns=["obs_names", "TBCE*"], where="TBCE > 0")
    assert_array_equal(table["X"], COUNTS[COUNTS[:, 2] > 0, 2:])
    assert table["column"].values.tolist() == UNIQUE[2:]
    some = ingested(cells(), sample=3)
    assert_array_equal(some["X"], COUNTS[[BARCODES.index(n) for n in some["obs_names"].values]])


def test_batches_of_cells_make_one_sparse_store(tmp_path, client):
    for name, part in {"a": cells()[:5], "b": cells()[5:]}.items():
        part.copy().write_h5ad(tmp_path / f"{name}.h5ad")
    matrix = arm.ingest(tmp_path / "*.h5ad", tmp_path / "out.zarr")["X"]
    assert_array_equal(matrix, COUNTS)
    assert matrix.attrs["sparse"]


def test_anndata_itself_reads_the_stored_matrix(tmp_path, ingested):
    ingested(cells())
    stored = anndata.io.read_elem(zarr.open_group(tmp_path / "out.zarr/X", mode="r"))
    assert_array_equal(stored.toarray(), COUNTS)


def test_a_damaged_index_is_named(tmp_path, ingested):
    cells().write_h5ad(tmp_path / "cells.h5ad")
    with h5py.File(tmp_path / "cells.h5ad", "a") as file:
        file["X/indices"][-1] = 4
    with pytest.raises(arm.ArmillaryError, match=r"X in .*cells.h5ad, from row 9"):
        ingested(tmp_path / "cells.h5ad")


def save_market(folder, prefix="", genes="features"):
    mmwrite(folder / f"{prefix}matrix.mtx", coo_array(COUNTS.T))
    (folder / f"{prefix}barcodes.tsv").write_text("\n".join(BARCODES))
    (folder / f"{prefix}{genes}.tsv").write_text(
        "".join(f"E{n}\t{s}\n" for n, s in enumerate(SYMBOLS))
    )
    return folder / f"{prefix}matrix.mtx"


def save_hdf5(path, group, ids, symbols):
    matrix = csc_matrix(COUNTS.T)
    with h5py.File(path, "w") as file:
        arrays = {part: getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")}
        texts = {"barcodes": BARCODES, ids: [f"E{n}" for n in range(4)], symbols: SYMBOLS}
        file.create_group(group).update(arrays | {k: np.array(v, "S") for k, v in texts.items()})
    return path


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: save_market(folder).parent,
        lambda folder: save_market(folder, "GSM1_", "genes"),
        lambda folder: save_hdf5(folder / "v3.h5", "matrix", "features/id", "features/name"),
        lambda folder: save_hdf5(folder / "v2.h5", "GRCh38", "genes", "gene_names"),
    ],
)
def test_cell_ranger(tmp_path_factory, ingested, save):
    source = save(tmp_path_factory.mktemp("ranger"))
    table = ingested(source)
    assert_array_equal(table["X"], COUNTS, strict=True)
    assert table["barcode"].values.tolist() == BARCODES
    assert table["column"].values.tolist() == UNIQUE
    assert table["gene_id"].values.tolist() == ["E0", "E1", "E2", "E3"]
    assert_array_equal(ingested(source, transpose=True)["X"], COUNTS.T)


def test_antibodies_are_kept_but_are_features_only_when_named(tmp_path_factory, ingested):
    folder = save_market(tmp_path_factory.mktemp("ranger")).parent
    kinds = ["Antibody Capture", *["Gene Expression"] * 3]
    rows = [f"E{n}\t{SYMBOLS[n]}\t{kind}\n" for n, kind in enumerate(kinds)]
    (folder / "features.tsv").write_text("".join(rows))
    table = ingested(folder)
    assert_array_equal(table["X"], COUNTS)
    assert list(arm.PCA(2).fit(table).features_.names) == UNIQUE[1:]
    assert list(arm.PCA(2, features="X").fit(table).features_.names) == UNIQUE
    assert list(arm.PCA(2).fit(ingested(folder, exclude="CD3")).features_.names) == UNIQUE[1:]


@pytest.mark.parametrize("matrix", [COUNTS / 2, coo_array(COUNTS.T @ COUNTS), coo_array((3, 2))])
def test_other_matrix_market_files(tmp_path, ingested, matrix):
    mmwrite(tmp_path / "any.mtx", matrix)
    assert_array_equal(ingested(tmp_path / "any.mtx")["X"], coo_array(matrix).toarray())


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("matrix.mtx", lambda lines: lines[:15], "ends at line 15 with 12 of its"),
        ("matrix.mtx", lambda lines: [*lines[:15], "5 1 1", *lines[16:]], "line 16: Row index"),
        ("matrix.mtx", lambda lines: [*lines[:15], "2 1"], "line 16"),
        ("matrix.mtx", lambda lines: lines[:2], "line 3 should give"),
        ("barcodes.tsv", lambda lines: lines[:-1], "11 cells, but .*barcodes.tsv 10"),
        ("features.tsv", lambda lines: [], "features.tsv"),
    ],
)
def test_damaged_cell_ranger_files(tmp_path, ingested, name, damage, message):
    matrix, path = save_market(tmp_path), tmp_path / name
    path.write_text("\n".join(damage(path.read_text().splitlines())) + "\n")
    with pytest.raises(arm.ArmillaryError, match=message):
        ingested(matrix)
    path.unlink()
    with pytest.raises(arm.ArmillaryError, match=name):
        ingested(matrix)


@given(seed=st.integers(0, 99), n_pieces=st.integers(2, 6), span=st.slices(9))
def test_gathered_pieces_are_their_sum(seed, n_pieces, span):
    rng = np.random.default_rng(seed)
    pieces = [coo_array(rng.poisson(0.1, (9, 3))) for _ in range(n_pieces)]
    start, stop = sorted(np.clip(span.indices(9)[:2], 0, 9))
    rows = scratch.spill_sparse(iter(pieces), (9, 3)).read(start, stop)
    assert_array_equal(rows.toarray(), sum(pieces).toarray()[start:stop])


@pytest.mark.parametrize("container", [csr_array, csc_matrix])
def test_ingest_makes_not_even_a_block_dense(tmp_path, container):
    counts = container(random_array((20_000, 20_000), density=1e-4, rng=0, dtype="f4"))
    anndata.AnnData(counts).write_h5ad(tmp_path / "cells.h5ad")
    arm.ingest(cells(), tmp_path / "imports.zarr")
    tracemalloc.start()
    stored = arm.ingest(tmp_path / "cells.h5ad", tmp_path / "out.zarr")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stored["X"].data.blocks[0].nbytes / 4
    assert_array_equal(stored["X"][-5:], csr_array(counts)[-5:].toarray())
