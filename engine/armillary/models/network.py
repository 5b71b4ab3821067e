"""Kramer's five-layer auto-associative network: input, tanh, bottleneck, tanh, output."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from armillary.parallel.block import Block

Array = NDArray[Any]

SCATTER = 0.1  # the variance about the map, in scaled units, that a value's error is set against
FORGETTING, SLOW_FORGETTING, ADAM_FLOOR = 0.1, 0.001, 1e-8


class Batch(NamedTuple):
    """Scaled rows as the network meets them."""

    inputs: Array  # (row, 2·feature): values shrunk by their doubts, then the doubts
    targets: Array  # (row, feature), 0 in a gap
    weights: Array  # (row, feature): the row's weight times the value's precision; 0 in a gap
    limits: Array | None

    @classmethod
    def of(cls, block: Block, dtype: Any = np.float32) -> Self:
        """A doubt is 1 for a gap, s² / (1 + s²) for an error s, and −1 for a limit."""
        present = ~np.isnan(block.values)
        targets = np.where(present, block.values, 0).astype(dtype, copy=False)
        trust, weights = present.astype(dtype), present.astype(dtype)
        if block.errors is not None:
            noise = block.errors.astype(np.float64) ** 2
            trust /= 1 + noise
            weights /= 1 + noise / SCATTER
        if block.weights is not None:
            weights *= block.weights[:, None] / block.weights.mean()
        doubts = 1 - trust if block.limits is None else np.where(block.limits, -1, 1 - trust)
        return cls(np.hstack([targets * trust, doubts]), targets, weights, block.limits)

    def between(self, start: int, stop: int | None) -> Self:
        return self._each(lambda part: part[start:stop])

    def take(self, rows: Array) -> Self:
        # Several times faster than indexing, for rows this short.
        return self._each(lambda part: part.take(rows, axis=0))

    def hide(self, share: float, rng: np.random.Generator) -> None:
        """Turn some inputs into gaps. They are still scored, so the network learns to fill gaps."""
        count, width = self.targets.size, self.targets.shape[1]
        places = rng.integers(count, size=round(share * count))
        places += places // width * width
        inputs = self.inputs.reshape(-1)
        inputs[places], inputs[places + width] = 0, 1

    def gaps(self, outputs: Array) -> Array:
        """Output less target. Anything beyond a limit is right."""
        gaps = outputs - self.targets
        return gaps if self.limits is None else gaps * (gaps * self.limits <= 0)

    def _each(self, change: Callable[[Array], Array]) -> Self:
        parts: list[Any] = [part if part is None else change(part) for part in self]
        return type(self)(*parts)


@dataclass(frozen=True)
class Network:
    widths: tuple[int, int, int]  # features, mapping units, components
    flat: Array  # all weights and biases, so that an optimiser's step is a few operations

    @classmethod
    def start(cls, widths: tuple[int, int, int], rng: np.random.Generator) -> Self:
        """Glorot's uniform weights. Doubts have no say at first."""
        size = sum((fan_in + 1) * fan_out for fan_in, fan_out in _shapes(widths))
        network = cls(widths, np.zeros(size, np.float32))
        for weights, _ in network.layers:
            weights[:] = rng.uniform(-1, 1, weights.shape) * math.sqrt(6 / sum(weights.shape))
        network.layers[0][0][widths[0] :] = 0
        return network

    @cached_property
    def layers(self) -> list[tuple[Array, Array]]:
        """Each layer's weights (in, out) and biases, as views of `flat`."""
        shapes = _shapes(self.widths)
        parts = np.split(self.flat, np.cumsum([(rows + 1) * out for rows, out in shapes])[:-1])
        tables = [part.reshape(-1, out) for part, (_, out) in zip(parts, shapes, strict=True)]
        return [(table[:-1], table[-1]) for table in tables]

    def copy(self, dtype: Any = np.float32) -> Self:
        return type(self)(self.widths, self.flat.astype(dtype))

    def encode(self, inputs: Array) -> Array:
        return self._through(1, self._through(0, inputs))

    def decode(self, codes: Array) -> Array:
        return self._through(3, self._through(2, codes))

    def loss(self, batch: Batch) -> float:
        """The weighted mean of the squared gaps."""
        squares = batch.weights * batch.gaps(self.decode(self.encode(batch.inputs))) ** 2
        return float(squares.sum(dtype=np.float64) / batch.weights.sum(dtype=np.float64))

    def differentiate(self, batch: Batch, gradient: "Network") -> None:
        """Write the gradient of half the weighted sum of the squared gaps."""
        signals = [batch.inputs]
        for layer in range(4):
            signals.append(self._through(layer, signals[-1]))
        blame = batch.gaps(signals.pop())
        blame *= batch.weights
        ones = np.ones(len(blame), blame.dtype)
        for layer in reversed(range(4)):
            signal, (weights, biases) = signals[layer], gradient.layers[layer]
            np.dot(signal.T, blame, out=weights)
            np.dot(ones, blame, out=biases)
            if layer:
                blame = blame @ self.layers[layer][0].T
            if layer % 2:
                signal *= signal
                blame *= np.subtract(1, signal, out=signal)

    def recoded(self, centre: Array, rotation: Array) -> Self:
        """The same outputs, from the codes `(old − centre) @ rotation`."""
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
        self._mean += FORGETTING * (gradient - self._mean)
        # The floor also keeps the squares of idle weights clear of slow subnormal numbers.
        self._square += SLOW_FORGETTING * (gradient * gradient + ADAM_FLOOR - self._square)
        warmth = math.sqrt(1 - (1 - SLOW_FORGETTING) ** self._n_steps)
        size = rate * warmth / (1 - (1 - FORGETTING) ** self._n_steps)
        flat -= size * self._mean / np.sqrt(self._square)


def _shapes(widths: tuple[int, int, int]) -> list[tuple[int, int]]:
    features, units, components = widths
    return [(2 * features, units), (units, components), (components, units), (units, features)]
