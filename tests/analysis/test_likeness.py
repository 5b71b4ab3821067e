from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.neighbors import NearestNeighbors

import armillary as arm
from armillary.analysis import similarity
from armillary.kernels.neighbors import KdTree, NearestRows
from armillary.store.atomic import locked
from armillary.views.data.atlas import Atlas


def differences(values, row):
    """In plain float64, of every row."""
    squares = ((values - values[row].astype(float)) ** 2)[:, ~np.isnan(values[row])]
    sums = np.nan_to_num(squares, nan=2).sum(1)
    return np.sqrt(np.where(np.isnan(squares).all(1), np.inf, sums) / max(squares.shape[1], 1))


@pytest.fixture
def large(monkeypatch):
    """So that a few thousand rows are indexed, in several trees."""
    monkeypatch.setattr(similarity, "MAX_HELD_VALUES", 0)
    monkeypatch.setattr(similarity, "MAX_TREE_ROWS", 2000)


@given(
    st.integers(0, 2**31),
    st.lists(st.integers(1, 700), min_size=1, max_size=3),
    st.integers(1, 5),
    st.sampled_from([0, 0.1, 0.8]),
    st.integers(1, 90),
)
def test_trees_find_what_a_plain_scan_finds(seed, sizes, width, gaps, count):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(sum(sizes), width)).round(rng.integers(3)).astype(np.float32)
    values[rng.random(values.shape) < gaps] = np.nan
    starts = np.cumsum([0, *sizes[:-1]]).tolist()
    trees = {at: KdTree.of(values[at : at + size]) for at, size in zip(starts, sizes, strict=True)}
    row = rng.integers(sizes[0])
    found = NearestRows(trees[0].values_of(row), count).search(trees)
    exact = differences(values, row)
    assert len(set(found.rows)) == len(found.rows)
    assert_allclose(exact[found.rows], np.sort(exact[np.isfinite(exact)])[:count], atol=1e-5)


def test_a_search_opens_few_leaves():
    values = np.random.default_rng(0).normal(size=(100_000, 4)).astype(np.float32)
    found = NearestRows(values[7], 10).search({0: KdTree.of(values)})
    peer = NearestNeighbors(algorithm="brute").fit(values).kneighbors(values[[7]], 10, False)
    assert found.rows.tolist() == peer[0].tolist()
    assert found.n_compared < len(values) / 10


@pytest.mark.parametrize("way", ["held", "scanned", "indexed", "indexed from memory"])
def test_look_alikes_are_the_nearest_rows(frame, som, way, request):
    if way != "held":
        request.getfixturevalue("large")
    gappy = frame.assign(c=frame.c.where(frame.w > 0))
    placed = som.project(gappy)
    placed = placed if "memory" in way else placed.chunk(row=900)
    placed = placed if way == "scanned" else Atlas(placed)
    scaled = (gappy[["a", "b", "c"]].to_numpy() - som.scaling_.center) / som.scaling_.scale
    for row in 10, gappy.c.isna()[100:].idxmax(), 5999:
        found, exact = arm.look_alikes(placed, row, 150), differences(scaled, row)
        assert found.row_number.tolist() == exact.argsort()[1:151].tolist()
        assert_allclose(found.difference, exact[found.row_number], atol=1e-6)
    for row, message in (0, "no measurement"), (6000, "no row 6000"), (7.5, "no row 7.5"):
        with pytest.raises(arm.ArmillaryError, match=message):
            arm.look_alikes(placed, row)


def test_the_index_is_kept_until_its_rows_change(frame, som, tmp_path, large, client):
    def project(rows):
        sky = arm.ingest(rows, tmp_path / "sky.zarr", overwrite=True)
        arm.write_projection(som.project(sky), store, overwrite=True)
        return arm.look_alikes(som.project(rows), 10)

    store, index = tmp_path / "placed.zarr", tmp_path / "placed.zarr.alike"
    expected = project(frame)
    assert arm.look_alikes(store, 10).equals(expected)
    for chunk in (tmp_path / "sky.zarr").glob("[abc]/c*"):
        chunk.unlink()
    assert arm.look_alikes(store, 10).equals(expected)

    expected = project(frame[::-1])
    assert arm.look_alikes(store, 10).equals(expected)
    placed = arm.open(store)
    assert not arm.look_alikes(placed.assign(a=placed["a"] / 9), 10).equals(expected)
    assert arm.look_alikes(store, 10).equals(expected)

    index.write_text("Someone's notes")
    assert arm.look_alikes(store, 10).equals(expected)
    assert index.read_text() == "Someone's notes"


@pytest.mark.parametrize("obstacle", ["little room", "another writer"])
def test_without_a_place_for_the_index_rows_are_scanned(
    frame, som, tmp_path, large, monkeypatch, caplog, obstacle
):
    store, index = tmp_path / "placed.zarr", tmp_path / "placed.zarr.alike"
    arm.write_projection(som.project(frame), store)
    expected = arm.look_alikes(som.project(frame), 10)
    with monkeypatch.context() as patch, ExitStack() as stack:
        if obstacle == "little room":
            patch.setattr(similarity, "disk_usage", lambda _: SimpleNamespace(free=200_000))
        else:
            stack.enter_context(locked(index, "writing"))
        assert arm.look_alikes(store, 10).equals(expected)
    assert "without an index" in caplog.text
    assert "Writing an index" not in caplog.text
    assert not index.exists()
    assert arm.look_alikes(store, 10).equals(expected)
    assert f"kiB to {index}" in caplog.text


def test_a_row_is_known_by_its_id_or_its_name(frame, som):
    genes = pd.Series(range(len(frame))).map("G{}".format)
    atlas = Atlas(som.project(frame.assign(gene=genes, rank=np.arange(len(frame)) + 1)))
    for row in 77, "77", 2**60 + 77, str(2**60 + 77), "G77", "gene=G77", "rank = 78":
        assert arm.look_alikes(atlas, row).attrs["like_row"] == 77
    for row, message in ("high", "Several rows"), ("G", "nothing in source_id"), ("", "no row"):
        with pytest.raises(arm.ArmillaryError, match=message):
            arm.look_alikes(atlas, row)
