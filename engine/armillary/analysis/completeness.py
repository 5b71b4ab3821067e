"""A classifier's completeness and purity on its training rows, from their out-of-fold results."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from armillary.analysis.projection import Projection
from armillary.errors import ArmillaryError
from armillary.features.options import Rules
from armillary.features.reader import ColumnBlock, ColumnBlocks
from armillary.stats import categories
from armillary.stats.histogram import bins_of, cross_count, edges_of
from armillary.stats.moments import Floats, Integers, ratio
from armillary.stats.summary import ColumnSummary

N_THRESHOLDS, SAMPLE_ROWS = 100, 20_000
LABEL_INDEX = "label_index"


def completeness_and_purity(
    labelled: Any,
    against: str | None = None,
    *,
    threshold: float | None = None,
    bins: int | Sequence[float] = 8,
    where: str | None = None,
    weights: str | None = None,
    missing: Rules = None,
) -> pd.DataFrame:
    """Tabulate each class's completeness and purity against a threshold, or against a column.

    Completeness (recall) is the share of a class's members that are selected as that class. Purity
    (precision) is the share of the selected rows that are members. Only training rows count, each
    with the probabilities from the fold that did not see it.

    Parameters
    ----------
    labelled : projection or path
        The output of `armillary classify`, or of a classifier's `fit_project` with `folds`.
    against : str, optional
        A column, expression or condition. Numbers are binned, and rows without one are left out.
        By default, the table has a line for each threshold of probability from 0 to 0.99.
    threshold : float, optional
        With `against`, select the rows whose probability of a class is at least this. By default,
        each row is selected as its most probable class.
    bins : int or sequence of float, default=8
        The number of about equally full bins of `against`, or their edges.
    where : str, optional
        Count only the rows that meet this condition.
    weights : str, optional
        A column or expression that weighs the rows. By default, the classifier's `weights`.
    missing : str, list or dict, optional
        Further codes for missing values, as `[COLUMNS=]VALUE`.

    Returns
    -------
    pandas.DataFrame
        A line for each `class` and `threshold`, bin (`low`, `high`, `median`) or `group`. It has
        the weights of the class's `members` and of the `selected` rows, `completeness` and
        `purity`.

    Examples
    --------
    >>> import armillary as arm
    >>> sky = arm.simulate(rows=500)
    >>> labelled = arm.PPSClassifier(folds=2, n_nodes=16, max_iter=5).fit_project(sky, "class")
    >>> arm.completeness_and_purity(labelled, "true_mag_I", bins=4).shape
    (12, 8)
    """
    source = Projection.of(labelled, missing)
    if not has_labels(source):
        raise ArmillaryError(
            f"{source.name} holds no out-of-fold results. Run `armillary classify --folds 5` on "
            "the training catalogue, without applying it to another."
        )
    if threshold is not None and not (against and 0 <= threshold <= 1):
        raise ArmillaryError("A threshold is a probability from 0 to 1, and goes with `against`.")
    blocks = source.reader.read(
        {"against": against} if against else {},
        f"held_out and ({where})" if where else "held_out",
        weights or source.stored.attrs["settings"]["weights"],
    ).beside({name: source.dataset[name].data for name in ("probabilities", LABEL_INDEX)})
    if against is None:
        lines = {"threshold": np.arange(N_THRESHOLDS) / N_THRESHOLDS}
        counts = blocks.reduce(_by_threshold, description="Counting")
    else:
        lines = _lines(blocks, against, source.reader.is_numeric(against), bins)
        counts = blocks.reduce(_by_line, lines, threshold, description="Counting")
    members, selected, right = counts.transpose(1, 0, 2).reshape(3, -1)
    names = source.estimator.classes_
    return pd.DataFrame(
        {"class": names.repeat(counts.shape[2])}
        | {key: np.tile(values, len(names)) for key, values in lines.items()}
        | {"members": members, "selected": selected}
        | {"completeness": ratio(right, members), "purity": ratio(right, selected)}
    )


def has_labels(source: Projection) -> bool:
    return LABEL_INDEX in source.dataset.attrs.get("results", ())


def _lines(blocks: ColumnBlocks, against: str, is_numeric: bool, bins: Any) -> dict[str, Any]:
    """Return the columns that describe the bins or groups of `against`."""
    if not is_numeric:
        counts = blocks.reduce(_count_groups, against, description="Scanning")
        if counts:
            return {"group": np.array(categories.from_counts(against, counts).labels, object)}
    elif (summary := blocks.reduce(_summary, description="Scanning")).count:
        edges = edges_of(bins)
        if not np.ndim(bins):  # each bin starts at a value, so that ties leave none empty
            values = np.r_[summary.low, summary.sample, summary.high]
            starts = np.searchsorted(values, summary.quantile_edges(len(edges) - 1)[:-1])
            edges = np.append(np.unique(values[starts]), summary.high)
        medians = pd.Series(summary.sample).groupby(bins_of(edges, summary.sample)).median()
        middles = medians.reindex(range(len(edges) - 1)).to_numpy()
        return {"low": edges[:-1], "high": edges[1:], "median": middles}
    raise ArmillaryError(f"No training row that counts has a value of {against}.")


def _count_groups(against: str, block: ColumnBlock) -> Counter[Any]:
    return categories.count_values(against, block.values["against"][_weights(block) > 0])


def _summary(block: ColumnBlock) -> ColumnSummary:
    values = block.values["against"]
    counts = (_weights(block) > 0) & np.isfinite(values)
    return ColumnSummary.of(values, counts, first_row=block.first_row, sample_size=SAMPLE_ROWS)


def _weights(block: ColumnBlock) -> Floats:
    assert block.weights is not None  # there is always a condition
    return block.weights


def _by_threshold(block: ColumnBlock) -> Floats:
    """Return the (class, 3, threshold) weights of members, selected rows and selected members."""
    counts = []
    for number, probability in enumerate(block.columns["probabilities"].T):
        steps = np.minimum(probability * np.float64(N_THRESHOLDS), N_THRESHOLDS - 1).astype(np.intp)
        is_member = block.columns[LABEL_INDEX] == number
        table = cross_count(is_member, steps, (2, N_THRESHOLDS), _weights(block))
        others, right = table[:, ::-1].cumsum(1)[:, ::-1]
        counts.append([np.full(N_THRESHOLDS, right[0]), others + right, right])
    return np.array(counts)


def _by_line(lines: dict[str, Any], threshold: float | None, block: ColumnBlock) -> Floats:
    """Return the same weights for each bin or group."""
    values, probabilities = block.values["against"], block.columns["probabilities"]
    if "group" in lines:
        line: Integers = categories.encode(tuple(lines["group"]), values).astype(np.intp)
    else:
        line = bins_of(np.append(lines["low"], lines["high"][-1]), values)
    n_lines, likeliest, counts = len(next(iter(lines.values()))), probabilities.argmax(1), []
    for number, probability in enumerate(probabilities.T):
        is_selected = likeliest == number if threshold is None else probability >= threshold
        kind = 2 * is_selected + (block.columns[LABEL_INDEX] == number)
        _, missed, wrong, right = cross_count(kind, line, (4, n_lines), _weights(block))
        counts.append([missed + right, wrong + right, right])
    return np.array(counts)
