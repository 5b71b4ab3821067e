"""`fit`: the options of every model, and then those of each."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import armillary
from armillary.commands.base import OptionError, Writer, argument, option
from armillary.commands.options import (
    ReadsCounts,
    ReadsMeasurements,
    ReadsTables,
    UsesGpus,
    condition,
    rules,
)

if TYPE_CHECKING:
    import xarray as xr

COUNT = r"\d{1,9}"


@dataclass(frozen=True, kw_only=True)
class Fit(ReadsMeasurements, ReadsTables, Writer):
    catalogue: str = argument("A catalogue store or a table file.")

    features: list[str] | None = option(
        "A column, a glob or an expression. By default, those that the store records.", metavar="X"
    )
    exclude: list[str] | None = option("Drop these from the features.", metavar="COLUMNS")
    transform: list[str] | None = rules(
        "asinh, log, log1p or none: 'flux_*=asinh'.", "[COLUMNS=]NAME"
    )
    scale: Literal["standard", "robust", "none"] | None = option("How to scale the features.")
    weights: str | None = option("The rows' weights.", metavar="COLUMN")
    where: str | None = condition("Train only on such rows: 'mag_i < 25'.")

    seed: int = option("With the data, it fixes the result.", 0, metavar="N", least=0)
    dry_run: bool = option("Only show the features, with counts.", False, role="manner")

    model: ClassVar[str]  # the estimator's public name

    @property
    def settings(self) -> dict[str, Any]:
        """The estimator's keywords."""
        return self.conventions | self.keywords(
            *("features", "exclude", "scale", "weights", "where"),
            transforms="transform",
            random_state="seed",
        )

    @property
    def only_prints(self) -> bool:
        return self.dry_run

    def check(self) -> None:
        super().check()
        self._unfitted().check_settings()

    def act(self) -> str:
        from armillary.estimators.checkpoint import checkpoints_for

        catalogue = self.open(self.catalogue)
        if self.dry_run:
            return self._unfitted().describe(catalogue)
        with checkpoints_for(self.output) as checkpoint:
            estimator = self.fitted(catalogue, checkpoint)
            estimator.save(self.output, overwrite=self.overwrite)
        steps = f" in {estimator.n_iter_:,} iterations" if estimator.n_iter_ > 1 else ""
        return (
            f"Fitted {self.parts(estimator)} to {len(estimator.features_):,} features{steps}, "
            f"and saved them in {self.output}"
        )

    def parts(self, estimator: Any) -> str:
        """What was fitted, for the closing line."""
        return f"{len(estimator.get_feature_names_out()):,} components"

    def fitted(self, catalogue: "xr.Dataset", checkpoint: Path) -> Any:
        return self._unfitted().fit(catalogue, checkpoint=checkpoint)

    def _unfitted(self) -> Any:
        return getattr(armillary, self.model)(**self.settings)


@dataclass(frozen=True, kw_only=True)
class FitInLoop(Fit):
    algorithm: Literal["auto", "batch", "online"] | None = option(
        "auto converges on a sample, then makes full passes; batch reads every row each time."
    )
    max_iter: int | None = option("The most iterations.", metavar="N", least=1)
    tol: float | None = option("When to stop; 0 runs all iterations.", metavar="X", least=0)
    passes: int | None = option("Full passes after the sample.", metavar="N", least=0)

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | self.keywords("algorithm", "max_iter", "tol", n_passes="passes")


