"""What a fitted estimator does with rows: it reads them as in its fit, and projects them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import copy
from dataclasses import fields, replace
from typing import Any, ClassVar

import dask
import numpy as np
import xarray as xr
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from armillary import progress
from armillary.errors import ArmillaryError
from armillary.estimators.inputs import Input, accept
from armillary.estimators.new_data import read
from armillary.estimators.results import RESULTS, Result, finish_results
from armillary.estimators.scaling import Scaling
from armillary.features import FeatureOptions, Features
from armillary.io.projections import attach
from armillary.options.data import Names, Rules
from armillary.parallel.block import Block
from armillary.parallel.blocks import MAX_BLOCK_VALUES, Blocks, MemoryBlocks
from armillary.parallel.gpu import on_device, require_gpu
from armillary.stats.moments import Floats

REFUSALS = {
    "errors": "cannot use measurement errors. Leave them out with --errors none, or fit a GTM.",
    "limits": "cannot use limits. Declare them as missing values with --missing, or fit a GTM.",
    "gpu": "does not run on a GPU. Leave out --gpu.",
    "start_from": "cannot start from another model. Leave out --start-from.",
}


class Projector(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator, ABC):
    """The part of `Estimator` that turns a model's results for one block into a table's columns."""

    gpu: bool
    features_: Features
    scaling_: Scaling
    _unit: float
    _recorded: dict[str, Any] | None  # the feature options that the fit's catalogue recorded

    _uses: ClassVar[frozenset[str]] = frozenset(REFUSALS)  # the rest are refused
    _slice_values: ClassVar[int] = MAX_BLOCK_VALUES  # the most that `_project_block` gets at a time
    _keeps_float32: ClassVar[bool] = False  # whether `_project_block` may get float32 rows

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

    # What each model supplies.

    @abstractmethod
    def to_dataset(self) -> xr.Dataset:
        """Return the saved form of the model, which a projection holds."""

    @abstractmethod
    def _result_names(self) -> list[str]:
        """Return the names of the results that `project` includes."""

    @abstractmethod
    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        """Return at least the `wanted` results for a scaled block, on the host, in scaled units."""

    def _result_info(self, result: str) -> Result:
        return RESULTS[result]

    def _surface_attrs(self) -> dict[str, Any]:
        return {"surface": "plane"}

    # What all models share.

    def _takes_gpu(self, table: Input) -> bool:
        return self.gpu or ("gpu" in self._uses and table.is_on_gpu)

    def _refuse_unless_used(self, what: str) -> None:
        if what not in self._uses:
            raise ArmillaryError(f"{type(self).__name__} {REFUSALS[what]}")

    def _check_usable(self, block: Block) -> None:
        for name in ("errors", "limits"):
            if getattr(block, name) is not None:
                self._refuse_unless_used(name)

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
        like, is_eager = dict.fromkeys(names), isinstance(blocks, MemoryBlocks)
        # Rows in memory are worked on here, and a cluster's driver may have no GPU.
        model.gpu = self._takes_gpu(table) and not (is_eager and progress.current_client())
        if model.gpu:
            require_gpu()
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
        is_single = self._keeps_float32 and raw.values.dtype == np.float32
        kind = np.float32 if is_single else np.float64
        block = self.scaling_.apply(replace(raw, weights=None), kind)
        rows = self.scaling_.tempered(block)
        results = self._project_block(on_device(rows) if self.gpu and len(rows) else rows, names)
        if "log_density" in names and rows is not block:  # a density needs the true errors
            changed = np.any(rows.errors != block.errors, axis=1)
            exact = self._project_block(block[changed], ["log_density"])
            results["log_density"][changed] = exact["log_density"]
        if "distance" in results:
            results["distance"] = results["distance"].astype(np.float64) * self._unit
        return finish_results(results, names, raw, self.features_, self.scaling_)
