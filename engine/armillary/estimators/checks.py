"""Checks of settings whose bounds depend on other settings or on the machine's memory."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import psutil
from dask.utils import format_bytes

from armillary.errors import ArmillaryError
from armillary.options.base import Option

MAX_NODES = 2**20


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not any(
        value is choice or (isinstance(value, str) and value == choice) for choice in choices
    ):
        raise ArmillaryError(f"{name} is {value!r}. Choose from {', '.join(map(repr, choices))}.")


def check_count(name: str, value: Any, least: int) -> None:
    """Check a count whose bound is not declared, as when it depends on another option."""
    if fault := Option(name, least=least, annotation=int).fault(value):
        raise ArmillaryError(f"{name} {fault}")


def check_number(name: str, value: Any) -> None:
    if fault := Option(name, above=0, annotation=float).fault(value):
        raise ArmillaryError(f"{name} {fault}")


def check_shape(name: str, value: Any, least: int) -> None:
    if value is None:
        return
    sides = list(value) if hasattr(value, "__len__") else []
    if len(sides) != 2 or not all(isinstance(s, Integral) and int(s) >= least for s in sides):
        raise ArmillaryError(
            f"{name} is {value!r}. Give rows and columns, each at least {least}, as in (32, 32)."
        )


def check_size(n_nodes: int, n_bytes: int) -> None:
    if n_nodes > MAX_NODES:
        raise ArmillaryError(
            f"A map has at most {MAX_NODES:,} nodes, not {n_nodes:,}. Choose a smaller one."
        )
    check_memory(n_bytes, f"{n_nodes:,} nodes", "nodes, basis functions")


def check_memory(n_bytes: int, fitted: str, parts: str) -> None:
    if n_bytes > (total := psutil.virtual_memory().total):
        raise ArmillaryError(
            f"Fitting {fitted} would take about {format_bytes(n_bytes)} of memory, and "
            f"there is {format_bytes(total)}. Choose fewer {parts} or features."
        )
