"""The package as users get it. Its dependencies are this environment's."""

import os
import shutil
import subprocess
import sys

import pytest
from uv import find_uv_bin

from processes import ROOT

RECIPE = """
[steps]
sky = {{ command = "ingest", sources = "{table}", output = "sky.zarr" }}
map.command = "fit som"
map.catalogue = "sky.zarr"
map.features = ["u - g", "g - r", "r - i", "i - z", "r"]
map.output = "map.zarr"
placed = {{ command = "project", model = "map.zarr", catalogue = "sky.zarr", output = "p.zarr" }}
page = {{ command = "report", placed = "p.zarr", color = "class", output = "report.html" }}
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {p.relative_to(folder): p.read_bytes() for p in files if "__pycache__" not in p.parts}


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    """The working tree, installed from a wheel and from a Git repository."""
    folder = tmp_path_factory.mktemp("installs")
    source = folder / "source"
    shutil.copytree(ROOT / "engine", source / "engine")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "--message=All"]):
        run(*git, *arguments)

    uv = find_uv_bin()
    here = ["--python", sys.executable, "--no-build-isolation", "--no-index", "--no-cache"]
    run(uv, "build", "--wheel", source, "--out-dir", folder, *here)
    origins = {"wheel": next(folder.glob("*.whl")), "git": f"git+{source.as_uri()}"}
    for name, origin in origins.items():
        run(uv, "pip", "install", origin, "--no-deps", "--target", folder / name, *here)
    return folder / "wheel", folder / "git"


def test_both_installs_hold_the_whole_package(installs):
    for install in installs:
        traceless = {"PYTHONPATH": install, "PYTHONDONTWRITEBYTECODE": "1"}
        assert contents(install / "armillary") == contents(ROOT / "engine/armillary")
        assert run(install / "bin/armillary", "--version", env=traceless)


def test_the_main_job_runs_from_a_read_only_install_and_home(installs, data, tmp_path):
    """From Git: the wheel's files are the same."""
    install, home = installs[1], tmp_path / "home"
    home.mkdir()
    run("chmod", "-R", "a-w", install, home)
    # Root would write there all the same.
    obedient = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    options = {"cwd": tmp_path, "env": {"PATH": os.defpath, "HOME": home, "PYTHONPATH": install}}
    table = data / "survey/sdss_dr14_star_galaxy_qso.csv"
    (tmp_path / "job.toml").write_text(RECIPE.format(table=table))

    found = run(sys.executable, "-Bc", "import armillary; print(armillary.__file__)", **options)
    assert found.startswith(str(install))
    run(*obedient, install / "bin/armillary", "run", "job.toml", **options)
    assert "QSO" in (tmp_path / "report.html").read_text()
    assert not [*home.iterdir(), *install.rglob("__pycache__")]
