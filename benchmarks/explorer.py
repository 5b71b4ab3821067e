"""Every action of the explorer; and its redraws and lassos beside Datashader's and HoloViews'."""

import argparse
import asyncio
import resource
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from uuid import uuid4

import dask.array as da
import datashader as ds
import datashader.transfer_functions as tf
import numpy as np
import pandas as pd
import xarray as xr
from bokeh.document import Document

import armillary as arm
from armillary import views
from armillary.io.export import export
from armillary.io.projections import write_projection
from armillary.store.columns import BLOCK_ROWS
from armillary.store.stores import write_store
from armillary.views.data.atlas import Atlas
from armillary.views.data.selection import Classes, Node, Selection, Where
from armillary.views.explorer import Explorer
from armillary.views.render.scene import Scene
from armillary.views.render.view import Row

MAX_REDRAW_RATIO, MIN_LASSO_SPEEDUP = 1.5, 10
WIDE_ROWS = 10_000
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


def median_time(clock, action, repeats=9):
    settled(action)
    times = []
    for _ in range(repeats):
        start = clock()
        settled(action)
        times.append(clock() - start)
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


def datashader_redraw(frame, color, window):
    """Datashader's own picture of points that are already on the screen's plane."""
    canvas = ds.Canvas(WIDTH, HEIGHT, window.x, window.y)
    if color is None:
        return tf.shade(canvas.points(frame, "x", "y"), how="log")
    if color == "kind":
        return tf.shade(canvas.points(frame, "x", "y", ds.by(color)), how="log")
    # Our pictures show the mean as a colour, and the count as an opacity.
    both = canvas.points(frame, "x", "y", ds.summary(rows=ds.count(), mean=ds.mean(color)))
    return tf.shade(both["mean"], how="linear"), tf.shade(both["rows"], "black", how="log")


def redraw(options):
    print(f"Redrawing {options.rows:,} rows on {WIDTH} × {HEIGHT} pixels, in ms: ours/Datashader's")
    print("for the whole map, then for 1% of it: the mean and the slowest of such close-ups.")
    timed, ratios = partial(median_time, options.clock), []
    for surface in "plane", "sphere":
        rows = survey(options.rows, surface)
        atlas, coordinates = Atlas(rows), rows["coordinates"].values.T
        kinds = pd.Categorical.from_codes(atlas.table.codes("kind").compute(), KINDS.tolist())
        colors = {"kind": kinds, "a": rows["a"].values}
        for color in None, "kind", "a":
            explorer = settled(partial(opened, atlas, color))
            for card in explorer.cards[: 1 + (surface == "sphere")]:
                canvas, whole = card.canvas, card.canvas.picture.window
                x, y = canvas.view.space(explorer.session.scene, whole).project(*coordinates)
                theirs = partial(datashader_redraw, pd.DataFrame({"x": x, "y": y, **colors}), color)
                close = [
                    [timed(partial(draw, window), 1) for draw in (canvas.zoom, theirs)]
                    for window in hundredths(whole)[::3]
                ]
                pairs = [timed(partial(draw, whole)) for draw in (canvas.zoom, theirs)]
                pairs = [pairs, np.mean(close, axis=0), max(close)]
                ratios += [ours / own for ours, own in pairs]
                cells = (f"{1000 * a:5.0f}/{1000 * b:<4.0f}({a / b:.2f}×)" for a, b in pairs)
                print(f"  {card.state.view:12} by {color or 'density':8}", *cells)
    print(f"  The largest ratio is {max(ratios):.2f}. The target is at most {MAX_REDRAW_RATIO}.")


def linking(options):
    import holoviews as hv
    from holoviews.element.selection import spatial_select
    from holoviews.operation.datashader import datashade

    atlas = Atlas(survey(options.rows, "plane"))
    explorer = settled(partial(opened, Atlas(survey(options.rows, "sphere"))))
    ours = median_time(options.clock, lasso(explorer))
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

    theirs = median_time(options.clock, select, 3)
    plot.cleanup()
    print(f"A lasso on {options.rows:,} rows, to four redrawn plots, in ms")
    print(f"  link_selections {1000 * theirs:.0f}, ours {1000 * ours:.0f}: {theirs / ours:.1f}×")
    print(f"  The target, on ten million rows, is at least {MIN_LASSO_SPEEDUP}×.")


