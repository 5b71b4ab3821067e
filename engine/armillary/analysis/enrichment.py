"""Tests which gene sets or labels are over-represented in each cluster."""

import logging
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import dask
import fsspec
import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control, hypergeom

from armillary.analysis.clusters import contingency, tree_in
from armillary.analysis.projection import Projection
from armillary.checks import takes
from armillary.errors import ArmillaryError, preview
from armillary.features.options import listed
from armillary.models.nec.tree import row_labels
from armillary.options.analysis import EnrichOptions
from armillary.stats.categories import MISSING

ASPECTS = {"P": "process", "F": "function", "C": "component"}
# These terms only say that nothing is known about a gene.
UNKNOWN = (
    "biological_process",
    "molecular_function",
    "cellular_component",
    "other",
    "not_yet_annotated",
)

log = logging.getLogger(__name__)


def memberships(sets: Any) -> pd.DataFrame:
    """A table of `term` and `name`, from a GMT file, SGD's GO-slim mapping or a dict."""
    if isinstance(sets, Mapping):
        pairs = [(str(term), str(name)) for term, names in sets.items() for name in listed(names)]
    else:
        lines = _lines(sets)
        is_gmt = ".gmt" in map(str.lower, Path(sets).suffixes)
        pairs = list(_of_gmt(lines, sets) if is_gmt else _of_go_slim(lines, sets))
        if not pairs:
            raise ArmillaryError(
                f"{sets} holds no gene set. Its columns must be separated by tabs."
            )
    table = pd.DataFrame(pairs, columns=["term", "name"], dtype=object)
    return table.assign(name=comparable(table["name"])).query("name != ''")


def comparable(names: pd.Series) -> pd.Series:
    return names.astype(str).str.strip().str.upper()


