"""The commands that learn a column from the rows that have it, and predict it for all rows."""

from collections.abc import Iterator
from os.path import realpath
from typing import Any, Literal

import armillary
from armillary.commands.base import about, argument
from armillary.commands.fit import Fit
from armillary.commands.text import as_records, as_text
from armillary.errors import ArmillaryError, OptionError, printable
from armillary.options.base import MODEL, changed, option
from armillary.options.classifiers import ClassifierOptions, CommitteeOptions
from armillary.options.regression import RegressorOptions

PREDICTION = "What to predict"
PRINTED_THRESHOLDS = 0.5, 0.7, 0.9, 0.99


class Learn(Fit):
    apply: str | None = option(
        "Predict the rows of this catalogue, instead of those of the training catalogue.",
        metavar="CATALOGUE",
        role="input",
        heading=PREDICTION,
    )

    def check(self) -> None:
        super().check()
        if self.writes_table:
            raise OptionError(
                "output", "holds the model too. Write a .zarr store, and run `armillary export`."
            )

    def learn(self, catalogue: Any, column: str, flag: str, **attrs: Any) -> tuple[Any, int, int]:
        """Fit and write the output. Return the model, and the counts of all and flagged rows."""
        from armillary.estimators.checkpoint import checkpoints_for
        from armillary.io.projections import write_projection

        model = self.unfitted()
        others = self.open(self.apply) if self.apply else catalogue
        if self.apply:
            model.check_readable(others, after=catalogue)
        with checkpoints_for(self.output) as checkpoint:
            if self.apply and realpath(self.apply) != realpath(self.catalogue):
                predicted = model.fit(catalogue, column, checkpoint=checkpoint).project(others)
            else:
                predicted = model.fit_project(catalogue, column, checkpoint=checkpoint)
            write_projection(predicted.assign_attrs(attrs), self.output, **self.writing)
        return model, others.sizes["row"], int(armillary.open(self.output)[flag].sum())


class Classify(Learn, shares=[CommitteeOptions]):
    """Learn classes from labelled rows, and label every row.

    The classifier is cross-validated. Training rows get their out-of-fold results, which agree with
    the printed confusion matrix.
    The output holds the classifier too, so `armillary project` can label other catalogues with it.
    """

    command = "classify"

    catalogue: str = argument("A catalogue store or a table file in which some rows have labels.")
    label: str = option(
        "The column or condition that gives the classes. Rows where it is blank are labelled, but "
        "not learnt from. Required.",
        "",
        metavar="COLUMN",
        heading=PREDICTION,
    )
    method: Literal["bagging", "stacking", "posterior", "manifold"] = option(
        "bagging and stacking fit a committee of surfaces to each class. posterior and manifold "
        "fit one surface to each, and choose the most probable class or the nearest.",
        "bagging",
        heading=MODEL,
    )
    folds: int | None = changed(
        ClassifierOptions,
        "folds",
        default=None,
        description="The number of cross-validation folds, which give training rows their "
        "out-of-fold results. 0 skips cross-validation.",
        automatic="5, or 2 if every class has 20,000 rows",
    )
    against: list[str] | None = option(
        "Also give the out-of-fold completeness and purity against this column, such as a "
        "magnitude. The report of the output draws them.",
        metavar="COLUMN",
        heading=PREDICTION,
    )

    def check(self) -> None:
        if self.against and (self.apply or self.folds == 0):
            raise OptionError(
                "against", "needs out-of-fold results. Leave out --apply and --folds 0."
            )
        if not self.label:
            raise OptionError("label", "is missing. Name the column that holds the classes.")
        if self.members and not self._is_committee:
            raise OptionError("members", "needs a committee: --method bagging or stacking.")
        super().check()

    def train(self, catalogue: Any) -> str:
        from armillary.features.reader import ColumnReader
        from armillary.models.classifiers.trainer import as_text as confusion_text

        if self.against:  # a wrong name is refused before the training
            with about("against"):
                ColumnReader(catalogue).query(self.against)
        against = self.against or []
        model, n_rows, n_odd = self.learn(catalogue, self.label, "unlike_any", against=against)
        outcome = f"Labelled {n_rows:,} rows in {self.output}; {n_odd:,} are unlike any class"
        if model.confusion_ is None:
            return outcome
        matrix = f"Cross-validated:\n{confusion_text(model.confusion_)}"
        return "\n\n".join([matrix, *self._curves(), outcome])

    def _curves(self) -> Iterator[str]:
        from armillary.analysis.completeness import completeness_and_purity, has_labels
        from armillary.analysis.projection import Projection

        labelled = Projection(self.output)
        for against in [None, *(self.against or [])] if has_labels(labelled) else []:
            title = f"Against {printable(against or 'the threshold of probability')}:"
            try:
                table = completeness_and_purity(labelled, against)
            except ArmillaryError as error:  # the output is written, and the other figures stand
                yield f"{title} not listed. {error}"
                continue
            if against is None:
                table = table[table["threshold"].isin(PRINTED_THRESHOLDS)]
            shown = table.round({"completeness": 3, "purity": 3}).convert_dtypes()
            yield title + as_text({"table": as_records(shown)}).removeprefix("\n")

    def unfitted(self) -> Any:
        usual = {"folds": "auto"}
        if self._is_committee:
            return armillary.PPSCommittee(**usual | self.keywords(CommitteeOptions))
        return armillary.PPSClassifier(rule=self.method, **usual | self.keywords(ClassifierOptions))

    @property
    def _is_committee(self) -> bool:
        return self.method in ("bagging", "stacking")


class Regress(Learn, shares=[RegressorOptions]):
    """Predict a number, with its distribution, for every row.

    It learns from the rows that have a value, such as a spectroscopic redshift. These get their
    out-of-fold results, which agree with the printed figures.
    The output holds the regressor too, so `armillary project` can apply it to other catalogues.
    """

    command, estimator = "regress", "MapRegressor"

    catalogue: str = argument("A catalogue store or a table file in which some rows have a value.")
    target: str = option(
        "The numeric column or expression to predict. Rows where it is missing are predicted, but "
        "not learnt from. Required.",
        "",
        metavar="COLUMN",
        heading=PREDICTION,
    )

    def check(self) -> None:
        if not self.target:
            raise OptionError("target", "is missing. Name the column to predict.")
        super().check()

    def train(self, catalogue: Any) -> str:
        model, n_rows, n_odd = self.learn(catalogue, self.target, "no_support")
        found = model.validation_
        return (
            f"Cross-validated on {found.n_rows:,} rows in {model.folds} folds:\n{found}\n\n"
            f"Predicted {n_rows:,} rows in {self.output}; {n_odd:,} have no support"
        )
