"""The explorer: every view linked by one selection, in a notebook or on a local web page."""

import sys
from contextlib import suppress
from typing import Any

import panel as pn

from armillary.features.options import Names, Rules
from armillary.views.data.atlas import Atlas
from armillary.views.explorer.page import Explorer
from armillary.views.explorer.server import Site
from armillary.views.explorer.session import prepared
from armillary.views.render.scene import Scene

__all__ = ["Explorer", "Site", "explore"]


def explore(
    placed: Any,
    *,
    color: str | None = None,
    embedding: Any = None,
    features: Names = None,
    missing: Rules = None,
    port: int | None = None,
    address: str | None = None,
    browser: bool = True,
    block: bool | None = None,
) -> Explorer | Site | None:
    """Explore a projection, or a catalogue beside an embedding of your own.

    In a notebook this returns an `Explorer`, which shows itself. Elsewhere, or given a `port`, it
    serves a page, of which each visitor has a copy. The page's address holds a random secret:
    whoever has it can read the catalogue, and write exports in your name.

    Parameters
    ----------
    placed
        A projection or a catalogue, as a Dataset or a path; or an `Atlas`.
    color
        A column or expression. By default, rows are coloured by their density.
    embedding, features, missing
        As for `Atlas`.
    port
        By default, any free one.
    address
        Where to listen, instead of on loopback. The traffic is not encrypted.
    browser
        Open the page in a web browser.
    block
        Serve until Ctrl-C, which is the default outside a notebook. Otherwise return the `Site`.
    """
    atlas = Atlas.of(placed, embedding=embedding, features=features, missing=missing)
    scene = prepared(Scene(atlas, atlas.table, color))
    in_notebook = "IPython" in sys.modules and hasattr(
        sys.modules["IPython"].get_ipython(), "kernel"
    )
    if in_notebook and port is None and address is None and block is None:
        pn.extension(inline=True)
        return Explorer(scene)
    site = Site(scene, port, address)
    print(f"Exploring at {site.url}", flush=True)
    if browser:
        site.open_browser()
    if block is False or (block is None and in_notebook):
        return site
    with site, suppress(KeyboardInterrupt):
        site.wait()
    return None
