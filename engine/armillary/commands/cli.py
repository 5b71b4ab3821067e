"""The command line: a Typer command for each `Command`, its messages and its exit status."""

import atexit
import gc
import inspect
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import MISSING, Field, fields
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from armillary import __version__
from armillary.commands import STEPS
from armillary.commands.base import Command, Option, Workers, flag
from armillary.commands.recipes import Demo, Run
from armillary.errors import ArmillaryError, DriftError
from armillary.parallel.allocator import keep_freed_memory

FAILED, DRIFTED, SIGNALLED = 1, 3, 128
STOPS = ("SIGINT", "SIGTERM", "SIGHUP")


class Stopped(SystemExit):
    """A signal, as an exception that unwinds the stack, and that no library takes for its own."""


@contextmanager
def plain_endings() -> Iterator[None]:
    try:
        with _logging(), _catching_signals(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            yield
    except Stopped as stop:
        name = signal.Signals(stop.args[0] - SIGNALLED).name
        _say(f"Stopped by {name}. No output is half written, and a repeated fit resumes.")
        raise
    except Exception as error:
        if os.environ.get("ARMILLARY_DEBUG"):
            raise
        _say(f"error: {_explain(error)}")
        sys.exit(DRIFTED if isinstance(error, DriftError) else FAILED)


@contextmanager
def _logging() -> Iterator[None]:
    log, handler = logging.getLogger("armillary"), logging.StreamHandler()
    if not sys.stderr.isatty():
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def _catching_signals() -> Iterator[None]:
    with ExitStack() as stack:
        for stop in signal.Signals:
            # What nohup or a shell has set to be ignored stays so.
            if stop.name in STOPS and signal.getsignal(stop) != signal.SIG_IGN:
                stack.callback(signal.signal, stop, signal.signal(stop, _stop))
        yield


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _stop(number: int, _: Any) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)  # a second one does not wait for the tidying
    raise Stopped(SIGNALLED + number)


def _explain(error: Exception) -> str:
    if isinstance(error, ArmillaryError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
    if isinstance(error, MemoryError):
        return f"Out of memory. Use a smaller map, or fewer threads or workers. {error}"
    return (
        f"unexpected {type(error).__name__}: {error!s:.500}\n"
        "Set ARMILLARY_DEBUG=1 to see where it arose."
    )


COMMANDS: tuple[type[Command], ...] = (Demo, *STEPS, Run)
GROUPS = {
    "fit": "Fit a map to a catalogue. An interrupted fit resumes when repeated.",
    "series": "Prepare time courses for a map.",
}


class InOrder(TyperGroup):
    """Typer would list `fit` last, as it is a group."""

    def list_commands(self, ctx: Any) -> list[str]:
        words = [word for step in COMMANDS for word in step.command.split()]
        return sorted(self.commands, key=words.index)


def application(arguments: Sequence[str]) -> typer.Typer:
    """Only commands that the arguments name get their options, so that help stays quick."""
    root = _group("Maps of huge catalogues: ingest, fit, project, explore. Start with demo.")
    root.callback()(_root_options)
    groups = {"": root} | {name: _group(text) for name, text in GROUPS.items()}
    for step in COMMANDS:
        group, _, name = step.command.rpartition(" ")
        add = groups[group].command(name, help=step.__doc__, no_args_is_help=step is not Demo)
        add(_command(step) if name in arguments else lambda: None)
    for name in GROUPS:
        root.add_typer(groups[name], name=name)
    return root


def _group(text: str) -> typer.Typer:
    # Without rich, help appears sooner and no text is ever taken for markup.
    return typer.Typer(
        cls=InOrder,
        help=text,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        add_completion=False,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"armillary {__version__}")
        raise typer.Exit


def _root_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _command(step: type[Command]) -> Callable[..., None]:
    def command(**options: Any) -> None:
        with Workers() as workers:
            if outcome := step(**options).run(workers):
                print(outcome, flush=True)

    parameters = [_parameter(field) for field in most_particular_first(step)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {one.name: one.annotation for one in parameters}
    return command


def most_particular_first(step: type[Command]) -> list[Field[Any]]:
    names = [name for parent in step.__mro__ for name in inspect.get_annotations(parent)]
    return sorted(fields(step), key=lambda field: (field.name != "output", names.index(field.name)))


def _parameter(field: Field[Any]) -> inspect.Parameter:
    spec: Option = field.metadata[Option]
    if spec.positional:
        info = typer.Argument(help=spec.help, metavar=spec.metavar or field.name.upper())
    else:
        flags = filter(None, [flag(field.name), spec.short])
        info = typer.Option(
            *flags, help=spec.help, metavar=spec.metavar, show_default=field.default != ""
        )
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.default is MISSING else field.default,
        annotation=Annotated[field.type, info],
    )


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
        _spare_the_collector()
        if "--on" not in arguments:  # the blocks will pass through this process
            keep_freed_memory()
    with plain_endings():
        pass  # GONE  # here, an early Ctrl-C is caught too

        application(arguments)(arguments, prog_name="armillary")


def _spare_the_collector() -> None:
    """A quarter of a short command's time went on searching the libraries for garbage."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
