"""The native search over a made-up model, with no graph or runtime."""

import math
import typing
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnserve.api.limits import Limits
from rnnserve.api.options import Options
from rnnserve.backends.contract import Rows
from rnnserve.bundle.manifest import Decoding, SearchRule
from rnnserve.compiled import _kernels
from rnnserve.engine.search import DecodedHypothesis, Sentence, search_settings
from tests.kernels.plain_search import plain_search

START, END, VOCABULARY, SOURCE = 0, 1, 12, [4, 5, 6]
RULES = typing.get_args(SearchRule)


def made_up(seed):
    def model(tokens):
        logits = np.random.default_rng([seed, len(tokens), *tokens]).normal(0, 1.5, VOCABULARY)
        logits[END] += 0.5 * len(tokens) - 1
        return logits - np.logaddexp.reduce(logits)

    return model


def search(model, decoding, options, forced=()):
    """The paths, and the tokens that were streamed."""
    native = _kernels.Search()
    native.add(7, search_settings(Sentence(SOURCE, options, forced), decoding, Limits()), 0, True)
    histories, streamed = [], []

    def step(**fields):
        rows = Rows(**fields)
        histories[:] = [
            () if parent < 0 else (*histories[parent], int(token))
            for parent, token in zip(rows.parents, rows.tokens, strict=True)
        ]
        logits = np.array([model(history) for history in histories], np.float32)
        tokens, log_probabilities, _ = _kernels.select(logits, rows)
        attention = np.tile(np.array([0.7, 0.2, 0.1, 0], np.float32), (len(tokens), 1))
        return tokens, log_probabilities, attention

    while True:
        done = native.run(SimpleNamespace(step=step), [], _kernels.Bell(), 0, 1, 0, math.inf)
        streamed += native.take_certain(7)[0]
        if done:
            return [DecodedHypothesis(*fields) for fields in native.hypotheses(7)], streamed


@st.composite
def decodings(draw, rule):
    return Decoding(
        rule=rule,
        start=START,
        end=END,
        banned=draw(st.sampled_from([(), (START, 2)])),
        length_penalty=draw(st.sampled_from(["average", "wu"])),
        alpha=draw(st.sampled_from([0, 0.6, 1])),
        length_offset=draw(st.integers(0, 1)),
    )


@st.composite
def option_sets(draw):
    beam = draw(st.sampled_from([1, 2, 3, 5, 14]))
    return Options(
        beam=beam,
        n_best=draw(st.integers(1, min(beam, 3))),
        max_length=draw(st.integers(3, 9)),
        min_length=draw(st.integers(0, 3)),
        repetition_penalty=draw(st.sampled_from([1, 1, 1.5])),
        no_repeat_ngram=draw(st.sampled_from([0, 0, 1, 2, 3])),
    )


@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data(), seed=st.integers(0, 10_000), options=option_sets())
def test_it_equals_the_plain_rule_and_streams_its_best_path(rule, data, seed, options):
    model, decoding = made_up(seed), data.draw(decodings(rule))
    paths, streamed = search(model, decoding, options)
    expected = plain_search(model, decoding, options)
    assert [tuple(path.tokens) for path in paths] == [tokens for _, tokens in expected]
    assert [path.score for path in paths] == pytest.approx([s for s, _ in expected], abs=1e-4)
    assert streamed == paths[0].tokens


@pytest.mark.parametrize("rule", RULES)
def test_beam_1_is_greedy(rule):
    for seed in range(20):
        model, greedy = made_up(seed), []
        while END not in greedy:
            greedy.append(int(model(greedy).argmax()))
        paths, _ = search(model, Decoding(rule=rule, start=START, end=END), Options(beam=1))
        assert paths[0].tokens == greedy


@pytest.mark.parametrize("rule", RULES)
def test_a_forced_target_is_scored_and_a_prefix_is_continued(rule):
    model, target = made_up(1), [5, START, 5, END]
    decoding = Decoding(rule=rule, start=START, end=END, banned=(START,), max_length=2)
    (scored,), _ = search(model, decoding, Options(), target)
    expected = [model(target[:i])[token] for i, token in enumerate(target)]
    assert scored.token_log_probabilities == pytest.approx(expected, abs=1e-5)
    (continued,), _ = search(model, decoding, Options(), target[:3])
    assert continued.tokens[:3] == target[:3] and len(continued.tokens) > 3


DECODING = Decoding(rule="opennmt", start=START, end=END, alpha=0)


def test_the_coverage_penalty_is_wus():
    (path,), _ = search(made_up(3), DECODING, Options(beam=1, coverage_penalty=0.4))
    coverage = np.minimum(np.array([0.7, 0.2, 0.1]) * len(path.tokens), 1)
    assert path.score == pytest.approx(path.log_probability + 0.4 * np.log(coverage).sum())


def test_sampling_is_seeded_and_top_k_narrows_it():
    model = made_up(0)

    def samples(**fields):
        paths, _ = search(model, DECODING, Options(temperature=1.5, n_best=8, **fields))
        return [path.tokens for path in paths]

    assert samples(seed=1) == samples(seed=1) != samples(seed=2)
    assert samples(seed=1, top_k=VOCABULARY) == samples(seed=1)
    for tokens in samples(seed=1, top_k=2):
        assert all(token in model(tokens[:i]).argsort()[-2:] for i, token in enumerate(tokens))


def test_a_hypothesis_with_every_token_banned_is_cut():
    options = Options(beam=2, no_repeat_ngram=1, min_length=50)
    (path,), streamed = search(made_up(0), DECODING, options)
    assert sorted(streamed) == [token for token in range(VOCABULARY) if token != END]
    assert not path.ended
