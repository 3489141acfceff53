"""Greedy decoding of a SentencePiece bundle with stock ONNX Runtime. docs/onnx.md explains it.

echo "Good morning." | python examples/onnx_runtime_loop.py BUNDLE
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from sentencepiece import SentencePieceProcessor

bundle = Path(sys.argv[1])
manifest = json.loads((bundle / "manifest.json").read_bytes())
text, decoding = manifest["source"], manifest["decoding"]
encoder, step = (InferenceSession(bundle / name) for name in ("encoder.onnx", "decoder_step.onnx"))
sides = ("source", "target")
reader, writer = (SentencePieceProcessor(str(bundle / f"{side}.subwords")) for side in sides)
sources, targets = (json.loads((bundle / f"{side}.vocabulary.json").read_bytes()) for side in sides)
source_ids = {piece: index for index, piece in enumerate(sources)}


def run(graph: InferenceSession, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    results = graph.run(None, {port.name: values[port.name] for port in graph.get_inputs()})
    return {port.name: result for port, result in zip(graph.get_outputs(), results, strict=True)}


def translate(line: str) -> str:
    # SentencePiece's own ids are not the model's, so go by the pieces.
    ids = [source_ids.get(piece, text["unknown"]) for piece in reader.encode(line, out_type=str)]
    source = [*text["prefix"], *ids, *text["suffix"]]
    given = {"source": [source], "lengths": [len(source)], "slots": [0]}
    values = {name: np.array(value, np.int32) for name, value in given.items()}
    values |= run(encoder, values)
    limit = math.ceil(decoding["length_ratio"] * len(source)) + decoding["length_extra"]
    token, pieces = decoding["start"], []
    while len(pieces) < min(limit, decoding["max_length"] or limit):
        results = run(step, values | {"tokens": np.array([token], np.int32)})
        values |= {name.removeprefix("next_"): value for name, value in results.items()}
        logits = results["logits"][0]
        logits[decoding["banned"]] = -np.inf
        if (token := int(logits.argmax())) == decoding["end"]:
            break
        pieces.append(targets[token])
    return writer.decode(pieces)


for line in sys.stdin:
    print(translate(line.strip()))
