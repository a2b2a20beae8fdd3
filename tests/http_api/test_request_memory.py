"""A request takes about ten times its size at most, whatever its shape, and gives that back."""

import json
import re

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from lockstep import _api, _updates
from tests.bench import memory
from tests.harness.daemon import TIMEOUT, wait_until
from tests.http_api.wire import COMPLETIONS, SGLANG, SHORT, TOKENS, request_for

SIZE = 16_000_000
MANIFEST_ENTRIES = 1 << 18


@pytest.fixture
def within_bounds(server, sanitized):
    """Runs a request, checks the daemon's memory around it, and returns its outcome."""
    pid = server.process.pid

    def run(request, size=SIZE, times=10):
        memory.peak(pid)  # The peak starts again from here.
        before = memory.resident(pid)
        outcome = request()
        if not sanitized:
            assert memory.peak(pid) - before < times * size
            wait_until(lambda: memory.resident(pid) - before < 3 * SIZE)
        return outcome

    return run


def filled(start, unit, end, size=SIZE):
    return start + unit * ((size - len(start) - len(end)) // len(unit)) + end


def many_keys(start, end):
    return start + b"".join(b'"%x":0,' % key for key in range(SIZE // 11)) + end


BODIES = {
    "nested": (COMPLETIONS, (b'{"prompt":[', b"[" * 60 + b"]" * 60 + b",", b"1]}"), "4096 prompts"),
    "objects": (COMPLETIONS, (b'{"prompt":"a","logit_bias":[', b"{},", b"{}]}"), "logit_bias"),
    "strings": (COMPLETIONS, (b'{"prompt":"a","stop":[', b'"",', b'""]}'), "stop"),
    "repeated keys": (COMPLETIONS, (b"{", b'"a":0,', b'"a":0}'), "1024 fields"),
    "one prompt": (COMPLETIONS, (b'{"prompt":[', b"1,", b"1]}"), "max_model_len"),
    "token ids": (TOKENS, (b'{"token_ids":[', b"1,", b"1]}"), "max_model_len"),
    "stop ids": (
        SGLANG,
        (b'{"text":"a","sampling_params":{"stop_token_ids":[', b"1,", b"1]}}"),
        "4096",
    ),
    "biases": (COMPLETIONS, (b'{"prompt":"a","logit_bias":{', b'"1":1,', b'"1":2}}'), "two values"),
    "text": (SGLANG, (b'{"text":"', b"abcdefg\\n", b'"}'), "max_model_len"),
    "name": (SGLANG, (b'{"text":"a","rid":"', b"a", b'"}'), "1024"),
    "blank lines": (SGLANG, (b"{", b"\n", b"x"), "unexpected 'x'"),
    "open string": (SGLANG, (b'{"text":"', b"a", b""), "closing quote"),
    "shapes": (
        "/update_weights",
        (b'{"update_info":{"names":[],"dtype_names":[],"shapes":[', b"[],", b"[]]}}"),
        "262144 entries",
    ),
}


@pytest.mark.parametrize("shape", BODIES)
def test_a_body_past_a_limit_is_refused_in_little_memory(server, within_bounds, shape):
    path, parts, words = BODIES[shape]
    reply = within_bounds(lambda: server.send("POST", path, data=filled(*parts)))
    assert (reply.status_code, words in reply.text) == (400, True), reply.text


def test_a_field_that_is_ignored_costs_only_its_text(server, within_bounds):
    start = json.dumps(request_for(SGLANG, **SHORT))[:-1].encode() + b',"custom_labels":{'
    within_bounds(lambda: server.ok("POST", SGLANG, data=many_keys(start, b'"":0}}')))


def test_the_longest_list_of_token_ids_is_read(server, tokenizer, within_bounds):
    token = tokenizer.token_to_id("!")
    body = filled(b'{"tokens":[', b"%d," % token, b"%d]}" % token)
    reply = within_bounds(lambda: server.ok("POST", "/detokenize", data=body))
    assert reply.json()["prompt"] == "!" * (body.count(b",") + 1)


@pytest.mark.parametrize("unit", [b"ab ", b"abc", b" "], ids=["words", "one word", "spaces"])
def test_a_long_text_is_tokenized(server, within_bounds, unit):
    """Each byte is a token, so that the reply is four times the request, and takes 3 times that."""
    body = filled(b'{"prompt":"', unit, b'"}', size=SIZE // 4)
    reply = within_bounds(lambda: server.ok("POST", "/tokenize", data=body), len(body), times=14)
    assert reply.json()["count"] == len(reply.json()["tokens"]) == len(body) - 13


def field(number, payload):
    """A length-delimited field, in protobuf's encoding."""
    return _updates._field(number, len(payload)) + payload


def send_bytes(server, method, *messages, **options):
    """The code and the message of a call of any kind, which on the wire is a stream both ways."""
    call = server.channel.stream_stream(f"/{method}")(iter(messages), timeout=TIMEOUT, **options)
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code(), error.details()
    return grpc.StatusCode.OK, ""


def repeated(unit):
    return filled(b"", unit, b"")


UPDATE, GENERATE = "lockstep.v1.Control/UpdateWeights", "lockstep.v1.Inference/Generate"
SAMPLING = 4
MESSAGES = {
    "tensors": (UPDATE, lambda: field(1, repeated(field(3, b""))), "tensors has over 262144"),
    "buffers": (UPDATE, lambda: field(1, repeated(field(4, b""))), "buffers has over 262144"),
    "shape": (UPDATE, lambda: field(1, field(3, field(3, repeated(b"\1")))), "shape has over"),
    "stop": (GENERATE, lambda: field(SAMPLING, repeated(field(10, b""))), "stop has over"),
    "prompt": (GENERATE, lambda: field(3, repeated(b"\1")), "max_model_len"),
    "score": ("lockstep.v1.Inference/Score", lambda: field(1, repeated(b"\1")), "max_model_len"),
    "unknown": ("grpc.health.v1.Health/Check", lambda: repeated(field(15, b"")), "does not have"),
    "mistyped": ("lockstep.v1.Control/Sleep", lambda: repeated(field(1, b"")), "does not have"),
    "groups": (GENERATE, lambda: b"\x7b" + repeated(field(1, b"")) + b"\x7c", "is not a"),
}


@pytest.mark.parametrize("shape", MESSAGES)
def test_a_message_past_a_limit_is_refused_in_little_memory(server, within_bounds, shape):
    method, make, words = MESSAGES[shape]
    code, message = within_bounds(lambda: send_bytes(server, method, make()))
    assert (code, words in message) == (grpc.StatusCode.INVALID_ARGUMENT, True), message


@pytest.mark.parametrize(("count", "dots"), [(MANIFEST_ENTRIES, 0), (10_000, 1400)])
def test_the_longest_manifests_are_read(server, within_bounds, count, dots):
    """No name is the model's, and no two fold into one entry of the refusal."""
    names = (f"x{i:040x}" + "." * dots for i in range(count))
    tensors = [{"name": name, "dtype": "BF16", "shape": [8, 8]} for name in names]
    request = _api.message("UpdateWeightsRequest", manifest={"tensors": tensors, "partial": True})
    code, message = within_bounds(
        lambda: send_bytes(server, UPDATE, request.SerializeToString()), times=13
    )
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert message.count("x0") + int(re.findall(r"and (\d+) more", message)[0]) == count


def test_a_compressed_message_is_not_inflated(server, within_bounds):
    data = field(2, bytes(20 * SIZE))
    code, message = within_bounds(
        lambda: send_bytes(server, GENERATE, data, compression=grpc.Compression.Gzip)
    )
    assert (code, "gzip" in message) == (grpc.StatusCode.UNIMPLEMENTED, True), message


def test_the_objects_of_a_batch_share_a_limit(server, within_bounds):
    """It comes last, because the free chunks that it leaves raise the peak of a later request."""
    fields = {f"{key:x}": 0 for key in range(450)}
    body = {"input_ids": [[1]] * 4096, "sampling_params": [fields] * 4096}
    data = json.dumps(body, separators=",:")
    assert "262144 fields" in within_bounds(lambda: server.send("POST", SGLANG, data=data)).text


def test_every_method_says_why_it_refuses_bytes_that_are_no_message(server):
    pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(server.channel))
    for service in ("lockstep.v1.Inference", "lockstep.v1.Control", "grpc.health.v1.Health"):
        for method in pool.FindServiceByName(service).methods:
            for junk in (b"\xff\xff\xff", b"\x0a\xff\x7f" + bytes(5000)):
                code, message = send_bytes(server, f"{service}/{method.name}", junk)
                assert code == grpc.StatusCode.INVALID_ARGUMENT, method.name
                assert f"not a {method.input_type.full_name}" in message
            code, message = send_bytes(server, f"{service}/{method.name}")
            assert (code, "message" in message) == (grpc.StatusCode.INVALID_ARGUMENT, True)
    assert "UTF-8" in send_bytes(server, GENERATE, field(2, b"\xff"))[1]
