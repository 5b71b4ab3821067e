"""The JSON files that the explorer saves, and the check that they belong to this map."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import xarray as xr
from pydantic import TypeAdapter, ValidationError
from toolz import memoize

from armillary.errors import ArmillaryError, preview
from armillary.views.data.additions import Additions, Kept, Split
from armillary.views.data.atlas import Atlas
from armillary.views.data.selection import Selection
from armillary.views.data.subsets import subset

MAX_FILE_BYTES = 2**24

_adapter = memoize(TypeAdapter)


@dataclass(frozen=True)
class Saved:
    """All that decides which rows are selected. Up to 0.2, files had the first three fields."""

    made_on: str
    missing: tuple[str, ...] = ()
    selections: Mapping[str, Kept] = field(default_factory=dict)
    fingerprint: str = ""
    selection: Selection = Selection()  # noqa: RUF009
    n_clusters: int | None = None
    splits: tuple[Split, ...] = ()

    @property
    def additions(self) -> Additions:
        return Additions(self.n_clusters, self.splits, tuple(self.selections.items()))

    def to_json(self) -> bytes:
        return _adapter(type(self)).dump_json(self)

    @classmethod
    def from_json(cls, text: bytes | str, source: str) -> Self:
        if len(text) > MAX_FILE_BYTES:
            raise ArmillaryError(f"{source} is over 16 MiB, which no file of selections is.")
        try:
            return _adapter(cls).validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise ArmillaryError(
                f"{source} is not a file of selections: {first['msg']} {place}".strip() + "."
            ) from None

    def belongs_to(self, atlas: Atlas) -> bool:
        return self.made_on == atlas.identity and self.fingerprint in ("", atlas.fingerprint)

    def check(self, atlas: Atlas, source: str) -> None:
        if not self.belongs_to(atlas):
            raise ArmillaryError(
                f"{source} was saved on another map or catalogue, where its outlines, nodes and "
                "row numbers mean other rows. Open the projection that it was made on."
            )

    def rows(self, atlas: Atlas, name: str | None, source: str) -> xr.Dataset:
        """The rows of a kept selection, or of the one on screen if none was kept."""
        self.check(atlas, source)
        kept = self.selections or {"selection": self.additions.keep(self.selection)}
        name = next(iter(kept)) if name is None and len(kept) == 1 else name
        if name is None or name not in kept:
            raise ArmillaryError(f"Name one of the selections in {source}: {preview(kept)}.")
        table = kept[name].made_with.applied_to(atlas.declaring(self.missing)).table
        return subset(table, Selection(kept[name].steps))
