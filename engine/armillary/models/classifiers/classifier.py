"""Classifiers that give each class one or more probabilistic principal surfaces."""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy.special import logsumexp
from sklearn.base import ClassifierMixin

from armillary.catalogue.block import Block
from armillary.catalogue.features.expression import names_of
from armillary.errors import ArmillaryError, preview
from armillary.estimators.base import Job, Trained
from armillary.estimators.checks import check_count, check_number
from armillary.estimators.inputs import accept
from armillary.estimators.labels import Classes, Labelled, find_classes, labels_for
from armillary.estimators.moments import Moments
from armillary.estimators.placing import Placer
from armillary.estimators.portions import Composite
from armillary.estimators.reading import read
from armillary.estimators.survey import Survey
from armillary.kernels.dispatch import sum_rows
from armillary.models.classifiers.confusion import folds_of
from armillary.models.classifiers.members import Diet, Member, Surfaces, Team, rows_of
from armillary.models.classifiers.verdicts import Jury, Surface, opinion
from armillary.models.geometry import Floats, Geometry
from armillary.models.gtm import MOST_BASIS
from armillary.models.manifold import Basis, ExpectationMaximization, Manifold
from armillary.models.parts import adopted
from armillary.models.pps import PPS

ROWS_PER_NODE, ROWS_PER_FUNCTION = 3, 10
FEWEST_NODES, FEWEST_FUNCTIONS = 8, 4
FEWEST_ROWS_TO_SPARE = 30  # a smaller class shows all its rows to every member
OVERVIEW_NODES, OVERVIEW_FUNCTIONS = 1024, 64
FALSE_ALARMS, LEAST_REACH = 0.005, 2.0
VERDICTS = ["predicted", "probability", "probabilities", "novelty", "unlike_any"]

log = logging.getLogger(__name__)


