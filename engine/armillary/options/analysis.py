"""The options of the analyses and views, which are also those of their commands."""

import math
from collections.abc import Sequence
from typing import Any

from armillary.options import parsers
from armillary.options.base import changed, condition, group, option
from armillary.options.data import (
    FeatureSettings,
    LimitOptions,
    MissingOptions,
    Names,
    OutputOptions,
    SkyOptions,
    seed_option,
    weights_option,
)
from armillary.options.models import FitOptions, NECOptions

FILLED_CELLS = "node, but an embedding's nodes are grouped until they hold enough known rows"


@group("Clustering")
class ClusterOptions(NECOptions):
    method: str = changed(
        NECOptions,
        "method",
        default=None,
        automatic="modularity, negentropy with --connected, or that of a stored tree",
    )
    connected: bool = changed(NECOptions, "connected", default=None)
    tree: str | Any = option(
        "Use the tree of another clustered projection of the same map, or of a saved NEC.",
        metavar="STORE",
        role="input",
    )
    names: Sequence[str] | Any = option(
        "A name for a cluster, such as '3=B cells'. In Python, a dict from clusters to names, or a "
        "list with a name for each. Rows keep their names when the tree is cut again.",
        key="name",
        metavar="CLUSTER=NAME",
        parse=parsers.names,
        text_type=list[str],
    )


@group("Stability")
class StabilityOptions:
    n_subsamples: int = option(
        "The number of subsamples, each of which is mapped and clustered again.",
        10,
        least=1,
    )
    seed: int = seed_option("drawing the subsamples")


@group("Clusters and rows")
class ClusterRowOptions(LimitOptions, MissingOptions):
    n_clusters: int | None = option(
        "Cut the tree into this many clusters.", automatic="the stored cut", key="clusters", least=1
    )
    where: str | None = condition("Count only the rows that meet a condition, such as 'selected'.")


@group("Markers")
class MarkerOptions(ClusterRowOptions):
    count: int | None = option(
        "The number of features to list for each cluster.", automatic="all", least=1
    )


@group("Samples")
class ProportionOptions(ClusterRowOptions):
    by: Names = option(
        "The column that tells the samples apart, such as 'file'. Further columns, such as a "
        "sample's condition, are listed beside it.",
        metavar="COLUMN",
    )
    counts: bool = option("Give the numbers of rows in place of their shares.", False)
    weights: str | None = weights_option()


@group("Enrichment")
class EnrichOptions:
    sets: Sequence[str] | Any = option(
        "The gene sets to test: GMT files or GO-slim mappings. In Python, a dict from each term "
        "to its genes also serves.",
        metavar="FILE",
        role="input",
    )
    ids: str | None = option(
        "The column that holds the genes' names. Case is ignored.",
        automatic="the catalogue's ids",
        metavar="COLUMN",
    )
    reference: str | None = option(
        "A column of known labels to compare the clusters with.", metavar="COLUMN"
    )


@group("Cells and rows")
class CellOptions(LimitOptions, MissingOptions):
    """Which cells of a map to count in, and which rows count."""

    per: str = option(
        "Whether the cells are the map's nodes or its stored clusters.",
        "node",
        choices=("node", "cluster"),
    )
    n_clusters: int | None = option(
        "Cut the map into this many clusters, and use them as the cells.", key="clusters", least=1
    )
    weights: str | None = weights_option()
    where: str | None = condition("Count only the rows that meet a condition.")


@group("Statistics")
class ColumnStatsOptions(CellOptions):
    columns: Names = option(
        "The columns to summarise: names, globs, expressions or conditions. Numbers get a mean "
        "and a spread; text and conditions get the share of each class.",
        metavar="COLUMNS",
    )
    classes: Names = option("Columns whose numbers are labels of classes.", metavar="COLUMNS")
    soft: bool = option(
        "Share each row among the nodes of a GTM or PPS by its posterior probabilities.", False
    )


