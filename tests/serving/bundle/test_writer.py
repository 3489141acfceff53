import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from rnnserve.api.errors import BundleError
from rnnserve.bundle import swap
from rnnserve.bundle.manifest import MANIFEST, WEIGHT_FILE, Capacity
from rnnserve.bundle.reader import open_bundle
from rnnserve.bundle.writer import seal, staged_bundle

# Exports over the bundle in argv[1], after running the statement in argv[2].
CHILD = """
import os, resource, shutil, signal, sys
from pathlib import Path
from rnnserve.bundle import swap, writer
kill = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
exec(sys.argv[2])
with writer.staged_bundle(sys.argv[1]) as folder:
    shutil.copytree(sys.argv[1], folder, dirs_exist_ok=True, ignore=lambda *_: ["notes.txt"])
"""


@pytest.fixture
def old(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "bundle")


@pytest.fixture
def export(tiny):
    """Writes the tiny bundle again with a file that tells it from the last."""
    bundle = open_bundle(tiny)

    def write(destination, mark="new"):
        with staged_bundle(destination) as folder:
            for name in bundle.manifest.files:
                shutil.copy(bundle.file(name), folder)
            (folder / "mark").write_text(mark)
            seal(folder, bundle.manifest)

    return write


def mark(folder):
    return open_bundle(folder).file("mark").read_text()


def run_child(old, statement):
    command = [sys.executable, "-c", CHILD, old, statement]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("exchange", [True, False])
def test_a_bundle_replaces_nothing_an_empty_folder_or_a_bundle(
    exchange, export, old, tmp_path, monkeypatch
):
    if not exchange:
        monkeypatch.setattr(swap, "_exchange", lambda *_: False)
    (tmp_path / "empty").mkdir()
    for destination in (tmp_path / "a" / "b", tmp_path / "empty", old):
        export(destination)
        assert mark(destination) == "new"
    assert sorted(os.listdir(tmp_path)) == ["a", "bundle", "empty"]
    assert (tmp_path / "a" / "b").stat().st_mode == (tmp_path / "a").stat().st_mode


@pytest.mark.parametrize("damage", ["manifest", "no manifest", "weights"])
def test_a_damaged_bundle_can_be_exported_again(damage, export, old):
    if damage == "manifest":
        os.truncate(old / MANIFEST, 10)
    else:
        (old / (WEIGHT_FILE if damage == "weights" else MANIFEST)).unlink()
    export(old)
    assert mark(old) == "new"


@pytest.mark.parametrize("name", ["thesis.txt", MANIFEST, "encoder.onnx", ".hidden"])
def test_a_folder_that_is_no_bundle_is_left_alone(name, export, tmp_path):
    (tmp_path / name).write_text('{"name": "my web app", "files": []}')
    with pytest.raises(BundleError, match="is not a bundle"):
        export(tmp_path)
    for destination in (tmp_path / name, tmp_path / name / "inside"):
        with pytest.raises(BundleError, match="is a file"):
            export(destination)
    assert os.listdir(tmp_path) == [name]


def test_the_working_folder_is_not_replaced(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BundleError, match=r"-o \./bundle"):
        export(".")


def test_a_users_files_in_a_bundle_are_kept(export, old):
    (old / "notes").mkdir()
    (old / "notes" / "bleu.txt").write_text("31.2")
    (old / "README").write_text("mine")
    (old / "link").symlink_to("nowhere")
    export(old)
    assert (old / "notes" / "bleu.txt").read_text() == "31.2"
    assert (old / "README").read_text() == "mine"
    assert os.readlink(old / "link") == "nowhere"
    assert "README" not in open_bundle(old).manifest.files


def test_a_users_file_is_not_replaced_by_one_of_the_same_name(export, old):
    (old / "mark").write_text("mine")
    with pytest.raises(BundleError, match="mark is not part of the old bundle"):
        export(old)
    assert (old / "mark").read_text() == "mine"


def test_a_lock_that_is_never_released_is_not_awaited_for_ever(tmp_path):
    with swap.locked(tmp_path) as first, swap.locked(tmp_path, patience=0.05) as second:
        assert (first, second) == (True, False)


def test_a_link_to_a_bundle_stays_a_link(export, old, tmp_path):
    (tmp_path / "current").symlink_to(old)
    export(tmp_path / "current")
    assert (tmp_path / "current").is_symlink()
    assert mark(old) == "new"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_failure_leaves_the_old_bundle_and_no_litter(error, old, tiny, tmp_path):
    with pytest.raises((KeyboardInterrupt, BundleError)), staged_bundle(old) as folder:
        (folder / WEIGHT_FILE).write_text("half")
        raise error
    assert open_bundle(old).checksum == open_bundle(tiny).checksum
    assert os.listdir(tmp_path) == ["bundle"]


def test_a_write_that_the_system_refuses(old, tiny, tmp_path):
    child = run_child(old, "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))")
    assert "File too large" in child.stderr
    assert "The old bundle is unchanged" in child.stderr
    assert open_bundle(old).checksum == open_bundle(tiny).checksum
    assert os.listdir(tmp_path) == ["bundle"]


@pytest.mark.parametrize(
    "statement",
    [
        "writer._carry_over = kill",
        "swap._exchange = kill",
        "swap._discard = kill",
        "swap._exchange = lambda *_: False; rename = Path.rename\n"
        "Path.rename = lambda *paths: (rename(*paths), kill())",
    ],
    ids=["while writing", "before the swap", "after the swap", "between two renames"],
)
def test_a_kill_loses_nothing_and_the_next_export_cleans_up(statement, export, old, tiny, tmp_path):
    (old / "notes.txt").write_text("mine")
    assert run_child(old, statement).returncode == -signal.SIGKILL
    assert old.exists() or "rename" in statement
    assert any(name.startswith(".") for name in os.listdir(tmp_path))
    export(tmp_path / "other")
    assert open_bundle(old).checksum == open_bundle(tiny).checksum
    assert (old / "notes.txt").read_text() == "mine"
    assert sorted(os.listdir(tmp_path)) == ["bundle", "other"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs an atomic exchange")
def test_readers_see_a_whole_bundle_while_exports_race(export, old, tmp_path):
    done = threading.Event()

    def read():
        checksums = set()
        while not done.is_set():
            checksums.add(open_bundle(old).checksum)
        return checksums

    with ThreadPoolExecutor(4) as pool:
        reading = pool.submit(read)
        try:
            list(pool.map(export, [old] * 12, map(str, range(12))))
        finally:
            done.set()
    assert reading.result()
    assert os.listdir(tmp_path) == ["bundle"]


def test_a_manifest_that_would_not_open_is_not_sealed(old):
    manifest = msgspec.structs.replace(open_bundle(old).manifest, capacity=Capacity(slots=10**6))
    with pytest.raises(BundleError, match=r"cannot make this bundle.*slots"):
        seal(old, manifest)