def projection(folder, catalogue):
    """On a sphere, with the map fitted to the first rows: its quality is not what is timed."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    write_store(catalogue, folder / "rows.zarr", kind="catalogue")
    rows = arm.open(folder / "rows.zarr")
    features = None if "features" in rows.attrs else ["f*"]
    model = arm.PPS(features=features, max_iter=8).fit(rows.isel(row=slice(5000)))
    write_projection(model.project(rows), folder / "placed.zarr")
    return folder / "placed.zarr"


def wide(n_features):
    """Each feature is a column of its own, which is harder than one matrix."""
    rng = np.random.default_rng(0)
    kind = rng.integers(3, size=WIDE_ROWS)
    hidden = rng.normal(size=(WIDE_ROWS, 3)) + 3 * np.eye(3)[kind]
    values = rng.normal(size=(n_features, 3)) @ hidden.T + rng.normal(size=(n_features, WIDE_ROWS))
    columns = {f"f{at}": ("row", one) for at, one in enumerate(values.astype(np.float32))}
    return xr.Dataset(columns | {"class": ("row", KINDS[kind])})


def visit(store, folder, clock):
    """Seconds for each action, in the order of a first visit. None is repeated to warm it up."""
    seconds = {}

    def timed(name, action):
        start = clock()
        result = settled(action)
        seconds[name] = clock() - start
        return result

    def recolor(color):
        session.change(color=color)

    def show(name):
        card.choose(name)
        card.canvas.resize(WIDTH, HEIGHT)

    atlas = timed("open", partial(Atlas, store))
    explorer = timed("first pictures", partial(opened, atlas))
    session, canvas, card = explorer.session, explorer.cards[0].canvas, explorer.cards[-1]
    first, second = atlas.measurements[4:6]
    timed("colour by numbers", partial(recolor, first))
    timed("colour by an expression", partial(recolor, f"{first} - {second}"))
    timed("colour by text", partial(recolor, "class"))
    timed("turn", lambda: canvas.show(canvas.view.turned(0.3, 0.1)))
    tiles = hundredths(canvas.picture.window)
    timed("first zoom", partial(canvas.zoom, tiles[44]))
    timed("zoom", partial(canvas.zoom, tiles[55]))
    settled(partial(canvas.show, canvas.view))
    draw = lasso(explorer)
    timed("first lasso", draw)
    timed("lasso", draw)
    timed("select a class", lambda: session.select(lambda _: Classes("class", ("quasar",))))
    timed("select by condition", lambda: session.select(lambda _: Where(f"{second} > 0")))
    timed("undo", session.undo)
    timed("click a node", lambda: session.look_at(Node(int(atlas.model.hits_.argmax()))))
    scene = session.scene
    timed("save the selection", session.state.to_json)
    timed("export its rows", lambda: export(explorer.selected, Path(folder) / f"{uuid4()}.parquet"))
    settled(partial(session.change, selection=Selection()))
    timed("first click on a row", lambda: session.look_at(Row(123)))
    timed("click a row", lambda: session.look_at(Row(atlas.table.n_rows // 2)))
    timed(
        "find the row under a click",
        lambda: canvas.view.click(scene, canvas.picture.window, 0.1, 0.2),
    )
    settled(lambda: session.change(focus=None, ringed=()))
    timed("save a PNG", partial(explorer.cards[0].figure, "png", "800", "600", ""))
    for name in list(card.menu):
        if name not in [other.state.view for other in explorer.cards]:
            timed(f"view: {name}", partial(show, name))
    settled(partial(show, "Grand tour"))
    timed("step the tour", card.step)
    corners = outline(0)
    window, view = card.canvas.picture.window, card.canvas.view
    timed("lasso on the tour", lambda: session.select(lambda s: view.select(s, window, corners)))
    assert session.message is None, session.message
    return seconds


def actions(options):
    with tempfile.TemporaryDirectory() as folder:
        small = projection(folder, arm.simulate(rows=1000))
        large = options.placed or projection(folder, arm.simulate(rows=options.rows))
        stores = {"1,000 cold": small, "1,000": small, f"{arm.open(large).sizes['row']:,}": large}
        stores |= {f"{count:,} wide": projection(folder, wide(count)) for count in (200, 2000)}
        times = pd.DataFrame(
            {name: visit(path, folder, options.clock) for name, path in stores.items()}
        )
    print(f"Each action, in ms: by rows of 21 features, and on {WIDE_ROWS:,} wide rows.")
    print("The cold visit is the first in its process, so it also imports and compiles.")
    print((1000 * times).to_string(float_format="{:,.0f}".format, na_rep=""))
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


def slow_views(options):
    """The views that read every feature of every row, and the sky."""
    with tempfile.TemporaryDirectory() as folder:
        small = projection(folder, arm.simulate(rows=1000))  # loads the kernels
        for store in small, options.placed or projection(folder, arm.simulate(rows=options.rows)):
            atlas = Atlas(store)
            for draw in views.strangest, views.cluster_map, views.sky, views.sky:
                start = options.clock()
                draw(atlas)
                print(
                    f"{atlas.table.n_rows:>12,} {draw.__name__:12} {options.clock() - start:.2f} s"
                )


def main():
    parts = {"actions": actions, "redraw": redraw, "lasso": linking, "slow": slow_views}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default, all")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--placed", help="a projection of the simulated survey, for the actions")
    parser.add_argument("--cpu", action="store_true", help="measure CPU time, not wall time")
    options = parser.parse_args()
    options.clock = time.process_time if options.cpu else time.perf_counter
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
