"""The settings that every model takes, and its fit."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state

from armillary.errors import ArmillaryError, preview
from armillary.estimators.checks import check_choice, check_count, check_size
from armillary.estimators.inputs import Input, accept
from armillary.estimators.learner import Iteration
from armillary.estimators.scaling import Scaling
from armillary.estimators.training_data import TrainingData, prepare_data
from armillary.features import FeatureOptions, Features
from armillary.features.options import FeatureSettings
from armillary.parallel.block import Block
from armillary.parallel.gpu import require_gpu
from armillary.store.atomic import PathLike

MIN_SAMPLE_ROWS, SAMPLE_ROWS_PER_NODE = 100_000, 100
# These say how to run, so a refit does not take them from the model that it starts from.
RUN_SETTINGS = ("algorithm", "max_iter", "tol", "n_passes", "random_state", "gpu", "projection")
REFUSALS = {
    "errors": "cannot use measurement errors. Leave them out with --errors none, or fit a GTM.",
    "limits": "cannot use limits. Declare them as gaps with --missing, or fit a GTM.",
    "gpu": "does not run on a GPU. Leave out --gpu.",
    "start_from": "cannot start from another model. Fit it anew.",
}


class Job(NamedTuple):
    """What one fit works from."""

    table: Input
    data: TrainingData
    seed: int
    previous: Any  # the fitted model to start from, if any
    checkpoint: PathLike | None
    y: Any = None


class Trained(NamedTuple):
    parameters: Any
    history: Sequence[Iteration] = ()
    scores: Any = None


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator(
    FeatureSettings, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator, ABC
):
    """A model of a table's rows. The manual lists these settings."""

    scale: str = "standard"

    random_state: Any = 0
    gpu: bool = False

    _uses: ClassVar[frozenset[str]] = frozenset(REFUSALS)  # it refuses the rest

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
        """Fit to a catalogue, a path, a data frame or a (row, feature) array with NaN for gaps.

        An array's `errors` are standard deviations, and its `limits` are +1 where the truth lies
        above the value and −1 where it lies below. With a `checkpoint` folder, an interrupted fit
        resumes. With `start_from`, a fitted map of the same kind, the new one keeps its
        orientation and takes from it every setting that was left at its default.
        """
        fitter = self if start_from is None else replace(self, **self._inheritance(start_from))
        fitter.check_settings()
        if self.gpu:
            require_gpu()
        table = accept(X, sample_weight=sample_weight, errors=errors, limits=limits)
        seed = self._seed()
        if start_from is not None:
            table = replace(table, lent_record=start_from._recorded)
        data = fitter._survey(table, seed)
        self._check_usable(data.sample)
        if start_from is not None and start_from.features_.names != data.features.names:
            raise ArmillaryError(
                f"The map to start from has the features {preview(start_from.features_.names)}, "
                f"not {preview(data.features.names)}. Fit anew, or use the same ones."
            )
        job = Job(table, data, seed, start_from, checkpoint, y)
        parameters, history, scores = fitter._train(job)
        self._adopt(data.features, data.scaling, parameters, history, fitter._settings())
        self._keep_scores(scores)
        self._recorded: dict[str, Any] | None = table.recorded
        return self

    def describe(self, X: Any, sample_weight: Any = None, **arrays: Any) -> str:
        """What a fit would read from `X`, with counts. It takes one pass."""
        self.check_settings()
        return self._survey(accept(X, sample_weight=sample_weight, **arrays), self._seed()).report()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    @abstractmethod
    def _train(self, job: Job) -> Trained: ...

    def _keep_scores(self, scores: Any) -> None:
        """Set the fitted attributes that are no parameters."""

    def _n_nodes(self, n_rows: int) -> int:
        """About how many nodes or components there will be. The sample grows with them."""
        return 1

    def _takes_gpu(self, table: Input) -> bool:
        return self.gpu or ("gpu" in self._uses and table.is_on_gpu)

    def _refuse_unless_used(self, what: str) -> None:
        if what not in self._uses:
            raise ArmillaryError(f"{type(self).__name__} {REFUSALS[what]}")

    def _check_usable(self, block: Block) -> None:
        for name in ("errors", "limits"):
            if getattr(block, name) is not None:
                self._refuse_unless_used(name)

    def check_settings(self) -> None:
        """Refuse settings that cannot work with any data. `fit` begins with this."""
        check_choice("scale", self.scale, ("standard", "robust", "none"))
        if self.gpu:
            self._refuse_unless_used("gpu")

    def _bytes_per_node(self, n_features: int) -> int:
        return 400 * (n_features + 4)  # nodes and sums in several layouts, for a few threads

    @property
    def _options(self) -> FeatureOptions:
        return FeatureOptions(**{f.name: getattr(self, f.name) for f in fields(FeatureOptions)})

    def _survey(self, table: Input, seed: int) -> TrainingData:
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
        )
        check_size(n_nodes, n_nodes * self._bytes_per_node(len(data.features)))
        return data

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            check_count("random_state", self.random_state, 0)
            return int(self.random_state)
        if isinstance(self.random_state, np.random.Generator):
            return int(self.random_state.integers(2**31))
        return int(check_random_state(self.random_state).randint(2**31))

    def _inheritance(self, previous: Any) -> dict[str, Any]:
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

    def _adopt(
        self,
        features: Features,
        scaling: Scaling,
        parameters: Any,
        history: Sequence[Iteration],
        settings: dict[str, Any],
    ) -> None:
        self.features_, self.scaling_, self.parameters_ = features, scaling, parameters
        self._history, self.settings_ = list(history), settings
        self._recorded = None  # the options that the catalogue brought
        self._stamp: dict[str, Any] = {}  # the id and provenance of the store that it came from
        # Unscaled features share one factor, which distances give back.
        self._unit = float(scaling.scale[0]) if settings["scale"] == "none" else 1.0
        self.n_iter_ = sum(step.stage == history[0].stage for step in history)
        self.n_features_in_ = features.n_features_in
        self.__dict__.pop("feature_names_in_", None)
        if features.feature_names_in is not None:
            self.feature_names_in_ = np.array(features.feature_names_in, object)

    @property
    def history_(self) -> pd.DataFrame:
        """One line for each step of the fit: stage, rows, objective and movement."""
        table = pd.DataFrame(self._history, columns=Iteration._fields)
        return table.assign(step=np.arange(1, len(table) + 1))[["step", *Iteration._fields]]
