"""How a tree of maps grows: which maps are split, into how many children, and where these start."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from armillary.errors import ArmillaryError, preview
from armillary.estimators.base import Job, Trained
from armillary.estimators.learner import Learner
from armillary.estimators.pool import Pool
from armillary.estimators.training_data import TrainingData
from armillary.models.gtm import GTM, PUBLISHED
from armillary.models.hierarchy.tree import (
    ROOT,
    Family,
    FamilyLearner,
    MapParameters,
    MapTree,
    cells_of,
    likely_centres,
    lineage_of,
    mean_log_density,
    values_at,
)
from armillary.models.linear.em import SubspaceLearner
from armillary.models.linear.mixture import MixturePPCA
from armillary.models.linear.subspaces import Subspaces
from armillary.models.manifold import Basis, ExpectationMaximization
from armillary.models.pps import PPS
from armillary.options.models import MAX_CHILDREN, MAX_LEVELS
from armillary.parallel.block import Block, weights_of
from armillary.stats.moments import Floats

KINDS: dict[str, Any] = {
    "gtm": partial(GTM, **PUBLISHED),
    "pps": partial(PPS, **PUBLISHED),
    "ppca": partial(MixturePPCA, n_subspaces=1),
}
MIN_FUNCTIONS, NODES_PER_FUNCTION = 9, 16
MIN_ROWS, MIN_AUTOMATIC_ROWS = 10, 40  # for a child that the user asked for, and an automatic one
TRIAL_CHILDREN, TRIAL_ROWS, TRIAL_STEPS, TRIAL_HOLDS_OUT = range(2, 6), 4000, 30, 4
MIN_GAIN = 0.02  # the held-out log-likelihood per row that each extra child must add
CHILD_REGULARIZATION = 2.0  # fewer rows need a stronger prior than the root's

log = logging.getLogger(__name__)


class _Parent(NamedTuple):
    """A map that may get children, with a shuffled sample of its rows."""

    name: str
    sheet: MapParameters
    rows: Block
    gain: float = 1.0  # rows of the table for each in the sample


@dataclass(frozen=True)
class Grower:
    """Grows a tree of maps level by level, with the settings that `Hierarchy` describes."""

    kind: str
    depth: int
    n_children: int | None
    centres: Mapping[str, Any] | None
    n_nodes: int
    basis: int
    stride: float  # see `ExpectationMaximization`
    fit: Callable[[Learner[Any], Job], Trained]  # on all rows
    fit_in_memory: Callable[..., Any]  # takes rows, a learner, a seed and optionally max_iter

    def regrown(self, tree: MapTree, name: str, places: Any, rows: Block) -> MapTree:
        """Return `tree` with new children for one map, fitted to some scaled rows."""
        parent = _Parent(name, tree.sheet(name), tree.rows_of(name, rows))
        siblings = self._at_places(parent, self.checked_centres(name, places))
        return tree.grafted(name, _with_sorted_axes(self.fit_in_memory(parent.rows, siblings, 0)))

    def checked_centres(self, name: Any, places: Any) -> Floats:
        if not (isinstance(name, str) and re.fullmatch(r"root|[1-9]\d?(\.[1-9]\d?){0,2}", name)):
            raise ArmillaryError(
                f"No map called {name!r} can be split. Names are 'root', '1', '1.2' and so on, "
                f"and there are at most {MAX_LEVELS} levels."
            )
        n_axes = 3 if self.kind == "pps" else 2
        try:
            array = check_array(listed_places(places), dtype=np.float64)
        except ValueError:
            array = np.empty((0, 0))
        has_direction = n_axes == 2 or array.any(1).all()
        if array.shape[1] != n_axes or len(array) > MAX_CHILDREN or not has_direction:
            raise ArmillaryError(
                f"The centres on map {name} must be 1 to {MAX_CHILDREN} positions on it, "
                f"with {n_axes} coordinates each."
            )
        return array

    def root_learner(self, data: TrainingData) -> FamilyLearner:
        if data.n_usable < MIN_ROWS:
            raise ArmillaryError(
                f"A hierarchy needs at least {MIN_ROWS} rows, and n_samples={data.n_usable}."
            )
        if len(data.features) < 2:
            raise ArmillaryError(
                "A hierarchy needs at least 2 features, and there is 1 feature(s)."
            )
        learner = self._learner_for(
            data.n_usable, data.sample, GTM.regularization * data.prior_weight
        )
        return FamilyLearner([learner], np.zeros((1, len(data.features))))

    def _learner_for(self, n_rows: float, sample: Block, regularization: float) -> Learner[Any]:
        if self.kind == "ppca":
            return SubspaceLearner(1, 2)
        n_functions = min(max(int(2 * n_rows**0.5), MIN_FUNCTIONS), self.basis)
        n_nodes = min(round((NODES_PER_FUNCTION * n_functions) ** 0.5) ** 2, self.n_nodes)
        model = KINDS[self.kind](n_nodes=n_nodes, basis=min(n_functions, n_nodes))
        geometry, centres = model._layouts(int(n_rows))
        return ExpectationMaximization(
            Basis.on(geometry, centres),
            model._alpha(sample.values.shape[1]),
            regularization,
            sample.errors is not None,
            stride=self.stride,
        )

    def grow(self, root: FamilyLearner, job: Job) -> Trained:
        """Fit the tree level by level. A map is held fixed while its children are fitted."""
        family, history, sums = self.fit(root, job)
        tree, scores = MapTree(_with_sorted_axes(family).sheets[0], {}), {ROOT: sums[0]}
        waiting, gain = [ROOT], job.data.n_usable / len(job.data.sample)
        for name in waiting:
            if len(lineage_of(name)) >= self.depth and name not in (self.centres or {}):
                continue
            parent = _Parent(name, tree.sheet(name), tree.rows_of(name, job.data.sample), gain)
            if (siblings := self._children_of(parent, job.seed)) is None:
                continue
            log.info("Splitting map %s into %d", name, len(siblings.learners))
            below = _children_job(job, tree, parent, float(scores[name].hits.sum()))
            family, _, sums = self.fit(siblings, below)
            kept = sorted(sums.keys() & range(len(family.sheets)))
            shares = family.shares[kept] / family.shares[kept].sum()
            family = Family(shares, tuple(family.sheets[at] for at in kept))
            tree = tree.grafted(name, _with_sorted_axes(family))
            scores |= zip(tree.children(name), map(sums.get, kept), strict=True)
            waiting += tree.children(name)
        if unknown := set(self.centres or ()) - set(waiting):
            raise ArmillaryError(
                f"There are centres for {preview(sorted(unknown))}, but the maps are "
                f"{preview(waiting)}. Give centres for its parent too."
            )
        return Trained(tree, history, scores)

    def _children_of(self, parent: _Parent, seed: int) -> FamilyLearner | None:
        if self.centres and parent.name in self.centres:
            return self._at_places(
                parent, self.checked_centres(parent.name, self.centres[parent.name])
            )
        if _effective_rows(parent.rows) < 2 * MIN_ROWS:
            return None
        counts = TRIAL_CHILDREN if self.n_children is None else [self.n_children]
        fewest = MIN_AUTOMATIC_ROWS if self.n_children is None else MIN_ROWS
        some = parent.rows[:TRIAL_ROWS]
        choices = [likely_centres(parent.sheet, some, count, seed) for count in counts]
        choices = [
            centres for centres in choices if _rows_per_centre(some, centres).min() >= fewest
        ]
        if choices and self.n_children is None:
            choices = self._best_by_holdout(choices, some, seed)
        if not choices:
            log.info("Map %s has too few rows for children, or gains nothing by them", parent.name)
            return None
        return self._siblings(parent.rows, choices[0], parent.gain)

    def _best_by_holdout(self, choices: list[Floats], rows: Block, seed: int) -> list[Floats]:
        """Return the centres that best fit held-out rows, or none if one map does as well."""
        held_out = np.arange(len(rows)) % TRIAL_HOLDS_OUT == 0
        shown = rows[~held_out]
        # An only child stands in for the parent, which has seen the held-out rows.
        trials = [choices[0][:1], *(one for one in choices if _rows_per_centre(shown, one).all())]
        families = (
            self.fit_in_memory(shown, self._siblings(shown, one), seed, TRIAL_STEPS)
            for one in trials
        )
        scores = np.array([mean_log_density(family, rows[held_out]) for family in families])
        best = int(np.argmax(scores - MIN_GAIN * np.array([len(one) for one in trials])))
        return [trials[best]] if best else []

    def _at_places(self, parent: _Parent, places: Floats) -> FamilyLearner:
        centres = values_at(parent.sheet, places)
        counts = _rows_per_centre(parent.rows, centres)
        if counts.min() < MIN_ROWS:
            raise ArmillaryError(
                f"Centre {counts.argmin() + 1} on map {parent.name} is the nearest to only "
                f"{counts.min():.0f} sampled rows, and a map needs {MIN_ROWS}. Move it."
            )
        return self._siblings(parent.rows, centres, parent.gain)

    def _siblings(self, rows: Block, centres: Floats, gain: float = 1.0) -> FamilyLearner:
        counts, weights = gain * _rows_per_centre(rows, centres), weights_of(rows)
        # Weights may be only proportions, so scale the prior by a typical one. The weighted median
        # ignores rows that mostly belong to other maps.
        usual = float(np.quantile(weights, 0.5, weights=weights, method="inverted_cdf"))
        regularization = CHILD_REGULARIZATION * min(usual, 1.0)
        return FamilyLearner([self._learner_for(n, rows, regularization) for n in counts], centres)


def listed_places(places: Any) -> Any:
    """Parse text such as "-0.5,0; 0.5,0" into lists of coordinates."""
    if not isinstance(places, str):
        return places
    return [list(map(float, place.split(","))) for place in places.split(";") if place.strip()]


def _children_job(job: Job, tree: MapTree, parent: _Parent, weight: float) -> Job:
    """Return the job that fits a map's children: its rows, weighted by its responsibility."""
    own_rows, pool = partial(tree.rows_of, parent.name), job.data.pool
    data = replace(
        job.data,
        blocks=job.data.blocks.map(own_rows),
        pool=pool and Pool(pool.blocks.map(own_rows), pool.weight * weight / job.data.total_weight),
        sample=parent.rows,
        n_usable=int(np.ceil(parent.gain * len(parent.rows))),
        total_weight=weight,
    )
    checkpoint = job.checkpoint and Path(job.checkpoint) / parent.name
    return job._replace(data=data, checkpoint=checkpoint)


def _effective_rows(rows: Block) -> float:
    """Return Kish's effective sample size."""
    weights = weights_of(rows)
    return float(weights.sum() ** 2 / (weights @ weights)) if len(rows) else 0.0


def _rows_per_centre(rows: Block, centres: Floats) -> Floats:
    """Divide the effective sample size among the centres, by the rows nearest to each."""
    weights = np.bincount(cells_of(rows, centres), weights_of(rows), len(centres))
    return _effective_rows(rows) * weights / (weights.sum() or 1)


def _with_sorted_axes(family: Family) -> Family:
    """Rotate each PPCA plane so that its longest axis comes first."""
    sheets = (s.orthogonal() if isinstance(s, Subspaces) else s for s in family.sheets)
    return replace(family, sheets=tuple(sheets))
