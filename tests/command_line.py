"""Commands as a user types them, run in this process to spare the imports."""

import shlex
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from typing import NamedTuple

import pytest

from armillary.commands.cli import main


class Ending(NamedTuple):
    status: int
    out: str
    err: str


def type_in(line, status=0):
    with (
        redirect_stdout(StringIO()) as out,
        redirect_stderr(StringIO()) as err,
        pytest.raises(SystemExit) as leaving,
    ):
        main(shlex.split(line))
    ending = Ending(leaving.value.code, out.getvalue(), err.getvalue())
    assert ending.status == status, ending.err
    assert "Traceback" not in ending.err
    assert "error: unexpected" not in ending.err
    return ending


def refusal(line):
    """The message of a command that must fail."""
    ending = type_in(line, status=1)
    assert not ending.out
    return ending.err
