from dataclasses import dataclass

import armillary
from armillary.errors import ArmillaryError
from armillary.steps.step import Writer, argument, option
from armillary.steps.text import as_json, as_text


class DriftError(ArmillaryError):
    """Nothing went wrong but the data: it has moved further than was allowed."""


@dataclass(frozen=True, kw_only=True)
class Drift(Writer):
    """Measure how new rows differ from reference rows on the same map.

    With --output, the report is also written as JSON. Past a threshold, the exit status is 3.
    """

    command = "drift"

    reference: str = argument("The projection to compare with.")
    placed: str = argument("The projection to judge; after `project --new-rows`, its new rows.")
    max_occupancy_shift: float | None = option(
        "Fail if more than this share of the rows has moved between nodes.", metavar="X", least=0
    )
    max_score_shift: float | None = option(
        "Fail if the mean score has moved by more standard deviations.", metavar="X", least=0
    )

    @property
    def only_prints(self) -> bool:
        return not self.output

    def act(self) -> str:
        from armillary.analysis.drift import drift
        from armillary.catalogue.output import replacing

        placed = armillary.open(self.placed)
        new_rows = slice(placed.attrs.get("first_new_row"), None)
        report = drift(armillary.open(self.reference), placed, rows=new_rows)
        if self.output:
            with replacing(self.output, self.overwrite) as draft:
                draft.write_text(as_json(report), encoding="utf-8")
        limits = {"occupancy": self.max_occupancy_shift, "score": self.max_score_shift}
        excesses = [
            f"the {name} shift is {shift:.3g}, past the threshold of {limit:g}"
            for name, limit in limits.items()
            if limit is not None and abs(shift := report[f"{name}_shift"]) > limit
        ]
        if excesses:
            raise DriftError(
                f"{self.placed} has drifted: {'; '.join(excesses)}.\n{as_text(report)}"
            )
        return as_text(report)
