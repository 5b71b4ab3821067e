"""The options of each estimator, which are also those of its `fit` command."""

from collections.abc import Mapping, Sequence
from typing import Any

from armillary.options import parsers
from armillary.options.base import FEATURES, MODEL, TRAINING, changed, group, option
from armillary.options.data import CountOptions, FeatureSettings, GpuOptions, seed_option

MAX_BASIS, MAX_CHILDREN, MAX_LEVELS = 4096, 12, 5
LINKAGES = ("negentropy", "ward", "average", "complete", "single", "weighted", "centroid", "median")


@group(TRAINING)
class FitOptions(FeatureSettings):
    """The options of every estimator."""

    scale: str = option(
        "How to scale the features: standard uses the mean and standard deviation, robust the "
        "median and interquartile range, and none keeps their proportions.",
        "standard",
        choices=("standard", "robust", "none"),
        heading=FEATURES,
    )
    random_state: int | Any = seed_option("the fit. With the data, it fixes the result")
    gpu: bool = changed(
        GpuOptions, "gpu", description="Only SOM, GTM and PPS can run on a GPU.", python_only=True
    )


@group(TRAINING)
class IterativeOptions(FitOptions):
    algorithm: str = option(
        "How to go through the rows: auto converges on a sample, batch reads every row in every "
        "iteration, and online uses minibatches.",
        "auto",
        choices=("auto", "batch", "online"),
    )
    max_iter: int | None = option("The maximum number of iterations.", automatic="200", least=1)
    tol: float = option(
        "Stop when an iteration improves the objective per row, such as the log-likelihood, by "
        "less than this. 0 runs all iterations.",
        1e-4,
        least=0,
    )
    n_passes: int = option(
        "The number of full passes over the rows after the sample or the minibatches.",
        2,
        key="passes",
        least=0,
    )


@group(TRAINING)
class RefitOptions:
    """In Python, this is a keyword of `fit` and not of the estimator."""

    start_from: str | Any = option(
        "Refit this saved model. The new map keeps its orientation, and the settings that you "
        "do not give.",
        metavar="MODEL",
        role="input",
    )


@group(MODEL)
class MapOptions(IterativeOptions):
    grid: tuple[int, int] | None = option(
        "The number of rows and columns of nodes.",
        automatic="square",
        metavar="ROWSxCOLUMNS",
        parse=parsers.shape,
    )
    n_nodes: int | None = option(
        "The number of nodes, as an alternative to --grid.",
        automatic="half the rows or 5√rows if more, up to 1,024",
        key="nodes",
        least=2,
    )
    tol: float = changed(
        IterativeOptions,
        "tol",
        description="Stop when the nodes' mean squared movement, in units of the noise variance, "
        "is less than this. 0 runs all iterations.",
    )
    n_passes: int | None = changed(  # type: ignore[assignment]
        IterativeOptions,
        "n_passes",
        default=None,
        description="The number of full passes over the rows after the sample or the minibatches. "
        "With any number, even 0, one more pass counts the hits and errors of all rows.",
        automatic="one step on up to a million rows; 2 after minibatches",
    )
    gpu: bool = changed(GpuOptions, "gpu")


@group(MODEL)
class SOMOptions(MapOptions):
    grid: tuple[int, int] | None = changed(MapOptions, "grid", automatic="shaped like the data")
    n_nodes: int | None = changed(
        MapOptions,
        "n_nodes",
        automatic="half the rows up to 1,024, but at least 5√rows up to 4,096; for under 200 rows "
        "with more features than rows, ten for each up to 1,024",
    )
    lattice: str = option(
        "The arrangement of the nodes.", "rectangular", choices=("rectangular", "hexagonal")
    )
    toroidal: bool = option("Join opposite edges, so that the map has no border.", False)
    sigma_start: float | None = option(
        "The radius of the neighbourhood at the start, in nodes. It shrinks geometrically over "
        "the first four fifths of the iterations.",
        automatic="a quarter of the longer side",
        above=0,
    )
    sigma_end: float | None = option(
        "The radius of the neighbourhood at the end, in nodes. A smaller one fits the data more "
        "closely, and folds the map more.",
        automatic="√nodes / 32, but at least 1.1",
        above=0,
    )
    projection: str = option(
        "Where a row goes on the map: between the nodes around its nearest one (local), to that "
        "node, or to the nearest point of a triangle at that node.",
        "local",
        choices=("local", "node", "triangle"),
    )
    max_iter: int | None = changed(
        MapOptions, "max_iter", automatic="up to 30 by the rows per node; 40 for batch or online"
    )


