"""Arithmetic on positions in the sky, which are in degrees. NaN marks a missing one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError

MAX_ORDER = 29  # of HEALPix, whose pixel numbers then fill 64 bits
POLE = 90.00001  # in float32, π/2 radians are a little over 90 degrees

# The degrees in each unit of angle, as tables spell it.
DEGREES = {
    **dict.fromkeys(["deg", "degree", "degrees"], 1.0),
    **dict.fromkeys(["rad", "radian", "radians"], 180 / np.pi),
    **dict.fromkeys(["h", "hr", "hour", "hours", "hourangle"], 15.0),
    "arcmin": 1 / 60,
    "arcsec": 1 / 3600,
    "mas": 1 / 3_600_000,
}
_SEXAGESIMAL = (
    r"^(?P<sign>[-+−]?)(?P<whole>\d\d?)[{}:\s]\s*(?P<minutes>[0-5]?\d(?:\.\d*)?)"
    r"""(?:[m'′:\s]\s*(?P<seconds>[0-5]?\d(?:\.\d*)?|60(?:\.0*)?))?[ms'"′″]?$"""
)


def from_sexagesimal(cells: Any, form: str, name: str) -> NDArray[np.float64]:
    """Degrees from text such as 10:00:24.5 or 10 00 24.5. `form` is "hms" or "dms"."""
    import pyarrow as pa
    import pyarrow.compute as pc

    is_hours = form == "hms"
    text = pc.utf8_trim_whitespace(pa.array(np.ravel(cells).astype(object), pa.string()))
    parts = pc.extract_regex(text, _SEXAGESIMAL.format("h" if is_hours else "d°"))
    sign, *digits = parts.flatten()
    whole, minutes, seconds = (
        np.asarray(pc.if_else(pc.equal(part, ""), "0", part).cast(pa.float64())) for part in digits
    )
    size = whole + minutes / 60 + seconds / 3600
    is_written = np.asarray(pc.not_equal(text, "").fill_null(False))
    if (wrong := is_written & ~(size <= (24 if is_hours else 90))).any():
        # A single stray word turns a column of plain numbers into text.
        is_word = wrong & np.asarray(pc.match_substring_regex(text, r"[^-+.\d]").fill_null(False))
        cell = text[(is_word if is_word.any() else wrong).argmax()].as_py()
        example = "10:00:24.5, in hours" if is_hours else "-02:12:30, in degrees"
        raise ArmillaryError(
            f"{name} holds {cell!r:.60}, which is not an angle such as "
            f"{example}. Correct it, or name a word for a missing value with --missing."
        )
    is_negative = np.asarray(pc.is_in(sign, pa.array(["-", "−"])))
    return (np.where(is_negative, -size, size) * (15 if is_hours else 1)).reshape(np.shape(cells))


def check_position(ra: Any, dec: Any, names: str) -> None:
    """Stop at a position that is not on the sky. `names` says where the values come from."""
    # A survey that crosses 0h may count on below 0 or beyond 360 degrees.
    for angle, values, least, most in (
        ("declination", dec, -POLE, POLE),
        ("right ascension", ra, -360, 720),
    ):
        if np.any(wrong := (values < least) | (values > most)):
            raise ArmillaryError(
                f"The position {names} has the impossible {angle} of "
                f"{np.extract(wrong, values)[0]:g} degrees. Check the order and the units of the "
                "two, or declare a code for missing positions with --missing."
            )


def separation(ra: Any, dec: Any, other_ra: Any, other_dec: Any) -> Any:
    """The angle between two positions, by the haversine formula, which is exact for small ones."""
    across, up = (np.sin(np.radians(step) / 2) ** 2 for step in (ra - other_ra, dec - other_dec))
    haversine = up + across * np.cos(np.radians(dec)) * np.cos(np.radians(other_dec))
    return np.degrees(2 * np.arcsin(np.sqrt(np.clip(haversine, 0, 1))))


def healpix(ra: Any, dec: Any, order: int) -> NDArray[np.int64]:
    """Each position's pixel in the nested scheme, or -1 where the position is missing."""
    from astropy.units import deg
    from astropy_healpix import lonlat_to_healpix

    is_known = np.isfinite(ra + dec)
    ra, dec = np.where(is_known, ra % 360, 0), np.where(is_known, np.clip(dec, -90, 90), 0)
    pixels = lonlat_to_healpix(ra << deg, dec << deg, 2**order, order="nested")
    return np.where(is_known, pixels, -1)
