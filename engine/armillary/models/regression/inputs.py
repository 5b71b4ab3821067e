"""What a regressor reads: its features, except that colours give way to their bands.

Adjacent colours share a band, so their errors are correlated, and a missing band blanks two of them
although their sum is known. The errors, limits and gaps of the bands are independent.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from armillary.features.definition import Feature, Features, Source
from armillary.features.expression import Call, Column
from armillary.features.extractor import Deriver
from armillary.parallel.block import Block
from armillary.stats.moments import Floats

MAX_RANGE = 1000  # of a band, in units of its colour's scale. Beyond it, float32 loses the colour


@dataclass(frozen=True)
class Inputs:
    read: Features  # the inputs, as features of the table
    derived: Features | None  # the model's features, from the inputs; None if they are the same
    matrix: Floats  # (feature, input): features = matrix @ inputs

    @classmethod
    def of(cls, features: Features, scale: Floats) -> Self:
        """Choose the inputs for these features, which have this scale."""
        columns = [_columns(item) for item in features.items]
        if not _has_bands(features, columns, scale):
            return cls(features, None, np.eye(len(features)))
        inputs: dict[str, Feature] = {}
        derived: list[Feature] = []
        for item, bands in zip(features.items, columns, strict=True):
            inputs |= {band: Feature(band, Column(band)) for band in bands}
            if not bands:  # it is an input itself
                name = f"<{len(derived)}>"
                inputs[name], item = item, Feature(item.name, Column(name))
                bands.append(name)
            derived.append(item)
        matrix = np.zeros((len(features), len(inputs)))
        for line, names in zip(matrix, columns, strict=True):
            for name, sign in zip(names, (1, -1), strict=False):
                line[list(inputs).index(name)] += sign
        sources = {name: Source(name) for name in inputs}
        read = replace(features, items=tuple(inputs.values()))
        return cls(read, Features(tuple(derived), sources), matrix)

    def features_of(self, inputs: Block) -> Block:
        return inputs if self.derived is None else Deriver(self.derived).derive(inputs)


def _columns(item: Feature) -> list[str]:
    """Return the names in a plain column or a difference of two, and none for another feature."""
    is_difference = isinstance(item.tree, Call) and item.tree.operator == "-"
    operands = item.tree.operands if is_difference else [item.tree]  # type: ignore[union-attr]
    names = [operand.name for operand in operands if isinstance(operand, Column)]
    return names if len(names) == len(operands) and item.transform in ("", "none") else []


def _has_bands(features: Features, columns: list[list[str]], scale: Floats) -> bool:
    """Whether the differences share columns, and have at most one more of them than they number."""
    names = [name for own in columns for name in own]
    is_precise = all(
        np.ptp((features.sources[name].seen or (0, 0))[:2]) <= MAX_RANGE * unit
        for own, unit in zip(columns, scale, strict=True)
        for name in own
        if len(own) == 2
    )
    return is_precise and len({*names}) < min(len(names), sum(map(bool, columns)) + 2)
