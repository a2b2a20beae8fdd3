"""`lockstep bench` with prompts from a file, and on a daemon that speculates."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from tests.e2e.test_cli import lockstep
from tests.harness.daemon import SERVICE, Daemon
from tests.http_api.repeating_model import ALWAYS_DRAFT, write

pytestmark = pytest.mark.quick

SHAPE = "--groups=3", "-n2", "--output-tokens=30", "--seed=1"
COUNTS = "drafts", "draft_tokens", "accepted_tokens"


@pytest.fixture(scope="module")
def drafting(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("bench"))
    with Daemon(folder, ALWAYS_DRAFT, "--threads=1", "--max-model-len=512") as daemon:
        yield daemon


def bench(daemon, *flags):
    return json.loads(lockstep(daemon.address, "bench", "--json", *SHAPE, *flags).stdout)


def counted(daemon):
    daemon.wait_until_idle()
    return np.array([daemon.metric(f"spec_decode_num_{name}_total") for name in COUNTS])


@contextlib.contextmanager
def proxy(daemon, edit=lambda request, message: None):
    """Gives an address and a list of the streams' requests. `edit` may change each message."""
    requests = []

    def stream(encoded, _):
        requests.append(request := daemon.parse("GenerateStream", encoded))
        fields = {field.name: value for field, value in request.ListFields()}
        for message in daemon.start("GenerateStream", **fields):
            edit(request, message)
            yield message.SerializeToString()

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            if details.method == f"/{SERVICE}/GenerateStream":
                return grpc.unary_stream_rpc_method_handler(stream)
            forward = daemon.channel.unary_unary(details.method)
            return grpc.unary_unary_rpc_method_handler(lambda request, _: forward(request))

    server = grpc.server(ThreadPoolExecutor(8), [Handler()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}", requests
    finally:
        server.stop(None)


def sent(daemon, *flags):
    with proxy(daemon) as (address, requests):
        lockstep(address, "bench", *SHAPE, "--use-n", "--concurrency=1", *flags)
    return requests


def test_acceptance_is_reported_only_by_a_daemon_that_speculates(drafting, daemon):
    assert "speculation" not in bench(daemon)
    before = counted(drafting)
    reported = bench(drafting)["speculation"]
    drafts, tokens, accepted = counted(drafting) - before
    assert 0 < accepted < tokens
    assert [reported[name] for name in COUNTS] == [drafts, tokens, accepted]
    assert reported["acceptance_rate"] == pytest.approx(accepted / tokens, abs=1e-6)
    assert reported["mean_acceptance_length"] == pytest.approx(1 + accepted / drafts, abs=1e-6)
    text = lockstep(drafting.address, "bench", *SHAPE).stdout
    assert re.search(r"^[1-9]\d* of \d+ draft tokens accepted", text, re.M)


def test_a_comparison_sends_the_same_requests_a_b_b_a_after_caching_their_prompts(drafting):
    with proxy(drafting) as (address, requests):
        flags = "--compare-speculation", "--rounds=2", "--use-n", "--concurrency=1"
        # It has no --seed, so all runs must share the one that it draws.
        run = lockstep(address, "bench", "--json", *SHAPE[:-1], "--prompt-tokens=40", *flags)
    warm_up, *runs = (requests[first : first + 3] for first in range(0, len(requests), 3))
    assert [each.sampling.max_tokens for each in warm_up] == [1] * 3
    assert [each.prompt_token_ids for each in warm_up] == [r.prompt_token_ids for r in runs[0]]
    assert [{each.speculate for each in r} for r in runs] == [{False}, {True}, {True}, {False}] * 2
    for each in requests:
        each.ClearField("speculate")
    assert all(each == runs[0] for each in runs)

    report = json.loads(run.stdout)
    without, with_ = report["without"], report["with"]
    assert without["cached_tokens"] == with_["cached_tokens"] >= 3 * 32
    assert (without["runs"], with_["runs"], report["samples"]) == (4, 4, 6)
    ratio = without["median_seconds"] / with_["median_seconds"]
    assert report["speedup"] == pytest.approx(ratio, rel=0.01)


def one_bit_off(sample):
    sample.logprobs[-1] = np.nextafter(np.float32(sample.logprobs[-1]), np.float32(-np.inf))


def other_token(sample):
    sample.token_ids[-1] ^= 1


def cut_short(sample):
    del sample.token_ids[-1], sample.logprobs[-1]


@pytest.mark.parametrize("spoil", [one_bit_off, other_token, cut_short])
def test_a_comparison_fails_at_the_least_difference(drafting, spoil):
    def edit(request, message):
        for sample in message.completions:
            if request.speculate and sample.index == 1 and sample.finish_reason:
                spoil(sample)

    with proxy(drafting, edit) as (address, _):
        flags = "--compare-speculation", "--use-n", "--spread=0"
        run = lockstep(address, "bench", *SHAPE, *flags, status=1)
    assert "sample 1 differs at output token 29: run 2, with speculation, has" in run.stderr
    assert not run.stdout


def test_a_comparison_needs_a_daemon_that_speculates(daemon):
    run = lockstep(daemon.address, "bench", "--compare-speculation", status=1)
    assert "started with --speculative-config" in run.stderr


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.txt", " één\ntwo\n"),
        ("windows.txt", "\ufeff één\r\n\r\ntwo"),
        ("clean.jsonl", '{"prompt": " één"}\n{"id": 2, "prompt": "two"}\n'),
        ("windows.JSONL", '\ufeff{"prompt": " \\u00e9én"}\r\n \r\n{"prompt": "two"}'),
    ],
)
def test_groups_take_a_files_prompts_in_turn_however_it_was_saved(
    drafting, tmp_path, name, content
):
    (tmp_path / name).write_bytes(content.encode())
    requests = sent(drafting, f"--prompts={tmp_path / name}")
    expected = [drafting.call("Tokenize", text=text).token_ids for text in (" één", "two", " één")]
    assert [each.prompt_token_ids for each in requests] == expected
    assert not any(each.sampling.ignore_eos for each in requests)
    assert bench(drafting, f"--prompts={tmp_path / name}")["prompt_tokens"] == 6 + 3 + 6


