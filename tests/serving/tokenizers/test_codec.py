import io
import random
import unicodedata

import pytest
import sentencepiece
from subword_nmt.apply_bpe import BPE

from rnnserve.api.errors import InputError
from rnnserve.bundle.manifest import Tokenizer
from rnnserve.tokenizers.codec import Codec
from rnnserve.translate.spans import group_words, piece_spans
from tests.serving.tokenizers.small_tokenizers import (
    CORPUS,
    RECIPES,
    SPECIALS,
    bpe_codes,
    codec,
    parts,
    sentencepiece_model,
)

every_kind = pytest.mark.parametrize("name", RECIPES)


def make(kind, tokens=(), subwords=None, *, lowercase=False, moses=None, **settings):
    tokenizer = Tokenizer(kind=kind, unknown=0, lowercase=lowercase, moses=moses, settings=settings)
    return Codec(tokenizer, [*SPECIALS, *tokens], subwords, end=2)


@every_kind
def test_text_comes_back_from_its_ids(name):
    ids = codec(name).encode(CORPUS[2])
    assert ids[-1] == 2
    assert 0 not in ids
    assert codec(name).decode(ids) == CORPUS[2]


@every_kind
@pytest.mark.parametrize(
    "retype",
    [
        lambda text: unicodedata.normalize("NFD", text),
        lambda text: f"\ufeff{text}",
        lambda text: f" \t{text}\xa0 ",
        *(lambda t, s=s: t.replace(" ", s) for s in ["\t", " \t ", *"\xa0\u202f\u2028\x85\f\r"]),
        lambda text: unicodedata.normalize("NFD", text).replace(" ", "\xa0"),
    ],
)
def test_forms_that_the_model_lacks_read_as_the_clean_text(name, retype):
    for line in CORPUS:
        assert codec(name).encode(retype(line)) == codec(name).encode(line)


def test_forms_that_the_model_knows_are_kept():
    known = make("words", ["cafe\u0301", "café", "10\xa0000", "été\u202f?"])
    assert known.split("cafe\u0301 café 10\xa0000 20\xa0000 e\u0301te\u0301\u202f?") == [
        *("cafe\u0301", "café", "10\xa0000", "20", "000", "été\u202f?")
    ]
    letters = make("characters", ["a", "\xa0", "\u0301"])
    assert letters.split("a\u0301\xa0😀") == ["a", "\u0301", "\xa0", "😀"]


@every_kind
def test_any_text_can_be_read(name):
    draw = random.Random(0)
    bits = [*"a 😀\0\t\u0301￨￭▁｟｠％&<-'\"上\u200d\n", "@@", "@-@", "</s>", "<0xFF>", "％0020"]
    for _ in range(150):
        text = "".join(draw.choices(bits, k=draw.randrange(9)))
        pieces = codec(name).split(text)
        codec(name).join(pieces).encode()
        for span in filter(None, piece_spans(codec(name), pieces, text)):
            assert 0 <= span[0] < span[1] <= len(text)


@every_kind
def test_settled_text_is_never_taken_back(name):
    draw, tokens = random.Random(1), codec(name).tokens
    awkward = [token for token in tokens if not token.strip("▁@￭").isalpha()]
    shown = 0
    for _ in range(120):
        pieces = [draw.choice(draw.choice([tokens, awkward])) for _ in range(10)]
        whole = codec(name).join(pieces)
        for count in range(len(pieces) + 1):
            settled = codec(name).settled(pieces[:count])
            assert whole.startswith(settled), pieces
            shown += count == 7 and bool(settled)
    assert shown > 60


def test_a_model_that_rewrites_its_output_streams_nothing_early(tmp_path):
    (tmp_path / "rules.tsv").write_text("74 68 65\t58\n")  # "the" prints as "X"
    model = sentencepiece_model(denormalization_rule_tsv=str(tmp_path / "rules.tsv"))
    rewriting = make("sentencepiece", subwords=model)
    assert rewriting.join(["t", "h", "e"]) == "X"
    assert rewriting.settled(["t", "h"]) == ""


@every_kind
def test_words_are_found_in_the_text_as_it_was_typed(name):
    text = "  The cafe\u0301 & the\xa0NASA  dogs 😀 isn't there "
    spans = piece_spans(codec(name), codec(name).split(text), text)
    assert [text[start:end] for (start, end), _ in group_words(spans, text)] == text.split()


def test_punctuation_and_unspaced_scripts_make_words_of_their_own():
    text, letters = "Hi, 你好 안녕!", make("characters", lowercase=True)
    words = group_words(piece_spans(letters, letters.split(text), text), text)
    assert [text[start:end] for (start, end), _ in words] == ["Hi", ",", "你", "好", "안녕", "!"]


@pytest.mark.parametrize(
    ("split", "pieces"),
    [
        ("spaces", ["a", "b\xa0c"]),
        ("space", ["a", "", "b\xa0c"]),
        ("whitespace", ["a", "b", "c"]),
    ],
)
def test_each_toolkit_parts_words_its_own_way(split, pieces):
    assert make("words", ["b\xa0c"], split=split).split("a  b\xa0c") == pieces


def test_the_last_of_two_equal_tokens_wins():
    assert make("words", ["a", "a"]).encode("a") == [4]


def test_a_model_without_an_unknown_token_names_the_word():
    with pytest.raises(InputError, match="'b' is not in the vocabulary"):
        Codec(Tokenizer(kind="words", unknown=None), ["a"]).encode("a b")


