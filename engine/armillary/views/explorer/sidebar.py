"""The controls that all views share: colours, the selection, saved selections and export."""

import re
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import panel as pn

from armillary.errors import ArmillaryError
from armillary.io.export import export
from armillary.views.data import subsets
from armillary.views.data.selection import Classes, Selection, Where
from armillary.views.explorer.session import Session, prepared
from armillary.views.explorer.widgets import (
    Download,
    Markup,
    button,
    control,
    expression,
    when_changed,
)
from armillary.views.render import color_mapping, markup
from armillary.views.render.scene import Scene

MAX_DOWNLOADED_ROWS = 100_000
_WIDE = {"sizing_mode": "stretch_width"}
_KINDS = {"automatic": None, "classes": True, "numbers": False}


def sidebar(session: Session) -> pn.Column:
    return pn.Column(
        *_color_controls(session),
        *_selection_controls(session),
        *_saved_selections(session),
        *_export_controls(session),
        width=250,
        sizing_mode="stretch_height",
        styles={
            "overflow": "hidden auto",
            "padding": "0 9px",
            "border-right": "1px solid #e1e4e8",
            "background": "white",
        },
        css_classes=["sidebar"],
    )


def _title(text: str) -> Markup:
    return Markup(html=markup.part("title", text), margin=(4, 3, 0, 3))


def _color_controls(session: Session) -> list[Any]:
    atlas = session.scene.atlas
    color = expression(
        atlas.columns,
        "color",
        value=session.scene.color or "",
        placeholder="density, or a column or expression",
        **_WIDE,
    )
    kind = control(pn.widgets.Select, "kind", options=list(_KINDS), width=96)
    missing = control(pn.widgets.TextInput, "missing", placeholder="missing codes", **_WIDE)

    def recolor(_: Any) -> None:
        text, categorical, codes = (color.value or "").strip(), _KINDS[kind.value], missing.value
        table = atlas.table.declaring([rule for rule in map(str.strip, codes.split(";")) if rule])

        def edit(scene: Scene) -> Scene:
            kept = (
                scene.class_colors
                if (text, table.missing) == (scene.color, scene.table.missing)
                else ()
            )
            return replace(
                scene, table=table, color=text or None, categorical=categorical, class_colors=kept
            )

        session.change(edit)

    def entry(click: dict[str, str]) -> str:
        return session.scene.coloring.legend.entries[int(click["value"])].label

    def select_class(click: dict[str, str]) -> None:
        predicate = Classes(session.scene.color, (entry(click),))
        session.select(lambda _: predicate)

    def paint_class(click: dict[str, str]) -> None:
        chosen = (entry(click), click["color"])
        session.change(lambda scene: replace(scene, class_colors=(*scene.class_colors, chosen)))

    legend = Markup({"class": select_class, "recolor": paint_class}, margin=(4, 3))

    def show(*_: Any) -> None:
        scene, legend_html = session.scene, ""
        if isinstance(scene.coloring, color_mapping.ByClass):
            legend_html = markup.part(
                "classes", scene.coloring.legend.entries, scene.selected_by_class
            )
        legend.html = legend_html

    def show_codes(event: Any) -> None:
        """Restored selections bring their own codes, which a change of colour must keep."""
        if (codes := event.new.table.missing) != event.old.table.missing:
            missing.value = "; ".join(codes[len(atlas.table.missing) :])

    for widget in color, kind, missing:
        when_changed(widget, recolor)
    session.param.watch(show, "scene")
    session.param.watch(show_codes, "scene")
    show()
    return [_title("Colour"), color, pn.Row(kind, missing, **_WIDE), legend]


def _selection_controls(session: Session) -> list[Any]:
    status = Markup(margin=(2, 3, 4, 3))
    where = control(pn.widgets.TextInput, "where", placeholder="condition, then Enter", **_WIDE)

    def apply(_: Any) -> None:
        if text := where.value_input.strip():
            session.select(lambda _: Where(text))

    def show(*_: Any) -> None:
        scene = session.scene
        status.html = markup.part(
            "status", scene.n_selected, scene.table.n_rows, str(scene.selection)
        )

    where.param.watch(apply, "enter_pressed")
    session.param.watch(show, "scene")
    show()
    undo = button("Undo", session.undo, **_WIDE)
    clear = button("Clear", lambda: session.restore(Selection()), **_WIDE)
    return [_title("Selection"), status, where, pn.Row(undo, clear, **_WIDE)]


def _saved_selections(session: Session) -> list[Any]:
    name = control(pn.widgets.TextInput, "name", placeholder="a name for this one", **_WIDE)
    upload = control(pn.widgets.FileInput, "upload", accept=".json", **_WIDE)
    listing = Markup(
        {
            "restore": lambda click: session.restore(
                list(session.named.values())[int(click["value"])]
            )
        },
        margin=(0, 3),
    )

    def keep(selections: dict[str, Selection]) -> None:
        session.named |= selections
        listing.html = markup.part("named", list(session.named))

    def keep_current() -> None:
        keep(
            {
                name.value_input.strip()
                or f"selection {len(session.named) + 1}": session.scene.selection
            }
        )
        name.value = name.value_input = ""

    def file() -> tuple[str, bytes]:
        scene = session.scene
        selections = session.named or {"selection": scene.selection}
        return "selections.json", subsets.to_json(selections, scene.table, scene.atlas.identity)

    def read() -> tuple[dict[str, Selection], Scene]:
        scene = session.scene
        saved, table = subsets.from_json(
            upload.value, upload.filename, scene.table, scene.atlas.identity
        )
        first = next(iter(saved.values()), scene.selection)
        return saved, prepared(replace(scene, table=table, selection=first))

    def restore(found: tuple[dict[str, Selection], Scene]) -> None:
        keep(found[0])
        session.adopt(found[1])

    upload.param.watch(lambda _: session.attempt(read, restore), "value", onlychanged=False)
    return [
        _title("Kept selections"),
        listing,
        pn.Row(name, button("Keep", keep_current), **_WIDE),
        pn.Row(Download("Save", session, file), upload, **_WIDE),
    ]


def _export_controls(session: Session) -> list[Any]:
    name = control(pn.widgets.TextInput, "file", value="selection.csv", **_WIDE)

    def write(folder: Path) -> tuple[Path, int]:
        # A visitor chooses only the file's name, and never replaces a file.
        if not re.fullmatch(r"\w[\w .+-]{0,120}", name.value):
            raise ArmillaryError("Name the file without a folder, as in selection.parquet.")
        if (path := folder / name.value).exists():
            raise ArmillaryError(f"{path} exists. Choose another name.")
        return path, export(subsets.subset(session.scene.table, session.scene.selection), path)

    def file() -> tuple[str, bytes]:
        if (count := session.scene.n_selected) > MAX_DOWNLOADED_ROWS:
            raise ArmillaryError(
                f"{count:,} rows are too many for a download (at most {MAX_DOWNLOADED_ROWS:,}). "
                "Use Write to disk."
            )
        with TemporaryDirectory() as folder:
            path, _ = write(Path(folder))
            return path.name, path.read_bytes()

    def written(result: tuple[Path, int]) -> None:
        session.message = f"Wrote {result[1]:,} rows to {result[0]}", False

    to_disk = button(
        "Write to disk", lambda: session.attempt(lambda: write(Path.cwd()), written), **_WIDE
    )
    hint = Markup(html=markup.part("hint", ".csv, .parquet, .fits or .vot"), margin=(0, 3, 8, 3))
    return [
        _title("Export the rows"),
        name,
        pn.Row(Download("Download", session, file), to_disk, **_WIDE),
        hint,
    ]
