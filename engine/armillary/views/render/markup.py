"""HTML from Jinja templates. Values are escaped, so that users' text stays text."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("armillary.views"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thousands"] = "{:,}".format
    return environment


def macros(template: str) -> Any:
    """The macros of a template, as attributes."""
    return _templates().get_template(template).module


def page(template: str, **values: Any) -> str:
    """Render a whole template."""
    return _templates().get_template(template).render(values)
