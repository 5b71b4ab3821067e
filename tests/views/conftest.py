import shutil
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest

import armillary as arm
from armillary.io.projections import write_projection
from visitor import MARKUP, Visitor


@pytest.fixture(scope="session")
def survey():
    """In memory, with ids that a double cannot hold."""
    sky = arm.simulate(rows=6000).compute()
    return sky.assign(id=sky["id"] + 2**60)


@pytest.fixture(scope="session")
def maps(survey, tmp_path_factory):
    """A stored projection on each surface."""
    folder = tmp_path_factory.mktemp("maps")
    sky = arm.ingest(survey, folder / "sky.zarr")
    models = {
        "sphere": arm.PPS(n_nodes=150, max_iter=4),
        "plane": arm.GTM(grid=(9, 12), max_iter=4),
        "torus": arm.SOM(
            grid=(8, 10), lattice="hexagonal", toroidal=True, max_iter=6, projection="node"
        ),
    }
    for surface, model in models.items():
        write_projection(model.fit(sky).project(sky), folder / f"{surface}.zarr")
    return {surface: folder / f"{surface}.zarr" for surface in models}


@pytest.fixture(scope="session")
def awkward():
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=3000) for name in ("x", "y", MARKUP, "$\\oops{$")}
    return pd.DataFrame(columns).assign(
        nothing=np.nan,
        mag=np.where(np.arange(3000) % 10, rng.normal(22, 1, 3000), 99),
        many=[f"class {number % 500}" for number in range(3000)],
        label=rng.choice([MARKUP, "=1+1", "_plain", ""], 3000),
    )


@pytest.fixture(scope="module")
def browser(require):
    from playwright.sync_api import sync_playwright

    chromium = require(shutil.which("chromium"), "Chromium")
    # Its event loop would get in the way of other tests, so it lasts for one file.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def visit(browser, tmp_path, monkeypatch, caplog):
    """Serves an explorer and opens it. The page may show no error, and ask no other server."""
    monkeypatch.chdir(tmp_path)
    visitors = []
    with ExitStack() as stack:

        def open_page(placed=None, through=None, **options):
            if placed is not None:
                open_page.site = stack.enter_context(
                    arm.explore(placed, browser=False, block=False, **options)
                )
            url = through and stack.enter_context(through.to(open_page.site.url))
            visitors.append(Visitor(browser, open_page.site, url))
            stack.callback(visitors[-1].page.close)
            return visitors[-1]

        yield open_page
        assert [fault for visitor in visitors for fault in visitor.faults] == []
    assert [log.message for log in caplog.get_records("call") if log.levelname == "ERROR"] == []
