"""The manual's examples, and a reader who types them in."""

import ast
import re
import shlex
import shutil
import subprocess
import tomllib
from contextlib import nullcontext
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

from typer.main import get_command

from armillary.commands.application import application
from command_line import type_in
from processes import ROOT

MOST_ROWS = 2000
# The last plain argument of these is a path that they write.
WRITERS = ("export", "ingest", "save", "simulate", "write_projection")
# Programs that would leave this machine or change it.
OUTSIDE = ("jupyter", "source", "ssh")


class Example(NamedTuple):
    language: str
    text: str


def examples(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    return [Example(language, dedent(block)) for language, block in blocks]


def command_lines(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


def parse(words):
    """Hold a command against the real options, without running it."""
    command = get_command(application(words))
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    command.make_context(command.name, list(words))


def check_other_program(program, *words):
    """What cannot run here must at least name things that exist."""
    program = Path(program).name
    if program == "make":
        targets = [word for word in words if "=" not in word]
        subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
    elif program == "pip":
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert set(re.findall(r"\[(\w+)]", " ".join(words))) <= set(extras["optional-dependencies"])
    elif program in ("python", "python3") and words[0] == "-m":
        ours = ROOT / words[1].replace(".", "/")
        assert ours.is_dir() or ours.with_suffix(".py").exists() or find_spec(words[1])
    elif program in ("python", "pytest"):
        assert (ROOT / words[0]).exists()
    else:
        assert program in OUTSIDE, f"no one checks `{program}`"


class Reader:
    """Follows a page to the letter, in the current folder."""

    def __init__(self):
        self.names, self.printed = {}, []

    def follow(self, page):
        actions = {"sh": self.shell, "python": self.python, "toml": self.toml}
        for language, text in examples(page):
            if language not in ("math", "text"):
                assert language in actions, f"Name the language of this block of {page}:\n{text}"
                actions[language](text)

    def shell(self, text):
        for words in command_lines(text):
            if words[0] == "armillary":
                self.armillary(words[1:])
            else:
                self.other(words)

    def armillary(self, words):
        if "--port" in words:
            words[words.index("--port") + 1] = "0"  # any free one
        self.printed.append(type_in(shlex.join(words)).out)

    def other(self, words):
        check_other_program(*words)

    def toml(self, text):
        """The file that its first line names, or else a recipe."""
        named = re.match(r"# (\S+\.toml)\n", text)
        tomllib.loads(text)
        Path(named[1] if named else "recipe.toml").write_text(text)

    def python(self, text):
        for statement in ast.parse(text).body:
            self.statement(statement)

    def statement(self, statement):
        exec(compile(ast.Module([statement], []), ast.unparse(statement), "exec"), self.names)


class Skimmer(Reader):
    """Takes each example by itself: finds what it names on a shelf, and runs it on few rows."""

    def __init__(self, shelf):
        super().__init__()
        self.shelf = shelf

    def shell(self, text):
        if text.startswith("--"):
            text = "armillary fit som sky.zarr --dry-run " + text.replace("\n", " ")
        super().shell(text)

    def armillary(self, words):
        after = dict(pairwise(words))
        if {"--gpu", "FOLDER"} & set(words) or after.get("--on", "").endswith(".toml"):
            return parse(words)
        if "--rows" in after:
            words[words.index("--rows") + 1] = str(MOST_ROWS)
        if "--on" in after:
            words[words.index("--on") + 1] = "1"
        self.prepare(words, [after.get("-o")])
        super().armillary(words)

    def python(self, text):
        if not text.startswith("--8<--"):  # a file, which has a test of its own
            super().python(text)

    def statement(self, statement):
        nodes, outputs = list(ast.walk(statement)), []
        for node in nodes:
            if isinstance(node, ast.keyword) and node.arg == "rows":
                node.value = ast.copy_location(ast.Constant(MOST_ROWS), node.value)
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in WRITERS:
                outputs += [getattr(last, "value", None) for last in node.args[-1:]]
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self.shelf.define(node.id, self.names)
        self.prepare([node.value for node in nodes if isinstance(node, ast.Constant)], outputs)
        # In a notebook, `explore` returns the explorer instead of serving it.
        notebook = patch("IPython.get_ipython", lambda: SimpleNamespace(kernel=None))
        with notebook if "arm.explore(" in ast.unparse(statement) else nullcontext():
            super().statement(statement)

    def toml(self, text):
        quoted, outputs = (re.findall(f'{key}"(.*?)"', text) for key in ("", "output = "))
        self.prepare(quoted, outputs)
        super().toml(text)

    def prepare(self, mentioned, outputs):
        for output in (Path(name) for name in outputs if isinstance(name, str)):
            assert Path.cwd() in output.resolve().parents, f"{output} lies outside the folder"
            shutil.rmtree(output) if output.is_dir() else output.unlink(missing_ok=True)
        for name in set(mentioned) - set(outputs):
            self.shelf.lend(name)
