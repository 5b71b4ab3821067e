"""`Command`: one command's options and action, from which the command line and recipes are made.

The modules of commands import heavy libraries inside their methods, so that `--help` is instant.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import MISSING, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, dataclass_transform, get_origin

from armillary.errors import ArmillaryError, OptionError
from armillary.options.base import RUNNING, Option, Role, as_field, flag, option, options_of
from armillary.options.data import ConnectOptions, Names, OutputOptions, Rules, TableOptions

if TYPE_CHECKING:
    import xarray as xr


def argument(description: str, *, metavar: str = "") -> Any:
    """Declare an input file that is given without a flag on the command line."""
    return option(description, MISSING, metavar=metavar, role="input", positional=True)


def json_option() -> Any:
    return option("Print the results as JSON.", False, role="execution", heading=RUNNING)


@contextmanager
def about(key: str) -> Iterator[None]:
    """Report an error from the library as one of this option."""
    try:
        yield
    except ArmillaryError as error:
        fault = error.args[0].removeprefix(f"{flag(key)} ")
        raise OptionError(key, fault if fault != error.args[0] else f"is wrong. {fault}") from None


@dataclass_transform(kw_only_default=True, frozen_default=True)
class _Declarative:
    """Makes each subclass a frozen dataclass, with fields for the groups that it `shares`."""

    def __init_subclass__(cls, shares: Sequence[type] = ()) -> None:
        for group in shares:
            for declared in options_of(group).values():
                if not declared.python_only and declared.key not in cls.__annotations__:
                    cls.__annotations__[declared.key] = _text_type(declared) | None
                    # None tells an option that was not given from one that equals its default.
                    setattr(cls, declared.key, _unset_field(declared))
        dataclass(cls, frozen=True, kw_only=True, repr=False)

    if TYPE_CHECKING:  # the shared fields exist only at run time

        def __getattr__(self, key: str) -> Any: ...


def _unset_field(declared: Option) -> Any:
    field = as_field(declared)
    field.default = declared.default if declared.always_recorded else None
    return field


def _text_type(declared: Option) -> Any:
    """The type of an option's value on the command line and in a recipe."""
    first = declared.types[0]
    if declared.choices:
        return Literal[declared.choices]
    if declared.parse:
        return declared.text_type or str
    if declared.annotation in (Names, Rules):
        return list[str]
    return list.__class_getitem__(first.__args__) if get_origin(first) is Sequence else first


class Command(_Declarative, ABC, shares=[ConnectOptions]):
    """The base of all commands. The docstring of a subclass is its help.

    A subclass lists the groups of options that it shares with Python, as in
    `class Ingest(Writer, shares=[IngestOptions])`, and declares any others as fields. Each is
    `--its-name` on the command line, and `its-name` in a recipe.
    """

    __pydantic_config__: ClassVar = {"coerce_numbers_to_str": True}
    command: ClassVar[str]

    @abstractmethod
    def act(self) -> str:
        """Do the work on the current Dask scheduler, and return the text to print."""

    def check(self) -> None:
        """Refuse options that are wrong whatever the data."""
        from armillary.parallel import cluster_config
        from armillary.parallel.gpu import require_local_gpu
        from armillary.store.atomic import local_path

        for key, path in self.keyed_paths("input", "output"):
            if "://" not in path:
                with about(key):
                    local_path(path)
        for key, value in self.given().items():
            declared = self.options()[key]
            if not declared.parse and (fault := declared.fault(value)):
                raise OptionError(key, fault)
            _parsed(declared, value)
            if declared.syntax:
                _check_syntax(declared, value)
        if "gpu" in self.given() and cluster_config.is_here(self.on):
            require_local_gpu()

    def run(self, workers: "Workers") -> str:
        """Check the options and the files, and only then start the workers and act."""
        self.check()
        with self.claim():
            workers.use(self.on, gpu="gpu" in self.given())
            return self.act()

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Make sure that the inputs exist."""
        from armillary.io.fingerprints import fingerprint_of

        for path in self.inputs:
            fingerprint_of(path)
        yield

    @classmethod
    def options(cls) -> dict[str, Option]:
        """All options and arguments by key, starting with the most particular."""
        return options_of(cls)

    def given(self, *roles: Role) -> dict[str, Any]:
        """The options that are set, by key: all of them, or those with one of these roles."""
        values = {
            key: getattr(self, key)
            for key, declared in self.options().items()
            if not roles or declared.role in roles
        }
        return {
            key: value
            for key, value in values.items()
            if value is not False and value not in (None, [], "")
        }

    def keywords(self, group: type) -> dict[str, Any]:
        """A group's options as Python keywords. Those not given are left to their defaults."""
        given = self.given()
        return {
            name: _parsed(declared, given[declared.key])
            for name, declared in options_of(group).items()
            if declared.key in given
        }

    def open(self, source: str) -> "xr.Dataset":
        """Open a store, or a table file with the options for reading it."""
        from armillary.io import opener

        return opener.open(source, **self.keywords(TableOptions))

    @property
    def inputs(self) -> list[str]:
        return [path for _, path in self.keyed_paths("input")]

    def keyed_paths(self, *roles: Role) -> Iterator[tuple[str, str]]:
        for key, value in self.given(*roles).items():
            for path in value if isinstance(value, list) else [value]:
                yield key, path

    def changed(self, **options: Any) -> Self:
        """This command with other values for some options."""
        return replace(self, **options)

    def with_paths(self, move: Callable[[str], str]) -> Self:
        """This command with `move(path)` in place of each input and output."""
        moved = {
            key: list(map(move, value)) if isinstance(value, list) else move(value)
            for key, value in self.given("input", "output").items()
        }
        return self.changed(**moved)


