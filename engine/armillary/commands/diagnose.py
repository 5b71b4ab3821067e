from dataclasses import dataclass
from typing import Any, Literal

import armillary
from armillary.commands.base import OptionError, Writer, argument, option
from armillary.commands.options import ReadsMeasurements, ReadsTables, condition, rules
from armillary.commands.text import as_json, as_text


@dataclass(frozen=True, kw_only=True)
class Diagnose(ReadsMeasurements, ReadsTables, Writer):
    """Judge 2-D layouts against their data: a projection's own, or those of UMAP or t-SNE.

    With --output, the first layout and its lifted mesh are saved for `explore` and `project`.
    """

    command = "diagnose"

    catalogue: str = argument("A projection, a catalogue store or a table file.")
    layout: list[str] | None = option(
        "A table of two axes, or a projection, with the same rows.", metavar="FILE", role="input"
    )
    embedding: list[str] | None = option(
        "A layout among the columns: 'x;y', a glob or a matrix column.", metavar="COLUMNS"
    )

    features: list[str] | None = option(
        "A column, a glob or an expression. By default, the model's or the store's.", metavar="X"
    )
    exclude: list[str] | None = option("Drop these from the features.", metavar="COLUMNS")
    transform: list[str] | None = rules("asinh, log, log1p or none.", "[COLUMNS=]NAME")
    scale: Literal["standard", "robust", "none"] | None = option(
        "How to scale the features. By default as the model does, or else not at all."
    )
    weights: str | None = option("The rows' weights.", metavar="COLUMN")
    where: str | None = condition("Judge only such rows.")

    bins: int | None = option("Hexagons across the saved mesh.", metavar="N", least=2)
    sweep: list[int] | None = option("A grid to judge; by default, twelve.", metavar="N")
    buffer: float | None = option("The grid's margin, as a share of the layout.", metavar="X")
    shift: str | None = option("Move the grid's origin by shares of a bin.", metavar="X,Y")
    centroids: Literal["center", "mean"] | None = option("Where a vertex lies on the layout.")
    min_rows: int | None = option("Drop bins with fewer rows.", metavar="N", least=1)
    min_density: float | None = option(
        "Drop bins whose neighbours hold less than this share of the mean count.", metavar="X"
    )
    max_edge: float | None = option("Drop lifted edges over this many medians.", metavar="X")
    neighbors: int | None = option("For trustworthiness and continuity.", metavar="K", least=1)
    seed: int = option("It fixes the samples.", 0, metavar="N", least=0)
    json: bool = option("Print JSON.", False, role="manner")

    @property
    def only_prints(self) -> bool:
        return not self.output

    @property
    def binning(self) -> dict[str, Any]:
        settings = self.keywords(
            "bins", "sweep", "buffer", "centroids", "min_rows", "min_density", "max_edge"
        )
        try:
            shift = {"shift": tuple(map(float, self.shift.split(",")))} if self.shift else {}
        except ValueError:
            raise OptionError("shift", f"is {self.shift!r}. Give two shares: 0.5,0.5.") from None
        return settings | shift

    def check(self) -> None:
        from armillary.analysis.diagnostics.diagnose import Binning

        super().check()
        Binning(**self.binning)

    def act(self) -> str:
        from armillary.analysis.diagnostics.layouts import name_of

        files = self.layout or []
        is_clear = len(set(map(name_of, files))) == len(files)
        layouts: dict[str, Any] = {name_of(path) if is_clear else path: path for path in files}
        layouts |= {text: [*map(str.strip, text.split(";"))] for text in self.embedding or []}
        reading = self.conventions | self.keywords(
            *("features", "exclude", "scale", "weights", "where"),
            transforms="transform",
            n_neighbors="neighbors",
            random_state="seed",
        )
        found = armillary.diagnose(self.open(self.catalogue), layouts, **reading, **self.binning)
        if self.output:
            found.save(self.output, overwrite=self.overwrite)
        mesh = f"{len(found.mesh.bins_):,} vertices and {len(found.mesh.edges_):,} edges"
        report = {"features": found.mesh.features_.names, "mesh": mesh, "saved_in": self.output}
        return (as_json if self.json else as_text)(report | found.placed.attrs["diagnosis"])
