"""`MapRegressor`: a value and its distribution for every row."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr
from sklearn.base import RegressorMixin

from armillary.checks import takes
from armillary.errors import ArmillaryError, preview
from armillary.estimators.base import Job, Trained
from armillary.estimators.inputs import Input, accept, check_paired
from armillary.estimators.labels import find_targets, targets_for
from armillary.estimators.new_data import read
from armillary.estimators.results import RESULTS, Result
from armillary.estimators.scaling import Scaling
from armillary.estimators.supervised import (
    CrossValidation,
    FoldedBlock,
    Supervised,
    folded_blocks,
    folds_keeping_copies,
    refuse_as_feature,
)
from armillary.features import Features
from armillary.features.expression import names_of
from armillary.kernels.distributions import Distributions
from armillary.models.kohonen import Codebook
from armillary.models.regression.folds import (
    examples,
    fit_without,
    held_out_rows,
    spread_out,
    validated,
)
from armillary.models.regression.inputs import Inputs
from armillary.models.regression.mixtures import Examples, Mixtures
from armillary.models.regression.validation import (
    LEVELS,
    Calibration,
    Validation,
    looks_like_redshift,
)
from armillary.models.som import SOM
from armillary.options.regression import RegressorOptions
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks, MemoryBlocks
from armillary.parallel.threads import one_blas_thread

MAX_FEATURES, MIN_ROWS, SAMPLE_ROWS, MAP_ROWS = 64, 4, 2**18, 20_000
ROWS_PER_VARIABLE, USUAL_NODES, MAX_MEMBERS = 16, 64, 8
MANY_FEATURES = 12  # a node's cost grows with the cube of the features, so these get fewer members

QUANTILES = {"predicted_median": 0.5} | {
    f"{end}_{name}": (1 + sign * level) / 2
    for name, level in LEVELS.items()
    for end, sign in (("lower", -1), ("upper", 1))
}
COMPONENTS = {"pdf_weights": "weights", "pdf_means": "means", "pdf_widths": "stds"}  # in qp
PREDICTIONS = {
    "predicted": Result(np.float32, "The centre of the distribution's main peak"),
    "predicted_mode": Result(np.float32, "The most probable value"),
    **{
        name: Result(np.float32, f"The distribution's {100 * level:.3g}% quantile")
        for name, level in QUANTILES.items()
    },
    "novelty": Result(np.float32, "Misfit to the training rows; above 1 the row has no support"),
    "no_support": Result(np.bool_, "Whether the row is unlike the training rows, or has no values"),
    "pdf_weights": Result(np.float32, "Weights of the distribution's Gaussians", "component"),
    "pdf_means": Result(np.float32, "Means of the distribution's Gaussians", "component"),
    "pdf_widths": Result(np.float32, "Their standard deviations", "component"),
}
CHECKS = {
    "true_value": Result(np.float32, "The target of a training row"),
    "pit": Result(np.float32, "The probability that the distribution puts below the true value"),
}
UNITLESS = ("novelty", "no_support", "pdf_weights", "pit")


class RegressorParameters(NamedTuple):
    mixtures: Mixtures
    calibration: Calibration
    scaling: Scaling  # of the inputs, and last of the target
    inputs: Inputs
    overview: Codebook
    validation: Validation
    target: str


def _refuse_leak(job: Job) -> None:
    """Refuse a target that the features' own columns give, as it would score perfectly."""
    refuse_as_feature(job, "target")
    needed = names_of(job.table.schema.tree(job.y)) if isinstance(job.y, str) else ()
    if needed and {*needed} <= {source.name for source in job.data.features.inputs}:
        raise ArmillaryError(
            f"The features are made from {preview(needed)}, which gives away the target {job.y}. "
            "Choose --features without that."
        )