def _lines(path: Any) -> list[list[str]]:
    """Split lines at tabs, and strip any quotes, which neither format uses."""
    try:
        with fsspec.open(str(path), "rt", "infer", "utf-8-sig") as file:
            return [[cell.strip('" \n') for cell in line.split("\t")] for line in file]
    except UnicodeError as error:
        raise ArmillaryError(f"Cannot read the gene sets in {path}. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise ArmillaryError(f"Cannot read the gene sets in {path}: {error}") from error


def _of_gmt(lines: list[list[str]], path: Any) -> Iterator[tuple[str, str]]:
    """Each line has a term, a description and genes. Different sets of one name are kept apart."""
    terms: dict[str, dict[frozenset[str], int]] = {}  # the first line of each set
    for number, (term, *cells) in enumerate(lines, 1):
        if names := frozenset(name.upper() for name in cells[1:] if name):
            terms.setdefault(term, {}).setdefault(names, number)
    if shared := [term for term, sets in terms.items() if len(sets) > 1]:
        log.warning("%s has unlike sets named %s. Each is tested apart.", path, preview(shared))
    for term, sets in terms.items():
        for names, number in sets.items():
            label = f"{term} (line {number})" if len(sets) > 1 else term
            yield from ((label, name) for name in sorted(names))


def _of_go_slim(lines: list[list[str]], path: Any) -> Iterator[tuple[str, str]]:
    """Each line has three names of a gene, an aspect and a term."""
    for number, cells in enumerate(lines, 1):
        if not any(cells) or cells[0].startswith(("!", "#")):
            continue
        if len(cells) < 5 or cells[3] not in ASPECTS:
            raise ArmillaryError(
                f"{path}, line {number}: a GO-slim mapping has P, F or C in the fourth of its "
                "tab-separated columns. If this is a GMT file, end its name in .gmt."
            )
        if cells[4] not in UNKNOWN:
            yield from ((f"{cells[4]} ({ASPECTS[cells[3]]})", name) for name in cells[:3])


DISCOVERY_RATE = 0.05
MAX_GENES = 2_000_000


@takes(EnrichOptions)
def enrich(
    clustered: Any, sets: Any = None, *, ids: str | None = None, reference: str | None = None
) -> pd.DataFrame:
    """Test each cluster for over-represented gene sets or labels.

    Each pair of a cluster and a term gets a one-sided Fisher exact test, among the genes that have
    a cluster. All tests are corrected together, including those with no overlap.

    Parameters
    ----------
    clustered : Dataset or path
        A projection, usually from `cluster`.

    Returns
    -------
    pandas.DataFrame
        A row for each cluster and term, sorted by `p`, with the `overlap`, its `expected` value,
        `cluster_size`, `term_size`, the adjusted p-value `q` and the term's `source`.

    References
    ----------
    Benjamini and Hochberg (1995), Journal of the Royal Statistical Society B 57, 289.

    Examples
    --------
    >>> import armillary as arm
    >>> sky = arm.simulate(rows=500)
    >>> clustered = arm.cluster(arm.SOM(grid=(4, 4)).fit(sky).project(sky), n_clusters=3)
    >>> tests = arm.enrich(clustered, reference="class")
    >>> bool(tests["q"].min() < 0.05)
    True
    """
    projection, sets = Projection.of(clustered), sets or []
    sources = [sets] if isinstance(sets, str | os.PathLike | Mapping) else list(sets)
    if not (sources or reference):
        raise ArmillaryError("Give gene sets with --sets, or a column of labels with --reference.")
    tables = []
    if reference:
        counts = contingency(projection, reference)
        labelled = counts.drop(columns=MISSING, errors="ignore")
        tables.append(fisher_tests(labelled, counts.sum(axis=1)).assign(source=reference))
    genes = _genes(projection, ids) if sources else None
    for source in sources:
        name = "sets" if isinstance(source, Mapping) else Path(source).name
        overlaps = _overlaps(genes, memberships(source), name, tree_in(projection).n_clusters)
        tables.append(fisher_tests(*overlaps).assign(source=name))
    tests = pd.concat(tables).sort_values("p", kind="stable", ignore_index=True)
    tests.insert(tests.columns.get_loc("p") + 1, "q", false_discovery_control(tests["p"]))
    return tests


def fisher_tests(overlaps: pd.DataFrame, sizes: pd.Series) -> pd.DataFrame:
    """One-sided Fisher exact tests, from the (cluster, term) counts and the clusters' sizes."""
    overlaps = overlaps.loc[:, overlaps.any()]
    overlap, size, annotated = np.broadcast_arrays(
        overlaps.to_numpy(), sizes.to_numpy()[:, None], overlaps.sum().to_numpy()
    )
    universe, p = sizes.sum(), np.ones(overlap.shape)
    some = overlap > 0
    p[some] = hypergeom.sf(overlap[some] - 1, universe, annotated[some], size[some]).clip(0, 1)
    columns = {"overlap": overlap, "cluster_size": size, "term_size": annotated}
    columns |= {"expected": size * (annotated / universe), "p": p}
    index = pd.MultiIndex.from_product([sizes.index, overlaps.columns], names=["cluster", "term"])
    return pd.DataFrame({name: part.ravel() for name, part in columns.items()}, index).reset_index()


def _genes(projection: Projection, ids: str | None) -> pd.Series:
    """Each gene's cluster. A gene with several probes counts once, in their commonest."""
    if (ids := ids or projection.id_column) is None:
        raise ArmillaryError(f"Say which column of {projection.name} names the genes, with --ids.")
    if projection.n_rows > MAX_GENES:
        raise ArmillaryError(
            f"Gene sets take at most {MAX_GENES:,} rows, and {projection.name} has more."
        )
    names = projection.reader.evaluate(projection.catalogue_column(ids))
    clusters = row_labels(projection.dataset["node"].data, tree_in(projection).cut())
    names, clusters = dask.compute(names, clusters)
    if names.dtype.kind == "f":  # numeric ids, such as Entrez ids, with missing values
        names = np.where(np.isnan(names), "", np.nan_to_num(names).astype(np.int64).astype(str))
    rows = pd.DataFrame({"name": comparable(pd.Series(names)), "cluster": clusters})
    votes = rows.query("cluster >= 0 and name != ''").value_counts(sort=False)
    commonest = votes.sort_values(ascending=False, kind="stable").reset_index()
    return commonest.drop_duplicates("name").set_index("name")["cluster"]


def _overlaps(
    genes: pd.Series, members: pd.DataFrame, source: str, n_clusters: int
) -> tuple[pd.DataFrame, pd.Series]:
    found = members.drop_duplicates().join(genes, on="name", how="inner").reset_index(drop=True)
    if found.empty:
        theirs, ours = (preview(n, 4) or "none" for n in (members["name"].unique(), genes.index))
        raise ArmillaryError(
            f"No gene has a term in {source}. It names {theirs}, and the data {ours}. "
            "Choose their column with --ids."
        )
    if (n_known := found["name"].nunique()) < len(genes) / 2:
        log.warning("Only %d of the %d genes have a term in %s", n_known, len(genes), source)
    overlaps = found.groupby(["cluster", "term"]).size().unstack(fill_value=0)
    sizes = pd.Series(np.bincount(genes, minlength=n_clusters))
    return overlaps.reindex(sizes.index, fill_value=0), sizes
