"""From a Block of sources to a Block of features: error floors, expressions and transforms."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armillary.catalogue.block import Block
from armillary.catalogue.features.algebra import OPERATIONS, Measured, calculate, either
from armillary.catalogue.features.definition import Features
from armillary.catalogue.features.expression import Column, names_of
from armillary.catalogue.features.reading import as_index


class Deriver:
    """Features that are columns move and transform in bulk; only expressions take a step each."""

    def __init__(self, features: Features) -> None:
        inputs, items = features.inputs, features.items
        position = {source.name: index for index, source in enumerate(inputs)}
        self.width = len(items)
        self.typical_errors = np.array([source.typical_error for source in inputs])
        self.floors = np.array([(s.floor, s.relative_floor) for s in inputs]).T
        self.floors *= [source.error is not None for source in inputs]
        self.softening = np.array([item.softening for item in items])

        plain = defaultdict(list)
        self.expressions = []
        for index, (_, tree, transform, _) in enumerate(items):
            transform = transform if transform in OPERATIONS else ""
            if isinstance(tree, Column):
                plain[transform].append((index, position[tree.name]))
            else:
                used = {name: position[name] for name in names_of(tree)}
                self.expressions.append((slice(index, index + 1), tree, used, transform))
        self.columns = [
            (transform, *map(as_index, zip(*pairs, strict=True)))
            for transform, pairs in plain.items()
        ]
        self.changes_nothing = plain[""] == [(index, index) for index in range(self.width)]

    @np.errstate(all="ignore")
    def derive(self, sources: Block, invalid: NDArray[np.int64] | None = None) -> Block:
        """Adds to `invalid` each feature's count of values that it could not be computed from."""
        sources = Block(sources.values, self._errors(sources), sources.limits, sources.weights)
        if self.changes_nothing:
            return _tidied(sources, in_place=False)
        return _tidied(self._computed(sources, invalid), in_place=True)

    def _computed(self, sources: Block, invalid: NDArray[np.int64] | None) -> Block:
        shape = (len(sources), self.width)
        # Errors are never centred, so they need no more digits; only an expression more range.
        kind = np.float64 if self.expressions or sources.errors is None else sources.errors.dtype
        features = Block(
            np.empty(shape, np.float64, "F"),
            None if sources.errors is None else np.empty(shape, kind, "F"),
            None if sources.limits is None else np.empty(shape, np.int8, "F"),
            sources.weights,
        )
        for transform, targets, origins in self.columns:
            part = _columns(sources, origins, "")
            present = part.values == part.values if transform and invalid is not None else None
            part = self._transform(part, transform, targets)
            _store(
                features, targets, _valid(part, present, invalid, targets) if transform else part
            )
        for target, tree, used, transform in self.expressions:
            operands = {name: _columns(sources, slice(i, i + 1), name) for name, i in used.items()}
            part = self._transform(calculate(tree, operands.__getitem__), transform, target)
            present = None
            if invalid is not None:
                present = ~either(part.unknown, *(np.isnan(m.values) for m in operands.values()))
            _store(features, target, _valid(part, present, invalid, target))
        return features

    def _errors(self, sources: Block) -> NDArray[Any] | None:
        errors = sources.errors
        if errors is None:
            return None
        if (unusable := np.isnan(errors)).any():
            errors = errors.copy("K")
            np.copyto(errors, self.typical_errors.astype(errors.dtype), where=unusable)
        if self.floors.any():
            absolute, relative = self.floors
            floors = np.hypot(absolute, relative * sources.values) if relative.any() else absolute
            errors = np.sqrt(np.square(errors, dtype=np.float64) + floors**2)
        return errors

    def _transform(self, part: Measured, transform: str, targets: Any) -> Measured:
        """All transforms rise, so a limit stays a limit on the same side."""
        if not transform:
            return part
        function, (slope_at,), _ = OPERATIONS[transform]
        softening = self.softening[targets]
        values = part.values / softening
        slope = slope_at(values) / softening if part.noise else None
        noise = {name: shift * slope for name, shift in part.noise.items()}
        return part._replace(values=function(values), noise=noise)


def _tidied(block: Block, *, in_place: bool) -> Block:
    """A value of unbounded error is missing, and a missing one has neither error nor limit."""
    values, errors, limits = block.values, block.errors, block.limits
    if errors is not None and (unbounded := ~(errors < np.inf)).any():
        if not in_place:
            values, errors = values.copy("K"), errors.copy("K")
        np.copyto(values, np.nan, where=unbounded)
        np.copyto(errors, 0, where=unbounded)
    if limits is not None:
        limits = limits * (values == values).view(np.int8)
    return Block(values, errors, limits, block.weights)


def _columns(block: Block, index: Any, name: str) -> Measured:
    return Measured(
        block.values[:, index],
        {} if block.errors is None else {name: block.errors[:, index]},
        None if block.limits is None else block.limits[:, index],
    )


def _valid(part: Measured, present: Any, invalid: Any, targets: Any) -> Measured:
    """Mark as missing what came out infinite, undefined or limited on both sides."""
    failed = ~np.isfinite(part.values)
    if invalid is not None:
        invalid[targets] += np.count_nonzero(failed & present, axis=0)
    values = part.values.astype(np.float64, copy=False)
    np.copyto(values, np.nan, where=either(failed, part.unknown))
    return part._replace(values=values)


def _store(features: Block, targets: Any, part: Measured) -> None:
    features.values[:, targets] = part.values
    if features.errors is not None:
        shifts = list(part.noise.values())
        features.errors[:, targets] = np.abs(shifts[0]) if len(shifts) == 1 else part.errors
    if features.limits is not None:
        features.limits[:, targets] = part.limits
