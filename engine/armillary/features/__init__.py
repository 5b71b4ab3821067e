"""Turns a table's columns into values: expressions, missing codes, errors, limits and weights.

`resolve` makes `Features` from the user's `options`, and `adapt` fits them to another table.
`extractor` reads a model's features from a block, and `reader` any other columns. Both use `query`.
An `expression` is parsed into a tree, which `algebra` evaluates to `measured` values.
"""

from armillary.features.definition import Features
from armillary.features.options import FeatureOptions

__all__ = ["FeatureOptions", "Features"]
