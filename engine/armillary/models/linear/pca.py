"""Principal components, plain and probabilistic."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.sparse import issparse

from armillary.catalogue.block import Block
from armillary.estimators.base import Job, Trained
from armillary.estimators.checks import check_count, check_number
from armillary.estimators.counts import Counts
from armillary.estimators.decoding import Decoder
from armillary.estimators.inputs import Table
from armillary.estimators.matrices import MatrixSurvey, scaled_columns, survey_matrix
from armillary.estimators.moments import Floats
from armillary.estimators.reading import read
from armillary.estimators.survey import Survey
from armillary.fitting.blocks import Blocks
from armillary.models.linear.base import Linear
from armillary.models.linear.spectrum import Spectrum, decompose
from armillary.models.linear.subspaces import Subspaces, infer


class Components(NamedTuple):
    spectrum: Spectrum
    n_rows: float  # counting whole weights as repeats
    counts: Counts
    kept: Any  # (feature,) whether each passed the gene filter


@dataclass(kw_only=True, eq=False, repr=False)
class PCA(Linear, Decoder):
    """Principal component analysis of dense or sparse rows. Gaps and errors are met as by PPCA.

    Parameters
    ----------
    n_components : how many.
    normalize : scale each row of counts to their mean total. `transforms="log1p"` comes after it.
    library_size : normalise to this total instead.
    min_genes, min_counts : train only on cells with so many genes above zero, and counts.
    min_cells : use only genes that are above zero in so many of those cells.

    Attributes
    ----------
    components_ : (component, feature), orthonormal, among the scaled features.
    explained_variance_, explained_variance_ratio_ : along each, and as a share of the whole.
    mean_, loadings_, noise_variance_ : μ, W and v of the density N(μ, W Wᵀ + v I).
    kept_, library_size_ : whether each feature passed the gene filter, and each row's total.
    log_likelihood_ : the mean over the training rows, in scaled units.
    """

    n_components: int = field(default=2, kw_only=False)  # PCA(3), as in scikit-learn
    scale: str = "none"
    tol: float = 1e-8
    normalize: bool = False
    library_size: float | None = None
    min_genes: int | None = None
    min_counts: float | None = None
    min_cells: int | None = None

    @property
    def components_(self) -> Floats:
        return self._spectrum.axes

    @property
    def explained_variance_(self) -> Floats:
        """Unbiased, as in scikit-learn."""
        n_rows, variances = self.parameters_.n_rows, self._spectrum.variances
        return self._unit**2 * n_rows / (n_rows - 1) * variances[: self._n_features_out]

    @property
    def explained_variance_ratio_(self) -> Floats:
        return self.scree()[: self._n_features_out]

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
        """Each component's share of the variance; after an exact fit, also of those not kept."""
        return self._spectrum.variances / self._spectrum.total

    def check_settings(self) -> None:
        super().check_settings()
        check_number("library_size", self.library_size)
        check_number("min_counts", self.min_counts, positive=False)
        check_count("min_genes", self.min_genes, 0)
        check_count("min_cells", self.min_cells, 0)

    @property
    def _spectrum(self) -> Spectrum:
        return self.parameters_.spectrum

    @property
    def _subspaces(self) -> Subspaces:
        return self._spectrum.subspaces

    @property
    def _to_places(self) -> Floats:
        """(component,) factors, from scaled distances along the axes."""
        return np.full(self._n_features_out, self._unit)

    @property
    def _from_places(self) -> Floats:
        return 1 / self._to_places

    def _survey(self, table: Table, seed: int) -> Survey:
        counts = Counts(self.normalize, self.library_size, self.min_genes, self.min_counts)
        found = survey_matrix(table, self._options, counts, self.min_cells, self.scale)
        return found or super()._survey(table, seed)

    def _train(self, job: Job) -> Trained:
        data = job.data
        counts, kept = Counts(), np.ones(len(data.features), bool)
        if isinstance(data, MatrixSurvey):
            counts, kept = data.preparation, data.kept
        if data.sample.errors is None and (data.counts[0] == data.n_usable).all():
            self._check_components(n_kept := int(kept.sum()), data.n_usable)
            spectrum, history = decompose(
                data, int(self.n_components), n_kept, self.max_iter, self.tol, job.seed
            )
            if isinstance(data, MatrixSurvey):  # its blocks were not centred
                spectrum = replace(spectrum, mean=0 * spectrum.mean)
            trained = Trained(spectrum, history, spectrum.log_likelihood)
        else:
            one, steps, sums = super()._train(job)
            trained = Trained(Spectrum.of(one), steps, sums.log_likelihood)
        n_rows = max(data.total_weight, data.n_usable)
        return trained._replace(parameters=Components(trained.parameters, n_rows, counts, kept))

    def _read(self, table: Table, **reading: Any) -> Blocks[Block]:
        counts, kept = self.parameters_.counts, self.kept_
        features = self.features_.without("log1p") if counts.log1p else self.features_
        blocks = read(table, features, sparse=True, settled=self._recorded, **reading)
        return blocks.map(partial(_prepared, counts, kept))

    def _results(self) -> list[str]:
        filtered = ["selected"] * self.parameters_.counts.filters_cells
        return ["coordinates", "residual", "log_density", *filtered]

    def _results_for(self, names: list[str], raw: Block) -> dict[str, Any]:
        if not issparse(raw.values) or "imputed" in names:
            return super()._results_for(names, raw.dense())
        spectrum, scaling, kept = self._spectrum, self.scaling_, self.kept_
        factors, rows = kept / scaling.scale, raw.values.astype(np.float64)
        rows, mean = scaled_columns(factors, Block(rows)).values, factors * self.mean_
        scores = rows @ spectrum.axes.T - spectrum.axes @ mean
        results = self._of_scores(scores, (rows**2).sum(1) - 2 * rows @ mean + mean @ mean)
        results["log_density"] -= np.log(scaling.scale[kept]).sum()
        results["n_observed"] = np.full(len(raw), spectrum.n_features)
        results["selected"] = np.ones(len(raw), bool) if raw.weights is None else raw.weights > 0
        return {name: results[name] for name in names}

    def _place(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        """A row with gaps or errors lies where its likely true values do."""
        spectrum, missing = self._spectrum, np.isnan(block.values)
        values, exact = block.values, {}
        if block.errors is not None or missing.any():
            inferred = infer(block, spectrum.subspaces, fill=True)
            values, exact = inferred.filled, {"log_density": inferred.log_density}
        if wanted == ["imputed"]:
            return {"imputed": values}
        offsets = values - spectrum.mean
        results = self._of_scores(offsets @ spectrum.axes.T, np.vecdot(offsets, offsets)) | exact
        for column in results.values() if exact else ():
            column[missing.all(1)] = np.nan
        return results

    def _of_scores(self, scores: Floats, squared_lengths: Floats) -> dict[str, Any]:
        left = (squared_lengths - np.vecdot(scores, scores)).clip(0)
        return {
            "coordinates": scores * self._to_places,
            "residual": self._unit * np.sqrt(left),
            "log_density": self._spectrum.log_density(scores**2, left),
        }

    def _scaled_at(self, places: Floats) -> Floats:
        return self._spectrum.mean + (places * self._from_places) @ self._spectrum.axes

    def _own_dataset(self) -> xr.Dataset:
        spectrum, n_rows, counts, kept = self.parameters_
        variables = {
            "components": (("component", "feature"), spectrum.axes),
            "scaled_mean": ("feature", spectrum.mean),
            "scaled_variances": ("rank", spectrum.variances),
            "kept": ("feature", kept),
        }
        attrs = {
            "total_variance": spectrum.total,
            "rows": float(n_rows),
            "counts": {name: np.asarray(value).item() for name, value in asdict(counts).items()},
        }
        return super()._own_dataset().assign(variables).assign_attrs(attrs)

    @classmethod
    def _parameters_in(cls, dataset: xr.Dataset) -> Components:
        names = "scaled_mean", "components", "scaled_variances", "kept"
        mean, axes, variances, kept = (dataset[name].values for name in names)
        spectrum = Spectrum(mean, axes, variances, dataset.attrs["total_variance"], kept.sum())
        return Components(spectrum, dataset.attrs["rows"], Counts(**dataset.attrs["counts"]), kept)


@dataclass(kw_only=True, eq=False, repr=False)
class PPCA(PCA):
    """Probabilistic PCA: t = W z + μ + noise. Its settings and attributes are those of `PCA`.

    It standardises by default, and places each row at the posterior mean of z, whose prior is
    N(0, I).
    """

    scale: str = "standard"

    @property
    def _to_places(self) -> Floats:
        return self._from_places / (self._spectrum.signals + self._spectrum.noise)

    @property
    def _from_places(self) -> Floats:
        return np.sqrt(self._spectrum.signals)


def _prepared(counts: Counts, kept: Any, raw: Block) -> Block:
    """In dense rows, a gene that was filtered out is a gap."""
    block = counts.prepare(raw)
    if kept.all() or issparse(block.values):
        return block
    return replace(block, values=np.where(kept, block.values, np.nan))
