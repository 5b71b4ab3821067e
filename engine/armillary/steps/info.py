from dataclasses import dataclass

from armillary.steps.groups import ReadsTables
from armillary.steps.step import argument, option
from armillary.steps.text import as_json, as_text


@dataclass(frozen=True, kw_only=True)
class Info(ReadsTables):
    """Describe a store or a table, column by column.

    Each has its type, unit, gaps, range and suspected sentinels.
    """

    command = "info"

    source: str = argument("A catalogue, model, projection or table file.", metavar="STORE")
    json: bool = option("Print JSON.", False)

    def act(self) -> str:
        from armillary.catalogue.summary import overview

        return (as_json if self.json else as_text)(overview(self.open(self.source)))
