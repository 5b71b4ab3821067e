from dataclasses import dataclass
from os.path import realpath
from typing import Any, Literal

import armillary
from armillary.steps.fit import FitInLoop
from armillary.steps.step import OptionError, argument, option


@dataclass(frozen=True, kw_only=True)
class Classify(FitInLoop):
    """Learn classes from labelled rows, cross-validate, and label every row.

    Training rows get their out-of-fold results, which agree with the printed table.
    The output holds the classifier too, so `armillary project` labels further catalogues with it.
    """

    command = "classify"

    catalogue: str = argument("A catalogue store or a table file in which rows have labels.")
    label: str = option(
        "The column or condition that gives the classes. Blank rows are only labelled.",
        "",
        metavar="COLUMN",
    )
    apply: str | None = option("Label this catalogue instead.", metavar="CATALOGUE", role="input")
    method: Literal["bagging", "stacking", "posterior", "manifold"] = option(
        "A committee of either kind; or one surface a class, and the likeliest or the nearest.",
        "bagging",
    )
    members: int | None = option("A committee's surfaces for each class.", metavar="N", least=1)
    prior: list[str] | None = option(
        "A class's share of the rows to label, 'QSO=0.01', for each class; or equal.",
        metavar="CLASS=SHARE",
    )
    folds: int = option(
        "Cross-validation folds. With 0, training rows are labelled in-sample.",
        5,
        metavar="N",
        least=0,
    )
    nodes: int | None = option("The most nodes of a surface.", metavar="N")
    basis: int | None = option("The most basis functions of a surface.", metavar="N")
    algorithm: Literal["auto", "batch"] | None = option(
        "auto converges on a sample, then makes full passes; batch reads every row each time."
    )

    @property
    def settings(self) -> dict[str, Any]:
        own = self.keywords("basis", n_nodes="nodes", n_members="members")
        return super().settings | own | {"folds": self.folds, "priors": self._priors()}

    def check(self) -> None:
        if not self.label:
            raise OptionError("label", "is missing. Name the column that holds the classes.")
        if self.members and not self._is_committee:
            raise OptionError("members", "needs a committee: --method bagging or stacking.")
        super().check()

    def act(self) -> str:
        from armillary.catalogue.projection import write_projection
        from armillary.fitting.checkpoint import checkpoints_for
        from armillary.models.classifiers.confusion import as_text

        if self.dry_run:
            return super().act()
        catalogue = self.open(self.catalogue)
        target = self.open(self.apply) if self.apply else catalogue
        if self.apply:
            self._unfitted().check_readable(target, after=catalogue)
        model = self._unfitted()
        with checkpoints_for(self.output) as checkpoint:
            if self.apply and realpath(self.apply) != realpath(self.catalogue):
                labelled = model.fit(catalogue, self.label, checkpoint=checkpoint).project(target)
            else:
                labelled = model.fit_project(catalogue, self.label, checkpoint=checkpoint)
            write_projection(labelled, self.output, overwrite=self.overwrite)
        n_rows, n_odd = target.sizes["row"], int(armillary.open(self.output)["unlike_any"].sum())
        outcome = f"Labelled {n_rows:,} rows in {self.output}; {n_odd:,} are unlike any class"
        if model.confusion_ is None:
            return outcome
        return f"Cross-validated in {self.folds} folds:\n{as_text(model.confusion_)}\n\n{outcome}"

    @property
    def _is_committee(self) -> bool:
        return self.method in ("bagging", "stacking")

    def _unfitted(self) -> Any:
        if self._is_committee:
            return armillary.PPSCommittee(method=self.method, **self.settings)
        return armillary.PPSClassifier(rule=self.method, **self.settings)

    def _priors(self) -> Any:
        if not self.prior or self.prior == ["equal"]:
            return "equal" if self.prior else None
        try:
            pairs = (text.rsplit("=", 1) for text in self.prior)
            return {name.strip(): float(share) for name, share in pairs}
        except ValueError:
            raise OptionError("prior", "takes CLASS=SHARE, as in 'QSO=0.01', or equal.") from None
