"""One suite for every back end, against stock ONNX Runtime running one hypothesis at a time.

The GPU back ends run on the host, with only the device's calls replaced. With
RNNSERVE_TEST_REAL_GPU set, nothing is replaced.
"""

import itertools
import os

import numpy as np
import onnxruntime
import pytest

from rnnserve import Options, Translator
from rnnserve.backends.choice import open_backends
from rnnserve.backends.contract import FIRST_STEP, NO_TOKEN, Arrival, Rows
from rnnserve.backends.probes import check_probes
from rnnserve.bundle import graph_names as names
from rnnserve.bundle.manifest import ENCODER, STEP
from tests.serving.backends.expected import expected_candidates, random_constraints
from tests.serving.backends.models import CAPACITY, MODELS
from tests.support import TINY

VOCABULARY = TINY.target_vocabulary
EXACT = ("cpu", "onnxruntime", "cuda", "tensorrt", "tensorrt-plain")

every_backend = pytest.mark.parametrize("variant", [*EXACT, "tensorrt-fp16", "tensorrt-plain-fp16"])
exact_backends = pytest.mark.parametrize("variant", EXACT)


@pytest.fixture
def make_ready(variant, request, engine_cache):
    """Does what the variant needs before it can open a bundle, and returns its back end's name."""
    name, *traits = variant.split("-")
    host = {"cuda": "host_onnxruntime", "tensorrt": "host_tensorrt"}.get(name)
    if host and not os.environ.get("RNNSERVE_TEST_REAL_GPU"):
        request.getfixturevalue(host)

    def ready(bundle):
        if name == "tensorrt":
            from rnnserve_export.tensorrt.engines import build_engines

            precision = "fp16" if "fp16" in traits else "fp32"
            build_engines(bundle, precision, plugin="plain" not in traits)
        return name

    return ready


@pytest.fixture
def checked(make_ready, small, variant):
    def open_checked(model):
        bundle = small(model)
        name = make_ready(bundle)
        (backend,) = open_backends(bundle, name, CAPACITY, 1)
        assert backend.name == name
        return Checked(backend, bundle, 0.05 if "fp16" in variant else 2e-4)

    return open_checked


class Checked:
    """Drives a back end, and compares each answer with the graphs' own."""

    def __init__(self, backend, bundle, tolerance):
        self.backend, self.bundle, self._tolerance = backend, bundle, tolerance
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._encoder, self._step = (
            onnxruntime.InferenceSession(bundle.file(name), options, ["CPUExecutionProvider"])
            for name in (ENCODER, STEP)
        )
        self._random = np.random.default_rng(0)
        self._sentences, self._states = {}, []

    def admit(self, lengths):
        arrivals = []
        for slot, length in lengths.items():
            source = self._random.integers(0, TINY.source_vocabulary, length, np.int32)
            feed = {names.SOURCE: source[None], names.LENGTHS: ints([length])}
            self._sentences[slot] = self._encoder.run(None, feed)
            arrivals.append(Arrival(slot, source.tolist()))
        self.backend.admit(arrivals)

    def step(self, slots, parents, top_k=VOCABULARY, attention=True, **constraints):
        tokens = self._random.integers(0, VOCABULARY, len(slots), np.int32)
        rows = Rows(ints(slots), ints(parents), tokens, top_k, attention, **constraints)
        results = [self._advance(*row) for row in zip(slots, parents, tokens, strict=True)]
        self._states = [result[2:] for result in results]
        logits = np.concatenate([result[0] for result in results])
        actual, expected = self.backend.step(rows), expected_candidates(logits, rows)

        assert (actual.tokens.dtype, actual.log_probabilities.dtype) == (np.int32, np.float32)
        assert all(array.flags.c_contiguous for array in actual if array is not None)
        self._assert_close(actual.log_probabilities, expected.log_probabilities)
        if top_k < VOCABULARY:
            np.testing.assert_array_equal(actual.tokens, expected.tokens)
        else:  # near-ties may swap, so compare by token
            self._assert_close(by_token(actual), by_token(expected))
        assert (actual.attention is not None) == attention
        for row, (_, (weights,), *_) in enumerate(results if attention else ()):
            self._assert_close(actual.attention[row, : len(weights)], weights)
            assert not actual.attention[row, len(weights) :].any()
        return actual

    def _advance(self, slot, parent, token):
        keys, values, *first = self._sentences[slot]
        states = first if parent == FIRST_STEP else self._states[parent]
        feed = {names.KEYS: keys, names.VALUES: values, names.TOKENS: ints([token])}
        feed |= {names.SLOTS: ints([0]), names.LENGTHS: ints([keys.shape[1]])}
        return self._step.run(None, feed | {names.state(i): s for i, s in enumerate(states)})

    def _assert_close(self, actual, expected):
        np.testing.assert_allclose(actual, expected, atol=self._tolerance)


