"""The `map` command, which takes a table to a picture in one step."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Literal

from armillary.commands.base import about
from armillary.commands.fit import FitEmbedding, FitGTM, FitMap, FitPPS, FitSOM
from armillary.commands.view import Serves
from armillary.errors import OptionError
from armillary.options.analysis import DetailOptions, PageOptions, ServerOptions
from armillary.options.base import MODEL, changed, option, options_of
from armillary.options.data import FeatureSettings
from armillary.options.models import (
    EmbeddingOptions,
    MapOptions,
    PPSOptions,
    RefitOptions,
    SOMOptions,
)

if TYPE_CHECKING:
    import xarray as xr

MODELS: dict[str, type[FitMap]] = {
    "embedding": FitEmbedding,
    "som": FitSOM,
    "gtm": FitGTM,
    "pps": FitPPS,
}
SHOWING = ("color", "sky", "no_browser", *options_of(DetailOptions), *options_of(ServerOptions))
BY_MODEL = "depends on the model"


class MakeMap(
    FitMap, Serves, shares=[SOMOptions, PPSOptions, EmbeddingOptions, RefitOptions, DetailOptions]
):
    """Fit a map, project every row onto it, and open the explorer.

    It prints how good the map is. With --output it writes the projection, and does not open the
    explorer. It takes the options of `armillary fit` for its model.
    """

    command = "map"

    model: Literal["embedding", "som", "gtm", "pps"] = option(
        "The kind of map: islands (embedding), a grid of cells (som), a smooth plane (gtm) or a "
        "sphere (pps).",
        "embedding",
        heading=MODEL,
    )
    color: str | None = changed(PageOptions, "color", heading="Server")
    sky: str | None = changed(PageOptions, "sky", heading="Server")
    output: str = changed(
        FitMap,
        "output",
        description="Write the projection to this store or table file, instead of opening the "
        "explorer. Only a .zarr store holds the model too.",
    )
    grid: str | None = changed(MapOptions, "grid", automatic=BY_MODEL)
    nodes: int | None = changed(MapOptions, "n_nodes", automatic=BY_MODEL)
    max_iter: int | None = changed(MapOptions, "max_iter", automatic=BY_MODEL)
    projection: str | None = changed(
        PPSOptions, "projection", default=None, automatic=BY_MODEL, metavar="NAME"
    )

    @property
    def only_prints(self) -> bool:
        return super().only_prints or not self.output

    @property
    def _fit(self) -> FitMap:
        """The `fit` command of the chosen model, with the options that it has."""
        kind = MODELS[self.model]
        return kind(**{key: value for key, value in self.given().items() if key in kind.options()})

    def check(self) -> None:
        for key in self.given():
            takers = [name for name, kind in MODELS.items() if key in kind.options()]
            if takers and self.model not in takers:
                raise OptionError(key, f"needs another --model: {' or '.join(takers)}.")
            if key in SHOWING and self.output:
                raise OptionError(key, "is for the explorer, which does not open with --output.")
        if self.wavelengths and self.reduce:
            raise OptionError("wavelengths", "cannot go with --reduce, whose map is of components.")
        super().check()
        self.check_rows_output()
        self._fit.changed(dry_run=True).check()

    def unfitted(self) -> Any:
        return self._fit.unfitted()

    def train(self, catalogue: "xr.Dataset") -> str:
        from armillary.estimators.checkpoint import checkpoints_for

        if self.compare_nodes:
            return super().train(catalogue)
        if not self.output:
            self._check_page(catalogue)
        with checkpoints_for(self.output) if self.output else nullcontext() as checkpoint:
            model = self._fit.fitted(catalogue, checkpoint)
            written = f", and projected {catalogue.sizes['row']:,} rows into {self.output}"
            outcome = self.outcome(model, written if self.output else "")
            projection = model.project(catalogue)
            if self.output:
                self.write_rows(projection)
                return outcome
        print(outcome, flush=True)
        details = self.keywords(DetailOptions)
        return self.serve(_computed_once(projection), color=self.color, sky=self.sky, **details)

    def _check_page(self, catalogue: "xr.Dataset") -> None:
        """Refuse the explorer's faulty options before the fit, which would otherwise be lost."""
        from armillary.estimators.inputs import accept
        from armillary.estimators.results import RESULTS
        from armillary.estimators.training_data import resolve_features
        from armillary.features import FeatureOptions
        from armillary.features.schema import Schema
        from armillary.views.data.atlas import position_in
        from armillary.views.data.images import fields_of
        from armillary.views.plots.spectra import Spectrum

        components = [f"PC{number + 1}" for number in range(self.reduce or 0)]
        results = dict.fromkeys([*RESULTS, *components], ("row", list[float]()))
        schema = Schema.of(catalogue.isel(row=slice(0)).assign(results))
        if self.color:
            with about("color"):
                schema.tree(self.color)
        with about("sky"):
            position = position_in(schema, self.sky)
        with about("image_url"):
            for name in fields_of(self.image_url, position).values() if self.image_url else ():
                schema.tree(name)
        if wavelengths := self.keywords(DetailOptions).get("wavelengths"):
            options = FeatureOptions(**self.keywords(FeatureSettings))
            Spectrum.of(*resolve_features(accept(catalogue), options), wavelengths)


def _computed_once(projection: "xr.Dataset") -> "xr.Dataset":
    """Keep the results on the cluster or in a temporary store, so that no view computes them."""
    from armillary.progress import current_client
    from armillary.store.columns import row_chunks
    from armillary.store.files import scratch_folder
    from armillary.store.stores import read_store, write_store

    names = projection.attrs["results"]
    results = projection[names].reset_coords(drop=True).drop_attrs(deep=False)
    if current_client():  # its workers may not see this machine's temporary folder
        stored = results.persist()
    else:
        write_store(results, path := scratch_folder() / "results.zarr", kind="catalogue")
        stored = read_store(path, row_chunks(projection))
    return projection.assign({name: stored.variables[name] for name in names})
