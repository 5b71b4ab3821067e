"""Toy spectra of galaxies, quasars and stars, and their fluxes through the survey's filters.

Wavelengths are in nanometres, and spectra are flux per unit frequency in arbitrary units.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]

BANDS = "UBVRIJK"
CENTRES = np.array([360, 435, 545, 650, 800, 1250, 2150], np.float32)[:, None]
WIDTHS = np.array([60, 90, 90, 130, 150, 200, 320])[:, None]
SELECTION_BAND = BANDS.index("I")
HIGHEST_REDSHIFT = 5.5
COOLEST, HOTTEST = 2_400, 30_000  # kelvin

_STEPS = 2048
_LYMAN_ALPHA, _LYMAN_LIMIT = 121.6, 91.2


def young_stars(wavelength: Floats) -> Floats:
    """A starburst: nearly flat, with a small Balmer break and [O II], [O III] and Hα."""
    lines = _lines(wavelength, {372.7: 5, 500.7: 12, 656.3: 25}, width=0.02)
    return (1 + 0.6 * _step(wavelength, 370)) * (1 + lines) / (1 + (wavelength / 2200) ** 2)


def old_stars(wavelength: Floats) -> Floats:
    """A passive galaxy: cool giants, the 400 nm break and a trace of ultraviolet."""
    giants = _blackbody(wavelength, 4_400) / _blackbody(np.array(550.0), 4_400)
    return 1.5 * giants * (0.5 + 0.5 * _step(wavelength, 400)) + 0.004


def quasar(wavelength: Floats) -> Floats:
    """An accretion disc with broad lines, and hot dust beyond a micron."""
    lines = {_LYMAN_ALPHA: 9.0, 154.9: 4, 190.9: 2, 279.9: 4, 486.1: 7, 656.3: 25}
    disc = (wavelength / 1000) ** 0.4 * (1 + _lines(wavelength, lines, width=0.02))
    return disc + 0.35 * (wavelength / 1000) ** 2


def redshifted(spectrum: Callable[[Floats], Floats], redshift: Floats) -> Floats:
    """Fluxes (band, row) of a spectrum seen through intergalactic hydrogen."""
    return _look_up(_by_redshift(spectrum), redshift / HIGHEST_REDSHIFT)


def stellar(temperature: Floats) -> Floats:
    """Fluxes (band, row) along the stellar locus."""
    return _look_up(_by_temperature(), np.log(temperature / COOLEST) / np.log(HOTTEST / COOLEST))


@cache
def _by_redshift(spectrum: Callable[[Floats], Floats]) -> Floats:
    observed = _filter_samples()
    emitted = observed / (1 + np.linspace(0, HIGHEST_REDSHIFT, _STEPS))
    forest = np.exp(-0.0036 * (observed / _LYMAN_ALPHA) ** 3.46)
    passed = np.select([emitted < _LYMAN_LIMIT, emitted < _LYMAN_ALPHA], [1e-3, forest], 1)
    return (spectrum(emitted) * passed).mean(axis=1, dtype=np.float32)


@cache
def _by_temperature() -> Floats:
    wavelength, temperature = _filter_samples(), np.geomspace(COOLEST, HOTTEST, _STEPS)
    # The Balmer jump peaks in A stars, and molecules darken the optical light of M dwarfs.
    jump = 0.3 + 0.6 * np.exp(-((np.log(temperature / 9_000) / 0.3) ** 2))
    molecules = 0.9 * (1 - _step(temperature, 3_500, softness=0.08))
    depth = jump * (1 - _step(wavelength, 390)) + molecules * (1 - _step(wavelength, 720))
    return (_blackbody(wavelength, temperature) * np.exp(-depth)).mean(axis=1, dtype=np.float32)


def _filter_samples() -> Floats:
    """Wavelengths (band, sample, 1) across each top-hat filter."""
    return (CENTRES + WIDTHS * np.linspace(-0.5, 0.5, 24))[..., None]


def _look_up(table: Floats, fraction: Floats) -> Floats:
    return table.take((fraction * (_STEPS - 1) + 0.5).astype(np.intp), axis=1, mode="clip")


def _blackbody(wavelength: Floats, temperature: float | Floats) -> Floats:
    return (1000 / wavelength) ** 3 / np.expm1(1.4388e7 / (wavelength * temperature))


def _step(value: Floats, edge: float, softness: float = 0.02) -> Floats:
    return 0.5 + 0.5 * np.tanh(np.log(value / edge) / softness)


def _lines(wavelength: Floats, equivalent_widths: dict[float, float], width: float) -> Floats:
    """Gaussian emission lines, relative to the continuum."""
    total = np.zeros_like(wavelength)
    for centre, strength in equivalent_widths.items():
        sigma = width * centre
        total += strength / (2.5066 * sigma) * np.exp(-0.5 * ((wavelength - centre) / sigma) ** 2)
    return total
