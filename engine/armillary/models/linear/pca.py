"""Principal component analysis, plain and probabilistic."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import xarray as xr
from scipy.sparse import issparse

from armillary.checks import takes
from armillary.estimators.base import Job, Trained
from armillary.estimators.count_data import (
    MatrixData,
    scaled_columns,
    scan_matrix,
)
from armillary.estimators.inputs import Input
from armillary.estimators.mixins import DecoderMixin
from armillary.estimators.new_data import read
from armillary.estimators.scan import has_values
from armillary.estimators.training_data import TrainingData
from armillary.features.extractor import CountPreparation
from armillary.models.linear.base import Linear
from armillary.models.linear.covariance import (
    Gaussian,
    GaussianLearner,
    is_called_for,
    refuse_if_dominated,
)
from armillary.models.linear.spectrum import (
    MAX_AXES,
    Spectrum,
    along,
    decompose,
    is_complete,
    scan_lightly,
)
from armillary.models.linear.subspaces import Subspaces, infer, sum_rows
from armillary.options.models import PCAOptions, PPCAOptions
from armillary.parallel.block import Block, weights_of
from armillary.parallel.blocks import Blocks
from armillary.stats.moments import Floats, Moments

MAX_GAUSSIAN_SAMPLE_ROWS = 20_000


class Components(NamedTuple):
    spectrum: Spectrum
    n_rows: float  # counting whole weights as repeats
    counts: CountPreparation
    kept: Any  # (feature,) whether each passed the gene filter
    gaussian: Gaussian | None = None  # imputes missing values if the features' spreads are unequal


@takes(PCAOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class PCA(DecoderMixin, Linear):
    """Principal component analysis of a dense or sparse table.

    Rows may have missing values and measurement errors, which are handled by EM. Raw counts can be
    filtered and normalised as they are read, and a sparse matrix is never made dense.

    Attributes
    ----------
    components_ : array of shape (n_components, n_features)
        The orthonormal principal axes, in the space of the scaled features.
    explained_variance_, explained_variance_ratio_ : array of shape (n_components,)
        The variance along each axis, and its share of the total.
    singular_values_ : array of shape (n_components,)
        The singular values of the centred rows, as in scikit-learn.
    mean_, loadings_, noise_variance_ : array, array, float
        μ, W and v of the density N(μ, W Wᵀ + v I).
    kept_ : array of shape (n_features,)
        Whether each feature passed `min_cells` and `variable_genes`.
    library_size_ : float or None
        The total to which each row of counts is normalised.
    log_likelihood_ : float
        The mean log-likelihood of the training rows, in scaled units.

    References
    ----------
    Tipping & Bishop (1999). Probabilistic principal component analysis. Journal of the Royal
    Statistical Society B 61, 611.

    Examples
    --------
    >>> import armillary as arm
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> pca = arm.PCA(n_components=2).fit(X)
    >>> pca.components_.shape
    (2, 5)
    >>> X[0, 0] = np.nan
    >>> bool(np.isnan(pca.impute(X)).any())
    False
    """

    # Positional too, so that PCA(3) works as in scikit-learn.
    n_components: int = field(default=PCAOptions.n_components, kw_only=False)
    scale: str = PCAOptions.scale
    tol: float = PCAOptions.tol
    normalize: bool = PCAOptions.normalize
    library_size: float | None = PCAOptions.library_size
    min_genes: int | None = PCAOptions.min_genes
    min_counts: float | None = PCAOptions.min_counts
    min_cells: int | None = PCAOptions.min_cells

    _has_one_noise: ClassVar[bool] = False  # whether imputation too assumes equal noise

    @property
    def components_(self) -> Floats:
        return self._spectrum.axes

    @property
    def explained_variance_(self) -> Floats:
        """The variance along each component. It is unbiased, as in scikit-learn."""
        n_rows, variances = self.parameters_.n_rows, self._spectrum.variances
        return self._unit**2 * n_rows / (n_rows - 1) * variances[: self._n_features_out]

    @property
    def explained_variance_ratio_(self) -> Floats:
        return self.scree()[: self._n_features_out]

    @property
    def singular_values_(self) -> Floats:
        return np.sqrt((self.parameters_.n_rows - 1) * self.explained_variance_)

    @property
    def mean_(self) -> Floats:
        return self.scaling_.restore(self._spectrum.mean)

    @property
    def loadings_(self) -> Floats:
        return self._unit * self._subspaces.loadings[0]

    @property
    def noise_variance_(self) -> float:
        return self._unit**2 * self._spectrum.noise

    @property
    def kept_(self) -> Any:
        return self.parameters_.kept

    @property
    def library_size_(self) -> float | None:
        return self.parameters_.counts.library_size

    def scree(self) -> Floats:
        """Return each component's share of the total variance.

        Returns
        -------
        array of shape (n_components,) or longer
            After an exact fit it also includes the components that were not kept.
        """
        return self._spectrum.variances / self._spectrum.total

    @property
    def _spectrum(self) -> Spectrum:
        return self.parameters_.spectrum

    @property
    def _subspaces(self) -> Subspaces:
        return self._spectrum.subspaces

    @property
    def _scores_to_coordinates(self) -> Floats:
        """The factor for each component, from a scaled distance along it to a coordinate."""
        return np.full(self._n_features_out, self._unit)

    @property
    def _coordinates_to_scores(self) -> Floats:
        return 1 / self._scores_to_coordinates

    def _scan(self, table: Input, seed: int) -> TrainingData:
        counts = CountPreparation(
            self.normalize, self.library_size, self.min_genes, self.min_counts
        )
        found = scan_matrix(table, self._options, counts, self.min_cells, self.scale)
        data = found or scan_lightly(table, self._options, self.scale, seed)
        return data or super()._scan(table, seed)

    def _train(self, job: Job) -> Trained:
        data = job.data
        counts, kept = CountPreparation(), np.ones(len(data.features), bool)
        if isinstance(data, MatrixData):
            counts, kept = data.preparation, data.kept
        self._check_components(int(kept.sum()), data.n_usable)
        n_rows = max(data.total_weight, data.n_usable)
        if is_complete(data):
            trained, covariance = self._of_complete_rows(job, int(kept.sum()))
        else:
            trained, covariance = self._of_incomplete_rows(job, n_rows)
        spectrum, gaussian = trained.parameters, None
        if covariance is not None:
            gaussian = Gaussian.steadied(spectrum.mean, covariance, n_rows)
        return trained._replace(parameters=Components(spectrum, n_rows, counts, kept, gaussian))

    def _of_complete_rows(self, job: Job, n_kept: int) -> tuple[Trained, Floats | None]:
        """Also return the covariance, if it will be needed to impute values of later rows."""
        spectrum, history, covariance = decompose(
            job.data, int(self.n_components), n_kept, self.max_iter, self.tol, job.seed
        )
        if isinstance(job.data, MatrixData):  # its blocks were not centred
            spectrum, covariance = replace(spectrum, mean=0 * spectrum.mean), None
        if covariance is not None and not self._needs_covariance(covariance.diagonal()):
            covariance = None
        return Trained(spectrum, history, spectrum.log_likelihood), covariance

    def _of_incomplete_rows(self, job: Job, n_rows: float) -> tuple[Trained, Floats | None]:
        data, missing_shares = job.data, 1 - job.data.counts[0] / job.data.n_usable
        variances = Moments.of(data.sample.values, data.sample.weights).deviation ** 2
        if not (missing_shares.any() and self._needs_covariance(variances)):
            if not self._has_one_noise:
                refuse_if_dominated(variances, missing_shares)
            one, history, sums = super()._train(job)
            return Trained(Spectrum.of(one), history, sums.log_likelihood), None
        learner, sample = GaussianLearner(n_rows), data.sample[:MAX_GAUSSIAN_SAMPLE_ROWS]
        job = job._replace(data=replace(data, sample=sample))
        gaussian, history, expected = self._loop(learner, job)
        mean, covariance = expected.moments(gaussian)
        spectrum = Spectrum.exact(mean, covariance, int(self.n_components), len(mean))
        sums = data.blocks.reduce(sum_rows, spectrum.subspaces, description="Scoring")
        return Trained(spectrum, history, sums.log_likelihood), covariance

    def _needs_covariance(self, variances: Floats) -> bool:
        return not self._has_one_noise and is_called_for(variances)

    def _read(self, table: Input, **reading: Any) -> Blocks[Block]:
        counts, kept = self.parameters_.counts, self.kept_
        features = self.features_.without("log1p") if counts.log1p else self.features_
        blocks = read(table, features, sparse=True, fit_record=self._recorded, **reading)
        return blocks.map(partial(_prepared, counts, kept))

    def _result_names(self) -> list[str]:
        filtered = ["selected"] * self.parameters_.counts.filters_cells
        return ["coordinates", "residual", "log_density", *filtered]

    def _results_for(self, names: list[str], raw: Block) -> dict[str, Any]:
        """Skip the scaled copy for complete rows, and the dense copy for sparse ones."""
        only_places, axes = names == ["coordinates"], self._spectrum.axes
        axes = axes * self._scores_to_coordinates[:, None] if only_places else axes
        found = None if {"imputed", "n_limits"} & {*names} else self._scores_of_complete(raw, axes)
        if found is None:
            return super()._results_for(names, raw.dense())
        if only_places:
            return {"coordinates": found[0]}
        results = self._of_scores(*found, names)
        if "log_density" in results:
            results["log_density"] -= np.log(self.scaling_.scale[self.kept_]).sum()
        if "n_observed" in names:
            results["n_observed"] = np.full(len(raw), self._spectrum.n_features)
        if "selected" in names:
            results["selected"] = weights_of(raw) > 0
        return {name: results[name] for name in names}

    def _scores_of_complete(self, raw: Block, axes: Floats) -> tuple[Floats, Floats] | None:
        """Return the scaled rows' products with the axes, and squared distances from the mean."""
        factors = self.kept_ / self.scaling_.scale
        if issparse(raw.values):
            rows = scaled_columns(factors, Block(raw.values.astype(np.float64))).values
            mean = factors * self.mean_
            return rows @ axes.T - axes @ mean, (rows**2).sum(1) - 2 * rows @ mean + mean @ mean
        is_plain = raw.errors is None and raw.limits is None and raw.values.itemsize in (4, 8)
        if not is_plain or len(axes) > MAX_AXES:
            return None
        scores, lengths = along(raw.values, self.mean_, factors, axes)
        return (scores, lengths) if np.isfinite(lengths.sum()) else None

    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        """Project a row with missing values or errors from its expected true values."""
        spectrum, values, exact = self._spectrum, block.values, {}
        if block.errors is not None or np.isnan(values).any():
            gaussian = self.parameters_.gaussian
            inferred = infer(block, spectrum.subspaces, fill=gaussian is None)
            values = gaussian.mean + gaussian.fill(block).offsets if gaussian else inferred.filled
            exact = {"log_density": inferred.log_density}
        if wanted == ["imputed"]:
            return {"imputed": values}
        offsets = values - spectrum.mean
        results = self._of_scores(offsets @ spectrum.axes.T, np.vecdot(offsets, offsets), wanted)
        results |= exact
        if exact:
            empty = ~has_values(block)
            for column in results.values():
                column[empty] = np.nan
        return results

    def _of_scores(
        self, scores: Floats, squared_lengths: Floats, wanted: list[str]
    ) -> dict[str, Any]:
        # Broadcasting along so short an axis would be slower.
        places = scores @ np.diag(self._scores_to_coordinates)
        if wanted == ["coordinates"]:
            return {"coordinates": places}
        left = (squared_lengths - np.einsum("nc,nc->n", scores, scores)).clip(0)
        return {
            "coordinates": places,
            "residual": self._unit * np.sqrt(left),
            "log_density": self._spectrum.log_density(scores**2, left),
        }

    def _decode(self, places: Floats) -> Floats:
        """Scale and shift in the same product, because broadcasting along short rows is slow."""
        steps = np.outer(self._coordinates_to_scores, self.scaling_.scale) * self._spectrum.axes
        extended = np.ones((len(places), len(steps) + 1))
        extended[:, :-1] = places
        return self.features_.untransform(extended @ np.vstack([steps, self.mean_]))

    def _parameters_dataset(self) -> xr.Dataset:
        spectrum, n_rows, counts, kept, gaussian = self.parameters_
        variables: dict[str, Any] = {
            "components": (("component", "feature"), spectrum.axes),
            "scaled_mean": ("feature", spectrum.mean),
            "scaled_variances": ("rank", spectrum.variances),
            "kept": ("feature", kept),
        }
        if gaussian is not None:
            variables["scaled_covariance"] = ("feature", "other_feature"), gaussian.covariance
        attrs = {
            "total_variance": spectrum.total,
            "rows": float(n_rows),
            "counts": {name: np.asarray(value).item() for name, value in asdict(counts).items()},
        }
        return super()._parameters_dataset().assign(variables).assign_attrs(attrs)

    @classmethod
    def _load_parameters(cls, dataset: xr.Dataset) -> Components:
        names = "scaled_mean", "components", "scaled_variances", "kept"
        mean, axes, variances, kept = (dataset[name].values for name in names)
        spectrum = Spectrum(mean, axes, variances, dataset.attrs["total_variance"], kept.sum())
        stored = dataset.get("scaled_covariance")
        gaussian = None if stored is None else Gaussian(mean, stored.values)
        counts = CountPreparation(**dataset.attrs["counts"])
        return Components(spectrum, dataset.attrs["rows"], counts, kept, gaussian)


