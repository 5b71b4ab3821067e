"""Stores at a URL, on S3 and web servers that these tests start on loopback."""

import os
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from uuid import uuid4

import fsspec
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from anndata import AnnData
from moto.server import ThreadedMotoServer

import armillary as arm
from armillary.store import columns
from command_line import type_in

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(100, 3)), columns=["a", "b", "[Fe/H]"]).assign(
    name=[f"é{number}" for number in range(100)], seen=np.arange(100).astype("M8[s]"), flag=0
)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """With dummy keys and its own endpoint, so that nothing is looked up anywhere else."""
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    nowhere = str(tmp_path_factory.mktemp("aws") / "none")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": nowhere,
            "AWS_SHARED_CREDENTIALS_FILE": nowhere,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        options = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
        patch.setitem(fsspec.config.conf, "s3", options)
        system = fsspec.filesystem("s3")
        system.mkdir("sky")
        yield system
    server.stop()


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "BLOCK_ROWS", 64)
        arm.ingest(FRAME, folder / "sky.zarr")
    type_in(f"fit pca {folder}/sky.zarr --features a --features b -o {folder}/model.zarr")
    type_in(f"project {folder}/model.zarr {folder}/sky.zarr -o {folder}/placed.zarr")
    return folder


def upload(s3, folder, url=None):
    url = url or f"s3://sky/{uuid4().hex}"
    for file in folder.rglob("*"):
        if file.is_file():
            s3.pipe_file(f"{url}/{file.relative_to(folder)}", file.read_bytes())
    return url


@pytest.fixture(scope="module")
def remote(s3, local):
    return upload(s3, local)


@pytest.mark.parametrize("name", ["sky.zarr", "model.zarr", "placed.zarr/"])
def test_each_kind_of_store_opens(local, remote, name):
    xr.testing.assert_equal(arm.open(f"{remote}/{name}").load(), arm.open(local / name))


def test_a_projection_has_its_model_and_the_catalogue_beside_it(local, remote):
    placed = arm.open(f"{remote}/placed.zarr")
    assert placed["a"].encoding["origin"].link.path == f"{remote}/sky.zarr"
    found, expected = arm.load(f"{remote}/placed.zarr"), arm.load(local / "model.zarr")
    np.testing.assert_array_equal(found.transform(FRAME), expected.transform(FRAME))


def test_a_projection_uploaded_alone_finds_its_catalogue_where_it_was(s3, local):
    placed = arm.open(upload(s3, local / "placed.zarr"))
    assert placed["a"].encoding["origin"].link.path == str(local / "sky.zarr")


def test_commands_read_urls_and_link_to_them(local, remote, tmp_path):
    type_in(f"project {remote}/model.zarr {remote}/sky.zarr -o {tmp_path}/placed.zarr")
    placed = arm.open(tmp_path / "placed.zarr")
    assert placed.attrs["catalogue"]["path"] == f"{remote}/sky.zarr"
    xr.testing.assert_equal(placed.load(), arm.open(local / "placed.zarr"))
    type_in(f"export {remote}/placed.zarr -o {tmp_path}/rows.csv")
    assert pd.read_csv(tmp_path / "rows.csv")["name"].tolist() == FRAME["name"].tolist()
    type_in(f"ingest {remote}/sky.zarr -o {tmp_path}/copy.zarr")
    xr.testing.assert_equal(arm.open(tmp_path / "copy.zarr"), arm.open(local / "sky.zarr"))
    assert "[Fe/H]" in type_in(f"info {remote}/placed.zarr").out


def test_a_sparse_matrix_is_read(s3, tmp_path):
    counts = scipy.sparse.random_array((30, 5), density=0.3, format="csr", rng=0)
    arm.ingest(AnnData(counts), tmp_path / "cells.zarr")
    stored = arm.open(upload(s3, tmp_path / "cells.zarr"))
    np.testing.assert_array_equal(stored["X"], counts.toarray())


def test_a_lost_damaged_or_replaced_store_is_an_error(s3, local, tmp_path):
    url = upload(s3, local / "sky.zarr")
    stored = arm.open(url)
    s3.rm_file(f"{url}/a/c.1")
    content = s3.cat_file(f"{url}/b/c.0")
    s3.pipe_file(f"{url}/b/c.0", content[:100] + bytes(8) + content[108:])
    for name in "ab":
        with pytest.raises(arm.ArmillaryError, match=f"{name} in {url}.*missing or damaged"):
            stored[name].compute()
    arm.ingest(FRAME, tmp_path / "new.zarr")
    upload(s3, tmp_path / "new.zarr", url)
    with pytest.raises(arm.ArmillaryError, match="was replaced"):
        stored["flag"].compute()


def test_without_s3fs_the_message_says_what_to_install(remote, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3")
    with pytest.raises(arm.ArmillaryError, match=r"pip install 'armillary\[s3\]'"):
        arm.open(f"{remote}/sky.zarr")


def test_workers_read_from_a_web_server(local, client):
    handler = partial(SimpleHTTPRequestHandler, directory=local)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            placed = arm.open(f"http://127.0.0.1:{server.server_port}/placed.zarr").load()
        finally:
            server.shutdown()
    xr.testing.assert_equal(placed, arm.open(local / "placed.zarr"))
