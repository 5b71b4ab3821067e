"""The reference of commands, recipes and the API as Markdown, from declarations and docstrings."""

import inspect
import re
from html import escape

import armillary
from armillary import views
from armillary.commands.application import COMMANDS, by_heading, help_of, metavar_of
from armillary.commands.recipes import recipe

SECTION = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)


def commands():
    return "\n\n".join(map(_command, COMMANDS))


def _command(step):
    sections = by_heading(step)
    arguments = map(metavar_of, sections.get("Arguments", []))
    usage = " ".join(["armillary", step.command, *arguments, "[OPTIONS]"])
    parts = [f"### {step.command}", _text(inspect.getdoc(step)), f"```text\n{usage}\n```"]
    for heading, options in sections.items():
        lines = [[f"`{_as_typed(option)}`", _text(help_of(option))] for option in options]
        parts.append(_table([heading, "meaning"], lines))
    return "\n\n".join(parts)


def _as_typed(option):
    flags = "" if option.positional else ", ".join(filter(None, [option.short, option.flag]))
    return f"{flags} {metavar_of(option)}".strip()


def recipe_keys():
    lines = []
    for name, step in recipe.COMMANDS.items():
        flags = [option.flag for option in step.options().values() if not option.positional]
        keys = sorted(flag.removeprefix("--") for flag in flags if flag != "--dry-run")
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
    """A numpydoc docstring: examples as code, lists of names as tables, and the rest as text."""
    opening, *sections = SECTION.split(inspect.getdoc(thing) or "")
    parts = [_text(opening)]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Examples":
            parts.append(f"```pycon\n{body.strip()}\n```")
        elif title in ("Parameters", "Attributes", "Returns", "Yields", "Raises"):
            entries = re.split(r"\n(?=\S)", body.strip())
            parts.append(_table([title.lower(), "type", "meaning"], map(_named_entry, entries)))
        else:
            parts.append(f"**{title}.** {_text(body.strip())}")
    return "\n\n".join(parts)


def _named_entry(entry):
    first, _, meaning = entry.partition("\n")
    names, _, kind = first.partition(" : ")
    return [", ".join(f"`{name}`" for name in names.split(", ")), _text(kind), _text(meaning)]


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
