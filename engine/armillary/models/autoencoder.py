"""The autoencoder: Kramer's network of input, tanh, bottleneck, tanh and output layers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from sklearn.utils.extmath import svd_flip

from armillary import progress
from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.estimators.base import Estimator, Job, Trained
from armillary.estimators.learner import Iteration
from armillary.estimators.mixins import DecoderMixin, ScoreMixin
from armillary.options.models import AutoencoderOptions
from armillary.parallel.block import Block
from armillary.parallel.threads import one_blas_thread
from armillary.stats.moments import Floats

Array = NDArray[Any]

EARLY_SCATTER = 0.1  # see `Network.scatter`
MEAN_DECAY, SQUARE_DECAY, ADAM_FLOOR = 0.1, 0.001, 1e-8
MIN_UNITS, MAX_DEFAULT_UNITS, MAX_WEIGHTS = 16, 256, 2**26
ROUND_BATCHES = 100
TRIAL_SHARE = 0.1  # of the rounds, after which only the best start goes on
HELD_OUT_SHARE, MIN_ROWS_TO_HOLD_OUT, MAX_HELD_OUT = 0.1, 1000, 2000
PATIENCE = 30  # rounds
TILE_VALUES, AXES_ROWS = 2**17, 20_000
MAX_PLAIN = 1e15  # of a value in a row that takes the short way, so that its square fits float32


class Batch(NamedTuple):
    """Scaled rows, arranged as the network's inputs and targets."""

    inputs: Array  # (row, 2·feature): the values shrunk by their uncertainties, then those
    targets: Array  # (row, feature), 0 if missing
    weights: Array  # (row, feature): the row's weight times the value's precision; 0 if missing
    limits: Array | None

    @classmethod
    def of(cls, block: Block, dtype: Any = np.float32, scatter: float = 1.0) -> Self:
        """An uncertainty is 1 for a missing value, s² / (1 + s²) for an error s, −1 for a limit."""
        present = ~np.isnan(block.values)
        targets = np.where(present, block.values, 0).astype(dtype, copy=False)
        trust, weights = present.astype(dtype), present.astype(dtype)
        if block.errors is not None:
            noise = block.errors.astype(np.float64) ** 2
            trust /= 1 + noise
            weights /= 1 + noise / scatter
        if block.weights is not None:
            weights *= block.weights[:, None] / block.weights.mean()
        uncertainty = 1 - trust if block.limits is None else np.where(block.limits, -1, 1 - trust)
        return cls(np.hstack([targets * trust, uncertainty]), targets, weights, block.limits)

    def between(self, start: int, stop: int | None) -> Self:
        return self._each(lambda part: part[start:stop])

    def take(self, rows: Array) -> Self:
        # Several times faster than indexing, for rows this short.
        return self._each(lambda part: part.take(rows, axis=0))

    def hide(self, share: float, rng: np.random.Generator) -> None:
        """Mark some inputs as missing. They are still scored, so the network learns to impute."""
        count, width = self.targets.size, self.targets.shape[1]
        places = rng.integers(count, size=round(share * count))
        places += places // width * width
        inputs = self.inputs.reshape(-1)
        inputs[places], inputs[places + width] = 0, 1

    def residuals(self, outputs: Array) -> Array:
        """Return output minus target, or 0 if the output lies on the allowed side of a limit."""
        residuals = outputs - self.targets
        return residuals if self.limits is None else residuals * (residuals * self.limits <= 0)

    def _each(self, change: Callable[[Array], Array]) -> Self:
        parts: list[Any] = [part if part is None else change(part) for part in self]
        return type(self)(*parts)


