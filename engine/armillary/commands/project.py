import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import armillary
from armillary.commands.base import OptionError, Writer, argument, option
from armillary.commands.options import ReadsMeasurements, ReadsTables, UsesGpus, condition, rules
from armillary.errors import ArmillaryError

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, kw_only=True)
class Project(ReadsMeasurements, ReadsTables, UsesGpus, Writer):
    """Place every row of a catalogue on a map.

    For another survey, give its names, and whatever it writes differently: errors, gaps, limits.
    """

    command = "project"

    model: str = argument("A fitted map.")
    catalogue: str = argument("A catalogue store or a table file.")
    column: list[str] | None = rules(
        "The model's name for a column, and the catalogue's: 'mag_g=G_AUTO'.", "PAIR"
    )
    absent: list[str] | None = option("Columns that this survey lacks.", metavar="COLUMNS")
    force: bool | None = option("Go on although units or ranges differ from the model's.")
    where: str | None = condition("Flag the rows by this, not by the fit's condition.")
    projection: Literal["mean", "mode", "node", "triangle"] | None = option(
        "Where a row is placed, if not as the model says."
    )
    new_rows: bool = option(
        "If the catalogue has grown, keep the output's rows and place only the new ones.", False
    )

    @property
    def extends_output(self) -> bool:
        return self.new_rows

    def act(self) -> str:
        from armillary.io.projections import write_projection

        model, catalogue = armillary.load(self.model), self.open(self.catalogue)
        if "row" not in catalogue.dims:
            raise ArmillaryError(f"{self.catalogue} has no rows. The model comes first.")
        placer = model.map_ if isinstance(model, armillary.Reduced | armillary.NEC) else model
        if self.projection and not hasattr(placer, "projection"):
            raise OptionError("projection", f"is for maps, not for a {type(placer).__name__}.")
        placer.set_params(gpu=self.gpu, **self.keywords("projection")).check_settings()
        earlier = self._earlier()
        n_rows, n_kept = catalogue.sizes["row"], self._rows_to_keep(earlier, catalogue)
        if n_kept and n_kept == n_rows:
            return f"{self.output} has all {n_rows:,} rows already"
        options = self.conventions | self.keywords("absent", "force", "where", columns="column")
        if n_kept:
            fresh = model.project(catalogue.isel(row=slice(n_kept, None)), **options)
            placed = _continued(armillary.open(self.output), fresh, catalogue)
        else:
            placed = model.project(catalogue, **options)
        if self.new_rows:
            placed.attrs["batches"] = _batches(earlier, catalogue)
        write_projection(placed, self.output, overwrite=self.overwrite or self.new_rows)
        after = f", after the {n_kept:,} that it had" if n_kept else ""
        return f"Placed {n_rows - n_kept:,} rows in {self.output}{after}"

    def _earlier(self) -> dict[str, Any]:
        """The attributes of the output that is to be extended, if there is one."""
        from armillary.store.stores import store_attrs

        output = Path(self.output).expanduser()
        return store_attrs(output) if self.new_rows and output.exists() else {}

    def _rows_to_keep(self, earlier: dict[str, Any], catalogue: "xr.Dataset") -> int:
        """How many of the catalogue's first rows the output holds, placed just as they would be."""
        if not earlier:
            return 0
        if not (obstacle := self._obstacle(earlier, catalogue)):
            return earlier["catalogue"]["rows"]
        if not self.overwrite:
            raise ArmillaryError(
                f"Cannot add rows to {self.output}: {obstacle}. Pass --overwrite to place all anew."
            )
        logging.getLogger(__name__).info("Placing all rows anew: %s", obstacle)
        return 0

    def _obstacle(self, earlier: dict[str, Any], catalogue: "xr.Dataset") -> str | None:
        from armillary.commands.provenance import record_of

        before, now = earlier["provenance"].get("step", {}), record_of(self)
        if not _holds_first_rows(earlier, catalogue):
            return f"it does not hold the first rows of {self.catalogue}"
        if before.get("inputs", {}).get("model") != now["inputs"]["model"]:
            return "it was made with another model"
        if before["settings"] | {"new_rows": True} != now["settings"]:
            return "it was made with other settings"
        return None if before["code"] == now["code"] else "it was made by another version"


def _holds_first_rows(earlier: dict[str, Any], catalogue: "xr.Dataset") -> bool:
    lineage = [catalogue.attrs["id"], *catalogue.attrs.get("grew_from", [])]
    return "catalogue" in earlier and earlier["catalogue"]["id"] in lineage


def _batches(earlier: dict[str, Any], catalogue: "xr.Dataset") -> list[list[Any]]:
    """The catalogue's id and count of rows at each addition. They outlast a placing anew."""
    latest = [catalogue.attrs["id"], catalogue.sizes["row"]]
    if not _holds_first_rows(earlier, catalogue):
        return [latest]
    before = earlier.get("batches", [[earlier["catalogue"]["id"], earlier["catalogue"]["rows"]]])
    return [*before, latest] if latest[1] > before[-1][1] else before


def _continued(earlier: "xr.Dataset", fresh: "xr.Dataset", catalogue: "xr.Dataset") -> "xr.Dataset":
    import xarray as xr

    from armillary.features.projected import TAG
    from armillary.io.projections import attach

    names = fresh.attrs["results"]
    # Without their encoding, the earlier rows no longer protect the output that they continue.
    results = xr.concat([earlier[names], fresh[names]], "row").drop_encoding()
    results.attrs = fresh.attrs
    return attach(results, catalogue, fresh.attrs[TAG].model)
