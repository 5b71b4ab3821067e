"""The GPU path: on array-api-strict everywhere, and on CuPy where there is a device."""

import subprocess
import sys
from dataclasses import replace

import array_api_strict
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import armillary as arm
from armillary.kernels import projection, sums
from armillary.parallel import gpu
from sheets import sheet, with_gaps

RNG = np.random.default_rng(0)
X = with_gaps(sheet(600)[0], 0.1)
EXTRAS = {"errors": RNG.uniform(0.01, 0.2, X.shape), "limits": RNG.choice([0] * 9 + [1], X.shape)}
MODELS = [
    arm.SOM(n_nodes=30, max_iter=3),
    arm.GTM(n_nodes=30, max_iter=3, algorithm="batch"),
    arm.PPS(n_nodes=30, max_iter=3, algorithm="online", projection="triangle"),
]


@pytest.fixture(params=["strict", "cupy"])
def library(request, monkeypatch):
    if request.param == "cupy":
        return pytest.importorskip("cupy", reason="needs a GPU, which CI does not have")
    monkeypatch.setattr(gpu, "_cupy", lambda: array_api_strict)
    monkeypatch.setattr(gpu, "_free_bytes", lambda: 10**9)
    return array_api_strict


@pytest.mark.parametrize("model", MODELS, ids=["som", "gtm", "pps"])
def test_a_device_gives_the_processors_map(model, library, monkeypatch):
    on_cpu = replace(model).fit(X, **EXTRAS)
    expected = on_cpu.project(X, **EXTRAS), on_cpu.impute(X, **EXTRAS)
    for tuned in (sums, projection):
        monkeypatch.setattr(tuned, "Search", None)  # no kernel may run on the host

    lazy = da.from_array(X, (250, -1))
    on_gpu = replace(model, gpu=True).fit(lazy, **EXTRAS)
    assert_allclose(on_gpu.nodes_, on_cpu.nodes_, atol=2e-3)
    placed = on_gpu.project(lazy, **EXTRAS)
    for name in ("coordinates", "distance", "n_observed"):
        assert np.isclose(placed[name], expected[0][name], atol=1e-2).mean() > 0.99
    assert_allclose(on_gpu.impute(X, **EXTRAS), expected[1], atol=2e-2)


def test_cupy_input_gives_the_processors_map():
    cupy = pytest.importorskip("cupy", reason="needs a GPU, which CI does not have")
    on_gpu, on_cpu = replace(MODELS[1]).fit(cupy.asarray(X)), replace(MODELS[1]).fit(X)
    assert_allclose(on_gpu.transform(cupy.asarray(X)), on_cpu.transform(X), atol=1e-2)


@pytest.mark.parametrize("name", ["PCA", "PPCA", "MixturePPCA", "Isomap", "Autoencoder"])
def test_a_model_for_processors_takes_cupy_input(name):
    cupy = pytest.importorskip("cupy", reason="needs a GPU, which CI does not have")
    places = [getattr(arm, name)().fit_transform(rows) for rows in (cupy.asarray(X), X)]
    assert_allclose(*places, atol=1e-4)


def test_the_commands_give_the_same_bits_on_a_worker_with_a_gpu(tmp_path):
    pytest.importorskip("cupy", reason="needs a GPU, which CI does not have")
    sky = tmp_path / "sky.zarr"
    arm.simulate(sky, rows=600_000)
    for name, *where in (["here"], ["there", "--on", "1"]):
        model, placed = tmp_path / f"{name}.zarr", tmp_path / f"{name}-placed.zarr"
        fit = ["fit", "pps", sky, "-o", model, "--algorithm", "batch", "--max-iter", "5"]
        for command in (fit, ["project", model, sky, "-o", placed]):
            subprocess.run(
                [sys.executable, "-m", "armillary", *command, "--gpu", *where], check=True
            )
    here, there = (arm.open(tmp_path / f"{name}-placed.zarr") for name in ("here", "there"))
    assert_array_equal(here.coordinates, there.coordinates)
    on_cpu = arm.load(tmp_path / "here.zarr").transform(arm.open(sky))
    assert_allclose(here.coordinates, on_cpu, atol=5e-3)


def test_the_lack_of_cupy_is_reported_before_any_reading(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(arm.ArmillaryError, match="needs CuPy"):
        arm.SOM(gpu=True).fit("no such catalogue.zarr")
