"""`Projection`: an opened projection, with its model, its features and a reader of its columns."""

import re
from collections.abc import Callable, Hashable, Mapping
from copy import copy
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import xarray as xr
from scipy.cluster.hierarchy import linkage

from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_choice
from armillary.estimators.inputs import accept
from armillary.estimators.new_data import read
from armillary.estimators.scaling import Scaling
from armillary.estimators.training_data import prepare_data
from armillary.features import FeatureOptions, Features
from armillary.features.expression import names_of
from armillary.features.options import Names, Rules, listed
from armillary.features.projected import PREFIX, Adaptation
from armillary.features.reader import (
    ColumnBlock,
    ColumnBlocks,
    ColumnReader,
    Expressions,
    with_limits,
)
from armillary.features.schema import Schema
from armillary.io import opener
from armillary.io.projections import attach, catalogue_of, model_input, model_of
from armillary.models.maps import Map
from armillary.models.nec.tree import ClusterTree, is_projected_by, tree_of
from armillary.models.registry import maker_of
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks, Part
from armillary.stats.moments import Floats, Integers, Moments
from armillary.store.columns import ID_ENDINGS, source_name

Result = TypeVar("Result")

MAX_WARD_NODES = 12_000  # the distances between them take 1 GB
MAX_GUESSED_FEATURES, MAX_MODEL_FEATURES = 50, 1000
ID_TRIAL_ROWS, MIN_DISTINCT_IDS = 10_000, 0.75


class FeatureSpace(NamedTuple):
    """The features by which rows are compared and drawn, with their scaling."""

    features: Features
    scaling: Scaling


