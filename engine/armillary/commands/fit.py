"""The `fit` commands, one for each estimator."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import armillary
from armillary.commands.base import Writer, argument
from armillary.commands.text import as_records, as_text
from armillary.errors import OptionError, printable
from armillary.options import models, parsers
from armillary.options.base import COUNTS, MODEL, RUNNING, TRAINING, option
from armillary.options.data import CountOptions, FeatureSettings, TableOptions

if TYPE_CHECKING:
    import xarray as xr


class Fit(Writer, shares=[TableOptions]):
    """Fits the public estimator named `estimator`. A subclass shares that estimator's options."""

    estimator: ClassVar[str]

    catalogue: str = argument("The rows to fit: a catalogue store or a table file.")
    dry_run: bool = option(
        "Only print the features that the fit would use, with their counts.",
        False,
        role="execution",
        heading=RUNNING,
    )

    @property
    def only_prints(self) -> bool:
        return self.dry_run

    def check(self) -> None:
        super().check()
        self.unfitted().check_settings()

    def act(self) -> str:
        catalogue = self.open(self.catalogue)
        return self.unfitted().describe(catalogue) if self.dry_run else self.train(catalogue)

    def train(self, catalogue: "xr.Dataset") -> str:
        """Fit, write the output, and return the text to print."""
        from armillary.estimators.checkpoint import checkpoints_for
        from armillary.store.stores import write_store

        with checkpoints_for(self.output) as checkpoint:
            model = self.fitted(catalogue, checkpoint)
            outcome = self.outcome(model, f", and saved them in {self.output}")
            write_store(model.to_dataset(), self.output, kind="model", **self.writing)
        return outcome

    def outcome(self, model: Any, ending: str = "") -> str:
        """The closing lines: what was fitted, and for a map how good it is.

        This measures a map on held-out rows. Call it first, so that the saved model has the figure.
        """
        steps = f" in {model.n_iter_:,} iterations" if model.n_iter_ > 1 else ""
        line = f"Fitted {self.parts(model)} to {len(model.features_):,} features{steps}{ending}"
        quality = str(getattr(model, "quality_", None) or "")
        return "\n".join([line, *map(printable, quality.splitlines())])

    def unfitted(self) -> Any:
        estimator = getattr(armillary, self.estimator)
        return estimator(**self.keywords(estimator.option_group))

    def fitted(self, catalogue: "xr.Dataset", checkpoint: Path | None) -> Any:
        return self.unfitted().fit(catalogue, checkpoint=checkpoint)

    def parts(self, model: Any) -> str:
        """What was fitted, for the closing line."""
        return f"{len(model.get_feature_names_out()):,} components"


class FitMap(Fit, shares=[CountOptions]):
    reduce: int | None = option(
        "First reduce the features to this many principal components, which are saved with the "
        "map. The other options in this section need it.",
        least=2,
        heading=COUNTS,
    )

    compare_nodes: str | None = option(
        "Save nothing, but fit maps with these numbers of nodes to a sample, and print how well "
        "each does on held-out rows.",
        metavar="N,N,...",
        parse=parsers.counts,
        heading=MODEL,
    )

    @property
    def only_prints(self) -> bool:
        return self.dry_run or bool(self.compare_nodes)

    def train(self, catalogue: "xr.Dataset") -> str:
        if not self.compare_nodes:
            return super().train(catalogue)
        table = self.unfitted().compare_sizes(catalogue, parsers.counts(self.compare_nodes))
        verdict = (
            f"On held-out rows, {table.nodes[table.neighbors_kept.idxmax()]:,} nodes keep the most "
            f"neighbours, and {table.nodes[table.median_score.idxmax()]:,} have the best score."
        )
        return f"{as_text({'sizes': as_records(table.round(3))}).lstrip()}\n\n{verdict}"

    def check(self) -> None:
        clashes = self.given().keys() & {"grid", "nodes", "start_from", "codebook"}
        if self.compare_nodes and clashes:
            raise OptionError(min(clashes), "sets the size, so it cannot go with --compare-nodes.")
        if (counting := self.keywords(CountOptions)) and not self.reduce:
            raise OptionError(next(iter(counting)), "prepares counts for --reduce. Add --reduce.")
        if self.reduce and self.given().keys() & {"start_from", "codebook"}:
            raise OptionError("reduce", "finds new components, so the map must be new too.")
        super().check()

    def unfitted(self) -> Any:
        if not self.reduce:
            return super().unfitted()
        estimator = getattr(armillary, self.estimator)
        # The PCA reads the data, so it takes the feature options and the scaling.
        reading = self.keywords(FeatureSettings) | ({"scale": self.scale} if self.scale else {})
        own = {k: v for k, v in self.keywords(estimator.option_group).items() if k not in reading}
        reading |= self.keywords(CountOptions)
        reduction = armillary.PCA(n_components=self.reduce, random_state=self.seed, **reading)
        return armillary.Reduced(reduction, estimator(**own))

    def fitted(self, catalogue: "xr.Dataset", checkpoint: Path | None) -> Any:
        if "start_from" not in self.given():
            return super().fitted(catalogue, checkpoint)
        previous = armillary.load(self.start_from)
        return self.unfitted().fit(catalogue, checkpoint=checkpoint, start_from=previous)

    def parts(self, model: Any) -> str:
        if self.reduce:
            return f"{self.reduce:,} components and {len(model.map_.hits_):,} nodes"
        return f"{len(model.hits_):,} nodes"