@group("Statistics")
class SummarizeOptions(ColumnStatsOptions):
    per: str = changed(
        CellOptions,
        "per",
        description="What the cells are: node, cluster, or the values of any column or expression, "
        "such as 'healpix(6)'.",
        choices=(),
        metavar="node|cluster|COLUMN",
    )
    by: str | None = option("Summarise each class of this column separately.", metavar="COLUMN")
    quantiles: Sequence[float] = option(
        "The quantiles to compute.", (0.16, 0.5, 0.84), metavar="X,Y,...", parse=parsers.numbers
    )
    bins: int | Sequence[float] | None = option(
        "Add histograms with this many bins. In Python, their edges also serve.", least=1
    )


@group("Carrying values to other rows")
class CarryOptions(ColumnStatsOptions):
    per: str = changed(CellOptions, "per", default=None, automatic=FILLED_CELLS)
    onto: str | Any = option(
        "A projection on the same map, whose rows get the values and labels of their cells. Unless "
        "you choose the cells, an embedding's nodes are grouped until they hold enough known rows.",
        metavar="PROJECTION",
        role="input",
    )
    min_rows: float = option(
        "The effective number of known rows that a cell needs to give a value.", 1, above=0
    )


@group("Calibration")
class CompareOptions(CellOptions):
    per: str = changed(CellOptions, "per", default=None, automatic=FILLED_CELLS)
    value: str | None = option(
        "The reference's column to calibrate, such as its redshift. Rows without it are left out.",
        metavar="COLUMN",
    )
    edges: Sequence[float] | None = option(
        "The edges of the tomographic bins.", metavar="X,Y,...", parse=parsers.numbers
    )
    bin_by: str | None = option(
        "A column of both catalogues to which --edges apply, such as a photometric redshift.",
        automatic="whole nodes are binned, by the mean value of the nodes most like them",
        metavar="COLUMN",
    )
    min_rows: int = option(
        "The number of reference rows that a cell needs, within a bin, for its target rows to be "
        "in the gold sample.",
        10,
        least=1,
    )
    tolerance: float = option(
        "Leave a cell out of the gold sample if a feature's mean differs between reference and "
        "target significantly, and by more than this many of the cell's standard deviations. "
        "inf skips the test.",
        0.25,
        least=0,
        most=math.inf,
    )
    reference_weights: str | None = weights_option("reference row")
    reference_where: str | None = condition("Use only the reference rows that meet a condition.")
    bins: int | Sequence[float] = option(
        "The number of bins of the value's distribution. In Python, their edges also serve.",
        60,
        least=1,
    )
    n_bootstrap: int = option(
        "The number of bootstrap samples for the errors.",
        200,
        key="bootstrap",
        least=2,
        most=10_000,
    )
    seed: int = seed_option("the bootstrap")


@group("Outliers")
class OutlierOptions(LimitOptions, MissingOptions):
    where: str | None = condition("Learn from and score only the rows that meet a condition.")
    seed: int = seed_option("drawing the sample that defines usual rows")


@group("Search")
class LookAlikeOptions(LimitOptions, MissingOptions):
    row: str | int | None = option(
        "The row to match: its position from 0, as `outliers` lists it; or else its id or name; "
        "or COLUMN=VALUE.",
        metavar="ROW",
    )
    count: int = option("The number of rows to list.", 10, least=1, always_recorded=True)
    columns: Names = option("Further columns to list.", metavar="COLUMNS")


@group("Hexagonal bins")
class BinningOptions:
    bins: int | None = option(
        "The number of hexagons across the saved mesh.",
        automatic="5 to 30, by the number of rows",
        least=2,
    )
    sweep: Sequence[int] | None = option(
        "The numbers of hexagons across the grids on which the error is measured.",
        automatic="twelve grids, from 5 to at most 200",
        metavar="N",
    )
    buffer: float = option(
        "The margin of the grid, as a share of the layout's size.", 0.1, least=0.05, most=0.2
    )
    shift: tuple[float, float] = option(
        "Move the grid's origin left and down by these shares of a bin.",
        (0, 0),
        metavar="X,Y",
        parse=parsers.numbers,
    )
    centroids: str = option(
        "Where a vertex lies: at its hexagon's center, or at the mean position of its rows.",
        "center",
        choices=("center", "mean"),
    )
    min_rows: int | None = option(
        "Drop bins with fewer rows than this.", automatic="1 in the mesh, 2 in the sweep", least=1
    )
    min_density: float = option(
        "Drop bins whose neighbours hold less than this share of the mean count.", 0, least=0
    )
    max_edge: float | None = option(
        "Drop edges that are longer, in the data, than this many times the median edge.", above=0
    )


