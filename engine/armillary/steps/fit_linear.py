"""`fit pca`, `fit ppca` and `fit mppca`."""

from dataclasses import dataclass
from typing import Any

from armillary.steps.fit import FitInLoop
from armillary.steps.groups import ReadsCounts
from armillary.steps.step import option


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
