"""rnnserve's own checkpoint: one safetensors file with the weights and both subword models."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from rnnserve_models.architecture import Architecture, initialise
from rnnserve_models.spec import ModelSpec, named_arrays

METADATA_KEY = "rnnserve.architecture"

# The ids that the trainer gives SentencePiece. A source ends with EOS.
UNK, BOS, EOS = 0, 1, 2


@dataclass(frozen=True)
class Checkpoint:
    architecture: Architecture
    spec: ModelSpec
    source_pieces: bytes  # SentencePiece models
    target_pieces: bytes


def write_checkpoint(path: Path, checkpoint: Checkpoint, *, half: bool = False) -> None:
    dtype = np.float16 if half else np.float32
    tensors = {name: array.astype(dtype) for name, array in named_arrays(checkpoint.spec).items()}
    tensors["source_pieces"] = np.frombuffer(checkpoint.source_pieces, np.uint8)
    tensors["target_pieces"] = np.frombuffer(checkpoint.target_pieces, np.uint8)
    metadata = {METADATA_KEY: json.dumps(dataclasses.asdict(checkpoint.architecture))}
    partial = path.with_suffix(".partial")
    partial.write_bytes(save(tensors, metadata))
    partial.replace(path)


def read_checkpoint(path: Path) -> Checkpoint:
    """Raises `ValueError` or `SafetensorError` if the file is not one that we wrote."""
    with safe_open(path, "numpy") as file:
        described = (file.metadata() or {}).get(METADATA_KEY, "null")
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    try:
        architecture = Architecture(**json.loads(described))
        _check_affordable(architecture, sum(tensor.size for tensor in tensors.values()))
        spec = initialise(architecture)
        for name, array in named_arrays(spec).items():
            tensor = tensors.pop(name)
            if tensor.shape != array.shape:
                raise ValueError(f"{name} has shape {tensor.shape}, not {array.shape}")
            array[...] = tensor
        source, target = tensors.pop("source_pieces"), tensors.pop("target_pieces")
    except KeyError as missing:
        raise ValueError(f"it lacks {missing}") from None
    except (TypeError, ZeroDivisionError) as error:
        raise ValueError(f"its architecture is not readable: {error}") from None
    if tensors:
        raise ValueError(f"its architecture has no use for {', '.join(sorted(tensors))}")
    return Checkpoint(architecture, spec, source.tobytes(), target.tobytes())


def _check_affordable(a: Architecture, stored: int) -> None:
    """Keeps a damaged header from allocating far more than the file holds."""
    least = (
        (a.source_vocabulary + a.target_vocabulary) * a.embedding_size
        + a.encoder_layers * a.encoder_size * (a.encoder_size + 1)
        + a.decoder_layers * a.decoder_size * (a.decoder_size + 1)
        + (a.attention_size * a.decoder_size if a.score == "additive" else 0)
        + (a.encoder_size + a.decoder_size) * a.embedding_size
    )
    if not 0 < least <= stored:
        raise ValueError("its architecture does not fit its weights")