@takes(RegressorOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class MapRegressor(RegressorMixin, Supervised):
    """A regressor that gives each row a smooth distribution, which may have several peaks.

    Each of its nodes is a local Gaussian model of the features and the target. A row's distribution
    follows from its values with their own errors, limits and gaps, so these may differ from those
    of the training rows. `project` returns the distribution with its mode, median and intervals.

    Attributes
    ----------
    validation_ : Validation
        The cross-validated `scatter`, `bias`, `outliers`, `coverage_68`, `coverage_95` and `crps`.
    map_ : SOM
        A map of the features, whose coordinates `transform` and `project` return.

    References
    ----------
    Bovy et al. (2012). Photometric redshifts and quasar probabilities from a single, data-driven
    generative model. Astrophysical Journal 749, 41.

    Examples
    --------
    >>> import armillary as arm
    >>> from sklearn.datasets import make_friedman1
    >>> X, y = make_friedman1(600, 5, noise=0.5, random_state=0)
    >>> regressor = arm.MapRegressor(folds=2, max_iter=40).fit(X[:500], y[:500])
    >>> regressor.score(X[500:], y[500:]) > 0.9
    True
    >>> regressor.project(X[500:])["pdf_means"].shape
    (100, 4)
    """

    scale: str = RegressorOptions.scale
    n_nodes: int | None = RegressorOptions.n_nodes
    n_members: int | None = RegressorOptions.n_members
    folds: int = RegressorOptions.folds
    max_iter: int = RegressorOptions.max_iter
    residuals: str = RegressorOptions.residuals

    _slice_values = 2**17  # so that a slice's results stay in the cache
    _bears_tails = True

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> Self:
        """Fit to the rows that have a target, and calibrate the distributions on held-out ones.

        Parameters
        ----------
        X, sample_weight, **options
            As for `SOM.fit`, except that there is no `start_from`.
        y : array of shape (n_rows,) or str
            The targets, or a column or expression of `X` that gives them. Rows whose target is
            missing or a limit are left out.

        Returns
        -------
        self
        """
        self._fit(X, y, sample_weight, **options)
        return self

    def predict(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Return the centre of the main peak of each row's distribution.

        Parameters
        ----------
        X, errors, limits
            The rows, as for `transform`.

        Returns
        -------
        array of shape (n_rows,)
        """
        return self._column("predicted", accept(X, errors=errors, limits=limits))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², the share of the variance of `y` that `predict` explains.

        Parameters
        ----------
        X, sample_weight
            The rows and their weights, as for `fit`.
        y : array of shape (n_rows,)
            The true values.

        Returns
        -------
        float
        """
        check_paired(X, y, "y")
        check_paired(X, sample_weight, "sample_weight")
        return super().score(X, y, sample_weight)

    def blocks_of(self, X: Any, **reading: Any) -> Blocks[Block]:
        """Return any number of rows as unscaled blocks. The arguments are as for `measurements`."""
        return self.map_.blocks_of(X, **reading)

    @property
    def validation_(self) -> Validation:
        return self.parameters_.validation

    def _unfitted_map(self) -> SOM:
        return SOM()

    def _train(self, job: Job) -> Trained:
        _refuse_leak(job)
        data, given = job.data, targets_for(job.table, job.y, self.missing, self.where)
        if len(data.features) > MAX_FEATURES:
            raise ArmillaryError(
                f"A regressor takes at most {MAX_FEATURES} features, not {len(data.features):,}. "
                "Choose fewer, or regress on the coordinates from `armillary fit pca`."
            )
        inputs = Inputs.of(data.features, data.scaling.scale)
        (raw, targets, keys), table = find_targets(
            inputs.read, data.schema, given, SAMPLE_ROWS, job.seed
        )
        name = job.y if isinstance(job.y, str) else str(getattr(job.y, "name", None) or "y")
        is_redshift = self._check_targets(name, targets, job.table.name)
        if isinstance(job.y, str) and targets.min() == targets.max():
            raise ArmillaryError(
                f"The target {name} is {targets[0]:g} in all the training rows of "
                f"{job.table.name}, so there is nothing to learn. Choose another, or other rows."
            )
        folds = folds_keeping_copies(raw, targets, self.folds)
        with one_blas_thread():
            scaling, rows = examples(inputs, raw, spread_out(targets, keys), data.scaling)
            *by_fold, (mixtures, history) = self._fit_folds(rows, folds, job.seed)
        held_out = held_out_rows([one for one, _ in by_fold], rows, folds)
        # Each fold is calibrated on the others, so that its coverage is that of new rows.
        each = [Calibration.on(held_out.at(folds != fold)) for fold in range(len(by_fold))]
        calibration, as_given = Calibration.on(held_out), held_out._replace(targets=targets)
        validation = validated(as_given, folds, each, scaling, is_redshift)

        shown = job._replace(data=data.only(data.sample[:MAP_ROWS]), checkpoint=None)
        codebook, _, scores = self._unfitted_map()._train(shown)
        found = RegressorParameters(
            mixtures, calibration, scaling, inputs, codebook, validation, name
        )
        pairs = zip(by_fold, each, strict=True)
        others = [found._replace(mixtures=one, calibration=own) for (one, _), own in pairs]
        self._validation = CrossValidation(others, folded_blocks(table, keys, folds))
        return Trained(found, history, scores)

    def _check_targets(self, name: str, targets: Any, table: str) -> bool:
        """Refuse targets that cannot be learnt. Return whether to judge them as redshifts."""
        if len(targets) < MIN_ROWS:
            raise ArmillaryError(
                f"Only {len(targets)} usable rows of {table} have a value of {name}. A regressor "
                f"needs at least {MIN_ROWS}."
            )
        if not abs(targets).max() < 1e150:
            raise ArmillaryError(
                f"The target {name} holds {abs(targets).max():g}, which is too large to square. "
                "Declare it with --missing, or regress on its logarithm."
            )
        if self.residuals == "redshift" and targets.min() <= -1:
            raise ArmillaryError(
                f"The target {name} holds {targets.min():g}, which is no redshift. Declare it with "
                "--missing, or pass --residuals plain."
            )
        is_guessed = self.residuals == "auto" and looks_like_redshift(name, targets)
        return is_guessed or self.residuals == "redshift"

    def _fit_folds(self, rows: Examples, folds: Any, seed: int) -> list[Any]:
        """Fit without each fold, and last to all rows. The fits share this machine's threads."""
        per_variable = rows.effective_rows / rows.points.shape[1]
        supported = int(max(per_variable / ROWS_PER_VARIABLE, per_variable**0.5, 1))
        n_nodes = self.n_nodes or min(supported, USUAL_NODES)
        in_all = USUAL_NODES * (1 if rows.points.shape[1] > MANY_FEATURES else 2)
        n_members = self.n_members or min(max(in_all // n_nodes, 2), MAX_MEMBERS)
        fit = partial(fit_without, rows, folds, (n_members, n_nodes, self.max_iter, seed))
        numbers = range(folds.max() + 2)
        sizes = tuple(int(np.sum(folds != fold)) for fold in numbers)
        return list(MemoryBlocks(numbers, sizes).map(fit).in_order("Cross-validating"))

    def _read(self, table: Input, **reading: Any) -> Blocks[Block]:
        inputs, features = self.parameters_.inputs, self.features_
        width = features.array_width or len(features.frame_columns or ())
        if inputs.derived and table.is_array and len(table.default_columns) != width:
            raise ArmillaryError(
                "This regressor reads the bands of its colours, so it needs a table with the "
                "columns of its fit."
            )
        return read(table, inputs.read, fit_record=self._recorded, **reading)

    def _result_names(self) -> list[str]:
        checks = ["held_out", *CHECKS] if self._fold_parameters else []
        return [*PREDICTIONS, *checks, "coordinates", "node"]

    def _result_info(self, result: str) -> Result:
        return (RESULTS | PREDICTIONS | CHECKS)[result]

    def _result_dtype(self, result: str) -> type | None:
        # float32 would round a date by much of its scatter, and cannot hold a luminosity.
        center, scale = self.parameters_.scaling.center[-1], self.parameters_.scaling.scale[-1]
        fits = abs(center) < 100 * scale and 1e-25 < scale < 1e25
        has_units = result in PREDICTIONS | CHECKS and result not in UNITLESS
        return np.float64 if has_units and not fits else self._result_info(result).dtype

    def _projection(self, *arguments: Any) -> xr.Dataset:
        projection = super()._projection(*arguments)
        for name, parameter in COMPONENTS.items():
            projection[name].attrs["qp"] = {"pdf_name": "mixmod", "parameter": parameter}
        return projection

    def _results_of_slice(self, names: list[str], raw: Block) -> dict[str, Any]:
        scaling, inputs = self.parameters_.scaling, self.parameters_.inputs
        if not len(raw):  # an example of the types, which may have the width of the features
            raw = replace(raw, values=np.empty((0, len(inputs.read))))
        own = [name for name in names if name in {*PREDICTIONS, *CHECKS, "held_out"}]
        results = {}
        if others := [name for name in names if name not in own]:
            results = self.map_._results_of_slice(others, inputs.features_of(raw))
        if own:
            block = Scaling(scaling.center[:-1], scaling.scale[:-1]).apply(raw)
            results |= self._project_block(block, own)
        if "pit" in names:
            targets = raw.targets if isinstance(raw, FoldedBlock) else np.empty(0)
            pit = Distributions(*(results[name].T for name in COMPONENTS)).cdf(targets)
            results |= {"true_value": targets, "pit": pit, "held_out": ~np.isnan(targets)}
        return results

    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        mixtures, calibration, scaling, *_ = self.parameters_
        found, misfit = mixtures.predict(block)
        found, novelty = calibration.applied(found), misfit / calibration.reach
        center, unit = scaling.center[-1], scaling.scale[-1]
        values = {"predicted": found.peak(calibration.smoothing)}
        if wanted == ["predicted"]:
            return {"predicted": center + unit * values["predicted"]}
        values |= {name: found.quantile(level) for name, level in QUANTILES.items()}
        values |= {"predicted_mode": found.peak(), "pdf_means": found.means.T}
        return {name: center + unit * value for name, value in values.items()} | {
            "pdf_weights": found.weights.T,
            "pdf_widths": unit * found.widths.T,
            "novelty": novelty,
            "no_support": ~(novelty <= 1),
        }

    def _parameters_dataset(self) -> xr.Dataset:
        mixtures, calibration, scaling, _, _, validation, target = self.parameters_
        variables = {
            "log_shares": (("member", "member_node"), mixtures.log_shares),
            "means": (("gaussian", "variable"), mixtures.means),
            "covariances": (("gaussian", "variable", "other_variable"), mixtures.covariances),
            "variable_center": ("variable", scaling.center),
            "variable_scale": ("variable", scaling.scale),
        }
        attrs = {"target": target, "calibration": calibration._asdict()}
        attrs |= {"validation": asdict(validation)}
        return self.map_._parameters_dataset().assign(variables).assign_attrs(attrs)

    @classmethod
    def _load_parameters(cls, dataset: xr.Dataset) -> RegressorParameters:
        return RegressorParameters(
            Mixtures(*(dataset[name].values for name in Mixtures._fields)),
            Calibration(**dataset.attrs["calibration"]),
            Scaling(dataset["variable_center"].values, dataset["variable_scale"].values),
            Inputs.of(Features.from_dict(dataset.attrs["features"]), dataset["scale"].values),
            SOM._load_parameters(dataset),
            Validation(**dataset.attrs["validation"]),
            dataset.attrs["target"],
        )
