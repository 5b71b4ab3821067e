"""The `project` command, which can also extend a projection as its catalogue grows."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import armillary
from armillary.commands.base import Writer, argument
from armillary.errors import ArmillaryError, OptionError
from armillary.options.base import MODEL, RUNNING, changed, option
from armillary.options.data import GpuOptions, ProjectOptions, TableOptions
from armillary.options.models import PPSOptions

if TYPE_CHECKING:
    import xarray as xr


class Project(Writer, shares=[ProjectOptions, TableOptions, GpuOptions]):
    """Project every row of a catalogue onto a fitted model.

    If the catalogue is not the one that the model was fitted to, say what differs: the names of
    its columns, and how it writes errors, missing values and limits.
    """

    command = "project"

    model: str = argument("A model that `armillary fit` or `classify` wrote.")
    catalogue: str = argument("The rows to project: a catalogue store or a table file.")
    projection: Literal["local", "mean", "mode", "node", "triangle"] | None = changed(
        PPSOptions, "projection", default=None, automatic="as in the model", heading=MODEL
    )
    responsibilities: bool = option(
        "Also store each row's probabilities of the nodes of a GTM or PPS, as a sparse matrix.",
        False,
        heading=MODEL,
    )
    new_rows: bool = option(
        "If the catalogue has grown, keep the output's rows and project only the new ones.",
        False,
        heading=RUNNING,
    )

    @property
    def extends_output(self) -> bool:
        return self.new_rows

    def check(self) -> None:
        super().check()
        self.check_rows_output()
        if self.new_rows and self.writes_table:
            raise OptionError("new_rows", "adds to a store. Give an output that ends in .zarr.")
        if self.responsibilities and (self.new_rows or self.writes_table):
            raise OptionError("responsibilities", "needs a .zarr output, and no --new-rows.")

    def act(self) -> str:
        model, catalogue = armillary.load(self.model), self.open(self.catalogue)
        if "row" not in catalogue.dims:
            raise ArmillaryError(f"{self.catalogue} has no rows. The model comes first.")
        the_map = model.map_ if isinstance(model, armillary.Reduced | armillary.NEC) else model
        if self.projection and not hasattr(the_map, "projection"):
            raise OptionError("projection", f"is for maps, not for a {type(the_map).__name__}.")
        where_to = {"projection": self.projection} if self.projection else {}
        the_map.set_params(gpu=bool(self.gpu), **where_to).check_settings()
        earlier = self._earlier()
        n_rows, n_kept = catalogue.sizes["row"], self._rows_to_keep(earlier, catalogue)
        if n_kept and n_kept == n_rows:
            return f"{self.output} has all {n_rows:,} rows already"
        options = self.keywords(ProjectOptions)
        if self.responsibilities:
            if not isinstance(model, armillary.GTM):
                kind = type(model).__name__
                raise OptionError("responsibilities", f"is for a GTM or PPS, not for a {kind}.")
            options["responsibilities"] = True
        if n_kept:
            fresh = model.project(catalogue.isel(row=slice(n_kept, None)), **options)
            placed = _continued(armillary.open(self.output), fresh, catalogue)
        else:
            placed = model.project(catalogue, **options)
        if self.new_rows:
            placed.attrs["batches"] = _batches(earlier, catalogue)
        self.write_rows(placed, overwrite=self.overwrite or self.new_rows)
        after = f", after the {n_kept:,} that it had" if n_kept else ""
        return f"Placed {n_rows - n_kept:,} rows in {self.output}{after}"

    def _earlier(self) -> dict[str, Any]:
        """The attributes of the output that is to be extended, if there is one."""
        from armillary.store.stores import store_attrs

        output = Path(self.output).expanduser()
        return store_attrs(output) if self.new_rows and output.exists() else {}

    def _rows_to_keep(self, earlier: dict[str, Any], catalogue: "xr.Dataset") -> int:
        """How many of the catalogue's first rows the output holds, as this run would give them."""
        if not earlier:
            return 0
        if not (obstacle := self._obstacle(earlier, catalogue)):
            return earlier["catalogue"]["rows"]
        if not self.overwrite:
            raise ArmillaryError(
                f"Cannot add rows to {self.output}: {obstacle}. Pass --overwrite to start again."
            )
        logging.getLogger(__name__).info("Placing all rows anew: %s", obstacle)
        return 0

    def _obstacle(self, earlier: dict[str, Any], catalogue: "xr.Dataset") -> str | None:
        """Why the output cannot be extended, if it cannot."""
        before, now = earlier["provenance"].get("step", {}), self.writing["provenance"]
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
    """The catalogue's id and count of rows at each addition. A fresh projection keeps them."""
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