class Fitted(NamedTuple):
    classes: NDArray[Any]
    jury: Jury
    overview: Manifold
    confusion: Floats | None


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, Composite, Placer):
    """What `PPSClassifier` and `PPSCommittee` share.

    Parameters
    ----------
    n_nodes, basis : the most nodes and basis functions of a surface. A class gets one node for
        3 of its rows, and one function for 10.
    basis_width, regularization : as for a PPS. Narrower functions than a map's follow a class
        more closely, and a stronger prior steadies them.
    priors : "equal", or a share for each class, as a mapping or in order. By default, the
        classes' shares of the weight of the training rows.
    folds : with 2 or more, `fit` also cross-validates.
    scale : "robust" by default, since a few outliers would flatten the gaps between classes.

    Attributes
    ----------
    classes_, priors_ : the labels in order, and their prior probabilities.
    confusion_ : cross-validated counts, with true classes as rows; None without `folds`.
    map_ : a PPS of all labelled rows, on which `transform` and `project` place rows.
    """

    scale: str = "robust"
    n_nodes: int = 1024
    basis: int = 128
    basis_width: float = 0.7
    regularization: float = 1.0
    priors: Any = None
    folds: int = 0

    _default_max_iter = 40

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> Self:
        """`y` is an array of labels, or a column's name or a condition. Blank labels are skipped.

        The other arguments are those of a map's `fit`.
        """
        if isinstance(y, str):
            X = accept(X)
            X = replace(X, withheld=names_of(X.schema.tree(y)))
        return super().fit(X, y, sample_weight, **options)

    def predict(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Each row's most probable class."""
        return self._column("predicted", accept(X, errors=errors, limits=limits))

    def predict_proba(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """(row, class) probabilities. A row that holds nothing keeps the priors."""
        return self._column("probabilities", accept(X, errors=errors, limits=limits))

    def novelty(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Each row's misfit to the class that it fits best. Above 1, it is unlike any class."""
        return self._column("novelty", accept(X, errors=errors, limits=limits))

    def project(self, X: Any, **options: Any) -> xr.Dataset:
        """Each row's class, probabilities, novelty and place, beside the catalogue's columns."""
        return super().project(X, **options).assign_coords(candidate=_texts(self.classes_))

    def check_readable(self, other: Any, *, after: Any) -> None:
        """Before any training, refuse a table that could not be labelled `after` a fit to this."""
        read(accept(other), self._survey(accept(after), self._seed()).features)

    @property
    def classes_(self) -> NDArray[Any]:
        return self.parameters_.classes

    @property
    def priors_(self) -> Floats:
        return self.parameters_.jury.priors

    @property
    def confusion_(self) -> pd.DataFrame | None:
        if (counts := self.parameters_.confusion) is None:
            return None
        labels = pd.Index(self.classes_)
        return pd.DataFrame(counts, labels.rename("true"), labels.rename("predicted"))

    def check_settings(self) -> None:
        super().check_settings()
        check_count("n_nodes", self.n_nodes, FEWEST_NODES)
        check_count("basis", self.basis, FEWEST_FUNCTIONS)
        check_number("basis_width", self.basis_width)
        check_number("regularization", self.regularization, positive=False)
        check_count("folds", self.folds, 2 if self.folds else 0)
        if self.basis > MOST_BASIS:
            raise ArmillaryError(f"basis is {self.basis}. The most is {MOST_BASIS:,} functions.")
        if isinstance(self.priors, str) and self.priors != "equal":
            raise ArmillaryError(f"priors is {self.priors!r}. Give 'equal', or the shares.")

    @abstractmethod
    def _alphas(self, n_features: int) -> Sequence[float]:
        """One for each member."""

    def _diets(self, number: int, n_members: int) -> list[Diet]:
        """Of the members of a class that has rows to spare."""
        return [Diet(number)] * n_members

    def _held_out_folds(self, n_rows: int) -> int:
        """How many folds stand-ins for the members do without, to be tested on them."""
        return 1

    def _shares(self, log_densities: Floats, weights: Floats) -> Floats:
        """Of a class's members, given (member, row) densities of rows that they did not see."""
        return np.full(len(log_densities), 1 / len(log_densities))

    def _probabilities(self, jury: Jury, block: Block, heard: Any) -> Floats:
        return jury.by_posterior(heard)

    def _n_nodes(self, n_rows: int) -> int:
        return self.n_nodes

    def _train(self, job: Job) -> Trained:
        if isinstance(job.y, str) and job.y in job.data.features.names:
            raise ArmillaryError(
                f"The label {job.y} is among the features. Drop it with --exclude."
            )
        classes = find_classes(job.data, labels_for(job.table, job.y, self.missing), job.seed)
        job, priors = job._replace(data=classes.data), self._priors(classes)
        for name, count in zip(classes.names, classes.counts, strict=True):
            if count < ROWS_PER_FUNCTION:
                log.warning("The class %r has only %d rows, so it is a rough guess", name, count)
        confusion = self._cross_validated(classes, priors, job.seed) if self.folds else None
        trained = super()._train(job)
        *surfaces, overview = trained.parameters.weighted()
        jury = self._jury(surfaces, job.data.sample, priors, job.seed)
        return trained._replace(
            parameters=Fitted(classes.names, jury, overview.manifold, confusion)
        )

    def _learner(self, data: Survey, previous: Any) -> Team:
        sample: Any = data.sample
        overview = PPS(n_nodes=min(self.n_nodes, OVERVIEW_NODES))
        size = overview._n_nodes(0), min(overview._n_basis(len(sample)), OVERVIEW_FUNCTIONS)
        alpha = overview.alpha if len(data.features) > 2 else 1.0
        learner = ExpectationMaximization(
            _sphere(*size, 1.0), alpha, overview.regularization, sample.errors is not None
        )
        return Team.on(sample, [*self._members(sample), Member(Diet(None), learner)])

    @staticmethod
    def _scorer(parameters: Surfaces) -> Any:
        return partial(sum_rows, mixture=parameters.each[-1].mixture)

    def _members(self, sample: Labelled) -> list[Member]:
        """Class by class."""
        alphas = self._alphas(sample.values.shape[1])
        members: list[Member] = []
        for number, count in enumerate(np.bincount(sample.classes).tolist()):
            n_nodes = min(max(count // ROWS_PER_NODE, FEWEST_NODES), self.n_nodes)
            n_functions = min(max(count // ROWS_PER_FUNCTION, FEWEST_FUNCTIONS), self.basis)
            basis = _sphere(n_nodes, min(n_functions, n_nodes), self.basis_width)
            diets = [Diet(number)] * len(alphas)
            if count >= FEWEST_ROWS_TO_SPARE:
                diets = self._diets(number, len(alphas))
            # A class with far-flung rows needs large weights to reach them.
            breadth = np.mean(Moments.of(sample.values[sample.classes == number]).deviation ** 2)
            options = self.regularization / max(1, float(breadth)), sample.errors is not None
            learners = (ExpectationMaximization(basis, alpha, *options) for alpha in alphas)
            members += map(Member, diets, learners)
        return members

    def _jury(self, surfaces: Sequence[Surface], sample: Any, priors: Floats, seed: int) -> Jury:
        """Weigh the members, and find each class's reach, on rows that they did not learn from."""
        jury = _even_jury(surfaces, priors)
        members, n_members = self._members(sample), jury.shares.shape[1]
        large = np.bincount(sample.classes) >= FEWEST_ROWS_TO_SPARE
        tested = [(at, one) for at, one in enumerate(members) if large[one.diet.of_class]]
        judged = [surfaces[at] for at, _ in tested]
        if tested and (folds := range(self._held_out_folds(len(sample)))):
            tested = [
                (at, one._replace(diet=one.diet._replace(fold=fold)))
                for at, one in tested
                for fold in folds
            ]
            team = Team.on(sample, [one for _, one in tested])
            judged = self._converged_on(sample, team, seed).weighted()
        for number in np.flatnonzero(large).tolist():
            rows = rows_of(sample, number)
            opinions = np.full((2, n_members, len(rows)), np.nan)
            for (at, one), surface in zip(tested, judged, strict=True):
                if one.diet.of_class == number:
                    unseen = np.flatnonzero(one.diet.repeats(rows.keys) == 0)
                    opinions[:, at % n_members, unseen] = opinion(surface, rows[unseen])
            if (known := ~np.isnan(opinions[0]).all(0)).any():
                log_densities, misfits = opinions[:, :, known]
                jury.shares[number] = shares = self._shares(log_densities, rows.weights[known])
                means = shares @ np.nan_to_num(misfits) / (shares @ ~np.isnan(misfits))
                jury.reach[number] = max(np.quantile(means, 1 - FALSE_ALARMS), LEAST_REACH)
        return jury

    def _rehearsed(self, sample: Any, priors: Floats, seed: int) -> Jury:
        """A jury from these rows alone. It need not know what is novel."""
        team = Team.on(sample, self._members(sample))
        return _even_jury(self._converged_on(sample, team, seed).weighted(), priors)

    def _cross_validated(self, classes: Classes, priors: Floats, seed: int) -> Floats:
        if (lone := classes.counts < 2).any():
            raise ArmillaryError(
                f"Cross-validation needs 2 rows of a class, but {preview(classes.names[lone])} "
                "has one. Leave it out with --where, or pass --folds 0."
            )
        sample: Any = classes.data.sample
        folds = folds_of(sample.classes, self.folds)
        confusion = np.zeros((len(priors), len(priors)))
        for fold in np.unique(folds):
            log.info("Cross-validating: fold %d of %d", fold + 1, self.folds)
            jury, rows = self._rehearsed(sample[folds != fold], priors, seed), sample[folds == fold]
            predicted = self._probabilities(jury, rows, jury.hear(rows)).argmax(1)
            np.add.at(confusion, (rows.classes, predicted), rows.weights)
        return confusion * (classes.totals / classes.counts)[:, None]

    def _priors(self, classes: Classes) -> Floats:
        given, names = self.priors, _texts(classes.names).tolist()
        if given is None or isinstance(given, str):
            given = classes.totals if given is None else np.ones(len(names))
        elif isinstance(given, Mapping):
            given = {str(name): share for name, share in given.items()}
            given = [given[name] for name in names] if given.keys() == {*names} else []
        shares = pd.to_numeric(np.ravel(given), errors="coerce")
        if shares.shape != (len(names),) or not (shares.min() >= 0 and 0 < shares.sum() < np.inf):
            raise ArmillaryError(
                f"priors is {self.priors!r}. Give a share of at least 0 for each of the classes, "
                f"and for no other: {preview(names)}."
            )
        return shares / shares.sum()

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        if isinstance(self.priors, Mapping):  # JSON has only text for keys
            settings["priors"] = {str(name): share for name, share in self.priors.items()}
        return settings

    def _keep_scores(self, scores: Any) -> None:
        self.map_ = adopted(PPS(), self, self.parameters_.overview)
        self.map_._keep_scores(scores)

    def _scores_from(self, dataset: xr.Dataset) -> None:
        self.map_ = adopted(PPS(), self, self.parameters_.overview)
        self.map_._scores_from(dataset)

    @property
    def _n_features_out(self) -> int:
        return self.map_._n_features_out

    def _surface_attrs(self) -> dict[str, Any]:
        return self.map_._surface_attrs()

    def _results(self) -> list[str]:
        return [*VERDICTS, "log_density", "coordinates", "node"]

    def _place(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        results = self.map_._place(block, wanted) if "coordinates" in wanted else {}
        if wanted == ["coordinates"]:
            return results
        jury = self.parameters_.jury
        heard = jury.hear(block)
        probabilities = self._probabilities(jury, block, heard)
        novelty = (heard.misfit / jury.reach).min(1)
        log_density = logsumexp(heard.log_density, axis=1, b=jury.priors) if len(block) else novelty
        return results | {
            "predicted": self.classes_[probabilities.argmax(1)],
            "probability": probabilities.max(1),
            "probabilities": probabilities,
            "novelty": novelty,
            "unlike_any": novelty > 1,
            "log_density": np.where(np.isnan(novelty), np.nan, log_density),
        }

    def _own_dataset(self) -> xr.Dataset:
        """The overview map's variables, and beside them those of the classes."""
        classes, jury, _, confusion = self.parameters_
        manifolds = [[one.manifold for one in members] for members in jury.surfaces]
        weights = [[one.weights for one in members] for members in manifolds]
        of_nodes = [[one.node_weights for one in members] for members in jury.surfaces]
        variables = {
            "class_weights": (("member", "class_function", "feature"), np.concatenate(weights, 1)),
            "node_weights": (("member", "class_node"), np.concatenate(of_nodes, 1)),
            "class_nodes": ("class", [len(members[0].nodes) for members in manifolds]),
            "class_centres": ("class", [len(members[0].basis.centres) for members in manifolds]),
            "variances": (("class", "member"), [[one.variance for one in m] for m in manifolds]),
            "alphas": ("member", [one.alpha for one in manifolds[0]]),
            "shares": (("class", "member"), jury.shares),
            "priors": ("class", jury.priors),
            "reach": ("class", jury.reach),
        }
        if confusion is not None:
            variables["confusion"] = ("class", "predicted"), confusion
        return self.map_._own_dataset().assign(variables).assign_attrs(classes=classes.tolist())

    @classmethod
    def _parameters_in(cls, dataset: xr.Dataset) -> Fitted:
        values = {str(name): variable.values for name, variable in dataset.data_vars.items()}
        sizes = zip(values["class_nodes"].tolist(), values["class_centres"].tolist(), strict=True)
        bases = [_sphere(*size, dataset.attrs["settings"]["basis_width"]) for size in sizes]
        ends = np.cumsum([basis.design.shape[1] for basis in bases])
        weights = np.split(values["class_weights"], ends[:-1], axis=1)
        of_nodes = np.split(values["node_weights"], np.cumsum(values["class_nodes"])[:-1], axis=1)
        manifolds = (
            map(partial(Manifold, basis), own, variances, values["alphas"])
            for basis, own, variances in zip(bases, weights, values["variances"], strict=True)
        )
        surfaces = tuple(tuple(map(Surface, *own)) for own in zip(manifolds, of_nodes, strict=True))
        names = dataset.attrs["classes"]
        return Fitted(
            np.array(names, object if isinstance(names[0], str) else None),
            Jury(surfaces, values["shares"], values["priors"], values["reach"]),
            PPS._parameters_in(dataset),
            values.get("confusion"),
        )


def _sphere(n_nodes: int, n_centres: int, width: float) -> Basis:
    centres = Geometry("sphere", n_centres)
    return Basis(Geometry("sphere", n_nodes), centres.points, width * centres.spacing)


def _even_jury(surfaces: Sequence[Surface], priors: Floats) -> Jury:
    n_members = len(surfaces) // len(priors)
    starts = range(0, len(surfaces), n_members)
    by_class = tuple(tuple(surfaces[start : start + n_members]) for start in starts)
    shares = np.full((len(priors), n_members), 1 / n_members)
    return Jury(by_class, shares, priors, np.full(len(priors), LEAST_REACH))


def _texts(classes: NDArray[Any]) -> NDArray[Any]:
    return np.array([str(name) for name in classes], object)
