"""What `fit --dry-run` prints: the features as they were resolved, with counts."""

from typing import TYPE_CHECKING

from armillary.catalogue.features.definition import Feature, Features, Source
from armillary.catalogue.features.expression import names_of

if TYPE_CHECKING:
    from armillary.estimators.survey import Survey

MOST_LINES = 200
HEADINGS = ("feature", "measured", "limits", "missing", "invalid", "center", "scale", "read with")


def describe(survey: "Survey") -> str:
    features, scaling = survey.features, survey.scaling
    rows: list[tuple[str, ...]] = [HEADINGS]
    for index, item in enumerate(features.items[:MOST_LINES]):
        present, limits, invalid = survey.counts[:, index]
        counts = (present - limits, limits, survey.n_usable - present, invalid)
        numbers = (f"{scaling.center[index]:.6g}", f"{scaling.scale[index]:.4g}")
        rows.append((item.name, *(f"{n:,}" for n in counts), *numbers, _manner(item, features)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), manner]).rstrip()
        for name, *cells, manner in rows
    ]
    if len(features) > MOST_LINES:
        lines.append(f"and {len(features) - MOST_LINES:,} more")

    title = (
        f"{len(features):,} feature{'s' * (len(features) > 1)} of {survey.census.screen.table}: "
        f"{survey.n_usable:,} usable rows of {survey.parts.n_rows:,}"
    )
    title += f", where {features.where}" * bool(features.where)
    title += f", weighing {survey.total_weight:,.6g}" * (survey.total_weight != survey.n_usable)
    return "\n".join([title, *lines, *survey.notes])


def _manner(item: Feature, features: Features) -> str:
    parts = [part for name in names_of(item.tree) for part in _rules(features.sources[name])]
    if item.transform == "asinh":
        parts.append(f"asinh(x / {item.softening:.4g})")
    elif item.transform not in ("", "none"):
        parts.append(item.transform)
    return "; ".join(dict.fromkeys(parts))


def _rules(source: Source) -> list[str]:
    parts = []
    if source.error is not None:
        parts.append(f"{'ivar' if source.is_ivar else 'error'} {source.error}")
    if source.missing:
        parts.append(f"missing {', '.join(source.missing)}")
    if source.has_limits:
        marks = " or ".join([*source.undetected, *filter(None, [source.flag])])
        bound = source.name if source.limit is None else source.limit
        parts.append(f"{marks} means {source.side} {bound}")
    return parts
