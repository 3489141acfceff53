"""Serve recurrent attention seq2seq models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rnnserve.api.errors import (
        BundleError,
        CheckpointError,
        DeadlineError,
        EngineError,
        InputError,
        OverloadedError,
        RnnserveError,
        UnavailableError,
    )
    from rnnserve.api.limits import Limits
    from rnnserve.api.options import Options
    from rnnserve.api.results import Alignment, AttentionMap, Hypothesis, Score, Translation
    from rnnserve.attention import additive_attention
    from rnnserve.client import AsyncClient, Client
    from rnnserve.translate.translator import Translator

__all__ = [
    "Alignment",
    "AsyncClient",
    "AttentionMap",
    "BundleError",
    "CheckpointError",
    "Client",
    "DeadlineError",
    "EngineError",
    "Hypothesis",
    "InputError",
    "Limits",
    "Options",
    "OverloadedError",
    "RnnserveError",
    "Score",
    "Translation",
    "Translator",
    "UnavailableError",
    "additive_attention",
]

# A name is imported on first use, so that a client loads no model code and a translator no gRPC.
_HOMES = {
    "additive_attention": "attention",
    "AsyncClient": "client",
    "Client": "client",
    "Limits": "api.limits",
    "Options": "api.options",
    "Translator": "translate.translator",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'rnnserve' has no attribute {name!r}")
        home = _HOMES.get(name, "api.errors" if name.endswith("Error") else "api.results")
        globals()[name] = getattr(importlib.import_module(f"rnnserve.{home}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
