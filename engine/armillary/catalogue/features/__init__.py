"""From a table's columns to a model's features: options, expressions, errors and limits."""

from armillary.catalogue.features.definition import Features
from armillary.catalogue.features.options import FeatureOptions

__all__ = ["FeatureOptions", "Features"]
