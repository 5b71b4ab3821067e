"""The explorer beside bare Datashader and HoloViews' `link_selections`, and at 100 million rows.

python -m benchmarks.explorer [redraw] [lasso] [huge]
"""

import asyncio
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import count, pairwise
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from bokeh.document import Document

from armillary.analysis.atlas import Atlas
from armillary.analysis.places.spaces import Window
from armillary.catalogue.columns import BLOCK_ROWS
from armillary.catalogue.store import write_store
from armillary.views.explorer import Explorer
from armillary.views.scene import Scene
from armillary.views.view import Row

ROWS, HUGE_ROWS = 10_000_000, 100_000_000
WIDTH, HEIGHT = 800, 600
LOOP = asyncio.new_event_loop()
KINDS = np.array(["galaxy", "quasar", "star"], "T")


def survey(n_rows, surface):
    """A projection of clumps in random order, with four measurements and a class."""
    rng = da.random.default_rng(0)
    clump = rng.integers(0, 12, n_rows, chunks=BLOCK_ROWS)
    centres = np.random.default_rng(0).normal(size=(7, 12)).astype(np.float32)
    x, y, z, *others = (
        clump.map_blocks(centre.take, dtype=np.float32)
        + 0.4 * rng.standard_normal(n_rows, chunks=BLOCK_ROWS, dtype=np.float32)
        for centre in centres
    )
    axes = [x, y]
    if surface == "sphere":
        axes = [axis / np.sqrt(x * x + y * y + z * z) for axis in (x, y, z)]
    columns = {name: ("row", values) for name, values in zip("abcd", others, strict=True)}
    columns["kind"] = ("row", (clump % 3).map_blocks(KINDS.take, meta=KINDS[:0]))
    columns["coordinates"] = (("row", "axis"), da.stack(axes, axis=1).rechunk({1: -1}))
    return xr.Dataset(columns, attrs={"results": ["coordinates"], "surface": surface})


def settled(action):
    """Act as a server would, and return once all the work that this starts is done."""

    async def run():
        result = action()
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.gather(*others)
        return result

    return LOOP.run_until_complete(run())


def median_time(action, repeats=9):
    settled(action)
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        settled(action)
        times.append(time.perf_counter() - start)
    return np.median(times)


def opened(atlas, color=None):
    """An explorer as a server holds it, with its plots told their size as a browser would."""
    explorer = Explorer(Scene(atlas, atlas.table, color))
    explorer.__panel__().get_root(Document())
    for card in explorer.cards:
        card.canvas.resize(WIDTH, HEIGHT)
    return explorer


def lasso(explorer):
    """Draws a new one on the map each time, so that no mask is remembered."""
    canvas, turns = explorer.cards[0].canvas, count()

    def draw():
        corners = outline(next(turns))
        explorer.session.select(
            lambda scene: canvas.view.select(scene, canvas.picture.window, corners)
        )

    return draw


def outline(turn):
    angles = np.linspace(0, 2 * np.pi, 100, endpoint=False) + turn / 100
    radii = 0.6 + 0.15 * np.sin(5 * angles + turn)
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles)])


def hundredths(window):
    across, up = (list(pairwise(np.linspace(*ends, 11))) for ends in (window.x, window.y))
    return [replace(window, x=x, y=y) for x in across for y in up]


