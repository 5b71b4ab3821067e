"""Text tables that declare their columns, which astropy reads whole: ECSV, IPAC and CDS."""

import warnings
from typing import Any

from astropy.io import ascii
from astropy.units import UnitsWarning

from armillary.catalogue.readers.objects import from_astropy
from armillary.catalogue.readers.source import ReadOptions, Source
from armillary.catalogue.table import Table


def read_ecsv(source: Source, options: ReadOptions) -> Table:
    # Gaia's bulk files spell a gap "null".
    return _read(source, options, format="ecsv", fill_values=[("", "0"), ("null", "0")])


def read_ipac(source: Source, options: ReadOptions) -> Table:
    return _read(source, options, format="ipac")


def read_mrt(source: Source, options: ReadOptions) -> Table:
    return _read(source, options, format="cds")


def _read(source: Source, options: ReadOptions, **how: Any) -> Table:
    with source.open() as file:
        lines = [line.decode(options.encoding) for line in file.read().splitlines()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnitsWarning)  # units are kept as they are written
        return from_astropy(ascii.read(lines, guess=False, **how), str(source))
