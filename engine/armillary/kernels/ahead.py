"""On first use, a second process compiles the kernels that end a fit, while the fit begins.

Numba compiles one function at a time in a process, so the two meet only in the cache on disk.
"""

import atexit
import multiprocessing
import subprocess
import sys
from functools import cache

import numpy as np

from armillary.kernels import charts, dispatch
from armillary.kernels.compiler import awaits_caching
from armillary.kernels.mixture import Mixture
from armillary.kernels.neighbors import Balls
from armillary.parallel.block import Block
from armillary.parallel.blocks import CPU_COUNT


@cache
def compile_ahead() -> None:
    """Start that process, unless the kernels are cached, or no core is spare, as on a worker."""
    has_spare_core = CPU_COUNT > 1 and multiprocessing.parent_process() is None
    if has_spare_core and awaits_caching(charts.place_groups):
        quiet = subprocess.DEVNULL
        # -P keeps modules in the current folder from being imported.
        command = [sys.executable, "-P", "-m", __name__]
        process = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
        atexit.register(process.wait)
        atexit.register(process.kill)  # the last to be registered runs first


def use_late_kernels() -> None:
    """Call each kernel on a toy map, in the order in which a fit needs them."""
    nodes, ones = np.eye(2), np.ones(2)
    rows, mixture = Block(nodes), Mixture(nodes, ones)
    Balls.of(nodes).nearest(nodes, 1)
    tangents, candidates = np.ones((2, 2, 2), np.float32), np.array([[0], [1]], np.int32)
    toy = charts.Charts(nodes, candidates, tangents, ones, ones, ones)
    charts.local_places(rows, mixture, np.arange(2), toy)
    dispatch.posterior(rows, mixture, nodes)
    dispatch.nearest(rows, mixture)


if __name__ == "__main__":
    use_late_kernels()
