"""The fused GPU kernels against the portable ones: on a device, and thread by thread in Python."""

import sys
from dataclasses import replace
from importlib import import_module
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import erfcx

from armillary.kernels import dispatch, portable
from armillary.kernels.mixture import Mixture
from armillary.parallel.block import Block
from mixtures import KINDS, assert_same_sums, distant_case, make_case

PACKAGE = "armillary.kernels.cuda"


class PlainPython:
    """Stands in for `cuda.runtime`. No thread waits for another, so they can run in turn."""

    xp, exp, log, erfcx, quotient = np, np.exp, np.log, erfcx, np.divide
    jit = property(lambda self: self)

    def rawkernel(self, device=False):
        return lambda function: function

    def launch(self, kernel, n_threads, together, *arguments):
        with np.errstate(all="ignore"):
            for self.thread in range(n_threads + -n_threads % together):
                kernel(*arguments)

    def grid(self, _):
        return self.thread

    def range(self, *bounds, unroll):
        return range(*bounds)

    def registers(self, *shape):
        return np.full(shape, np.nan, np.float32)

    def lowest_bit(self, bits):
        return (int(bits) & -int(bits)).bit_length() - 1

    def load_four(self, layer, d, flat, index):
        assert index % 4 == 0
        layer[d : d + 4] = flat[index : index + 4]

    def store_four(self, layer, d, flat, index):
        flat[index : index + 4] = layer[d : d + 4]

    def atomic_or(self, words, index, bits):
        words[index] |= bits


@pytest.fixture(scope="module", params=["python", "cupy"])
def gpu(request):
    """The kernels, the way to their device, and how many rows it can take."""
    if request.param == "cupy":
        cupy = pytest.importorskip("cupy", reason="needs a GPU, which CI does not have")
        yield import_module(f"{PACKAGE}.fused"), cupy.asarray, 20_000
        return
    sys.modules[f"{PACKAGE}.runtime"] = PlainPython()
    yield import_module(f"{PACKAGE}.fused"), np.asarray, 40
    for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
        del sys.modules[name]


def decisive_case(*shape):
    """Without the rows that hold only limits: in float32, all nodes well beyond those are tied."""
    block, mixture = make_case(*shape, n_nodes=70)
    present = ~np.isnan(block.values)
    measured = present if block.limits is None else present & (block.limits == 0)
    return block[measured.any(1) | ~present.any(1)], mixture


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("hard", "alpha"), [(True, 1), (False, 1), (False, 0.4)])
def test_sums(gpu, kind, hard, alpha):
    fused, move, n_rows = gpu
    block, mixture = decisive_case(kind, alpha, n_rows)
    if hard and "errors" in kind:
        mixture = replace(mixture, variance=np.linspace(0.02, 0.1, 5), error_gain=1.7)
    found = fused.sum_rows(block.converted(move), mixture, hard)
    assert_same_sums(found, portable.sum_rows(block, mixture, hard))


@pytest.mark.parametrize("kind", KINDS)
def test_places(gpu, kind):
    fused, move, n_rows = gpu
    block, mixture = decisive_case(kind, 1.9, n_rows)
    table = np.random.default_rng(1).normal(size=(70, 3))
    found = fused.posterior(block.converted(move), mixture, table, False)
    expected = portable.posterior(block, mixture, table, False)
    same = found.node == expected.node
    assert same.mean() > 0.999
    assert_allclose(found.distance[same], expected.distance[same], atol=1e-4)
    for actual, column in zip(found[2:], expected[2:], strict=True):
        assert_allclose(actual, column, atol=1e-4)

    mixture = replace(mixture, tangents=None, alpha=1.0)
    found, expected = (
        fused.nearest(block.converted(move), mixture),
        portable.nearest(block, mixture),
    )
    assert (found.node == expected.node).mean() > 0.999
    assert (found.runner_up == expected.runner_up).mean() > 0.99
    assert_allclose(found.distance, expected.distance, atol=1e-4)


def test_the_nearest_node_is_exact_where_float32_sees_a_tie(gpu):
    fused, move, n_rows = gpu
    rng = np.random.default_rng(0)
    nodes = rng.normal(size=(100, 5))
    pairs = cdist(nodes, nodes).argsort(1)[rng.integers(100, size=n_rows), :2]
    values = nodes[pairs].mean(1) + rng.normal(0, 1e-9, (n_rows, 5))
    found = fused.nearest(Block(move(values)), Mixture(nodes, np.ones(5)))
    assert_array_equal(found.node, cdist(values, nodes).argmin(1))


@pytest.mark.parametrize(("kind", "n_features"), [("complete", 21), (KINDS[-1], 40)])
def test_many_slices_give_the_same_bits_in_every_run(gpu, kind, n_features, monkeypatch):
    fused, move, n_rows = gpu
    block, mixture = make_case(kind, 1, 2 * n_rows, min(n_rows, 1001), n_features)
    monkeypatch.setattr(fused, "SLICE_BYTES", 250 * n_rows)
    monkeypatch.setattr(fused, "_upload_map", upload := Mock(wraps=fused._upload_map))
    first, second = (fused.sum_rows(block.converted(move), mixture, False) for _ in range(2))
    assert_same_sums(first, portable.sum_rows(block.converted(move), mixture, False), 2e-4)
    assert_same_sums(first, second, 0)
    assert upload.call_count == 1


def test_a_wild_value_spoils_no_other_row(gpu):
    fused, move, _ = gpu
    block, mixture = make_case("limits")
    before = fused.posterior(block.converted(move), mixture, mixture.nodes[:, :2], False)
    block.values[0] = 1e30
    after = fused.posterior(block.converted(move), mixture, mixture.nodes[:, :2], False)
    assert np.isfinite(after.mean).all()
    assert_array_equal(after.mean[1:], before.mean[1:])


@pytest.mark.parametrize("size", [1e8, 1e30])
def test_a_distant_row_lies_at_its_nearest_node(gpu, size, monkeypatch):
    fused, move, _ = gpu
    monkeypatch.setattr(dispatch, "_implementation", lambda block, tuned: fused)
    block, mixture, nodes = distant_case(size)
    found = dispatch.posterior(block.converted(move), mixture, mixture.nodes[:, :2])
    assert_array_equal(found.node[:10], nodes)
    assert_allclose(found.mean[:10], mixture.nodes[nodes, :2], atol=1e-6)
    assert_array_equal(dispatch.nearest(block.converted(move), mixture).node[:10], nodes)
