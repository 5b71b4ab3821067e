"""An option is declared once, and Python, the command line and recipes all follow it."""

import inspect
import re

import pytest

import armillary as arm
from armillary.commands.application import COMMANDS
from armillary.options.base import options_of
from command_line import refusal, type_in

BY_COMMAND = {step.command: step for step in COMMANDS}
DECLARED = [name for name in arm.__all__ if "option_group" in vars(getattr(arm, name))]


@pytest.mark.parametrize("name", DECLARED)
def test_signatures_and_docstrings_follow_the_declarations(name):
    public = getattr(arm, name)
    parameters, declared = inspect.signature(public).parameters, options_of(public.option_group)
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    for keyword, option in declared.items():
        assert re.search(rf"^(\w+, )*{keyword}\b", public.__doc__, re.MULTILINE), keyword
        if keyword not in parameters:
            assert takes_any, keyword
        elif parameters[keyword].default is not inspect.Parameter.empty:
            assert parameters[keyword].default == option.default, keyword
    if inspect.isclass(public):
        assert parameters.keys() - declared.keys() <= {"model"}


def test_a_bound_holds_alike_in_python_and_in_a_command():
    remedy = "is 6. Give a whole number of at least 1 and at most 5."
    with pytest.raises(arm.ArmillaryError, match=f"^depth {remedy}"):
        arm.Hierarchy(depth=6).check_settings()
    assert f"--depth {remedy}" in refusal("fit hierarchy absent.csv -o map.zarr --depth 6")


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1, "1", None])
def test_a_number_must_be_a_finite_number(value):
    with pytest.raises(arm.ArmillaryError, match=r"^tol is"):
        arm.GTM(tol=value).check_settings()


@pytest.mark.parametrize("command", BY_COMMAND)
def test_every_description_is_a_whole_sentence(command):
    for option in BY_COMMAND[command].options().values():
        assert option.description.endswith("."), option.key
        assert len(option.description.split()) >= 2, option.key


def test_help_gives_each_commands_own_defaults_under_headings():
    shown = {kind: type_in(f"fit {kind} --help").out for kind in ("pca", "ppca")}
    headings = re.findall(r"^(\w.*):$", shown["pca"], re.MULTILINE)
    assert headings[:4] == ["Arguments", "Model", "Training", "Features"]
    for kind, scale in [("pca", "none"), ("ppca", "standard")]:
        assert f"proportions. [default: {scale}]" in " ".join(shown[kind].split())


@pytest.mark.parametrize(
    ("command", "recorded"),
    [
        ("simulate", {"rows": 1_000_000, "seed": 0}),
        ("ingest", {"seed": 0}),
        ("fit som", {"seed": 0}),
        ("project", {}),
        ("classify", {"seed": 0, "method": "bagging"}),
        ("compare", {"seed": 0, "write": "gold"}),
        ("outliers", {"seed": 0, "count": 20}),
        ("alike", {"count": 10}),
        ("series filter", {"keep": 0.5}),
        ("series features", {"seed": 0, "components": 8}),
    ],
)
def test_records_hold_the_same_defaults_as_those_of_version_0_2(command, recorded):
    step = BY_COMMAND[command]
    arguments = {key: "x" for key, option in step.options().items() if option.positional}
    assert step(**arguments).given("setting") == recorded
