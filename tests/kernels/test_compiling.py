import os
import pickle
import subprocess
import sys

import numpy as np
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

import armillary as arm
from armillary.kernels import charts, projection
from armillary.kernels.ahead import use_late_kernels
from armillary.kernels.dispatch import place
from armillary.kernels.simd import LANES
from armillary.parallel.block import Block

SCRIPT = """
import logging, numpy as np
from armillary.kernels.mixture import Mixture

logging.basicConfig(level=logging.INFO)
Mixture(np.eye(20), np.ones(20)).patches
"""

# It runs no machine code, so it may claim a wider processor than the real one.
SENDER = """
import pickle, sys, numpy as np
from armillary.kernels.mixture import Mixture

mixture = Mixture(np.random.default_rng(0).normal(size=(300, 4)), np.ones(4))
pickle.dump((mixture.tiles.labels.shape[-1], mixture), sys.stdout.buffer)
"""


def run(script, **variables):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, check=True, env=os.environ | variables, capture_output=True)


def test_each_kind_of_processor_compiles_once_into_its_own_files_and_says_so(tmp_path):
    processors = [{}, {"NUMBA_CPU_NAME": "generic"}, {}]
    runs = [run(SCRIPT, NUMBA_CACHE_DIR=str(tmp_path), **processor) for processor in processors]
    assert [each.stderr.count(b"Compiling the kernels") for each in runs] == [1, 1, 0]
    assert len(list(tmp_path.rglob("*.nbi"))) == 2


def test_a_map_from_a_processor_of_another_width_finds_the_nearest_nodes():
    features = "" if LANES == 16 else "+avx512f"
    width, mixture = pickle.loads(run(SENDER, NUMBA_CPU_FEATURES=features).stdout)
    assert width != LANES
    rows = np.random.default_rng(1).normal(size=(500, 4))
    assert_array_equal(place(Block(rows), mixture)[0], cdist(rows, mixture.nodes).argmin(1))


def test_the_kernels_that_are_compiled_ahead_are_those_that_a_fit_then_needs():
    use_late_kernels()
    kernels = charts.place_groups, projection._find_posterior, projection._find_nearest
    ahead = [list(kernel.signatures) for kernel in kernels]
    rows = np.random.default_rng(2).normal(size=(200, 3))
    assert arm.GTM(n_nodes=16, max_iter=2).fit(rows).quality_.n_rows == 200
    assert [kernel.signatures for kernel in kernels] == ahead
    assert all(len(signatures) == 1 for signatures in ahead)