@dataclass(frozen=True)
class Network:
    widths: tuple[int, int, int]  # features, mapping units, components
    flat: Array  # all weights and biases, so that an optimiser's step is a few operations
    # In a row's distance, a value with error s weighs 1 / (1 + s² / scatter). Stores from 0.2.0 and
    # earlier have a smaller scatter, with which the loss favoured the most precise features.
    scatter: float = 1.0

    @classmethod
    def start(cls, widths: tuple[int, int, int], rng: np.random.Generator) -> Self:
        """Use Glorot's uniform initialisation. The uncertainties start with zero weights."""
        size = sum((fan_in + 1) * fan_out for fan_in, fan_out in _shapes(widths))
        network = cls(widths, np.zeros(size, np.float32))
        for weights, _ in network.layers:
            weights[:] = rng.uniform(-1, 1, weights.shape) * math.sqrt(6 / sum(weights.shape))
        network.layers[0][0][widths[0] :] = 0
        return network

    @cached_property
    def tables(self) -> list[Array]:
        """Each layer's weights (in, out) with its biases as a last line, as views of `flat`."""
        shapes = _shapes(self.widths)
        parts = np.split(self.flat, np.cumsum([(rows + 1) * out for rows, out in shapes])[:-1])
        return [part.reshape(-1, out) for part, (_, out) in zip(parts, shapes, strict=True)]

    @cached_property
    def layers(self) -> list[tuple[Array, Array]]:
        return [(table[:-1], table[-1]) for table in self.tables]

    def copy(self, dtype: Any = np.float32) -> Self:
        return type(self)(self.widths, self.flat.astype(dtype))

    def encode(self, inputs: Array) -> Array:
        return self._through(1, self._through(0, inputs))

    def decode(self, codes: Array) -> Array:
        return self._through(3, self._through(2, codes))

    def project_exact(self, values: Array, measures: bool) -> tuple[Array, Any]:
        """Return the codes of rows without uncertainties, and their distances if it `measures`.

        The work is in the rows' own precision. Lines of ones add the biases within the products.
        """
        first, into, out, last = (self.single if values.dtype == np.float32 else self).tables
        hidden, codes = (np.empty((len(table), len(values)), first.dtype) for table in (into, out))
        hidden[-1] = codes[-1] = 1
        units = np.matmul(first[: values.shape[1]].T, values.T, out=hidden[:-1])
        np.tanh(np.add(units, first[-1, :, None], out=units), out=units)
        np.matmul(into.T, hidden, out=codes[:-1])
        if not measures:
            return codes[:-1].T, None
        np.tanh(np.matmul(out.T, codes, out=units), out=units)
        residuals = hidden.T @ last
        residuals -= values
        return codes[:-1].T, np.sqrt(np.square(residuals, out=residuals) @ np.ones_like(last[-1]))

    @cached_property
    def single(self) -> Self:
        return self.copy(np.float32)

    def loss(self, batch: Batch) -> float:
        """Return the weighted mean of the squared residuals."""
        squares = batch.weights * batch.residuals(self.decode(self.encode(batch.inputs))) ** 2
        return float(squares.sum(dtype=np.float64) / batch.weights.sum(dtype=np.float64))

    def differentiate(self, batch: Batch, gradient: "Network") -> None:
        """Write the gradient of half the weighted sum of squared residuals into `gradient`."""
        signals = [batch.inputs]
        for layer in range(4):
            signals.append(self._through(layer, signals[-1]))
        delta = batch.residuals(signals.pop())
        delta *= batch.weights
        ones = np.ones(len(delta), delta.dtype)
        for layer in reversed(range(4)):
            signal, (weights, biases) = signals[layer], gradient.layers[layer]
            np.dot(signal.T, delta, out=weights)
            np.dot(ones, delta, out=biases)
            if layer:
                delta = delta @ self.layers[layer][0].T
            if layer % 2:
                signal *= signal
                delta *= np.subtract(1, signal, out=signal)

    def recoded(self, centre: Array, rotation: Array) -> Self:
        """Return a network with the same outputs, whose codes are `(old − centre) @ rotation`."""
        network = self.copy(np.float64)
        (into, into_bias), (out, out_bias) = network.layers[1:3]
        out_bias += centre @ out
        out[:] = rotation.T @ out
        into[:], into_bias[:] = into @ rotation, (into_bias - centre) @ rotation
        return network

    def _through(self, layer: int, signal: Array) -> Array:
        weights, biases = self.layers[layer]
        signal = signal @ weights
        signal += biases
        return signal if layer % 2 else np.tanh(signal, out=signal)


