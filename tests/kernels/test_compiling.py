import os
import subprocess
import sys

SCRIPT = """
import logging, numpy as np
from armillary.kernels.mixture import Mixture

logging.basicConfig(level=logging.INFO)
Mixture(np.eye(20), np.ones(20)).patches
"""


def test_only_the_first_process_compiles_and_it_says_so(tmp_path):
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, "capture_output": True}
    runs = [subprocess.run([sys.executable, "-c", SCRIPT], check=True, **options) for _ in range(2)]
    assert [run.stderr.count(b"Compiling the kernels") for run in runs] == [1, 0]