@group(MODEL)
class GTMOptions(MapOptions):
    basis: tuple[int, int] | int | None = option(
        "The number of radial basis functions, or on a plane their rows and columns. More of "
        "them let the map bend more.",
        automatic="a third of the nodes, up to 256; for EM, √rows from 64 to 100",
        metavar="N|ROWSxCOLUMNS",
        parse=parsers.count_or_shape,
    )
    basis_width: float = option(
        "The width of the basis functions, in units of their spacing.", 1.0, above=0
    )
    regularization: float = option(
        "The precision of the Gaussian prior on the weights of the basis functions. A larger one "
        "gives a smoother map.",
        0.1,
        least=0,
    )
    training: str = option(
        "How the map is fitted. An unfolded map keeps similar rows together. The published EM "
        "algorithm reaches a higher likelihood, but may fold the map.",
        "unfolded",
        choices=("unfolded", "em"),
    )
    projection: str = option(
        "Where a row goes on the map: between the nodes around its most probable one (local), or "
        "to the mean or mode of its posterior.",
        "local",
        choices=("local", "mean", "mode"),
    )
    max_iter: int | None = changed(MapOptions, "max_iter", automatic="30, or 140 for EM")
    tol: float = changed(IterativeOptions, "tol")


@group(MODEL)
class PPSOptions(GTMOptions):
    surface: str = option(
        "The shape of the map. A sphere has no edge for outlying rows to pile up on.",
        "sphere",
        choices=("sphere", "plane"),
    )
    alpha: float = option(
        "The noise variance along the surface, as a share of its mean over all directions. "
        "1 gives a GTM.",
        0.5,
        above=0,
    )
    grid: tuple[int, int] | None = changed(MapOptions, "grid", automatic="square, on a plane")
    projection: str = option(
        "Where a row goes on the map: between the nodes around its most probable one (local), to "
        "the mean or mode of its posterior, to its nearest node, or to the nearest point of a "
        "triangle at that node.",
        "local",
        choices=("local", "mean", "mode", "node", "triangle"),
    )
    tol: float = changed(MapOptions, "tol")


@group(MODEL)
class EmbeddingOptions(IterativeOptions):
    n_nodes: int | None = option(
        "The maximum number of nodes. More show finer detail, and the time to lay them out grows "
        "with the square of their number.",
        automatic="one for each row, up to 4,096",
        key="nodes",
        least=2,
        most=50_000,
    )
    perplexity: float | None = option(
        "About how many neighbouring nodes each node stays close to. A larger value gives smoother "
        "islands.",
        automatic="25, and up to 60 with many rows at each node",
        least=1,
        most=500,
    )
    arrangement: float = option(
        "How strongly the islands are held to their overall arrangement in the data. 0 gives a "
        "plain t-SNE, in which the distances between islands mean little.",
        1.0,
        least=0,
        most=10,
    )
    max_iter: int | None = changed(
        IterativeOptions,
        "max_iter",
        description="The maximum number of iterations that move the nodes to the means of their "
        "rows.",
        automatic="3",
    )
    tol: float = changed(MapOptions, "tol")
    n_passes: int | None = changed(MapOptions, "n_passes")  # type: ignore[assignment]
    gpu: bool = changed(GpuOptions, "gpu")


@group(MODEL)
class LinearOptions(IterativeOptions):
    n_components: int = option("The number of components.", 2, key="components", least=1)


@group(MODEL)
class PCAOptions(LinearOptions, CountOptions):
    scale: str = changed(FitOptions, "scale", default="none")
    tol: float = changed(IterativeOptions, "tol", default=1e-8)


@group(MODEL)
class PPCAOptions(PCAOptions):
    scale: str = changed(FitOptions, "scale")


@group(MODEL)
class MixtureOptions(LinearOptions):
    n_subspaces: int = option(
        "The number of clusters, each with a subspace of its own.", 2, key="subspaces", least=1
    )
    n_components: int = changed(
        LinearOptions, "n_components", description="The number of components of each subspace."
    )


