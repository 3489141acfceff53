"""A program written against a release keeps working."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import rnnserve
from tests.release.surface import breaks, surface
from tests.support import ROOT

RELEASE = ROOT / "tests" / "fixtures" / "release"
RELEASED = json.loads((RELEASE / "surface.json").read_text())


def buf_breaking(protos):
    command = [Path(sys.executable).with_name("buf"), "breaking", protos]
    return subprocess.run(
        [*command, "--against", RELEASE / "protos.binpb"], capture_output=True, text=True
    )


def test_names_signatures_and_flags_are_kept():
    assert list(breaks(RELEASED, surface())) == []


def test_a_break_is_seen():
    now = surface()
    del now["rnnserve serve: --port"]
    now["Translator.translate: options"] = ["at 3", "optional", "is None"]
    now["Client: token"] = []
    assert sorted(breaks(RELEASED, now)) == [
        "Client: token is new and required",
        "Translator.translate: options lost 'at 2'",
        "rnnserve serve: --port is gone",
    ]


def test_the_manual_names_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "python.md").read_text(encoding="utf-8")))
    assert set(rnnserve.__all__) <= words


def test_the_protos_are_kept():
    result = buf_breaking(ROOT / "protos")
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_renamed_field_is_seen(tmp_path):
    protos = shutil.copytree(ROOT / "protos", tmp_path / "protos")
    (file,) = protos.rglob("*.proto")
    file.write_text(file.read_text().replace(" n_best =", " best ="))
    assert "n_best" in buf_breaking(protos).stdout
