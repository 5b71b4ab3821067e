"""The base class of every estimator: fitting, saving and loading."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from armillary.checks import check_options
from armillary.errors import ArmillaryError, preview
from armillary.estimators.checks import check_size
from armillary.estimators.inputs import Input, accept
from armillary.estimators.learner import Iteration
from armillary.estimators.projector import Projector
from armillary.estimators.scaling import Scaling
from armillary.estimators.storage import STAMP, as_json, load_history, load_scaling, model_dataset
from armillary.estimators.training_data import TrainingData, describe_data, prepare_data
from armillary.features import FeatureOptions, Features
from armillary.io.sources import linked_paths
from armillary.options.data import FeatureSettings
from armillary.options.models import FitOptions
from armillary.parallel.gpu import require_gpu
from armillary.store.atomic import PathLike
from armillary.store.stores import write_store

MIN_SAMPLE_ROWS, SAMPLE_ROWS_PER_NODE = 100_000, 100
# These say how to run a fit, so a refit does not inherit them from the model that it starts from.
RUN_SETTINGS = ("algorithm", "max_iter", "tol", "n_passes", "random_state", "gpu", "projection")


class Job(NamedTuple):
    """The inputs of one fit."""

    table: Input
    data: TrainingData
    seed: int
    previous: Any  # the fitted model to start from, if any
    checkpoint: PathLike | None
    y: Any = None


class Trained(NamedTuple):
    """The outputs of one fit."""

    parameters: Any
    history: Sequence[Iteration] = ()
    scores: Any = None


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator(FeatureSettings, Projector):
    """A model of a table's rows.

    A subclass supplies the abstract methods below and in `Projector`, which work on scaled blocks
    of rows. This class scans the table, and saves and loads the result.
    """

    scale: str = FitOptions.scale

    random_state: Any = FitOptions.random_state
    gpu: bool = FitOptions.gpu

    option_group: ClassVar[type] = FitOptions  # `takes` sets this for each public estimator
    _tempers_errors: ClassVar[bool] = False  # see `Scaling.tempered`
    _bears_tails: ClassVar[bool] = False  # whether a few wild rows merit only a warning

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        errors: Any = None,
        limits: Any = None,
        checkpoint: PathLike | None = None,
        start_from: Any = None,
    ) -> Self:
        """Fit the model to a table.

        Parameters
        ----------
        X : array, DataFrame, Dataset or path
            A catalogue, the path of one, a data frame, or an array of shape (n_rows, n_features)
            with NaN for missing values. Arrays may be NumPy, sparse, Dask or CuPy.
        y
            Ignored, except by classifiers.
        sample_weight : array of shape (n_rows,), optional
            The weight of each row. A weight of 2 counts as a repeated row.
        errors : array of shape (n_rows, n_features), optional
            The standard deviation of each value's measurement error.
        limits : array of shape (n_rows, n_features), optional
            +1 where the true value lies above the value in `X`, −1 where it lies below, and 0 for
            a measurement.
        checkpoint : str or path, optional
            A folder in which to save progress. An interrupted fit resumes from it.
        start_from : SOM, GTM or PPS, optional
            A fitted map of the same class. The new map keeps its orientation, and takes from it
            every setting that was left at its default.

        Returns
        -------
        self
        """
        fitter = self
        if start_from is not None:
            fitter = replace(self, **self._inherited_settings(start_from))
        fitter.check_settings()
        if self.gpu:
            require_gpu()
        table = accept(X, sample_weight=sample_weight, errors=errors, limits=limits)
        seed = self._seed()
        if start_from is not None:
            table = replace(table, fallback_record=start_from._recorded)
        data = fitter._scan(table, seed)
        self._check_usable(data.sample)
        if start_from is not None and start_from.features_.names != data.features.names:
            raise ArmillaryError(
                f"The map to start from has the features {preview(start_from.features_.names)}, "
                f"not {preview(data.features.names)}. Use the same ones, or fit a new map."
            )
        job = Job(table, data, seed, start_from, checkpoint, y)
        self._set_trained(job, fitter._train(job), fitter._settings())
        return self

    def describe(self, X: Any, sample_weight: Any = None, **arrays: Any) -> str:
        """Report what a fit would read from a table, without fitting. This takes one pass.

        Parameters
        ----------
        X, sample_weight, **arrays
            The rows, their weights, and their `errors` and `limits`, as for `fit`.

        Returns
        -------
        str
            A line for each feature, with its scaling and its counts of measured values, limits and
            missing values.
        """
        self.check_settings()
        table = accept(X, sample_weight=sample_weight, **arrays)
        return describe_data(self._scan(table, self._seed()))

    def fit_transform(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        errors: Any = None,
        limits: Any = None,
        **options: Any,
    ) -> Any:
        """Fit the model and return the same rows' coordinates. The arguments are those of `fit`."""
        table = accept(X, sample_weight=sample_weight, errors=errors, limits=limits)
        return self.fit(table, y, **options)._column("coordinates", table)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model to a Zarr store, which `armillary.load` and `xarray.open_zarr` read.

        Parameters
        ----------
        path : str or path
            Where to write the store.
        overwrite : bool, default=False
            Whether to replace an existing store. The table of the fit is never replaced.
        """
        dataset, inputs = self.to_dataset(), linked_paths(*self._input_paths)
        write_store(dataset, path, kind="model", overwrite=overwrite, inputs=inputs)

    def to_dataset(self) -> xr.Dataset:
        """Return what `save` writes: the parameters, features, scaling, settings and history."""
        check_is_fitted(self)
        # Only the projection can be changed without a new fit.
        settings = self.settings_ | {k: v for k, v in self._settings().items() if k == "projection"}
        module = type(self).__module__
        attrs = {
            **self._stamp,
            **({} if module.startswith("armillary.") else {"defined_in": module}),
            "kind": "model",
            "model": type(self).__name__,
            "settings": json.loads(json.dumps(settings, default=as_json)),
            "features": self.features_.to_dict(),
            "recorded": self._recorded or {},
        }
        parameters = self._parameters_dataset()
        return model_dataset(parameters, self.features_, self.scaling_, self._history, attrs)

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        """Return the fitted model that `to_dataset` described."""
        dataset = dataset.compute(scheduler="synchronous")
        settings = dataset.attrs["settings"]
        shapes = {
            key: tuple(settings[key])
            for key in ("grid", "basis")
            if isinstance(settings.get(key), list)
        }
        # A model that was fitted on a GPU must load on a machine without one.
        model = cls(**settings | shapes | {"gpu": False})
        model._set_fitted(
            Features.from_dict(dataset.attrs["features"]),
            load_scaling(dataset),
            cls._load_parameters(dataset),
            load_history(dataset),
            model._settings(),
        )
        model._load_scores(dataset)
        model._recorded = dataset.attrs["recorded"]
        model._stamp = {key: dataset.attrs[key] for key in STAMP if key in dataset.attrs}
        return model

    def check_settings(self) -> None:
        """Raise an error for settings that cannot work with any data. `fit` calls this first."""
        check_options(self.option_group, vars(self))
        if self.gpu:
            self._refuse_unless_used("gpu")

    @property
    def history_(self) -> pd.DataFrame:
        """A table with a row for each iteration: its stage, rows, objective and movement."""
        table = pd.DataFrame(self._history, columns=Iteration._fields)
        return table.assign(step=np.arange(1, len(table) + 1))[["step", *Iteration._fields]]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    # What each model supplies.

    @abstractmethod
    def _train(self, job: Job) -> Trained:
        """Fit the parameters to the scanned and scaled data."""

    @abstractmethod
    def _parameters_dataset(self) -> xr.Dataset:
        """Return the parameters and the scores as plain arrays and JSON attributes."""

    @classmethod
    @abstractmethod
    def _load_parameters(cls, dataset: xr.Dataset) -> Any:
        """Return the parameters that `_parameters_dataset` saved."""

    def _set_scores(self, scores: Any) -> None:
        """Set the fitted attributes that are not parameters, from `Trained.scores`."""

    def _load_scores(self, dataset: xr.Dataset) -> None:
        """Restore the attributes that `_set_scores` set."""

    def _n_nodes(self, n_rows: int) -> int:
        """Return about how many nodes or components there will be, which sets the sample size."""
        return 1

    def _draws_pool(self) -> bool:
        """Return whether the scan should draw a pool, to spare the fit its full passes."""
        return False

    def _bytes_per_node(self, n_features: int) -> int:
        return 400 * (n_features + 4)  # nodes and sums in several layouts, for a few threads

    # Fitting.

    @property
    def _options(self) -> FeatureOptions:
        return FeatureOptions(**{f.name: getattr(self, f.name) for f in fields(FeatureOptions)})

    def _scan(self, table: Input, seed: int) -> TrainingData:
        n_nodes = self._n_nodes(table.n_rows)
        check_size(n_nodes, n_nodes * self._bytes_per_node(1))
        sample_rows = max(MIN_SAMPLE_ROWS, SAMPLE_ROWS_PER_NODE * n_nodes)
        data = prepare_data(
            table,
            self._options,
            scale=self.scale,
            sample_rows=sample_rows,
            seed=seed,
            for_gpu=self._takes_gpu(table),
            tempers_errors=self._tempers_errors,
            draws_pool=self._draws_pool(),
            bears_tails=self._bears_tails,
        )
        check_size(n_nodes, n_nodes * self._bytes_per_node(len(data.features)))
        return data

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        if isinstance(self.random_state, np.random.Generator):
            return int(self.random_state.integers(2**31))
        return int(check_random_state(self.random_state).randint(2**31))

    def _inherited_settings(self, previous: Any) -> dict[str, Any]:
        self._refuse_unless_used("start_from")
        if type(previous) is not type(self) or not hasattr(previous, "parameters_"):
            name = type(self).__name__
            raise ArmillaryError(f"A {name} can start only from a fitted {name}, not {previous!r}.")
        settings = previous.settings_
        return {
            field.name: settings[field.name]
            for field in fields(self)
            if field.name not in RUN_SETTINGS
            and repr(getattr(self, field.name)) == repr(field.default)
        }

    def _settings(self) -> dict[str, Any]:
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        if not isinstance(self.random_state, Integral):
            own["random_state"] = None
        return own

    def _set_trained(self, job: Job, trained: Trained, settings: dict[str, Any]) -> None:
        parameters, history, scores = trained
        self._set_fitted(job.data.features, job.data.scaling, parameters, history, settings)
        self._recorded = job.table.recorded
        self._input_paths: tuple[str, ...] = job.table.paths
        self._set_scores(scores)

    def _set_fitted(
        self,
        features: Features,
        scaling: Scaling,
        parameters: Any,
        history: Sequence[Iteration],
        settings: dict[str, Any],
    ) -> None:
        self.features_, self.scaling_, self.parameters_ = features, scaling, parameters
        self._history, self.settings_ = list(history), settings
        self._input_paths = ()  # of the fit's table, which `save` must not replace
        self._recorded = None
        self._stamp: dict[str, Any] = {}  # the id and provenance of the store that it came from
        # With scale="none" all features are divided by one factor, which results must undo.
        self._unit = float(scaling.scale[0]) if settings["scale"] == "none" else 1.0
        self.n_iter_ = sum(step.stage == history[0].stage for step in history)
        self.n_features_in_ = features.n_features_in
        self.__dict__.pop("feature_names_in_", None)
        if features.feature_names_in is not None:
            self.feature_names_in_ = np.array(features.feature_names_in, object)

    def _as_part(self, part: Any, parameters: Any) -> Any:
        """Make `part` a fitted estimator with these parameters and this model's features."""
        part._set_fitted(self.features_, self.scaling_, parameters, self._history, part._settings())
        part._unit, part._input_paths = self._unit, self._input_paths
        return part
