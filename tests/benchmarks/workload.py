"""The model and the text that the benchmarks use. `report.py` passes its choice on to them."""

import os
from pathlib import Path

SHARED = Path(__file__).parents[3] / "shared"
MULTI30K = SHARED / "data" / "multi30k"
USUAL_CHECKPOINT = SHARED / "checkpoints" / "opennmt-lstm-mlp"
CHECKPOINT = Path(os.environ.get("BENCH_CHECKPOINT", USUAL_CHECKPOINT))
SOURCE = Path(os.environ.get("BENCH_SOURCE", MULTI30K / "test_2016_flickr.de"))
MAX_LENGTH = 100
