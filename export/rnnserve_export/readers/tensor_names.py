"""Names every tensor in a checkpoint, however its author nested them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnserve_export.readers.placeholder import Placeholder

_MAX_DEPTH = 32
_MAX_VISITS = 2_000_000  # a pickle's parts can hold each other, over and over
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


def named_tensors(content: Any) -> dict[str, NDArray[Any]]:
    """Keys are joined by dots, and a pickled module's names are those of its `state_dict`.

    An optimiser's state is left out.
    """
    found: dict[str, NDArray[Any]] = {}
    pending: list[tuple[str, Any, tuple[int, ...]]] = [("", content, ())]
    visits = 0
    while pending and visits < _MAX_VISITS:
        name, part, above = pending.pop()
        if isinstance(part, np.ndarray):
            found[name or "tensor"] = part
        elif len(above) < _MAX_DEPTH and id(part) not in above and not _is_optimiser(part):
            inner, above = list(parts_of(part)), (*above, id(part))
            visits += len(inner)
            pending += [
                (f"{name}.{key:.200}" if name else key[:1000], value, above)
                for key, value in reversed(inner)
                if isinstance(value, np.ndarray | dict | list | tuple | Placeholder)
                and (visits := visits + 10) < _MAX_VISITS
            ]
    return found


def parts_of(part: Any) -> Iterator[tuple[str, Any]]:
    """The keys, indices or attributes of a container."""
    if isinstance(part, Placeholder):
        attributes = part.attributes
        for name in _MODULE_PARTS:
            if isinstance(attributes.get(name), dict):
                attributes |= attributes.pop(name)
        attributes.pop("_flat_weights", None)  # a recurrent module's parameters, once more
        if isinstance(part.state, tuple) and not attributes:  # as torchtext's vocabulary has
            attributes = {str(index): each for index, each in enumerate(part.state)}
        part = attributes | part.items | dict(enumerate(part.elements))
    if isinstance(part, list | tuple):
        part = dict(enumerate(part))
    if isinstance(part, dict):
        for key, value in part.items():
            if isinstance(key, str) or (isinstance(key, int) and abs(key) < 1 << 64):
                yield str(key), value


def _is_optimiser(part: Any) -> bool:
    fields = part.attributes if isinstance(part, Placeholder) else part
    return isinstance(fields, dict) and "param_groups" in fields and "state" in fields
