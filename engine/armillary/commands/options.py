"""Options that several commands share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from armillary.commands.base import Command, option

if TYPE_CHECKING:
    import xarray as xr


def rules(help: str, metavar: str = "[COLUMNS=]VALUE") -> Any:
    """A repeating option that says something of some columns."""
    return option(help, metavar=metavar, parse=_parse_rules)


def condition(help: str) -> Any:
    return option(help, metavar="CONDITION", parse=_parse_condition)


def _parse_rules(name: str, texts: list[str]) -> object:
    from armillary.features.options import parse_rules

    return parse_rules("transforms" if name == "transform" else name, texts)


def _parse_condition(_: str, text: str) -> object:
    from armillary.features.expression import parse

    return parse(text)


@dataclass(frozen=True, kw_only=True)
class ReadsTables(Command):
    """What a table file cannot say for itself."""

    format: str | None = option("The file's format, if it is not recognised.", metavar="NAME")
    table: str | None = option("Which HDU, table, array, group or layer.", metavar="NAME")
    transpose: bool | None = option("Take a matrix's columns as the rows.")
    delimiter: str | None = option("Of a text table; ' ' is any run of blanks.", metavar="SIGN")
    decimal: Literal[".", ","] | None = option("The decimal mark of a text table.")
    names: list[str] | None = option("Names for a text table with no header.", metavar="NAME")
    skip: int | None = option("Lines to skip at the top of a text table.", metavar="N", least=0)
    text: list[str] | None = option("Columns that only look like numbers.", metavar="COLUMNS")
    encoding: str | None = option("Of a text table that is not UTF-8.", metavar="NAME")

    @property
    def reading(self) -> dict[str, Any]:
        return self.keywords(*own_options(ReadsTables))

    def open(self, source: str) -> "xr.Dataset":
        from armillary.io import opener

        return opener.open(source, **self.reading)


@dataclass(frozen=True, kw_only=True)
class ReadsMeasurements(Command):
    """How a survey writes its errors, gaps and non-detections."""

    errors: list[str] | None = rules("Pair columns with their errors: 'mag_*=magerr_*'.", "PAIR")
    ivar: list[str] | None = rules("Pair columns with inverse variances.", "PAIR")
    error_floor: list[str] | None = rules("The least error to believe.")
    missing: list[str] | None = rules("A value that means not observed.")
    undetected: list[str] | None = rules("A value that means not detected.")
    limit_flags: list[str] | None = rules(
        "Pair columns with the flags that mark their limits: 'F*=l_F*'.", "PAIR"
    )
    limit: list[str] | None = rules(
        "The side of the limits, and their column or number: 'mag_*>magerr_*'.", "RULE"
    )

    @property
    def conventions(self) -> dict[str, Any]:
        return self.keywords(*own_options(ReadsMeasurements))


@dataclass(frozen=True, kw_only=True)
class ReadsCounts(Command):
    """What raw counts need before they are reduced."""

    normalize: bool | None = option(
        "Scale each cell's counts to their mean total, before --transform log1p."
    )
    library_size: float | None = option("Normalise to this total instead.", metavar="X")
    min_genes: int | None = option("Train on cells with so many genes.", metavar="N", least=0)
    min_counts: float | None = option("Train on cells with so many counts.", metavar="X", least=0)
    min_cells: int | None = option("Use genes that so many cells have.", metavar="N", least=0)

    @property
    def counting(self) -> dict[str, Any]:
        return self.keywords(*own_options(ReadsCounts))


@dataclass(frozen=True, kw_only=True)
class UsesGpus(Command):
    gpu: bool = option("Compute on GPUs, one for each worker.", False)

    def check(self) -> None:
        from armillary.parallel import cluster_config
        from armillary.parallel.gpu import require_gpu

        super().check()
        if self.gpu and cluster_config.is_here(self.on):
            require_gpu()


@dataclass(frozen=True, kw_only=True)
class NamesGenes(Command):
    """What to test clusters for."""

    sets: list[str] | None = option(
        "Gene sets to test: a .gmt file or a GO-slim mapping.", metavar="FILE", role="input"
    )
    ids: str | None = option("The genes' names, if not the catalogue's ids.", metavar="COLUMN")
    reference: str | None = option("Labels to compare the clusters with.", metavar="COLUMN")


def own_options(group: type) -> list[str]:
    return list(group.__annotations__)
