"""Turns the names in a map into a spec's parts. A fault is reported with the map's key."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from rnnserve.api.errors import CheckpointError
from rnnserve_export.importers.pytorch.map_file import LinearName, Map, map_error
from rnnserve_export.importers.weights import Weights
from rnnserve_export.readers.checkpoint import CheckpointFile
from rnnserve_export.readers.tensor_names import named_tensors
from rnnserve_models.spec import Array, EncoderLayer, Linear

# The gain and the direction, as each of torch's two `weight_norm` functions names them.
_WEIGHT_NORMS = (
    ("weight_g", "weight_v"),
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
)


class Modules:
    def __init__(self, checkpoint: CheckpointFile, plan: Map, path: Path) -> None:
        self._path = path
        tensors = named_tensors(checkpoint.content)
        if plan.under:
            start = f"{plan.under.rstrip('.')}."
            tensors = {n.removeprefix(start): t for n, t in tensors.items() if n.startswith(start)}
            if not tensors:
                raise self.error("under", f"no tensor in {checkpoint.path} starts with {start!r}.")
        self._tensors = tensors
        self._weights = Weights(tensors, checkpoint.path)
        self._weights.discard(*plan.ignore, *(f"{name}.*" for name in plan.ignore))
        self._taken: list[Array] = []

    def error(self, key: str, fault: str) -> CheckpointError:
        return map_error(self._path, key, fault)

    def embedding(self, key: str, name: str, scale: float) -> Array:
        with self._reading(key):
            table = self._weight(name, 2)
        return table if scale == 1 else table * np.float32(scale)

    def linear(self, key: str, name: LinearName) -> Linear:
        with self._reading(key):
            if isinstance(name, str):
                weight, bias = self._weight(name, 2), self._weights.optional(f"{name}.bias", 1)
            else:
                weight = self._weight(name.weight, 2)
                weight = weight.T.copy() if name.transposed else weight
                bias = None if name.bias is None else self._weights.vector(name.bias)
        if bias is not None and len(bias) != len(weight):
            raise self.error(key, f"it has {len(weight)} outputs, but a bias of {len(bias)}.")
        return Linear(weight, bias)

    def vector(self, key: str, name: str) -> Array:
        """A parameter, or the weight of a layer with one output."""
        with self._reading(key):
            array = self._weight(name, None)
        if array.ndim and array.size not in array.shape:
            raise self.error(key, f"{name} has shape {list(array.shape)}, but must be a vector.")
        return array.reshape(-1)

    def drop_bias(self, name: str) -> None:
        self._weights.optional(f"{name}.bias")

    def layers(self, key: str, names: str | tuple[str, ...]) -> tuple[EncoderLayer, ...]:
        """Of a `GRU`, an `LSTM`, one of their cells, or a list of any of these."""
        layers: list[EncoderLayer] = []
        with self._reading(key):
            for name in [names] if isinstance(names, str) else names:
                if f"{name}.weight_ih" in self._weights:
                    layers.append(EncoderLayer(self._weights.cell(name)))
                elif f"{name}.weight_ih_l0" in self._weights:
                    layers += self._weights.layers(name)
                else:
                    raise self._missing(name, "GRU or LSTM", (".weight_ih", ".weight_ih_l0"))
        return tuple(layers)

    def finish(self) -> None:
        """A tied tensor is saved under each of its names, and the map needs only one of them."""
        matrices = [array for array in self._taken if array.ndim == 2]
        for name, tensor in self._tensors.items():
            if tensor.dtype.kind == "f" and any(np.array_equal(tensor, m) for m in matrices):
                self._weights.take(name)
        self._weights.finish(
            f"Name them in {self._path}, or list them under 'ignore' if decoding does not use them."
        )

    @contextmanager
    def _reading(self, key: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            raise self.error(key, str(error)) from None

    def _weight(self, name: str, axes: int | None) -> Array:
        for gain_name, direction_name in _WEIGHT_NORMS:
            if f"{name}.{direction_name}" in self._weights:
                direction = self._weights.take(f"{name}.{direction_name}", 2)
                gain = self._weights.take(f"{name}.{gain_name}")
                if gain.shape not in ((), (len(direction), 1), (1, direction.shape[1])):
                    raise CheckpointError(f"{name}.{gain_name} does not fit its weight.")
                axis = None if not gain.ndim else 1 if len(gain) == len(direction) else 0
                with np.errstate(all="ignore"):  # validation names what is not finite
                    length = np.linalg.norm(direction, axis=axis, keepdims=True)
                    return np.asarray(gain * direction / length, np.float32)
        for full_name in (name, f"{name}.weight"):
            if full_name in self._weights:
                self._taken.append(self._weights.take(full_name, axes))
                return self._taken[-1]
        raise self._missing(name, "layer or tensor", (".weight", ""))

    def _missing(self, name: str, what: str, endings: tuple[str, ...]) -> CheckpointError:
        known = [
            full.removesuffix(ending)
            for ending in endings
            for full in self._weights
            if full.endswith(ending)
        ]
        longer = [other for other in known if other.endswith(f".{name}")]
        close = longer or difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else "'rnnserve inspect' lists the names."
        if longer:
            hint += f" To start all names so, add 'under: {longer[0].removesuffix(f'.{name}')}'."
        return CheckpointError(f"{self._weights.path} has no {what} named {name!r:.100}. {hint}")
