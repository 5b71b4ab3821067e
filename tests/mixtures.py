"""Seeded blocks and mixtures for the kernels' tests."""

from dataclasses import fields, replace

import numpy as np
from numpy.testing import assert_allclose

from armillary.kernels.mixture import Mixture, Sums
from armillary.parallel.block import Block

KINDS = ["complete", "gaps", "errors", "limits", "gaps errors limits weights"]


def make_case(kind, alpha=1.0, n_rows=45, n_nodes=37, n_features=5, seed=0):
    """Rows about a curved sheet of nodes, narrow enough that most nodes do not matter."""
    rng = np.random.default_rng(seed)
    nodes = 2 * np.sin(rng.uniform(-2, 2, (n_nodes, 2)) @ rng.normal(size=(2, n_features)))
    tangents = None
    if alpha != 1:
        tangents = np.linalg.qr(rng.normal(size=(n_nodes, n_features, 2)))[0].swapaxes(1, 2)
    mixture = Mixture(nodes, np.full(n_features, 0.06), tangents=tangents, alpha=alpha)
    shape = (n_rows, n_features)
    values = (nodes[rng.integers(n_nodes, size=n_rows)] + rng.normal(0, 0.3, shape)).astype("f4")
    block = Block(values)
    if "gaps" in kind:
        values[rng.random(shape) < 0.3] = np.nan
        values[3:4] = np.nan
    if "errors" in kind:
        block = replace(block, errors=rng.uniform(0, 0.5, shape).astype("f4"))
    if "limits" in kind:
        block = replace(block, limits=rng.choice(np.int8([-1, 0, 0, 0, 0, 1]), shape))
    if "weights" in kind:
        block = replace(block, weights=rng.integers(0, 4, n_rows) * 1.5)
    return block, mixture


def assert_same_sums(actual, expected, tolerance=2e-5):
    for field in fields(Sums):
        a, b = np.broadcast_arrays(getattr(actual, field.name), getattr(expected, field.name))
        assert_allclose(a, b, atol=tolerance * max(np.abs(b).max(), 1), err_msg=field.name)


def distant_case(size, kind="complete"):
    """A case whose first rows each have one distant value, and the nodes farthest out that way."""
    block, mixture = make_case(kind, n_rows=20)
    features, signs = np.repeat(range(5), 2), np.tile([1, -1], 5)
    block.values[range(10), features] = signs * size
    if block.limits is not None:
        block.limits[range(10), features] = 0
    return block, mixture, (mixture.nodes[:, features] * signs).argmax(0)
