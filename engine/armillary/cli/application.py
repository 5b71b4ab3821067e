"""A Typer command for each step, made from the step's fields."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, fields
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from armillary import __version__
from armillary.recipes import Demo, Run
from armillary.steps import STEPS
from armillary.steps.step import Option, Step, Workers, flag

COMMANDS: tuple[type[Step], ...] = (Demo, *STEPS, Run)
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


def _command(step: type[Step]) -> Callable[..., None]:
    def command(**options: Any) -> None:
        with Workers() as workers:
            if outcome := step(**options).run(workers):
                print(outcome, flush=True)

    parameters = [_parameter(field) for field in most_particular_first(step)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {one.name: one.annotation for one in parameters}
    return command


def most_particular_first(step: type[Step]) -> list[Field[Any]]:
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