@takes(PPCAOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class PPCA(PCA):
    """Probabilistic PCA, in which a row is W z + μ + noise, and z is standard normal.

    Unlike `PCA`, it standardises the features by default, and a row's coordinates are the posterior
    mean of z.

    Attributes
    ----------
    components_, explained_variance_, mean_, loadings_, noise_variance_, log_likelihood_
        These and the other attributes are as for `PCA`.

    References
    ----------
    Tipping & Bishop (1999). Probabilistic principal component analysis. Journal of the Royal
    Statistical Society B 61, 611.

    Examples
    --------
    >>> import armillary as arm
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> arm.PPCA(n_components=2).fit_transform(X).shape
    (200, 2)
    """

    scale: str = PPCAOptions.scale

    _has_one_noise = True

    @property
    def _scores_to_coordinates(self) -> Floats:
        return self._coordinates_to_scores / (self._spectrum.signals + self._spectrum.noise)

    @property
    def _coordinates_to_scores(self) -> Floats:
        return np.sqrt(self._spectrum.signals)


def _prepared(counts: CountPreparation, kept: Any, raw: Block) -> Block:
    """Normalise counts. In dense rows, a gene that was filtered out becomes missing."""
    block = counts.prepare(raw)
    if kept.all() or issparse(block.values):
        return block
    return replace(block, values=np.where(kept, block.values, np.nan))
