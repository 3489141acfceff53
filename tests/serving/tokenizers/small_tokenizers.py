"""A small real tokenizer of every kind, and of each toolkit's way with it."""

import contextlib
import io
from functools import cache

import pytest
import sentencepiece
from subword_nmt.learn_bpe import learn_bpe

from rnnserve.bundle.manifest import Tokenizer
from rnnserve.tokenizers.codec import Codec

SPECIALS = ["<unk>", "<s>", "</s>"]
CORPUS = [
    "The café is near the station, isn't it?",
    'She said: "L\'homme a mangé 3.5 well-known apples (green ones)!"',
    "The cats and the dogs are eating at the other café.",
    "Nobody knows where the NASA students' books are & why they cost $20.",
    "Is the teacher there? Yes, the teacher is reading there.",
]

_JOEY = {"hidden": ["<s>", "</s>"], "empty": "<unk>"}
_JOINERS = {"mode": "aggressive", "joiner_annotate": True}
RECIPES = {
    "words": ("words", None, {}),
    "none": ("none", None, {}),
    "characters": ("characters", None, {}),
    "sentencepiece": ("sentencepiece", None, {}),
    "sentencepiece bytes": ("sentencepiece", None, {}),
    "sentencepiece joeynmt": ("sentencepiece", None, _JOEY | {"strip": True, "normalize": True}),
    "bpe": ("bpe", None, {}),
    "bpe moses": ("bpe", "en", _JOEY | {"resplit": True, "moses_dashes": True}),
    "words moses french": ("words", "fr", _JOEY | {"normalize": True, "split": "space"}),
    "words moses czech": ("words", "cs", {}),
    "opennmt joiners": ("opennmt", None, _JOINERS | {"case_markup": True, "subword": "bpe"}),
    "opennmt sentencepiece": ("opennmt", None, {"subword": "sentencepiece"}),
}


@cache
def sentencepiece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS * 3),
        model_writer=model,
        vocab_size=350 if options.get("byte_fallback") else 90,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


@cache
def bpe_codes():
    codes = io.StringIO()
    with contextlib.redirect_stderr(io.StringIO()):
        learn_bpe(io.StringIO("\n".join(CORPUS)), codes, 30)
    return codes.getvalue().encode()


@cache
def parts(name):
    """The tokenizer, tokens and subword model of a recipe."""
    kind, moses, settings = RECIPES[name]
    if kind == "opennmt":
        pytest.importorskip("pyonmttok")
    subwords, extra = None, []
    if name == "sentencepiece bytes":
        subwords = sentencepiece_model(byte_fallback=True, normalization_rule_name="identity")
        extra = [f"<0x{byte:02X}>" for byte in "😀ñ\n".encode()]
    elif "sentencepiece" in name:
        subwords = sentencepiece_model()
    elif "bpe" in (kind, settings.get("subword")):
        subwords = bpe_codes()
    tokenizer = Tokenizer(kind=kind, unknown=0, suffix=(2,), moses=moses, settings=settings)
    splitter = Codec(tokenizer, SPECIALS, subwords)
    pieces = {piece for line in CORPUS for piece in splitter.split(line)}
    return tokenizer, SPECIALS + sorted(pieces | set(extra)), subwords


@cache
def codec(name):
    return Codec(*parts(name), end=2)
