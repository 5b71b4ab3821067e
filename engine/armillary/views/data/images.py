"""The address of a row's image, from a template that the user gives."""

import re
from urllib.parse import quote

from armillary.errors import ArmillaryError
from armillary.views.data.atlas import Atlas
from armillary.views.data.records import records

_FIELD = re.compile(r"\{([^{}]+)\}")
# No field may be part of the host, or a catalogue could choose whom the browser asks.
_START = re.compile(r"https?://[^\s/\\?#{}]+([/?#]|$)", re.IGNORECASE)


def image_address(atlas: Atlas, template: str, row: int) -> str | None:
    """The template with each {column} filled in and quoted. None if the row lacks one of them."""
    if not _START.match(template) or re.search("[{}]", _FIELD.sub("", template)):
        raise ArmillaryError(
            f"--image-url is {template!r}. Give an http or https address with columns in braces "
            "after its host, as in 'https://example.org/cutout?ra={ra}&dec={dec}'."
        )
    if not (fields := _FIELD.findall(template)):
        return template
    in_degrees = atlas.position._asdict() if atlas.position else {}
    names = [in_degrees.get(field, field) for field in fields]
    texts = dict(zip(fields, records(atlas, [row], names, exact=True).cells[0], strict=True))
    if not all(texts.values()):
        return None
    return _FIELD.sub(lambda field: quote(texts[field[1]], safe=""), template)
