"""Text tables that declare their columns, which astropy reads whole: ECSV, IPAC and CDS."""

import re
import warnings
from collections.abc import Callable
from functools import partial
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


def read_cds(source: Source, options: ReadOptions) -> Table:
    """A VizieR catalogue as it is downloaded: bare rows, which the ReadMe beside them describes."""
    reader = ascii.Cds(readme=str(source.beside("ReadMe").local))
    reader.data.table_name = source.plain_name
    return _parse(source, options, reader.read)


def _read(source: Source, options: ReadOptions, **how: Any) -> Table:
    return _parse(source, options, partial(ascii.read, guess=False, **how))


def _parse(source: Source, options: ReadOptions, parse: Callable[[list[str]], Any]) -> Table:
    with source.open() as file:
        lines = re.split(r"\r\n?|\n", file.read().decode(options.encoding).rstrip("\r\n"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnitsWarning)  # units are kept as they are written
        return from_astropy(parse(lines), str(source))
