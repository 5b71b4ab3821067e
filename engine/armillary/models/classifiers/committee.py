"""One surface for each class, or a committee of them (Staiano et al. 2004)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_number
from armillary.models.classifiers.classifier import Classifier
from armillary.models.geometry import Floats
from armillary.options.models import CommitteeOptions, PPSClassifierOptions


@takes(PPSClassifierOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class PPSClassifier(Classifier):
    """One spherical PPS for each class. It takes the settings of `Classifier`, and these."""

    rule: str = PPSClassifierOptions.rule
    alpha: float | None = PPSClassifierOptions.alpha

    def check_settings(self) -> None:
        super().check_settings()
        if self.rule == "manifold" and self.priors is not None:
            raise ArmillaryError(
                "The rule 'manifold' goes by distance alone. Leave out the priors."
            )

    def _committee(self, n_features: int) -> tuple[Sequence[float], str]:
        if self.alpha is None:
            return [(1 + _widest_alpha(n_features)) / 2], "single"
        return _checked([self.alpha], n_features), "single"

    @property
    def _rule(self) -> str:
        return self.rule


@takes(CommitteeOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class PPSCommittee(Classifier):
    """Several PPS for each class, whose densities are mixed. It takes `Classifier`'s settings too.

    Attributes
    ----------
    shares_ : (class, member) weights of the members.
    """

    method: str = CommitteeOptions.method
    n_members: int = CommitteeOptions.n_members
    alphas: tuple[float, float] | None = CommitteeOptions.alphas

    @property
    def shares_(self) -> Floats:
        return self.parameters_.ensemble.shares

    def check_settings(self) -> None:
        super().check_settings()
        if self.alphas is not None:
            if np.shape(self.alphas) != (2,):
                raise ArmillaryError(f"alphas is {self.alphas!r}. Give the first and the last.")
            for alpha in self.alphas:
                check_number("alpha", alpha)

    def _committee(self, n_features: int) -> tuple[Sequence[float], str]:
        first, last = (1, _widest_alpha(n_features)) if self.alphas is None else self.alphas
        return _checked(np.linspace(first, last, self.n_members).tolist(), n_features), self.method


def _widest_alpha(n_features: int) -> float:
    """With two features or fewer, nothing lies across a surface, and the noise is round."""
    return min(2, 0.45 * n_features) if n_features > 2 else 1.0


def _checked(alphas: list[float], n_features: int) -> list[float]:
    if wrong := [a for a in alphas if a != 1 and (n_features < 3 or a >= n_features / 2)]:
        raise ArmillaryError(
            f"alpha is {wrong[-1]:g}. It must be below half the number of features, {n_features}; "
            "with fewer than 3 features it must be 1."
        )
    return alphas
