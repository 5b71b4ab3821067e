"""The kernels' inputs and outputs: nodes with their noise, sums over rows, and projected rows."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from operator import is_not
from threading import Lock
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from array_api_compat import device
from numpy.typing import NDArray

from armillary.kernels.node_layout import Codes, Patches, Tiles, arrange, arrange_tiles, encode

Floats = NDArray[np.float64]
Tables = TypeVar("Tables")

MIN_VARIANCE = 1e-6  # of scaled data; a map that fits exactly would otherwise reach 0
_uploading = Lock()


@dataclass(frozen=True)
class Mixture:
    """Equally likely Gaussians, one about each node.

    A value with error s varies about its node by `variance + error_gain·s²`. With `tangents`, the
    first term is stretched by `alpha` along them and by `across` elsewhere, which keeps its trace.
    A limit counts by the probability of lying beyond it, always under the unstretched variance.

    The *energy* of a row at a node is −2 log p(row | node), less a constant of the row.
    """

    nodes: Floats  # (node, feature)
    variance: Floats  # (feature,); all equal if there are tangents
    error_gain: float = 1.0
    tangents: Floats | None = None  # (node, 2, feature), orthonormal
    alpha: float = 1.0

    @property
    def across(self) -> float:
        n_features = self.nodes.shape[1]
        return 1.0 if self.tangents is None else (n_features - 2 * self.alpha) / (n_features - 2)

    @property
    def excess(self) -> float:
        """The variance along a tangent, less that across it."""
        return (self.alpha - self.across) * float(self.variance[0])

    @cached_property
    def patches(self) -> Patches:
        return arrange(self.nodes, self.variance, self.tangents)

    @cached_property
    def tiles(self) -> Tiles:
        return arrange_tiles(self.nodes)

    @cached_property
    def codes(self) -> Codes:
        return encode(self.tiles)

    @cached_property
    def unstretched(self) -> Self:
        """The same nodes with round noise."""
        return replace(self, tangents=None, alpha=1.0)

    def uploaded(self, upload: Callable[..., Tables], like: Any, *extras: Any) -> Tables:
        """Return `upload(self, like, *extras)`, which runs once for the device of the array `like`.

        It runs again if the `extras` are other objects than the last time.
        """
        key = upload, type(like), str(device(like))  # CuPy's devices cannot be hashed
        with _uploading:
            held = self.__dict__.setdefault("_uploads", {})
            if key not in held or any(map(is_not, held[key][1], extras)):
                held[key] = upload(self, like, *extras), extras
            return held[key][0]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached layouts, which depend on this processor or lie on its GPU."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, slots=True)
class Sums:
    """The sufficient statistics of an update. They can be added, and multiplied by a number.

    R is a row's weight times its responsibility. p = variance / (variance + error_gain·s²) is a
    value's relative precision, and 0 if it is missing. A limit enters by its expected t and t².
    The `fine` sums estimate the variance: under soft assignment they weigh by q = p², and leave
    out the errors' share of t²; otherwise q = p.
    """

    hits: Floats  # (node,) Σ R
    weight: Floats  # (node, feature) Σ R p; (node, 1) if all features share it
    total: Floats  # (node, feature) Σ R p t
    fine_weight: Floats  # Σ R q
    fine_total: Floats  # Σ R q t
    fine_square: Floats  # (feature,) Σ R q t²
    n_values: float  # the weight of all values that are not missing
    objective: float  # Σ w log p(row) if soft; Σ w × the winner's energy if hard

    def __add__(self, other: Self) -> Self:
        # The fine sums are often the plain ones themselves, which are then added only once.
        pairs = list(zip(self.terms(), other.terms(), strict=True))
        distinct = {(id(a), id(b)): (a, b) for a, b in pairs}
        totals = {key: a + b for key, (a, b) in distinct.items()}
        return type(self)(*(totals[id(a), id(b)] for a, b in pairs))

    def __mul__(self, factor: float) -> Self:
        return type(self)(*(term * factor for term in self.terms()))

    def terms(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)]

    def residual(self, nodes: Floats) -> Floats:
        """Σ R q (t − y)² for each feature."""
        squares = np.einsum("kd,kd->d", self.fine_weight * nodes, nodes)
        return self.fine_square + squares - 2 * np.einsum("kd,kd->d", self.fine_total, nodes)


class Nearest(NamedTuple):
    """Each row's two nodes of least energy; −1 and NaN for a row without values."""

    node: Any
    runner_up: Any
    distance: Any  # see `Posterior`


class Posterior(NamedTuple):
    """Each row's responsibilities, summarised; −1 and NaN for a row without values."""

    node: Any  # the mode
    # From that node: √(D Σ P (t − y)² / Σ P), with precisions P. It is Euclidean for complete
    # rows with equal errors. A limit counts as far as the node lies on its wrong side.
    distance: Any
    log_density: Any
    entropy: Any
    mean: Any  # (row, column) of a table with one line per node
    expected: Any  # (row, feature) if asked for: the posterior means of missing values and limits
