import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from tests.serving.server.calling import TEXTS, triton_input


@pytest.fixture
def peer(server):
    with triton.InferenceServerClient(server.address) as connected:
        yield connected


def infer(server, **fields):
    with grpc.insecure_channel(server.address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        return stub.ModelInfer(service_pb2.ModelInferRequest(model_name="first", **fields))


def test_tritonclient_translates(peer, other_local):
    texts = [*TEXTS, "", "w3 é"]
    result = peer.infer("100", [triton_input(texts)], request_id="r7", priority=1, timeout=9)
    expected = other_local.translate(texts)
    assert [t.decode() for t in result.as_numpy("translation")] == [t.text for t in expected]
    assert result.as_numpy("score").tolist() == [t.score for t in expected]
    assert (result.get_response().id, result.get_response().model_name) == ("r7", "100")


def test_parameters_are_options_and_n_best_adds_an_axis(peer, local):
    options = {"beam": 4, "n_best": 3, "length_penalty": 0.5, "prefix": "w8"}
    result = peer.infer(
        "first",
        [triton_input([[text] for text in TEXTS])],
        outputs=[triton.InferRequestedOutput("score")],
        parameters=options,
    )
    expected = [[[h.score for h in t.hypotheses]] for t in local.translate(TEXTS, **options)]
    assert result.as_numpy("score").tolist() == expected
    assert result.as_numpy("translation") is None


def test_numbers_may_come_as_strings(peer, local):
    sent = {"beam": "3", "length_penalty": "0.25", "document": "false"}
    result = peer.infer("first", [triton_input(TEXTS)], parameters=sent)
    expected = local.translate(TEXTS, beam=3, length_penalty=0.25)
    assert result.as_numpy("score").tolist() == [t.score for t in expected]


def test_a_missing_hypothesis_is_padded(peer):
    result = peer.infer("first", [triton_input([""])], parameters={"n_best": 2})
    assert result.as_numpy("translation").tolist() == [[b"", b""]]
    assert result.as_numpy("score")[0, 1] == -np.inf


def test_typed_contents_get_typed_contents(server, local):
    contents = {"bytes_contents": [text.encode() for text in TEXTS]}
    tensor = {"name": "text", "datatype": "BYTES", "shape": [3], "contents": contents}
    texts, scores, _ = infer(server, inputs=[tensor]).outputs
    expected = local.translate(TEXTS)
    assert [text.decode() for text in texts.contents.bytes_contents] == [t.text for t in expected]
    assert list(scores.contents.fp64_contents) == [t.score for t in expected]


def test_health_and_metadata(peer):
    assert peer.is_server_live() and peer.is_server_ready() and peer.is_model_ready("first")
    assert not peer.is_model_ready("other")
    assert peer.get_server_metadata().name == "rnnserve"
    metadata = peer.get_model_metadata("first")
    assert [(t.name, t.datatype) for t in metadata.inputs] == [("text", "BYTES")]
    result = peer.infer("first", [triton_input(TEXTS)], model_version=metadata.versions[0])
    assert [t.name for t in result.get_response().outputs] == [t.name for t in metadata.outputs]
    with pytest.raises(InferenceServerException, match="NOT_FOUND"):
        peer.infer("first", [triton_input(TEXTS)], model_version="1")


ONE = b"\x02\0\0\0w3"


@pytest.mark.parametrize(
    ("tensor", "raw", "fields", "cause"),
    [
        ({"datatype": "FP32"}, ONE, {}, "BYTES"),
        ({"shape": [2]}, ONE, {}, "shape says 2"),
        ({}, ONE * 2, {}, "shape says 1"),
        ({}, b"\xff\xff\xff\xffw3", {}, "shape says 1"),
        ({"shape": [-1]}, ONE, {}, "real sizes"),
        ({"shape": [2**30, 2**30]}, ONE, {}, "max_sentences"),
        ({}, b"\x01\0\0\0\xe9", {}, "UTF-8"),
        ({}, ONE, {"parameters": {"baem": {"int64_param": 2}}}, "no option 'baem'"),
        ({}, ONE, {"parameters": {"beam": {"string_param": "2.5"}}}, "beam must be int"),
        ({}, ONE, {"parameters": {"document": {"string_param": "maybe"}}}, "document"),
        ({}, ONE, {"parameters": {"attention": {"bool_param": True}}}, "Use Translate"),
        ({}, ONE, {"outputs": [{"name": "logits"}]}, "only the outputs"),
    ],
)
def test_a_wrong_request_is_told_its_fault(server, tensor, raw, fields, cause):
    inputs = [{"name": "text", "datatype": "BYTES", "shape": [1]} | tensor]
    with pytest.raises(grpc.RpcError, match=cause) as caught:
        infer(server, inputs=inputs, raw_input_contents=[raw], **fields)
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