class Adam:
    """Trains a network in place (Kingma & Ba 2015)."""

    def __init__(self, network: Network) -> None:
        self.network, self._gradient, self._n_steps = network, network.copy(), 0
        self._mean, self._square = np.zeros((2, len(network.flat)), np.float32)

    def step(self, batch: Batch, rate: float) -> None:
        self.network.differentiate(batch, self._gradient)
        self._n_steps += 1
        gradient, flat = self._gradient.flat, self.network.flat
        self._mean += MEAN_DECAY * (gradient - self._mean)
        # The floor also keeps the squares of idle weights clear of slow subnormal numbers.
        self._square += SQUARE_DECAY * (gradient * gradient + ADAM_FLOOR - self._square)
        correction = math.sqrt(1 - (1 - SQUARE_DECAY) ** self._n_steps)
        size = rate * correction / (1 - (1 - MEAN_DECAY) ** self._n_steps)
        flat -= size * self._mean / np.sqrt(self._square)


def _shapes(widths: tuple[int, int, int]) -> list[tuple[int, int]]:
    features, units, components = widths
    return [(2 * features, units), (units, components), (components, units), (units, features)]


@dataclass
class Restart:
    """One random initialisation, with its training so far."""

    rounds: Iterator[tuple[Network, Iteration]]
    history: list[Iteration] = field(default_factory=list)
    least: float = math.inf
    best: Any = None

    def advance(self, count: int, bar: Any) -> None:
        for network, step in islice(self.rounds, count):
            self.history.append(step)
            if step.objective < self.least:
                self.least, self.best = step.objective, network
            bar.update()


