"""How good a map is: measures on a sample of rows, and their description in words."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from armillary.errors import preview
from armillary.models.geometry import Geometry, Indices
from armillary.models.mesh import MeshRows
from armillary.options.spelling import spell
from armillary.parallel.block import Block, is_measured
from armillary.stats.moments import Floats, Moments

SAMPLE_ROWS, MIN_SAMPLE_ROWS, MAX_SAMPLE_VALUES = 5000, 200, 2**22
NEIGHBORS = 15
TESTED_ROWS, TILE_ROWS = 1000, 100  # so many rows give the share of neighbours within a point
FOLD_SPACINGS = 4
# One direction is remarked on if it holds more than this share of the variance across the map.
DOMINANT_SHARE = 0.75
MAX_LISTED_FEATURES = 8


@dataclass(frozen=True)
class Quality:
    """How well a map shows a sample of its table's rows. `print` gives it in words.

    Attributes
    ----------
    n_rows : int
        The size of the sample. A smaller sample keeps more of its neighbours.
    neighbors_kept : float or None
        The share of a row's `n_neighbors` nearest rows that are also its nearest on the map.
    n_held_out, n_refitted : int
        `neighbors_kept` is that of so many held-out rows, on a second map of the same size and
        settings that was fitted to so many others. Both are 0 if it is that of rows of the fit.
    folded : float or None
        The share of rows whose two nearest nodes lie over four node spacings apart on the map.
    empty_nodes, n_nodes : int
        The number of nodes without rows, and of all nodes.
    explained : dict
        For each feature that varies, the share of its variance that a row's neighbours on the map
        predict.
    leading_feature, leading_share : str, float
        The feature that varies most across the map, and its share of all variance across it.
    brightness_share : float
        The share of the variance across the map in which all features rise and fall together.
    """

    n_rows: int
    n_neighbors: int
    neighbors_kept: float | None
    folded: float | None
    empty_nodes: int
    n_nodes: int
    explained: dict[str, float]
    leading_feature: str
    leading_share: float
    brightness_share: float
    n_held_out: int = 0
    n_refitted: int = 0

    def facts(self) -> dict[str, str]:
        """Return each measure's label and its value in words."""
        source, row = f"{self.n_rows:,} rows of the fit, not held out", "row"
        if self.n_held_out:
            row = "held-out row"
            source = (
                f"{self.n_rows:,} rows; neighbours on {self.n_held_out:,} held out of a second fit "
                f"to {self.n_refitted:,}"
            )
        facts = {"Measured on": source}
        if self.neighbors_kept is not None:
            facts["Neighbours kept"] = (
                f"{self.neighbors_kept:.0%} of a {row}'s {self.n_neighbors} nearest stay beside it"
            )
        if self.folded is not None:
            facts["Folded"] = f"{self.folded:.0%} of the rows fit two distant places on the map"
        facts["Empty nodes"] = f"{self.empty_nodes:,} of {self.n_nodes:,}"
        ranked = sorted(self.explained.items(), key=lambda item: -item[1])
        shares = [f"{preview([name])} {share:.0%}" for name, share in ranked]
        if len(shares) > MAX_LISTED_FEATURES:
            shares[3:-3] = [f"{len(shares) - 6:,} more"]
        return facts | ({"Variance explained": ", ".join(shares)} if shares else {})

    def remarks(self) -> list[str]:
        """Return advice if one feature, or mere brightness, dominates the map."""
        if len(self.explained) < 3:
            return []
        # Colours and ratios also rise together, from blue to red, but hold no brightness.
        are_colours = np.mean([" - " in name or " / " in name for name in self.explained]) > 0.5
        if self.leading_share > DOMINANT_SHARE:
            advice = (
                "That is often mere brightness, so look at its loadings, and normalise the rows."
                if self.leading_feature == "PC1"
                else "Use --scale standard, transform that feature, or leave it out."
            )
            remark = (
                f"The map shows little but {preview([self.leading_feature])}, which makes up "
                f"{self.leading_share:.0%} of the variance across it. {advice}"
            )
        elif self.brightness_share > DOMINANT_SHARE and not are_colours:
            remark = (
                f"The map shows little but brightness: in {self.brightness_share:.0%} of the "
                "variance across it, all features rise and fall together. For magnitudes, map "
                "--features 'colors(u, g, r, i, z)' and at most one band; for fluxes, their "
                "ratios. For a matrix X of expression levels, map --features 'X - mean(X)' if "
                "they are logarithms, and otherwise --features 'log2(X) - mean(log2(X))'."
            )
        else:
            return []
        return [spell(remark)]

    def __str__(self) -> str:
        lines = [f"{label + ':':<20}{value}" for label, value in self.facts().items()]
        return "\n".join([*lines, *self.remarks()])


