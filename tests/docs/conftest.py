import webbrowser

import pytest

from armillary.views.explorer.server import Site


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """An empty current folder. An explorer starts to serve, and is then stopped as by Ctrl-C."""

    def interrupt(_):
        raise SystemExit  # as the command line does on a signal

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Site, "wait", interrupt)
    monkeypatch.setattr(webbrowser, "open", lambda _: True)
