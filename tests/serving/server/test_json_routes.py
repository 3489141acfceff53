"""Our own JSON routes, LibreTranslate's, and calls from other origins."""

import dataclasses
import urllib.error
import urllib.request

import pytest
import tritonclient.grpc as triton
from google.protobuf import json_format
from libretranslatepy import LibreTranslateAPI

from rnnserve import Client, Options
from rnnserve.rpc import wire
from rnnserve.v1 import translator_pb2 as pb
from tests.serving.live_server import opener, running_server
from tests.serving.server.calling import TEXTS, failed_start, http, triton_input, untimed

KEY, ORIGIN = "a-key-for-these-tests", "https://app.example"
BEARER = {"Authorization": f"Bearer {KEY}"}
CATS = {"q": "I like cats.", "source": "en", "target": "fr", "api_key": KEY}


@pytest.fixture(scope="module")
def libre(demo, tiny):
    models = ["--model", f"demo={demo}", "--model", f"tiny={tiny}", "--model", f"plain={tiny}"]
    flags = ["--languages", "tiny=de:pt-BR", "--cors-origin", f"{ORIGIN}:443/"]
    with running_server(None, *models, *flags, env={"RNNSERVE_API_KEYS": KEY}) as server:
        yield server


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beam": 3, "nBest": 2, "max_length": 9, "alignments": True, "attention": True},
        {"temperature": 0.7, "top_k": 5, "seed": str(2**64 - 1), "prefix": "w5"},
        {"markup": "html", "document": True, "noRepeatNgram": 2, "lengthPenalty": 0},
    ],
)
def test_the_json_is_the_grpc_request_and_reply(server, options):
    status, body = http(
        server, "/v1/translate", {"texts": TEXTS, "options": options, "model": "100"}
    )
    reply = json_format.ParseDict(body, pb.TranslateResponse())
    with Client(server.address, model="100") as client:
        expected = client.translate(
            TEXTS, wire.read_options(json_format.ParseDict(options, pb.Options()))
        )
        assert (status, reply.model_version) == (200, client.info().models[1].version)
    assert untimed(map(wire.read_translation, reply.translations)) == untimed(expected)


def test_the_message_has_every_option():
    assert set(pb.Options.DESCRIPTOR.fields_by_name) == {
        f.name for f in dataclasses.fields(Options)
    }


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "JSON object"),
        ({"text": "w3"}, 400, "unknown field `text`"),
        ({"texts": "w3"}, 400, "Expected `array"),
        ({"texts": ["w3"], "options": {"bean": 2}}, 400, "bean"),
        ({"texts": ["w3"], "options": {"beam": 1.5}}, 400, "beam"),
        ({"texts": ["w3"], "options": {"beam": [[]]}}, 400, "beam"),
        ({"texts": ["w3"], "options": {"temperature": 10**400}}, 400, "the"),
        ({"texts": ["w3"], "options": {"temperature": "NaN"}}, 400, "temperature"),
        ({"texts": ["w3"], "options": {"markup": "rtf"}}, 400, "placeholders or html"),
        ({"texts": ["\ud800"]}, 400, "lone surrogate"),
        ({"texts": ["w3"], "model": "other"}, 404, "first, 100"),
    ],
    ids=range(11),
)
def test_a_wrong_request_is_told_its_fault(server, body, status, cause):
    code, reply = http(server, "/v1/translate", body)
    assert code == status and cause in reply["error"]


