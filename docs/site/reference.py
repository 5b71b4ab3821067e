"""The reference of commands, recipes and the API as Markdown, from the steps and docstrings."""

import inspect
import re
from dataclasses import fields, is_dataclass
from html import escape
from typing import Literal, get_args, get_origin

import armillary
from armillary import views
from armillary.commands.base import flag
from armillary.commands.cli import COMMANDS, most_particular_first
from armillary.commands.recipes import recipe

SECTION = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)


def commands():
    return "\n\n".join(map(_command, COMMANDS))


def _command(step):
    specs, names, lines = step.options(), [], []
    for field in sorted(
        most_particular_first(step), key=lambda one: not specs[one.name].positional
    ):
        spec, kinds = specs[field.name], (field.type, *get_args(field.type))
        choices = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
        if spec.positional:
            names.append(typed := spec.metavar or field.name.upper())
        else:
            flags = ", ".join(filter(None, [spec.short, flag(field.name)]))
            typed = f"{flags} {spec.metavar or ''}".strip()
        notes = [_text(spec.help)]
        if choices:
            notes.append(f"One of {', '.join(f'`{word}`' for word in choices)}.")
        if not spec.positional and field.default not in (None, "") and field.default is not False:
            notes.append(f"By default `{field.default}`.")
        if any(get_origin(kind) is list for kind in kinds):
            notes.append("It repeats.")
        lines.append([f"`{typed}`", " ".join(notes)])
    usage = " ".join(["armillary", step.command, *names, "[OPTIONS]"])
    table = _table(["option", "meaning"], lines)
    return (
        f"### {step.command}\n\n{_text(inspect.getdoc(step))}\n\n```text\n{usage}\n```\n\n{table}"
    )


def recipe_keys():
    lines = []
    for name, step in recipe.COMMANDS.items():
        options = [key for key, spec in step.options().items() if not spec.positional]
        keys = sorted(flag(key).removeprefix("--") for key in options if key != "dry_run")
        link = f"[`{name}`](commands.md#{name.replace(' ', '-')})"
        lines.append([link, " ".join(f"`{key}`" for key in keys)])
    return "## Every key\n\n" + _table(["`command`", "keys, beside its inputs"], lines)


def api():
    public = {name: getattr(armillary, name) for name in sorted(armillary.__all__)}
    parts = {
        "Functions": {name: one for name, one in public.items() if not inspect.isclass(one)},
        "Classes": {name: one for name, one in public.items() if inspect.isclass(one)},
        "Views": {f"views.{name}": getattr(views, name) for name in views.__all__},
    }
    return "\n\n".join(
        f"## {title}\n\n" + "\n\n".join(_entry(*pair) for pair in entries.items())
        for title, entries in parts.items()
    )


def _entry(name, thing):
    parts = [f"### {name}", f"```python\n{_signature(name, thing)}\n```", _docstring(thing)]
    if inspect.isclass(thing):
        if is_dataclass(thing) and "features" in {field.name for field in fields(thing)}:
            parts.append("It also takes the [feature options](features.md#options).")
        methods = [
            [f"`{member}`", f"`{_signature('', method, width=999)}`<br>{_summary(method)}"]
            for member, method in inspect.getmembers(thing, inspect.isroutine)
            if not member.startswith("_") and _is_documented_here(thing, member)
        ]
        if methods:
            table = _table(["method", "call"], methods)
            parts.append(f"<details markdown><summary>Methods</summary>\n\n{table}\n\n</details>")
    return "\n\n".join(parts)


def _is_documented_here(kind, member):
    """Not scikit-learn's own methods, and not properties that are computed once."""
    method = getattr(kind, member)
    return callable(method) and (getattr(method, "__module__", "") or "").startswith("armillary")


def _signature(name, thing, width=80):
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return name
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name != "self"
    ]
    words, lines = f"{name}{inspect.Signature(bare)}".split(", "), [""]
    for word in words:
        if lines[-1] and len(lines[-1] + word) > width:
            lines.append("    ")
        lines[-1] += f"{word}, "
    return "\n".join(map(str.rstrip, lines)).removesuffix(",")


def _docstring(thing):
    """Sections hold `names : meaning`, or names with the meaning indented below them."""
    opening, *sections = SECTION.split(inspect.getdoc(thing) or "")
    parts = [_text(opening)]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        lines = []
        for entry in re.split(r"\n(?=\S)", body.strip()):
            names, _, meaning = re.sub(r" : |\n", "\0", entry, count=1).partition("\0")
            lines.append([", ".join(f"`{name}`" for name in names.split(", ")), _text(meaning)])
        parts.append(_table([title.lower(), "meaning"], lines))
    return "\n\n".join(parts)


def _summary(thing):
    return _text((inspect.getdoc(thing) or "").partition("\n\n")[0])


def _text(words):
    """Outside backticks, signs such as * and < stand for themselves."""
    pieces = re.split(r"(`+[^`]+`+)", words)
    pieces[::2] = [re.sub(r"([*_\[\]])", r"\\\1", escape(piece, False)) for piece in pieces[::2]]
    return "".join(pieces)


def _table(heading, lines):
    rows = [heading, ["---"] * len(heading), *lines]
    return "\n".join(f"| {' | '.join(' '.join(cell.split()) for cell in row)} |" for row in rows)
