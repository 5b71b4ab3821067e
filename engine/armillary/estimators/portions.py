"""Models of many parts, which give the one loop rows of their own choosing."""

from dataclasses import dataclass
from typing import Any, Self

from armillary.catalogue.block import Block
from armillary.estimators.checks import check_choice
from armillary.estimators.looping import Looped
from armillary.fitting.learner import Learner
from armillary.fitting.loop import AtHand, Loop


@dataclass(frozen=True)
class Several:
    """The statistics of several models or classes, by key. One that had no rows is left out."""

    parts: dict[Any, Any]

    def __add__(self, other: Self) -> Self:
        both = {key: self.parts[key] + other.parts[key] for key in self.parts.keys() & other.parts}
        return type(self)(self.parts | other.parts | both)

    def __mul__(self, factor: float) -> Self:
        return type(self)({key: part * factor for key, part in self.parts.items()})


@dataclass(kw_only=True, eq=False, repr=False)
class Composite(Looped):
    """A minibatch could miss a small part altogether, so there is no online fit."""

    _uses = frozenset({"errors", "limits"})

    def check_settings(self) -> None:
        super().check_settings()
        check_choice("algorithm", self.algorithm, ("auto", "batch"))

    def _converged_on(self, rows: Block, learner: Learner[Any], seed: int) -> Any:
        """The parameters that a learner reaches on these rows alone."""
        loop = Loop(learner, AtHand(rows), self._plan(len(rows), seed), None)
        return loop.run(lambda _: len)[0].parameters