def test_messages_and_texts_with_chat_go_through_the_template(drafting, tmp_path):
    messages = [{"role": "user", "content": "one\ntwo"}]
    lines = {"messages": messages}, {"prompt": messages}, {"prompt": "one\ntwo"}
    (file := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, lines)))
    expected = drafting.call("Tokenize", chat={"messages": json.dumps(messages)}).token_ids
    requests = sent(drafting, f"--prompts={file}", "--chat", "--ignore-eos")
    assert [each.prompt_token_ids for each in requests] == [expected] * 3
    assert all(each.sampling.ignore_eos for each in requests)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.txt", None, ": No such file"),
        ("blank.txt", b"\xef\xbb\xbf\r\n", " holds no prompt"),
        ("wide.txt", "one".encode("utf-16"), ", line 1: it is not UTF-8"),
        ("long.txt", b"one\n\n" + b"x" * 512, ", line 3: the prompt has 512 tokens"),
        ("cut.jsonl", b'{"prompt": "one"}\n{"prompt": "tw', ", line 2: "),
        ("other.jsonl", b'{"text": "one"}', ', line 1: expected an object whose "prompt"'),
        ("list.jsonl", b'["prompt"]', ', line 1: expected an object whose "prompt"'),
        ("empty.jsonl", b'{"prompt": ""}', ", line 1: the prompt is empty"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_file_is_named_with_its_line(drafting, tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    run = lockstep(drafting.address, "bench", f"--prompts={tmp_path / name}", status=1)
    assert f"{name}{message}" in run.stderr
