"""`report`: one HTML page about a projection. It holds its own images, so it works offline."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import pandas as pd

from armillary import __version__
from armillary.analysis.clusters import agreement, overview, tree_in
from armillary.analysis.completeness import completeness_and_purity, has_labels
from armillary.analysis.enrichment import DISCOVERY_RATE, enrich
from armillary.checks import takes
from armillary.errors import ArmillaryError, preview
from armillary.features.options import Names, Rules
from armillary.io.sources import linked_paths
from armillary.models.nec.tree import row_labels, tree_of
from armillary.options.analysis import ReportOptions
from armillary.store.atomic import PathLike, replacing
from armillary.views.data import meshes
from armillary.views.data.atlas import Atlas
from armillary.views.data.branches import Branches
from armillary.views.data.records import records
from armillary.views.data.shared_pass import SharedPass
from armillary.views.data.spaces import MAP_AXES, NODE
from armillary.views.data.vectors import sample_columns
from armillary.views.plots import (
    calibration,
    clusters,
    completeness,
    components,
    crosstab,
    curves,
    hierarchy,
    layouts,
    maps,
    prototypes,
    regression,
    scatters,
)
from armillary.views.plots.base import scene_of, size_for
from armillary.views.plots.sky import SkyView
from armillary.views.render import markup
from armillary.views.render.scene import Scene
from armillary.views.report_parts import Listing, Plot, ReportFigure, RowPlot

MATRIX_COLUMNS = 4
MAX_MEMBERS, EXAMPLES = 30_000, 20  # of more rows than the first, each cluster lists the second

Planned = tuple[str, str, Callable[[], Any]]  # a figure's title, its caption, and what draws it


@takes(ReportOptions)
def report(
    placed: Any,
    output: PathLike,
    *,
    color: str | None = None,
    embedding: Any = None,
    features: Names = None,
    missing: Rules = None,
    sky: str | tuple[str, str] | None = None,
    sets: Any = None,
    ids: str | None = None,
    reference: str | None = None,
    overwrite: bool = False,
    **limits: Rules,
) -> None:
    """Write a web page that shows the map, its layers, its features and the course of its fit.

    The result that the store was made for comes first: a diagnosis, an Isomap's residual variance,
    a classification, a regression, a calibration, a cross-table, a hierarchy or clusters.
    No column is kept in memory, so the memory needed does not grow with the number of rows.

    Parameters
    ----------
    placed : Dataset, path or Atlas
        A projection, or a catalogue with an `embedding`.
    output : path
        The file to write, which must end in `.html`.
    """
    if Path(output).suffix.lower() not in (".html", ".htm"):
        raise ArmillaryError(f"A report is a web page, so {output} should end in .html.")
    atlas = Atlas.of(
        placed,
        embedding=embedding,
        features=features,
        missing=missing,
        sky=sky,
        hold=False,
        **limits,
    )
    inputs = linked_paths(placed, atlas.table.dataset, embedding, sets)
    with replacing(output, overwrite, inputs) as draft:
        has_clusters = bool(sets or reference or tree_of(atlas.table.dataset))
        _describe_columns(atlas, color)
        whole_map, others = _map(atlas, color), list(_figures(atlas, color))
        results = list(_results(atlas, color))
        planned = (part for part in (*results, *others) if not isinstance(part, Listing))
        _read_rows(atlas, [whole_map, *(draw for _, _, draw in planned)])
        # Without its map there is no report, so a fault in that figure is not caught.
        parts: list[Any] = [
            ReportFigure("The map", f"Every row, by {color or 'density'}.", whole_map())
        ]
        parts += [part if isinstance(part, Listing) else _attempt(*part) for part in results]
        if has_clusters:
            parts += [_attempt(*figure) for figure in _cluster_figures(atlas, reference)]
            parts += _listings(atlas, sets, ids, reference)
        parts += [_attempt(*figure) for figure in others]
        values = {"name": atlas.title, "facts": dict(_facts(atlas)), "version": __version__}
        draft.write_text(markup.page("report.html", parts=parts, **values), "utf-8")


def _describe_columns(atlas: Atlas, color: str | None) -> None:
    """One pass finds the ranges and classes of all the columns that the figures use."""
    names = [*MAP_AXES[: len(atlas.axis_names)], *atlas.measurements[:MATRIX_COLUMNS]]
    names += atlas.position or ()
    names += regression.COLUMNS * regression.has_true_values(atlas)
    names += ["signal", "noise", "periodic"] * ("periodicity" in atlas.columns)
    with suppress(ArmillaryError):  # the figure whose column is at fault will report it
        atlas.table.describe([*names, color] if color else names)


def _read_rows(atlas: Atlas, plots: list[Callable[[], Any]]) -> None:
    """One more pass aggregates the rows for all the figures."""
    shared = SharedPass(atlas.table)
    for one in plots:
        if isinstance(one, RowPlot):
            with suppress(ArmillaryError):  # it recurs, and is reported, when the plot is drawn
                one.declare(shared)
    shared.run()


def _facts(atlas: Atlas) -> Iterator[tuple[str, str]]:
    n_rows, n_projected = atlas.table.n_rows, atlas.table.summary(MAP_AXES[0]).count
    yield "Map", atlas.description
    yield (
        "Rows",
        f"{n_rows:,}" + f", of which {n_rows - n_projected:,} unplaced" * (n_projected < n_rows),
    )
    if (model := atlas.model) is None:
        return
    yield f"Features ({len(model.features_)})", preview(model.features_.names, 40)
    if model.features_.where:
        yield "Fitted where", model.features_.where
    for name, score in model.to_dataset().attrs["scores"].items():
        if score is not None:
            yield name.replace("_", " ").capitalize(), f"{score:.4g}"
    if quality := model.quality_:
        yield from quality.facts().items()
        if remarks := quality.remarks():
            yield "Warning", " ".join(remarks)


def _map(atlas: Atlas, color: str | None) -> RowPlot:
    view = scatters.Scatter3D(*MAP_AXES) if atlas.surface == "cloud" else maps.MapView()
    return RowPlot(view, scene_of(atlas, {"color": color}), size_for(580, atlas.aspect))


def _results(atlas: Atlas, color: str | None) -> Iterator[Planned | Listing]:
    """What sets this store apart from a plain projection, except for its clusters."""
    scene, attrs = scene_of(atlas, {"color": color}), atlas.table.dataset.attrs
    if "diagnosis" in attrs:
        yield from _diagnosis(scene)
    if (variances := meshes.residual_variances(atlas)) is not None:
        caption = "The share of the variance in geodesic distances that the embedding leaves out."
        yield "Residual variance", caption, partial(layouts.residual_variance, atlas)
        yield Listing.of("Residual variance by dimension", "", _in_words(variances))
    yield from _regression(scene)
    if has_labels(atlas.projection):
        yield from _classification(scene, attrs.get("against", []))
    if "comparison" in attrs:
        yield from _calibration(atlas, attrs)
    if "crosstab" in attrs:
        caption = "The rows in each pair of cells of the two maps."
        yield "Cross-table", caption, partial(crosstab.cross_table, atlas)
    if Branches.exist(atlas):
        branches = Branches.of(atlas)
        view = hierarchy.TreeView(branches)
        caption = "Each map above its children, with its share of the rows."
        yield "The hierarchy", caption, RowPlot(view, scene, (960, 640))


def _classification(scene: Scene, columns: list[str]) -> Iterator[Planned | Listing]:
    meanings = {
        "completeness": "The share of a class's training rows that are selected as that class",
        "purity": "The share of the selected training rows that belong to the class",
    }
    for column in None, *columns:
        against = f"against {column or 'the threshold'}"
        try:
            table = completeness_and_purity(scene.atlas, column)
        except ArmillaryError as error:
            yield Listing(f"Completeness and purity {against}", f"Not drawn. {error}", [], [])
            continue
        if "group" in table:
            yield Listing.of(f"Completeness and purity {against}", "Out of fold.", table)
            continue
        rule = (
            "as its most probable class" if column else "if its probability reaches the threshold"
        )
        for quantity, meaning in meanings.items():
            chart = Plot(completeness.chart_of(table, quantity, column), scene, (520, 300))
            yield f"{quantity.title()} {against}", f"{meaning}. A row is selected {rule}.", chart


def _regression(scene: Scene) -> Iterator[Planned | Listing]:
    if found := regression.validation_of(scene.atlas):
        caption = f"The regressor's figures on {found.n_rows:,} held-out training rows."
        cells = [list(fact) for fact in found.facts().items()]
        yield Listing("Cross-validation", caption, ["figure", "value"], cells, wraps=True)
    if regression.has_true_values(scene.atlas):
        caption = "Each training row, as predicted by the fold that did not see it."
        view = regression.PredictedAgainstTrue()
        yield "Predicted against true", caption, RowPlot(view, scene, (520, 520))
        caption = "It is flat if the distributions are right, and a U if they are too narrow."
        yield "PIT", caption, RowPlot(regression.PITHistogram(), scene, (520, 300))


def _diagnosis(scene: Scene) -> Iterator[Planned | Listing]:
    attrs = scene.atlas.table.dataset.attrs
    scores = pd.DataFrame(attrs["diagnosis"]["neighbourhoods"]).dropna(axis=1, how="all")
    yield Listing.of(
        "Trustworthiness and continuity",
        "Trustworthiness is 1 if all neighbours in a layout are neighbours in the data, and "
        "continuity is 1 if the reverse holds. A random layout scores about 0.5.",
        _in_words(scores),
    )
    if len(meshes.errors_in(attrs)):
        yield (
            "The layouts compared",
            "How far the rows lie from each layout's mesh, on grids from coarse to fine.",
            partial(layouts.layout_errors, scene.atlas.table.dataset),
        )
    yield (
        "The mesh",
        "A long edge joins bins that are neighbours here, but far apart in the data.",
        RowPlot(layouts.FlatMesh(), scene, size_for(580, scene.atlas.aspect)),
    )


def _calibration(atlas: Atlas, attrs: Any) -> Iterator[Planned | Listing]:
    stored = attrs["comparison"]
    caption = "A row of the target is gold if the reference represents its cell."
    if "coverage" in stored:
        caption += f" In all, {stored['coverage']:.1%} of the target is gold."
    yield "Coverage", caption, partial(calibration.coverage, atlas)
    if "bins" in stored:
        bins = calibration.comparison_table(attrs, "bins").convert_dtypes()
        caption = "Each bin's edges and its coverage."
        caption += f" The means are of {stored['value']}." * bool(stored["value"])
        edges = {"low": "lower edge", "high": "upper edge"}
        yield Listing.of("Tomographic bins", caption, _in_words(bins.rename(columns=edges)))
    if "distribution" in stored:
        title, caption = f"n({stored['value']})", "The calibrated distribution in each bin."
        yield title, caption, partial(calibration.distribution, atlas)
    if "coarseness" in stored:
        caption = "How the coverage changes as the nodes are merged into fewer cells."
        yield "Coarseness", caption, partial(calibration.coarseness, atlas)


def _figures(atlas: Atlas, color: str | None) -> Iterator[Planned]:
    scene = scene_of(atlas, {"color": color})
    plain, size = scene_of(atlas, {}), size_for(580, atlas.aspect)
    if color is not None:
        yield "Density", "Where the rows lie.", _map(atlas, None)
    if atlas.position:
        caption = f"Every row at its position, by {color or 'density'}. Areas are true."
        yield "The sky", caption, RowPlot(SkyView(), scene, (760, 460))
    if atlas.model is not None:
        yield (
            "U-matrix",
            "How far each node lies from its neighbours. Ridges are the borders of clusters.",
            Plot(maps.MapView(layer="U-matrix", rows=False), plain, size),
        )
        yield (
            "Magnification",
            "How much of the data's space a patch of the map covers. It is high between clusters.",
            Plot(maps.MapView(layer="magnification", rows=False), plain, size),
        )
        yield (
            "Component planes",
            "Each feature over the map. Redundant features lie together.",
            Plot(prototypes.ComponentPlanes(), plain, (900, 600)),
        )
    if components.linear_part(atlas):
        caption = "Each component's share of the variance."
        yield "Scree", caption, Plot(components.Scree(), plain, (520, 300))
        caption = "The features of the first component."
        yield "Loadings", caption, Plot(components.Loadings(), plain, (760, 340))
    yield "Features", "Each line is a row.", RowPlot(curves.Parallel(), scene, (900, 400))
    pairs = scatters.Matrix(tuple(atlas.measurements[:MATRIX_COLUMNS]))
    yield "Pairs", "The first four features.", RowPlot(pairs, scene, (720, 700))
    if atlas.model is not None:
        yield (
            "The fit",
            "Its objective at each step.",
            Plot(prototypes.History(), plain, (520, 260)),
        )


def _cluster_figures(atlas: Atlas, reference: str | None) -> Iterator[Planned]:
    yield "Clusters", "Pale nodes hold no rows.", partial(clusters.cluster_map, atlas)
    yield (
        "Prototypes",
        "Each cluster's mean and standard deviation. A flat one is noise.",
        partial(clusters.cluster_prototypes, atlas),
    )
    yield "Dendrogram", "The last merges, and the cut.", partial(clusters.dendrogram, atlas)
    yield "Plateaus", "A long step is stable structure.", partial(clusters.plateaus, atlas)
    if "periodicity" in atlas.columns:
        yield (
            "Noise against signal",
            "What differs between one period and the next, and what repeats.",
            partial(scatters.noise_against_signal, atlas, reference),
        )


def _listings(atlas: Atlas, sets: Any, ids: str | None, reference: str | None) -> Iterator[Listing]:
    match = agreement(atlas, reference) if reference else None
    sizes = overview(atlas, match).rename(columns={"best_match": "best match"})
    yield Listing.of("The clusters", "With their shares of the rows.", sizes)
    if (id_column := ids or atlas.id_column) is not None:
        yield _members(atlas, atlas.projection.catalogue_column(id_column))
    if match:
        yield Listing.of(
            f"Clusters against {reference}",
            f"The adjusted Rand index is {match.adjusted_rand:.3f}, and the normalised mutual "
            f"information {match.mutual_information:.3f}.",
            match.table.reset_index(allow_duplicates=True),
        )
    if sets or reference:
        tests = enrich(atlas, sets, ids=ids, reference=reference)
        found = tests[tests["q"] <= DISCOVERY_RATE]
        yield Listing.of(
            "Enrichment",
            f"{len(found):,} of {len(tests):,} one-sided Fisher tests are discoveries, at a false "
            f"discovery rate of {DISCOVERY_RATE}. All of them are listed.",
            _in_words(found.sort_values(["cluster", "p"])),
        )


def _members(atlas: Atlas, id_column: str) -> Listing:
    table, tree = atlas.table, tree_in(atlas)
    columns = [da.arange(table.n_rows, chunks=(table.chunks,)), table.numbers(NODE)]
    rows, nodes = sample_columns(table, None, columns, MAX_MEMBERS)
    found = pd.DataFrame({"row": rows, "cluster": row_labels(nodes, tree.cut())})
    found, caption = found[found["cluster"] >= 0], f"Every row, by its {id_column}."
    if table.n_rows > MAX_MEMBERS:
        found = found.groupby("cluster").head(EXAMPLES)
        caption = (
            f"Up to {EXAMPLES} random rows of each cluster. `armillary export` lists them all."
        )
    found = found.sort_values("row")
    names = pd.Series([name for (name,) in records(atlas, found["row"], [id_column]).cells])
    groups = names.groupby(found["cluster"].to_numpy())
    cells = [[str(cluster), ", ".join(members)] for cluster, members in groups]
    return Listing("Members", caption, ["cluster", id_column], cells, wraps=True)


def _in_words(table: pd.DataFrame) -> pd.DataFrame:
    return table.rename(columns=lambda name: name.replace("_sd", " spread").replace("_", " "))


def _attempt(title: str, caption: str, draw: Callable[[], Any]) -> ReportFigure:
    try:
        return ReportFigure(title, caption, draw())
    except ArmillaryError as error:
        return ReportFigure(title, f"Not drawn. {error}")