class Projection:
    """A projection, opened once for any number of analyses. Some need only a catalogue.

    `missing` adds to the codes that the model knows. `features` are the columns by which to compare
    rows where no map supplies them, and `axes` name an embedding that replaces the model's layout.
    """

    def __init__(
        self,
        source: Any,
        missing: Rules = None,
        *,
        features: Names = None,
        axes: tuple[str, ...] = (),
    ) -> None:
        self.dataset = opener.open(source)
        self.name = source_name(self.dataset)
        self.reader = ColumnReader(self.dataset, missing)
        self._wanted_features, self._embedding_axes = listed(features), axes
        self._cache: dict[Hashable, Any] = {}
        self.versions: dict[str, Hashable] = {}  # of the columns that `revised` has changed

    @staticmethod
    def of(
        source: Any, missing: Rules = None, *, strict: bool = True, **limits: Any
    ) -> "Projection":
        """Open a path or a Dataset, or reuse a Projection or the one that an Atlas holds.

        `strict` and `limits` are as in `with_limits`.
        """
        known = (source, getattr(source, "projection", None))
        found = next((one for one in known if isinstance(one, Projection)), None)
        found = found or Projection(source)
        if (dataset := with_limits(found.dataset, strict=strict, **limits)) is not found.dataset:
            found = found.revised(dataset, {})
            found._cache = {}
        return found.with_missing(missing) if listed(missing) else found

    def with_missing(self, missing: Rules) -> Self:
        """The same projection, read with more codes for missing values."""
        other = copy(self)
        other.reader = self.reader.with_missing(missing)
        return other

    def revised(self, dataset: xr.Dataset, versions: Mapping[str, Hashable]) -> Self:
        """The same rows and cache, with a new version of some columns in `dataset`."""
        other = copy(self)
        other.dataset, other.versions = dataset, self.versions | dict(versions)
        other.reader = ColumnReader(dataset, [rule.text for rule in self.reader.missing])
        vars(other).pop("tree", None)
        return other

    def scoped(self, key: Hashable) -> Hashable:
        """A cache's key, with the missing codes and the versions of the columns that it names."""
        versions = [item for item in self.versions.items() if names_column(key, item[0])]
        return key, *(rule.text for rule in self.reader.missing), *versions

    def cached(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """A small result, such as sums by node, that later analyses of this object may reuse."""
        if (key := self.scoped(key)) not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    @property
    def schema(self) -> Schema:
        return self.reader.schema

    @property
    def n_rows(self) -> int:
        return self.dataset.sizes["row"]

    @property
    def has_model(self) -> bool:
        return not self._embedding_axes and model_of(self.dataset) is not None

    def _require_model(self) -> xr.Dataset:
        if (stored := model_of(self.dataset)) is None:
            raise ArmillaryError(f"{self.name} is not a projection. Run `armillary project` first.")
        return stored

    @property
    def stored(self) -> xr.Dataset:
        """The model as it is saved."""
        return self._require_model()

    @cached_property
    def estimator(self) -> Any:
        """The fitted model that projected the rows."""
        self._require_model()
        return maker_of(self.dataset)

    @property
    def model(self) -> Any:
        """The estimator, or the map inside it."""
        return getattr(self.estimator, "map_", self.estimator)

    @property
    def n_nodes(self) -> int:
        is_map = "nodes" in self.stored and "node" in self.dataset.attrs["results"]
        if not (is_map and self.has_model):
            raise ArmillaryError(
                f"{self.name} has no nodes. Project with a SOM, GTM, PPS or embedding."
            )
        return self.stored.sizes["node"]

    @property
    def is_embedding(self) -> bool:
        """Whether the map is a neighbour embedding, whose nodes may hold a single row each."""
        return "usual_square" in self.stored

    @property
    def can_cut(self) -> bool:
        return tree_of(self.dataset) is not None or self.n_nodes <= MAX_WARD_NODES

    @cached_property
    def tree(self) -> ClusterTree:
        """The tree that `cluster` stored, or else Ward's tree of the prototypes."""
        if not self.can_cut:
            raise ArmillaryError(
                f"{self.name} has over {MAX_WARD_NODES:,} nodes. Run `armillary cluster` first."
            )
        return tree_of(self.dataset) or ClusterTree(
            linkage(self.model.scaled_nodes_, "ward"), np.ones(self.n_nodes), "ward", False
        )

    def cells(self, per: str, n_clusters: int | None = None) -> Integers:
        """For each node, the cell that its rows are counted in: the node itself, or its cluster."""
        check_choice("per", per, ("node", "cluster"))
        nodes = np.arange(self.n_nodes)
        if per == "node" and n_clusters is None:
            return nodes
        if n_clusters is None and tree_of(self.dataset) is None:
            raise ArmillaryError(
                f"{self.name} has no clusters. Run `armillary cluster`, or say how many to cut."
            )
        return self.tree.cut(n_clusters)

    def count_for(self, most_cells: float) -> int | None:
        """The number of clusters to use as cells, if an embedding has more nodes than rows fill.

        The size of a grid was chosen for its cells, but that of an embedding only for its picture.
        """
        if not (self.is_embedding and self.can_cut) or most_cells >= self.n_nodes:
            return None
        return int(np.clip(most_cells, 1, self.tree.most_clusters))

    def require_same_map(self, other: "Projection") -> None:
        """Stop unless both have the same nodes. Their clusters and coordinates may differ."""
        if other.n_nodes != self.n_nodes or not is_projected_by(other.dataset, self.stored):
            raise ArmillaryError(
                f"{self.name} and {other.name} lie on different maps, so their nodes "
                "cannot be compared. Project both catalogues with one model."
            )

    def catalogue_column(self, name: str) -> str:
        """The name here of a catalogue's column, which differs if a result has taken its own."""
        return PREFIX + name if PREFIX + name in self.dataset.variables else name

    def read(
        self, expressions: Expressions = (), where: str | None = None, weights: str | None = None
    ) -> ColumnBlocks:
        """As `ColumnReader.read`, with each row's `node` among the blocks' `columns`."""
        nodes = {"node": self.dataset["node"].data}
        return self.reader.read(expressions, where, weights).beside(nodes)

    def scaled_features(self) -> dict[str, Any]:
        """The model's scaled values, errors and limits, which `block_in` makes a Block again."""
        return self._per_row(partial(_scaled, self.model.scaling_))

    def scaled_rows(self, rows: Integers) -> Block:
        """The model's scaled features at some rows. Those of the other rows are not computed."""
        ordered, (dataset, options) = np.sort(rows), model_input(self.dataset)
        pick = partial(only_rows, ordered)
        blocks = self.model.blocks_of(dataset, is_validated=True, pick=pick, **options)
        found = Block.concatenate([block.dense() for block in blocks.in_order("Sampling")])
        return self.model.scaling_.apply(found[np.searchsorted(ordered, rows)])

    def scaled_values(self, features: Integers | slice) -> Any:
        """Some of the model's scaled features, without their errors."""
        return self._per_row(partial(_picked, self.model.scaling_, features))["values"]

    def with_results(self, columns: Mapping[str, tuple[Any, str]], **attrs: Any) -> xr.Dataset:
        """The projection with more results, each given as its values and its description."""
        own = self.dataset.attrs["results"]
        results = self.dataset[own].assign(
            {name: ("row", data, {"description": text}) for name, (data, text) in columns.items()}
        )
        catalogue = catalogue_of(self.dataset)
        has_columns = "row" in catalogue.dims
        return attach(results.assign_attrs(attrs), catalogue if has_columns else None, self.stored)

    @cached_property
    def id_column(self) -> str | None:
        """The first column that is named like an identifier, is exact, and seldom repeats."""
        for name, variable in self.schema.variables.items():
            exact = variable.data.ndim == 1 and variable.data.dtype.kind in "iuOUTS"
            if exact and name.lower().endswith(ID_ENDINGS):
                first = np.asarray(variable.data[:ID_TRIAL_ROWS]).tolist()
                if len(set(first)) > MIN_DISTINCT_IDS * len(first):
                    return name
        return None

    @cached_property
    def feature_model(self) -> Any:
        """The model that supplies `space`: a map, or any other whose features are few and raw."""
        if not self.has_model or isinstance(self.model, Map):
            return self.model if self.has_model else None
        differs = self._wanted_features or getattr(self.model, "library_size_", None)
        return None if differs or len(self.model.features_) > MAX_MODEL_FEATURES else self.model

    @cached_property
    def measurements(self) -> list[str]:
        """The numeric columns that are most worth plotting, best first."""
        schema, results = self.schema, self.dataset.attrs.get("results", ())
        skipped = {*results, *self._embedding_axes, self.id_column}
        axes = schema.members.get("coordinates", []) if results else []
        skipped |= {*axes} if len(axes) <= (len(self._embedding_axes) or 3) else set()
        names = [n for n in schema.addresses if n not in skipped and schema.is_numeric(n)]
        if self.feature_model is not None:
            features, known = self.feature_model.features_, schema.addresses.keys()
            here = {id(tree) for tree in features.trees if known >= set(names_of(tree))}
            own = [item.name for item in features.items if id(item.tree) in here]
            return list(dict.fromkeys([*own, *names]))
        recorded = listed((self.dataset.attrs.get("features") or {}).get("features"))
        first = [
            m.column for text in self._chosen_features or recorded for m in schema.matches(text)
        ]
        floats = [name for name in names if schema.variable(name).data.dtype.kind == "f"]
        return list(dict.fromkeys([*first, *(floats if len(floats) > 1 else names)]))

    @property
    def space(self) -> FeatureSpace:
        """The features of `feature_model`. Without one, finding their scaling takes a pass."""
        if self.feature_model is not None:
            return FeatureSpace(self.feature_model.features_, self.feature_model.scaling_)
        return self.cached("feature space", self._scan_features)

    def _scan_features(self) -> FeatureSpace:
        chosen = self._chosen_features
        if not (chosen or "features" in (self.dataset.attrs.get("features") or ())):
            chosen = [*filter(self._may_have_values, self.measurements[:MAX_GUESSED_FEATURES])]
        options = FeatureOptions(
            features=chosen,
            missing=[rule.text for rule in self.reader.missing],
            transforms="none" if chosen else None,
        )
        found = prepare_data(accept(self.dataset), options, sample_rows=1000)
        return FeatureSpace(found.features, found.scaling)

    def _may_have_values(self, name: str) -> bool:
        """False for a plain column that is empty. Most are settled by their first rows."""
        if self.schema.members.get(name) != [name]:
            return True
        values = self.reader.evaluate(name)
        return any(np.isfinite(part).any() for part in (values[:ID_TRIAL_ROWS], values))

    @cached_property
    def space_input(self) -> tuple[xr.Dataset, dict[str, Any]]:
        """The columns that the features of `space` are read from, and the options for that."""
        return (self.dataset, {}) if self.feature_model is None else model_input(self.dataset)

    def feature_blocks(self) -> Blocks[Block]:
        """The unscaled features of `space`, for all rows."""
        dataset, options = self.space_input
        adaptation = Adaptation.of(options)._asdict()
        # Skip the sentinel check: `project` or `space` has already run it on these rows.
        return read(
            accept(dataset), self.space.features, force=True, is_validated=True, **adaptation
        )

    def by_variation(self) -> Integers:
        """The positions of all features, starting with those that vary most.

        On a map, that is among the nodes. Otherwise it is among the rows, which takes a pass.
        """
        if isinstance(self.feature_model, Map):
            return np.argsort(-self.model.scaled_nodes_.std(axis=0), kind="stable")
        moments = self.cached("feature moments", lambda: self.feature_blocks().reduce(_moments))
        return np.argsort(-moments.deviation, kind="stable")

    def most_varied(self, count: int) -> Integers:
        """The positions of up to `count` features that vary most, in the features' own order."""
        total = len(self.space.features)
        return np.arange(total) if total <= count else np.sort(self.by_variation()[:count])

    @property
    def _chosen_features(self) -> list[str]:
        return self._wanted_features or ["coordinates"] * self.has_model

    def _per_row(self, function: Callable[[Block], dict[str, Any]]) -> dict[str, Any]:
        model = self.model
        dataset, options = model_input(self.dataset)
        blocks = model.blocks_of(dataset, is_validated=True, **options)
        return blocks.per_row(function, like=function(Block(np.empty((0, len(model.features_))))))


def names_column(description: Any, column: str) -> bool:
    """Whether a key or a selection may refer to a column. It errs on the side of yes."""
    return bool(re.search(rf"(?<!\w){re.escape(column)}", repr(description)))


def only_rows(rows: Integers, part: Part) -> Part:
    """Those of the catalogue's `rows` that lie in this block."""
    n_rows = next(iter(part.columns.values())).shape[0]
    here = rows[(rows >= part.first_row) & (rows < part.first_row + n_rows)] - part.first_row
    return Part(part.first_row, {name: values[here] for name, values in part.columns.items()})


def weights_in(block: ColumnBlock) -> Floats:
    """The weights of a block from `Projection.read`, with 0 also for rows that have no node."""
    has_node = block.columns["node"] >= 0
    return has_node.astype(np.float64) if block.weights is None else block.weights * has_node


def block_in(part: Part | ColumnBlock) -> Block:
    """The Block that a slice of `Projection.scaled_features` stands for."""
    values, errors, limits = (part.columns[name] for name in ("values", "errors", "limits"))
    return Block(values, errors if errors.any() else None, limits if limits.any() else None)


def _moments(raw: Block) -> Moments:
    return Moments.of(raw.dense().values)


def _scaled(scaling: Scaling, raw: Block) -> dict[str, Any]:
    block = scaling.apply(raw.dense())
    shape = block.values.shape
    return {
        "values": block.values,
        "errors": np.zeros(shape, block.values.dtype) if block.errors is None else block.errors,
        "limits": np.zeros(shape, np.int8) if block.limits is None else block.limits,
    }


def _picked(scaling: Scaling, features: Integers | slice, raw: Block) -> dict[str, Any]:
    return {"values": scaling.apply(Block(raw.values).dense()).values[:, features]}
