"""The commands that fit other models than one map, and `classify`."""

from dataclasses import dataclass
from os.path import realpath
from typing import Any, Literal

import armillary
from armillary.commands.base import OptionError, argument, option
from armillary.commands.fit import Fit, FitInLoop
from armillary.commands.options import ReadsCounts


@dataclass(frozen=True, kw_only=True)
class FitLinear(FitInLoop):
    components: int | None = option("How many axes; by default 2.", metavar="N", least=1)

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | self.keywords(n_components="components")


@dataclass(frozen=True, kw_only=True)
class FitPCA(FitLinear, ReadsCounts):
    """Find the principal components. A sparse matrix stays sparse."""

    command, model = "fit pca", "PCA"

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | self.counting

    def parts(self, estimator: Any) -> str:
        share = estimator.explained_variance_ratio_.sum()
        return f"{super().parts(estimator)} ({share:.1%} of the variance)"


@dataclass(frozen=True, kw_only=True)
class FitPPCA(FitPCA):
    """Fit probabilistic PCA, by default to standardised features."""

    command, model = "fit ppca", "PPCA"


@dataclass(frozen=True, kw_only=True)
class FitMixture(FitLinear):
    """Fit a mixture of probabilistic PCAs: clusters with axes of their own."""

    command, model = "fit mppca", "MixturePPCA"

    subspaces: int | None = option("How many clusters; by default 2.", metavar="N", least=1)

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | self.keywords(n_subspaces="subspaces")

    def parts(self, estimator: Any) -> str:
        return f"{estimator.n_subspaces:,} subspaces of {super().parts(estimator)}"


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


@dataclass(frozen=True, kw_only=True)
class FitHierarchy(FitInLoop):
    """Fit a tree of maps, in which each child shows one part of its parent in detail."""

    command, model = "fit hierarchy", "Hierarchy"

    kind: Literal["gtm", "pps", "ppca"] | None = option("Of the maps; by default gtm.")
    depth: int | None = option("Levels to grow, with the root; by default 2.", metavar="N", least=1)
    children: int | None = option(
        "For each map. By default, as many as held-out rows favour.", metavar="N", least=1
    )
    centres: list[str] | None = option(
        "A map, and the places on it where its children start: 'root=-0.5,0; 0.5,0'.",
        metavar="MAP=PLACES",
    )
    nodes: int | None = option("The most nodes of a map.", metavar="N")
    basis: int | None = option("The most basis functions of a map.", metavar="N")
    algorithm: Literal["auto", "batch"] | None = option(
        "auto converges on a sample, then makes full passes; batch reads every row each time."
    )

    @property
    def settings(self) -> dict[str, Any]:
        own = self.keywords("kind", "depth", "basis", n_children="children", n_nodes="nodes")
        pairs = [text.partition("=") for text in self.centres or ()]
        centres = {name.strip(): places for name, _, places in pairs}
        if len(centres) < len(pairs):
            raise OptionError("centres", "names a map twice. Join its places with ';'.")
        return super().settings | own | {"centres": centres or None}

    def parts(self, estimator: Any) -> str:
        return f"{len(estimator.maps_)} maps ({', '.join(estimator.maps_)})"


@dataclass(frozen=True, kw_only=True)
class Classify(FitInLoop):
    """Learn classes from labelled rows, cross-validate, and label every row.

    Training rows get their out-of-fold results, which agree with the printed table.
    The output holds the classifier too, so `armillary project` labels further catalogues with it.
    """

    command = "classify"

    catalogue: str = argument("A catalogue store or a table file in which rows have labels.")
    label: str = option(
        "The column or condition that gives the classes. Blank rows are only labelled.",
        "",
        metavar="COLUMN",
    )
    apply: str | None = option("Label this catalogue instead.", metavar="CATALOGUE", role="input")
    method: Literal["bagging", "stacking", "posterior", "manifold"] = option(
        "A committee of either kind; or one surface a class, and the likeliest or the nearest.",
        "bagging",
    )
    members: int | None = option("A committee's surfaces for each class.", metavar="N", least=1)
    prior: list[str] | None = option(
        "A class's share of the rows to label, 'QSO=0.01', for each class; or equal.",
        metavar="CLASS=SHARE",
    )
    folds: int = option(
        "Cross-validation folds. With 0, training rows are labelled in-sample.",
        5,
        metavar="N",
        least=0,
    )
    nodes: int | None = option("The most nodes of a surface.", metavar="N")
    basis: int | None = option("The most basis functions of a surface.", metavar="N")
    algorithm: Literal["auto", "batch"] | None = option(
        "auto converges on a sample, then makes full passes; batch reads every row each time."
    )

    @property
    def settings(self) -> dict[str, Any]:
        own = self.keywords("basis", n_nodes="nodes", n_members="members")
        return super().settings | own | {"folds": self.folds, "priors": self._priors()}

    def check(self) -> None:
        if not self.label:
            raise OptionError("label", "is missing. Name the column that holds the classes.")
        if self.members and not self._is_committee:
            raise OptionError("members", "needs a committee: --method bagging or stacking.")
        super().check()

    def act(self) -> str:
        from armillary.estimators.checkpoint import checkpoints_for
        from armillary.io.projections import write_projection
        from armillary.models.classifiers.trainer import as_text

        if self.dry_run:
            return super().act()
        catalogue = self.open(self.catalogue)
        target = self.open(self.apply) if self.apply else catalogue
        if self.apply:
            self._unfitted().check_readable(target, after=catalogue)
        model = self._unfitted()
        with checkpoints_for(self.output) as checkpoint:
            if self.apply and realpath(self.apply) != realpath(self.catalogue):
                labelled = model.fit(catalogue, self.label, checkpoint=checkpoint).project(target)
            else:
                labelled = model.fit_project(catalogue, self.label, checkpoint=checkpoint)
            write_projection(labelled, self.output, overwrite=self.overwrite)
        n_rows, n_odd = target.sizes["row"], int(armillary.open(self.output)["unlike_any"].sum())
        outcome = f"Labelled {n_rows:,} rows in {self.output}; {n_odd:,} are unlike any class"
        if model.confusion_ is None:
            return outcome
        return f"Cross-validated in {self.folds} folds:\n{as_text(model.confusion_)}\n\n{outcome}"

    @property
    def _is_committee(self) -> bool:
        return self.method in ("bagging", "stacking")

    def _unfitted(self) -> Any:
        if self._is_committee:
            return armillary.PPSCommittee(method=self.method, **self.settings)
        return armillary.PPSClassifier(rule=self.method, **self.settings)

    def _priors(self) -> Any:
        if not self.prior or self.prior == ["equal"]:
            return "equal" if self.prior else None
        try:
            pairs = (text.rsplit("=", 1) for text in self.prior)
            return {name.strip(): float(share) for name, share in pairs}
        except ValueError:
            raise OptionError("prior", "takes CLASS=SHARE, as in 'QSO=0.01', or equal.") from None
