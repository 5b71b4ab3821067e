"""What the page says about the map, a row, a node, a cluster or a search. Most of it is HTML."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from armillary.analysis.clusters import prototype_of, tree_in
from armillary.analysis.enrichment import DISCOVERY_RATE, enrich
from armillary.analysis.projection import ID_ENDINGS
from armillary.analysis.similarity import most_like
from armillary.errors import preview
from armillary.models.nec.tree import CLUSTER, with_clusters
from armillary.views.data.atlas import Atlas
from armillary.views.data.images import image_address
from armillary.views.data.records import Records, inspect, records
from armillary.views.data.selection import Cluster, Node, Selection
from armillary.views.data.subsets import ROW_NUMBER
from armillary.views.explorer.search import columns_like, rows_like
from armillary.views.explorer.state import SearchText
from armillary.views.explorer.widgets import html
from armillary.views.plots.base import features_note
from armillary.views.plots.calibration import comparison_table
from armillary.views.render.color_mapping import ByClass
from armillary.views.render.picture import Picture
from armillary.views.render.scene import Scene
from armillary.views.render.view import Row, View

LISTED_ROWS, FOUND_ROWS, NAMED_MEMBERS = 8, 20, 300
MAX_FEATURES, MAX_COLUMNS = 100, 500


def introduction(atlas: Atlas) -> tuple[str, dict[str, str]]:
    """Sentences on what the map is and what it was made from, and the measures of its quality."""
    if atlas.estimator is None:
        return f"{atlas.description} ({preview(atlas.axis_names)}), which was made elsewhere.", {}
    names = atlas.estimator.features_.labels
    text = (
        f"{atlas.description}, fitted to {_counted(len(names), 'feature')} ({preview(names, 4)})."
    )
    if (quality := getattr(atlas.model, "quality_", None)) is None:
        return f"{text} Rows that are alike in those lie close together.", {}
    if quality.neighbors_kept is not None:
        row = "new row" if quality.n_held_out else "row"
        text += f" It keeps {quality.neighbors_kept:.0%} of a {row}'s nearest neighbours beside it."
    facts = quality.facts()
    for remark in quality.remarks():  # its advice would take lines from the plots
        text += f" {remark.partition('. ')[0]}."
        facts["Warning"] = remark
    return f"{text} Help has more.", facts


def readout(view: View, scene: Scene, picture: Picture, x: float, y: float) -> list[str]:
    """Lines of text about the place under the mouse, and the row, node or cluster there."""
    found, lines = view.click(scene, picture.window, x, y), []
    if isinstance(found, Row):
        named = _named(scene, [found.number])
        lines = [f"{name}: {cell}" for name, cell in zip(named.names, named.cells[0], strict=True)]
    elif isinstance(found, Node):
        nodes = list(found.nodes) if isinstance(found, Cluster) else [found.node]
        count = int(scene.by_node(Selection())[nodes, 0].sum())
        lines = [f"{found}: {_counted(count, 'row')}"]
        if layer := getattr(view, "layer", None):
            lines.append(f"{layer}: {scene.atlas.layer(layer)[found.node]:.4g}")
    readings = view.readings(scene, picture.window, x, y)
    lines += [f"{name}: {v if isinstance(v, str) else f'{v:.4g}'}" for name, v in readings.items()]
    places = zip(picture.axes if picture.axes and not picture.ticks else (), (x, y), strict=False)
    return lines + [f"{axis} at the pointer: {place:.4g}" for axis, place in places]


def heading(scene: Scene, subject: Node | SearchText) -> str:
    if isinstance(subject, SearchText):
        return html.subject(f"Search for {subject.text}" if subject.text else "Columns", "")
    return html.subject(str(subject).capitalize(), "")


# A row.


def row_heading(scene: Scene, row: Row) -> str:
    found = _named(scene, [row.number], *{CLUSTER, "leaf"}.intersection(scene.atlas.columns))
    pairs = zip(found.names, found.cells[0], strict=True)
    title, *rest = (f"{name} {cell or '(missing)'}" for name, cell in pairs)
    if scene.atlas.id_column is None:
        return html.subject(f"Row {row.number}", " · ".join(rest))
    return html.subject(title, " · ".join([*rest, f"row {row.number}"]))


def image(scene: Scene, row: Row, template: str | None) -> str:
    return html.image(image_address(scene.atlas, template, row.number)) if template else ""


def measurements(scene: Scene, row: Row) -> str:
    atlas, found = scene.atlas, inspect(scene.atlas, row.number)
    columns = [_labels(scene), map(_measurement, *found.in_units(atlas), found.limits)]
    names = ["", "this row"]
    if found.node is not None:
        columns.append(_numbers(atlas.vectors.in_units(found.prototype)))
        names.append(f"node {found.node}")
    return _features(scene, "Measurements", names, columns)


def alike(scene: Scene, row: Row) -> tuple[str, tuple[int, ...]]:
    """The rows most like one, as HTML and as the rows to ring."""
    differences = dict(most_like(scene.atlas, row.number, LISTED_ROWS))
    found = _named(scene, list(differences))
    lines = zip(found.cells, differences.values(), strict=True)
    cells = [[*line, f"{difference:.2f}"] for line, difference in lines]
    text = html.section("Most like it", [*found.names, "difference"], cells, found.rows, "alike")
    return text, (row.number, *differences)


def row_node(scene: Scene, row: Row) -> str:
    node = inspect(scene.atlas, row.number).node
    return "" if node is None else calibration(scene, Node(node)) + node_members(scene, Node(node))


def all_columns(scene: Scene, row: Row) -> str:
    names = _plain_first(scene.atlas)
    found = records(scene.atlas, [row.number], names[:MAX_COLUMNS])
    cells = list(zip(map(scene.table.label, found.names), found.cells[0], strict=True))
    return html.section("All its columns", [], cells, note=_first_of(len(cells), len(names)))


# A node.


def node_members(scene: Scene, node: Node) -> str:
    members = Selection().then("new", node)
    count = members.count(scene.table)
    found = _named(scene, members.first_rows(scene.table, LISTED_ROWS))
    title = f"{_counted(count, 'row')} on node {node.node}"
    note = "Select them to see all in the view Rows." * (count > LISTED_ROWS)
    return html.section(title, found.names, found.cells, found.rows, "node", node.node, note)


def node_prototype(scene: Scene, node: Node) -> str:
    values = scene.atlas.vectors.in_units(scene.atlas.prototypes[node.node])
    return _features(scene, "Prototype", [], [_labels(scene), _numbers(values)])


def calibration(scene: Scene, node: Node) -> str:
    """For the gold projection of a comparison, whether a node's cell is gold, and why not."""
    attrs = scene.table.dataset.attrs
    if "comparison" not in attrs:
        return ""
    cell = comparison_table(attrs, "nodes").iloc[node.node]
    gold, sampled = cell["coverage"], cell.get("sampled", np.nan)
    sentences = [
        f"Cell {cell['cell']:.0f} holds {_counted(int(cell['target_rows']), 'target row')} and "
        f"{_counted(int(cell['reference_rows']), 'reference row')}."
    ]
    if np.isnan(gold):
        sentences.append("No target row here lies in a tomographic bin, so none is gold.")
    else:
        sentences.append(f"{gold:.0%} of the target here is gold.")
    if sampled < 1:
        sentences.append(
            f"{1 - sampled:.0%} is not, because its tomographic bin has fewer than "
            f"{_counted(attrs['comparison']['min_rows'], 'reference row')} in this cell."
        )
    if sampled > gold:
        sentences.append(
            f"{sampled - gold:.0%} is not, because the reference rows here differ from the "
            "target's in the mean of a feature."
        )
    return html.section("Calibration", [], [], note=" ".join(sentences))


