"""The explorer: every view linked by one selection, in a notebook or on a local web page."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np
import panel as pn

from armillary.analysis.embeddings import embedding_in
from armillary.checks import takes
from armillary.features.options import Names, Rules
from armillary.options.analysis import ExploreOptions
from armillary.views.data.atlas import Atlas
from armillary.views.data.images import image_address
from armillary.views.explorer.page import Explorer
from armillary.views.explorer.server import Site
from armillary.views.explorer.session import DetailSettings, prepared
from armillary.views.plots.spectra import Spectrum
from armillary.views.render.scene import Scene

__all__ = ["Explorer", "Site", "explore"]

TRIAL_ROWS, MAX_CELL_TYPES = 100_000, 60


@takes(ExploreOptions)
def explore(
    placed: Any,
    *,
    color: str | None = None,
    embedding: Any = None,
    features: Names = None,
    missing: Rules = None,
    sky: str | tuple[str, str] | None = None,
    image_url: str | None = None,
    wavelengths: Any = None,
    sets: Any = None,
    ids: str | None = None,
    reference: str | None = None,
    port: int | None = None,
    address: str | None = None,
    browser: bool = True,
    block: bool | None = None,
    **limits: Rules,
) -> Explorer | Site | None:
    """Open the explorer, in which all views of a projection are linked by one selection.

    In a notebook this returns an `Explorer`, which displays itself. Elsewhere, or given a `port`,
    it serves a web page, of which each visitor has their own copy. The page's address holds a
    random secret: whoever has it can read the catalogue, and write exports in your name.

    Parameters
    ----------
    placed : Dataset, path or Atlas
        A projection, or a catalogue with an `embedding`. An AnnData file's own is the default.
    browser : bool, default True
        Open the page in a web browser.
    block : bool, optional
        Serve until Ctrl-C is pressed. This is the default outside a notebook.

    Returns
    -------
    Explorer, Site or None
        An `Explorer` in a notebook, whose `selected` holds the selected rows. A `Site`, with `url`
        and `stop`, if the page is served without blocking. Otherwise None.

    Examples
    --------
    >>> import armillary as arm
    >>> sky = arm.simulate(rows=500)
    >>> placed = arm.SOM(grid=(4, 5), max_iter=3).fit(sky).project(sky)
    >>> site = arm.explore(placed, browser=False, block=False)  # doctest: +ELLIPSIS
    Exploring at http://127.0.0.1:...
    >>> site.stop()
    """
    atlas = Atlas.of(
        placed, embedding=embedding, features=features, missing=missing, sky=sky, **limits
    )
    scene = prepared(Scene(atlas, atlas.table, color or _cell_types(atlas)))
    _ = atlas.identity, atlas.fingerprint, atlas.measurements  # so that no page waits for them
    enrichment = {"sets": sets, "ids": ids, "reference": reference}
    if image_url:
        image_address(atlas, image_url, 0)  # refuses a faulty template now
    spectrum = None
    if wavelengths is not None:
        spectrum = Spectrum.of(atlas.vectors.features, atlas.table.schema, wavelengths)
    details = DetailSettings(image_url, spectrum, enrichment)
    in_notebook = "IPython" in sys.modules and hasattr(
        sys.modules["IPython"].get_ipython(), "kernel"
    )
    if in_notebook and port is None and address is None and block is None:
        pn.extension(inline=True)
        return Explorer(scene, details=details)
    site = Site(scene, port, address, details)
    print(f"Exploring at {site.url}", flush=True)
    if site.hub_path:
        print(f"On JupyterHub, open {site.hub_path} at the hub's address.", flush=True)
    if browser:
        site.open_browser()
    if block is False or (block is None and in_notebook):
        return site
    with site, suppress(KeyboardInterrupt):
        site.wait()
    return None


def _cell_types(atlas: Atlas) -> str | None:
    """For an AnnData file on its own embedding, the first column of text with a few classes."""
    if atlas.estimator is not None or not embedding_in(atlas.projection.dataset):
        return None
    for name, data in atlas.texts.items():
        if name != atlas.id_column and 1 < len({*np.asarray(data[:TRIAL_ROWS])}) <= MAX_CELL_TYPES:
            return name
    return None
