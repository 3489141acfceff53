"""A Keras model's graph and weights, from `.keras` or `.h5`, without Keras.

Both come out as `{"graph": config, "weights": {layer: [arrays]}}`, with each layer's arrays in
the order of its `get_weights()`.
"""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from rnnserve.api.errors import CheckpointError
from rnnserve_export.readers.archives import open_archive, read_member

_MAX_EXPANSION = 20


def read_keras_zip(path: Path) -> dict[str, Any]:
    with open_archive(path) as archive:
        graph = json.loads(read_member(archive, "config.json"))
        data = read_member(archive, "model.weights.h5")
    weights = {}
    counts = Counter[str]()
    with _opened(io.BytesIO(data)) as file:
        layers = file.get("layers") or file.get("_layer_checkpoint_dependencies") or {}
        for layer in graph["config"].get("layers", ()):
            # The file numbers the layers of each class in order, whatever their own names are.
            kind = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", layer["class_name"])
            name = kind.lower() + (f"_{counts[kind]}" if counts[kind] else "")
            counts[kind] += 1
            if name in layers:
                weights[layer["config"]["name"]] = list(_variables(layers[name], len(data)))
    return {"graph": graph, "weights": weights}


def read_keras_h5(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream, _opened(stream) as file:
        if "model_config" not in file.attrs:
            raise CheckpointError(
                f"{path} is an HDF5 file without a model's graph. If it is from Keras's "
                "save_weights, save the whole model with model.save('model.keras')."
            )
        size = path.stat().st_size
        weights = {
            name: [_array(group, each, size) for each in group.attrs.get("weight_names", ())]
            for name, group in file["model_weights"].items()
        }
        return {"graph": json.loads(file.attrs["model_config"]), "weights": weights}


@contextmanager
def _opened(stream: IO[bytes]) -> Iterator[Any]:
    """Given a stream, HDF5 follows no link to another file."""
    import h5py

    try:
        with h5py.File(stream, "r") as file:
            yield file
    except (OSError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"its HDF5 is not a Keras model's ({error!s:.100})") from None


def _variables(group: Any, room: int) -> Iterator[Any]:
    for name in sorted(group.get("vars", ()), key=int):
        yield _array(group["vars"], name, room)
    for part in ("forward_layer", "backward_layer", "layer", "cell"):
        if part in group:
            yield from _variables(group[part], room)


def _array(group: Any, name: str | bytes, room: int) -> Any:
    dataset = group[name]
    if dataset.external or dataset.is_virtual or dataset.nbytes > _MAX_EXPANSION * room:
        raise ValueError("a tensor is not inside it")
    return dataset[...]
