"""Every public name has a numpydoc docstring, whose examples run."""

import doctest
import inspect
import re

import pytest

import armillary as arm

PUBLIC = {name: getattr(arm, name) for name in arm.__all__}
PUBLIC |= {f"views.{name}": getattr(arm.views, name) for name in arm.views.__all__}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_describes_its_parameters_and_has_an_example(name):
    docstring = inspect.getdoc(PUBLIC[name])
    assert re.search(r"^Examples\n-+\n(.*\n)*?>>> ", docstring, re.MULTILINE)
    if name != "ArmillaryError":
        described = " ".join(re.findall(r"^[*\w][*\w, ]*(?= : |$)", docstring, re.MULTILINE))
        parameters = inspect.signature(PUBLIC[name]).parameters.values()
        named = {one.name for one in parameters if one.kind is not one.VAR_KEYWORD}
        assert named <= set(re.findall(r"\w+", described))


@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_of_a_name_and_its_methods_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in doctest.DocTestFinder().find(PUBLIC[name], name, globs={}):
        runner.run(test)
    assert runner.failures == 0