def _parsed(declared: Option, value: Any) -> Any:
    try:
        return declared.parse(value) if declared.parse else value
    except ValueError as error:
        raise OptionError(declared.key, str(error)) from None


def _check_syntax(declared: Option, value: Any) -> None:
    from armillary.features.expression import parse
    from armillary.features.options import parse_rules

    with about(declared.key):
        if declared.syntax == "condition":
            parse(value, is_glob=lambda _: False)
        else:
            parse_rules("transforms" if declared.key == "transform" else declared.key, value)


class Writer(Command, shares=[OutputOptions]):
    """A command with an output. Only these can be the steps of a recipe."""

    output: str = option(
        "The file or store to write.",
        "",
        metavar="PATH",
        role="output",
        short="-o",
        heading=RUNNING,
    )

    @property
    def only_prints(self) -> bool:
        """Whether this run writes nothing."""
        return False

    @property
    def extends_output(self) -> bool:
        """Whether it adds to an existing output, which then needs no `--overwrite`."""
        return False

    @property
    def accumulates(self) -> bool:
        """Whether its output may hold rows that its inputs no longer do."""
        return False

    def check(self) -> None:
        super().check()
        if not (self.output or self.only_prints):
            raise OptionError("output", "is missing. Say where to write.")

    def record(self) -> dict[str, Any]:
        """What the output is made from. Equal records give equal outputs, wherever files lie."""
        from armillary.io.fingerprints import fingerprint_of
        from armillary.version import code_version

        inputs: dict[str, list[str]] = {}
        for key, path in self.keyed_paths("input"):
            inputs.setdefault(key, []).append(fingerprint_of(path, strict=True))
        return {
            "command": self.command,
            "settings": self.given("setting"),
            "inputs": inputs,
            "code": code_version(),
        }

    @cached_property
    def writing(self) -> dict[str, Any]:
        """The keywords for a function that writes the output."""
        return {"overwrite": bool(self.overwrite), "provenance": self.record()}

    @property
    def writes_table(self) -> bool:
        """Whether the output is named like a table file."""
        from armillary.io.writers import WRITERS

        return self.output.lower().endswith(tuple(WRITERS))

    def write_rows(self, projection: "xr.Dataset", **changes: Any) -> None:
        """Write a projection as the table file that the output names, or else as a store."""
        from armillary.io.export import export
        from armillary.io.projections import write_projection

        write = export if self.writes_table else write_projection
        write(projection, self.output, **self.writing | changes)

    def check_rows_output(self) -> None:
        if self.output.lower().endswith(".h5ad"):
            raise OptionError(
                "output",
                "cannot be an .h5ad file. Write a .zarr store, and run `armillary export`.",
            )

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Record the inputs as they are before the work, and keep other runs off the output."""
        from armillary.io.sources import linked_paths
        from armillary.store.atomic import check_output, locked

        may_replace = self.writing["overwrite"] or self.extends_output
        with ExitStack() as stack:
            if not self.only_prints:
                stack.enter_context(locked(self.output, "running"))
                check_output(self.output, may_replace, linked_paths(self.inputs, self.on))
            yield


class Workers(ExitStack):
    """The cluster in use. It outlives a step, so that a recipe waits in a queue only once."""

    _wanted: tuple[str | None, bool] | None = None

    def use(self, on: str | None, gpu: bool) -> None:
        if (on, gpu) == self._wanted:
            return
        self.close()
        self._wanted = on, gpu
        if on is None:
            from armillary.progress import without_cluster

            self.enter_context(without_cluster())
        else:
            from armillary.parallel.clusters import connect

            self.enter_context(connect(on, gpu=gpu))
