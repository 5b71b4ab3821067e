"""`explore` and `report`."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from armillary.commands.base import Command, OptionError, Writer, argument, option
from armillary.commands.options import NamesGenes, own_options, rules


@dataclass(frozen=True, kw_only=True)
class Shows(Command):
    placed: str = argument("A projection, or a catalogue with --embedding.", metavar="PROJECTION")
    color: str | None = option("A column or expression to colour by.", metavar="X")
    embedding: list[str] | None = option(
        "A layout made elsewhere: 2 or 3 columns, a matrix column, or a table file.", metavar="X"
    )
    features: list[str] | None = option("The columns to profile and tour.", metavar="X")
    missing: list[str] | None = rules("A value that means not observed.")


@dataclass(frozen=True, kw_only=True)
class Serves(Command):
    port: int | None = option("By default, any free one.", metavar="N", least=0)
    address: str | None = option("Listen here, instead of on loopback.", metavar="HOST")
    no_browser: bool = option("Only print the page's address.", False)


@dataclass(frozen=True, kw_only=True)
class Explore(Shows, Serves):
    """Open a projection in the linked explorer, until Ctrl-C."""

    command = "explore"

    def act(self) -> str:
        from armillary.views.explorer import explore

        options = self.keywords(*own_options(Shows), "port", "address")
        site: Any = explore(browser=not self.no_browser, block=False, **options)
        # A signal is how serving ends, so it is no failure.
        with suppress(SystemExit), site:
            site.wait()
        return ""


@dataclass(frozen=True, kw_only=True)
class Report(Shows, NamesGenes, Writer):
    """Write one HTML page about a projection, which works offline."""

    command = "report"

    def check(self) -> None:
        super().check()
        if not self.output.lower().endswith((".html", ".htm")):
            raise OptionError("output", f"is {self.output!r}. It should end in .html.")

    def act(self) -> str:
        from armillary.views.report import report

        report(
            output=self.output,
            **self.keywords(*own_options(Shows), *own_options(NamesGenes), "overwrite"),
        )
        return f"Wrote {self.output}"
