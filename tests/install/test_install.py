"""Each way to install gives a working product in a fresh environment, away from the checkout."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

FROM_THE_PACKAGE = """
import importlib.resources, importlib.util, rnnserve
assert "site-packages" in rnnserve.__file__ and not importlib.util.find_spec("torch")
for name in "py.typed compiled/_kernels.pyi v1/translator.proto backends/gpu/attention.cu".split():
    assert importlib.resources.files("rnnserve").joinpath(name).is_file(), name
"""
COMMANDS = ("translate", "serve", "loadtest", "doctor", "export", "inspect", "build", "train")


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def requirement(way, folder):
    if way == "git":
        return f"git+{ROOT.as_uri()}"
    # With no flag, the wheel is built from the sdist, which shows that the sdist is complete.
    run(sys.executable, "-m", "build", *(["--sdist"] if way == "sdist" else []), "-o", folder, ROOT)
    return next(folder.glob("*.tar.gz" if way == "sdist" else "*.whl"))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_an_install_translates_serves_and_load_tests(way, tmp_path, monkeypatch):
    if way != "wheel" and not os.environ.get("RNNSERVE_TEST_EVERY_INSTALL"):
        pytest.skip("takes minutes; make test-install runs it")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run(sys.executable, "-m", "venv", "env")
    python, rnnserve = tmp_path / "env/bin/python", tmp_path / "env/bin/rnnserve"
    run(python, "-m", "pip", "install", "--no-compile", requirement(way, tmp_path / "dist"))
    run(python, "-c", FROM_THE_PACKAGE)

    french = run(rnnserve, "translate", input="I like cats.\n")
    assert french == "J'aime les chats.\n"
    with subprocess.Popen([rnnserve, "serve", "--port", "0"], stderr=subprocess.PIPE) as server:
        try:
            events = map(json.loads, server.stderr)
            address = next(event["address"] for event in events if event["event"] == "listening")
            assert run(rnnserve, "translate", "--server", address, input="I like cats.\n") == french
            run(rnnserve, "loadtest", address, "--rate", 20, "--duration", 1, "--json", "run.json")
        finally:
            server.terminate()
    assert server.returncode == 0
    report = json.loads(Path("run.json").read_text())
    assert report["ok"] == report["sent"] > 0

    for command in COMMANDS:
        assert re.search(rf"Example.*rnnserve {command}", run(rnnserve, command, "-h"), re.DOTALL)
    training = ["train", "a", "b", "--validation", "c", "d", "-o", "e"]
    assert "'train' extra" in run(rnnserve, *training, status=1)
    assert run(rnnserve, "--version").startswith("rnnserve 0.")
    typed = {"_RNNSERVE_COMPLETE": "bash_complete", "COMP_WORDS": "rnnserve ex", "COMP_CWORD": "1"}
    assert run(rnnserve, env=os.environ | typed) == "plain,export\n"
