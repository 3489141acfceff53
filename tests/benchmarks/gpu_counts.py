"""What a GPU would be asked to do. These are counts and bytes, so no GPU is needed."""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import onnx.inliner

from rnnserve import Translator
from rnnserve.backends.gpu import shapes
from rnnserve.backends.gpu.recurrent import read_encoder
from rnnserve.backends.graph_split import split_step
from rnnserve.backends.native.executor import open_cpu
from rnnserve.bundle.manifest import STEP
from rnnserve.bundle.reader import open_bundle
from rnnserve_models.architecture import Architecture, initialise
from tests.benchmarks import offline_rig as rig
from tests.benchmarks import workload
from tests.benchmarks.server_rig import print_table
from tests.support import bundle_of

MARIAN = Architecture(
    source_vocabulary=4000,
    target_vocabulary=4000,
    embedding_size=512,
    encoder_size=1024,
    decoder_size=1024,
    attention_size=2048,
    wiring="conditional",
)
BUILD = """
import logging, sys, tensorrt_rtx as trt
from rnnserve.backends.gpu.shapes import encoder_profiles
from rnnserve.bundle.reader import open_bundle
from rnnserve_export.tensorrt.compiler import Compiler
from rnnserve_export.tensorrt.prepare import prepare
logging.basicConfig(level=logging.DEBUG)
bundle = open_bundle(sys.argv[1])
encoder = prepare(bundle, "encoder.onnx", "fp32", False)
Compiler(trt)._compile(encoder, encoder_profiles(bundle.manifest.capacity))
"""


def nodes_of(model):
    nodes = onnx.inliner.inline_local_functions(model).graph.node
    assert all(node.op_type != "Scan" for node in nodes), "a scan's nodes depend on the length"
    return sum(node.op_type != "Constant" for node in nodes)


def count_calls(bundle):
    capacity, counts = bundle.manifest.capacity, Counter()
    native = open_cpu(bundle, capacity, 1)[0]

    def admit(arrivals):
        lengths = sorted((len(arrival.source) for arrival in arrivals), reverse=True)
        while lengths:
            counts["encoder"] += 1
            del lengths[
                : shapes.encoder_limits(capacity)[shapes.encoder_profile(capacity, lengths[0])][0]
            ]
        return native.admit(arrivals)

    watched = SimpleNamespace(
        name="cpu", tolerance=1, admit=admit, step=native.step, release=native.release
    )
    with (
        mock.patch("rnnserve.engine.engine.open_backends", lambda *_: [watched]),
        Translator(bundle.path) as translator,
    ):
        counts.clear()
        translator.translate(
            rig.lines_of(workload.SOURCE)[:1000], beam=5, max_length=workload.MAX_LENGTH
        )
        return counts["encoder"], translator.engine.load().steps


def main():
    with rig.bundles() as export:
        bundle = open_bundle(export(workload.CHECKPOINT))
        calls, steps = count_calls(bundle)
        split = split_step(bundle.file(STEP))
        nodes = (
            calls * nodes_of(read_encoder(bundle)),
            steps * (nodes_of(split.before) + 1 + nodes_of(split.after)),
        )
    rows = [["Encoder", calls, f"{nodes[0]:,}"], ["Step", steps, f"{nodes[1]:,}"]]
    print_table(["1,000 sentences, beam 5", "Calls", "Nodes, before the runtime fuses any"], rows)
    with tempfile.TemporaryDirectory() as folder:
        bundle = bundle_of(initialise(MARIAN), Path(folder, "bundle"))
        log = subprocess.run(
            [sys.executable, "-c", BUILD, bundle.path], capture_output=True, text=True, check=True
        )
    most = max(map(int, re.findall(r"Total Activation Memory: (\d+)", log.stderr)))
    print(f"\nTensorRT for RTX gives the encoder {most / 1e6:.0f} MB to work in at Marian's size.")


if __name__ == "__main__":
    main()
