"""The controls that all views share: colours, the selection, kept selections and files."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import panel as pn

from armillary.errors import ArmillaryError
from armillary.io.export import export
from armillary.io.projections import write_projection
from armillary.views.data.additions import as_projection
from armillary.views.data.selection import Classes, Selection, Where
from armillary.views.data.subsets import subset
from armillary.views.explorer.controls import names_in
from armillary.views.explorer.kept import KeptList
from armillary.views.explorer.session import Session
from armillary.views.explorer.state import Changes, State
from armillary.views.explorer.widgets import Markup, html
from armillary.views.render.color_mapping import ByClass
from armillary.views.render.scene import Scene

MAX_DOWNLOADED_ROWS = 100_000
KINDS = {"automatic": None, "classes": True, "numbers": False}
_STYLE = {
    "overflow": "hidden auto",
    "padding": "0 10px",
    "border-right": "1px solid #e1e4e8",
    "background": "white",
}


def sidebar(session: Session) -> pn.Column:
    parts = [_colors(session), _selection(session), KeptList(session).panel, _files(session)]
    return pn.Column(
        *parts, width=250, sizing_mode="stretch_height", styles=_STYLE, css_classes=["sidebar"]
    )


def _colors(session: Session) -> Markup:
    given = session.atlas.table.missing  # on opening, and so not in the box

    def recolor(fields: dict[str, str]) -> Changes:
        state, color = session.state, fields["color"].strip() or None
        color = None if color == "density" and color not in session.scene.atlas.columns else color
        missing = (*given, *names_in(fields["missing"]))
        return {
            "color": color,
            "categorical": KINDS[fields["kind"]],
            "missing": missing,
            "class_colors": state.class_colors * ((color, missing) == (state.color, state.missing)),
        }

    def select(click: dict[str, str]) -> None:
        session.select(lambda scene: Classes(scene.color or "", (click["label"],)))

    def paint(swatch: dict[str, str]) -> None:
        chosen = swatch["label"], swatch["value"]
        session.edit(lambda: {"class_colors": (*session.state.class_colors, chosen)})

    def render() -> str:
        scene, state = session.scene, session.state
        entries = scene.coloring.legend.entries if isinstance(scene.coloring, ByClass) else ()
        kind = next(name for name, value in KINDS.items() if value is state.categorical)
        codes = "; ".join(rule for rule in state.missing if rule not in given)
        return html.colors(state.color or "", kind, KINDS, codes, entries, scene.selected_by_class)

    actions = {
        "recolor": lambda typed: session.edit(partial(recolor, typed["fields"])),
        "class": select,
        "paint": paint,
    }
    return Markup(session, render, actions, when=lambda: session.scene)


def _selection(session: Session) -> Markup:
    def select(typed: dict[str, str]) -> None:
        if text := typed["value"].strip():
            session.select(lambda _: Where(text))

    def render() -> str:
        scene = session.scene
        return html.selection(scene.n_selected, scene.table.n_rows, str(scene.selection))

    actions = {
        "where": select,
        "undo": lambda _: session.undo(),
        "clear": lambda _: session.change(selection=Selection()),
    }
    return Markup(session, render, actions, when=lambda: session.scene)


def _files(session: Session) -> Markup:
    def in_turn(start: Callable[[dict[str, str]], None]) -> Callable[[dict[str, Any]], None]:
        """Start after the changes that are under way, but hold up none that come later."""
        return lambda click: session.attempt(lambda: click["fields"], start)

    def download(fields: dict[str, str]) -> None:
        panel.download(partial(_rows_file, session.scene, fields["file"]))

    def write(make: Callable[[Scene, str], str], box: str, fields: dict[str, str]) -> None:
        session.attempt(partial(make, session.scene, fields[box]), session.say, asyncio.Lock())

    def save(_: Any) -> None:
        panel.download(lambda: ("selections.json", session.state.to_json()))

    def restore(file: dict[str, str]) -> None:
        def read() -> State:
            saved = State.from_json(file["value"], file["name"])
            saved.check(session.atlas, file["name"])
            return saved

        def adopt(saved: State) -> None:
            session.edit(lambda: session.state.opening(saved, session.atlas))
            if not saved.fingerprint:
                session.say(
                    f"{file['name']} is from an earlier version, which did not record the fit. Its "
                    "selections are right only on the projection that they were made on."
                )

        session.attempt(read, adopt)

    actions = {
        "download": in_turn(download),
        "write": in_turn(partial(write, _write_rows, "file")),
        "projection": in_turn(partial(write, _write_projection, "store")),
        "save": in_turn(save),
        "open": restore,
    }
    panel = Markup(session, html.files, actions, when=lambda: None)
    return panel


def _new_path(folder: Path, name: str) -> Path:
    """A visitor chooses only a file's name, and never replaces a file."""
    if not re.fullmatch(r"\w[\w .+-]{0,120}", name):
        raise ArmillaryError("Name the file without a folder, as in selection.parquet.")
    if (path := folder / name).exists():
        raise ArmillaryError(f"{path} exists. Choose another name.")
    return path


def _rows_file(scene: Scene, name: str) -> tuple[str, bytes]:
    if scene.n_selected > MAX_DOWNLOADED_ROWS:
        raise ArmillaryError(
            f"{scene.n_selected:,} rows are too many for a download "
            f"(at most {MAX_DOWNLOADED_ROWS:,}). Use Write to disk."
        )
    with TemporaryDirectory() as folder:
        path = _new_path(Path(folder), name)
        export(subset(scene.table, scene.selection), path)
        return name, path.read_bytes()


def _write_rows(scene: Scene, name: str) -> str:
    path = _new_path(Path.cwd(), name)
    return f"Wrote {export(subset(scene.table, scene.selection), path):,} rows to {path}"


def _write_projection(scene: Scene, name: str) -> str:
    path = _new_path(Path.cwd(), name.removesuffix(".zarr") + ".zarr")
    write_projection(as_projection(scene.atlas), path)
    return f"Wrote the projection to {path}"
