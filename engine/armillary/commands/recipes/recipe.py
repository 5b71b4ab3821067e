"""Read a recipe's steps, and report at once every error that can be found before they run."""

import re
import tomllib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, get_args

from armillary import config
from armillary.commands import STEPS
from armillary.commands.base import Writer
from armillary.commands.recipes.records import record_path, without_emptied_sources
from armillary.errors import ArmillaryError, OptionError
from armillary.io.fingerprints import fingerprint_of
from armillary.options.spelling import Caller, called_by
from armillary.parallel import cluster_config
from armillary.store.atomic import local_path

COMMANDS = {step.command: step for step in STEPS if issubclass(step, Writer)}
MAX_STEPS = 1_000


@dataclass(frozen=True)
class RecipeFile:
    __pydantic_config__: ClassVar = {"coerce_numbers_to_str": True}

    steps: dict[str, Any]
    on: str | None = None


def read_recipe(
    path: Path, folder: str | None = None, changes: Sequence[str] = (), on: str | None = None
) -> dict[str, Writer]:
    """The steps by name, in order. `on` replaces every cluster that the recipe names."""
    recipe = config.validate(RecipeFile, config.read(path), path)
    if not 1 <= len(recipe.steps) <= MAX_STEPS:
        raise ArmillaryError(f"{path} needs from 1 to {MAX_STEPS:,} tables [steps.NAME].")
    tables = {name: _table(table, path, name) for name, table in recipe.steps.items()}
    for change in changes:
        _apply(change, tables)

    if on:
        cluster_config.resolve(on)

    base = path.parent if folder is None else local_path(folder)
    steps, faults = {}, []
    for name, table in tables.items():
        try:
            step = _step(table, path, name)
            key = f"steps.{name}.on" if step.on else "on"
            step = step.changed(on=on or _cluster(step.on or recipe.on, path, key))
            _check(step, f"{path}: steps.{name}")  # with its cluster, which may hold the GPUs
            steps[name] = step.with_paths(lambda file: _within(base, file))
        except ArmillaryError as error:
            faults.append(str(error))
    if not faults:
        faults = [
            f"{path}: {fault}" for fault in _collisions(steps, path) or _missing_inputs(steps)
        ]
    if faults:
        raise ArmillaryError("\n".join(dict.fromkeys(faults)))
    return steps


class Producers:
    """Finds the steps that write an input."""

    def __init__(self, steps: Mapping[str, Writer]) -> None:
        self.outputs = {name: Path(step.output).resolve() for name, step in steps.items()}
        self.within = defaultdict(list)
        for name, output in self.outputs.items():
            for place in (output, *output.parents):
                self.within[place].append(name)

    def of(self, source: str) -> list[str]:
        """Those whose output is the file, in the folder, or among the matches that it names."""
        wanted = Path(source).resolve()
        if wanted in self.within or not re.search(r"[*?[]", source):
            return self.within.get(wanted, [])
        return [name for name, output in self.outputs.items() if output.match(str(wanted))]


def _table(table: Any, path: Path, name: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ArmillaryError(f"{path}: steps.{name} should be a table, headed [steps.{name}].")
    spelled = {key.replace("-", "_"): value for key, value in table.items()}
    if len(spelled) < len(table):
        raise ArmillaryError(f"{path}: steps.{name} has a key twice, spelled with - and with _.")
    return spelled


def _apply(change: str, tables: dict[str, dict[str, Any]]) -> None:
    place, equals, text = change.partition("=")
    name, _, key = place.strip().removeprefix("steps.").rpartition(".")
    if not equals or name not in tables:
        known = config.suggest(name, list(tables))
        raise ArmillaryError(
            f"--set {change} should be STEP.KEY=VALUE, with a step's name. {known}"
        )
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        value = text  # a path or a word needs no quotes
    tables[name][key.replace("-", "_")] = value


def _step(table: dict[str, Any], path: Path, name: str) -> Writer:
    place, options = f"{path}: steps.{name}", dict(table)
    command = str(options.pop("command", ""))
    if command not in COMMANDS:
        fault = f"is {command!r}" if command else "is missing"
        raise ArmillaryError(f"{place}.command {fault}. {config.suggest(command, [*COMMANDS])}")
    kind = COMMANDS[command]
    repeating = {field.name for field in fields(kind) if _is_list(field.type)}
    for key in repeating & options.keys():
        options[key] = options[key] if isinstance(options[key], list) else [options[key]]
    step = config.validate(kind, options, path, "steps", name)
    if not step.output:
        raise ArmillaryError(f"{place}.output is missing.")
    if "compare_nodes" in step.given():
        raise ArmillaryError(f"{place}.compare-nodes writes nothing, so it has no use in a recipe.")
    if step.only_prints:
        raise ArmillaryError(f"{place}.dry-run has no use in a recipe. Use `run --dry-run`.")
    return step


def _check(step: Writer, place: str) -> None:
    try:
        with called_by(Caller("recipe", step.options().values())):
            step.check()
    except OptionError as error:
        raise ArmillaryError(f"{place}.{error}") from None
    except ArmillaryError as error:
        raise ArmillaryError(f"{place}: {error}") from None


def _is_list(annotation: Any) -> bool:
    return list[str] in (annotation, *get_args(annotation))


def _within(folder: Path, file: str) -> str:
    return file if "://" in file else str(folder / local_path(file))


def _cluster(on: str | None, recipe: Path, key: str) -> str | None:
    """A cluster's file lies relative to the recipe; a number or an address is not a file."""
    if not on:
        return None
    try:
        where = _within(recipe.parent, on) if on.lower().endswith((".toml", ".json")) else on
        cluster_config.resolve(where)
    except ArmillaryError as error:
        raise ArmillaryError(f"{recipe}: {key}: {error}") from None
    return where


def _collisions(steps: dict[str, Writer], recipe: Path) -> list[str]:
    """Outputs that would replace, or lie inside, something else that the run needs."""
    outputs = {name: Path(step.output).resolve() for name, step in steps.items()}
    taken = {output: f"the output of steps.{name}" for name, output in reversed(outputs.items())}
    for name, step in steps.items():
        taken[record_path(step).resolve()] = f"the record of steps.{name}"
    taken[recipe.resolve()] = "the recipe"
    return [
        f"steps.{name}.output {'is also' if place == output else 'lies inside'} {taken[place]}."
        for name, output in outputs.items()
        for place in (output, *output.parents)
        if taken.get(place) not in (None, f"the output of steps.{name}")
    ]


def _missing_inputs(steps: dict[str, Writer]) -> list[str]:
    """Inputs that neither exist nor come from an earlier step."""
    faults, names, writing = [], list(steps), Producers(steps)
    for position, (name, step) in enumerate(steps.items()):
        for key, source in without_emptied_sources(step).keyed_paths("input"):
            place = f"steps.{name}.{config.key_of(key)}"
            producers = writing.of(source)
            if late := set(producers) - set(names[:position]):
                faults.append(
                    f"{place} is written by steps.{min(late)}, which does not precede it."
                )
            elif not producers:
                try:
                    fingerprint_of(source)
                except ArmillaryError as error:
                    faults.append(f"{place}: {error}")
    return faults
