"""A Typer command for each `Command`, with its options and help."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields
from typing import Annotated, Any, Literal, get_origin

import typer
from typer.core import TyperCommand, TyperGroup

from armillary import __version__
from armillary.commands import STEPS
from armillary.commands.base import Command, Workers
from armillary.commands.run import Demo, Run
from armillary.options.base import COMMON_HEADINGS, Option
from armillary.options.spelling import Caller, called_by

COMMANDS: tuple[type[Command], ...] = (Demo, *STEPS, Run)
GROUPS = {
    "fit": "Fit a model to a catalogue. An interrupted fit resumes when repeated.",
    "series": "Prepare time courses of gene expression for a map.",
}


class WithHeadings(TyperCommand):
    """Lists options under their headings, which Typer does only when it draws with rich."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            heading = getattr(parameter, "rich_help_panel", None) or COMMON_HEADINGS[-1]
            usage, text = parameter.get_help_record(ctx) or ("", "")
            name = parameter.metavar if parameter.param_type_name == "argument" else usage
            sections.setdefault(heading, []).append((name or usage, text))
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


class InOrder(TyperGroup):
    """Lists commands in the order of `COMMANDS`. Typer would put `fit` last, as it is a group."""

    def list_commands(self, ctx: Any) -> list[str]:
        words = [word for step in COMMANDS for word in step.command.split()]
        return sorted(self.commands, key=words.index)


def application(arguments: Sequence[str]) -> typer.Typer:
    """Only commands that the arguments name get their options, so that help stays quick."""
    root = _group(
        "Make maps of huge catalogues and expression matrices. `armillary map` takes a table to a "
        "picture. Step by step, that is ingest, fit, project and explore. To see an example, run "
        "`armillary demo`."
    )
    root.callback()(_root_options)
    groups = {"": root} | {name: _group(text) for name, text in GROUPS.items()}
    for step in COMMANDS:
        group, _, name = step.command.rpartition(" ")
        add = groups[group].command(
            name, cls=WithHeadings, help=step.__doc__, no_args_is_help=step is not Demo
        )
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
        caller = Caller("command", step.options().values())
        with called_by(caller), Workers() as workers:
            if outcome := step(**options).run(workers):
                print(outcome, flush=True)

    defaults = {field.name: field.default for field in fields(step)}
    parameters = [
        _parameter(option, heading, defaults[option.key])
        for heading, options in by_heading(step).items()
        for option in options
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {one.name: one.annotation for one in parameters}
    return command


def by_heading(step: type[Command]) -> dict[str, list[Option]]:
    """A command's options as its help lists them: arguments first, and common headings last."""
    sections: dict[str, list[Option]] = {"Arguments": []}
    for option in sorted(step.options().values(), key=lambda option: option.role != "output"):
        heading = "Arguments" if option.positional else option.heading or "Options"
        sections.setdefault(heading, []).append(option)
    order = [name for name in sections if name not in COMMON_HEADINGS] + list(COMMON_HEADINGS)
    return {heading: sections[heading] for heading in order if sections.get(heading)}


def metavar_of(option: Option) -> str:
    """What stands for an option's value in help."""
    kind = option.types[0]
    if option.positional:
        return option.metavar or option.key.upper()
    if get_origin(kind) is Literal:
        return "|".join(kind.__args__)
    return option.metavar or {bool: "", int: "N"}.get(kind, "X")


def help_of(option: Option) -> str:
    repeats = get_origin(option.types[0]) is list and not option.positional
    notes = [f"default: {option.default_text}"] * bool(option.default_text)
    notes += [option.bounds_text] * bool(option.most or option.below) * (option.most != math.inf)
    notes += ["can be repeated"] * repeats
    return f"{option.description} [{'; '.join(notes)}]" if notes else option.description


def _parameter(option: Option, heading: str, default: Any) -> inspect.Parameter:
    shown: dict[str, Any] = {
        "help": help_of(option),
        "metavar": metavar_of(option) or None,
        "rich_help_panel": heading,
        "show_default": False,
    }
    flags = filter(None, [option.flag, option.short])
    info = typer.Argument(**shown) if option.positional else typer.Option(*flags, **shown)
    return inspect.Parameter(
        option.key,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if default is MISSING else default,
        annotation=Annotated[option.annotation, info],
    )
