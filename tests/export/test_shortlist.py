import pytest

from rnnserve import Translator
from rnnserve.api.errors import InputError
from tests.support import bundle_of, tiny_spec

LINES = [f"w{a} w{b} w{a}" for a in range(3, 31) for b in range(3, 31, 3)]


@pytest.fixture(scope="module")
def translators(tmp_path_factory):
    folder, spec = tmp_path_factory.mktemp("shortlist"), tiny_spec(target_vocabulary=3000)
    full = bundle_of(spec, folder / "full")
    short = bundle_of(spec, folder / "short", shortlist_corpus=LINES)
    with Translator(full.path) as first, Translator(short.path) as second:
        yield first, second


def test_a_shortlist_keeps_the_words_of_its_corpus_and_drops_others(translators):
    full, short = (translator.translate(LINES, beam=1) for translator in translators)
    same = [(a, b) for a, b in zip(full, short, strict=True) if a.text == b.text]
    assert len(same) > 0.7 * len(LINES)
    # Fewer competitors leave each kept token more of the probability.
    assert all(b.score > a.score for a, b in same)


def test_scoring_and_prefixes_use_the_whole_vocabulary(translators):
    target = " ".join(f"w{index}" for index in range(3, 3000, 100))
    full, short = (translator.score(LINES[:1], [target]) for translator in translators)
    assert full == short
    assert translators[1].translate(LINES[:1], prefix=target)[0].text.startswith(target)


def test_an_empty_corpus_is_refused(tmp_path):
    with pytest.raises(InputError, match="no usable line"):
        bundle_of(tiny_spec(), tmp_path / "bundle", shortlist_corpus=["", " "])
    assert not list(tmp_path.iterdir())
