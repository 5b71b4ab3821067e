"""The GPU path: on array-api-strict everywhere, and on CuPy where there is a device."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import astuple, replace
from unittest.mock import Mock

import array_api_strict
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import armillary as arm
from armillary.estimators import scan
from armillary.kernels import charts, dispatch, portable
from armillary.parallel import gpu
from armillary.stats.moments import Moments
from sheets import sheet, with_gaps

RNG = np.random.default_rng(0)
X = with_gaps(sheet(600)[0], 0.1)
EXTRAS = {"errors": RNG.uniform(0.01, 0.2, X.shape), "limits": RNG.choice([0] * 9 + [1], X.shape)}
WIDE = sheet(300, dispatch.MAX_FUSED_FEATURES + 6)[0]
SOM, GTM = arm.SOM(n_nodes=30, max_iter=3), arm.GTM(n_nodes=30, max_iter=3, algorithm="batch")
CASES = {
    "som": (SOM, X, EXTRAS),
    "gtm": (GTM, X, EXTRAS),
    "pps": (arm.PPS(n_nodes=30, max_iter=3, algorithm="online", projection="triangle"), X, EXTRAS),
    "wide som": (SOM, WIDE, {}),
    "wide gtm": (GTM, with_gaps(WIDE, 0.1), {}),
}
COMMAND_SECONDS = 120


def cupy_or_skip():
    return pytest.importorskip("cupy", reason="needs a GPU, which CI does not have")


def run_on_gpu(*command):
    """If the command hangs, it and its workers print the stacks of all their threads, and end."""
    line = [sys.executable, "-m", "armillary", *command, "--gpu"]
    variables = os.environ | {"PYTHONFAULTHANDLER": "1", "ARMILLARY_DEBUG": "1"}
    with subprocess.Popen(line, env=variables, start_new_session=True) as process:
        try:
            process.wait(COMMAND_SECONDS)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGABRT)
    assert process.returncode == 0


def test_the_commands_give_the_same_bits_on_a_worker_with_a_gpu(tmp_path):
    cupy_or_skip()
    sky = tmp_path / "sky.zarr"
    arm.simulate(sky, rows=600_000)
    # Unfolding ends on the sample, which a cluster's driver would sum on its CPU.
    options = ["--training", "em", "--algorithm", "batch", "--max-iter", "5"]
    for name, *where in (["here"], ["there", "--on", "1"]):
        model, placed = tmp_path / f"{name}.zarr", tmp_path / f"{name}-placed.zarr"
        run_on_gpu("fit", "pps", sky, "-o", model, *options, *where)
        run_on_gpu("project", model, sky, "-o", placed, *where)
    here, there = (arm.open(tmp_path / f"{name}-placed.zarr") for name in ("here", "there"))
    assert_array_equal(here.coordinates, there.coordinates)
    on_cpu = arm.load(tmp_path / "here.zarr").transform(arm.open(sky))
    assert np.isclose(here.coordinates, on_cpu, atol=5e-3).mean() > 0.999


@pytest.mark.parametrize("where", [[], ["--on", "1"]], ids=["here", "on a worker"])
def test_the_commands_map_a_catalogue(tmp_path, where):
    cupy_or_skip()
    sky, placed = tmp_path / "sky.zarr", tmp_path / "placed.zarr"
    arm.simulate(sky, rows=600_000)
    run_on_gpu("map", sky, "-o", placed, "--nodes", "500", *where)
    on_cpu = arm.load(placed).transform(arm.open(sky))
    assert np.isclose(arm.open(placed).coordinates, on_cpu, atol=1e-2).mean() > 0.999


@pytest.fixture(params=["strict", "cupy"])
def library(request, monkeypatch):
    if request.param == "cupy":
        return cupy_or_skip()
    monkeypatch.setattr(gpu, "_cupy", lambda: array_api_strict)
    monkeypatch.setattr(gpu, "_free_bytes", lambda: 10**9)
    return array_api_strict


@contextmanager
def no_kernel_on_the_host():
    choose = dispatch._implementation

    def checked(block, tuned):
        assert not len(block) or gpu.is_on_device(block.values)
        return choose(block, tuned)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "_implementation", checked)
        yield


@pytest.mark.parametrize("case", CASES)
def test_a_device_gives_the_processors_map(case, library):
    model, rows, extras = CASES[case]
    on_cpu, lazy = replace(model).fit(rows, **extras), da.from_array(rows, (250, -1))
    with no_kernel_on_the_host():
        on_gpu = replace(model, gpu=True).fit(lazy, **extras)
    assert_allclose(on_gpu.nodes_, on_cpu.nodes_, atol=2e-3)

    on_gpu.to_dataset()  # it measures the map's quality, on the host
    with no_kernel_on_the_host():
        placed, filled = on_gpu.project(lazy, **extras).compute(), on_gpu.impute(rows, **extras)
    expected = on_cpu.project(rows, **extras)
    for name in ("coordinates", "distance", "n_observed"):
        assert np.isclose(placed[name], expected[name], atol=1e-2).mean() > 0.99
    assert_allclose(filled, on_cpu.impute(rows, **extras), atol=2e-2)


@pytest.mark.parametrize(
    "model",
    [SOM, arm.PPS(n_nodes=30, max_iter=3), arm.NeighborEmbedding(n_nodes=40)],
    ids=["som", "pps", "embedding"],
)
def test_a_device_gives_the_processors_local_places(model, library):
    fitted = replace(model, gpu=True).fit(X, **EXTRAS)
    assert fitted.projection == "local"
    assert_allclose(fitted.nodes_, replace(model).fit(X, **EXTRAS).nodes_, atol=2e-3)
    placed = fitted.project(X, **EXTRAS)
    expected = fitted.set_params(gpu=False).project(X, **EXTRAS)
    for name in placed.attrs["results"]:
        assert np.isclose(placed[name], expected[name], atol=1e-3).mean() > 0.995, name


def test_a_maps_tables_are_uploaded_once_and_never_pickled(library, monkeypatch):
    model, uploads = replace(SOM).fit(WIDE).set_params(gpu=True), []
    for module, name in [(portable, "_Nodes"), (charts, "_upload")]:
        monkeypatch.setattr(module, name, spy := Mock(wraps=getattr(module, name)))
        uploads.append(spy)
    before = pickle.dumps(model.parameters_.mixture)
    model.transform(da.from_array(WIDE, (50, -1))).compute()
    assert [sum(gpu.is_on_device(c.args[1]) for c in spy.mock_calls) for spy in uploads] == [1, 1]
    assert pickle.dumps(model.parameters_.mixture) == before


def test_rows_on_a_device_are_scanned_there(library, monkeypatch):
    rows = np.c_[X + 1e6, np.full(len(X), np.nan)]
    found = Moments.of(gpu.HostView(library.asarray(rows)))
    assert_allclose(astuple(found), astuple(Moments.of(rows)), 1e-9)

    coded = np.where(np.arange(len(X))[:, None] % 100, X, [0, 0, -99, 0, 55.5, 0])
    models = SOM, replace(SOM, algorithm="online")
    expected = [replace(model).fit(X) for model in models]
    monkeypatch.setattr(scan, "on_host", None)  # no block may be copied whole
    for model, on_cpu in zip(models, expected, strict=True):
        assert_allclose(replace(model).fit(library.asarray(X)).nodes_, on_cpu.nodes_, atol=2e-3)
    with pytest.raises(arm.ArmillaryError, match=r"x2 in X holds -99 in 6 rows.*55\.5 in x4"):
        replace(SOM).fit(library.asarray(coded))


def test_the_driver_of_a_cluster_needs_no_gpu(client, monkeypatch):
    def pretend(worker_has_gpu, dask_worker):
        if worker_has_gpu:
            dask_worker.real_gpu = gpu._cupy, gpu._free_bytes
            gpu._cupy, gpu._free_bytes = lambda: array_api_strict, lambda: 10**9
        else:
            gpu._cupy, gpu._free_bytes = dask_worker.real_gpu

    monkeypatch.setitem(sys.modules, "cupy", None)
    expected = replace(GTM).fit(X).transform(X)
    client.run(pretend, True)
    try:
        for rows in (X, da.from_array(X, (250, -1))):
            model = replace(GTM, gpu=True).fit(rows)
            assert np.isclose(np.asarray(model.transform(rows)), expected, atol=1e-2).mean() > 0.99
    finally:
        client.run(pretend, False)
    assert model.quality_.n_held_out


def test_cupy_input_gives_the_processors_map():
    cupy = cupy_or_skip()
    on_gpu, on_cpu = replace(GTM).fit(cupy.asarray(X)), replace(GTM).fit(X)
    assert_allclose(on_gpu.transform(cupy.asarray(X)), on_cpu.transform(X), atol=1e-2)
    shares = on_gpu.responsibilities(cupy.asarray(X))
    assert_array_equal(shares.toarray(), on_gpu.responsibilities(X).toarray())


@pytest.mark.parametrize("name", ["PCA", "PPCA", "MixturePPCA", "Isomap", "Autoencoder"])
def test_a_model_for_processors_takes_cupy_input(name):
    cupy = cupy_or_skip()
    places = [getattr(arm, name)().fit_transform(rows) for rows in (cupy.asarray(X), X)]
    assert_allclose(*places, atol=1e-4)


def test_the_lack_of_cupy_is_reported_before_any_reading(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(arm.ArmillaryError, match="needs CuPy"):
        arm.SOM(gpu=True).fit("no such catalogue.zarr")
