"""Writes both graphs and their weights, and checks them."""

from pathlib import Path

import onnx

from rnnserve.bundle.manifest import ENCODER, STEP, WEIGHT_FILE, Precision
from rnnserve_export.graphs.builder import Builder
from rnnserve_export.graphs.encoder import build_encoder
from rnnserve_export.graphs.step import build_step
from rnnserve_export.graphs.weights import WeightFile
from rnnserve_models.spec import ModelSpec


def write_graphs(spec: ModelSpec, folder: Path, precision: Precision) -> None:
    with (folder / WEIGHT_FILE).open("wb") as file:
        weights = WeightFile(file)
        for name, build in ((ENCODER, build_encoder), (STEP, build_step)):
            model = build(spec, Builder(weights, precision))
            (folder / name).write_bytes(model.SerializeToString())
    for name in (ENCODER, STEP):
        onnx.checker.check_model(folder / name)
