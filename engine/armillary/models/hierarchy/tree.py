"""A tree of maps, how it divides rows among them, and the learner of one map's children.

The root is responsible for every row. A parent's responsibility for a row is divided among its
children in proportion to share × density.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import logsumexp, softmax
from sklearn.cluster import KMeans

from armillary.estimators.learner import Iteration, Learner
from armillary.kernels import dispatch
from armillary.kernels.dispatch import nearest
from armillary.kernels.mixture import Mixture
from armillary.models.linear import subspaces
from armillary.models.linear.subspaces import Subspaces
from armillary.models.manifold import Manifold
from armillary.parallel.block import Block, weights_of
from armillary.stats.additive import SumDict
from armillary.stats.moments import Floats
from armillary.stats.sampling import taken

MapParameters = Manifold | Subspaces  # the parameters of one map

ROOT = "root"  # its children are "1", "2"…, and theirs "1.1", "1.2"…
NEGLIGIBLE = 1e-5  # a map ignores rows for which its responsibility is below this
MIN_SHARE = 1e-12
LIKELIHOOD = "log-likelihood"


class MapProjection(NamedTuple):
    """The density and coordinates of rows under one map; NaN for a row that has no values."""

    log_density: Floats
    places: Floats  # (row, axis)


def project_onto(sheet: MapParameters, block: Block) -> MapProjection:
    if isinstance(sheet, Manifold):
        found = dispatch.posterior(block, sheet.mixture, sheet.geometry.points)
        return MapProjection(
            found.log_density.astype(np.float64), sheet.geometry.settle(found.mean)
        )
    inferred = subspaces.infer(block, sheet)
    blank = np.where(np.isnan(block.values).all(1), np.nan, 0)
    return MapProjection(inferred.log_density + blank, inferred.places[:, 0] + blank[:, None])


def sums_of(sheet: MapParameters, block: Block) -> Any:
    if isinstance(sheet, Manifold):
        return dispatch.sum_rows(block, sheet.mixture)
    return subspaces.sum_rows(sheet, block)


def values_at(sheet: MapParameters, places: Floats) -> Floats:
    """Return the scaled (point, feature) values at points of a map."""
    if isinstance(sheet, Manifold):
        return sheet.basis.at(sheet.geometry.settle(places)) @ sheet.weights
    return sheet.means + places @ sheet.loadings[0].T


@dataclass(frozen=True)
class Family:
    """The children of one map."""

    shares: Floats
    sheets: tuple[MapParameters, ...]

    def joint(self, seen: Sequence[MapProjection]) -> Floats:
        """Return the log of share × density, with shape (child, row)."""
        return np.array([one.log_density for one in seen]) + np.log(self.shares)[:, None]

    def share_out(self, block: Block) -> tuple[Floats, list[MapProjection]]:
        """Return each child's part of the parent's responsibility, and its view of the rows."""
        seen = [project_onto(sheet, block) for sheet in self.sheets]
        return softmax(self.joint(seen), axis=0), seen


@dataclass(frozen=True)
class MapTree:
    root: MapParameters
    families: dict[str, Family]  # by the parent's name

    @property
    def names(self) -> list[str]:
        """The names of all maps, level by level."""
        names = [ROOT]
        for name in names:
            names += self.children(name)
        return names

    @property
    def leaves(self) -> list[str]:
        return [name for name in self.names if name not in self.families]

    def children(self, name: str) -> list[str]:
        return children_of(name, len(self.families[name].sheets) if name in self.families else 0)

    def sheet(self, name: str) -> MapParameters:
        return self.root if name == ROOT else self.families[parent_of(name)].sheets[rank_of(name)]

    def share(self, name: str) -> float:
        """Return a map's share of all rows."""
        if name == ROOT:
            return 1.0
        parent = parent_of(name)
        return self.share(parent) * float(self.families[parent].shares[rank_of(name)])

    def grafted(self, name: str, family: Family) -> Self:
        """Return a tree in which `family` replaces everything below the map `name`."""
        kept = {old: one for old, one in self.families.items() if name not in lineage_of(old)}
        return replace(self, families=kept | {name: family})

    def responsibility(self, name: str, block: Block) -> Floats:
        if name == ROOT:
            return np.ones(len(block))
        parts, _ = self.families[parent_of(name)].share_out(block)
        return self.responsibility(parent_of(name), block) * parts[rank_of(name)]

    def rows_of(self, name: str, block: Block) -> Block:
        """Return the rows that a map's children learn from, weighted by its responsibility."""
        responsibility = self.responsibility(name, block)
        weighted = replace(block, weights=weights_of(block) * responsibility)
        return taken(weighted, np.flatnonzero(responsibility >= NEGLIGIBLE))

    def walk(self, block: Block) -> dict[str, tuple[Any, MapProjection]]:
        """Return, for each map, its responsibilities and its view of the rows."""
        top = project_onto(self.root, block)
        found = {ROOT: (np.where(np.isnan(top.log_density), np.nan, 1), top)}
        for parent in filter(self.families.__contains__, self.names):
            parts, seen = self.families[parent].share_out(block)
            for name, part, one in zip(self.children(parent), parts, seen, strict=True):
                found[name] = found[parent][0] * part, one
        return found


