from dataclasses import dataclass
from typing import Any, Literal

from armillary.steps.fit import FitInLoop
from armillary.steps.step import OptionError, option


@dataclass(frozen=True, kw_only=True)
class FitHierarchy(FitInLoop):
    """Fit a tree of maps, in which each child shows one part of its parent in detail."""

    command, model = "fit hierarchy", "Hierarchy"

    kind: Literal["gtm", "pps", "ppca"] | None = option("Of the maps; by default gtm.")
    depth: int | None = option("Levels to grow, with the root; by default 2.", metavar="N", least=1)
    children: int | None = option(
        "For each map. By default, as many as held-out rows favour.", metavar="N", least=1
    )
    centres: list[str] | None = option(
        "A map, and the places on it where its children start: 'root=-0.5,0; 0.5,0'.",
        metavar="MAP=PLACES",
    )
    nodes: int | None = option("The most nodes of a map.", metavar="N")
    basis: int | None = option("The most basis functions of a map.", metavar="N")
    algorithm: Literal["auto", "batch"] | None = option(
        "auto converges on a sample, then makes full passes; batch reads every row each time."
    )

    @property
    def settings(self) -> dict[str, Any]:
        own = self.keywords("kind", "depth", "basis", n_children="children", n_nodes="nodes")
        pairs = [text.partition("=") for text in self.centres or ()]
        centres = {name.strip(): places for name, _, places in pairs}
        if len(centres) < len(pairs):
            raise OptionError("centres", "names a map twice. Join its places with ';'.")
        return super().settings | own | {"centres": centres or None}

    def parts(self, estimator: Any) -> str:
        return f"{len(estimator.maps_)} maps ({', '.join(estimator.maps_)})"
