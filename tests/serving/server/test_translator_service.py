"""Through gRPC, every call gives what the same call gives in process."""

import asyncio
import dataclasses
import json
import random
import shutil
import socket
import subprocess

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from rnnserve import AsyncClient, Client, InputError, Limits, Options, UnavailableError
from rnnserve.api import results
from rnnserve.api.results import ModelInfo
from rnnserve.v1 import translator_pb2 as pb
from rnnserve.v1.translator_pb2_grpc import TranslatorStub
from tests.serving.server.calling import TEXTS, health, sentences, untimed

MIXED_OPTIONS = [
    {},
    {"beam": 1},
    {"beam": 6, "n_best": 4, "length_penalty": 0.0},
    {"max_length": 2, "min_length": 2},
    {"min_length": 9, "no_repeat_ngram": 2, "repetition_penalty": 1.3},
    {"coverage_penalty": 0.2, "replace_unknown": True},
    {"temperature": 0.9, "top_k": 8, "seed": 2**64 - 1, "n_best": 3},
    {"temperature": 1.0, "seed": 0},
    {"prefix": "w8 w9"},
    {"alignments": True, "attention": True, "min_length": 3},
    {"document": True},
]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Options, pb.Options),
        (Limits, pb.Limits),
        (ModelInfo, pb.Model),
        (results.Translation, pb.Translation),
        (results.Hypothesis, pb.Hypothesis),
        (results.Alignment, pb.Alignment),
        (results.Score, pb.PairScore),
    ],
)
def test_the_proto_has_every_field(kind, message):
    assert {f.name for f in dataclasses.fields(kind)} == set(message.DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize("fields", MIXED_OPTIONS, ids=str)
def test_a_reply_equals_the_local_one(client, local, fields):
    texts = [*TEXTS, "", " \t", "w3 🙂 w4\n\nw5 w6"]
    assert untimed(client.translate(texts, **fields)) == untimed(local.translate(texts, **fields))


def test_a_large_request_equals_the_local_one(client, local):
    texts = sentences(300)
    assert untimed(client.translate(iter(texts))) == untimed(local.translate(texts))


def test_a_huge_timeout_is_no_deadline(client):
    assert len(client.translate(TEXTS, timeout=1e12)) == 3


def test_no_texts_give_no_translations(client):
    assert client.translate([]) == []


def test_a_reply_has_its_times(client):
    (translation,) = client.translate(["w3 w4"])
    assert translation.queue_seconds > 0
    assert translation.compute_seconds > 0


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("w3 w4 w5", {"beam": 1, "min_length": 12}),
        ("w3 w4 w5", {"beam": 5, "min_length": 12}),
        ("", {}),
        ("\n\n".join(sentences(120)), {"document": True}),
    ],
    ids=["greedy", "beam", "empty", "document"],
)
def test_a_stream_joins_to_the_unary_reply(client, local, text, fields):
    stream, pieces = client.stream(text, **fields), []
    with pytest.raises(StopIteration) as end:
        while True:
            pieces.append(next(stream))
    assert untimed([end.value.value]) == untimed(local.translate([text], **fields))
    assert "".join(pieces) == end.value.value.text


@pytest.mark.parametrize("count", [3, 100])
def test_scores_equal_the_local_ones(client, local, count):
    sources, targets = sentences(count, seed=1), sentences(count, seed=2)
    assert client.score(sources, targets) == local.score(sources, targets)


def test_under_mixed_options_and_load_each_reply_equals_the_request_alone(server, client):
    dice = random.Random(5)
    calls = [
        (sentences(dice.choice([1, 1, 1, 3, 40]), seed), dice.choice(MIXED_OPTIONS))
        for seed in range(150)
    ]
    alone = [untimed(client.translate(texts, **fields)) for texts, fields in calls]

    async def together():
        async with AsyncClient(server.address, retries=0) as many:

            async def joined(texts, fields):
                return "".join([piece async for piece in many.stream(texts[0], **fields)])

            return await asyncio.gather(
                asyncio.gather(*(many.translate(texts, **fields) for texts, fields in calls)),
                asyncio.gather(*(joined(*call) for call in calls)),
                many.score(TEXTS, TEXTS),
                many.info(),
            )

    replies, streams, scores, info = asyncio.run(together())
    assert list(map(untimed, replies)) == alone
    assert streams == [translations[0].text for translations in alone]
    assert scores == client.score(TEXTS, TEXTS)
    assert len(info.models) == 2


def test_a_burst_of_thousands_of_calls_is_answered(server):
    async def burst():
        async with AsyncClient(server.address, retries=0) as many:
            return await asyncio.gather(*(many.translate([""]) for _ in range(3200)))

    assert {reply[0].text for reply in asyncio.run(burst())} == {""}


