"""The address of a row's image, from a template that the user gives."""

import re
from urllib.parse import quote

from armillary.errors import ArmillaryError
from armillary.features.sky import Position
from armillary.views.data.atlas import Atlas
from armillary.views.data.records import records

_FIELD = re.compile(r"\{([^{}]+)\}")
# No field may be part of the host, or a catalogue could choose whom the browser asks.
_START = re.compile(r"https?://[^\s/\\?#{}]+([/?#]|$)", re.IGNORECASE)


def fields_of(template: str, position: Position | None) -> dict[str, str]:
    """Check a template, and return the column or expression for each of its {fields}."""
    if not _START.match(template) or re.search("[{}]", _FIELD.sub("", template)):
        raise ArmillaryError(
            f"--image-url is {template!r}. Give an http or https address with columns in braces "
            "after its host, as in 'https://example.org/cutout?ra={ra}&dec={dec}'."
        )
    in_degrees = position._asdict() if position else {}
    return {field: in_degrees.get(field, field) for field in _FIELD.findall(template)}


def image_address(atlas: Atlas, template: str, row: int) -> str | None:
    """The template with each {column} filled in and quoted. None if the row lacks one of them."""
    if not (fields := fields_of(template, atlas.position)):
        return template
    (cells,) = records(atlas, [row], [*fields.values()], exact=True).cells
    texts = dict(zip(fields, cells, strict=True))
    if not all(texts.values()):
        return None
    return _FIELD.sub(lambda field: quote(texts[field[1]], safe=""), template)
