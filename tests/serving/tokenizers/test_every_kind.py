"""The features that depend on the tokenizer, through a real model, for every kind."""

import threading
from concurrent.futures import Future

import pytest

from rnnserve import BundleError, Options, Translator
from rnnserve.bundle.reader import open_bundle
from rnnserve.bundle.writer import seal
from tests.serving.tokenizers.retokenised import retokenised_bundle
from tests.serving.tokenizers.small_tokenizers import CORPUS, RECIPES


@pytest.fixture(scope="module", params=RECIPES)
def translator(request, tmp_path_factory):
    bundle = retokenised_bundle(tmp_path_factory.mktemp("kind") / "bundle", request.param)
    with Translator(bundle, threads=1) as translator:
        yield translator


def every_chunk(translator, text, options):
    """Reads on the engine's own thread, so that no step is missed."""
    chunks, started, ended = [], Future(), threading.Event()

    def read():
        done = started.result().future.done()
        chunks.append(started.result().read())
        if done:
            ended.set()

    job = translator.submit_stream(text, options, read)
    started.set_result(job)
    assert ended.wait(30)
    return [chunk for chunk in chunks if chunk]


# Hot sampling makes a random model say every token, the awkward ones too.
WILD = {"temperature": 5.0, "min_length": 30, "max_length": 40}


@pytest.mark.parametrize(
    "fields",
    [
        {"beam": 3, "max_length": 20},
        WILD | {"seed": 1},
        WILD | {"seed": 2, "replace_unknown": True, "prefix": "The 😀"},
        {"temperature": 2.0, "n_best": 3, "seed": 5, "max_length": 20},
        WILD | {"seed": 3, "document": True},
    ],
)
def test_chunks_join_to_the_unary_reply(translator, fields):
    counts = []
    for text in (f"{line} 😀" for line in CORPUS):
        chunks = every_chunk(translator, text, Options(**fields))
        assert "".join(chunks) == translator.translate([text], **fields)[0].text
        counts.append(len(chunks))
    assert "min_length" not in fields or max(counts) > 2


def test_a_prefix_starts_the_output_even_with_unknown_words(translator):
    (translation,) = translator.translate([CORPUS[0]], prefix="The Zoë 😀", max_length=30)
    assert translation.text.startswith("The Zoë 😀")


def test_alignments_point_at_words_of_both_texts(translator):
    source = "The  cafe\u0301\tis 😀 there"
    fields = {"prefix": "the dogs are", "alignments": True, "seed": 4}
    best = translator.translate([source], **WILD, **fields)[0].hypotheses[0]
    targets = [best.text[link.target_start : link.target_end] for link in best.alignments]
    assert targets[:2] == ["the", "dogs"]
    assert all(word and " " not in word for word in targets)
    for link in best.alignments:
        assert source[link.source_start : link.source_end] in source.split()
        assert 0 < link.weight <= 1.001


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("source.subwords", b"not a model"),
        ("target.subwords", b""),
        ("source.vocabulary.json", b'["a", 1]'),
        ("source.vocabulary.json", b'["\xff"]'),
        ("target.vocabulary.json", b"[]"),
        ("target.vocabulary.json", b"[" + b'"a",' * 5000 + b'"a"]'),
    ],
    ids=range(6),
)
def test_a_damaged_tokenizer_file_is_a_bundle_error(tmp_path, name, content):
    bundle = retokenised_bundle(tmp_path / "bundle", "sentencepiece")
    manifest = open_bundle(bundle).manifest
    (bundle / name).write_bytes(content)
    seal(bundle, manifest)
    with pytest.raises(
        BundleError, match=f"the {name[:6]} tokenizer of .* Export the bundle again"
    ):
        Translator(bundle)
