"""From a table's columns to a model's features: options, expressions, errors and limits."""

from armillary.features.definition import Features
from armillary.features.options import FeatureOptions

__all__ = ["FeatureOptions", "Features"]
