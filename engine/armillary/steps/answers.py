"""What the commands that give answers share: printing, saving, and counting in cells."""

from dataclasses import dataclass
from typing import Any, Literal

import armillary
from armillary.steps.groups import condition, rules
from armillary.steps.step import Step, Writer, about, option
from armillary.steps.text import as_records, as_text

LISTED_LINES = 20


def _numbers(name: str, text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise armillary.ArmillaryError(
            f"Give numbers and commas, as in 0.1,0.5, not {text!r}."
        ) from None


def numbers(help: str) -> Any:
    return option(help, metavar="X,Y,...", parse=_numbers)


@dataclass(frozen=True, kw_only=True)
class Answer(Writer):
    """It prints its findings, and can also write a table or a projection."""

    @property
    def only_prints(self) -> bool:
        return not self.output

    @property
    def writes_rows(self) -> bool:
        return False

    def check(self) -> None:
        from armillary.catalogue.export import writer_of

        super().check()
        if self.output and not (self.writes_rows and self._to_store):
            with about("output"):
                writer_of(self.output, None)

    def save(self, result: Any) -> None:
        from armillary.catalogue.projection import write_projection

        if self.writes_rows and self._to_store:
            write_projection(result, self.output, overwrite=self.overwrite)
        else:
            armillary.export(result, self.output, overwrite=self.overwrite)

    def show(self, table: Any, most: int = LISTED_LINES, **facts: Any) -> str:
        """All lines, or the first few of those that are saved."""
        if self.output:
            self.save(table)
        shown = table.head(most) if self.output else table
        # Ids and row numbers are for pasting, so they get no commas.
        shown = shown.astype(dict.fromkeys(shown.select_dtypes("integer"), str))
        return as_text(
            facts | {"lines": len(table), "saved_in": self.output, "table": as_records(shown)}
        )

    def lists(self, *names: str) -> dict[str, Any]:
        return {name: _numbers(name, text) for name, text in self.keywords(*names).items()}

    @property
    def _to_store(self) -> bool:
        return self.output.rstrip("/").endswith(".zarr")


@dataclass(frozen=True, kw_only=True)
class CountsInCells(Step):
    per: Literal["node", "cluster"] | None = option("The cells. By default, nodes.")
    clusters: int | None = option("Or cut the map into so many clusters.", metavar="N", least=1)
    weights: str | None = option("The rows' weights.", metavar="COLUMN")
    where: str | None = condition("Count only such rows.")
    missing: list[str] | None = rules("A value that means unknown, or not detected.")

    @property
    def counting(self) -> dict[str, Any]:
        return self.keywords("per", "weights", "where", "missing", n_clusters="clusters")