def ints(values):
    return np.array(values, np.int32)


def by_token(candidates):
    order = np.argsort(candidates.tokens, stable=True)
    return np.take_along_axis(candidates.log_probabilities, order, 1)


@every_backend
@pytest.mark.parametrize("model", MODELS)
def test_every_state_follows_its_beam_while_sentences_join_and_leave(checked, model):
    run = checked(model)
    assert check_probes(run.backend, run.bundle) <= run.backend.tolerance
    run.admit({3: 7, 0: 1, 4: CAPACITY.source_length})
    run.step([3, 0, 4], [FIRST_STEP] * 3)
    run.step([3, 3, 3, 0, 4, 4], [0, 0, 0, 1, 2, 2])
    run.admit({1: 12})
    run.step([1, 4, 4, 3, 3, 3, 0], [FIRST_STEP, 5, 4, 2, 0, 2, 3])
    run.backend.release([4, 0])
    run.admit({4: 3})  # shorter than what the slot held
    run.step([3] * 9 + [4] + [1] * 4, [5, 4, 3] * 3 + [FIRST_STEP] + [0] * 4)
    run.step([1], [12], attention=False)
    run.step([1, 1, 3], [0, 0, FIRST_STEP])


@exact_backends
def test_constraints_act_before_the_top_k(checked):
    run, random = checked("gru"), np.random.default_rng(1)
    run.admit({0: 5, 2: 9})
    slots = [0] * 5 + [2] * 6
    for top_k in (1, 6, VOCABULARY + 4):
        constraints = random_constraints(random, len(slots), VOCABULARY)
        run.step(slots, [FIRST_STEP] * len(slots), top_k, **constraints)
        run.step(slots, range(len(slots)), top_k)  # and none of them lingers


@exact_backends
def test_a_row_with_every_token_banned_has_no_candidate(checked):
    run = checked("gru")
    run.admit({0: 4})
    candidates = run.step(
        [0, 0],
        [FIRST_STEP] * 2,
        3,
        penalty_offsets=ints([0, VOCABULARY, 2 * VOCABULARY]),
        penalty_tokens=ints([*range(VOCABULARY)] * 2),
        penalty_factors=np.full(2 * VOCABULARY, np.inf, np.float32),
        temperatures=np.array([0, 1], np.float32),
        seeds=np.zeros(2, np.uint64),
    )
    assert (candidates.tokens == NO_TOKEN).all()


@exact_backends
def test_indices_out_of_range_are_refused_and_do_no_harm(checked):
    run = checked("gru")
    run.admit({0: 4})
    good = Rows(ints([0]), ints([FIRST_STEP]), ints([1]), 2)
    ban = {"penalty_offsets": ints([0, 1]), "penalty_factors": np.full(1, np.inf, np.float32)}
    for wrong in (
        good._replace(slots=ints([1])),
        good._replace(slots=ints([CAPACITY.slots])),
        good._replace(slots=ints([-1])),
        good._replace(forced=ints([VOCABULARY])),
        good._replace(penalty_tokens=ints([VOCABULARY]), **ban),
    ):
        with pytest.raises(ValueError):
            run.backend.step(wrong)
    for arrival in (Arrival(CAPACITY.slots, [3]), Arrival(-1, [3])):
        with pytest.raises(ValueError):
            run.backend.admit([arrival])
    run.step([0], [FIRST_STEP])


@pytest.mark.parametrize("variant", EXACT[1:])
@pytest.mark.parametrize("model", ["gru", "lstm"])
def test_translations_equal_the_cpus(make_ready, small, model):
    bundle = small(model)
    texts = [" ".join(f"w{3 + i * j % 28}" for j in range(1 + i * 2)) for i in range(7)]
    choices = [
        Options(beam=1, max_length=8, no_repeat_ngram=2, repetition_penalty=1.3),
        Options(beam=4, n_best=2, max_length=8, min_length=3, coverage_penalty=0.2, prefix="w7"),
        Options(temperature=0.9, n_best=2, seed=5, max_length=6),
    ]
    found = []
    for name in ("cpu", make_ready(bundle)):
        with Translator(bundle.path, backend=name, threads=1) as translator:
            batches = [translator.translate(texts, options) for options in choices]
        found.append([h for result in itertools.chain(*batches) for h in result.hypotheses])
    assert len({hypothesis.text for hypothesis in found[0]}) > len(texts)
    assert [h.text for h in found[1]] == [h.text for h in found[0]]
    assert [h.score for h in found[1]] == pytest.approx([h.score for h in found[0]], abs=1e-3)
