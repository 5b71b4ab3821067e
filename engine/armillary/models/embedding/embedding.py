"""The neighbour embedding: a map whose nodes are laid out by their neighbours, not on a grid."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import xarray as xr
from scipy.sparse import csr_array, triu
from scipy.spatial import KDTree
from sklearn.utils.validation import check_is_fitted

from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.estimators.base import Job, Trained
from armillary.estimators.inputs import accept
from armillary.estimators.results import Result
from armillary.estimators.training_data import TrainingData
from armillary.kernels.charts import Charts, local_places
from armillary.kernels.dispatch import place
from armillary.models.embedding.layout import FreeGeometry
from armillary.models.embedding.parameters import Embedding, default_perplexity, embed
from armillary.models.embedding.quantizer import Centroids, NodeStats, Quantizer, node_stats
from armillary.models.maps import Map
from armillary.options.models import EmbeddingOptions
from armillary.parallel.block import Block
from armillary.parallel.threads import one_blas_thread
from armillary.stats.moments import Floats

MAX_DEFAULT_NODES = 4096
ROUGH_ROWS, ROWS_PER_ROUGH_NODE, ROUGH_STEPS = 5000, 25, 12
RESULTS = {
    "novelty": Result(np.float32, "Distance from the node; above 1 is unlike the training rows"),
    "unlike_any": Result(np.bool_, "Whether the row is unlike all training rows"),
}


@takes(EmbeddingOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class NeighborEmbedding(Map):
    """A map on which separate populations form islands, as in UMAP, for any number of rows.

    A few thousand nodes summarise the rows, and are laid out so that neighbours stay together. Each
    row is then placed near its own node, whatever other rows are projected with it. Missing values,
    measurement errors and limits are all used.

    Attributes
    ----------
    nodes_ : array of shape (n_nodes, n_features)
        Each node's feature values, in the input's units. Nodes without rows are dropped.
    latent_ : array of shape (n_nodes, 2)
        Each node's coordinates on the map.
    hits_ : array of shape (n_nodes,)
        The weight of the training rows at each node. Beyond a million rows, this and the scores
        are estimated from a sample, unless `n_passes` is given.
    graph_ : sparse array of shape (n_nodes, n_nodes)
        The symmetric affinities between nodes that are neighbours in the data.
    quantization_error_ : float
        The mean distance from a training row to its nearest node.

    References
    ----------
    van der Maaten and Hinton (2008). Visualizing data using t-SNE. JMLR 9, 2579.

    Examples
    --------
    >>> import armillary as arm
    >>> catalogue = arm.simulate(rows=500)
    >>> embedding = arm.NeighborEmbedding(n_nodes=100).fit(catalogue)
    >>> embedding.project(catalogue)["coordinates"].shape
    (500, 2)
    """

    perplexity: float | None = EmbeddingOptions.perplexity
    arrangement: float = EmbeddingOptions.arrangement

    grid: ClassVar[None] = None  # type: ignore[misc]
    projection: ClassVar[str] = "local"
    _uses = Map._uses - {"start_from"}
    _default_max_iter = 3
    _rough_share = 0.7
    _scores = ("quantization_error",)
    _shortest_side = 1

    @property
    def graph_(self) -> csr_array:
        return self.parameters_.graph

    def novelty(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Return how far each row lies from the training rows.

        Parameters
        ----------
        X, errors, limits
            The rows, as for `transform`.

        Returns
        -------
        array of shape (n_rows,)
            The distance from the row's node, relative to what is usual there. Among rows like those
            of the fit, about one in a hundred exceeds 1. NaN for a row that has no values.
        """
        return self._column("novelty", accept(X, errors=errors, limits=limits))

    def magnification(self) -> Floats:
        """Return the area in the data space that a unit of the map's area covers.

        Returns
        -------
        array of shape (n_nodes,)
        """
        check_is_fitted(self)
        tangents = self.parameters_.charts.tangents.astype(np.float64)
        return self._unit**2 * np.sqrt(np.linalg.det(tangents @ tangents.mT).clip(0))

    def _default_n_nodes(self, n_rows: int) -> int:
        return min(max(n_rows, 2), MAX_DEFAULT_NODES)

    def _chosen_settings(self, n_rows: int) -> dict[str, Any]:
        perplexity = self.settings_["perplexity"] or default_perplexity(n_rows / len(self.hits_))
        return super()._chosen_settings(n_rows) | {"perplexity": perplexity}

    def _learner(self, data: TrainingData, previous: Any) -> Quantizer:
        rows = data.sample[:ROUGH_ROWS]
        learner = Quantizer(max(len(rows) // ROWS_PER_ROUGH_NODE, 2))
        rough = self._fit_in_memory(rows, learner, 0, ROUGH_STEPS)
        return Quantizer(self._n_nodes(data.n_usable), rough)

    def _train(self, job: Job) -> Trained:
        learner = self._learner(job.data, None)
        centroids, history, stats = self._loop(learner, job, lambda c: partial(node_stats, c))
        if (used := stats.hits > 0).sum() < 2:
            raise ArmillaryError(
                f"The rows of {job.table.name} are too alike to lay out: they share one node."
            )
        centroids = replace(centroids, nodes=centroids.nodes[used])
        stats = NodeStats(stats.hits[used], stats.n_rows[used], stats.squares[used], stats.distance)
        with one_blas_thread():
            embedding = embed(centroids, stats, job.data.sample, self.perplexity, self.arrangement)
        return Trained(embedding, history, stats)

    def _set_scores(self, scores: NodeStats) -> None:
        self.hits_ = scores.hits
        self.quantization_error_ = self._unit * scores.distance / float(scores.hits.sum())

    def _folded(self, block: Block) -> None:
        """There is no sheet that could fold."""

    def _result_names(self) -> list[str]:
        return ["coordinates", "node", "distance", *RESULTS]

    def _result_info(self, result: str) -> Result:
        return RESULTS.get(result) or super()._result_info(result)

    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        if wanted == ["imputed"]:
            return self._imputed(block)
        embedding = self.parameters_
        node, distance = place(block, embedding.mixture)
        results = {"node": node, "distance": distance}
        if "coordinates" in wanted:
            results["coordinates"] = local_places(block, embedding.mixture, node, embedding.charts)
        if RESULTS.keys() & wanted:
            novelty = embedding.novelty(block, node, distance)
            results |= {"novelty": novelty, "unlike_any": novelty > 1}
        return results

    def _decode(self, places: Floats) -> Floats:
        """Follow the nearest node's linear map, but no further than its rows are placed."""
        charts = self.parameters_.charts
        lengths, node = KDTree(self.latent_).query(places)
        steps = (places - self.latent_[node]) / np.maximum(lengths / charts.reach[node], 1)[:, None]
        shifts = np.einsum("na,nad->nd", steps, charts.tangents[node])
        return self._in_input_units(self.parameters_.nodes[node] + shifts)

    def _parameters_dataset(self) -> xr.Dataset:
        embedding, links = self.parameters_, triu(self.graph_).tocoo()
        charts = embedding.charts
        variables = {
            "codebook": (("node", "feature"), embedding.nodes),
            "usual_square": ("node", embedding.usual_squares),
            "link_nodes": (("link", "end"), np.column_stack(links.coords).astype(np.int32)),
            "link_affinity": ("link", links.data),
            "candidates": (("node", "candidate"), charts.candidates),
            "tangents": (("node", "axis", "feature"), charts.tangents),
            "ridge": ("node", charts.ridge),
            "reach": ("node", charts.reach),
            "width": ("node", charts.width),
        }
        attrs = {
            "variance": embedding.centroids.variance,
            "geometry": {"step": embedding.geometry.step},  # its points are the variable `latent`
            "tolerance": embedding.tolerance,
        }
        return super()._parameters_dataset().assign(variables).assign_attrs(attrs)

    @classmethod
    def _load_parameters(cls, dataset: xr.Dataset) -> Embedding:
        places, attrs = dataset["latent"].values, dataset.attrs
        links = dataset["link_affinity"].values, tuple(dataset["link_nodes"].values.T)
        graph = csr_array(links, (len(places),) * 2)
        return Embedding(
            Centroids(dataset["codebook"].values, attrs["variance"]),
            graph + graph.T,
            FreeGeometry(places, attrs["geometry"]["step"]),
            Charts(places, *(dataset[name].values for name in Charts._fields[1:6])),
            dataset["usual_square"].values,
            attrs["tolerance"],
        )
