"""A side's tokens, from wherever and in whatever form the model's own code kept them."""

import difflib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from rnnserve.api.errors import CheckpointError
from rnnserve.bundle.manifest import Tokenizer
from rnnserve_export.imported import Side
from rnnserve_export.importers.base import Overrides, SideName, unreadable
from rnnserve_export.importers.pytorch.map_file import InCheckpoint, Map, Token, map_error
from rnnserve_export.importers.sides import build_side, check_vocabulary_size
from rnnserve_export.importers.subword_models import read_subword_model, sentencepiece_pieces
from rnnserve_export.readers.checkpoint import CheckpointFile
from rnnserve_export.readers.configs import read_json, read_vocabulary_lines
from rnnserve_export.readers.tensor_names import parts_of


class Vocabulary:
    def __init__(
        self,
        checkpoint: CheckpointFile,
        overrides: Overrides,
        plan: Map,
        path: Path,
        name: SideName,
        size: int,
    ) -> None:
        self._checkpoint, self._path, self._name = checkpoint, path, name
        self._text = text = plan.source if name == "source" else plan.target
        given = overrides.of(name)
        if given.tokenizer not in ("words", "characters", "none"):
            model = self._locate(text.subword_model) if text.subword_model else None
            given = replace(given, subword_model=given.subword_model or model)
        self._overrides = Overrides(source=given, target=given)
        origin, self._tokens = self._read(given.vocabulary, given.subword_model, size)
        check_vocabulary_size(name, self._tokens, size, checkpoint, origin)

    def id(self, key: str, token: Token, size: int = 0) -> int:
        last = max(size, len(self._tokens)) - 1
        if isinstance(token, int):
            if not 0 <= token <= last:
                raise self._error(key, f"there is no id {token}; the last is {last}.")
            return token
        if token not in self._tokens:
            close = difflib.get_close_matches(token, self._tokens, n=1, cutoff=0.5)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise self._error(key, f"{token!r:.50} is not in the {self._name} vocabulary.{hint}")
        return self._tokens.index(token)

    def side(self, prefix: tuple[Token, ...] = (), suffix: tuple[Token, ...] = ()) -> Side:
        text = self._text
        tokenizer = Tokenizer(
            kind=text.tokenizer,
            unknown=None if text.unknown is None else self.id("unknown", text.unknown),
            prefix=tuple(self.id("prefix", token) for token in prefix),
            suffix=tuple(self.id("suffix", token) for token in suffix),
            lowercase=text.lowercase,
            moses=text.moses,
            settings=text.settings,
        )
        return build_side(self._checkpoint, self._overrides, self._name, self._tokens, tokenizer)

    def _error(self, key: str, fault: str) -> CheckpointError:
        return map_error(self._path, f"{self._name}.{key}", fault)

    def _locate(self, name: str) -> Path:
        """From the map's folder, or else from the checkpoint's."""
        places = [self._path.parent / name, self._checkpoint.folder / name]
        return next(filter(os.path.exists, places), places[0])

    def _read(
        self, file: Path | None, subword_model: Path | None, size: int
    ) -> tuple[object, list[str]]:
        place = self._text.vocabulary
        if file is None and isinstance(place, InCheckpoint):
            return place.key, _by_id(self._inside(place.key), self._checkpoint.path)
        if file is None and isinstance(place, str):
            file = self._locate(place)
        if file is not None:
            is_json = file.suffix == ".json"
            return file, _by_id(read_json(file), file) if is_json else _by_line(file, size)
        if subword_model and (
            pieces := sentencepiece_pieces(read_subword_model(subword_model).data)
        ):
            return subword_model, pieces
        raise self._error("vocabulary", "only a SentencePiece subword_model can replace this key.")

    def _inside(self, keys: str) -> Any:
        part = self._checkpoint.content
        for key in keys.split("."):
            parts = dict(parts_of(part))
            if key not in parts:
                known = ", ".join(list(parts)[:20]) or "nothing"
                raise self._error("vocabulary", f"there is no {key!r:.50} among {known:.500}.")
            part = parts[key]
        return part


def _by_line(path: Path, size: int) -> list[str]:
    """White space is part of a token, unless it can only be an editor's."""
    lines = read_vocabulary_lines(path)
    while len(lines) > size and not lines[-1].strip():
        lines.pop()
    if all(line.endswith((" ", "\t")) for line in lines):
        lines = [line.rstrip(" \t") for line in lines]
    if lines and all(" " in line or "\t" in line for line in lines):
        raise CheckpointError(f"{path} has several columns. Keep only the tokens, one on a line.")
    return lines


def _by_id(table: Any, path: Path) -> list[str]:
    """From a list, from tokens with their ids, or from ids with their tokens."""
    if isinstance(table, dict):
        if all(type(value) is int for value in table.values()):
            table = {index: token for token, index in table.items()}
        ids = {str(key): token for key, token in table.items()}  # JSON's keys are text
        if gap := [index for index in range(len(ids)) if str(index) not in ids]:
            raise CheckpointError(f"the vocabulary in {path} has no token with id {gap[0]}.")
        table = [ids[str(index)] for index in range(len(ids))]
    if not isinstance(table, list | tuple) or not all(isinstance(token, str) for token in table):
        raise unreadable(path, "a list of tokens", table)
    return list(table)
