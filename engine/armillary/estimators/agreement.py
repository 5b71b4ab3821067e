"""Whether a table's columns are plainly not the quantities that a model was fitted on."""

import re
from typing import NoReturn

import numpy as np

from armillary.catalogue.block import Block
from armillary.catalogue.features import Features
from armillary.catalogue.features.adapting import Translation
from armillary.catalogue.features.definition import Feature, Source
from armillary.catalogue.features.deriving import Deriver
from armillary.catalogue.features.expression import Column, names_of
from armillary.catalogue.features.schema import Schema
from armillary.catalogue.features.sentinels import WIDE
from armillary.errors import ArmillaryError, preview
from armillary.estimators.census import median_sizes
from armillary.estimators.moments import quantiles

FEWEST_VALUES = 20  # a handful of odd objects is no reason to stop
MOST_SIZE_RATIO = 100
MARGIN = 0.25  # of the fit's range, on either side


def check_units(model: Features, translation: Translation, schema: Schema) -> None:
    for source in model.inputs:
        here = translation.get(source.name, Column(source.name)) if source.unit else None
        if isinstance(here, Column) and _differ(
            source.unit, unit := schema.variable(here.name).unit
        ):
            _stop(
                f"{here.name} in {schema.name} is in {unit}, but the model's {source.name} is in "
                f"{source.unit}",
                source,
            )


def check_ranges(
    model: Features, translation: Translation, adapted: Features, sample: Block, table: str
) -> None:
    """`sample` holds the adapted features' sources. Only medians count, so outliers pass."""
    pairs = [
        (source, tree)
        for source in model.inputs
        if source.seen and (tree := translation.get(source.name, Column(source.name)))
    ]
    if not pairs or len(sample) < FEWEST_VALUES:
        return
    stand_ins = Features(tuple(Feature("", tree) for _, tree in pairs), adapted.sources)
    places = {source.name: index for index, source in enumerate(adapted.inputs)}
    columns = [places[source.name] for source in stand_ins.inputs]
    values = Deriver(stand_ins).derive(Block(sample.values[:, columns])).values

    low, high, size = np.array([source.seen for source, _ in pairs]).T
    median, sizes = quantiles(values, 0.5)[0], median_sizes(values)
    outside = (np.maximum(low - median, median - high) > MARGIN * (high - low)) & (low < high)
    smaller, larger = np.minimum(size, sizes), np.maximum(size, sizes)
    rescaled = (smaller > 0) & (larger > MOST_SIZE_RATIO * smaller)
    enough = np.count_nonzero(values == values, axis=0) >= FEWEST_VALUES
    differing = np.flatnonzero(enough & (outside | rescaled))
    # Among thousands of genes, some always differ between two samples.
    if len(differing) <= (len(pairs) / 2 if len(pairs) >= WIDE else 0):
        return
    first, *rest = differing
    source, tree = pairs[first]
    also = f" (and likewise {preview((pairs[i][0].name for i in rest), 6)})" * bool(rest)
    _stop(
        f"{', '.join(names_of(tree))} in {table} gives values near {median[first]:.4g}, but the "
        f"model's {source.name} ran from {low[first]:.4g} to {high[first]:.4g}, typically "
        f"{size[first]:.4g} in size{also}",
        source,
    )


def _differ(fitted: str, given: str) -> bool:
    """A unit that is blank, or that astropy does not know, is no evidence."""
    if not given or fitted == given:
        return False
    from astropy import units

    # AB and Vega magnitudes are spelled in many ways, and most catalogues only say "mag".
    plain = (
        re.sub(r"(?i)^(ab|st|vega)?[ _]?mag(nitude)?s?\b.*", "mag", u) for u in (fitted, given)
    )
    first, second = (units.Unit(text, parse_strict="silent") for text in plain)
    known = not any(isinstance(unit, units.UnrecognizedUnit) for unit in (first, second))
    return known and first != second


def _stop(evidence: str, source: Source) -> NoReturn:
    raise ArmillaryError(
        f"{evidence}. Convert it with --column '{source.name}=EXPRESSION', or pass --force "
        "(`project(force=True)`) if these are the same quantity."
    )
