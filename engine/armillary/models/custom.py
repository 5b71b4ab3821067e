"""The base class for a user's own model, which supplies four methods over named arrays."""

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from inspect import iscode, unwrap
from pathlib import Path
from types import CodeType
from typing import Any, dataclass_transform
from zlib import crc32

import numpy as np
import xarray as xr

from armillary import progress
from armillary.checks import takes
from armillary.errors import ArmillaryError, preview
from armillary.estimators.base import Job, Trained
from armillary.estimators.inputs import Input
from armillary.estimators.iterative import IterativeEstimator
from armillary.estimators.learner import Iteration
from armillary.estimators.results import RESULTS, Result
from armillary.estimators.storage import Nested, as_json
from armillary.estimators.training_data import TrainingData
from armillary.options.models import IterativeOptions
from armillary.parallel.block import Block, weights_of
from armillary.parallel.blocks import Blocks
from armillary.stats.additive import SumDict

PARAMETERS = Nested("parameter")


class Arrays(SumDict):
    """Named arrays that are added and scaled name by name."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        super().__init__({name: np.asarray(value) for name, value in named.items()})


@takes(IterativeOptions)
@dataclass_transform(kw_only_default=True, eq_default=False)
@dataclass(kw_only=True, eq=False, repr=False)
class Model(IterativeEstimator):
    """The base class for your own model, fitted by adding up sums over rows, as in EM.

    Define `start`, `sums`, `update` and `place`. Annotated class attributes become settings.
    Parameters, sums and results are dictionaries of numeric arrays. `rows.values` has the shape
    (n_rows, n_features), and is scaled, float64, and NaN where a value is missing. `rows.weights`
    has the shape (n_rows,).

    Attributes
    ----------
    parameters_ : dict of arrays
        The last result of `update`.
    objective_ : float
        The mean objective of the training rows.

    Examples
    --------
    >>> import armillary as arm
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> class Centre(arm.Model):
    ...     def start(self, rows, rng):
    ...         return {"centre": rows.values[0]}
    ...
    ...     def sums(self, parameters, rows):
    ...         offsets, w = rows.values - parameters["centre"], rows.weights
    ...         return {"total": w @ offsets, "n": w.sum(), "objective": (w @ offsets**2).sum()}
    ...
    ...     def update(self, parameters, sums):
    ...         return {"centre": parameters["centre"] + sums["total"] / sums["n"]}
    ...
    ...     def place(self, parameters, rows):
    ...         return {"coordinates": (rows.values - parameters["centre"])[:, :2]}
    >>> Centre().fit_transform(X).shape
    (200, 2)
    """

    _default_max_iter = 200
    _uses = frozenset[str]()

    def __init_subclass__(cls, *, uses: Sequence[str] | None = None, **options: Any) -> None:
        """`uses` may hold "errors" and "limits". Data with those is otherwise refused."""
        super().__init_subclass__(**options)
        dataclass(cls, kw_only=True, eq=False, repr=False)
        if uses is not None:
            cls._uses = frozenset(uses) & {"errors", "limits"}

    @abstractmethod
    def start(self, rows: Block, rng: np.random.Generator) -> Mapping[str, Any]:
        """Return the initial parameters.

        Parameters
        ----------
        rows : Block
            A uniform sample of the scaled rows.
        rng : numpy.random.Generator
            The source of all randomness, seeded by `random_state`.

        Returns
        -------
        dict of arrays
        """

    @abstractmethod
    def sums(self, parameters: Arrays, rows: Block) -> Mapping[str, Any]:
        """Return weighted sums over one block of rows. The sums of all blocks are added.

        Parameters
        ----------
        parameters : dict of arrays
            The current parameters.
        rows : Block
            Some scaled rows.

        Returns
        -------
        dict of arrays
            It must include a scalar "objective". The fit ends when its mean stops changing.
        """

    @abstractmethod
    def update(self, parameters: Arrays, sums: Arrays) -> Mapping[str, Any]:
        """Return the next parameters.

        Parameters
        ----------
        parameters : dict of arrays
            The current parameters.
        sums : dict of arrays
            The results of `sums`, added over all rows.

        Returns
        -------
        dict of arrays
            With the same names as `parameters`.
        """

    @abstractmethod
    def place(self, parameters: Arrays, rows: Block) -> Mapping[str, Any]:
        """Return the results for each row, which become the columns of a projection.

        Parameters
        ----------
        parameters : dict of arrays
            The fitted parameters.
        rows : Block
            Some scaled rows, or none.

        Returns
        -------
        dict of arrays
            It must include "coordinates", of shape (n_rows, n_axes).
        """

    def check_settings(self) -> None:
        super().check_settings()
        try:
            json.dumps(self._settings(), default=as_json)
        except TypeError as error:
            raise ArmillaryError(
                f"The settings of {type(self).__name__} could not be saved: {error}. Use numbers, "
                "text and lists."
            ) from error
        self._check_workers()

    def _read(self, table: Input, **reading: Any) -> Blocks[Block]:
        self._check_workers()
        return super()._read(table, **reading)

    def _check_workers(self) -> None:
        """Fail early, because Dask would stop a worker that cannot import the class, and wait."""
        package, client = type(self).__module__.partition(".")[0], progress.current_client()
        if client and package != "__main__" and not all(client.run(_can_import, package).values()):
            raise ArmillaryError(
                f"The workers cannot import {package}, which holds {type(self).__name__}. Install "
                "it there, send it with Client.upload_file, or define the class in your script."
            )

    def _learner(self, data: TrainingData, previous: Any) -> "_Learner":
        return _Learner(replace(self))

    def _train(self, job: Job) -> Trained:
        if job.checkpoint is not None:  # only this class, unedited, may resume the checkpoint
            folder = f"{type(self).__name__}-{crc32(_code_of(type(self))):08x}"
            job = job._replace(checkpoint=Path(job.checkpoint) / folder)
        return super()._train(job)

    def _set_scores(self, scores: Arrays) -> None:
        self.objective_ = _mean_objective(scores)

    def _result_names(self) -> list[str]:
        return list(self._example)

    def _result_info(self, result: str) -> Result:
        return RESULTS.get(result) or Result(None, f"From {type(self).__name__}", f"{result}_axis")

    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        results = Arrays(self.place(self.parameters_, _user_rows(block)))
        if np.ndim(results.get("coordinates", 0)) != 2 or any(
            result.shape[:1] != (len(block),) or result.ndim > 2 for result in results.values()
        ):
            shapes = [f"{name} {result.shape}" for name, result in results.items()]
            raise ArmillaryError(
                f"For {len(block):,} rows, {type(self).__name__}.place gave {preview(shapes)}. It "
                'must give (row, axis) "coordinates", and a value or a vector per row for the rest.'
            )
        empty = np.isnan(block.values).all(1)
        for name, result in results.items():
            results[name] = result = result.copy()
            result[empty] = {"f": np.nan, "i": -1}.get(result.dtype.kind, 0)
        return results

    @property
    def _example(self) -> dict[str, Any]:
        return self._project_block(Block(np.empty((0, len(self.features_)))), [])

    @property
    def _n_features_out(self) -> int:
        return self._example["coordinates"].shape[1]

    def _parameters_dataset(self) -> xr.Dataset:
        variables = {
            name: ([f"{name}_{axis}" for axis in range(array.ndim)], array)
            for name, array in self.parameters_.items()
        }
        scores = xr.Dataset(attrs={"scores": {"objective": self.objective_}})
        return PARAMETERS.store(xr.Dataset(variables), scores)

    @classmethod
    def _load_parameters(cls, dataset: xr.Dataset) -> Arrays:
        return Arrays({str(name): array for name, array in PARAMETERS.load(dataset).items()})

    def _load_scores(self, dataset: xr.Dataset) -> None:
        self.objective_ = dataset.attrs["scores"]["objective"]


@dataclass(frozen=True)
class _Learner:
    """Adapts a user's methods to the interface that the loop expects."""

    model: Model  # unfitted, since workers receive it

    def start(self, sample: Block, rng: np.random.Generator) -> Arrays:
        return self._checked("start", self.model.start(_user_rows(sample), rng))

    def statistics(self, parameters: Arrays) -> Callable[[Block], Arrays]:
        return partial(self._sums, parameters)

    def update(self, parameters: Arrays, statistics: Arrays, elapsed: float) -> Arrays:
        changed = self.model.update(
            Arrays({k: v.copy() for k, v in parameters.items()}), statistics
        )
        if changed.keys() != parameters.keys():
            raise ArmillaryError(
                f"{type(self.model).__name__}.update gave {preview(changed)}, and start gave "
                f"{preview(parameters)}. Both must give every parameter."
            )
        return self._checked("update", changed)

    def assess(self, before: Arrays, statistics: Arrays, after: Arrays) -> tuple[float, float]:
        alike = [name for name in before if before[name].shape == after[name].shape]
        changes = [np.abs(1.0 * after[name] - before[name]).max(initial=0) for name in alike]
        return _mean_objective(statistics), float(max(changes, default=0))

    def converged(self, steps: Sequence[Iteration], elapsed: float, tol: float) -> bool:
        return len(steps) > 1 and abs(steps[-1].objective - steps[-2].objective) < tol

    def _sums(self, parameters: Arrays, block: Block) -> Arrays:
        rows = _user_rows(block)
        sums = self._checked("sums", self.model.sums(parameters, rows))
        if np.ndim(sums.get("objective", [])):
            raise ArmillaryError(f'{type(self.model).__name__}.sums must give one "objective".')
        return Arrays(sums | {"_weight": weights_of(rows).sum()})

    def _checked(self, method: str, named: Mapping[str, Any]) -> Arrays:
        arrays = Arrays(named)
        for name, array in arrays.items():
            if array.dtype.kind not in "fiub" or not np.isfinite(array).all():
                raise ArmillaryError(
                    f"{type(self.model).__name__}.{method} gave {name!r} values that are not "
                    "finite numbers. Allow for missing values (NaN) and for sums over no rows."
                )
        return arrays


def _can_import(package: str) -> bool:
    return find_spec(package) is not None


def _user_rows(block: Block) -> Block:
    """Return float64 rows with weights. The values are copied, because later passes reuse them."""
    return replace(block, values=block.values.astype(np.float64), weights=weights_of(block))


def _mean_objective(sums: Arrays) -> float:
    return float(sums["objective"] / sums["_weight"])


def _code_of(kind: type[Model]) -> bytes:
    methods: Any = kind.start, kind.sums, kind.update
    return repr([_portable_code(unwrap(method).__code__) for method in methods]).encode()


def _portable_code(code: CodeType) -> list[Any]:
    """Return a function's code without file names or addresses, which differ between runs."""
    constants = [_portable_code(one) if iscode(one) else one for one in code.co_consts]
    return [code.co_code, code.co_names, [one for one in constants if type(one) is not frozenset]]
