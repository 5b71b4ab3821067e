"""The simulated survey: its footprint, its depth and its measurements."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from armillary.datasets import populations
from armillary.datasets.populations import (
    BANDS,
    CLASSES,
    ODDITIES,
    STAR,
    Floats,
    Population,
    normal,
)

UNDETECTED = 99
ZERO_POINT = 23.9  # the AB magnitude of one microjansky
THRESHOLD = 3  # signal-to-noise ratio of a detection
GROUPS = ("galaxy", "galaxy drop-out", "star", "star drop-out")

_DEPTHS = np.array([25.9, 26.8, 26.7, 26.6, 26.4, 24.9, 24.5], np.float32)[:, None]  # 5σ, point
_SEEING = np.array([0.56, 0.52, 0.5, 0.48, 0.46, 0.44, 0.42], np.float32)[:, None]  # a star's Kron
_CALIBRATION = 0.01
_MASKED_SHARE = 0.003
_CENTRE = (53.12, -27.8)
_PER_SQUARE_DEGREE = 100_000
_WIDEST = 60  # degrees; a larger catalogue is denser instead


def observe(span: range, n_rows: int, seed: int, wanted: Collection[str] = ()) -> dict[str, Any]:
    """Return the rows in `span` of a survey: all columns, or at least those `wanted`."""
    columns: dict[str, Any] = {}
    for more in _columns(span, n_rows, seed):
        columns |= more
        if wanted and columns.keys() >= {*wanted}:
            break
    return columns


def _columns(span: range, n_rows: int, seed: int) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng([seed, span.start])
    rows = np.arange(span.start, span.stop)
    east, north = _scan(rows, n_rows, rng)
    # The Milky Way lies to the south, so the first rows are no fair sample.
    truth = populations.draw(0.22 - 0.14 * north, rng)
    yield {"id": rows + 1, "redshift": truth.objects.redshift}
    yield _by_band({"true_mag": truth.objects.magnitudes})
    measured: dict[str, Floats] = {}
    for more in _measure(truth.objects, _depth(east, north), _unobserved(east, north, rng), rng):
        measured |= more
        yield _by_band(more)
    dropped = (measured["mag"] == UNDETECTED).any(axis=0)
    yield _sky_position(east, north, n_rows) | {
        "class": np.array(CLASSES, object)[truth.classes],
        "group": np.array(GROUPS, object)[2 * (truth.classes == STAR) + dropped],
        "oddity": np.array(ODDITIES, object)[truth.oddities],
    }


def _by_band(quantities: dict[str, Floats]) -> dict[str, Floats]:
    return {
        f"{quantity}_{band}": column
        for quantity, columns in quantities.items()
        for band, column in zip(BANDS, columns, strict=True)
    }


def _scan(rows: Any, n_rows: int, rng: Generator) -> tuple[Floats, Floats]:
    """Positions in the unit square: stripes from south to north, each from west to east."""
    n_stripes = int(np.sqrt(n_rows) / 8) + 1
    east, stripe = np.modf((rows + rng.random(len(rows))) * (n_stripes / n_rows))
    return east, (stripe + rng.random(len(rows))) / n_stripes


def _sky_position(east: Floats, north: Floats, n_rows: int) -> dict[str, Floats]:
    side = min(np.sqrt(n_rows / _PER_SQUARE_DEGREE), _WIDEST)
    ra, dec = _CENTRE
    low, high = np.sin(np.radians([dec - side / 2, dec + side / 2]))
    return {
        "ra": ra + (east - 0.5) * side / np.cos(np.radians(dec)),
        "dec": np.degrees(np.arcsin(low + north * (high - low))),
    }


def _depth(east: Floats, north: Floats) -> Floats:
    """The 5σ limits (band, row): deepest where the mosaic's four by four pointings are centred."""
    x, y = (np.cos(8 * np.pi * place.astype(np.float32)) for place in (east, north))
    return _DEPTHS - 0.1 * (x + y)


def _unobserved(east: Floats, north: Floats, rng: Generator) -> Any:
    """Scattered masks, the gaps between the U chips, and a corner that has no infrared."""
    gaps = rng.random((len(BANDS), len(east)), np.float32) < _MASKED_SHARE
    gaps[BANDS.index("U")] |= east * 4 % 1 > 0.97
    gaps[BANDS.index("J") :] |= (east > 0.8) & (north > 0.8)
    return gaps


def _measure(
    objects: Population, depth: Floats, gaps: Any, rng: Generator
) -> Iterator[dict[str, Floats]]:
    true_flux = _flux(objects.magnitudes)
    true_kron = np.sqrt(objects.radii**2 + _SEEING**2)
    # A larger aperture lets in more sky.
    sky = _flux(depth) / 5 * np.sqrt(true_kron / _SEEING)
    sky[gaps] = np.nan
    flux_error = np.sqrt(sky**2 + (_CALIBRATION * true_flux) ** 2)
    flux = true_flux + flux_error * normal(rng, *gaps.shape)
    yield {"flux": flux, "fluxerr": flux_error}

    # Fluxes are forced, so they exist for non-detections too. Magnitudes and radii do not.
    faint = flux < THRESHOLD * flux_error
    significant = np.maximum(flux, THRESHOLD * flux_error)
    magnitude = ZERO_POINT - 2.5 * np.log10(significant)
    relative_error = flux_error / significant
    kron_error = np.where(faint, np.nan, true_kron * (0.015 + 0.4 * relative_error))
    yield {
        "mag": np.where(faint, UNDETECTED, magnitude),
        "magerr": np.where(faint, magnitude, 1.0857 * relative_error),
        "kron": np.abs(true_kron + kron_error * normal(rng, *gaps.shape)),
        "kronerr": kron_error,
    }


def _flux(magnitude: Floats) -> Floats:
    return np.exp((ZERO_POINT - magnitude) * 0.9210340372)
