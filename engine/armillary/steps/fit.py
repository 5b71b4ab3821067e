"""`fit`: the options of every model, and then those of each."""

import re
import shutil
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import armillary
from armillary.steps.groups import ReadsMeasurements, ReadsTables
from armillary.steps.step import OptionError, Writer, argument, option
from armillary.steps.text import as_text


@dataclass(frozen=True, kw_only=True)
class Fit(ReadsMeasurements, ReadsTables, Writer):
    catalogue: str = argument("A catalogue store or a table file.")

    features: list[str] | None = option(
        "A column, a glob or an expression. By default, those that the store records.", metavar="X"
    )
    exclude: list[str] | None = option("Drop these from the features.", metavar="COLUMNS")
    transform: list[str] | None = option(
        "asinh, log, log1p or none: 'flux_*=asinh'.", metavar="[COLUMNS=]NAME"
    )
    scale: Literal["standard", "robust", "none"] | None = option("How to scale the features.")
    weights: str | None = option("The rows' weights.", metavar="COLUMN")
    where: str | None = option("Train only on such rows: 'mag_i < 25'.", metavar="CONDITION")

    algorithm: Literal["auto", "batch", "online"] | None = option(
        "auto converges on a sample, then makes full passes; batch reads every row each time."
    )
    max_iter: int | None = option("The most iterations.", metavar="N", least=1)
    tol: float | None = option("When to stop; 0 runs all iterations.", metavar="X", least=0)
    passes: int | None = option("Full passes after the sample.", metavar="N", least=0)
    seed: int = option("With the data, it fixes the result.", 0, metavar="N", least=0)
    start_from: str | None = option(
        "Refit this model, keeping its orientation.", metavar="MODEL", role="input"
    )
    gpu: bool = option("Compute on GPUs, one for each worker.", False)
    dry_run: bool = option("Only show the features, with counts.", False, role="manner")

    @abstractmethod
    def estimator(self, **shared: Any) -> Any:
        """The unfitted model, given the keywords that all models take."""

    @property
    def only_prints(self) -> bool:
        return self.dry_run

    def check(self) -> None:
        super().check()
        self._unfitted()

    def act(self) -> str:
        estimator, catalogue = self._unfitted(), self.open(self.catalogue)
        if self.dry_run:
            return as_text(estimator.describe(catalogue))
        checkpoint = Path(f"{Path(self.output).expanduser()}.partial")
        previous = armillary.load(self.start_from) if self.start_from else None
        estimator.fit(catalogue, checkpoint=checkpoint, start_from=previous)
        estimator.save(self.output, overwrite=self.overwrite)
        shutil.rmtree(checkpoint, ignore_errors=True)
        nodes, features = estimator.nodes_.shape
        return (
            f"Fitted {nodes:,} nodes to {features:,} features in {estimator.n_iter_:,} "
            f"iterations, and saved them in {self.output}"
        )

    def _unfitted(self) -> Any:
        shared = self.keywords(
            *("features", "exclude", "scale", "weights", "where"),
            *("algorithm", "max_iter", "tol", "gpu"),
            transforms="transform",
            n_passes="passes",
            random_state="seed",
        )
        return self.estimator(**self.conventions, **shared)


@dataclass(frozen=True, kw_only=True)
class FitMap(Fit):
    grid: str | None = option("Rows by columns of nodes.", metavar="32x32")
    nodes: int | None = option("How many nodes, instead of a grid.", metavar="N", least=2)

    def shapes(self, *names: str) -> dict[str, Any]:
        """Options such as 32x32 as pairs, and lone numbers as counts."""
        shapes = {}
        for name, text in self.keywords(*names).items():
            if not (match := re.fullmatch(r"\s*(\d+)\s*(?:[xX×]\s*(\d+)\s*)?", text)):
                raise OptionError(name, f"is {text!r}. Give rows by columns, as in 32x32.")
            shapes[name] = tuple(map(int, match.groups())) if match[2] else int(match[1])
        return shapes | self.keywords(n_nodes="nodes")


@dataclass(frozen=True, kw_only=True)
class FitSOM(FitMap):
    """Fit a self-organising map."""

    command = "fit som"

    lattice: Literal["rectangular", "hexagonal"] | None = option("How the nodes are laid out.")
    toroidal: bool | None = option("Join opposite edges.")
    sigma_start: float | None = option("The first neighbourhood radius, in nodes.", metavar="X")
    sigma_end: float | None = option("The last neighbourhood radius, in nodes.", metavar="X")
    codebook: str | None = option(
        "Adopt this SOM_PAK codebook instead of training.", metavar="FILE.cod", role="input"
    )

    def estimator(self, **shared: Any) -> Any:
        own = self.keywords("lattice", "toroidal", "sigma_start", "sigma_end")
        return armillary.SOM(**shared, **own, **self.shapes("grid"))


@dataclass(frozen=True, kw_only=True)
class FitManifold(FitMap):
    basis: str | None = option("Basis functions: a grid, or a count on a sphere.", metavar="8x8")
    basis_width: float | None = option("Their width, in their own spacing.", metavar="X")
    regularization: float | None = option("The prior's precision.", metavar="X", least=0)

    @property
    def manifold(self) -> dict[str, Any]:
        named = self.keywords("basis_width", "regularization", "projection")
        return named | self.shapes("grid", "basis")


@dataclass(frozen=True, kw_only=True)
class FitGTM(FitManifold):
    """Fit a generative topographic map on a plane."""

    command = "fit gtm"

    projection: Literal["mean", "mode"] | None = option("Where a row is placed.")

    def estimator(self, **shared: Any) -> Any:
        return armillary.GTM(**shared, **self.manifold)


@dataclass(frozen=True, kw_only=True)
class FitPPS(FitManifold):
    """Fit a probabilistic principal surface, by default a sphere."""

    command = "fit pps"

    surface: Literal["sphere", "plane"] | None = option("The shape of the map.")
    alpha: float | None = option("Noise along the surface; 1 is a GTM.", metavar="X")
    projection: Literal["mean", "mode", "node", "triangle"] | None = option(
        "Where a row is placed."
    )

    def estimator(self, **shared: Any) -> Any:
        return armillary.PPS(**shared, **self.manifold, **self.keywords("surface", "alpha"))
