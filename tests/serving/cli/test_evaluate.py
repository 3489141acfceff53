import json
import unicodedata

import pytest
import sacrebleu

from rnnserve import Translator
from rnnserve.loadtest.inputs import sample_texts


@pytest.fixture
def files(demo, tmp_path):
    """The references are the demo's greedy output, so its beam search scores high but not 100."""
    sources = list(sample_texts())
    with Translator(demo, threads=1) as translator:
        references, outputs = (
            [t.text for t in translator.translate(sources, beam=b)] for b in (1, 5)
        )
    (tmp_path / "source").write_text("\n".join(sources), encoding="utf-8")
    saved = unicodedata.normalize("NFD", "\r\n".join([*references, "", ""]))
    (tmp_path / "reference").write_text(saved, encoding="utf-16")
    flags = ["--source", tmp_path / "source", "--reference", tmp_path / "reference", "--threads", 1]
    return flags, references, outputs


def test_the_scores_are_sacrebleus_and_each_bundle_is_compared_with_the_first(
    rnnserve, demo, tiny, files
):
    flags, references, outputs = files
    first, same, worse = json.loads(rnnserve("evaluate", demo, demo, tiny, *flags, "--json").out)[
        "results"
    ]
    bleu, chrf = (
        f(outputs, [references]).score for f in (sacrebleu.corpus_bleu, sacrebleu.corpus_chrf)
    )
    assert 50 < bleu < 100
    assert (first["bleu"]["score"], first["chrf"]["score"]) == pytest.approx((bleu, chrf))
    assert (same["bleu"]["p_value"], same["changes"]) == (1, [])
    assert worse["bleu"]["p_value"] < 0.01 and worse["chrf"]["p_value"] < 0.01
    assert [change["first"] for change in worse["changes"]] == outputs
    assert worse["bytes"] < first["bytes"] and first["lines_per_s"] > 0


def test_the_table(rnnserve, demo, tiny, files):
    alone = rnnserve("evaluate", demo, *files[0], "--beam", 1).out
    assert alone.count("100.00") == 2 and "tok:13a" in alone and "p =" not in alone
    both = rnnserve("evaluate", demo, tiny, *files[0], "--show", 2).out
    assert both.count("\nLine ") == 2 and "(p = 0.001)*" in both and "more for" in both


@pytest.mark.parametrize(
    ("source", "reference", "cause"),
    [
        ("a\nb\n", "a\n", "has 2 lines, but"),
        ("\n", "a\n", "is empty"),
        ("a\n" * 20_001, "a\n", "limit of 20,000"),
        ("a\n" + "w3 " * 2000, "a\nb\n", "text 2: a sentence is longer"),
    ],
    ids=range(4),
)
def test_files_that_cannot_be_scored(rnnserve, tiny, tmp_path, source, reference, cause):
    (tmp_path / "s").write_text(source)
    (tmp_path / "r").write_text(reference)
    done = rnnserve("evaluate", tiny, "--source", tmp_path / "s", "--reference", tmp_path / "r")
    assert (done.status, done.out) == (2, "") and cause in done.err
