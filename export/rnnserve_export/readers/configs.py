"""Toolkits' YAML and JSON files, in whatever encoding they were saved."""

import json
from pathlib import Path
from typing import Any

import yaml

from rnnserve.api.errors import CheckpointError, InputError
from rnnserve.api.text_files import read_lines, read_text
from rnnserve_export.readers.placeholder import Placeholder

_MAX_BYTES = 64 << 20
_MAX_DEPTH = 100
_MAX_REPEATED = 100_000  # nodes that aliases stand for

# PyYAML has its C parser on most platforms.
_SAFE: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TEXT: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_TAGGED: Any = type("Tagged", (_SAFE,), {})
_TAGGED.add_constructor("tag:yaml.org,2002:python/tuple", _SAFE.construct_sequence)
_TAGGED.add_multi_constructor("", lambda loader, tag, node: Placeholder(tag, ()))


def read_config(path: Path, *, as_text: bool = False) -> dict[Any, Any]:
    """With `as_text`, YAML's `no` and `1` stay strings, as the tokens of a vocabulary must."""
    text = _text(path)
    content = parse_json(text, path) if path.suffix == ".json" else parse_yaml(text, path, as_text)
    if not isinstance(content, dict):
        fault = "does not hold keys and values" if text.strip() else "is empty"
        raise CheckpointError(f"{path} {fault}. Give the file that the model was trained with.")
    return content


def read_json(path: Path) -> Any:
    return parse_json(_text(path), path)


def read_vocabulary_lines(path: Path) -> list[str]:
    """Exactly as they are, but without the blank lines that editors leave at the end."""
    try:
        lines = list(read_lines(_checked(path)))
    except InputError as error:
        raise CheckpointError(str(error)) from None
    while lines and not lines[-1]:
        lines.pop()
    return lines


def parse_json(text: str, origin: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{origin} is not valid JSON: {error}.") from None


def parse_yaml(text: str, origin: object, as_text: bool = False) -> Any:
    """A tag that names a Python object gives a placeholder."""
    try:
        _check_shape(text)
        return yaml.load(text, _TEXT if as_text else _TAGGED)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\n\t" in text else ""
        raise CheckpointError(f"{origin}{line} is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise CheckpointError(f"{origin} is not valid YAML: {cause}.") from None


def _checked(path: Path) -> Path:
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise CheckpointError(f"{path} is too large for a config or a vocabulary.")
    return path


def _text(path: Path) -> str:
    try:
        return read_text(_checked(path))
    except InputError as error:
        raise CheckpointError(str(error)) from None


def _check_shape(text: str) -> None:
    """The loader recurses on nesting, and aliases of aliases grow exponentially when merged."""
    open_nodes: list[tuple[str | None, int]] = []  # each one's anchor, and the count at its start
    sizes: dict[str | None, int] = {}
    count = repeated = 0
    for event in yaml.parse(text, _TEXT):
        count += 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            sizes[anchor] = count - start
        elif isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 0)
            repeated += sizes.get(event.anchor, 0)
        if len(open_nodes) > _MAX_DEPTH or repeated > _MAX_REPEATED:
            raise ValueError("it nests or repeats itself too much")
