"""What a projection remembers of its model, and of how that model read the catalogue."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, Self

import xarray as xr

from armillary.errors import ArmillaryError
from armillary.features.adapt import Translation, translate
from armillary.features.definition import Features
from armillary.features.expression import Column, Node, substitute
from armillary.features.options import FeatureOptions, Names, Rules, parse_rules
from armillary.features.schema import Schema

PREFIX = "catalogue_"  # of a catalogue's column whose name one of the results has taken
TAG = "projected_by"


class ModelTag(str):
    """The attribute `projected_by` of a projection: the name of its model, carrying that model.

    xarray keeps attributes through `where` and `merge`, whereas it drops encodings. Since this is
    a string, a projection can still be printed, compared and saved by xarray.
    """

    model: xr.Dataset
    results: list[str]
    record: dict[str, Any] | None  # the feature options that the catalogue recorded
    dtypes: dict[Any, tuple[Any, Any]]  # the type and blank of each integer result and mask
    long_integers: set[Any]  # the catalogue's columns of 64-bit integers, which floats may round

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @classmethod
    def of(cls, dataset: xr.Dataset) -> Self | None:
        tag = dataset.attrs.get(TAG)
        return tag if isinstance(tag, cls) else None

    @property
    def is_reduced(self) -> bool:
        """Whether the model's own features are principal components among the results."""
        return "reduction" in self.model.attrs

    @property
    def input_attrs(self) -> dict[str, Any]:
        """The stored attributes of the part of the model that reads the catalogue."""
        return self.model.attrs.get("reduction", self.model.attrs)

    @property
    def has_new_record(self) -> bool:
        """Whether the record differs from the one that the fit saw, and so overrules the model."""
        return bool(self.record) and self.record != self.input_attrs.get("recorded")

    @cached_property
    def input_features(self) -> Features:
        stored = self.input_attrs.get("features")
        return Features.from_dict(stored) if stored else Features((), {})


class Adaptation(NamedTuple):
    """The options that `project` was given for reading a catalogue, as `new_data.read` takes."""

    columns: Rules = None
    absent: Names = None
    overrides: FeatureOptions | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        rest = {key: value for key, value in options.items() if key not in cls._fields}
        overrides = FeatureOptions(**rest) if rest else None
        return cls(options.get("columns"), options.get("absent"), overrides)

    def translation(self, features: Features, schema: Schema, results: list[str]) -> Translation:
        """For each of the model's columns that has another name in a projection, what gives it."""

        def beside_results(column: Column) -> Node:
            is_renamed = column.name in results and PREFIX + column.name in schema.addresses
            return Column(PREFIX + column.name) if is_renamed else column

        found: dict[str, Node | None] = {name: Column(name) for name in results}
        for rule in parse_rules("column", self.columns):
            with suppress(ArmillaryError):  # its columns may since have been dropped
                found |= translate(features, schema, rule.text, None)
        found |= translate(features, schema, None, self.absent)
        return {name: tree and substitute(tree, beside_results) for name, tree in found.items()}


def reading_of(projection: xr.Dataset) -> dict[str, Any]:
    """The keywords that `project` was given for reading this projection's catalogue."""
    return dict(projection.attrs.get("reading", {}))
