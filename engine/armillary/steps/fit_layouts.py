"""`fit isomap` and `fit autoencoder`, which train on a sample."""

from dataclasses import dataclass
from typing import Any, Literal

from armillary.steps.fit import Fit
from armillary.steps.step import option


@dataclass(frozen=True, kw_only=True)
class FitIsomap(Fit):
    """Unroll the data by its distances along a graph of neighbours."""

    command, model = "fit isomap", "Isomap"

    components: int | None = option("How many axes; by default 2.", metavar="N", least=1)
    neighbors: int | None = option("Join each row to so many; by default 10.", metavar="K", least=1)
    radius: float | None = option("Join each row to all within this distance instead.", metavar="X")
    compare: list[float] | None = option(
        "Also find the residual variance with this other neighbourhood.", metavar="X"
    )
    metric: Literal["euclidean", "precomputed"] | None = option(
        "precomputed: the features are a square matrix of distances."
    )
    anchors: int | None = option("The most rows in the graph.", metavar="N", least=2)
    landmarks: int | None = option("Paths start from so many of those.", metavar="N", least=2)
    bridge: bool | None = option("Join a disconnected graph by its shortest links.")

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | self.keywords(
            *("radius", "compare", "metric", "bridge"),
            n_components="components",
            n_neighbors="neighbors",
            n_anchors="anchors",
            n_landmarks="landmarks",
        )


@dataclass(frozen=True, kw_only=True)
class FitAutoencoder(Fit):
    """Train a five-layer auto-associative network, whose bottleneck is the map."""

    command, model = "fit autoencoder", "Autoencoder"

    components: int | None = option("The bottleneck's width; by default 2.", metavar="N", least=1)
    hidden: int | None = option("The width of each tanh layer.", metavar="N", least=1)
    max_iter: int | None = option("The most rounds of 100 batches.", metavar="N", least=1)
    batch_size: int | None = option("The rows in a batch.", metavar="N", least=1)
    learning_rate: float | None = option("Adam's first.", metavar="X")
    dropout: float | None = option("The share of inputs hidden in training.", metavar="X")
    starts: int | None = option("Random starts to try.", metavar="N", least=1)

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | self.keywords(
            *("max_iter", "batch_size", "learning_rate", "dropout"),
            n_components="components",
            n_hidden="hidden",
            n_init="starts",
        )
