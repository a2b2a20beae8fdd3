"""Health, metrics, draining and limits."""

import collections
import contextlib
import os
import socket
import subprocess

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.e2e.calls import ENDLESS, LONG, PROMPT, join, refusal
from tests.e2e.checkpoints import edit_config, random_tokens
from tests.harness.daemon import (
    BIN,
    TIMEOUT,
    Daemon,
    clean_environment,
    free_ports,
    http_get,
    wait_until,
)

Health = health_pb2.HealthCheckResponse


def test_health_is_not_serving_until_the_model_has_loaded(checkpoint):
    # A full pipe holds the daemon at its first log line, which follows the opening of its ports.
    log, full = os.pipe()
    os.set_blocking(full, False)
    filling = os.write(full, bytes(1 << 22))
    os.set_blocking(full, True)
    port, http_port = free_ports(2)
    flags = [f"--model={checkpoint('llama')}", f"--port={port}", f"--http-port={http_port}"]
    process = subprocess.Popen([BIN / "lockstepd", *flags], stderr=full, env=clean_environment())

    def http_health():
        with contextlib.suppress(OSError):
            return http_get(f"http://127.0.0.1:{http_port}/health")

    try:
        wait_until(http_health)
        assert http_health() == (503, "NOT_SERVING: loading\n")
        channel = grpc.insecure_channel(f"127.0.0.1:{port}")
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), TIMEOUT)
        assert next(watch).status == Health.NOT_SERVING
        early = channel.unary_unary("/lockstep.v1.Inference/Generate").future(b"")
        assert refusal(early) == (grpc.StatusCode.UNAVAILABLE, "the model is still loading")
        os.read(log, filling)
        assert next(watch).status == Health.SERVING
        assert http_health() == (200, "SERVING\n")
    finally:
        process.kill()
        process.wait()
        os.close(log)
        os.close(full)


def test_sigterm_lets_requests_finish_and_refuses_new_ones(checkpoint):
    with Daemon(checkpoint("llama"), f"--drain-seconds={TIMEOUT}") as daemon:
        endless = daemon.start("GenerateStream", prompt_token_ids=PROMPT, sampling=ENDLESS)
        next(endless)
        queued = daemon.start("Generate", prompt_token_ids=PROMPT, sampling=LONG)
        wait_until(lambda: daemon.metric("num_requests_waiting") > ENDLESS["n"] - 256)
        daemon.process.terminate()
        wait_until(lambda: daemon.get("/health") == (503, "NOT_SERVING: draining\n"))
        check = health_pb2_grpc.HealthStub(daemon.channel).Check(health_pb2.HealthCheckRequest())
        assert check.status == Health.NOT_SERVING
        late = daemon.start("Generate", prompt_token_ids=PROMPT)
        assert refusal(late) == (grpc.StatusCode.UNAVAILABLE, "the server is shutting down")

        endless.cancel()
        assert queued.result().completions[0].finish_reason == "length"
        assert daemon.process.wait(TIMEOUT) == 0


@pytest.mark.parametrize(("seconds", "signals"), [(1, 1), (10**6, 2)])
def test_the_end_of_a_drain_returns_partial_outputs(checkpoint, seconds, signals):
    with Daemon(checkpoint("llama"), f"--drain-seconds={seconds}") as daemon:
        call = daemon.start("Generate", prompt_token_ids=PROMPT, sampling=ENDLESS)
        wait_until(lambda: daemon.metric("generation_tokens_total"))
        for _ in range(signals):
            daemon.process.terminate()
            wait_until(lambda: "draining" in daemon.log)
        samples = call.result().completions
        assert [sample.finish_reason for sample in samples] == ["abort"] * ENDLESS["n"]
        assert samples[0].token_ids
        assert daemon.process.wait(TIMEOUT) == 0


