"""Options that several commands share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from armillary.errors import ArmillaryError
from armillary.steps.step import OptionError, Step, flag, option

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, kw_only=True)
class ReadsTables(Step):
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
        from armillary.catalogue import opening

        return opening.open(source, **self.reading)


@dataclass(frozen=True, kw_only=True)
class ReadsMeasurements(Step):
    """How a survey writes its errors, gaps and non-detections."""

    errors: list[str] | None = option(
        "Pair columns with their errors: 'mag_*=magerr_*'.", metavar="PAIR"
    )
    ivar: list[str] | None = option("Pair columns with inverse variances.", metavar="PAIR")
    error_floor: list[str] | None = option("The least error to believe.", metavar="[COLUMNS=]VALUE")
    missing: list[str] | None = option(
        "A value that means not observed.", metavar="[COLUMNS=]VALUE"
    )
    undetected: list[str] | None = option(
        "A value that means not detected.", metavar="[COLUMNS=]VALUE"
    )
    limit_flags: list[str] | None = option(
        "Pair columns with the flags that mark their limits: 'F*=l_F*'.", metavar="PAIR"
    )
    limit: list[str] | None = option(
        "The side of the limits, and their column or number: 'mag_*>magerr_*'.", metavar="RULE"
    )

    @property
    def conventions(self) -> dict[str, Any]:
        return self.keywords(*own_options(ReadsMeasurements))

    def check(self) -> None:
        from armillary.catalogue.features.options import FeatureOptions

        super().check()
        for name, rules in self.conventions.items():
            try:
                FeatureOptions(**{name: rules}).rules(name)
            except ArmillaryError as error:
                raise OptionError(name, str(error).removeprefix(f"{flag(name)} ")) from None


@dataclass(frozen=True, kw_only=True)
class UsesGpus(Step):
    gpu: bool = option("Compute on GPUs, one for each worker.", False)

    def check(self) -> None:
        from armillary.fitting import cluster_files, devices

        super().check()
        if self.gpu and cluster_files.is_here(self.on):
            devices.require_gpu()


def own_options(group: type[Step]) -> list[str]:
    return list(group.__annotations__)