@group(MODEL)
class IsomapOptions(FitOptions):
    n_components: int = changed(
        LinearOptions,
        "n_components",
        description="The number of axes. The first d of them are the solution in d dimensions.",
    )
    n_neighbors: int | None = option(
        "Join each row to this many nearest neighbours.", automatic="10", key="neighbors", least=1
    )
    radius: float | None = option(
        "Join each row to all rows within this distance, as an alternative to --neighbors.", above=0
    )
    compare: Sequence[float] = option(
        "Other numbers of neighbours, or other radii, for which to compute the residual variance.",
        (),
    )
    metric: str = option(
        "How distances are found. With precomputed, each row holds its distances from the "
        "training rows.",
        "euclidean",
        choices=("euclidean", "precomputed"),
    )
    n_anchors: int = option(
        "The maximum number of rows in the graph. All other rows are projected from them.",
        20_000,
        key="anchors",
        least=2,
        most=100_000,
    )
    n_landmarks: int | None = option(
        "The number of anchors from which shortest paths start. With all of them, Isomap is exact.",
        automatic="all if there are at most 2,000, and otherwise 400",
        key="landmarks",
        least=2,
    )
    bridge: bool = option(
        "Join a disconnected graph by its shortest links, instead of embedding its largest part.",
        False,
    )
    scale: str = changed(FitOptions, "scale", default="none")


@group(TRAINING)
class AutoencoderOptions(FitOptions):
    n_components: int = changed(
        LinearOptions, "n_components", description="The width of the bottleneck, which is the map."
    )
    n_hidden: int | None = option(
        "The width of each hidden tanh layer.",
        automatic="twice the number of features, from 16 to 256",
        key="hidden",
        least=1,
        heading=MODEL,
    )
    max_iter: int = option("The maximum number of rounds, each of 100 batches.", 100, least=1)
    batch_size: int = option("The number of rows in a batch.", 256, least=1)
    learning_rate: float = option(
        "The initial learning rate of the Adam optimiser. It falls to zero over the rounds.",
        0.01,
        above=0,
    )
    dropout: float = option(
        "The share of inputs hidden in training, which teaches the network to handle missing "
        "values.",
        0.1,
        least=0,
        below=1,
    )
    n_init: int = option(
        "The number of random starts. The best after a tenth of the rounds is trained further.",
        3,
        key="starts",
        least=1,
    )


@group(TRAINING)
class CompositeOptions(IterativeOptions):
    """For a model of several maps. A minibatch could miss a small one, so none is online."""

    algorithm: str = option(
        "How to go through the rows: auto converges on a sample and then makes full passes, and "
        "batch reads every row in every iteration.",
        "auto",
        choices=("auto", "batch"),
    )


@group(MODEL)
class HierarchyOptions(CompositeOptions):
    kind: str = option(
        "The kind of the maps: curved sheets (gtm), spheres (pps) or flat planes (ppca).",
        "gtm",
        choices=("gtm", "pps", "ppca"),
    )
    depth: int = option(
        "The number of levels to grow automatically, including the root.",
        2,
        least=1,
        most=MAX_LEVELS,
    )
    n_children: int | None = option(
        "The number of children of each map.",
        automatic="2 to 5 or none, whichever fits held-out rows best",
        key="children",
        least=1,
        most=MAX_CHILDREN,
    )
    centres: Mapping[str, Any] | None = option(
        "For a map, by name, the positions on it where its children start. In a command, write "
        "'root=-0.5,0; 0.5,0'.",
        metavar="MAP=POSITIONS",
        parse=parsers.centres,
        text_type=list[str],
    )
    n_nodes: int = option(
        "The maximum number of nodes of a GTM or PPS. Each gets 16 for every basis function.",
        1024,
        key="nodes",
        least=9,
    )
    basis: int = option(
        "The maximum number of basis functions of a GTM or PPS. Each gets 2√rows.",
        100,
        least=4,
        most=MAX_BASIS,
    )
    max_iter: int | None = changed(IterativeOptions, "max_iter", automatic="100")
    n_passes: int | None = changed(MapOptions, "n_passes")  # type: ignore[assignment]


@group("Clustering")
class NECOptions:
    n_clusters: int | None = option(
        "The number of clusters.", automatic="chosen from the data", key="clusters", least=1
    )
    threshold: float | None = option(
        "Keep the merges that cost at most this, as an alternative to --clusters.", least=0
    )
    method: str = option(
        "How to group the nodes: by the modularity of a graph of their neighbours, which finds "
        "separate groups however rare; by negentropy, which also divides a continuum; or by one "
        "of SciPy's linkages of their means.",
        "negentropy",
        choices=("modularity", *LINKAGES),
    )
    connected: bool = option("Keep each cluster in one piece on the map.", False)
    resolution: float | None = option(
        "The resolution of modularity, as in scanpy's leiden: a higher one gives more clusters. "
        "Try 0.3 to 2.",
        automatic="only separate groups are clusters",
        above=0,
    )