def test_metrics_count_what_was_served(checkpoint, tmp_path):
    folder = edit_config(checkpoint("qwen3_moe"), tmp_path / 'a "name"\\ with\nodd bytes')
    with Daemon(folder) as daemon:
        sample = daemon.sample(PROMPT, **LONG)
        routes = np.reshape(sample.routed_experts, (-1, 2, 3))
        for expert, count in collections.Counter(routes[:, 1].flat).items():
            assert daemon.metric("expert_tokens_total", moe_layer="1", expert=str(expert)) == count
        steps = [routes[: len(PROMPT)], *routes[len(PROMPT) :, None]]
        read = sum(len(set(step[:, layer].flat)) for step in steps for layer in range(2))
        assert daemon.metric("expert_activations_total") == read
        assert daemon.metric("scheduler_seconds_total") > 0

        daemon.call("Generate", prompt_token_ids=PROMPT, sampling=LONG | {"n": 2})
        expected = {
            "prompt_tokens_total": 3 * 6,
            "prefix_cache_queries_total": 3 * 6,
            "prefix_cache_hits_total": 2 * 5,
            "generation_tokens_total": 3 * 30,
            "request_success_total": 3,
            "request_failure_total": 0,
            "time_to_first_token_seconds_count": 3,
            "inter_token_latency_seconds_count": 3 * 29,
            "e2e_request_latency_seconds_count": 3,
            "num_requests_running": 0,
        }
        assert {name: daemon.metric(name, model_name=str(folder)) for name in expected} == expected
        assert daemon.metric("time_to_first_token_seconds_bucket", le="+Inf") == 3

        stream = daemon.start("GenerateStream", prompt_token_ids=PROMPT, sampling=ENDLESS)
        next(stream)
        assert daemon.metric("num_requests_running") == 256
        assert daemon.metric("num_requests_waiting") == ENDLESS["n"] - 256
        assert 0 < daemon.metric("kv_cache_usage_perc") <= 1
        stream.cancel()
        daemon.wait_until_idle()
        assert daemon.metric("request_failure_total") == 1


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"GET /health? HTTP/1.1\r\n\r\n", b"200"),
        (b"GET /health?verbose HTTP/1.1\r\n\r\n", b"400"),
        (b"GET /nothing HTTP/1.1\r\n\r\n", b"404"),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 0\r\n\r\n", b"405"),
        (b"GET /health HTTP/1.1\r\nA: " + b"a" * 20000 + b"\r\n\r\n", b"431"),
        (b"POST /health HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n", b"413"),
        (b"not http\r\n\r\n", b"400"),
    ],
    ids=lambda value: value[:24],
)
def test_http_answers_odd_requests(daemon, sent, status):
    host, port = daemon.http_address.split(":")
    with socket.create_connection((host, int(port)), TIMEOUT) as connection:
        connection.sendall(sent)
        assert connection.makefile("rb").readline().split()[1] == status


@pytest.mark.parametrize(
    ("flag", "limit"), [("--max-queued-seqs", 2000), ("--max-queued-tokens", 9)]
)
def test_a_full_queue_refuses_by_name_until_there_is_room(checkpoint, flag, limit):
    with Daemon(checkpoint("llama"), f"{flag}={limit}") as daemon:
        stream = daemon.start("GenerateStream", prompt_token_ids=PROMPT, sampling=ENDLESS)
        next(stream)
        code, message = refusal(daemon.start("Generate", prompt_token_ids=PROMPT))
        assert code == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert f"{flag} is {limit}" in message
        assert daemon.metric("request_refusal_total") == 1
        stream.cancel()
        daemon.wait_until_idle()
        assert len(daemon.sample(PROMPT, **LONG).token_ids) == 30
        never = daemon.start("Generate", prompt_token_ids=[1] * 10, sampling={"n": 2001})
        assert refusal(never)[0] == grpc.StatusCode.INVALID_ARGUMENT


def test_output_is_limited_only_while_it_waits_for_the_client(checkpoint):
    def request(n):
        sampling = {"n": n, "max_tokens": 400, "ignore_eos": True}
        return {"prompt_token_ids": PROMPT, "sampling": sampling, "top_logprobs": 128}

    with Daemon(checkpoint("llama"), "--max-output-mb=4") as daemon:
        # Each sample is 0.4 MB.
        code, message = refusal(daemon.start("Generate", **request(12)))
        assert code == grpc.StatusCode.INVALID_ARGUMENT
        assert "--max-output-mb" in message
        assert len(join(daemon.start("GenerateStream", **request(12)))) == 12

        stalled = daemon.start("GenerateStream", **request(2000))
        wait_until(lambda: daemon.metric("request_failure_total") == 1)
        assert daemon.metric("kv_cache_usage_perc") == 0
        code, message = refusal(stalled, streamed=True)
        assert (code, "--max-output-mb" in message) == (grpc.StatusCode.RESOURCE_EXHAUSTED, True)


