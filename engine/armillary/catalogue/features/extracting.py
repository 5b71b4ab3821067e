"""From the raw arrays of a block to its features and row weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armillary.catalogue.block import Block
from armillary.catalogue.features.algebra import plain_values
from armillary.catalogue.features.conditions import holds
from armillary.catalogue.features.definition import Features
from armillary.catalogue.features.deriving import Deriver
from armillary.catalogue.features.devices import to_host
from armillary.catalogue.features.expression import names_of
from armillary.catalogue.features.reading import Arrays, Lookups, Reader, arrays_of
from armillary.catalogue.features.schema import Schema, Variable
from armillary.errors import ArmillaryError

# The keys of arrays that were given beside a table. No column has such a name.
SAMPLE_WEIGHT, ERRORS, LIMITS = "<sample_weight>", "<errors>", "<limits>"


def attach(
    features: Features, schema: Schema, beside: Mapping[str, Any]
) -> tuple[Features, Schema]:
    """Pair the features' columns with arrays of errors and limits, by position.

    Such an array has a column for each of the table's, or else for each that the features use.
    """
    if not beside:
        return features, schema
    inputs, places = features.inputs, {}
    for name in beside.keys() - {"sample_weight"}:
        width, used = beside[name].shape[1], [source.name for source in inputs]
        if width == len(schema.addresses) and schema.addresses.keys() >= {*used}:
            used = list(schema.addresses)
        places[name] = {column: index for index, column in enumerate(used)}
        if width != len(used):
            raise ArmillaryError(
                f"{name} has {beside[name].shape[1]} columns, but the features use {len(inputs)}."
            )
    sources = dict(features.sources)
    for source in inputs:
        if "errors" in beside:
            index = places["errors"][source.name]
            source = source._replace(error=f"{ERRORS}[{index}]", is_ivar=False)
        if "limits" in beside:
            index = places["limits"][source.name]
            source = source._replace(flag=f"{LIMITS}[{index}]", side="<>", limit=None)
        sources[source.name] = source
    variables = {f"<{name}>": Variable(array) for name, array in beside.items()}
    return replace(features, sources=sources), replace(
        schema, variables={**schema.variables, **variables}
    )


class Extractor:
    """It holds no data, so it can travel to workers."""

    def __init__(self, features: Features, schema: Schema, *, weighs: bool = True) -> None:
        """Unless it `weighs`, every row counts once, whatever its weight or the condition."""
        self.table = schema.name
        self.condition = features.condition if weighs else None
        self.weights = features.weights if weighs else None
        self.reader = Reader(features.inputs, schema, features.sources)
        self.deriver = Deriver(features)
        selectors = [*names_of(self.condition), *names_of(self.weights)]
        self.lookups = Lookups(selectors, schema, features.sources)
        self.variables = [*self.reader.variables, *self.lookups.variables]
        if weighs and SAMPLE_WEIGHT in schema.variables:
            self.variables.append(SAMPLE_WEIGHT)

    @property
    def only_copies(self) -> bool:
        """Whether the features are one whole array, as it is."""
        return self.reader.only_copies and self.deriver.changes_nothing and len(self.variables) == 1

    def arrays(self, schema: Schema) -> dict[str, Any]:
        return arrays_of(self.variables, schema)

    def sources(self, arrays: Arrays) -> Block:
        """The columns that the features are made from. Rows outside the condition weigh 0."""
        block = self.reader.read(arrays)
        weights = self._weights(arrays)
        return Block(block.values, block.errors, block.limits, weights)

    def features(self, arrays: Arrays) -> Block:
        return self.deriver.derive(self.sources(arrays))

    def sparse_features(self, arrays: Arrays) -> Block | None:
        """The features with CSR values, if they are plain columns of a finite sparse matrix."""
        if self.reader.is_one_piece and self.deriver.changes_nothing:
            group = self.reader.groups[0]
            if group.is_plain and hasattr(matrix := arrays[group.values.variable], "toarray"):
                values = matrix.tocsr()[:, group.values.columns].astype(self.reader.dtype)
                if np.isfinite(values.data).all():
                    return Block(values, weights=self._weights(arrays))
        return None

    def _weights(self, arrays: Arrays) -> NDArray[np.float64] | None:
        lookup, factors = self.lookups.on(arrays), {}
        if SAMPLE_WEIGHT in self.variables:
            factors["sample_weight"] = arrays[SAMPLE_WEIGHT]
        if self.weights is not None:
            factors[f"--weights in {self.table}"] = plain_values(self.weights, lookup)
        chosen = None if self.condition is None else holds(self.condition, lookup)
        weights = None if chosen is None else chosen.astype(np.float64)
        for name, factor in factors.items():
            factor = np.asarray(factor if chosen is None else np.where(chosen, factor, 0), float)
            if (bad := ~((factor >= 0) & (factor < np.inf))).any():
                raise ArmillaryError(
                    f"Negative values, NaN and infinity cannot be weights, but {name} gives "
                    f"{factor[bad][0]}. Mend such rows, or leave them out with --where."
                )
            weights = factor if weights is None else weights * factor
        return weights


def on_host(arrays: Arrays) -> Arrays:
    return {name: to_host(array) for name, array in arrays.items()}
