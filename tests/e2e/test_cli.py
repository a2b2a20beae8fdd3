import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from tests.e2e.checkpoints import bits
from tests.harness.daemon import BIN, SERVICE, clean_environment

pytestmark = pytest.mark.quick


def lockstep(address, *arguments, status=0):
    command = [BIN / "lockstep", *arguments, "--server", address]
    run = subprocess.run(
        command, capture_output=True, text=True, env=clean_environment(), timeout=300
    )
    assert run.returncode == status, run.stderr
    return run


def test_generate_streams_text(text_daemon):
    flags = ["--temperature=0", "--max-tokens=6"]
    run = lockstep(text_daemon.address, "generate", "The capital of France is", *flags)
    assert "Paris" in run.stdout


def test_generate_prints_ids_without_a_tokenizer(daemon):
    run = lockstep(daemon.address, "generate", "--token-ids=[1, 2]", "--seed=010", "--max-tokens=5")
    expected = daemon.sample([1, 2], seed=10, max_tokens=5).token_ids
    assert run.stdout.split() == [str(token) for token in expected]


def test_json_logprobs_parse_back_to_the_same_bits(daemon):
    flags = ["--token-ids=1,2", "--seed=4", "--max-tokens=200", "--ignore-eos", "-n", "2"]
    sample, _ = json.loads(lockstep(daemon.address, "generate", "--json", *flags).stdout)[
        "completions"
    ]
    expected = daemon.sample([1, 2], seed=4, max_tokens=200, ignore_eos=True)
    assert bits(sample["logprobs"]) == bits(expected.logprobs)

    tokens = ",".join(map(str, [1, 2, *sample["token_ids"]]))
    scored = json.loads(lockstep(daemon.address, "--json", "score", "--token-ids", tokens).stdout)
    assert bits(scored["logprobs"][1:]) == bits(expected.logprobs)


def test_score_shows_each_token(text_daemon):
    lines = lockstep(text_daemon.address, "score", "one\ntwo").stdout.splitlines()
    assert [line.split()[-1] for line in lines[:-1]] == ['"one"', '"\\n"', '"two"']
    assert "perplexity" in lines[-1]


def test_info_shows_the_precision(daemon):
    lines = [line.split() for line in lockstep(daemon.address, "info").stdout.splitlines()]
    assert ["moe_gate_fp32", "on"] in lines
    info = json.loads(lockstep(daemon.address, "info", "--json").stdout)
    assert ["numerics_fingerprint", info["numerics_fingerprint"]] in lines
    assert json.loads(info["numerics"])["moe_gate_fp32"]
    assert (info["arithmetic"], info["precision"]["lm_head_fp32"]) == ("fma", False)


def test_verify_finds_nothing_on_the_pretrained_model(text_daemon):
    run = lockstep(text_daemon.address, "verify", "--max-tokens=8", "--temperature=0.7")
    assert "0 of 128 log-probs differ" in run.stdout


def test_verify_notices_one_wrong_bit(daemon):
    score_reply = type(daemon.score([1]))

    class Proxy(grpc.GenericRpcHandler):
        def service(self, details):
            def forward(request, _):
                reply = daemon.channel.unary_unary(details.method)(request)
                if details.method != f"/{SERVICE}/Score":
                    return reply
                scored = score_reply.FromString(reply)
                scored.logprobs[-1] = np.nextafter(np.float32(scored.logprobs[-1]), np.float32(0))
                return scored.SerializeToString()

            return grpc.unary_unary_rpc_method_handler(forward)

    proxy = grpc.server(ThreadPoolExecutor(4), [Proxy()])
    port = proxy.add_insecure_port("127.0.0.1:0")
    proxy.start()
    try:
        tally = json.loads(lockstep(f"127.0.0.1:{port}", "verify", "--json", status=1).stdout)
    finally:
        proxy.stop(None)
    assert (tally["differing_logprobs"], tally["logprobs"]) == (16, 512)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["generate"], 2, "text or --token-ids"),
        (["generate", "--token-ids=1,x"], 2, '"x"'),
        (["generate", "--token-ids=1", "--seed=-1"], 2, "--seed"),
        (["generate", "--token-ids=1", "--top-p=2"], 1, "sampling.top_p is 2"),
        (["score", "text"], 1, "no tokenizer"),
    ],
)
def test_mistakes_get_one_line(daemon, arguments, status, message):
    [line] = lockstep(daemon.address, *arguments, status=status).stderr.splitlines()
    assert message in line


def test_an_absent_daemon_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert f"no lockstepd is serving at {address}" in lockstep(address, "info", status=1).stderr


@pytest.mark.parametrize("grouping", [[], ["--use-n"]])
def test_bench_counts_what_it_asked_for(daemon, grouping):
    shape = ["--groups=3", "-n4", "--prompt-tokens=20", "--output-tokens=9", "--concurrency=5"]

    def bench(*flags):
        run = lockstep(daemon.address, "bench", "--json", *shape, *grouping, *flags)
        return json.loads(run.stdout)

    even = bench("--spread=0")
    assert (even["samples"], even["prompt_tokens"], even["output_tokens"]) == (12, 60, 108)
    for latency in ("first_token_ms", "between_tokens_ms", "whole_sample_ms"):
        assert list(even[latency]) == ["p50", "p90", "p99", "max"]
        assert list(even[latency].values()) == sorted(even[latency].values())
    assert 108 != bench("--seed=1")["output_tokens"] == bench("--seed=1")["output_tokens"]
