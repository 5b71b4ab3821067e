"""The commands that show a projection: `explore` and `report`."""

from contextlib import suppress
from typing import Any

from armillary.commands.base import Command, Writer, argument
from armillary.errors import OptionError
from armillary.options.analysis import ExploreOptions, ReportOptions, ServerOptions
from armillary.options.base import option

SHOWN = "The projection to show, or a catalogue together with --embedding."


class Serves(Command, shares=[ServerOptions]):
    """A command that ends by serving the explorer."""

    no_browser: bool = option(
        "Print the page's address without opening a web browser.", False, heading="Server"
    )

    def serve(self, projection: Any, **options: Any) -> str:
        from armillary.views.explorer import explore

        options |= self.keywords(ServerOptions)
        site: Any = explore(projection, browser=not self.no_browser, block=False, **options)
        # A signal is the normal way to stop serving, so it is no failure.
        with suppress(SystemExit), site:
            site.wait()
        return ""


class Explore(Serves, shares=[ExploreOptions]):
    """Explore a projection in a web browser, until you press Ctrl-C."""

    command = "explore"

    placed: str = argument(SHOWN, metavar="PROJECTION")

    def act(self) -> str:
        return self.serve(self.placed, **self.keywords(ExploreOptions))


class Report(Writer, shares=[ReportOptions]):
    """Write one HTML page about a projection, which works offline."""

    command = "report"

    placed: str = argument(SHOWN, metavar="PROJECTION")

    def check(self) -> None:
        super().check()
        if not self.output.lower().endswith((".html", ".htm")):
            raise OptionError("output", f"is {self.output!r}. It should end in .html.")

    def act(self) -> str:
        from armillary.views.report import report

        report(self.placed, self.output, **self.keywords(ReportOptions))
        return f"Wrote {self.output}"
