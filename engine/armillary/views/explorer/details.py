"""The panel that opens on a click: one row, node or cluster, and the rows related to it."""

import asyncio
from typing import Any

import numpy as np
import panel as pn

from armillary.analysis.clusters import prototype_of
from armillary.analysis.similarity import most_like
from armillary.views.data.records import Records, inspect, records
from armillary.views.data.selection import Cluster, Node, Rows, Selection
from armillary.views.data.subsets import ROW_NUMBER
from armillary.views.explorer.canvas import Canvas
from armillary.views.explorer.card import STYLE
from armillary.views.explorer.session import Session
from armillary.views.explorer.widgets import Markup
from armillary.views.plots.rows import Profile
from armillary.views.render import markup
from armillary.views.render.scene import Scene
from armillary.views.render.view import Row

LISTED_ROWS = 8
MAX_FEATURES = 100


class Details:
    def __init__(self, session: Session) -> None:
        self.session = session
        actions = {
            "close": lambda _: session.param.update(focus=None),
            "row": lambda click: session.look_at(Row(int(click["value"]))),
            "node": lambda click: session.select(lambda _: Node(int(click["value"]))),
            "alike": lambda _: session.select(lambda scene: Rows(scene.ringed)),
        }
        self._subject, self._alike, self._body = (Markup(actions, margin=(0, 6)) for _ in range(3))
        self._searching = asyncio.Lock()  # the first search builds an index: nothing waits for it
        self._canvas = Canvas(session)
        self._canvas.panel.param.update(sizing_mode="stretch_width", height=230)
        self.panel = pn.Column(
            self._subject,
            self._canvas.panel,
            self._alike,
            self._body,
            width=350,
            sizing_mode="stretch_height",
            margin=(8, 8, 8, 0),
            styles=STYLE | {"overflow": "hidden auto"},
            css_classes=["details"],
            visible=False,
        )
        session.param.watch(lambda event: self._open(event.new), "focus")

    def _open(self, subject: Row | Node | None) -> None:
        session, is_row = self.session, isinstance(subject, Row)
        self.panel.visible, self._canvas.panel.visible = subject is not None, is_row
        self._subject.html = self._alike.html = self._body.html = ""
        self._canvas.show(Profile(subject.number) if isinstance(subject, Row) else None)
        session.ring((subject.number,) if isinstance(subject, Row) else ())
        if isinstance(subject, Row):
            self._fill(_row_heading, subject.number, self._put(self._subject))
            self._fill(_row_body, subject.number, self._put(self._body))
            self._fill(_alike, subject.number, self._ring, self._searching)
        elif isinstance(subject, Cluster):
            self._subject.html = markup.part("subject", f"Cluster {subject.cluster}", "")
            self._fill(_cluster_members, subject, self._put(self._alike))
            self._fill(_cluster_prototype, subject, self._put(self._body))
        elif subject is not None:
            self._subject.html = markup.part("subject", f"Node {subject.node}", "")
            self._fill(_node_body, subject.node, self._put(self._body))

    def _fill(self, find: Any, what: Any, then: Any, queue: asyncio.Lock | None = None) -> None:
        """Compute a part of the panel and show it, unless something else has been clicked since."""
        session, subject = self.session, self.session.focus
        session.attempt(
            lambda: session.focus is subject and find(session.scene, what),
            lambda found: session.focus is subject and then(found),
            queue,
        )

    def _put(self, place: Markup) -> Any:
        return lambda html: place.param.update(html=html)

    def _ring(self, found: tuple[str, tuple[int, ...]]) -> None:
        self._alike.html, rows = found
        self.session.ring(rows)


def _named(scene: Scene, rows: Any) -> Records:
    """The identifiers of some rows, and their values in the colour column."""
    names = [scene.atlas.id_column or ROW_NUMBER]
    names += [scene.color] if scene.color in scene.atlas.columns and scene.color else []
    return records(scene.atlas, rows, names)


