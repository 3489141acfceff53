"""Starting, draining and dying."""

import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import click
import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rnnserve import Client, EngineError, InputError, UnavailableError
from rnnserve.cli.serve import serve
from tests.serving.live_server import eventually, running_server
from tests.serving.server.calling import TEXTS, failed_start, health, http
from tests.serving.steered_server import ENDLESS, slowed, steered_server


def port_of(address):
    return int(address.rpartition(":")[2])


def test_with_no_flags_it_serves_the_demo_on_one_loopback_port(demo):
    with running_server(None, env={"RNNSERVE_HTTP_PORT": ""}) as server:
        sockets = psutil.Process(server.process.pid).net_connections()
        (listening,) = (s.laddr for s in sockets if s.status == psutil.CONN_LISTEN)
        assert listening.ip.endswith("127.0.0.1")
        assert listening.port == port_of(server.address)
        with Client(server.address, model="demo") as client:
            assert "merci" in client.translate(["Thank you very much."])[0].text.lower()
        server.process.send_signal(signal.SIGINT)
        assert server.exit_status() == 0


@pytest.mark.parametrize(
    ("flag", "host"),
    [("--port", "127.0.0.1"), ("--port", "localhost"), ("--http-port", "127.0.0.1")],
)
def test_a_second_server_on_a_port_fails_and_names_it(server, tiny, flag, host):
    port = port_of(server.address)
    assert f"port {port} is in use" in failed_start(tiny, flag, port, "--host", host)


def test_grpc_does_not_share_its_port(server):
    with socket.socket() as second:
        second.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        with pytest.raises(OSError, match="in use"):
            second.bind(("127.0.0.1", port_of(server.address)))


def test_a_missing_bundle_stops_the_start(tiny, tmp_path):
    assert "no bundle at" in failed_start(tiny, "--model", f"second={tmp_path / 'absent'}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "a"], "NAME=BUNDLE"),
        (["--model", "a b=c"], "NAME=BUNDLE"),
        (["--model", "a=b", "--model", "a=c"], "two models"),
        (["--port", "65536"], "range"),
        (["--port", "7", "--http-port", "7"], "differ"),
        (["--max-queue", "0"], "max_queue"),
        (["--drain-delay", "nan"], "not a number"),
        (["--tls-cert", __file__], "--tls-key"),
        (["--tls-client-ca", __file__], "needs TLS"),
        (["--http-options", "beam=2"], "JSON object"),
        (["--http-options", '{"beam": 0}'], "beam"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_a_wrong_flag_is_named(flags, cause):
    with pytest.raises((InputError, click.UsageError), match=cause):
        serve.main(["bundle", *flags], standalone_mode=False)


def test_every_flag_has_a_variable():
    for parameter in serve.params:
        assert parameter.envvar == f"RNNSERVE_{parameter.name.upper()}"


def test_variables_configure_it_and_kubernetes_links_are_ignored(tiny, other_tiny):
    env = {
        "RNNSERVE_BUNDLE": tiny,
        "RNNSERVE_MODEL": f"b={other_tiny}, c={tiny}",
        "RNNSERVE_MAX_BEAM": 7,
        "RNNSERVE_MAX_QUEUE": 8,
        "RNNSERVE_HEALTH_PORT": "tcp://127.0.0.1:50051",
    }
    with (
        running_server(None, "--max-queue", 9, env=env) as server,
        Client(server.address) as client,
    ):
        models = client.info().models
    assert [model.name for model in models] == [tiny.name, "b", "c"]
    assert (models[0].limits.max_beam, models[0].limits.max_queue) == (7, 9)
    assert server.health_address is None


def test_sigterm_turns_health_off_finishes_every_call_and_exits_0(tiny, tmp_path, local):
    expected = local.translate(["w3"], **ENDLESS)[0].text
    with (
        steered_server(tiny, tmp_path, "--drain-timeout", 600) as server,
        Client(server.address, retries=0) as client,
        grpc.insecure_channel(server.address) as channel,
        ThreadPoolExecutor() as pool,
    ):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        with slowed(server):
            unary = pool.submit(client.translate, ["w3"], **ENDLESS)
            stream = pool.submit("".join, client.stream("w3", **ENDLESS))
            web = pool.submit(
                http, server, "/translator/translate", [{"src": "w3", "options": ENDLESS}]
            )
            eventually(lambda: server.metric("rnnserve_slots_in_use") == 3)
            server.process.terminate()
            assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
            assert health(server.address) == "NOT_SERVING"
            assert health(server.address, "liveness") == "SERVING"
            assert (http(server, "/readyz")[0], http(server, "/livez")[0]) == (503, 200)
        assert unary.result()[0].text == stream.result() == web.result()[1][0][0]["tgt"] == expected
        assert server.exit_status() == 0  # though the watch was never closed
        assert [event["event"] for event in server.events()][-2:] == ["draining", "stopped"]
        assert len(server.events()) == len(server.lines)


def test_it_takes_calls_during_the_drain_delay_and_a_second_ctrl_c_ends_that(tiny):
    with running_server(tiny, "--drain-delay", 600) as server, Client(server.address) as client:
        server.process.send_signal(signal.SIGINT)
        server.wait_for("draining")
        assert health(server.address) == "NOT_SERVING"
        assert len(client.translate(TEXTS)) == 3
        server.process.send_signal(signal.SIGINT)
        assert server.exit_status() == 0


def test_the_drain_timeout_cuts_calls_off(tiny, tmp_path):
    with (
        steered_server(tiny, tmp_path, "--drain-timeout", 0.2) as server,
        Client(server.address, retries=0) as client,
        ThreadPoolExecutor() as pool,
        slowed(server),
    ):
        call = pool.submit(client.translate, ["w3"], **ENDLESS)
        web = pool.submit(
            http, server, "/translator/translate", [{"src": "w3", "options": ENDLESS}]
        )
        eventually(lambda: server.metric("rnnserve_slots_in_use") == 2)
        server.process.terminate()
        assert server.exit_status() == 0
        assert call.exception().status == "UNAVAILABLE"
        assert isinstance(web.exception(), OSError) or web.result()[0] == 503
        assert [event for event in server.events() if event["level"] != "info"] == []


def test_when_the_engine_dies_health_says_so_and_the_process_fails(tiny, tmp_path):
    with (
        steered_server(tiny, tmp_path) as server,
        Client(server.address, retries=0) as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        request = health_pb2.HealthCheckRequest(service="liveness")
        watch = health_pb2_grpc.HealthStub(channel).Watch(request)
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        (server.controls / "broken").touch()
        with pytest.raises(UnavailableError) as caught:  # which a client would take elsewhere
            for _ in range(100):
                with pytest.raises(EngineError):
                    client.translate(["w3"])
        assert caught.value.status == "UNAVAILABLE"
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert server.exit_status() == 1
        assert re.match("error: .*died.*fell off the bus", server.lines[-1])