# A cluster.


def cluster_members(scene: Scene, cluster: Cluster) -> str:
    members = Selection().then("new", cluster)
    count, rows = members.count(scene.table), members.first_rows(scene.table, NAMED_MEMBERS)
    found = records(scene.atlas, rows, _name_columns(scene.atlas))
    names = [next(filter(None, reversed(line)), "") for line in found.cells]
    title = f"{_counted(count, 'row')} on {_counted(len(cluster.nodes), 'node')}"
    return html.members(title, zip(found.rows, names, strict=True), _first_of(len(rows), count))


def cluster_prototype(scene: Scene, cluster: Cluster) -> str:
    table = prototype_of(scene.atlas, cluster.nodes)
    columns = [table.index, _numbers(table["mean"], 4), _numbers(table["deviation"], 4)]
    cells = list(zip(*columns, strict=True))[:MAX_FEATURES]
    is_of_features = set(table.index) <= set(scene.atlas.vectors.names)
    note = features_note(scene, len(cells)) if is_of_features else _first_of(len(cells), len(table))
    return html.section("Prototype", ["", "mean", "deviation"], cells, note=note)


def enrichment(
    scene: Scene, cluster: Cluster, sets: Any = None, reference: str | None = None, **options: Any
) -> str:
    """The gene sets and labels that are over-represented. The labels default to the colour's."""
    source = scene.atlas.projection
    if isinstance(scene.coloring, ByClass) and scene.color != CLUSTER:
        reference = reference or scene.color
    if not (sets or reference):
        return ""

    def test() -> Any:
        clustered = with_clusters(source.dataset, tree_in(source).choosing(cluster.among or None))
        at_cut = source.revised(clustered, {CLUSTER: cluster.among})
        return enrich(at_cut, sets, reference=reference, **options)

    tests = scene.table.fact(("enrichment", reference, cluster.among), test)
    found = tests[(tests["cluster"] == cluster.cluster) & (tests["q"] <= DISCOVERY_RATE)]
    cells = [
        [one.term, f"{one.overlap:,}", f"{one.expected:,.1f}", f"{one.q:.1g}"]
        for one in found.itertuples()
    ]
    note = f"Nothing is over-represented at q ≤ {DISCOVERY_RATE}." * found.empty
    return html.section("Enriched in", ["", "rows", "expected", "q"], cells, note=note)