def redraw():
    import datashader as ds

    print(
        f"Redrawing {ROWS:,} rows on {WIDTH} × {HEIGHT} pixels, in ms (and as a share of the bare"
    )
    print("count): the whole map; then 1% of it, the mean and the slowest of all 100 such parts")
    for surface in "plane", "sphere":
        atlas = Atlas(survey(ROWS, surface))
        for color in None, "kind":
            explorer = settled(partial(opened, atlas, color))
            for card in explorer.cards[: 1 + (surface == "sphere")]:
                canvas = card.canvas
                whole = canvas.picture.window
                if (surface, color) == ("plane", None):
                    frame = pd.DataFrame(
                        {axis: atlas.table.numbers(f"map:{axis}").compute() for axis in "xy"}
                    )
                    scan = ds.Canvas(WIDTH, HEIGHT, whole.x, whole.y).points
                    bare = median_time(partial(scan, frame, "x", "y"))
                    print(f"  bare Datashader count: {1000 * bare:.0f}")
                close = [median_time(partial(canvas.zoom, tile), 1) for tile in hundredths(whole)]
                times = [median_time(partial(canvas.zoom, whole)), np.mean(close), max(close)]
                cells = (f"{1000 * seconds:6.1f} ({seconds / bare:.2f})" for seconds in times)
                print(f"  {card.menu.value:8} by {color or 'density':8}", *cells)


def linking():
    import holoviews as hv
    from holoviews.element.selection import spatial_select
    from holoviews.operation.datashader import datashade

    atlas = Atlas(survey(ROWS, "plane"))
    explorer = settled(partial(opened, Atlas(survey(ROWS, "sphere"))))
    ours = median_time(lasso(explorer))
    assert all(
        f"{explorer.session.scene.n_selected:,} selected" in card.canvas.picture.note
        for card in explorer.cards
    )

    names = {"x": "map:x", "y": "map:y", "a": "a", "b": "b", "c": "c"}
    rows = hv.Dataset(pd.DataFrame({k: atlas.table.numbers(v).compute() for k, v in names.items()}))
    plots = [
        datashade(hv.Points(rows, list(pair)), width=WIDTH, height=HEIGHT)
        for pair in ("xy", "ab", "bc")
    ]
    link, turns = hv.link_selections.instance(), count()
    histogram = hv.operation.histogram(rows, dimension="a", num_bins=120)
    layout = link(hv.Layout([*plots, histogram]))
    plot = hv.renderer("bokeh").get_plot(layout)

    def select():
        geometry = outline(next(turns))
        link.selection_expr = hv.dim("x", spatial_select, hv.dim("y"), geometry=geometry)

    theirs = median_time(select, 3)
    plot.cleanup()
    print(f"A lasso on {ROWS:,} rows, to four redrawn plots, in ms")
    print(f"  link_selections {1000 * theirs:.0f}, ours {1000 * ours:.0f}: {theirs / ours:.1f}×")


def huge():
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "placed.zarr"
        write_store(survey(HUGE_ROWS, "sphere"), store, kind="projection")
        # A process of its own, so that the peak is the explorer's.
        subprocess.run([sys.executable, "-m", "benchmarks.explorer", str(store)], check=True)


def use(store):
    def timed(name, action):
        start = time.perf_counter()
        result = settled(action)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(f"  {name:36}{time.perf_counter() - start:6.2f} s   peak {peak:.2f} GB", flush=True)
        return result

    atlas = Atlas(store)
    print(f"{atlas.table.n_rows:,} rows on a sphere, from disk")
    explorer = timed("open, with four views", lambda: opened(atlas))
    session, globe = explorer.session, explorer.cards[0].canvas
    timed("colour by class", lambda: session.change(lambda scene: replace(scene, color="kind")))
    timed("turn the globe", lambda: globe.show(globe.view.turned(0.3, 0.1)))
    timed("zoom", lambda: globe.zoom(Window((0, 0.2), (0, 0.15), WIDTH, HEIGHT)))
    draw = lasso(explorer)
    for name in "first lasso", "second lasso", "third lasso":
        timed(name, draw)
    timed("first click, with the most alike", lambda: session.look_at(Row(1234)))
    timed("second click", lambda: session.look_at(Row(56_789_012 % atlas.table.n_rows)))
    timed("colour by an expression", lambda: session.change(lambda s: replace(s, color="c - d")))
    timed("a lasso after all that", draw)
    assert session.message is None, session.message


def main():
    parts = {"redraw": redraw, "lasso": linking, "huge": huge}
    for name in sys.argv[1:] or parts:
        parts[name]() if name in parts else use(name)


if __name__ == "__main__":
    main()