def test_the_client_reads_a_reply_over_4_mb(server, client):
    texts, fields = ["w5 " * 1000] * 4, {"beam": 1, "min_length": 300, "max_length": 300}
    translations = client.translate(texts, attention=True, **fields)
    maps = [t.hypotheses[0].attention[0].weights for t in translations]
    assert 4 * sum(len(row) for weights in maps for row in weights) > 4 << 20


def test_a_name_picks_the_model(server, local, other_local):
    assert untimed(local.translate(TEXTS)) != untimed(other_local.translate(TEXTS))
    for name, expected in [("", local), ("first", local), ("100", other_local)]:
        with Client(server.address, model=name) as client:
            assert untimed(client.translate(TEXTS)) == untimed(expected.translate(TEXTS))


def test_an_unknown_model_is_told_the_known_ones(server):
    with (
        Client(server.address, model="é" * 20_000) as client,
        pytest.raises(UnavailableError, match="This server has: first, 100") as caught,
    ):
        client.translate(TEXTS)
    assert caught.value.status == "NOT_FOUND"


def test_info_states_models_and_limits(client, local):
    first, second = client.info().models
    assert (first.name, second.name, first.threads) == ("first", "100", 2)
    assert local.bundle.checksum.startswith(first.version)
    assert first.limits == local.limits
    assert first.summary == local.bundle.manifest.model.summary


@pytest.mark.parametrize(
    ("texts", "fields", "cause"),
    [
        (["w3"] * 1025, {}, "max_sentences"),
        ([""] * 1_000_000, {}, "max_sentences"),
        (["w" * 1_000_001], {}, "max_bytes"),
        (["w" * 20_000_000], {}, "max_bytes"),
        (["w3", "w3 " * 1025], {}, "text 2"),
        (["w3"], {"beam": 33}, "beam"),
        (["w3"], {"max_length": 4097}, "4,?096"),
    ],
    ids=["texts", "million", "bytes", "unread", "source", "beam", "output"],
)
def test_input_past_a_limit_is_refused(client, texts, fields, cause):
    with pytest.raises(InputError, match=cause):
        client.translate(texts, **fields)


@pytest.mark.parametrize(
    "options",
    [{"beam": 0}, {"n_best": -1}, {"temperature": float("nan")}, {"beam": 2, "n_best": 3}],
    ids=str,
)
def test_the_server_checks_options_itself(server, options):
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        TranslatorStub(channel).Translate(pb.TranslateRequest(texts=["w3"], options=options))
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert next(iter(options)) in caught.value.details()


def test_text_that_is_not_utf8_is_an_invalid_argument(server):
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/rnnserve.v1.Translator/Translate")(b"\x0a\x04caf\xe9")
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert "UTF-8" in caught.value.details()


def test_health_knows_its_services(server):
    for service in ("", "rnnserve.v1.Translator", "liveness"):
        assert health(server.address, service) == "SERVING"
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        health(server.address, "other")


def test_reflection_describes_every_service(server):
    with grpc.insecure_channel(server.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool = DescriptorPool(database)
        methods = {
            method.full_name
            for name in database.get_services()
            for method in pool.FindServiceByName(name).methods
        }
    assert methods >= {
        "rnnserve.v1.Translator.Translate",
        "inference.GRPCInferenceService.ModelInfer",
        "grpc.health.v1.Health.Check",
    }
    for method in methods:
        with grpc.insecure_channel(server.address) as channel:
            found = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol(method)
        assert method.startswith(found.package)


def test_health_lists_its_services(server):
    with grpc.insecure_channel(server.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).List(health_pb2.HealthListRequest())
    assert {"", "liveness", "rnnserve.v1.Translator"} <= set(reply.statuses)
    assert all(each.status == each.SERVING for each in reply.statuses.values())


@pytest.mark.parametrize("scheme", ["", "ipv4:", "dns:", "dns:///"])
def test_a_proxy_in_the_environment_is_not_asked_for_loopback(server, scheme, monkeypatch):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{dead.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        with Client(scheme + server.address, retries=0) as client:
            assert client.info().models


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_translates_through_reflection(server, local):
    command = ["grpcurl", "-plaintext", "-d", json.dumps({"texts": TEXTS}), server.address]
    reply = json.loads(subprocess.check_output([*command, "rnnserve.v1.Translator/Translate"]))
    texts = [t["hypotheses"][0].get("text", "") for t in reply["translations"]]
    assert texts == [t.text for t in local.translate(TEXTS)]
