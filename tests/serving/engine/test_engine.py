import contextlib
import random
import threading
import time

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from rnnserve.api.errors import DeadlineError, EngineError, InputError, UnavailableError
from rnnserve.api.limits import Limits
from rnnserve.api.options import Options
from rnnserve.bundle.reader import open_bundle
from rnnserve.bundle.writer import seal
from rnnserve.engine.engine import Engine
from rnnserve.engine.search import Sentence, search_settings
from rnnserve_models.reference import Reference
from tests.serving.live_server import eventually
from tests.serving.translate.test_processes import in_a_child
from tests.support import bundle_of, tiny_spec

DEEP = {"cell": "lstm", "wiring": "luong", "input_feeding": True, "decoder_layers": 3}
SHORT = Sentence([4, 5, 2], Options())
ENDLESS = Sentence([4, 5, 2], Options(min_length=4000))


def running(bundle, threads=1, **options):
    return contextlib.closing(Engine(bundle, threads=threads, **options))


@pytest.fixture
def engine(tiny):
    with running(open_bundle(tiny), limits=Limits(max_batch=2)) as engine:
        yield engine


@pytest.fixture
def python_engine(tiny):
    """Its back end's verbs are Python's, so a test can replace them."""
    with running(open_bundle(tiny), backend="onnxruntime", limits=Limits(max_batch=2)) as engine:
        yield engine


def mixed_sentences(count):
    chooser = random.Random(0)
    options = [
        Options(beam=1),
        Options(beam=5, n_best=3),
        Options(beam=12, max_length=6),
        Options(beam=3, coverage_penalty=0.2, no_repeat_ngram=2, repetition_penalty=1.3),
        Options(temperature=0.8, seed=4, n_best=2),
        Options(temperature=2, top_k=3, seed=5),
    ]
    return [
        Sentence(
            chooser.choices(range(3, 31), k=chooser.randint(1, 14)),
            chooser.choice(options),
            chooser.choice([(), (), (7, 8)]),
        )
        for _ in range(count)
    ]


def outputs(results):
    return [[(path.tokens, path.score) for path in decoded.hypotheses] for decoded in results]


@pytest.mark.parametrize("kind", ["fp32", "int8", "shortlist"])
@pytest.mark.parametrize("fields", [{}, DEEP], ids=["gru", "lstm"])
def test_output_is_the_same_alone_and_among_others_that_join_and_leave(tmp_path, fields, kind):
    corpus = [f"w{a} w{b}" for a in range(3, 31) for b in range(3, 31, 2)]
    bundle = bundle_of(
        tiny_spec(target_vocabulary=900, **fields),
        tmp_path / "bundle",
        "int8" if kind == "int8" else "fp32",
        shortlist_corpus=corpus if kind == "shortlist" else None,
    )
    sentences = mixed_sentences(80)
    with running(bundle) as engine:
        alone = outputs(engine.submit([sentence]).result()[0] for sentence in sentences)
    assert len({tuple(paths[0][0]) for paths in alone}) > 10
    with running(bundle, threads=2, limits=Limits(max_batch=7)) as engine:
        assert outputs(engine.submit(sentences).result()) == alone


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
def test_every_state_follows_its_beam(tmp_path, backend):
    spec = tiny_spec(**DEEP)
    source, options = [9, 4, 17, 2], Options(beam=6, n_best=6, min_length=5, attention=True)
    with running(bundle_of(spec, tmp_path / "bundle"), backend=backend) as engine:
        (decoded,) = engine.submit([Sentence(source, options)]).result()
    assert len(decoded.hypotheses) == 6
    for path in decoded.hypotheses:
        table, weights = Reference(spec).force(source, [1, *path.tokens[:-1]])
        expected = table[np.arange(len(table)), path.tokens]
        np.testing.assert_allclose(path.token_log_probabilities, expected, atol=1e-4)
        np.testing.assert_allclose(path.attention, weights, atol=1e-5)


def test_a_model_that_never_ends_stops_at_a_limit_tied_to_the_source(tmp_path):
    spec = tiny_spec()
    spec.output.bias[2] = -100
    with running(bundle_of(spec, tmp_path / "bundle")) as engine:
        results = engine.submit([Sentence([5] * n, Options()) for n in (2, 1000)]).result()
    assert [(len(r.hypotheses[0].tokens), r.hypotheses[0].ended) for r in results] == [
        (26, False),
        (3020, False),
    ]


def test_streamed_tokens_join_to_the_best_path(engine):
    sentences, streamed = mixed_sentences(20), [[] for _ in range(20)]
    future = engine.submit(sentences, on_progress=lambda p: streamed[p.sentence].extend(p.tokens))
    assert [decoded.hypotheses[0].tokens for decoded in future.result()] == streamed


@pytest.mark.parametrize("expire", [False, True], ids=["cancelled", "expired"])
def test_unwanted_work_frees_its_slots_at_the_next_step(python_engine, expire):
    engine = python_engine
    backend, stepping, resume = engine.workers[0].backend, threading.Event(), threading.Event()
    step = backend.step

    def paused(rows):
        stepping.set()
        resume.wait()
        return step(rows)

    backend.step = paused
    deadline = time.monotonic() + 1 if expire else None
    future = engine.submit([ENDLESS] * 5, deadline=deadline)
    stepping.wait()
    if expire:
        time.sleep(max(0, deadline - time.monotonic()))
    else:
        assert future.cancel()
    after = engine.submit([Sentence([4], Options(max_length=1))])
    resume.set()
    after.result()
    assert engine.load()[:3] == (0, 0, 2)
    assert future.cancelled() or isinstance(future.exception(), DeadlineError)


def broken(*_):
    raise RuntimeError("out of luck")