# A search.


def found_rows(scene: Scene, search: SearchText) -> str:
    if not search.text:
        return ""
    matches = dict(rows_like(scene.atlas, search.text, FOUND_ROWS + 1))
    if not matches:
        return html.section("Rows", [], [], note="No id or other text contains this.")
    found = _named(scene, list(matches)[:FOUND_ROWS], *filter(None, matches.values()))
    note = f"These are the closest {FOUND_ROWS}. Type more of it." * (len(matches) > FOUND_ROWS)
    return html.section("Rows", found.names, found.cells, found.rows, note=note)


def found_columns(scene: Scene, search: SearchText) -> str:
    atlas, schema = scene.atlas, scene.table.schema
    names = columns_like(atlas, search.text) if search.text else _plain_first(atlas)
    lines = []
    for name in names[:MAX_COLUMNS]:
        variable = atlas.projection.dataset.variables.get(schema.addresses[name].variable)
        about = variable.attrs.get("description", "") if variable is not None else ""
        kind = schema.variable(name).unit or ("number" if schema.is_numeric(name) else "text")
        lines.append(
            (name, "true or false" if schema.variable(name).data.dtype == bool else kind, about)
        )
    return html.columns(lines, scene.color, _first_of(len(lines), len(names)))


def _name_columns(atlas: Atlas) -> list[str]:
    """The id, and one more column of text that is named like one, such as a gene's symbol."""
    first = atlas.id_column or ROW_NUMBER
    return [first, *[n for n in atlas.texts if n != first and n.lower().endswith(ID_ENDINGS)][:1]]


def _named(scene: Scene, rows: Any, *more: str) -> Records:
    """The names of some rows, and their values in the colour column."""
    names = [*_name_columns(scene.atlas), *more, *filter(None, [scene.color])]
    return records(scene.atlas, rows, list(dict.fromkeys(names)))


def _plain_first(atlas: Atlas) -> list[str]:
    """All the columns, with those of matrices, which may be thousands, last."""
    return sorted(atlas.columns, key=lambda n: atlas.table.schema.addresses[n].position is not None)


def _features(scene: Scene, title: str, names: list[str], columns: list[Any]) -> str:
    cells, shown = list(zip(*columns, strict=True)), scene.atlas.feature_numbers(None, MAX_FEATURES)
    note = features_note(scene, len(shown))
    return html.section(title, names, [cells[at] for at in shown], note=note)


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


def _numbers(values: Iterable[float], digits: int = 5) -> list[str]:
    return ["" if np.isnan(value) else f"{value:.{digits}g}" for value in values]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _first_of(shown: int, total: int) -> str:
    return f"These are the first {shown:,} of {total:,}." * (shown < total)
