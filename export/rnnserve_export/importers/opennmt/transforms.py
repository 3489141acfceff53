"""The text transforms of OpenNMT-py and Eole, as a bundle's two tokenizers."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import msgspec

from rnnserve.api.errors import CheckpointError
from rnnserve.bundle.manifest import Tokenizer
from rnnserve.tokenizers.codec import Codec
from rnnserve_export.imported import Side
from rnnserve_export.importers.base import (
    Overrides,
    SideName,
    TokenizerKind,
    find_beside,
    unreadable,
)
from rnnserve_export.importers.opennmt.options import (
    SubwordOptions,
    TextOptions,
    read_options,
)
from rnnserve_export.importers.opennmt.vocabularies import Specials, Vocabulary
from rnnserve_export.importers.sides import build_side
from rnnserve_export.readers.checkpoint import CheckpointFile
from rnnserve_export.readers.configs import read_vocabulary_lines

Split = Literal["space", "whitespace"]

TOKENIZERS: dict[str, TokenizerKind] = {
    "sentencepiece": "sentencepiece",
    "bpe": "bpe",
    "onmt_tokenize": "opennmt",
}
AFFIXES = ("prefix", "suffix")
# They drop, join or add noise to training pairs, and have no part in translating.
_FOR_TRAINING = (
    *("filtertoolong", "filtertooshort", "clean", "docify", "insert_mask_before_placeholder"),
    *("switchout", "tokendrop", "tokenmask", "bart", "uppercase"),
    *("fuzzymatch", "inlinetags", "terminology"),
)
_SAMPLING = ("bpe_dropout", "sp_alpha", "sp_nbest_size")  # pyonmttok's, for training only
_MODEL_KEYS = {"bpe_model_path": "bpe", "sp_model_path": "sentencepiece"}
_FILLER = "averyunlikelytoken"
_SHORT: dict[SideName, str] = {"source": "src", "target": "tgt"}


class _Affix(NamedTuple):
    name: str
    texts: set[str]
    is_tokens: bool  # if it is added after tokenising


@dataclass(frozen=True)
class Transforms:
    """`options` are flat, as in OpenNMT-py. `split` is how the release parts words."""

    checkpoint: CheckpointFile
    overrides: Overrides
    options: Mapping[str, Any]
    specials: Specials
    split: Split

    def side(self, side: SideName, vocabulary: Vocabulary) -> Side:
        text = read_options(self.options, TextOptions, self.checkpoint.path)
        names = [name for corpus in text.corpora() for name in corpus.transforms or ()]
        names = [name for name in dict.fromkeys(names) if name not in _FOR_TRAINING]
        kind = self._kind(side, text, names)
        settings, model = self._settings(side, kind, self._subword_options(side, text.share_vocab))
        affixes = list(_affixes(side, text, names))
        chosen = self.overrides.of(side).tokenizer or kind
        if chosen in TOKENIZERS.values():
            # Where the corpora had several tags, the text itself says which one applies.
            tags = " ".join(each for affix in affixes if affix.is_tokens for each in affix.texts)
            settings["protected"] = sorted({self.specials.end, *tags.split()})

        unknown = vocabulary.unknown(self.specials.unknown)
        tokenizer = Tokenizer(kind=kind, unknown=unknown, settings=settings)
        # No subword model made the filler that rounds a vocabulary's size up.
        made = ["" if token.startswith(_FILLER) else token for token in vocabulary.tokens]
        built = build_side(self.checkpoint, self.overrides, side, made, tokenizer, named=[model])
        built = replace(built, tokens=vocabulary.tokens)
        return _enclosed(built, affixes) if side == "source" and chosen != "none" else built

    def _kind(self, side: SideName, text: TextOptions, names: list[str]) -> TokenizerKind:
        tokenizers = [name for name in names if name in TOKENIZERS]
        others = [name for name in names if name not in (*TOKENIZERS, *AFFIXES)]
        faults = [f"the transform {name:.50}" for name in others]
        if len(tokenizers) > 1:
            faults.append(f"the transforms {' and '.join(tokenizers)} together")
        if "onmt_tokenize" in tokenizers:
            faults += [name for name in ("gpt2_pretok", "mapped_tokens") if getattr(text, name)]
        if faults and not self.overrides.of(side).tokenizer:
            raise CheckpointError(
                f"{self.checkpoint.path} was trained with {faults[0]}, which rnnserve does not "
                "support. Prepare the text yourself, and say what is left to do with --tokenizer."
            )
        return TOKENIZERS[tokenizers[-1]] if tokenizers else "words"

    def _subword_options(self, side: SideName, share_vocab: bool) -> SubwordOptions:
        source, target = (
            read_options(
                {
                    key: self.options.get(f"{short}_{key}")
                    for key in SubwordOptions.__struct_fields__
                },
                SubwordOptions,
                self.checkpoint.path,
            )
            for short in _SHORT.values()
        )
        limits = {(each.subword_vocab, each.vocab_threshold) for each in (source, target)}
        return source if side == "source" or (share_vocab and len(limits) == 1) else target

    def _settings(
        self, side: SideName, kind: TokenizerKind, options: SubwordOptions
    ) -> tuple[dict[str, Any], object]:
        """With the path of the subword model, if the options name one."""
        settings: dict[str, Any] = {"split": self.split}
        model: object = options.subword_model
        if kind == "opennmt":
            settings["subword"] = options.subword_type or "none"
            for key, value in self._tokenizer_arguments(options.onmttok_kwargs).items():
                if key in _MODEL_KEYS and value:
                    settings["subword"], model = _MODEL_KEYS[key], value
                elif key not in _SAMPLING and value is not None and value is not False:
                    settings[key] = value
        given = self.overrides.of(side)
        replaced = given.tokenizer not in (None, kind) or "restrict" in given.settings
        if kind != "words" and options.subword_vocab and options.vocab_threshold and not replaced:
            settings["allowed"] = self._frequent(options.subword_vocab, options.vocab_threshold)
        return settings, model

    def _tokenizer_arguments(self, arguments: object) -> dict[str, Any]:
        if isinstance(arguments, str):  # the toolkit would run it
            try:
                arguments = ast.literal_eval(arguments[:10_000].strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                raise unreadable(self.checkpoint.path, "onmttok_kwargs", arguments) from None
        return read_options(arguments or {}, dict[str, Any], self.checkpoint.path)

    def _frequent(self, name: str, threshold: int) -> list[str]:
        path = find_beside(self.checkpoint, name)
        if path is None:
            raise CheckpointError(
                f"{self.checkpoint.path} limits its subwords to those in {name:.200} "
                "(subword_vocab). Put that file beside it, or limit them to the model's "
                "vocabulary with --tokenizer-option restrict=true."
            )
        pieces = []
        for line in read_vocabulary_lines(path):
            piece, _, count = line.replace("\t", " ").strip(" ").partition(" ")
            if not count.isdecimal() or len(count) > 20:
                raise unreadable(path, "a piece and its count", line)
            if int(count) >= threshold:
                pieces.append(piece)
        return pieces


def _affixes(side: SideName, text: TextOptions, names: list[str]) -> Iterator[_Affix]:
    """Each has the text that is set for translating, or else those of the training corpora."""
    for index, name in enumerate(names):
        if name in AFFIXES:
            option = f"{_SHORT[side]}_{name}"
            texts = [
                getattr(corpus, option) or "" if name in (corpus.transforms or ()) else ""
                for corpus in text.corpora()
            ]
            texts = [getattr(text, option)] if getattr(text, option) else texts
            yield _Affix(name, set(texts), is_tokens=TOKENIZERS.keys().isdisjoint(names[index:]))


def _enclosed(side: Side, affixes: list[_Affix]) -> Side:
    """With the prefix and suffix that every training sentence had."""
    ids = {}
    for affix in affixes:
        if len(affix.texts) == 1:
            (text,), codec = affix.texts, Codec(side.tokenizer, side.tokens, side.subwords)
            pieces = text.split(" ") if affix.is_tokens else codec.split(text)
            # OpenNMT-py 3.5 makes a token of an empty affix, and then has it in the vocabulary.
            ids[affix.name] = tuple(codec.look_up([p for p in pieces if p or p in side.tokens]))
    return replace(side, tokenizer=msgspec.structs.replace(side.tokenizer, **ids))
