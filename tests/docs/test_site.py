"""The reference that the site generates. `make docs` builds the site, and fails on a dead link."""

import re
import runpy

import pytest

import armillary
from armillary import views
from armillary.commands.application import COMMANDS
from armillary.options.base import flag
from processes import ROOT


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(ROOT / "docs/site/reference.py"))


def sections(text):
    _, *parts = re.split(r"^### (.*)$", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def test_every_option_is_listed_under_its_command(reference):
    listed = sections(reference["commands"]())
    for step in COMMANDS:
        for name, spec in step.options().items():
            assert spec.positional or flag(name) in listed[step.command]
    assert "--surface sphere|plane" in listed["fit pps"]
    assert "default: sphere" in listed["fit pps"]


def test_every_public_name_is_described(reference):
    listed = sections(reference["api"]())
    assert set(listed) == {*armillary.__all__, *(f"views.{name}" for name in views.__all__)}
    assert not [name for name, text in listed.items() if not text.split("```")[2].strip()]
    assert "| `lattice` |" in listed["SOM"]
