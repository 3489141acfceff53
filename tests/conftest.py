# The GPU tests run where rnnserve is not installed, so this file imports it only in fixtures.
import os
import sys
from types import SimpleNamespace

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support import tiny_bundle

    return tiny_bundle(tmp_path_factory.mktemp("tiny") / "bundle")


@pytest.fixture(scope="session")
def demo(private_cache):
    from rnnserve.bundle.cache import demo_bundle

    return demo_bundle()


@pytest.fixture
def rnnserve(monkeypatch, capsys):
    """Runs the command line in this process, which spares each test the start-up."""
    from rnnserve.cli.main import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rnnserve", *map(str, arguments)])
        status = 0
        try:
            main()
        except SystemExit as stop:
            status = stop.code
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Several fixtures' checkpoints name OpenNMT's tokenizer, which newer Pythons cannot have."""
    try:
        return (yield)
    except Exception as error:
        if "needs pyonmttok, which has no build" in str(error):
            pytest.skip("needs pyonmttok, which has no build for this Python")
        raise