def test_a_huge_message_is_refused_with_the_limit(daemon):
    code, message = refusal(daemon.start("Generate", prompt="x" * (16 << 20)))
    assert code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert str(16 << 20) in message


def test_too_many_logits_are_refused_with_the_limit(checkpoint, tmp_path):
    folder = edit_config(checkpoint("llama"), tmp_path / "model", vocab_size=1 << 16)
    with Daemon(folder, "--load-format=dummy") as daemon:
        call = daemon.start("Score", token_ids=random_tokens(1026), return_logits=True)
        assert (
            refusal(call)[1]
            == f"return_logits asks for {1025 << 16} values; the limit is {1 << 26}"
        )


@pytest.mark.parametrize(
    ("stop", "limit"), [(["x"] * 257, 256), (["x" * 1025], 1024), ([""], 1024)]
)
def test_stop_lists_are_limited(text_daemon, stop, limit):
    _, message = refusal(text_daemon.start("Generate", prompt="a", sampling={"stop": stop}))
    assert message.startswith("sampling.stop")
    assert message.endswith(str(limit))


def test_streams_that_have_ended_unread_count_against_the_total_output(checkpoint):
    sampling = {"max_tokens": 800, "ignore_eos": True}  # 0.8 MB
    request = {"prompt_token_ids": PROMPT, "sampling": sampling, "top_logprobs": 128}
    with Daemon(checkpoint("llama"), "--max-total-output-mb=2") as daemon:
        narrow = daemon.connect(("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024))
        stalled = []
        for count in range(1, 4):
            stalled.append(daemon.start("GenerateStream", channel=narrow, **request))
            wait_until(lambda count=count: daemon.metric("request_success_total") == count)
        assert "--max-total-output-mb, 2" in refusal(daemon.start("Generate", **request))[1]
        stalled[0].cancel()
        assert [len(join(stream)[0].token_ids) for stream in stalled[1:]] == [800, 800]
        assert len(daemon.sample(PROMPT, **LONG).token_ids) == 30


def test_the_routes_of_a_long_prompt_fit_a_default_clients_messages(checkpoint, tmp_path):
    sizes = {"num_hidden_layers": 60, "num_local_experts": 64, "num_experts_per_tok": 48}
    folder = edit_config(checkpoint("granitemoe"), tmp_path / "model", intermediate_size=2, **sizes)
    request = {
        "prompt_token_ids": random_tokens(1500),
        "sampling": {"max_tokens": 2, "seed": 0},
        "return_routed_experts": True,
    }
    with Daemon(folder, "--load-format=dummy", "--num-kv-blocks=100") as daemon:
        whole = daemon.call("Generate", **request)
        assert whole.ByteSize() > 4 << 20
        stream = daemon.start(
            "GenerateStream", channel=grpc.insecure_channel(daemon.address), **request
        )
        assert join(stream) == list(whole.completions)


def test_text_is_limited_before_it_is_worked_on(text_daemon):
    _, message = refusal(text_daemon.start("Generate", prompt="a" * (15 << 20)))
    assert message.endswith("the limit is 65536")
    _, message = refusal(text_daemon.start("Generate", prompt="word " * 13000))
    assert message.startswith("prompt has 13001 tokens")
    _, message = refusal(text_daemon.start("Detokenize", token_ids=[31902] * 10**6))
    assert message.endswith(f"the limit is {16 << 20}")
    text = "some words " * 10**5
    ids = text_daemon.call("Tokenize", text=text).token_ids
    assert text_daemon.call("Detokenize", token_ids=ids).text == text


def test_an_unknown_variable_gives_a_warning(checkpoint):
    variables = {"LOCKSTEP_HOME": "secret", "LOCKSTEP_THREADS": "1"}
    with Daemon(checkpoint("llama"), env=variables) as daemon:
        [warning] = [line for line in daemon.log.splitlines() if "variable" in line]
    assert "LOCKSTEP_HOME" in warning
    assert "secret" not in warning
