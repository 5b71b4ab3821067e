"""What is really in the sky: galaxies, stars and quasars, and a few oddities among them."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from armillary.catalogue.simulate import spectra
from armillary.catalogue.simulate.spectra import BANDS, CENTRES, Floats

CLASSES = ("galaxy", "star", "quasar")
ODDITIES = ("none", "variable", "blend", "lens", "emitter")
GALAXY, STAR, QUASAR = range(len(CLASSES))
FAINTEST = 25.5  # true I magnitude

_QUASAR_SHARE = 0.05
_ODD_SHARE = 0.004  # of the objects bright enough for their strangeness to be measured
_FAINTEST_ODDITY = 23.5
_LOG_WAVELENGTH = np.log(CENTRES / CENTRES[spectra.SELECTION_BAND])


class Population(NamedTuple):
    magnitudes: Floats  # (band, row)
    radii: Floats  # (band, row), arcseconds, before the seeing
    redshift: Floats  # (row,)


class Truth(NamedTuple):
    objects: Population
    classes: NDArray[np.int8]  # places in CLASSES
    oddities: NDArray[np.int8]  # places in ODDITIES


def draw(star_share: Floats, rng: Generator) -> Truth:
    """One object for each entry of `star_share`, the chance that it is a star."""
    n_rows = len(star_share)
    lot = rng.random(n_rows)
    classes = np.select([lot < star_share, lot > 1 - _QUASAR_SHARE], [STAR, QUASAR], GALAXY)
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
    redshift = np.minimum(redshift, spectra.HIGHEST_REDSHIFT)

    passive = (rng.random(n) < 0.42 * np.exp(-((redshift / 1.3) ** 2))).astype(np.float32)
    youth = rng.random(n, np.float32)
    young = passive * 0.04 * youth**2 + (1 - passive) * (0.25 + 0.75 * youth)
    flux = young * spectra.redshifted(spectra.young_stars, redshift)
    flux += (1 - young) * spectra.redshifted(spectra.old_stars, redshift)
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
    flux = spectra.stellar(typical * np.exp(spread * normal(rng, n)))
    metals = 0.1 * normal(rng, n) * (CENTRES[0] / CENTRES) ** 4
    magnitudes = _magnitudes(flux, metals, brightness, 0.015, rng)
    return Population(magnitudes, np.zeros_like(flux), np.zeros(n))


def _quasars(n: int, rng: Generator) -> Population:
    brightness = _number_counts(n, rng, brightest=18.5, slope=0.12)
    redshift = (0.2 + 5.3 * rng.beta(2, 4.5, n)).astype(np.float32)
    flux = spectra.redshifted(spectra.quasar, redshift)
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
    return colours + (brightness - colours[spectra.SELECTION_BAND])


def _plant_oddities(objects: Population, rng: Generator) -> NDArray[np.int8]:
    """Alter a few objects in place, so that ordinary values come in combinations that are not."""
    magnitudes, radii, _ = objects
    bright = magnitudes[spectra.SELECTION_BAND] < _FAINTEST_ODDITY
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