@pytest.mark.parametrize("verb", ["admit", "step"])
def test_a_failure_costs_only_the_sentences_in_it(python_engine, monkeypatch, verb):
    engine = python_engine
    expected = outputs(engine.submit([SHORT]).result())
    with monkeypatch.context() as patch:
        patch.setattr(engine.workers[0].backend, verb, broken)
        with pytest.raises(EngineError, match="out of luck"):
            engine.submit([SHORT]).result()
    assert outputs(engine.submit([SHORT]).result()) == expected
    assert engine.failure is None


def test_a_back_end_that_keeps_failing_kills_the_engine(python_engine):
    engine = python_engine
    engine.workers[0].backend.step = broken
    with pytest.raises(UnavailableError):
        for _ in range(20):
            engine.submit([SHORT]).exception()
    assert "out of luck" in str(engine.failure)


def test_closing_fails_what_is_unfinished(engine):
    future = engine.submit([ENDLESS] * 500)
    engine.close()
    assert isinstance(future.exception(), UnavailableError)


@pytest.mark.parametrize(
    ("sentence", "named"),
    [
        (Sentence([4] * 1025, Options()), "1025 tokens"),
        (Sentence([4], Options(beam=33)), "beam is 33"),
        (Sentence([4], Options(n_best=33)), "n_best"),
        (Sentence([4], Options(max_length=5000)), "max_length"),
        (Sentence([4], Options(temperature=1, top_k=33)), "top_k"),
    ],
)
def test_a_request_past_a_limit_is_refused_whole(engine, sentence, named):
    with pytest.raises(InputError, match=named):
        engine.submit([SHORT, sentence])
    assert engine.load() == (0, 0, 0, 0)


def test_a_bundle_that_fails_its_probes_is_refused(tmp_path):
    bundle = bundle_of(tiny_spec(), tmp_path / "bundle")
    other = bundle_of(tiny_spec(seed=1), tmp_path / "other")
    with pytest.raises(EngineError, match="differs from the probes"):
        Engine(seal(bundle.path, replace(bundle.manifest, probes=other.manifest.probes)))


@pytest.mark.parametrize("n_best", [1, 3])
def test_attention_is_the_same_when_a_large_search_decodes_its_best_again(engine, n_best):
    source = random.Random(0).choices(range(3, 31), k=600)
    options = Options(beam=32, n_best=n_best, min_length=120, max_length=130, attention=True)
    assert search_settings(Sentence(source, options), engine._decoding, engine.limits).replays
    found, _ = engine.submit([Sentence(source, options), ENDLESS]).result()
    assert len(found.hypotheses) == n_best
    for hypothesis in found.hypotheses:
        alone = Options(beam=1, max_length=len(hypothesis.tokens), attention=True)
        (forced,) = engine.submit([Sentence(source, alone, hypothesis.tokens)]).result()
        np.testing.assert_allclose(hypothesis.attention, forced.hypotheses[0].attention, atol=1e-6)


@pytest.mark.parametrize("news", ["arrival", "cancellation", "deadline"])
def test_the_native_loop_comes_back_for_news(tmp_path, news):
    """Without it, the endless sentence would run for all of its 4,000 steps first."""
    spec = tiny_spec(target_vocabulary=30_000, decoder_size=256)
    with running(bundle_of(spec, tmp_path / "bundle")) as engine:
        deadline = time.monotonic() + 0.2 if news == "deadline" else None
        future = engine.submit([ENDLESS], deadline=deadline)
        eventually(lambda: engine.load().steps or future.done(), "a step")
        if news == "arrival":
            engine.submit([Sentence([4], Options(max_length=1))]).result()
        else:
            assert news == "deadline" or future.cancel()
            eventually(lambda: not engine.load().running, "a free slot")
        assert engine.load().steps < 4000


def test_a_backlog_is_encoded_in_large_batches(tiny):
    with running(open_bundle(tiny), backend="onnxruntime") as engine:
        backend, sizes = engine.workers[0].backend, []
        admit = backend.admit
        backend.admit = lambda arrivals: (sizes.append(len(arrivals)), admit(arrivals))[1]
        dice = random.Random(0)
        sources = (dice.choices(range(3, 31), k=dice.randint(5, 25)) for _ in range(1000))
        engine.submit([Sentence(source, Options(beam=5)) for source in sources]).result()
    assert sum(sizes) == 1000 and len(sizes) <= 45


def test_a_sentence_on_its_callers_thread_is_what_a_worker_makes_of_it(engine):
    sentences = mixed_sentences(30)
    assert outputs(map(engine.decode_here, sentences)) == outputs(engine.submit(sentences).result())
    future = engine.submit([ENDLESS] * 500)
    assert engine.decode_here(SHORT) is None
    future.cancel()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_spare_threads_change_no_bit_and_then_sleep(tmp_path, monkeypatch, precision):
    monkeypatch.setattr("rnnserve.backends.native.executor._LARGE_MODEL_BYTES", 0)
    spec = tiny_spec(target_vocabulary=9001, decoder_size=200)
    bundle, sentences = bundle_of(spec, tmp_path / "bundle", precision), mixed_sentences(12)
    with running(bundle) as engine:
        expected = outputs(engine.submit(sentences).result())
    with running(bundle, threads=3) as engine:
        assert outputs(map(engine.decode_here, sentences)) == expected
        assert outputs(engine.submit(sentences).result()) == expected
        assert in_a_child(lambda: outputs(map(engine.decode_here, sentences))) == expected
        others = [t.id for t in psutil.Process().threads() if t.id != threading.get_native_id()]
        eventually(lambda: all(psutil.Process(t).status() != "running" for t in others), "sleep")
