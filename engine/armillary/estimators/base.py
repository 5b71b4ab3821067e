"""The base class of every estimator: fitting, projecting, saving and loading."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self

import dask
import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from armillary.checks import check_options
from armillary.errors import ArmillaryError, preview
from armillary.estimators.checks import check_size
from armillary.estimators.inputs import Input, accept
from armillary.estimators.learner import Iteration
from armillary.estimators.new_data import read
from armillary.estimators.results import RESULTS, Result, finish_results
from armillary.estimators.scaling import Scaling
from armillary.estimators.storage import STAMP, as_json, load_history, load_scaling, model_dataset
from armillary.estimators.training_data import TrainingData, describe_data, prepare_data
from armillary.features import FeatureOptions, Features
from armillary.io.projections import attach
from armillary.io.sources import linked_paths
from armillary.options.data import FeatureSettings, Names, Rules
from armillary.options.models import FitOptions
from armillary.parallel.block import Block
from armillary.parallel.blocks import MAX_BLOCK_VALUES, Blocks, MemoryBlocks
from armillary.parallel.gpu import on_device, require_gpu
from armillary.stats.moments import Floats
from armillary.store.atomic import PathLike
from armillary.store.stores import write_store

MIN_SAMPLE_ROWS, SAMPLE_ROWS_PER_NODE = 100_000, 100
# These say how to run a fit, so a refit does not inherit them from the model that it starts from.
RUN_SETTINGS = ("algorithm", "max_iter", "tol", "n_passes", "random_state", "gpu", "projection")
REFUSALS = {
    "errors": "cannot use measurement errors. Leave them out with --errors none, or fit a GTM.",
    "limits": "cannot use limits. Declare them as missing values with --missing, or fit a GTM.",
    "gpu": "does not run on a GPU. Leave out --gpu.",
    "start_from": "cannot start from another model. Leave out --start-from.",
}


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
class Estimator(
    FeatureSettings, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator, ABC
):
    """A model of a table's rows.

    A subclass supplies the abstract methods below, which work on scaled blocks of rows. This class
    reads the table, runs the passes, and saves and loads the result.
    """

    scale: str = FitOptions.scale

    random_state: Any = FitOptions.random_state
    gpu: bool = FitOptions.gpu

    option_group: ClassVar[type] = FitOptions  # `takes` sets this for each public estimator
    _uses: ClassVar[frozenset[str]] = frozenset(REFUSALS)  # the rest are refused
    _tempers_errors: ClassVar[bool] = False  # see `Scaling.tempered`
    _slice_values: ClassVar[int] = MAX_BLOCK_VALUES  # the most that `_project_block` gets at a time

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

    def transform(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Return each row's coordinates on the map.

        Parameters
        ----------
        X : array, DataFrame, Dataset or path
            Rows with the features of the fit. Columns are matched by name if both tables have
            names, and otherwise by position. A lazy table gives a lazy result.
        errors, limits : array of shape (n_rows, n_features), optional
            As for `fit`.

        Returns
        -------
        array of shape (n_rows, n_axes)
            NaN for a row that has no values.
        """
        return self._column("coordinates", accept(X, errors=errors, limits=limits))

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

    def project(
        self,
        X: Any,
        *,
        columns: Rules = None,
        absent: Names = None,
        force: bool = False,
        limits: Any = None,
        **overrides: Any,
    ) -> xr.Dataset:
        """Return all of the model's results for each row, beside the table's own columns.

        Parameters
        ----------
        X : array, DataFrame, Dataset or path
            The rows, as for `transform`.
        columns : dict or str, optional
            For a table with other names or units: the column or expression that stands for each
            of the model's columns, as in ``{"mag_g": "G + 0.1"}``.
        absent : str or list of str, optional
            Columns of the model that the table lacks. They count as missing values.
        force : bool, default=False
            Continue even if units or ranges differ from those of the fit.
        limits : array of shape (n_rows, n_features), optional
            As for `fit`.
        **overrides
            Feature options such as `missing` or `errors`, which replace the model's for this
            table. `errors` may also be an array, as for `fit`.

        Returns
        -------
        xarray.Dataset
            A projection, which is lazy if the table is. `armillary.write_projection` saves it.
        """
        check_is_fitted(self)
        if unknown := overrides.keys() - {field.name for field in fields(FeatureOptions)}:
            raise ArmillaryError(
                f"project takes no {min(unknown)}. Use set_params for a setting like projection."
            )
        is_array = hasattr(overrides.get("errors"), "shape")
        table = accept(X, errors=overrides.pop("errors") if is_array else None, limits=limits)
        options = FeatureOptions(**overrides) if overrides else None
        blocks = self._read(table, columns=columns, absent=absent, force=force, overrides=options)
        return self._projection(table, blocks, {"columns": columns, "absent": absent, **overrides})

    def measurements(self, X: Any, **reading: Any) -> Block:
        """Return a few rows in memory, scaled, with their errors and limits.

        `reading` holds the options with which they were projected, such as `columns`.
        """
        blocks = [block.dense() for block in self.blocks_of(X, **reading)]
        return self.scaling_.apply(Block.concatenate(blocks), np.float64)

    def blocks_of(self, X: Any, **reading: Any) -> Blocks[Block]:
        """Return any number of rows as unscaled blocks. The arguments are as for `measurements`."""
        given = {f.name: reading.pop(f.name) for f in fields(FeatureOptions) if f.name in reading}
        options = FeatureOptions(**given) if given else None
        return self._read(accept(X), force=True, overrides=options, **reading)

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
    def _result_names(self) -> list[str]:
        """Return the names of the results that `project` includes."""

    @abstractmethod
    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        """Return at least the `wanted` results for a scaled block, on the host, in scaled units."""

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

    def _result_info(self, result: str) -> Result:
        return RESULTS[result]

    def _surface_attrs(self) -> dict[str, Any]:
        return {"surface": "plane"}

    def _n_nodes(self, n_rows: int) -> int:
        """Return about how many nodes or components there will be, which sets the sample size."""
        return 1

    def _bytes_per_node(self, n_features: int) -> int:
        return 400 * (n_features + 4)  # nodes and sums in several layouts, for a few threads

    # Fitting.

    def _takes_gpu(self, table: Input) -> bool:
        return self.gpu or ("gpu" in self._uses and table.is_on_gpu)

    def _refuse_unless_used(self, what: str) -> None:
        if what not in self._uses:
            raise ArmillaryError(f"{type(self).__name__} {REFUSALS[what]}")

    def _check_usable(self, block: Block) -> None:
        for name in ("errors", "limits"):
            if getattr(block, name) is not None:
                self._refuse_unless_used(name)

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
        self._set_scores(scores)
        self._recorded: dict[str, Any] | None = job.table.recorded
        self._input_paths: tuple[str, ...] = job.table.paths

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
        self._recorded = None  # the feature options that the catalogue recorded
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
        part._unit = self._unit
        return part

    # Projecting.

    def _projection(self, table: Input, blocks: Blocks[Any], reading: dict[str, Any]) -> xr.Dataset:
        """Return the projection of `blocks`, which were read from `table` with `reading`."""
        names = [*self._result_names(), "n_observed"]
        if self.features_.has_limits or "limits" in table.beside or reading.get("limit"):
            names.append("n_limits")
        if self.features_.where or reading.get("where"):
            names.append("selected")
        variables = {
            name: xr.Variable(
                ("row", self._result_info(name).across)[: column.ndim],
                column.astype(self._result_dtype(name) or column.dtype, copy=False),
                {"description": self._result_info(name).description},
            )
            for name, column in self._columns(names, table, blocks).items()
        }
        attrs = self._surface_attrs() | {"reading": json.loads(json.dumps(reading, default=list))}
        return attach(xr.Dataset(variables, attrs=attrs), table.dataset, self.to_dataset())

    def _result_dtype(self, result: str) -> type | None:
        # Distances between unscaled luminosities would overflow float32.
        is_extreme = result == "distance" and not 1e-25 < self._unit < 1e25
        return np.float64 if is_extreme else self._result_info(result).dtype

    def _in_input_units(self, scaled: Floats) -> Floats:
        return self.features_.untransform(self.scaling_.restore(scaled))

    def _read(self, table: Input, **reading: Any) -> Blocks[Block]:
        return read(table, self.features_, fit_record=self._recorded, **reading)

    def _column(self, name: str, table: Input) -> Any:
        check_is_fitted(self)
        return self._columns([name], table, self._read(table))[name]

    def _columns(self, names: list[str], table: Input, blocks: Blocks[Block]) -> Mapping[str, Any]:
        # A copy, so that lazy results do not follow a later fit.
        work, model = type(self)._results_for, copy(self)
        model.__dict__.pop("_sample", None)  # a map's sample need not travel to the workers
        model.gpu = self._takes_gpu(table)
        if model.gpu:
            require_gpu()
        like, is_eager = dict.fromkeys(names), isinstance(blocks, MemoryBlocks)
        if not is_eager:  # Dask must know the types beforehand
            like = work(model, names, Block(np.empty((0, len(self.features_)))))
        columns = blocks.per_row(work, model, names, like=like, description="Projecting")
        return columns if table.lazy or is_eager else dask.compute(columns)[0]

    def _results_for(self, names: list[str], raw: Block) -> dict[str, Any]:
        """Work in slices, because the float64 copies of a wide block would be large."""
        step = max(self._slice_values // raw.values.shape[1], 1)
        starts = range(0, max(len(raw), 1), step)
        parts = [self._results_of_slice(names, raw[s : min(s + step, len(raw))]) for s in starts]
        return {name: np.concatenate([part[name] for part in parts]) for name in names}

    def _results_of_slice(self, names: list[str], raw: Block) -> dict[str, Any]:
        self._check_usable(raw)
        block = self.scaling_.apply(replace(raw, weights=None), np.float64)
        rows = self.scaling_.tempered(block)
        results = self._project_block(on_device(rows) if self.gpu and len(rows) else rows, names)
        if "log_density" in names and rows is not block:  # a density needs the true errors
            changed = (rows.errors != block.errors).any(1)
            exact = self._project_block(block[changed], ["log_density"])
            results["log_density"][changed] = exact["log_density"]
        if "distance" in results:
            results["distance"] = results["distance"].astype(np.float64) * self._unit
        return finish_results(results, names, raw, self.features_, self.scaling_)