def sample_size(n_features: int) -> int:
    return min(SAMPLE_ROWS, max(MAX_SAMPLE_VALUES // n_features, MIN_SAMPLE_ROWS))


def map_neighbors(places: Floats, period: Any = None) -> Indices:
    """Return each row's nearest other rows on the map, with shape (row, neighbour)."""
    if period is not None:
        places = places % period % period  # once can round up to the period itself
    k = min(NEIGHBORS, max(len(places) // 4, 1))
    found = KDTree(places, boxsize=period).query(places, k + 1)[1]
    # Where several rows share a place, a row need not be its own first neighbour.
    others = (found == np.arange(len(places))[:, None]).argsort(axis=1, kind="stable")[:, :k]
    return np.take_along_axis(found, others, 1)


def neighbors_kept(rows: Block, on_map: Indices) -> float:
    """Return the share of neighbours on the map that are also among the nearest in the data.

    The rows must be scaled and shuffled, and `on_map` may cover only the first of them.
    """
    tested, k = np.arange(len(on_map)), on_map.shape[1]
    values, precision = MeshRows.of(rows)[:2]
    n_kept = 0
    for tile in np.array_split(tested, 1 + len(tested) // TILE_ROWS):
        distances = _distances(values, None if (precision == 1).all() else precision, tile)
        distances[np.arange(len(tile)), tile] = np.inf
        of_neighbors = np.take_along_axis(distances, on_map[tile], 1)
        distances.partition(k - 1)
        is_kept = (of_neighbors <= distances[:, [k - 1]]) & (of_neighbors < np.inf)
        n_kept += int(is_kept.sum())
    return n_kept / on_map.size


def _distances(values: Floats, precision: Floats | None, some: Any) -> Floats:
    """Return numbers that rank all rows by their mean squared difference from each of `some`."""
    if precision is None:
        return np.vecdot(values, values) + (-2 * values[some]) @ values.T
    first, second = precision * values, precision * values**2
    sums = second[some] @ precision.T + precision[some] @ second.T - (2 * first[some]) @ first.T
    shared = precision[some] @ precision.T
    return np.divide(sums, shared, out=np.full_like(sums, np.inf), where=shared > 0)


def is_folded(geometry: Geometry, node: Any, runner_up: Any) -> Any:
    """Return whether each row's two nearest nodes lie far apart on the map."""
    steps = geometry.offsets(node, runner_up) / geometry.spacing
    return np.vecdot(steps, steps) > FOLD_SPACINGS**2


def explained(rows: Block, on_map: Indices) -> tuple[Floats, Floats]:
    """Predict each row from its neighbours on the map, which leave the row itself out.

    Return the predictions, and the share of each feature's variance that they explain, which is
    NaN for a constant. Only measured values count, each by its row's weight and its precision.
    """
    values, precision, _, weights = MeshRows.of(rows)
    weights = weights[:, None] * precision * is_measured(rows)
    starts = np.arange(len(on_map) + 1) * on_map.shape[1]
    links = csr_array((np.ones(on_map.size), on_map.ravel(), starts), (len(rows), len(rows)))
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nan_to_num((weights * values).sum(0) / weights.sum(0))
        values = values - mean
        predicted = np.nan_to_num((links @ (weights * values)) / (links @ weights))
        total, left = ((weights * (values - fit) ** 2).sum(0) for fit in (0, predicted))
        shares = np.where(total > 1e-12 * weights.sum(0), (1 - left / total).clip(0), np.nan)
    return predicted, shares


def variance_shares(values: Floats, weights: Floats | None) -> tuple[Floats, float]:
    """Return the shares of the variance that lie along each feature, and along their sum."""
    along_sum = values.sum(1) / np.sqrt(values.shape[1])
    variances = Moments.of(np.c_[values, along_sum], weights).deviation ** 2
    shares = variances / (variances[:-1].sum() or 1.0)
    return shares[:-1], float(shares[-1])
