"""One surface for each class, or a committee of them (Staiano et al. 2004)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_choice, check_count, check_number
from armillary.models.classifiers.classifier import Classifier
from armillary.models.geometry import Floats

MAX_MEMBERS = 100


@dataclass(kw_only=True, eq=False, repr=False)
class PPSClassifier(Classifier):
    """One spherical PPS for each class. It takes the settings of `Classifier`, and these.

    Parameters
    ----------
    rule : "posterior" chooses the most probable class. "manifold" chooses the class with the
        nearest node, whatever the priors.
    alpha : as for a PPS. By default 1.5, or less if there are few features.
    """

    rule: str = "posterior"
    alpha: float | None = None

    def check_settings(self) -> None:
        super().check_settings()
        check_choice("rule", self.rule, ("posterior", "manifold"))
        check_number("alpha", self.alpha)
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


@dataclass(kw_only=True, eq=False, repr=False)
class PPSCommittee(Classifier):
    """Several PPS for each class, whose densities are mixed. It takes `Classifier`'s settings too.

    Parameters
    ----------
    method : with "bagging" each member learns from a bootstrap sample, and all count alike. With
        "stacking" each learns from all rows, and counts as its held-out densities merit.
    n_members : how many for each class.
    alphas : the first and the last member's alpha. By default 1 and 2, or less for few features.

    Attributes
    ----------
    shares_ : (class, member) weights of the members.
    """

    method: str = "bagging"
    n_members: int = 10
    alphas: tuple[float, float] | None = None

    @property
    def shares_(self) -> Floats:
        return self.parameters_.ensemble.shares

    def check_settings(self) -> None:
        super().check_settings()
        check_choice("method", self.method, ("bagging", "stacking"))
        check_count("n_members", self.n_members, 1)
        if self.n_members > MAX_MEMBERS:
            raise ArmillaryError(f"n_members is {self.n_members}. The most is {MAX_MEMBERS}.")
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
