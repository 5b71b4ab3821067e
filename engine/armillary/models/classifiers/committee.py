"""The public classifiers: one surface for each class, or a committee of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_number
from armillary.models.classifiers.classifier import Classifier
from armillary.options.classifiers import CommitteeOptions, PPSClassifierOptions
from armillary.stats.moments import Floats


@takes(PPSClassifierOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class PPSClassifier(Classifier):
    """A classifier that models each class with one spherical probabilistic principal surface.

    It gives class probabilities for rows with missing values, errors and limits, and flags rows
    that are unlike any class.

    Attributes
    ----------
    classes_ : array of shape (n_classes,)
        The labels, sorted.
    priors_ : array of shape (n_classes,)
        Their prior probabilities.
    confusion_ : DataFrame or None
        With `folds`, the cross-validated counts, with a row for each true class.
    map_ : PPS
        A map of all labelled rows, whose coordinates `transform` and `project` return.

    References
    ----------
    Chang & Ghosh (2001). A unified model for probabilistic principal surfaces. IEEE Transactions on
    Pattern Analysis and Machine Intelligence 23, 22.

    Examples
    --------
    >>> import armillary as arm
    >>> from sklearn.datasets import make_blobs
    >>> X, y = make_blobs(300, n_features=5, centers=3, random_state=0)
    >>> classifier = arm.PPSClassifier(n_nodes=16, max_iter=5).fit(X[:200], y[:200])
    >>> classifier.score(X[200:], y[200:]) > 0.95
    True
    """

    rule: str = PPSClassifierOptions.rule
    alpha: float | None = PPSClassifierOptions.alpha

    def check_settings(self) -> None:
        super().check_settings()
        if self.rule == "manifold" and self.priors is not None:
            raise ArmillaryError("The rule 'manifold' uses only distances. Leave out the priors.")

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
    """A classifier that models each class with a mixture of several principal surfaces.

    It is like `PPSClassifier`, but the members of a class differ in `alpha`, and are combined by
    bagging or stacking.

    Attributes
    ----------
    classes_ : array of shape (n_classes,)
        The labels, sorted.
    priors_ : array of shape (n_classes,)
        Their prior probabilities.
    confusion_ : DataFrame or None
        With `folds`, the cross-validated counts, with a row for each true class.
    map_ : PPS
        A map of all labelled rows, whose coordinates `transform` and `project` return.
    shares_ : array of shape (n_classes, n_members)
        The weight of each member in its class.

    References
    ----------
    Staiano et al. (2004) introduced committees of spherical PPS.

    Smyth & Wolpert (1999). Linearly combining density estimators via stacking. Machine Learning 36,
    59.

    Examples
    --------
    >>> import armillary as arm
    >>> from sklearn.datasets import make_blobs
    >>> X, y = make_blobs(300, n_features=5, centers=3, random_state=0)
    >>> committee = arm.PPSCommittee(n_members=2, n_nodes=16, max_iter=5).fit(X, y)
    >>> committee.predict_proba(X).shape
    (300, 3)
    """

    method: str = CommitteeOptions.method
    n_members: int | None = CommitteeOptions.n_members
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
        widest = max(_widest_alpha(n_features), min(3, 0.4 * n_features) * self._is_dense)
        first, last = (1, widest) if self.alphas is None else self.alphas
        alphas = np.linspace(first, last, self.n_members or (5 if self._is_dense else 10))
        return _checked(alphas.tolist(), n_features), self.method


def _widest_alpha(n_features: int) -> float:
    """Return the largest default alpha. With two features or fewer, the noise is isotropic."""
    return min(2, 0.45 * n_features) if n_features > 2 else 1.0


def _checked(alphas: list[float], n_features: int) -> list[float]:
    if wrong := [a for a in alphas if a != 1 and (n_features < 3 or a >= n_features / 2)]:
        raise ArmillaryError(
            f"alpha is {wrong[-1]:g}. It must be below half the number of features, {n_features}; "
            "with fewer than 3 features it must be 1."
        )
    return alphas
