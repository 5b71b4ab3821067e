import json
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import armillary
from armillary.errors import DriftError
from armillary.steps.step import Writer, argument, option
from armillary.steps.text import as_json, as_text


@dataclass(frozen=True, kw_only=True)
class Drift(Writer):
    """Measure how new rows differ from reference rows on the same map.

    Past a threshold, the exit status is 3. After `project --new-rows`, the last batch is judged.
    With --output, so is every batch that has not yet passed: the JSON report keeps track.
    """

    command = "drift"

    reference: str = argument("The projection to compare with.")
    placed: str = argument("The projection to judge.")
    max_occupancy_shift: float | None = option(
        "Fail if more than this share of the rows has moved between nodes.", metavar="X", least=0
    )
    max_score_shift: float | None = option(
        "Fail if the mean score has moved by more standard deviations.", metavar="X", least=0
    )
    accept: bool = option("Let the batches so far pass, drifted or not.", False, role="manner")

    @property
    def only_prints(self) -> bool:
        return not self.output

    def act(self) -> str:
        from armillary.analysis.drift import drift
        from armillary.catalogue.output import replacing

        reference, placed = armillary.open(self.reference), armillary.open(self.placed)
        ends = dict(placed.attrs.get("batches") or [(None, placed.sizes.get("row"))])
        batches = dict(zip(ends, pairwise([0, *ends.values()]), strict=True))
        passed = self._last_passed()
        for batch in self._to_judge(list(batches), passed):
            report = drift(reference, placed, rows=slice(*batches[batch]))
            if excesses := self._excesses(report):
                break
            passed = batch
        if self.output:
            with replacing(self.output, self.overwrite) as draft:
                draft.write_text(as_json(report | {"last_passed": passed}), encoding="utf-8")
        if excesses:
            first, end = batches[batch]
            advice = " To keep these rows and go on, use --accept once." if self.output else ""
            raise DriftError(
                f"Rows {first:,} to {end - 1:,} of {self.placed} have drifted: {excesses}."
                f"{advice}\n{as_text(report)}"
            )
        return as_text(report)

    def _to_judge(self, batches: list[str], passed: str | None) -> list[str]:
        waiting = batches[batches.index(passed) + 1 :] if passed in batches else batches
        return waiting if waiting and self.output and not self.accept else batches[-1:]

    def _last_passed(self) -> str | None:
        """The batch up to which all have passed, by the report that is about to be replaced."""
        try:
            return json.loads(Path(self.output).expanduser().read_bytes())["last_passed"]
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def _excesses(self, report: dict[str, Any]) -> str:
        limits = {"occupancy": self.max_occupancy_shift, "score": self.max_score_shift}
        return "; ".join(
            f"the {name} shift is {shift:.3g}, past the threshold of {limit:g}"
            for name, limit in ({} if self.accept else limits).items()
            if limit is not None and abs(shift := report[f"{name}_shift"]) > limit
        )