@group("Layouts")
class DiagnoseOptions(BinningOptions, FeatureSettings):
    layout: Sequence[str] | Any = option(
        "A layout in a file: a table with two axes, or a projection, of the same rows.",
        metavar="FILE",
        role="input",
    )
    n_neighbors: int = option(
        "The number of neighbours for trustworthiness and continuity.", 10, key="neighbors", least=1
    )
    random_state: int = seed_option("drawing the samples")
    features: Names = changed(
        FeatureSettings, "features", automatic="the model's, or those that the store records"
    )
    scale: str | None = changed(
        FitOptions, "scale", default=None, automatic="as in the projection's model, or else none"
    )


@group("Time courses")
class SeriesOptions(MissingOptions):
    series: Names = option(
        "The columns of one experiment, with * in place of the time, such as 'heat_*'.",
        metavar="[NAME=]PATTERN",
    )
    sheet: str | Any = option(
        "A table with the columns sample, experiment and time, as an alternative to --series.",
        metavar="FILE",
        role="input",
    )


@group("Periodicity")
class PeriodicityOptions(SeriesOptions):
    period: Sequence[str] | Any = option(
        "The range of periods to search, in the units of the times: '50:80' for all experiments, "
        "or 'heat=50:80' for one. In Python, a pair or a dict of pairs also serves. "
        "Experiments without a range are not scored.",
        metavar="[NAME=]LOW:HIGH",
    )
    keep: float = option(
        "The share of all rows to flag as periodic: those with the highest signal² − noise².",
        0.5,
        above=0,
        most=1,
        always_recorded=True,
    )


@group("Shape features")
class SeriesFeatureOptions(SeriesOptions):
    n_components: int = option(
        "The number of components for each experiment, but at most two for every three samples.",
        8,
        key="components",
        least=1,
        always_recorded=True,
    )
    where: str | None = condition(
        "Give features only to the rows that meet a condition, such as 'periodic'."
    )
    random_state: int = seed_option("drawing the sample")


@group("What to show")
class PageOptions(LimitOptions, MissingOptions, SkyOptions):
    color: str | None = option(
        "A column or expression to colour the rows by.", automatic="density", metavar="COLUMN"
    )
    embedding: Sequence[str] | Any = option(
        "A layout made elsewhere, as by UMAP: two or three columns, a matrix column, or a table. "
        "In Python, an array also serves.",
        metavar="COLUMNS",
    )
    features: Names = option(
        "For a catalogue, the columns to draw as curves and to compare rows by.",
        metavar="COLUMNS",
    )


@group("A row's details")
class DetailOptions:
    image_url: str | None = option(
        "The web address of a row's image, with {ra}, {dec} or any {column} in place of its "
        "values. The browser fetches it when you click the row.",
        metavar="TEMPLATE",
    )
    wavelengths: Sequence[str] | Any = option(
        "Draw a row as a spectrum, with these wavelengths for the features' columns, as in "
        "'flux_*=365,445,551'. In Python, a dict from names or globs to numbers.",
        metavar="[COLUMNS=]X,Y,...",
        parse=parsers.wavelengths,
        text_type=list[str],
    )


@group("Server")
class ServerOptions:
    port: int | None = option("The port to listen on.", automatic="any free port", least=0)
    address: str | None = option(
        "The network address to listen on. The traffic is not encrypted.",
        automatic="this machine only",
        metavar="HOST",
    )


@group("What to show")
class ExploreOptions(PageOptions, DetailOptions, EnrichOptions, ServerOptions):
    pass


@group("What to show")
class ReportOptions(PageOptions, EnrichOptions, OutputOptions):
    pass