def test_special_tokens_print_as_each_toolkit_prints_them():
    assert make("words", ["a"]).decode([1, 3, 0, 2]) == "<s> a <unk>"
    joeynmt = make("words", ["a"], hidden=["<s>", "</s>"], empty="<unk>")
    assert (joeynmt.decode([1, 3, 0, 2]), joeynmt.decode([1, 2])) == ("a <unk>", "<unk>")
    for strip, text in [(False, "the ⁇ "), (True, "the ⁇")]:
        pieces = make("sentencepiece", ["▁the"], sentencepiece_model(), strip=strip)
        assert pieces.decode([1, 3, 0, 2]) == text


def test_protected_tokens_stay_whole():
    pieces = make("sentencepiece", subwords=sentencepiece_model(), protected=["</s>"])
    assert pieces.split("the</s>the") == ["▁the", "</s>", "▁the"]


def test_joeynmt_normalises_then_tokenises_then_lowers():
    words = make("words", lowercase=True, moses="en", normalize=True)
    pieces = words.split("“Ｔom’s”  dog , Mr. X !")
    assert " ".join(pieces) == "&quot; tom &apos;s &quot; dog , mr. x !"
    assert words.join(pieces) == '"tom\'s" dog, mr. x!'


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_sentencepiece_keeps_to_a_smaller_vocabulary(model_type):
    model = sentencepiece_model(model_type=model_type)
    assert make("sentencepiece", ["▁"], model).split("the") == ["▁the"]
    for settings in ({"restrict": True}, {"allowed": ["▁"]}):
        assert make("sentencepiece", ["▁"], model, **settings).split("the") == ["▁", "t", "h", "e"]


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("allowed", [[], ["th++", "e", "the", "ca++"]])
def test_bpe_equals_subword_nmt(header, allowed):
    codes = bpe_codes() if header else bpe_codes().split(b"\n", 1)[1]
    theirs = BPE(io.StringIO(codes.decode()), separator="++", vocab=set(allowed))
    for saved in (codes, b"\xef\xbb\xbf" + codes.replace(b"\n", b"\r\n")):
        ours = make("bpe", subwords=saved, separator="++", allowed=allowed)
        for line in CORPUS:
            assert ours.split(line) == theirs.segment(line).split()
            assert ours.join(ours.split(line)) == line
    assert ours.join(ours.split("the" * 1000)) == "the" * 1000


def test_opennmt_gets_its_arguments():
    assert codec("opennmt joiners").split("The, the") == [
        *("｟mrk_case_modifier_C｠", "the", "￭,", "the")
    ]


@pytest.mark.parametrize("name", ["sentencepiece", "bpe", "opennmt sentencepiece"])
@pytest.mark.parametrize("subwords", [None, b"", b"\xff\xfe junk", b"one two three\n"])
def test_a_damaged_subword_model_is_refused(name, subwords):
    tokenizer, tokens, _ = parts(name)
    with pytest.raises(ValueError, match=r"its |refuses"):
        Codec(tokenizer, tokens, subwords)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("words", {"colour": 1}), ("bpe", {"separator": ""}), ("opennmt", {"bpe_model_path": "x"})],
)
def test_wrong_settings_are_refused_by_name(kind, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        make(kind, subwords=bpe_codes(), **settings)


@every_kind
@pytest.mark.parametrize("mark", "\xad\u200b\u200c\u200d\u200e\u202b\u2060\u2068\ufeff\ufe0f\x00")
def test_invisible_characters_that_the_model_lacks_change_nothing(name, mark):
    for line in CORPUS:
        assert codec(name).encode(f"{mark} {mark.join(line)}{mark}") == codec(name).encode(line)


def test_invisible_characters_that_are_known_or_spell_a_word_are_kept():
    assert make("words", ["co\xadop"]).split("co\xadop x\xady") == ["co\xadop", "xy"]
    persian = "می\u200cروم"
    assert "".join(make("characters", persian).split(persian)) == persian
    assert make("characters", "👩💻").split("👩\u200d💻") == ["👩", "\u200d", "💻"]


def test_a_tag_is_a_token_only_as_the_first_word():
    tagged = make("characters", ["en", "<de>"], tags=["en", "<de>"])
    assert tagged.split("en pen") == ["en", *"pen"]
    assert tagged.split("<de>ende") == ["<de>", *"ende"]
    assert tagged.split("ende") == [*"ende"]


def test_a_librarys_failure_refuses_that_text_alone(monkeypatch):
    words = make("words")
    monkeypatch.setattr(words.splitter, "split", lambda text: [text][len(text) // 5])
    with pytest.raises(InputError, match=r"could not split this text \(IndexError"):
        words.split("too long")


@every_kind
def test_texts_split_together_are_split_as_each_alone(name):
    texts = [*CORPUS, "", " a  b ", "x </s> y", "e\u0301\xa0a", "a\xadb", "｟newline｠ a"]
    together = codec(name).split_ahead(texts)
    assert set(CORPUS) <= set(together)
    assert together == {text: codec(name).split(text) for text in together}


@pytest.mark.parametrize(
    "training",
    [
        {},
        {"byte_fallback": True},
        {"add_dummy_prefix": False},
        {"remove_extra_whitespaces": False},
        {"treat_whitespace_as_suffix": True},
    ],
)
def test_pieces_are_joined_as_sentencepiece_joins_them(training):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=400,
        hard_vocab_limit=False,
        minloglevel=2,
        **training,
    )
    library, draw = (
        sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()),
        random.Random(0),
    )
    tokens = [library.id_to_piece(index) for index in range(len(library))]
    common = [token for token in tokens if "<" not in token] + ["▁"] * 5
    ours = make("sentencepiece", tokens, model.getvalue())
    for _ in range(500):
        pieces = draw.choices(draw.choice([tokens, common, common]), k=draw.randint(1, 5))
        assert ours.join(pieces) == library.decode_pieces(pieces).replace("▁", " "), pieces
