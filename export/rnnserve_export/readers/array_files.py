"""Files that are a flat table of arrays: safetensors and NumPy's `.npz`."""

import io
import json
import warnings
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import safetensors

from rnnserve_export.readers.archives import open_archive, read_member
from rnnserve_export.readers.placeholder import Placeholder
from rnnserve_export.readers.torch_files import widen_bfloat16

_SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "BOOL": "?"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}


def read_safetensors(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors, and the header's metadata."""
    data = path.read_bytes()
    try:
        entries = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{error!s:.200}") from None
    tensors: dict[str, Any] = {}
    for name, entry in sorted(entries, key=lambda entry: entry[0]):
        if (kind := entry["dtype"]) in _SAFETENSORS_TYPES:
            array = np.frombuffer(entry["data"], _SAFETENSORS_TYPES[kind]).reshape(entry["shape"])
            tensors[name] = widen_bfloat16(array) if kind == "BF16" else array
        else:
            tensors[name] = Placeholder(f"{kind} tensor", ())
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return tensors, header.get("__metadata__") or {}


def read_npz(path: Path) -> dict[str, Any]:
    with open_archive(path) as archive:
        return {
            name.removesuffix(".npy"): _read_npy(name, read_member(archive, name))
            for name in dict.fromkeys(archive.namelist())
        }


def _read_npy(name: str, data: bytes) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # about headers from Python 2
            return np.load(io.BytesIO(data), allow_pickle=False)
    except (ValueError, MemoryError, EOFError, SyntaxError, TokenError, TypeError) as error:
        if "Object arrays" in str(error):
            return Placeholder("numpy.ndarray of objects", ())
        raise ValueError(f"{name!r:.100} is cut short, or is not a NumPy array") from None