@takes(AutoencoderOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class Autoencoder(DecoderMixin, ScoreMixin, Estimator):
    """A five-layer auto-associative network, whose bottleneck gives each row's coordinates.

    It is a nonlinear PCA, trained with Adam on a sample of the rows. Missing values, measurement
    errors and limits are all used.

    Attributes
    ----------
    history_ : DataFrame
        The loss after each round of the best initialisation, on held-out rows if there are enough.

    References
    ----------
    Kramer (1991). Nonlinear principal component analysis using autoassociative neural networks.
    AIChE Journal 37, 233.

    Examples
    --------
    >>> import armillary as arm
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> network = arm.Autoencoder(max_iter=2, n_init=1).fit(X)
    >>> network.inverse_transform(network.transform(X)).shape
    (200, 5)
    """

    n_components: int = AutoencoderOptions.n_components
    n_hidden: int | None = AutoencoderOptions.n_hidden
    max_iter: int = AutoencoderOptions.max_iter
    batch_size: int = AutoencoderOptions.batch_size
    learning_rate: float = AutoencoderOptions.learning_rate
    dropout: float = AutoencoderOptions.dropout
    n_init: int = AutoencoderOptions.n_init

    _uses: ClassVar = frozenset({"errors", "limits"})
    _tempers_errors = _keeps_float32 = True

    def _train(self, job: Job) -> Trained:
        sample, widths = job.data.sample, self._widths(len(job.data.features))
        n_held = min(round(HELD_OUT_SHARE * len(sample)), MAX_HELD_OUT)
        rows = held_out = Batch.of(sample)
        if len(sample) >= MIN_ROWS_TO_HOLD_OUT:
            rows, held_out = rows.between(n_held, None), rows.between(0, n_held)
        generators = np.random.default_rng(job.seed).spawn(self.n_init)
        runs = [Restart(self._rounds(widths, rows, held_out, rng)) for rng in generators]
        trial = math.ceil(TRIAL_SHARE * self.max_iter)
        total = self.max_iter + trial * (self.n_init - 1)
        # Products this small are fastest on one thread, which also makes them reproducible.
        with one_blas_thread(), progress.bar("Fitting", total, "rounds") as bar:
            for run in runs:
                run.advance(trial, bar)
            run = min(runs, key=lambda run: run.least)
            run.advance(self.max_iter, bar)
            if run.best is None:
                raise ArmillaryError("The network diverged. Lower the learning rate.")
            return Trained(_on_principal_axes(run.best, sample[:AXES_ROWS]), run.history)

    def _widths(self, n_features: int) -> tuple[int, int, int]:
        units = self.n_hidden or min(max(2 * n_features, MIN_UNITS), MAX_DEFAULT_UNITS)
        if self.n_components > n_features:
            raise ArmillaryError(
                f"n_components is {self.n_components}, but n_features = {n_features}. Choose fewer."
            )
        if (size := units * (3 * n_features + 2 * self.n_components)) > MAX_WEIGHTS:
            raise ArmillaryError(
                f"This network has {size:,} weights, and {MAX_WEIGHTS:,} are the most. "
                "Choose fewer hidden units or features."
            )
        return n_features, int(units), int(self.n_components)

    def _rounds(
        self, widths: tuple[int, int, int], rows: Batch, held_out: Batch, rng: np.random.Generator
    ) -> Iterator[tuple[Network, Iteration]]:
        adam, size = Adam(Network.start(widths, rng)), min(self.batch_size, len(rows.inputs))
        batches, losses = self._batches(rows, size, rng), []
        for number in range(self.max_iter):
            before = adam.network.copy()
            for step in range(ROUND_BATCHES):
                elapsed = (number + step / ROUND_BATCHES) / self.max_iter
                adam.step(next(batches), self.learning_rate * (1 - elapsed))
            network = adam.network.copy()
            losses.append(network.loss(held_out))
            moved = float(np.sqrt(np.mean((network.flat - before.flat) ** 2)))
            yield network, Iteration("sample", size * ROUND_BATCHES, losses[-1], moved)
            if number - np.argmin(losses) >= PATIENCE:
                return

    def _batches(self, rows: Batch, size: int, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield batches endlessly, in shuffled epochs. Several are prepared at a time."""
        n_rows, order = len(rows.inputs), np.empty(0, int)
        length = size * max(2**17 // rows.inputs[:size].size, 1)
        while True:
            while len(order) < length:
                order = np.concatenate([order, rng.permutation(n_rows)])
            several, order = rows.take(order[:length]), order[length:]
            several.hide(self.dropout, rng)
            yield from (several.between(at, at + size) for at in range(0, length, size))

    @property
    def _n_features_out(self) -> int:
        return self.parameters_.widths[2]

    def _result_names(self) -> list[str]:
        return ["coordinates", "distance"]

    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        step = max(TILE_VALUES // max(self.parameters_.widths), 256)
        starts = range(0, max(len(block), 1), step)
        tiles = [self._project_tile(block[at : at + step], wanted) for at in starts]
        return {name: np.concatenate([tile[name] for tile in tiles]) for name in tiles[0]}

    def _project_tile(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        network, values = self.parameters_, block.values
        if block.errors is None and block.limits is None and abs(values).max(initial=0) < MAX_PLAIN:
            codes, distances = network.project_exact(values, "distance" in wanted)
            results = {"coordinates": codes, "distance": distances, "imputed": values}
            return {name: results[name].astype(np.float64) for name in results.keys() & wanted}
        batch = Batch.of(block, np.float64, network.scatter)
        codes, weight = network.encode(batch.inputs), batch.weights.mean(axis=1)
        weight[weight == 0] = np.nan
        results = {"coordinates": codes + 0 * weight[:, None]}
        if {"distance", "imputed"} & {*wanted}:
            residuals = batch.residuals(outputs := network.decode(codes))
            results["distance"] = np.sqrt((batch.weights * residuals**2).sum(axis=1) / weight)
        if "imputed" in wanted:  # never on the wrong side of a limit
            results["imputed"] = np.where(np.isnan(block.values), outputs, outputs - residuals)
        return results

    def _decode(self, places: Floats) -> Floats:
        return self._in_input_units(self.parameters_.decode(places))

    def _parameters_dataset(self) -> xr.Dataset:
        network = self.parameters_
        attrs = {"widths": [*network.widths], "scatter": network.scatter}
        return xr.Dataset({"network": ("weight", network.flat)}, attrs=attrs)

    @classmethod
    def _load_parameters(cls, dataset: xr.Dataset) -> Network:
        scatter = dataset.attrs.get("scatter", EARLY_SCATTER)
        return Network(tuple(dataset.attrs["widths"]), dataset["network"].values, scatter)


def _on_principal_axes(network: Network, sample: Block) -> Network:
    """Centre and rotate the bottleneck, whose axes are arbitrary, onto its principal axes."""
    codes = network.encode(Batch.of(sample).inputs).astype(np.float64)
    centre = np.average(codes, axis=0, weights=sample.weights)
    spread = np.atleast_2d(np.cov(codes.T, aweights=sample.weights, bias=True))
    rotation, _ = svd_flip(np.linalg.eigh(spread).eigenvectors[:, ::-1], None)
    return network.recoded(centre, rotation)
