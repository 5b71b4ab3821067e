"""A saved model, back as an estimator. A store names its class, but never causes an import."""

import os
import sys
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import xarray as xr

import armillary
from armillary.errors import ArmillaryError
from armillary.estimators.projector import Projector
from armillary.estimators.storage import Stored
from armillary.io import opener
from armillary.io.projections import model_of
from armillary.models.nec.tree import tree_of
from armillary.store.columns import source_name


def load(source: Any) -> Any:
    """Load a model from its store, or the one that a projection holds.

    The class of a model of your own must have been imported.
    """
    is_path = isinstance(source, str | os.PathLike)
    if is_path and not opener.is_store(source) and Path(source).exists():
        raise ArmillaryError(
            f"{source} is no store, so it holds no model. Name the output of `armillary fit`."
        )
    opened = opener.open(source)
    name, kind = source_name(opened), opened.attrs.get("kind", "table")
    dataset = opened if kind == "model" else model_of(opened)
    if dataset is None:
        raise ArmillaryError(
            f"{name} is a {kind} that holds no model. Make one with `armillary fit`."
        )
    if (found := _class_of(dataset)) is None:
        model, module = dataset.attrs.get("model"), dataset.attrs.get("defined_in")
        raise ArmillaryError(
            f"{name} holds a model of the unknown kind {model!r}. Upgrade Armillary."
            if module is None
            else f"{name} holds a {model!r} from the module {module!r}, which is not imported. "
            "In Python, import or define that class, and then call armillary.load."
        )
    try:
        fitted = found.from_dataset(dataset)
        if "reduction" in dataset.attrs:
            fitted = armillary.Reduced.around(fitted, dataset)
        if kind == "model" and (tree := tree_of(dataset)):
            fitted = armillary.NEC.around(fitted, tree)
    except (KeyError, TypeError) as error:
        raise ArmillaryError(f"{name} is damaged: its model lacks or misstates {error}.") from error
    return fitted


def maker_of(placed: xr.Dataset) -> Any:
    """A projection's model. If its class is not imported, all of it that reads the features."""
    dataset = model_of(placed)
    if dataset is None or "defined_in" not in dataset.attrs or _class_of(dataset):
        return load(placed)
    common = {field.name for field in fields(Unimported)}
    settings = {key: value for key, value in dataset.attrs["settings"].items() if key in common}
    return Unimported.from_dataset(dataset.assign_attrs(settings=settings))


class Unimported(Projector):
    """The features and the scaling of a model whose class is not at hand."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ArmillaryError("This needs the model's own class. Import it first.")

    _train = _results = _place = _own_dataset = _refuse

    @classmethod
    def _parameters_in(cls, dataset: xr.Dataset) -> None:
        return None


def _class_of(dataset: xr.Dataset) -> type[Stored] | None:
    name, module = str(dataset.attrs.get("model")), dataset.attrs.get("defined_in")
    if module is None:
        ours: Any = getattr(armillary, name) if name in armillary.__all__ else None
        return ours if isinstance(ours, type) and issubclass(ours, Stored) else None
    namesakes = {
        kind.__module__: kind
        for kind in _descendants(Stored)
        if kind.__name__ == name
        and not kind.__module__.startswith("armillary.")
        and getattr(sys.modules.get(kind.__module__), name, None) is kind  # not since redefined
    }
    if module == "__main__" and len(namesakes) == 1:  # the script has since been imported
        return next(iter(namesakes.values()))
    return namesakes.get(str(module)) or namesakes.get("__main__")


def _descendants(kind: Any) -> Iterator[type[Stored]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)