def _row_heading(scene: Scene, row: int) -> str:
    found = _named(scene, [row])
    title, *rest = (
        f"{name} {cell}" for name, cell in zip(found.names, found.cells[0], strict=True)
    )
    if scene.atlas.id_column is None:
        return markup.part("subject", f"Row {row}", " · ".join(rest))
    return markup.part("subject", title, " · ".join([f"row {row}", *rest]))


def _row_body(scene: Scene, row: int) -> str:
    atlas, found = scene.atlas, inspect(scene.atlas, scene.table, row)
    values, errors = found.in_units(atlas)
    cells = [
        [name, _measurement(value, error, limit)]
        for name, value, error, limit in zip(
            _labels(scene), values, errors, found.limits, strict=True
        )
    ]
    if found.node is None:
        return markup.part("section", "Measurements", ["", "this row"], cells[:MAX_FEATURES])
    for line, typical in zip(cells, atlas.fitted.nodes_[found.node], strict=True):
        line.append(f"{typical:.5g}")
    names = ["", "this row", f"node {found.node}"]
    return markup.part("section", "Measurements", names, cells[:MAX_FEATURES]) + _members(
        scene, found.node, row
    )


def _node_body(scene: Scene, node: int) -> str:
    typical = (f"{value:.5g}" for value in scene.atlas.fitted.nodes_[node])
    cells = list(zip(_labels(scene), typical, strict=True))[:MAX_FEATURES]
    return _members(scene, node) + markup.part("section", "Prototype", ["", ""], cells)


def _cluster_members(scene: Scene, cluster: Cluster) -> str:
    members, n_nodes = Selection().then("new", cluster), len(cluster.nodes)
    count = members.count(scene.table)
    found = _named(scene, members.first_rows(scene.table, LISTED_ROWS))
    title = f"{count:,} row{'s' * (count != 1)} on {n_nodes:,} node{'s' * (n_nodes != 1)}"
    return markup.part("section", title, found.names, found.cells, found.rows)


def _cluster_prototype(scene: Scene, cluster: Cluster) -> str:
    table = prototype_of(scene.atlas, cluster.nodes)[["mean", "deviation"]].head(MAX_FEATURES)
    cells = [
        [name, *("" if np.isnan(value) else f"{value:.4g}" for value in values)]
        for name, *values in table.itertuples()
    ]
    return markup.part("section", "Prototype", ["", *table.columns], cells)


def _members(scene: Scene, node: int, but: int | None = None) -> str:
    members = Selection().then("new", Node(node))
    count = members.count(scene.table)
    found = _named(scene, members.first_rows(scene.table, LISTED_ROWS))
    others = [at for at, row in enumerate(found.rows) if row != but]
    return markup.part(
        "section",
        f"{count:,} row{'s' * (count != 1)} on node {node}",
        found.names,
        [found.cells[at] for at in others],
        [found.rows[at] for at in others],
        act="node",
        value=node,
        note="Select them to see all in the view Rows." * (count > LISTED_ROWS),
    )


def _alike(scene: Scene, row: int) -> tuple[str, tuple[int, ...]]:
    alike = dict(most_like(scene.atlas, row, LISTED_ROWS))
    found = _named(scene, list(alike))
    html = markup.part(
        "section",
        "Most like it",
        [*found.names, "difference"],
        [
            [*cells, f"{difference:.2f}"]
            for cells, difference in zip(found.cells, alike.values(), strict=True)
        ],
        found.rows,
        act="alike",
    )
    return html, (row, *alike)


def _labels(scene: Scene) -> list[str]:
    features = scene.atlas.vectors.features
    units = (
        features.sources[name].unit if name in features.sources else unit
        for name, unit in zip(features.names, features.units, strict=True)
    )
    return [
        f"{name} [{unit}]" if unit else name
        for name, unit in zip(features.names, units, strict=True)
    ]


def _measurement(value: float, error: float, limit: int) -> str:
    if np.isnan(value):
        return "missing"
    if limit:
        return f"{'>' if limit > 0 else '<'} {value:.5g}"
    return f"{value:.5g} ± {error:.2g}" if error else f"{value:.5g}"
