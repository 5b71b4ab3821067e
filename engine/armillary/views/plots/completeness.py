"""Charts of a classifier's completeness and purity."""

from typing import Any, Literal, get_args

import holoviews as hv
import pandas as pd

from armillary.analysis.completeness import completeness_and_purity
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_choice
from armillary.views.plots.base import Chart, documented, plot_chart

Quantity = Literal["completeness", "purity"]
QUANTITIES = get_args(Quantity)
DRAWN_THRESHOLDS = [0.01, *(step / 20 for step in range(1, 20)), 0.99]


@documented
def class_curves(
    labelled: Any,
    quantity: Quantity = "completeness",
    against: str | None = None,
    *,
    width: int = 520,
    height: int = 320,
) -> hv.Overlay:
    """Draw each class's out-of-fold completeness or purity, against a threshold or a column.

    Parameters
    ----------
    labelled : projection or path
        The output of `armillary classify`, or of a classifier's `fit_project` with `folds`.
    quantity : {"completeness", "purity"}, default "completeness"
        What to draw.
    against : str, optional
        A numeric column or expression. By default, the threshold of probability.

    Examples
    --------
    {sky}
    >>> labelled = arm.PPSClassifier(folds=2, n_nodes=16, max_iter=5).fit_project(sky, "class")
    >>> plot = views.class_curves(labelled, "purity", against="true_mag_I")
    """
    check_choice("quantity", quantity, QUANTITIES)
    table = completeness_and_purity(labelled, against)
    return plot_chart(chart_of(table, quantity, against), width, height)


def chart_of(table: pd.DataFrame, quantity: str, against: str | None) -> Chart:
    """Make a chart of a table from `completeness_and_purity`."""
    if "group" in table:
        raise ArmillaryError(f"{against} holds no numbers, so its groups make no curve.")
    if against is None:
        table = table[table["threshold"].isin(DRAWN_THRESHOLDS)]
    drawn = ["median" if against else "threshold", quantity]
    by_class = table.dropna(subset=drawn).groupby("class", sort=False)
    curves = {str(name): lines[drawn].to_numpy() for name, lines in by_class}
    return Chart(curves, (against or "threshold of probability", quantity), "class", "out of fold")