def children_of(name: str, count: int) -> list[str]:
    return [f"{name}.{at + 1}".removeprefix(f"{ROOT}.") for at in range(count)]


def parent_of(name: str) -> str:
    return name.rpartition(".")[0] or ROOT


def rank_of(name: str) -> int:
    return int(name.rpartition(".")[2]) - 1


def lineage_of(name: str) -> list[str]:
    """Return the names of the maps from the root down to this one."""
    return [ROOT] if name == ROOT else [*lineage_of(parent_of(name)), name]


@dataclass(frozen=True)
class FamilyLearner:
    """The learner of a family. Each child starts on the rows nearest to its centre."""

    learners: Sequence[Learner[Any]]
    centres: Floats  # (child, feature)

    def start(self, sample: Block, rng: np.random.Generator) -> Family:
        cells = cells_of(sample, self.centres)
        shares = np.bincount(cells, weights_of(sample))
        sheets = (one.start(sample[cells == at], rng) for at, one in enumerate(self.learners))
        return Family(shares / shares.sum(), tuple(sheets))

    def statistics(self, parameters: Family) -> Callable[[Block], SumDict]:
        return partial(sum_each, parameters)

    def update(self, parameters: Family, statistics: SumDict, elapsed: float) -> Family:
        """Update each child. One that has lost all its rows stays as it was."""
        sheets, hits = list(parameters.sheets), np.zeros(len(self.learners))
        for at, learner in enumerate(self.learners):
            if (sums := statistics.get(at)) is not None:
                sheets[at], hits[at] = learner.update(sheets[at], sums, elapsed), sums.hits.sum()
        return Family((hits / hits.sum()).clip(MIN_SHARE), tuple(sheets))

    def assess(self, before: Family, statistics: SumDict, after: Family) -> tuple[float, float]:
        """The objective is the family's log-likelihood per row, in scaled units."""
        parts = {at: sums for at, sums in statistics.items() if at != LIKELIHOOD}
        movement = sum(
            after.shares[at]
            * self.learners[at].assess(before.sheets[at], sums, after.sheets[at])[1]
            for at, sums in parts.items()
        )
        weight = sum(sums.hits.sum() for sums in parts.values())
        return float(statistics[LIKELIHOOD] / weight), float(movement)

    def converged(self, steps: Sequence[Iteration], elapsed: float, tol: float) -> bool:
        return self.learners[0].converged(steps, elapsed, tol)


def mean_log_density(family: Family, rows: Block) -> float:
    joint = family.joint([project_onto(sheet, rows) for sheet in family.sheets])
    return float(np.average(logsumexp(joint, axis=0), weights=rows.weights))


def cells_of(rows: Block, centres: Floats) -> Any:
    """Return each row's nearest centre, using only its observed values."""
    if len(centres) == 1:
        return np.zeros(len(rows), np.intp)
    return nearest(rows, Mixture(centres, np.ones(centres.shape[1]))).node


def likely_centres(parent: MapParameters, rows: Block, count: int, seed: int) -> Floats:
    """Run k-means on the parent's reconstruction of the rows, which has no missing values."""
    rendered = values_at(parent, project_onto(parent, rows).places)
    points, point_of = np.unique(rendered.astype(np.float32), axis=0, return_inverse=True)
    means = KMeans(min(count, len(points)), n_init=3, random_state=seed)
    means.fit(points, sample_weight=np.bincount(point_of, weights_of(rows)))
    return means.cluster_centers_.astype(np.float64)


def sum_each(family: Family, block: Block) -> SumDict:
    """Return each child's sums over its share of the rows, and the family's log-likelihood."""
    if not len(block):
        return SumDict({})
    if len(family.sheets) == 1:
        sums = sums_of(family.sheets[0], block)
        return SumDict({0: sums, LIKELIHOOD: sums.objective})
    weights = weights_of(block)
    joint = family.joint([project_onto(sheet, block) for sheet in family.sheets])
    total = logsumexp(joint, axis=0)
    parts: dict[Any, Any] = {LIKELIHOOD: weights @ total}
    for at, share in enumerate(np.exp(joint - total)):
        if (own := share >= NEGLIGIBLE).any():
            parts[at] = sums_of(family.sheets[at], replace(block, weights=weights * share)[own])
    return SumDict(parts)
