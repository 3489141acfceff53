"""This checkout against the released commit, and its threads against one, in interleaved pairs."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from rnnserve import Translator
from rnnserve_models.architecture import initialise
from tests.benchmarks import full_size, workload
from tests.benchmarks import offline_rig as rig
from tests.benchmarks.server_rig import print_table
from tests.support import ROOT, bundle_of

RELEASE = "42db405"
PAIRS = 15


def installed_release(peers):
    folder = peers / f"rnnserve-{RELEASE}"
    if not folder.exists():
        install = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--target",
            folder,
        ]
        subprocess.run(
            [*install, f"git+{ROOT.resolve().as_uri()}@{RELEASE}"], check=True, stdout=sys.stderr
        )
    return folder


@contextlib.contextmanager
def timer(*arguments):
    command = [sys.executable, Path(__file__).with_name("timed_translator.py"), *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:

        def run(bundle, batches, options, threads=1):
            print(
                json.dumps([str(bundle), threads, batches, options]), file=process.stdin, flush=True
            )
            return json.loads(process.stdout.readline())

        yield run


def compare(first, second, bundle, lines, size, alone, **options):
    """Each pair takes the next `size` lines. The first pair only warms up."""
    pairs, same = [], []
    for number in range(1 + PAIRS):
        chosen = [lines[(number * size + index) % len(lines)] for index in range(size)]
        batches = [[line] for line in chosen] if alone else [chosen]
        order = -1 if number % 2 else 1
        runs = [run(bundle, batches, options) for run in (first, second)[::order]][::order]
        pairs.append([size / seconds for seconds, _ in runs])
        same += map(str.__eq__, runs[0][1], runs[1][1])
    rates = (f"{statistics.median(each):,.1f}" for each in zip(*pairs[1:], strict=True))
    gain = statistics.median(new / old for old, new in pairs[1:])
    return [*rates, f"{gain:.2f}×", f"{statistics.mean(same):.1%}"]


def beside_a_busy_thread(bundle, lines):
    def seconds(texts):
        started = time.perf_counter()
        translator.translate(texts, beam=beam, max_length=workload.MAX_LENGTH)
        return time.perf_counter() - started

    @contextlib.contextmanager
    def busy():
        running = [True]

        def spin():
            while running:
                pass

        thread = threading.Thread(target=spin)
        thread.start()
        yield
        running.clear()
        thread.join()

    rows = []
    with Translator(bundle, backend="cpu", threads=1) as translator:
        for beam in (1, 5):
            seconds(lines)
            shares = []
            for _ in range(5):
                quiet = seconds(lines)
                with busy():
                    shares.append(quiet / seconds(lines))
            with busy():
                alone = statistics.median(seconds([line]) for line in lines[:40])
            rows.append(
                [f"beam {beam}", f"{1000 * alone:.0f} ms", f"{statistics.median(shares):.0%}"]
            )
    print_table(["int8, beside a busy Python thread", "A sentence", "A batch's speed"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder for the release's installation")
    release, lines = (
        installed_release(parser.parse_args().peers),
        rig.lines_of(workload.SOURCE)[:1000],
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        rig.bundles() as export,
        timer(release) as old,
        timer() as new,
    ):
        small, rows = {each: export(workload.CHECKPOINT, each) for each in ("fp32", "int8")}, []
        for precision, alone in (("int8", False), ("int8", True), ("fp32", False), ("fp32", True)):
            for beam in (5, 1):
                size, options = (
                    50 if alone else 500,
                    {"beam": beam, "max_length": workload.MAX_LENGTH},
                )
                name = f"{precision}, {'one at a time' if alone else 'batch'}, beam {beam}"
                rows.append(
                    [name, *compare(old, new, small[precision], lines, size, alone, **options)]
                )
        dice, spec = np.random.default_rng(0), initialise(full_size.MODEL)
        full = {each: bundle_of(spec, Path(folder, each), each) for each in ("fp32", "int8")}
        full_size.add_fullest_shortlist(full["int8"], dice)
        words, options = full_size.random_lines(dice), {"beam": 5, **full_size.FORCED}
        name = "full-size int8 with a shortlist, batch, beam 5"
        rows.append([name, *compare(old, new, full["int8"].path, words, 64, False, **options)])
        print_table(["Sentences a second", "The release", "Now", "Gain", "Same text"], rows)

        def two(*job):
            return new(*job, threads=2)

        rows = [
            ["full-size fp32", *compare(new, two, full["fp32"].path, words, 1, True, **options)],
            [
                "full-size int8 with a shortlist",
                *compare(new, two, full["int8"].path, words, 4, True, **options),
            ],
            ["int8", *compare(new, two, small["int8"], lines, 50, True, beam=5)],
        ]
        print_table(["One at a time, beam 5", "One thread", "Two", "Gain", "Same text"], rows)
        beside_a_busy_thread(small["int8"], lines)


if __name__ == "__main__":
    main()
