"""A message names an option as its caller spells it, and advises none that the caller lacks."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import armillary as arm
from armillary.commands.application import COMMANDS
from armillary.commands.text import as_text
from armillary.errors import preview
from armillary.options.spelling import FLAG, Caller, called_by, declared_flags, spell
from command_line import refusal, type_in

PACKAGE = Path(arm.__file__).parent
BY_COMMAND = {step.command: step for step in COMMANDS}
# It writes the command lines of other programs.
FOREIGN = {"parallel/jobqueue.py"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "b", "z"])
    table.loc[:9, "z"] = -99
    table.to_csv("t.csv", index=False)
    return tmp_path


@pytest.mark.parametrize(
    ("written", "python", "recipe"),
    [
        ("Pass --missing 'w=0'.", 'Pass missing="w=0".', 'Pass missing = "w=0".'),
        ("Leave out --gpu.", "Leave out gpu=True.", "Leave out gpu = true."),
        ("Try --nodes 64 --basis 9.", "Try n_nodes=64, basis=9.", "Try nodes = 64, basis = 9."),
        ("Use --scale robust.", 'Use scale="robust".', 'Use scale = "robust".'),
        ("Raise --max-iter to go on.", "Raise `max_iter` to go on.", "Raise `max-iter` to go on."),
        ("Add --names ('*' too).", "Add `names` ('*' too).", "Add `names` ('*' too)."),
        ("--passes is -1.", "n_passes is -1.", "passes is -1."),
    ],
)
def test_flags_become_keywords_and_keys(written, python, recipe):
    assert str(arm.ArmillaryError(written)) == python
    for style, expected in [("command", written), ("recipe", recipe)]:
        with called_by(Caller(style)):
            assert str(arm.ArmillaryError(written)) == expected


@pytest.mark.parametrize(
    "message",
    [
        "There is no file old--force.csv, /data/--force or --force.csv.",
        "Cannot parse 'a --where b', \"it's --gpu\" or `armillary ingest --join`.",
        "It has no column --unknown or \ue0000\ue000.",
        f"Its columns are {preview(['--where', 'a --gpu b'])}.",
    ],
)
def test_the_users_own_text_is_left_as_it_is(message):
    assert spell(message) == spell(message, options=()) == message


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("Bad. Pass --missing 0; or else --ivar 1.", "Bad. Pass --missing 0."),
        ("Bad. Pass --exclude a, or leave it out with --where.", "Bad. Leave it out with --where."),
        ("Bad. Pass --force. It is slow.", "Bad. It is slow."),
        ("The fit's --transform fails.", "The fit's --transform fails."),
    ],
)
def test_advice_about_an_option_that_the_command_lacks_is_left_out(written, shown):
    with called_by(Caller("command", BY_COMMAND["summarize"].options().values())):
        assert spell(written) == shown


def test_one_sentinel_is_reported_in_each_callers_terms(folder):
    said = refusal("fit som t.csv -o map.zarr --features ?")
    assert "--missing 'z=-99'" in said
    assert "--undetected 'z=-99'" in said
    with pytest.raises(arm.ArmillaryError, match=r'missing="z=-99".*undetected="z=-99"'):
        arm.SOM(features="?").fit("t.csv")
    step = 'command = "fit som"\ncatalogue = "t.csv"\nfeatures = "?"\noutput = "map.zarr"'
    Path("recipe.toml").write_text(f"[steps.map]\n{step}")
    assert 'missing = "z=-99"' in refusal("run recipe.toml")

    type_in("fit som t.csv -o map.zarr --features a --features b --grid 3x3")
    type_in("project map.zarr t.csv -o placed.zarr")
    said = refusal("summarize placed.zarr --columns z")
    assert "--missing 'z=-99'" in said
    with pytest.raises(arm.ArmillaryError, match='missing="z=-99"') as raised:
        arm.summarize("placed.zarr", "z")
    assert "undetected" not in said + str(raised.value)


def source_trees():
    for path in sorted(PACKAGE.rglob("*.py")):
        name, text = path.relative_to(PACKAGE).as_posix(), path.read_text(encoding="utf-8")
        if "--" in text and name not in FOREIGN:
            yield name, ast.parse(text)


def texts_in(node):
    constants = (one.value for one in ast.walk(node) if isinstance(one, ast.Constant))
    return [text for text in constants if isinstance(text, str)]


def test_every_flag_in_the_source_exists():
    of_commands = {one.flag for step in COMMANDS for one in step.options().values()}
    unknown = []
    for name, tree in source_trees():
        # Outside commands/, a flag needs a declaration from which to make its Python keyword.
        known = (
            of_commands | {"--help", "--version"}
            if name.startswith("commands/")
            else declared_flags()
        )
        for text in texts_in(tree):
            quoted = " ".join(re.findall(r"`armillary ([^`]*)`", text))
            plain = re.sub(r"`[^`]*`", "", text)
            unknown += [(name, flag) for flag in FLAG.findall(plain) if flag not in known]
            unknown += [(name, flag) for flag in FLAG.findall(quoted) if flag not in of_commands]
    assert not unknown


def test_warnings_that_name_a_flag_are_respelled_too():
    unspelled = [
        (name, call.lineno)
        for name, tree in source_trees()
        for call in ast.walk(tree)
        if isinstance(call, ast.Call)
        and re.fullmatch(r"warnings\.warn|log\.(info|warning)", ast.unparse(call.func))
        and any(map(FLAG.search, texts_in(call.args[0])))
        and not ast.unparse(call.args[0]).startswith("spell(")
    ]
    assert not unspelled


def test_views_are_reached_after_a_plain_import():
    program = (
        "import sys, armillary as arm; assert 'numpy' not in sys.modules; print(arm.views.map)"
    )
    assert b"function map" in subprocess.check_output([sys.executable, "-c", program])


def test_headings_from_a_file_send_no_control_characters():
    text = as_text({"counts": {"a\x1b[2J": 1}, "table": [{"b\x1b[2J": 1, 7: 2}]})
    assert "\x1b" not in text
    assert "7" in text
