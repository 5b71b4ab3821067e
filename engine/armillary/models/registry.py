"""Loading a saved model. A store names its class, but never causes outside code to be imported."""

import os
import sys
from collections.abc import Iterator
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import xarray as xr

from armillary.errors import ArmillaryError
from armillary.estimators.base import Estimator
from armillary.io import opener
from armillary.io.projections import model_of
from armillary.models import MODULES
from armillary.store.columns import source_name


def load(source: Any) -> Any:
    """Load a fitted model.

    Parameters
    ----------
    source : str, path or xarray.Dataset
        A model's store, or a projection, which holds the model that made it. The class of a model
        of your own must already have been imported.

    Returns
    -------
    estimator
        The fitted model. A saved `Reduced` or `NEC` comes back as one; a clustered projection gives
        the model that was clustered.

    Examples
    --------
    >>> import armillary as arm
    >>> catalogue = arm.simulate(rows=500)
    >>> projection = arm.SOM(grid=(4, 4), max_iter=3).fit(catalogue).project(catalogue)
    >>> arm.load(projection).grid
    (4, 4)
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
            fitted = _built_in("Reduced").around(fitted, dataset)
        if kind == "model" and "clustering" in dataset.attrs:
            fitted = _built_in("NEC").around(fitted, dataset)
    except (KeyError, TypeError) as error:
        raise ArmillaryError(f"{name} is damaged: its model lacks or misstates {error}.") from error
    return fitted


def maker_of(projection: xr.Dataset) -> Any:
    """Return a projection's model, or a stand-in if its class has not been imported."""
    dataset = model_of(projection)
    if dataset is None or "defined_in" not in dataset.attrs or _class_of(dataset):
        return load(projection)
    common = {field.name for field in fields(Unimported)}
    settings = {key: value for key, value in dataset.attrs["settings"].items() if key in common}
    return Unimported.from_dataset(dataset.assign_attrs(settings=settings))


class Unimported(Estimator):
    """A stand-in with only the features and scaling of a model whose class is not imported."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ArmillaryError("This needs the model's own class. Import it first.")

    _train = _result_names = _project_block = _parameters_dataset = _refuse

    @classmethod
    def _load_parameters(cls, dataset: xr.Dataset) -> None:
        return None


def _built_in(name: str) -> Any:
    return getattr(import_module(f"armillary.models.{MODULES[name]}"), name)


def _class_of(dataset: xr.Dataset) -> type[Estimator] | None:
    name, module = str(dataset.attrs.get("model")), dataset.attrs.get("defined_in")
    if module is None:
        ours = _built_in(name) if name in MODULES else None
        return ours if ours and issubclass(ours, Estimator) else None
    namesakes = {
        kind.__module__: kind
        for kind in _descendants(Estimator)
        if kind.__name__ == name
        and not kind.__module__.startswith("armillary.")
        and getattr(sys.modules.get(kind.__module__), name, None) is kind  # not since redefined
    }
    if module == "__main__" and len(namesakes) == 1:  # the script has since been imported
        return next(iter(namesakes.values()))
    return namesakes.get(str(module)) or namesakes.get("__main__")


def _descendants(kind: Any) -> Iterator[type[Estimator]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)
