"""The simulated sky: galaxies, stars, quasars and a few oddities, with their toy spectra.

Wavelengths are in nanometres, and spectra are flux per unit frequency in arbitrary units.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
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


CLASSES = ("galaxy", "star", "quasar")
ODDITIES = ("none", "variable", "blend", "lens", "emitter")
GALAXY, STAR, QUASAR = range(len(CLASSES))
FAINTEST = 25.5  # true I magnitude

_QUASAR_SHARE = 0.05
_ODD_SHARE = 0.004  # of the objects bright enough for their strangeness to be measured
_FAINTEST_ODDITY = 23.5
_LOG_WAVELENGTH = np.log(CENTRES / CENTRES[SELECTION_BAND])


class Population(NamedTuple):
    magnitudes: Floats  # (band, row)
    radii: Floats  # (band, row), arcseconds, before the seeing
    redshift: Floats  # (row,)


class Truth(NamedTuple):
    objects: Population
    classes: NDArray[np.int8]  # positions in CLASSES
    oddities: NDArray[np.int8]  # positions in ODDITIES


def draw(star_share: Floats, rng: Generator) -> Truth:
    """Draw one object for each entry of `star_share`, which is its probability of being a star."""
    n_rows = len(star_share)
    uniform = rng.random(n_rows)
    classes = np.select([uniform < star_share, uniform > 1 - _QUASAR_SHARE], [STAR, QUASAR], GALAXY)
    members = [np.flatnonzero(classes == code) for code in range(len(CLASSES))]
    drawn = [
        population(len(rows), rng)
        for population, rows in zip((_galaxies, _stars, _quasars), members, strict=True)
    ]
    order = np.empty(n_rows, np.intp)
    order[np.concatenate(members)] = np.arange(n_rows)
    objects = Population(
        *(
            np.concatenate(parts, axis=-1, dtype=np.float32).take(order, axis=-1)
            for parts in zip(*drawn, strict=True)
        )
    )
    return Truth(objects, classes.astype(np.int8), _plant_oddities(objects, rng))


def normal(rng: Generator, *shape: int) -> Floats:
    return rng.standard_normal(shape, np.float32)


def _galaxies(n: int, rng: Generator) -> Population:
    """A red sequence, a blue cloud and Lyman-break galaxies; fainter means farther and smaller."""
    brightness = _number_counts(n, rng, brightest=18, slope=0.22)
    typical = 0.12 + 0.075 * (brightness - 18)
    redshift = typical * rng.standard_gamma(2, n, np.float32) ** (2 / 3) + 0.01
    distant = rng.random(n) < 0.07 * (brightness - 23)
    redshift[distant] = 2.0 + 3.5 * rng.beta(2.2, 2.8, distant.sum())
    redshift = np.minimum(redshift, HIGHEST_REDSHIFT)

    passive = (rng.random(n) < 0.42 * np.exp(-((redshift / 1.3) ** 2))).astype(np.float32)
    youth = rng.random(n, np.float32)
    young = passive * 0.04 * youth**2 + (1 - passive) * (0.25 + 0.75 * youth)
    flux = young * redshifted(young_stars, redshift)
    flux += (1 - young) * redshifted(old_stars, redshift)
    dust = (0.3 - 0.25 * passive) * rng.standard_exponential(n, np.float32)
    extinction = np.minimum(dust, 1.5) * (550 / CENTRES) ** 0.7 * (1 + redshift) ** 0.7

    log_radius = 0.19 * (22 - brightness) - 0.35 * passive - 0.08 * redshift + 0.22 * normal(rng, n)
    # Discs are bluer outside, so they look larger in blue light.
    radii = np.exp(log_radius + (0.08 * passive - 0.1) * _LOG_WAVELENGTH)
    return Population(_magnitudes(flux, extinction, brightness, 0.03, rng), radii, redshift)


def _stars(n: int, rng: Generator) -> Population:
    """Disc M dwarfs, halo stars near the turn-off, and a few white dwarfs."""
    brightness = _number_counts(n, rng, brightest=17, slope=0.05)
    family = np.searchsorted([0.55, 0.94], rng.random(n))
    typical, spread = np.array([[3_400, 5_600, 13_000], [0.13, 0.12, 0.3]], np.float32)[:, family]
    flux = stellar(typical * np.exp(spread * normal(rng, n)))
    metals = 0.1 * normal(rng, n) * (CENTRES[0] / CENTRES) ** 4
    magnitudes = _magnitudes(flux, metals, brightness, 0.015, rng)
    return Population(magnitudes, np.zeros_like(flux), np.zeros(n))


def _quasars(n: int, rng: Generator) -> Population:
    brightness = _number_counts(n, rng, brightest=18.5, slope=0.12)
    redshift = (0.2 + 5.3 * rng.beta(2, 4.5, n)).astype(np.float32)
    flux = redshifted(quasar, redshift)
    tilt = 0.2 * normal(rng, n) * _LOG_WAVELENGTH
    return Population(_magnitudes(flux, tilt, brightness, 0.05, rng), np.zeros_like(flux), redshift)


def _number_counts(n: int, rng: Generator, brightest: float, slope: float) -> Floats:
    """I magnitudes whose counts grow as 10^(slope × magnitude)."""
    growth = 10 ** (slope * (FAINTEST - brightest))
    return brightest + np.log10(1 + (growth - 1) * rng.random(n, np.float32)) / slope


def _magnitudes(
    flux: Floats, dimming: Floats, brightness: Floats, scatter: float, rng: Generator
) -> Floats:
    colours = dimming - 2.5 * np.log10(flux) + scatter * normal(rng, *flux.shape)
    return colours + (brightness - colours[SELECTION_BAND])


def _plant_oddities(objects: Population, rng: Generator) -> NDArray[np.int8]:
    """Turn a few objects into outliers, in place: ordinary values in unusual combinations."""
    magnitudes, radii, _ = objects
    bright = magnitudes[SELECTION_BAND] < _FAINTEST_ODDITY
    odd = np.flatnonzero(bright & (rng.random(len(bright)) < _ODD_SHARE))
    codes = np.zeros(len(bright), np.int8)
    codes[odd] = rng.integers(1, len(ODDITIES), len(odd))
    variable, blend, lens, emitter = (odd[codes[odd] == code] for code in range(1, len(ODDITIES)))

    # Caught high and low in turn by bands that were observed on different nights.
    swing = rng.uniform(0.4, 0.8, len(variable)) * rng.choice([-1, 1], len(variable))
    magnitudes[:, variable] += swing * (-1) ** np.arange(len(BANDS))[:, None]
    # A hot and a cold companion outshine the object at both ends of its spectrum.
    ends = (_LOG_WAVELENGTH - _LOG_WAVELENGTH.mean()) ** 2
    magnitudes[:, blend] -= rng.uniform(1.8, 2.8, len(blend)) * ends
    # A ring of blue arcs around a compact red core.
    radii[:, lens] = rng.uniform(0.6, 1.1, len(lens)) * np.exp(-_LOG_WAVELENGTH)
    # An extreme emission line in one of the inner bands.
    band = rng.integers(1, len(BANDS) - 1, len(emitter))
    magnitudes[band, emitter] -= rng.uniform(1, 1.6, len(emitter))
    return codes
