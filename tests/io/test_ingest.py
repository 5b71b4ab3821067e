import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from astropy.table import Table
from scipy.sparse import csr_array

import armillary as arm
from armillary.io import opener
from armillary.io.readers import text
from armillary.stats.sampling import keys_of
from armillary.store import columns, sparse
from tables import contents

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path, row_group_size=150),
    "fits": lambda frame, path: Table.from_pandas(frame).write(path),
    "vot": lambda frame, path: Table.from_pandas(frame).write(path, format="votable"),
}


def stars(first=0, n=1000):
    ids = np.arange(first, first + n)
    return pd.DataFrame({"id": ids, "g": 15 + ids % 97 / 8, "class": np.where(ids % 3, "G", "S")})


@pytest.fixture(autouse=True)
def in_small_pieces(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(columns, "BLOCK_ROWS", 128)
    monkeypatch.setattr(text, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(opener, "SMALL_BYTES", 5000)
    monkeypatch.setattr(opener, "MAX_HELD_BYTES", 5000)


@pytest.fixture(params=WRITERS)
def path(request):
    WRITERS[request.param](stars(), name := f"stars.{request.param}")
    return name


def test_a_filter_may_use_a_column_that_is_dropped(path):
    sky = arm.ingest(
        path, "t.zarr", columns=["i*", "g"], exclude="g", where="g < 20 and class == 'S'"
    )
    assert contents(sky) == stars().query("g < 20 and `class` == 'S'")[["id"]].to_dict("list")


def test_a_count_is_exact_seeded_and_spread_over_the_file(path):
    def draw(seed, **options):
        return contents(arm.ingest(path, "t.zarr", seed=seed, overwrite=True, **options))["id"]

    ids = draw(1, sample=300, where="class == 'G'")
    assert len(set(ids)) == 300
    assert ids == sorted(ids) == draw(1, sample=300, where="class == 'G'")
    assert all(number % 3 for number in ids)
    assert np.histogram(ids, 4, (0, 1000))[0].min() > 50
    assert draw(1, sample=10) != draw(2, sample=10)
    assert 150 < len(draw(0, sample=0.2)) < 250
    assert len(draw(0, sample=5000)) == 1000


def test_files_of_any_format_and_column_order_make_one_catalogue(tmp_path, client):
    (tmp_path / "parts").mkdir()
    for number, (suffix, write) in enumerate(WRITERS.items()):
        part = stars(300 * number, 300)
        write(part.iloc[:, :: (-1) ** number], f"parts/part{8 + number}.{suffix}")
    for name in "README.txt", ".hidden.csv", "_SUCCESS", "plot.png":
        (tmp_path / "parts" / name).write_text("not, a\ntable")
    files = [f"part{8 + n}.{suffix}" for n, suffix in enumerate(WRITERS) for _ in range(300)]
    expected = stars(0, 1500).assign(file=files).to_dict("list")
    for number, source in enumerate(["parts", "parts/part*", ["parts/part8.csv", "parts"]]):
        assert contents(arm.ingest(source, f"{number}.zarr")) == expected
    assert contents(arm.open("parts")) == expected


def test_a_column_that_some_files_lack_is_kept_only_when_named():
    parts = [pd.DataFrame({"id": [1], "g": [1.5]}), pd.DataFrame({"id": [2], "G": [7]})]
    with pytest.raises(arm.ArmillaryError, match=r"lacks G.*`columns`"):
        arm.ingest(parts, "t.zarr")
    assert contents(arm.ingest(parts, "t.zarr", columns="*")) == {
        "id": [1, 2],
        "g": [1.5, None],
        "G": [None, 7],
    }


def test_types_widen_across_files(tmp_path):
    (tmp_path / "a.csv").write_text("id,x,z\n12,1,\n")
    (tmp_path / "b.csv").write_text("id,x,z\n007,1.5,3\n")
    assert contents(arm.open("?.csv")) == {
        "id": ["12", "007"],
        "x": [1, 1.5],
        "z": [None, 3],
        "file": ["a.csv", "b.csv"],
    }


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (Table({"x": [1]}, units={"x": "mJy"}), "in Jy elsewhere, but in mJy"),
        (Table({"x": ["a"]}), "'x' is int64 in the Table, but not"),
        (Table({"x": [[1, 2]]}), r"shape \(\) .* \(2,\)"),
        (Table({"x": [0.5]}), "cannot be kept exactly"),
    ],
)
def test_files_that_disagree_are_refused(other, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.ingest([Table({"x": [2**60 + 1]}, units={"x": "Jy"}), other], "t.zarr")


def test_missing_values_become_nulls_and_nothing_else_changes():
    table = {
        "id": [2**60, 2**60 + 1],
        "g": np.array([-99.9, 99], "f4"),
        "flux": np.array([[-99.9, 0], [0, 1]]),
        "name": ["x", "unknown"],
        "flag": np.array([1, 2], "u1"),
    }
    sky = arm.ingest(table, "t.zarr", missing=[-99.9, -9999, f"id={2**60}", "flux[1]=0", "unknown"])
    assert contents(sky) == {
        "id": [None, 2**60 + 1],
        "g": [None, 99],
        "flux": [[None, None], [0, 1]],
        "name": ["x", ""],
        "flag": [1, 2],
    }


def test_a_word_named_as_missing_leaves_a_column_numeric(tmp_path):
    (tmp_path / "a.csv").write_text("id,g\n" + "1,2.5\n" * 900 + "2,bad\n")
    with pytest.raises(
        arm.ArmillaryError, match="needs numbers in g, which holds 'bad' in line 902"
    ):
        arm.ingest("a.csv", "t.zarr", where="g < 3")
    assert contents(arm.ingest("a.csv", "t.zarr", missing="g=bad"))["g"] == [2.5] * 900 + [None]


def test_a_filter_never_takes_a_sentinel_for_a_measurement():
    frame = stars().assign(g=lambda frame: frame.g.where(frame.id % 100 > 0, -99))
    with pytest.raises(arm.ArmillaryError, match="g in the DataFrame holds -99 in 10 rows"):
        arm.ingest(frame, "t.zarr", where="g < 20")
    kept = arm.ingest(frame, "t.zarr", where="g < 20", missing=-99)
    assert kept.sizes["row"] == frame.g.between(0, 19.99).sum()


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_matrix_keeps_its_labels_through_stacking_and_choosing(is_sparse):
    counts = np.arange(900).reshape(300, 3) % 7
    dims = ("row", "gene")
    matrix = sparse.in_memory(csr_array(counts), (100,) * 3, dims) if is_sparse else (dims, counts)
    cells = xr.Dataset(
        {"X": matrix, "n": ("row", np.arange(300))},
        {"gene": ["CD3", "CD4", "MT1"], "length": ("gene", [1, 2, 3])},
        {"features": {"features": ["X"]}},
    )
    kept = arm.ingest(
        [cells, cells], "t.zarr", where="CD4 > 3 and n < 200 and MT1 < 9", exclude="MT*"
    )
    wanted = counts[:200][counts[:200, 1] > 3, :2].tolist()
    assert kept["X"].values.tolist() == wanted * 2
    assert kept["X"].attrs.get("sparse", False) == is_sparse
    assert kept["length"].values.tolist() == [1, 2]
    assert kept.attrs["features"] == {"features": ["X"]}
    with pytest.raises(arm.ArmillaryError, match="same columns"):
        arm.ingest([cells, cells.assign_coords(gene=["a", "b", "c"])], "u.zarr")


def test_a_store_is_a_source_but_never_its_own_output():
    arm.ingest(stars(), "all.zarr")
    assert contents(arm.ingest("all.zarr", "few.zarr", where="id < 3"))["id"] == [0, 1, 2]
    for source in "all.zarr", arm.open("all.zarr"):
        with pytest.raises(arm.ArmillaryError, match="destroy the input"):
            arm.ingest(source, "all.zarr", overwrite=True)


def test_a_url(path, tmp_path):
    memory = fsspec.filesystem("memory")
    memory.put(path, f"/{tmp_path.name}/{path}")
    for url in f"memory://{tmp_path.name}/{path}", f"memory://{tmp_path.name}/*":
        assert contents(arm.ingest(url, "t.zarr", overwrite=True)) == stars().to_dict("list")


def test_a_web_server_and_no_secret_in_the_store(path, tmp_path):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            root = f"http://me:secret@127.0.0.1:{server.server_port}"
            sky = arm.ingest(f"{root}/{path}?token=secret", "t.zarr")
            with pytest.raises(arm.ArmillaryError, match=r"absent\.csv does not exist") as fault:
                arm.ingest(f"{root}/absent.csv?token=secret", "u.zarr")
        finally:
            server.shutdown()
    assert contents(sky) == stars().to_dict("list")
    assert "secret" not in (tmp_path / "t.zarr/zarr.json").read_text() + str(fault.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sources": "absent.csv"}, "absent.csv does not exist"),
        ({"sources": "*.fits"}, r"No file matches \*.fits"),
        ({"sources": []}, "at least one file"),
        ({"columns": "clas"}, "no column clas. The closest: class"),
        ({"exclude": "*"}, "leaves no column"),
        ({"where": "g > 500"}, "no rows that meet"),
        ({"where": "r > 5"}, "no column r"),
        ({"sample": 1.5}, "fraction below 1 or a count"),
        ({"format": "xls"}, "no format 'xls'"),
        ({"hdu": 1}, "no option 'hdu'.*table"),
    ],
)
def test_a_bad_request_leaves_the_store_as_it_was(options, message, tmp_path):
    WRITERS["csv"](stars(n=5), "a.csv")
    before = arm.ingest("a.csv", "t.zarr").attrs["id"]
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.ingest(**{"sources": "a.csv", "output": "t.zarr", "overwrite": True} | options)
    assert arm.open("t.zarr").attrs["id"] == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "t.zarr"]


@pytest.mark.parametrize("name", ["ids.csv", "ids.parquet"])
def test_a_sample_is_the_rows_with_the_lowest_keys_however_the_file_is_cut(name):
    frame = pd.DataFrame({"id": np.arange(2000)})
    frame.to_csv("ids.csv", index=False)
    frame.to_parquet("ids.parquet", row_group_size=70)
    lowest = np.sort(np.argsort(keys_of(0, 2000, 3))[:25])
    assert arm.ingest(name, "few.zarr", sample=25, seed=3)["id"].values.tolist() == lowest.tolist()
