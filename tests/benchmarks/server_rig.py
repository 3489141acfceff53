"""What the server benchmarks share: the model, a core for each side, the load and the table."""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from statistics import mean

import psutil

from rnnserve.api.options import Options
from rnnserve.loadtest.grpc_target import GrpcTarget
from rnnserve.loadtest.inputs import shuffled
from rnnserve.loadtest.plan import Plan, carry_out
from rnnserve.loadtest.shapes import Concurrency, Step
from rnnserve.rpc.credentials import Connection
from tests.benchmarks.workload import CHECKPOINT, MAX_LENGTH, SOURCE
from tests.serving.live_server import eventually, running_server

FULL = Concurrency(128)  # two batches, so that a slot never waits for a call

_CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, CLIENT_CORE = _CORES[0], _CORES[-1]


def model_arguments(description, seconds):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--checkpoint", type=Path, default=CHECKPOINT)
    parser.add_argument("--source", type=Path, default=SOURCE)
    parser.add_argument("--beam", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=seconds, help="of each measurement")
    return parser


@contextmanager
def on_core(core):
    """Threads and processes that start within the block stay on the core."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def export(checkpoint, bundle, precision):
    arguments = ["export", checkpoint, "-o", bundle, "--precision", precision]
    subprocess.check_call([sys.executable, "-m", "rnnserve", *arguments], stdout=subprocess.DEVNULL)


@contextmanager
def exported(checkpoint, precision):
    with tempfile.TemporaryDirectory() as folder:
        export(checkpoint, Path(folder, "bundle"), precision)
        yield Path(folder, "bundle")


@contextmanager
def pinned_server(bundle, *flags, **details):
    """One engine thread, which shares its one core with gRPC."""
    with on_core(SERVER_CORE), running_server(bundle, *flags, **details) as server:
        yield server


def grpc_target(address, beam, timeout=None):
    options = Options(beam=beam, max_length=MAX_LENGTH)
    return GrpcTarget(address, Connection(timeout=timeout), options)


def load(target, texts, step, **plan):
    with on_core(CLIENT_CORE):
        return carry_out(Plan(target=target, workload=shuffled(texts, 0), step=step, **plan))


def peak_rate(target, texts, seconds):
    """Replies a second while the batch is full, so without the start and the drain."""
    timeline = load(target, texts, Step(FULL, 1 + seconds)).timeline
    return mean(moment.ok_per_s for moment in timeline if 1 <= moment.time_s < 1 + seconds)


@contextmanager
def memory_of(server):
    """A list that gets the server's resident megabytes once a second."""
    samples, done, process = [], threading.Event(), psutil.Process(server.process.pid)

    def watch():
        while not done.wait(1):
            samples.append(process.memory_info().rss / 2**20)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def listening(command, port, **details):
    """Runs another program's server until the block ends."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, **details)
        try:
            eventually(lambda: process.poll() is not None or _accepts(port), "the server")
            if process.poll() is not None:
                log.seek(0)
                sys.exit(f"{command[0]} did not start:\n{log.read().decode()}")
            yield process
        finally:
            process.kill()
            process.wait()


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def print_table(header, rows):
    print()
    for row in (header, ["---", *["---:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(map(str, row))} |")
