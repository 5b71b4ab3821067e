"""A step: one command's options and action, from which the command line and recipes are made.

Modules of steps import their libraries inside methods, so that `--help` stays instant.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

from armillary.errors import ArmillaryError

# An input is a file whose content matters, an output is written, and a manner leaves the result
# as it is. Anything else is a setting.
Role = Literal["setting", "input", "output", "manner"]


class OptionError(ArmillaryError):
    """A fault of one option, which a recipe can name by its key."""

    def __init__(self, name: str, fault: str) -> None:
        super().__init__(f"{flag(name)} {fault}")
        self.name, self.fault = name, fault


@contextmanager
def about(name: str) -> Iterator[None]:
    """Blame this option for a fault that the library finds."""
    try:
        yield
    except ArmillaryError as error:
        fault = str(error).removeprefix(f"{flag(name)} ")
        raise OptionError(name, fault if fault != str(error) else f"is wrong. {fault}") from None


class Option(NamedTuple):
    help: str
    metavar: str | None
    role: Role
    least: float | None = None
    short: str | None = None
    parse: Callable[[str, Any], object] | None = None  # of its name and value
    positional: bool = False


def option(
    help: str,
    default: Any = None,
    *,
    metavar: str | None = None,
    role: Role = "setting",
    least: float | None = None,
    short: str | None = None,
    parse: Callable[[str, Any], object] | None = None,
) -> Any:
    """A field that is `--its-name` on the command line, and `its-name` in a recipe."""
    return field(
        default=default, metadata={Option: Option(help, metavar, role, least, short, parse)}
    )


def argument(help: str, *, metavar: str | None = None) -> Any:
    """A field for an input that comes without a flag on the command line."""
    return field(
        default=MISSING, metadata={Option: Option(help, metavar, "input", positional=True)}
    )


@dataclass(frozen=True, kw_only=True)
class Command(ABC):
    """The docstring of a subclass is its help."""

    __pydantic_config__: ClassVar = {"coerce_numbers_to_str": True}
    command: ClassVar[str]

    on: str | None = option(
        "Where to compute: a number of local workers, a scheduler's address or file, or a "
        "cluster file. By default, on this machine's threads.",
        metavar="WHERE",
        role="manner",
    )

    @abstractmethod
    def act(self) -> str:
        """Do the work on the current Dask scheduler, and say what came of it."""

    def check(self) -> None:
        """Refuse options that are wrong whatever the data."""
        from armillary.store.atomic import local_path

        for name, path in self.keyed_paths("input", "output"):
            if "://" not in path:
                with about(name):
                    local_path(path)
        for name, spec in self.options().items():
            value = getattr(self, name)
            if None not in (spec.least, value) and not value >= spec.least:
                raise OptionError(name, f"is {value}. It must be {spec.least} or more.")
            if value and spec.parse:
                with about(name):
                    spec.parse(name, value)

    def run(self, workers: "Workers") -> str:
        """Fail early if possible; only then start the workers, and act."""
        self.check()
        with self.claim():
            workers.use(self.on, gpu=getattr(self, "gpu", False))
            return self.act()

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Make sure of the files."""
        from armillary.io.fingerprints import fingerprint_of

        for path in self.inputs:
            fingerprint_of(path)
        yield

    @classmethod
    def options(cls) -> dict[str, Option]:
        return {one.name: one.metadata[Option] for one in fields(cls)}

    def given(self, *roles: Role) -> dict[str, Any]:
        """The options that have one of these roles, and a value other than off."""
        specs = self.options()
        return {
            name: value
            for name, value in asdict(self).items()
            if specs[name].role in roles and value is not False and value not in (None, [], "")
        }

    def keywords(self, *names: str, **renamed: str) -> dict[str, Any]:
        """Options as a function's keywords. Those not given are left to its defaults."""
        given = self.given("setting", "input", "manner")
        wanted = dict(zip(names, names, strict=True)) | renamed
        return {keyword: given[name] for keyword, name in wanted.items() if name in given}

    @property
    def inputs(self) -> list[str]:
        return [path for _, path in self.keyed_paths("input")]

    def keyed_paths(self, *roles: Role) -> Iterator[tuple[str, str]]:
        for name, value in self.given(*roles).items():
            for path in value if isinstance(value, list) else [value]:
                yield name, path

    def with_paths(self, move: Callable[[str], str]) -> Self:
        """This step with `move(path)` in place of each input and output."""
        moved: dict[str, Any] = {
            name: list(map(move, value)) if isinstance(value, list) else move(value)
            for name, value in self.given("input", "output").items()
        }
        return replace(self, **moved)


@dataclass(frozen=True, kw_only=True)
class Writer(Command):
    """A step with an output. Only these can be in a recipe."""

    output: str = option("Where to write.", "", metavar="PATH", role="output", short="-o")
    overwrite: bool = option("Replace the output if it exists.", False, role="manner")

    @property
    def only_prints(self) -> bool:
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

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other runs off the output and its checkpoint, and tell stores how they were made."""
        import dask

        from armillary.commands.provenance import record_of
        from armillary.io.sources import linked_paths
        from armillary.store.atomic import check_output, locked

        record = record_of(self)
        with ExitStack() as stack:
            if not self.only_prints:
                stack.enter_context(locked(self.output, "running"))
                read = linked_paths(self.inputs, self.on)
                check_output(self.output, self.overwrite or self.extends_output, read)
            # As text, since Dask rewrites the keys of a nested setting.
            stack.enter_context(dask.config.set({"armillary.step": json.dumps(record)}))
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


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
