"""What held-out rows tell a regressor: how to calibrate its distributions, and their quality."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import erf
from sklearn.metrics import r2_score

from armillary.kernels.distributions import Distributions
from armillary.models.classifiers.ensemble import SIGMAS_PER_DEVIATION
from armillary.models.classifiers.trainer import FALSE_ALARMS, MIN_REACH
from armillary.stats.moments import Floats

LEVELS = {"68": 0.68, "95": 0.95}
MAX_STRETCH, BISECTIONS = 8.0, 10
SHORTFALL = 0.015  # the most coverage that one interval may lose for the sake of the other
SMOOTHING = 4.0  # in units of the scatter
REDSHIFT_OUTLIER, OUTLIER_SIGMAS = 0.15, 3.0
MAX_CALIBRATION_ROWS = 20_000
REDSHIFT_NAME = re.compile(r"\w*redshift\w*|z|z_?(spec|phot|true|best)\w*|(spec|photo?|true)_?z")


class HeldOut(NamedTuple):
    """Shuffled training rows, with their results from the folds that did not see them."""

    found: Distributions
    misfit: Any
    targets: Floats
    weights: Floats

    def at(self, rows: Any) -> "HeldOut":
        found = Distributions(*(part[:, rows] for part in self.found))
        return HeldOut(found, self.misfit[rows], self.targets[rows], self.weights[rows])

    def mean(self, values: Any) -> float:
        return float(np.average(values, weights=self.weights))

    def quantile(self, values: Any, level: float = 0.5) -> float:
        return float(np.quantile(values, level, weights=self.weights, method="inverted_cdf"))

    def scatter(self, residuals: Any) -> float:
        """Return the normalised median absolute deviation."""
        return SIGMAS_PER_DEVIATION * self.quantile(abs(residuals - self.quantile(residuals)))

    def coverage(self, stretch: float = 1.0) -> list[float]:
        """Return the share of the targets inside each central interval."""
        pit = self.found._replace(widths=self.found.widths * stretch).cdf(self.targets)
        return [self.mean(abs(2 * pit - 1) <= level) for level in LEVELS.values()]


class Calibration(NamedTuple):
    stretch: float  # the factor on the widths of all components
    smoothing: float  # the width, in the scaled target, within which peaks count as one
    reach: float  # the misfit beyond which a row has no support

    @classmethod
    def on(cls, rows: HeldOut) -> Self:
        """Find the stretch at which the intervals' errors of coverage, in their own σ, cancel."""
        rows, levels = rows.at(slice(MAX_CALIBRATION_ROWS)), np.array([*LEVELS.values()])
        low, high = 1 / MAX_STRETCH, MAX_STRETCH
        for _ in range(BISECTIONS):
            middle = (low * high) ** 0.5
            excess = rows.coverage(middle) - levels
            is_wide = np.sum(excess / np.sqrt(levels * (1 - levels))) > 0
            low, high = (low, middle) if is_wide and min(excess) > -SHORTFALL else (middle, high)
        smoothing = SMOOTHING * rows.scatter(rows.found.quantile(0.5) - rows.targets)
        reach = max(rows.quantile(np.nan_to_num(rows.misfit), 1 - FALSE_ALARMS), MIN_REACH)
        return cls((low * high) ** 0.5, smoothing, reach)

    def applied(self, found: Distributions) -> Distributions:
        return found._replace(widths=found.widths * self.stretch)


@dataclass(frozen=True)
class Validation:
    """A regressor's cross-validated figures. Printing it gives them in words."""

    n_rows: int
    is_redshift: bool  # then the next three are of (predicted − true) / (1 + true)
    scatter: float  # the normalised median absolute deviation of the residuals
    bias: float  # their median
    outliers: float  # the share beyond 0.15 for a redshift, and otherwise beyond 3 × `scatter`
    coverage_68: float
    coverage_95: float
    crps: float  # the mean continuous ranked probability score, in the target's units
    r2: float  # the share of the target's variance that is explained

    @classmethod
    def of(cls, rows: HeldOut, predicted: Floats, is_redshift: bool) -> Self:
        true = rows.targets
        residuals = (predicted - true) / (1 + true if is_redshift else 1)
        scatter, (inner, outer) = rows.scatter(residuals), rows.coverage()
        bound = REDSHIFT_OUTLIER if is_redshift else OUTLIER_SIGMAS * scatter
        return cls(
            n_rows=len(true),
            is_redshift=is_redshift,
            scatter=scatter,
            bias=rows.quantile(residuals),
            outliers=rows.mean(abs(residuals) > bound),
            coverage_68=inner,
            coverage_95=outer,
            crps=rows.mean(crps(rows.found, true)),
            r2=float(r2_score(true, predicted, sample_weight=rows.weights)),
        )

    def outlier_distance(self, true: Any) -> Any:
        """Return how far from these true values a prediction becomes an outlier."""
        return REDSHIFT_OUTLIER * (1 + true) if self.is_redshift else OUTLIER_SIGMAS * self.scatter

    def facts(self) -> dict[str, str]:
        of = "Δz / (1 + z)" if self.is_redshift else "predicted − true"
        bound = REDSHIFT_OUTLIER if self.is_redshift else f"{OUTLIER_SIGMAS:g} × the scatter"
        return {
            "Scatter": f"{self.scatter:.3g} (σ_NMAD of {of})",
            "Bias": f"{self.bias:+.2g} (its median)",
            "Outliers": f"{self.outliers:.1%} beyond {bound}",
            "Coverage": f"{self.coverage_68:.1%} in the 68% interval, "
            f"{self.coverage_95:.1%} in the 95% interval",
            "CRPS": f"{self.crps:.3g}",
        } | ({} if self.is_redshift else {"R²": f"{self.r2:.3f}"})

    def __str__(self) -> str:
        return "\n".join(f"{name:<10}{words}" for name, words in self.facts().items())


def looks_like_redshift(name: Any, values: Floats) -> bool:
    """A column named z may also be a band or a coordinate, so its values must fit too."""
    is_named = REDSHIFT_NAME.fullmatch(str(name).lower())
    return bool(is_named and values.min() > -0.1 and np.median(values) < 10)


def crps(found: Distributions, targets: Floats) -> Floats:
    """Return each row's E|X − y| − E|X − X′| / 2, in the closed form of Grimit et al. (2006)."""
    weights, means, widths = found
    pairs = _mean_distance(means - means[:, None], np.hypot(widths, widths[:, None]))
    from_target = (weights * _mean_distance(means - targets, widths)).sum(0)
    return from_target - (weights * weights[:, None] * pairs).sum((0, 1)) / 2


def _mean_distance(mean: Any, width: Any) -> Any:
    """Return E|X| for a Gaussian X."""
    z = mean.astype(np.float64) / width
    return mean * erf(z / np.sqrt(2)) + width * np.sqrt(2 / np.pi) * np.exp(-z * z / 2)
