import sys
from types import SimpleNamespace

import pytest

from rnnserve.cli.main import main


@pytest.fixture
def rnnserve(monkeypatch, capsys):
    """Runs the command line in this process, which spares each test the start-up."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rnnserve", *map(str, arguments)])
        status = 0
        try:
            main()
        except SystemExit as stop:
            status = stop.code
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return run