def test_the_stock_client_translates(libre, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    stock = LibreTranslateAPI(f"http://{libre.http_address}", KEY)
    assert (
        stock.translate("I have %d cats.\nI like cats.", "en", "fr")
        == "J'ai %d chats.\nJ'aime les chats."
    )
    assert stock.languages() == [
        {"code": "en", "name": "English", "targets": ["fr"]},
        {"code": "fr", "name": "French", "targets": []},
        {"code": "de", "name": "German", "targets": ["pt-BR"]},
        {"code": "pt-BR", "name": "Portuguese", "targets": []},
    ]


def test_lists_html_alternatives_and_auto(libre):
    asked = {
        "q": ["I like <b>black</b> cats.", ""],
        "format": "html",
        "source": "auto",
        "alternatives": 2,
    }
    _, reply = http(libre, "/translate", CATS | asked)
    assert reply["translatedText"] == ["J'aime les chats <b>noirs</b>.", ""]
    assert [each["language"] for each in reply["detectedLanguage"]] == ["en", "en"]
    assert list(map(len, reply["alternatives"])) == [2, 0]


def test_the_languages_choose_the_model(libre, local):
    _, reply = http(libre, "/translate", CATS | {"q": "w3 w4", "source": "de-AT", "target": "pt"})
    assert reply == {"translatedText": local.translate(["w3 w4"])[0].text}


def test_a_multipart_form_and_a_query_string(libre):
    part = '--x\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'
    body = "".join(part.format(*field) for field in CATS.items()) + "--x--\r\n"
    kind = {"Content-Type": "multipart/form-data; boundary=x"}
    expected = (200, {"translatedText": "J'aime les chats."})
    assert http(libre, "/translate", body.encode(), kind) == expected
    assert http(libre, "/translate?q=I+like+cats.&source=en&target=fr", b"", BEARER) == expected


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (CATS | {"api_key": None}, 401, "needs an API key"),
        (CATS | {"api_key": "wrong"}, 401, "does not accept"),
        (CATS | {"target": "es"}, 400, "This server has en to fr, de to pt-BR"),
        (CATS | {"format": "pdf"}, 400, "format"),
        (CATS | {"alternatives": 99}, 400, "limit of 32"),
        (b"source=en&target=fr", 400, "missing required field `q`"),
        (b"q=caf%E9&source=en&target=fr", 400, "UTF-8"),
    ],
    ids=range(7),
)
def test_libretranslates_callers_are_told_their_fault(libre, body, status, cause):
    code, reply = http(libre, "/translate", body)
    assert code == status and cause in reply["error"]


def test_only_the_page_and_the_languages_need_no_key(libre):
    statuses = {path: http(libre, path)[0] for path in ("/", "/languages", "/v1/info")}
    assert statuses == {"/": 200, "/languages": 200, "/v1/info": 401}
    assert http(libre, "/v1/translate", {"texts": ["Hi."]})[0] == 401


def allowed_origin(server, method, origin):
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    request = urllib.request.Request(
        f"http://{server.http_address}/v1/translate", None, headers, method=method
    )
    try:
        reply = opener().open(request)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.headers["Access-Control-Allow-Origin"]


@pytest.mark.parametrize("method", ["OPTIONS", "POST"])
def test_only_the_named_origin_may_read_replies(libre, server, method):
    assert allowed_origin(libre, method, ORIGIN) == ORIGIN
    assert allowed_origin(libre, method, "https://other.example") is None
    assert allowed_origin(server, method, ORIGIN) is None


def test_markup_reaches_the_other_protocols(server, local):
    text = "w3 <b>w4</b> %s"
    expected = local.translate([text], markup="html")[0].text
    _, ((entry,),) = http(
        server, "/translator/translate", [{"src": text, "options": {"markup": "html"}}]
    )
    with triton.InferenceServerClient(server.address) as client:
        reply = client.infer("first", [triton_input([text])], parameters={"markup": "html"})
    assert entry["tgt"] == reply.as_numpy("translation").flat[0].decode() == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--cors-origin", "app.example", "--http-port", 0], "such as https://example.com"),
        (["--cors-origin", "*"], "Give --http-port"),
        (["--languages", "german"], "de:en"),
        (["--languages", "other=de:en"], "There are: bundle"),
        (["--url-root", "/{x}"], "/translator"),
    ],
)
def test_a_wrong_flag_is_named(tiny, flags, cause):
    assert cause in failed_start(tiny, *flags)