@dataclass(frozen=True, kw_only=True)
class FitMap(FitInLoop, ReadsCounts, UsesGpus):
    start_from: str | None = option(
        "Refit this model, keeping its orientation.", metavar="MODEL", role="input"
    )
    grid: str | None = option("Rows by columns of nodes.", metavar="32x32")
    nodes: int | None = option("How many nodes, instead of a grid.", metavar="N", least=2)
    reduce: int | None = option(
        "Map so many principal components, and save them with the map.", metavar="N", least=2
    )

    @property
    def settings(self) -> dict[str, Any]:
        grid = {"grid": _shape("grid", self.grid)} if self.grid else {}
        return super().settings | grid | self.keywords("projection", "gpu", n_nodes="nodes")

    def check(self) -> None:
        if self.counting and not self.reduce:
            raise OptionError(next(iter(self.counting)), "prepares counts for --reduce. Add that.")
        if self.reduce and (self.start_from or getattr(self, "codebook", None)):
            raise OptionError("reduce", "finds new components, so the map must be new too.")
        super().check()

    def parts(self, estimator: Any) -> str:
        if self.reduce:
            return f"{self.reduce:,} components and {len(estimator.map_.hits_):,} nodes"
        return f"{len(estimator.hits_):,} nodes"

    def fitted(self, catalogue: "xr.Dataset", checkpoint: Path) -> Any:
        if not self.start_from:
            return super().fitted(catalogue, checkpoint)
        previous = armillary.load(self.start_from)
        return self._unfitted().fit(catalogue, checkpoint=checkpoint, start_from=previous)

    def _unfitted(self) -> Any:
        if not self.reduce:
            return super()._unfitted()
        from armillary.features import FeatureOptions

        settings, names = self.settings, ["scale", *(one.name for one in fields(FeatureOptions))]
        reading = {name: settings.pop(name) for name in names if name in settings} | self.counting
        reduction = armillary.PCA(n_components=self.reduce, random_state=self.seed, **reading)
        return armillary.Reduced(reduction, getattr(armillary, self.model)(**settings))


@dataclass(frozen=True, kw_only=True)
class FitSOM(FitMap):
    """Fit a self-organising map."""

    command, model = "fit som", "SOM"

    lattice: Literal["rectangular", "hexagonal"] | None = option("How the nodes are laid out.")
    toroidal: bool | None = option("Join opposite edges.")
    sigma_start: float | None = option("The first neighbourhood radius, in nodes.", metavar="X")
    sigma_end: float | None = option("The last neighbourhood radius, in nodes.", metavar="X")
    projection: Literal["node", "triangle"] | None = option("Place rows at or between nodes.")
    codebook: str | None = option(
        "Adopt this SOM_PAK codebook instead of training.", metavar="FILE.cod", role="input"
    )

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | self.keywords("lattice", "toroidal", "sigma_start", "sigma_end")

    def check(self) -> None:
        super().check()
        if self.codebook and self.start_from:
            raise OptionError("codebook", "is adopted as it is. Refit it in a second step.")

    def fitted(self, catalogue: "xr.Dataset", checkpoint: Path) -> Any:
        if self.codebook:
            return armillary.SOM.from_codebook(self.codebook, catalogue, **self.settings)
        return super().fitted(catalogue, checkpoint)


@dataclass(frozen=True, kw_only=True)
class FitManifold(FitMap):
    basis: str | None = option("Basis functions: a grid, or a count on a sphere.", metavar="8x8")
    basis_width: float | None = option("Their width, in their own spacing.", metavar="X")
    regularization: float | None = option("The prior's precision.", metavar="X", least=0)

    @property
    def settings(self) -> dict[str, Any]:
        settings = super().settings | self.keywords("basis_width", "regularization")
        if text := self.basis:
            settings["basis"] = int(text) if re.fullmatch(COUNT, text) else _shape("basis", text)
        return settings


@dataclass(frozen=True, kw_only=True)
class FitGTM(FitManifold):
    """Fit a generative topographic map on a plane."""

    command, model = "fit gtm", "GTM"

    projection: Literal["mean", "mode"] | None = option("Where a row is placed.")


@dataclass(frozen=True, kw_only=True)
class FitPPS(FitManifold):
    """Fit a probabilistic principal surface, by default a sphere."""

    command, model = "fit pps", "PPS"

    surface: Literal["sphere", "plane"] | None = option("The shape of the map.")
    alpha: float | None = option("Noise along the surface; 1 is a GTM.", metavar="X")
    projection: Literal["mean", "mode", "node", "triangle"] | None = option(
        "Where a row is placed."
    )

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | self.keywords("surface", "alpha")


def _shape(name: str, text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(rf"\s*({COUNT})\s*[xX×,]\s*({COUNT})\s*", text)):
        raise OptionError(name, f"is {text!r}. Give rows by columns, as in 32x32.")
    return int(match[1]), int(match[2])
