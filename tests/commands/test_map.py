"""`map` does what `fit`, `project` and `explore` do in turn."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import armillary as arm
from armillary.commands.fit import Fit
from armillary.io import opener
from command_line import refusal, type_in

FEATURES = "--features 'colors(u, g, r, i, z)' --features r"


@pytest.fixture(autouse=True)
def sdss(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = (data / "survey/sdss_dr14_star_galaxy_qso.csv").read_text().splitlines()
    Path("sdss.csv").write_text("\n".join(lines[:401]))


def test_it_writes_what_fit_and_project_write():
    options = f"{FEATURES} --lattice hexagonal --nodes 64 --seed 3"
    fitted = type_in(f"fit som sdss.csv -o map.zarr {options}").out
    type_in("project map.zarr sdss.csv -o steps.zarr")
    mapped = type_in(f"map sdss.csv -o once.zarr --model som {options}").out

    once, steps = arm.open("once.zarr"), arm.open("steps.zarr")
    np.testing.assert_array_equal(once["coordinates"], steps["coordinates"])
    quality = arm.load("once.zarr").quality_
    assert mapped.splitlines()[1:] == fitted.splitlines()[1:] == str(quality).splitlines()
    assert not list(Path().glob("*.partial"))


def test_an_output_that_is_named_like_a_table_is_that_table():
    for output in "placed.zarr", "mapped.csv":
        type_in(f"map sdss.csv {FEATURES} -o {output}")
    type_in("project placed.zarr sdss.csv -o projected.csv")
    type_in("cluster placed.zarr --clusters 3 -o clustered.csv")
    type_in("export placed.zarr -o exported.csv")
    exported = pd.read_csv("exported.csv")
    for name in "mapped", "projected", "clustered":
        pd.testing.assert_frame_equal(pd.read_csv(f"{name}.csv")[exported.columns], exported)
    assert pd.read_csv("clustered.csv")["cluster"].nunique() == 3
    assert "armillary export" in refusal(f"map sdss.csv {FEATURES} -o cells.h5ad")
    assert ".zarr" in refusal("project placed.zarr sdss.csv -o more.csv --new-rows")


def test_without_an_output_it_serves_the_map_and_has_parsed_the_file_once(monkeypatch):
    from armillary.views.explorer.server import Site

    reads, waited, read_sources = [], [], opener.read_sources
    monkeypatch.setattr(opener, "read_sources", lambda *a: reads.append(a) or read_sources(*a))
    monkeypatch.setattr(Site, "wait", lambda site: waited.append(site.url))
    printed = type_in(f"map sdss.csv {FEATURES} --color class --no-browser").out
    assert "Neighbours kept" in printed
    assert printed.split()[-1:] == waited
    assert len(reads) == 1
    assert [path.name for path in Path().iterdir()] == ["sdss.csv"]


def test_the_explorer_gets_the_positions_the_images_and_the_wavelengths(monkeypatch):
    from armillary.views import explorer

    shown, site = [], explorer.Site
    monkeypatch.setattr(site, "wait", lambda _: None)
    monkeypatch.setattr(explorer, "Site", lambda *given: shown.extend(given) or site(*given))
    type_in(
        f"map sdss.csv {FEATURES} --model som --nodes 16 --no-browser --sky field,camcol "
        "--image-url 'http://localhost/{ra}/{node}' --wavelengths 355,477,623,762,913"
    )
    scene, *_, details = shown
    assert scene.atlas.position == ("field", "camcol")
    assert details.image_url == "http://localhost/{ra}/{node}"
    assert details.spectrum.columns == tuple("ugriz")


def test_it_is_a_step_of_a_recipe():
    Path("recipe.toml").write_text(
        '[steps.map]\ncommand = "map"\ncatalogue = "sdss.csv"\noutput = "placed.zarr"\n'
        'features = "colors(u, g, r, i, z)"\nmodel = "gtm"\nnodes = 64\nmax-iter = 5\n'
    )
    assert "map: Neighbours kept" in type_in("run recipe.toml").err
    assert isinstance(arm.load("placed.zarr"), arm.GTM)
    assert "map: up to date" in type_in("run recipe.toml").err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model gtm --toroidal", "--toroidal needs another --model: som."),
        ("--model som --projection mean", "--projection is 'mean'. Choose from"),
        ("--color clas", "has no column clas. The closest: class"),
        ("--color class -o placed.zarr", "--color is for the explorer"),
        ("--sky ra,dec -o placed.zarr", "--sky is for the explorer"),
        ("--sky ra,decl", "has no column decl"),
        ("--image-url 'http://localhost/{plates}'", "has no column plates"),
        ("--wavelengths 1,2", "a positive number for each of u, g, r, i, z"),
        ("--wavelengths 1,2,3,4,5 --reduce 3", "cannot go with --reduce"),
        ("--compare-nodes 16,64 --nodes 9", "--nodes sets the size"),
        ("--compare-nodes many", "Give whole numbers and commas"),
    ],
)
def test_a_wrong_option_is_refused_before_the_fit(options, message, monkeypatch):
    monkeypatch.setattr(Fit, "fitted", lambda *_: pytest.fail("The fit began."))
    assert message in refusal(f"map sdss.csv {FEATURES} {options}")


def test_sizes_are_compared_without_writing_also_on_components():
    printed = type_in(f"map sdss.csv {FEATURES} --reduce 3 --compare-nodes 4,100").out
    assert [line.split()[0] for line in printed.splitlines()[:3]] == ["nodes", "4", "100"]
    assert "On held-out rows, 100 nodes keep the most neighbours" in printed
    assert [path.name for path in Path().iterdir()] == ["sdss.csv"]


def test_diagnose_ends_with_a_verdict():
    rng = np.random.default_rng(0)
    sheet, noise = rng.random((2, 300, 2))
    columns = dict(zip("abxy", np.c_[sheet, noise].T, strict=True))
    arm.export(columns, "layouts.csv")
    line = "diagnose layouts.csv --features a --features b --embedding 'a;b' --embedding 'x;y'"
    good, poor, best = verdict = type_in(line).out.splitlines()[-3:]
    assert good.startswith("a;b is good: rows that lie together are alike")
    assert poor.startswith("x;y is poor: many rows that lie together are not alike")
    assert best == "a;b keeps neighbours best."
    assert json.loads(type_in(f"{line} --json").out)["verdict"].splitlines() == verdict
