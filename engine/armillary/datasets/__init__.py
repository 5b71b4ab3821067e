"""`armillary.simulate`: a simulated deep survey of any size, with the true values beside it."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from operator import itemgetter
from os import PathLike
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from armillary.checks import takes
from armillary.datasets.survey import THRESHOLD, UNDETECTED, observe
from armillary.features.options import listed
from armillary.features.schema import Schema
from armillary.options.data import Names, Provenance, SimulateOptions
from armillary.parallel.lazy import even_chunks

# Part of what a seed means: each run of this many rows has its own random stream.
STREAM_ROWS = 2**18

FEATURES = {
    "features": ["mag_*", "flux_*", "kron_*"],
    "errors": ["mag_*=magerr_*", "flux_*=fluxerr_*", "kron_*=kronerr_*"],
    "undetected": [f"mag_*={UNDETECTED}"],
    "limit": ["mag_*>magerr_*"],
    "transforms": ["flux_*=asinh"],
}

_MEANINGS = {
    "id": ("", "Running number"),
    "ra": ("deg", "Right ascension"),
    "dec": ("deg", "Declination"),
    "mag": ("mag", f"AB magnitude in {{}}; {UNDETECTED} if not detected"),
    "magerr": ("mag", f"Error of mag_{{}}, or the {THRESHOLD}-sigma limit if not detected"),
    "flux": ("uJy", "Forced flux in {}"),
    "fluxerr": ("uJy", "Error of flux_{}"),
    "kron": ("arcsec", "Kron radius in {}; missing if not detected"),
    "kronerr": ("arcsec", "Error of kron_{}"),
    "true_mag": ("mag", "True AB magnitude in {}"),
    "redshift": ("", "True redshift"),
    "class": ("", "True class: galaxy, star or quasar"),
    "group": ("", "Star or galaxy (with the quasars); a drop-out if undetected in any band"),
    "oddity": ("", "The kind of planted oddity, or none"),
}


@takes(SimulateOptions)
def simulate(
    output: str | PathLike[str] | None = None,
    *,
    rows: int = SimulateOptions.rows,
    seed: int = SimulateOptions.seed,
    columns: Names = None,
    overwrite: bool = False,
    provenance: Provenance = None,
) -> xr.Dataset:
    """Simulate a catalogue of galaxies, stars and quasars, observed in the bands UBVRIJK.

    The catalogue has measurement errors, missing values, non-detections and a few planted
    outliers. It records its 21 features with their errors and limits, so a fit needs no options.
    The true `class`, `redshift` and `oddity` of each row are there for testing a map.

    Parameters
    ----------
    output : str or path-like, optional
        The store to write. By default nothing is written, and rows are made as they are read.

    Returns
    -------
    xarray.Dataset
        A lazy catalogue, with one variable for each column.

    Examples
    --------
    >>> import armillary as arm
    >>> catalogue = arm.simulate(rows=500)
    >>> catalogue.sizes["row"]
    500
    >>> sorted(set(catalogue["class"].values))
    ['galaxy', 'quasar', 'star']
    """
    survey = _lazy_survey(rows, seed)
    if columns:
        schema = Schema.of(survey)
        survey = _lazy_survey(rows, seed, [*schema.matching(schema.patterns(listed(columns)))])
        del survey.attrs["features"]
    if output is None:
        return survey

    from armillary.io import opener
    from armillary.store import stores

    stores.write_store(survey, output, kind="catalogue", overwrite=overwrite, provenance=provenance)
    return opener.open(output)


def _lazy_survey(rows: int, seed: int, wanted: Sequence[str] = ()) -> xr.Dataset:
    sizes = even_chunks(rows, STREAM_ROWS)
    blocks = da.map_blocks(
        partial(_observe_block, rows, seed, wanted),
        name="-".join([f"survey-{rows}-{seed}", *wanted]),
        chunks=((1,) * len(sizes),),
        meta=np.empty(0, object),
    )
    examples = observe(range(1), rows, seed)
    names = wanted or sorted(examples, key=lambda name: [*_MEANINGS].index(_parts(name)[0]))
    columns = {
        name: (
            "row",
            blocks.map_blocks(itemgetter(name), chunks=(sizes,), meta=examples[name][:0]),
            _attributes(name),
        )
        for name in names
    }
    attrs = {
        "kind": "catalogue",
        "features": deepcopy(FEATURES),
        "simulation": {"rows": rows, "seed": seed},
    }
    return xr.Dataset(columns, attrs=attrs)


def _observe_block(
    rows: int, seed: int, wanted: Sequence[str], block_id: tuple[int]
) -> dict[str, Any]:
    start = block_id[0] * STREAM_ROWS
    return observe(range(start, min(start + STREAM_ROWS, rows)), rows, seed, wanted)


def _parts(name: str) -> tuple[str, str]:
    """A column's quantity, and its band if it has one."""
    quantity, _, band = name.rpartition("_")
    return quantity or name, band


def _attributes(name: str) -> dict[str, str]:
    quantity, band = _parts(name)
    units, description = _MEANINGS[quantity]
    return {"description": description.format(band)} | ({"units": units} if units else {})
