"""Options for reading and writing tables, and for choosing features from their columns."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from armillary.options.base import (
    COUNTS,
    FEATURES,
    MEASUREMENTS,
    READING,
    RUNNING,
    changed,
    condition,
    group,
    option,
    rules,
)

Names: TypeAlias = str | Sequence[str] | None
Rules: TypeAlias = str | float | Sequence[str | float] | Mapping[str, Any] | None
Provenance: TypeAlias = Mapping[str, Any] | None

TRANSFORMS = ("asinh", "log", "log2", "log10", "log1p", "none")


def seed_option(purpose: str, **details: Any) -> Any:
    """Declare `--seed`, whose Python keyword is `seed` or `random_state`."""
    description = f"Random seed for {purpose}."
    return option(description, 0, key="seed", least=0, always_recorded=True, **details)


def weights_option(row: str = "row") -> Any:
    return option(f"A column or expression that gives the weight of each {row}.", metavar="COLUMN")


@group(RUNNING)
class ConnectOptions:
    on: str | int | None = option(
        "Where to compute: a number of local workers, a Dask scheduler's address or file, or a "
        "cluster file (.toml).",
        automatic="this machine's threads",
        metavar="WHERE",
        role="execution",
    )


@group(RUNNING)
class GpuOptions:
    gpu: bool = option("Compute on GPUs, with one device for each worker.", False)


@group(RUNNING)
class OutputOptions:
    overwrite: bool = option("Replace the output if it exists.", False, role="execution")
    provenance: Provenance = option(
        "A record of how the output was made, which is stored with it as JSON. Commands pass "
        "their settings and the fingerprints of their inputs.",
        python_only=True,
    )


@group(READING)
class TableOptions:
    """What a table file cannot say about itself. Stores record these in this order."""

    format: str | None = option(
        "The format of the file, such as text, fits or parquet.",
        automatic="detected",
        metavar="NAME",
    )
    table: str | int | None = option(
        "Which FITS extension, sheet, array, group or AnnData layer to read, if the file holds "
        "several.",
        metavar="NAME",
    )
    transpose: bool = option(
        "Read the columns of a matrix as rows, as when genes are rows and you map cells.", False
    )
    delimiter: str | None = option(
        "The character between the cells of a text table. A space stands for any run of blanks.",
        automatic="detected",
        metavar="CHAR",
    )
    decimal: str | None = option(
        "The decimal mark of a text table.", automatic="detected", choices=(".", ",")
    )
    names: Sequence[str] | None = option(
        "The column names of a text table that has no header.", metavar="NAME"
    )
    skip: int | None = option(
        "The number of lines to skip at the top of a text table.", automatic="detected", least=0
    )
    text: Sequence[str] = option(
        "Columns to keep as text although they look like numbers, such as ids.",
        (),
        metavar="COLUMNS",
    )
    encoding: str = option(
        "The encoding of a text table, such as cp1252.",
        "utf-8-sig",
        automatic="UTF-8",
        metavar="NAME",
    )


@group("The sky")
class SkyOptions:
    sky: str | tuple[str, str] | None = option(
        "The columns of right ascension and declination. They are in degrees, unless they have "
        "another unit or are sexagesimal text.",
        automatic="found by their UCDs, names and units",
        metavar="RA,DEC",
    )


@group(MEASUREMENTS)
class MissingOptions:
    missing: Rules = rules(
        "A value that means not observed, in all columns or in some, as in --missing 'z=-99'."
    )


@group(MEASUREMENTS)
class LimitOptions:
    """How a table writes its non-detections."""

    undetected: Rules = rules(
        "A value that means below the detection limit, as in --undetected 'mag_*=99'. Give the "
        "limit with --limit."
    )
    limit_flags: Rules = rules(
        "Pair columns with flags that mark some values as limits, as in --limit-flags 'F*=l_F*'.",
        "PAIR",
    )
    limit: Rules = rules(
        "The side of the limit on which an undetected value lies, and the column or number that "
        "gives the limit, as in --limit 'mag_*>magerr_*'.",
        "RULE",
    )


@group(MEASUREMENTS)
class MeasurementOptions(LimitOptions, MissingOptions):
    """How a table writes its errors, missing values and non-detections."""

    errors: Rules = rules(
        "Pair columns with their standard errors, as in --errors 'mag_*=magerr_*'.", "PAIR"
    )
    ivar: Rules = rules(
        "Pair columns with their inverse variances, as in --ivar 'flux=flux_ivar'.", "PAIR"
    )
    error_floor: Rules = rules(
        "An amount to add to the errors in quadrature: a number, or a share of the value such "
        "as 5%."
    )


@group(FEATURES)
class FeatureSettings(MeasurementOptions):
    """The feature options: which columns to use, and how to read them.

    A rule is text as on the command line (`"mag_*=magerr_*"`), a list of such, or a dict
    (`{"mag_*": "magerr_*"}`; for `limit`, `{"mag_*": ">magerr_*"}`). A later rule wins.
    """

    features: Names = option(
        "The columns to use: a name, a glob such as 'mag_*', or an expression such as 'u - g' "
        "or 'X - mean(X)'.",
        automatic="a matrix's columns, or the features that the store records",
        metavar="COLUMNS",
    )
    exclude: Names = option("Names or globs to leave out of the features.", metavar="COLUMNS")
    transforms: Rules = rules(
        f"Transform all features or some by one of {', '.join(TRANSFORMS)}, as in "
        "--transform 'flux_*=asinh'.",
        "[COLUMNS=]NAME",
        key="transform",
    )
    variable_genes: int | None = option(
        "Use only this many of the features: those with the largest variance, or after "
        "--normalize those that vary most for their mean count.",
        least=1,
    )
    weights: str | None = weights_option()
    where: str | None = condition("Use only the rows that meet a condition, such as 'mag_i < 25'.")


@group(COUNTS)
class CountOptions:
    """How to prepare raw counts, whose rows are cells and whose columns are genes."""

    normalize: bool = option(
        "Scale each cell's counts to the mean total of all cells, before any --transform.", False
    )
    library_size: float | None = option("Scale each cell's counts to this total instead.", above=0)
    min_genes: int | None = option(
        "Train only on cells in which at least this many genes are detected.", least=0
    )
    min_counts: float | None = option(
        "Train only on cells with at least this many counts.", least=0
    )
    min_cells: int | None = option(
        "Use only genes that are detected in at least this many of those cells.", least=0
    )


@group("Using another catalogue")
class ProjectOptions(MeasurementOptions):
    columns: Rules = rules(
        "Pair the model's name for a column with the catalogue's name or an expression, as in "
        "--column 'mag_g=G_AUTO'.",
        "PAIR",
        key="column",
    )
    absent: Names = option(
        "Columns of the model that this catalogue lacks. They count as missing.", metavar="COLUMNS"
    )
    force: bool = option("Go on even if units or ranges differ from the training data's.", False)
    where: str | None = condition(
        "Mark the rows that meet this condition as `selected`. All rows are projected.",
        automatic="the condition of the fit",
    )


@group("Rows and columns")
class IngestOptions(LimitOptions, TableOptions, OutputOptions):
    columns: Names = option(
        "Keep only these names or globs. A column named here may be absent from some files.",
        automatic="all",
        metavar="COLUMNS",
    )
    exclude: Names = option("Drop these names or globs.", metavar="COLUMNS")
    where: str | None = condition("Keep only the rows that meet a condition, such as 'mag_i < 25'.")
    sample: float | None = option(
        "Keep a random sample of those rows: a share below 1, or a number of rows.", metavar="N"
    )
    seed: int = seed_option("drawing the sample")
    missing: Rules = rules("A value to store as missing, as in --missing 'z=-99'.")
    join: str | Any = option(
        "A second table whose columns are added to the matching rows. For a join by id, it must "
        "fit in memory.",
        metavar="FILE",
        role="input",
    )
    join_on: str | Mapping[str, str] | None = option(
        "The id column by which --join matches rows: `file` for a sample sheet, or `sample` for "
        "the columns of a matrix. Write OURS=THEIRS if its names differ. `sky` matches each row "
        "to the nearest position within --radius.",
        metavar="ID|OURS=THEIRS|sky",
    )
    radius: str | Any = option(
        "The largest separation of a match by position, with its unit, such as 1arcsec.",
        metavar="ANGLE",
    )
    sky: str | tuple[str, str] | None = changed(
        SkyOptions, "sky", metavar="RA,DEC[=RA,DEC]", heading="Rows and columns"
    )
    append: bool = option(
        "Add to an existing output the files that it does not hold yet.", False, heading=RUNNING
    )


@group("Simulation")
class SimulateOptions(OutputOptions):
    rows: int = option(
        "The number of objects.", 1_000_000, least=1, most=10**11, always_recorded=True
    )
    seed: int = seed_option("the simulation. With --rows, it fixes every value")
    columns: Names = option(
        "Names or globs of the columns to keep. The catalogue then records no features.",
        automatic="all",
        metavar="COLUMNS",
    )


@group("Rows and columns")
class ExportOptions(LimitOptions, OutputOptions):
    columns: Names = option(
        "Names or globs of the catalogue's columns to write beside the results.",
        automatic="all for a table, and none for an AnnData",
        metavar="COLUMNS",
    )
    exclude: Names = option(
        "Names or globs of columns to leave out. They may be results.", metavar="COLUMNS"
    )
    where: str | None = condition(
        "Write only the rows that meet a condition, such as 'node == 12'."
    )
    missing: Rules = rules("A value that --where treats as missing. It is written unchanged.")
    nodes: bool = option("Write a line for each node of the map, not for each row.", False)
    into: str | Any = option(
        "An AnnData file. The .h5ad output is a copy of it with the results added.",
        metavar="FILE.h5ad",
        role="input",
    )
    prefix: str = option(
        "The prefix of the coordinates' names (map_x) and of the keys in an AnnData (X_map).",
        "map",
        metavar="TEXT",
    )
    overwrite: bool = changed(
        OutputOptions,
        "overwrite",
        description="Replace the output if it exists, and an AnnData's keys of the same names.",
    )
