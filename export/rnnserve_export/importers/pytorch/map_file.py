"""The YAML map that describes a model. docs/importing.md explains each key."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, inspect

from rnnserve.api.errors import CheckpointError, InputError
from rnnserve.api.text_files import read_text
from rnnserve.bundle.manifest import Size
from rnnserve_export.importers.base import TokenizerKind
from rnnserve_export.readers.configs import read_config
from rnnserve_models.spec import Activation, Feature, Wiring

FileName = Annotated[str, Meta(pattern="^[^\\x00]+$")]
Token = str | int  # its text, or its id
Scale = Annotated[float, Meta(gt=0, le=1e6)]
Directions = Literal["concat", "sum", "forward", "backward"]

_WIRING = re.compile(r"^ +wiring *:|[{,] *wiring *:", re.MULTILINE)


class _Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Tensors(_Section, frozen=True, kw_only=True):
    """A linear layer whose tensors are not named `weight` and `bias`."""

    weight: str
    bias: str | None = None
    transposed: bool = False  # used as `x @ weight`


LinearName = str | Tensors


class InCheckpoint(_Section, frozen=True, kw_only=True):
    key: str


class Text(_Section, frozen=True, kw_only=True):
    vocabulary: FileName | InCheckpoint | None = None
    tokenizer: TokenizerKind = "words"
    subword_model: FileName | None = None
    lowercase: bool = False
    moses: str | None = None
    settings: dict[str, bool | int | float | str | list[str]] = msgspec.field(default_factory=dict)
    unknown: Token | None = None


class Source(Text, frozen=True, kw_only=True):
    prefix: tuple[Token, ...] = ()
    suffix: tuple[Token, ...] = ()


class Target(Text, frozen=True, kw_only=True):
    start: Token
    end: Token
    banned: tuple[Token, ...] = ()


class Encoder(_Section, frozen=True, kw_only=True):
    embedding: str
    embedding_scale: Scale = 1.0
    rnn: str | Annotated[tuple[str, ...], Meta(min_length=1)]
    directions: Literal["concat", "sum"] = "concat"


class FirstState(_Section, frozen=True, kw_only=True):
    source: Literal["same_layer", "top_layer", "stack", "mean", "zeros"] = msgspec.field(
        name="from"
    )
    directions: Directions = "concat"
    linear: LinearName | tuple[LinearName, ...] | None = None  # one for all layers, or one each
    activation: Activation = "none"


class Decoder(_Section, frozen=True, kw_only=True):
    wiring: Wiring
    embedding: str
    embedding_scale: Scale = 1.0
    rnn: str | Annotated[tuple[str, ...], Meta(min_length=1)]
    context_rnn: str | None = None
    input: tuple[Literal["embedding", "context", "feed"], ...]
    first_state: FirstState
    first_cell_state: FirstState | None = None


class Attention(_Section, frozen=True, kw_only=True):
    score: Literal["additive", "dot", "general"]
    query: LinearName | None = None
    key: LinearName | None = None
    fused: LinearName | None = None
    input: tuple[Literal["query", "key"], ...] | None = None
    bias: str | None = None
    v: str | None = None
    gain: str | None = None
    normalise: bool = False
    scale: Scale = 1.0


class Output(_Section, frozen=True, kw_only=True):
    input: Annotated[tuple[Feature, ...], Meta(min_length=1)]
    hidden: LinearName | None = None
    activation: Activation | None = None
    linear: LinearName


class Search(_Section, frozen=True, kw_only=True):
    beam: Annotated[int, Meta(ge=1, le=256)] = 1
    length_penalty: Literal["average", "wu"] = "average"
    alpha: Annotated[float, Meta(ge=0, le=10)] = 1.0
    max_length: Size | None = None


class Map(_Section, frozen=True, kw_only=True):
    under: str | None = None
    ignore: tuple[str, ...] = ()
    source: Source
    target: Target
    encoder: Encoder
    decoder: Decoder
    attention: Attention
    output: Output
    decoding: Search = msgspec.field(default_factory=Search)


def is_map(path: Path) -> bool:
    """No toolkit's config has a `wiring` key."""
    try:
        return (
            path.is_file()
            and path.stat().st_size < 1 << 20
            and bool(_WIRING.search(read_text(path)))
        )
    except InputError:
        return False


def find_map(checkpoint: Path) -> Path | None:
    nearby = [path for path in sorted(checkpoint.parent.glob("[!.]*.y*ml")) if path.is_file()]
    named = [path for path in nearby if path.stem in (checkpoint.stem, checkpoint.name, "map")]
    found = list(filter(is_map, named)) or list(filter(is_map, nearby)) or named
    found = [path for path in found if path.stem == checkpoint.stem] or found
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise CheckpointError(
            f"several maps lie beside {checkpoint}: {names}. Choose with --config."
        )
    return found[0] if found else None


def read_map(path: Path) -> Map:
    try:
        return msgspec.convert(read_config(path), Map, strict=False)
    except msgspec.ValidationError as error:
        fault, _, place = str(error).partition(" - at `$")
        keys = place.strip(".`")
        raise map_error(path, keys, _explained(fault, keys)) from None


def map_error(path: Path, key: str, fault: str) -> CheckpointError:
    return CheckpointError(f"{path}{f', {key}' if key else ''}: {fault}")


def _explained(fault: str, keys: str) -> str:
    kinds = _kinds_at(keys)
    if match := re.fullmatch(r"Object contains unknown field `(.*)`", fault, re.DOTALL):
        known = [
            f.encode_name for k in kinds if isinstance(k, inspect.StructType) for f in k.fields
        ]
        close = difflib.get_close_matches(match[1], known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(known)}."
        return f"there is no key {match[1]!r:.50}. {hint}"
    if match := re.fullmatch(r"Object missing required field `(.*)`", fault):
        return f"the key {match[1]} is missing. See docs/importing.md."
    if fault.startswith("Invalid enum value"):
        known = [str(v) for k in kinds if isinstance(k, inspect.LiteralType) for v in k.values]
        return f"{fault.removeprefix('Invalid enum value '):.50} is not one of {', '.join(known)}."
    for theirs, ours in {"array": "[a, list]", "object": "{key: value}", "str": "text"}.items():
        fault = re.sub(rf"\b{theirs}\b", ours, fault)
    hint = " Put text with brackets in quotes." if fault.endswith("got `[a, list]`") else ""
    return f"{fault[0].lower()}{fault[1:]:.200}.{hint}".replace("`", "").replace(" | ", " or ")


def _kinds_at(keys: str) -> list[Any]:
    """The types that a value may have at a place such as `decoder.input[0]`."""
    kinds: list[Any] = [inspect.type_info(Map)]
    for key in re.findall(r"\w+", keys):
        inner = [getattr(kind, "item_type", None) for kind in kinds if key.isdigit()]
        inner += [f.type for k in kinds for f in getattr(k, "fields", ()) if f.encode_name == key]
        kinds = [member for kind in inner for member in getattr(kind, "types", (kind,))]
    return kinds