class FitSOM(FitMap, shares=[models.SOMOptions, models.RefitOptions]):
    """Fit a self-organising map (SOM)."""

    command, estimator = "fit som", "SOM"

    codebook: str | None = option(
        "Take the nodes from this SOM_PAK codebook, without training.",
        metavar="FILE.cod",
        role="input",
        heading=TRAINING,
    )

    def check(self) -> None:
        super().check()
        if self.codebook and self.start_from:
            raise OptionError("codebook", "is taken as it is. Refit it in a second step.")

    def fitted(self, catalogue: "xr.Dataset", checkpoint: Path | None) -> Any:
        if self.codebook:
            settings = self.keywords(models.SOMOptions)
            return armillary.SOM.from_codebook(self.codebook, catalogue, **settings)
        return super().fitted(catalogue, checkpoint)


class FitGTM(FitMap, shares=[models.GTMOptions, models.RefitOptions]):
    """Fit a generative topographic map (GTM) on a plane."""

    command, estimator = "fit gtm", "GTM"


class FitPPS(FitMap, shares=[models.PPSOptions, models.RefitOptions]):
    """Fit a probabilistic principal surface (PPS) on a sphere or plane."""

    command, estimator = "fit pps", "PPS"


class FitEmbedding(FitMap, shares=[models.EmbeddingOptions]):
    """Fit a neighbour embedding, with islands as in UMAP."""

    command, estimator = "fit embedding", "NeighborEmbedding"


class FitPCA(Fit, shares=[models.PCAOptions]):
    """Find the principal components (PCA). A sparse matrix stays sparse."""

    command, estimator = "fit pca", "PCA"

    def parts(self, model: Any) -> str:
        share = model.explained_variance_ratio_.sum()
        return f"{super().parts(model)} ({share:.1%} of the variance)"


class FitPPCA(FitPCA, shares=[models.PPCAOptions]):
    """Fit probabilistic PCA, by default to standardised features."""

    command, estimator = "fit ppca", "PPCA"


class FitMixture(Fit, shares=[models.MixtureOptions]):
    """Fit a mixture of probabilistic PCAs.

    Each cluster of rows gets a flat subspace, with axes of its own.
    """

    command, estimator = "fit mppca", "MixturePPCA"

    def parts(self, model: Any) -> str:
        return f"{model.n_subspaces:,} subspaces of {super().parts(model)}"


class FitIsomap(Fit, shares=[models.IsomapOptions]):
    """Embed rows by their distances along a graph of neighbours."""

    command, estimator = "fit isomap", "Isomap"


class FitAutoencoder(Fit, shares=[models.AutoencoderOptions]):
    """Train a five-layer autoencoder, whose bottleneck is the map."""

    command, estimator = "fit autoencoder", "Autoencoder"


class FitHierarchy(Fit, shares=[models.HierarchyOptions]):
    """Fit a tree of maps.

    Each child map shows one part of its parent in more detail.
    """

    command, estimator = "fit hierarchy", "Hierarchy"

    def parts(self, model: Any) -> str:
        return f"{len(model.maps_)} maps ({', '.join(model.maps_)})"
