"""What the clients do when a server is absent, wrong or lost."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from rnnserve import (
    AsyncClient,
    Client,
    EngineError,
    InputError,
    RnnserveError,
    Translator,
    UnavailableError,
)
from rnnserve.client.session import Resumption
from rnnserve.v1 import translator_pb2 as pb
from rnnserve.v1.translator_pb2_grpc import TranslatorServicer, add_TranslatorServicer_to_server
from tests.serving.live_server import eventually, running_server
from tests.serving.steered_server import ENDLESS, slowed, steered_server


@pytest.fixture
def nobody():
    """The address of a port that is ours, and does not listen."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_no_server_is_one_clear_line(nobody):
    with Client(nobody) as client, pytest.raises(UnavailableError) as caught:
        client.translate(["Hello."])
    assert str(caught.value).startswith(f"no server answers at {nobody}.")
    assert caught.value.status == "UNAVAILABLE"
    with pytest.raises(UnavailableError, match="no server answers"):
        asyncio.run(AsyncClient(nobody, retries=0).info())


@pytest.mark.parametrize("address", ["", "50051", "host", "http://host:1", "h:0", "h:70000"])
def test_an_address_is_checked(address):
    with pytest.raises(InputError, match="HOST:PORT"):
        Client(address)


@pytest.mark.parametrize(
    "fields",
    [
        {"timeout": 0},
        {"timeout": float("nan")},
        {"retries": -1},
        {"api_key": "a\n"},
        {"key_file": "k"},
    ],
    ids=str,
)
def test_a_connection_is_checked(nobody, fields):
    with pytest.raises(InputError):
        Client(nobody, **fields)


@pytest.mark.parametrize(
    ("texts", "fields"),
    [
        ("one", {}),
        ([b"x"], {}),
        (["\ud800"], {}),
        (["x"], {"prefix": "\ud800"}),
        (["x"], {"baem": 1}),
    ],
    ids=range(5),
)
def test_a_request_is_checked_before_it_is_sent(nobody, texts, fields):
    with Client(nobody) as client, pytest.raises(InputError):
        client.translate(texts, **fields)


def test_a_closed_client_says_so(nobody):
    with Client(nobody) as client:
        pass
    with pytest.raises(UnavailableError, match="closed"):
        client.info()


@pytest.mark.parametrize("retries", [0, 10])
def test_a_proxys_failures_are_retried_unless_that_is_off(retries):
    class Flaky(TranslatorServicer):
        def Info(self, request, context):
            if codes:
                context.abort(codes.pop(), "bad gateway")
            return pb.InfoResponse(version="7")

    codes = [grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNAVAILABLE]
    proxy = grpc.server(ThreadPoolExecutor())
    add_TranslatorServicer_to_server(Flaky(), proxy)
    address = f"127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
    proxy.start()
    with Client(address, retries=retries) as client:
        if retries:
            assert client.info().version == "7"
        else:
            with pytest.raises(UnavailableError, match="bad gateway"):
                client.info()
    proxy.stop(None)
    assert len(codes) == (0 if retries else 2)


def test_killing_a_replica_loses_no_call_and_repeats_no_text(tiny, tmp_path):
    options = ENDLESS | {"min_length": 1500, "max_length": 1500}
    with Translator(tiny, threads=1) as local:
        expected = local.translate(["w3"], **options)[0].text

    async def asynchronously(address):
        async def joined():
            return "".join([piece async for piece in client.stream("w3", **options)])

        async with AsyncClient(address) as client:
            unary, text = await asyncio.gather(client.translate(["w3"], **options), joined())
        return [unary[0].text, text]

    with (
        steered_server(tiny, tmp_path / "doomed") as doomed,
        steered_server(tiny, tmp_path / "survivor") as survivor,
        Client(both := f"ipv4:{doomed.address},{survivor.address}") as client,
        ThreadPoolExecutor(200) as pool,
        slowed(doomed),
    ):
        calls = []
        kinds = [
            lambda: [client.translate(["w3"], **options)[0].text],
            lambda: ["".join(client.stream("w3", **options))],
            lambda: asyncio.run(asynchronously(both)),
        ]
        for kind in kinds:  # each until the doomed server holds one more call
            held = doomed.metric("rnnserve_slots_in_use")
            while doomed.metric("rnnserve_slots_in_use") == held:
                calls.append(call := pool.submit(kind))
                eventually(lambda: call.done() or doomed.metric("rnnserve_slots_in_use") > held)  # noqa: B023
        doomed.process.kill()
        assert {text for call in calls for text in call.result()} == {expected}


def test_a_resumed_stream_hides_what_it_repeats():
    resumption = Resumption()
    assert [resumption.unseen(piece, False) for piece in ("un ", "chat")] == ["un ", "chat"]
    resumption.restart()
    assert resumption.unseen("u", False) == ""
    assert resumption.unseen("n chat noir", False) == " noir"
    assert resumption.unseen(".", True) == "."


@pytest.mark.parametrize("again", ["un chien", "un"])
def test_a_resumed_stream_that_differs_is_an_error(again):
    resumption = Resumption()
    resumption.unseen("un chat", False)
    resumption.restart()
    with pytest.raises(EngineError, match="translates differently"):
        resumption.unseen(again, True)


def test_retries_never_pause_past_the_timeout(nobody, monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    with Client(nobody, retries=100, timeout=0.05) as client, pytest.raises(RnnserveError):
        client.translate(["w3"])
    assert max(pauses, default=0) < 0.05


def test_the_command_line_takes_a_key_and_a_model(tiny, tmp_path):
    (tmp_path / "key").write_text("sesame\r\n")

    def translate(*flags, **env):
        command = [
            sys.executable,
            "-m",
            "rnnserve",
            "translate",
            "--server",
            server.address,
            *flags,
        ]
        return subprocess.run(
            command, input="w3\n", capture_output=True, text=True, env=os.environ | env
        )

    with running_server(
        None, "--model", f"m={tiny}", "--api-keys-file", tmp_path / "key"
    ) as server:
        assert translate("--api-key-file", tmp_path / "key", "--model", "m").returncode == 0
        assert translate(RNNSERVE_API_KEY="sesame").returncode == 0
        (line,) = translate().stderr.splitlines()
        assert "needs an API key" in line
