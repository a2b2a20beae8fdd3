"""The calls that slime makes to an external SGLang engine, and what it reads from the replies.

They follow slime/rollout/sglang_rollout.py, slime/backends/sglang_utils/ and slime/utils/types.py.
"""

import contextlib
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import requests

from tests.e2e.checkpoints import bits
from tests.harness.daemon import wait_until
from tests.http_api.wire import (
    ENDLESS,
    PROMPT,
    SGLANG,
    SHORT,
    Endpoint,
    Server,
    essence,
    int32s,
    kept_sets,
    tokens_and_bits,
)

pytestmark = pytest.mark.quick

LAYERS, MOE_LAYERS, TOP_K = 3, [0, 2], 3
ROLLOUT = {"temperature": 0.8, "max_tokens": 12, "seed": 1}


def rollout(prompt=PROMPT, stream=False, **changes):
    sampling = {
        "temperature": 0.8,
        "top_p": 1.0,
        "top_k": -1,
        "max_new_tokens": 12,
        "stop": None,
        "stop_token_ids": None,
        "skip_special_tokens": False,
        "no_stop_trim": True,
        "spaces_between_special_tokens": False,
        "sampling_seed": 1,
    } | changes
    if sampling["top_p"] != 1.0:
        sampling["custom_params"] = {"return_top_p_token_ids": True}
    body = {"sampling_params": sampling, "return_logprob": True, "return_routed_experts": True}
    return body | {"input_ids": prompt} | ({"stream": True} if stream else {})


def endless(stream=False):
    return rollout(stream=stream, max_new_tokens=ENDLESS["max_tokens"], ignore_eos=True, top_p=0.9)


def checked(reply, prompt=PROMPT):
    """Tokens, bits, routes and kept sets, after the checks that slime makes on every event."""
    meta = reply["meta_info"]
    tokens = [entry[1] for entry in meta["output_token_logprobs"]]
    assert (meta["prompt_tokens"], meta["completion_tokens"]) == (len(prompt), len(tokens))
    routes = kept = None
    if meta.get("routed_experts") is not None:
        routes = int32s(meta["routed_experts"]).reshape(len(prompt + tokens) - 1, LAYERS, TOP_K)
    if tokens and meta.get("top_p_token_ids") is not None:
        ids, offsets = int32s(meta["top_p_token_ids"]), int32s(meta["top_p_token_offsets"])
        assert (offsets[0], offsets[-1], len(offsets)) == (0, len(ids), len(tokens) + 1)
        kept = [sorted(each.tolist()) for each in np.split(ids, offsets[1:-1])]
    return tokens, bits([entry[0] for entry in meta["output_token_logprobs"]]), routes, kept


def assert_is_sample(reply, sample):
    tokens, logprobs, routes, kept = checked(reply)
    assert (tokens, logprobs) == tokens_and_bits(sample)
    assert routes[:, MOE_LAYERS].flatten().tolist() == list(sample.routed_experts)
    assert not routes[:, 1].any()
    assert kept == (kept_sets(sample) if sample.kept_counts else None)


def load(engine):
    """slime takes a reply that it cannot read for an idle engine."""
    total = 0
    for each in engine.read("/v1/loads?include=core")["loads"]:
        assert each["num_reqs"] == each["num_running_reqs"] + each["num_waiting_reqs"]
        total += each["num_reqs"]
    return total


def abort_until_idle(engine):
    def idle():
        engine.ok("POST", "/abort_request", json={"abort_all": True})
        return load(engine) == 0

    wait_until(idle)


@pytest.mark.parametrize("path", ["/server_info", "/get_server_info"])
def test_discovery_finds_a_regular_engine(server, path):
    server.ok("GET", "/health_generate", headers={"Authorization": "Bearer None"})
    info = server.read(path)
    assert (info["tp_size"], info["pp_size"], info["ep_size"]) == (1, 1, 1)
    assert info["disaggregation_mode"] not in ("prefill", "decode")
    # These must equal --offload-rollout and --use-rollout-routing-replay.
    assert (info["enable_memory_saver"], info["enable_return_routed_experts"]) == (False, True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("top_p", "mode"), [(1.0, "TEMPERATURE"), (0.7, "PROCESSED")])
def test_a_rollout_has_routes_for_every_layer(server, tokenizer, top_p, mode, stream):
    [sample] = server.completions(mode, top_p=top_p, **ROLLOUT)
    reply = server.post(SGLANG, rollout(stream=stream, top_p=top_p))
    *earlier, last = reply if stream else [reply]
    assert_is_sample(last, sample)
    assert last["text"] == tokenizer.decode(sample.token_ids, skip_special_tokens=False)
    assert last["output_ids"] == list(sample.token_ids)
    meta = last["meta_info"]
    assert meta["finish_reason"]["type"] == sample.finish_reason
    assert meta["weight_version"] == server.read("/get_weight_version")["weight_version"]
    assert meta["cached_tokens"] == len(PROMPT) - 1
    for event in earlier:
        tokens = checked(event)[0]
        assert tokens == sample.token_ids[: len(tokens)]
        assert last["text"].startswith(event["text"])
        assert event["meta_info"]["finish_reason"] is None


def test_no_limit_is_128_tokens_and_a_null_one_is_none(server):
    assert len(server.sampled(SGLANG, ignore_eos=True)[0]) == 128
    late_stop = {"min_tokens": 140, "stop_token_ids": list(range(32)), "seed": 1}
    sampled = server.sampled(SGLANG, max_tokens=None, **late_stop)
    assert len(sampled[0]) > 140
    assert sampled == server.expected("TEMPERATURE", **late_stop)


def test_a_nucleus_that_drops_nothing_still_lists_the_sampled_token(server):
    for changes in ({"temperature": 0, "top_p": 0.9}, {"top_p": 0.99999}):
        tokens, _, _, kept = checked(server.post(SGLANG, rollout(**changes)))
        assert all(token in each for token, each in zip(tokens, kept, strict=True))


@pytest.mark.parametrize("stream", [False, True])
def test_no_stop_trim_keeps_what_ended_the_sample(server, tokenizer, stream):
    def generate(**changes):
        reply = server.post(SGLANG, rollout(stream=stream, max_new_tokens=60, **changes))
        return reply[-1] if stream else reply

    whole = generate()
    text = whole["text"]
    stop = next(each for each in text[3:] if each.isalnum() and each.isascii())
    [token] = tokenizer.encode(stop).ids
    tokens = whole["output_ids"][: whole["output_ids"].index(token) + 1]
    for ending, matched in [({"stop": [stop]}, stop), ({"stop_token_ids": [token]}, token)]:
        for keep in (True, False):
            reply = generate(no_stop_trim=keep, **ending)
            assert checked(reply)[0] == tokens
            assert reply["text"] == tokenizer.decode(tokens if keep else tokens[:-1], False)
            assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": matched}


def test_special_tokens_are_spelled_unless_skipped(server):
    for skip in (False, True):
        body = rollout(max_new_tokens=1500, ignore_eos=True, skip_special_tokens=skip)
        reply = server.post(SGLANG, body)
        assert 256 in reply["output_ids"]
        assert ("<|mark|>" in reply["text"]) != skip


def test_a_teacher_scores_a_sample(server):
    """slime/rollout/on_policy_distillation.py"""
    sampling = {"temperature": 1.0, "max_new_tokens": 0, "skip_special_tokens": False}
    body = {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True}
    meta = server.post(SGLANG, body | {"logprob_start_len": 0})["meta_info"]
    first, *rest = entries = meta["input_token_logprobs"]
    assert (first[0], [entry[1] for entry in entries]) == (None, PROMPT)
    assert bits([entry[0] for entry in rest]) == bits(server.score(PROMPT).logprobs)


@pytest.mark.parametrize("stream", [False, True])
def test_an_abort_returns_partial_output(server, background, stream):
    call = server.under_way(lambda: background(server.post, SGLANG, endless(stream)))
    assert load(server) == 1
    abort_until_idle(server)
    *earlier, last = call.result() if stream else [call.result()]
    assert last["meta_info"]["finish_reason"]["type"] == "abort"
    for event in earlier[:5]:
        checked(event)
    length = {"max_tokens": len(last["output_ids"]), "ignore_eos": True}
    assert_is_sample(last, server.completions(top_p=0.9, **ROLLOUT | length)[0])


def test_an_abort_before_the_first_token_can_be_read(server, background):
    server.post("/pause_generation", {})
    call = background(server.post, SGLANG, endless())
    wait_until(lambda: load(server) == 1)
    abort_until_idle(server)
    server.post("/continue_generation", {})
    assert checked(call.result())[0] == []
    assert essence(SGLANG, [call.result()])[2] == "abort"


def test_an_update_from_disk(folder, trained, trained_server, background, tmp_path):
    with Server(folder, "--enable-rl") as engine:
        before = engine.sampled(SGLANG, **SHORT)
        call = engine.under_way(lambda: background(engine.post, SGLANG, endless()))
        engine.post("/pause_generation", {})
        assert essence(SGLANG, [call.result()])[2] == "abort"
        engine.ok("GET", "/flush_cache")
        held = background(engine.post, SGLANG, rollout())

        status, message = engine.refusal("/update_weights_from_disk", {"model_path": str(tmp_path)})
        assert (status, '"success":false' in message.replace(" ", "")) == (400, True)
        copy = shutil.copytree(trained, tmp_path / "weight_v000001")
        update = {"model_path": str(copy), "weight_version": "1"}
        assert engine.post("/update_weights_from_disk", update)["success"] is True
        assert engine.read("/get_weight_version")["weight_version"] == "1"
        shutil.rmtree(copy)
        assert not held.done()
        engine.post("/continue_generation", {})

        assert held.result()["meta_info"]["weight_version"] == "1"
        assert_is_sample(held.result(), trained_server.completions("TEMPERATURE", **ROLLOUT)[0])
        assert engine.sampled(SGLANG, **SHORT) != before


def test_a_flush_empties_the_prefix_cache(server):
    server.post(SGLANG, rollout())
    server.ok("GET", "/flush_cache")
    cached = [server.post(SGLANG, rollout())["meta_info"]["cached_tokens"] for _ in range(2)]
    assert cached == [0, len(PROMPT) - 1]


def test_memory_comes_back_in_stages_around_an_update(folder, trained, trained_server):
    def control(path, body):
        engine.ok("POST", path, json=body).json()

    with Server(folder, "--enable-rl") as engine:
        before = engine.sampled(SGLANG, **SHORT)
        control("/release_memory_occupation", {})
        assert engine.refusal(SGLANG, rollout())[0] == 503
        control("/resume_memory_occupation", {"tags": None})
        assert engine.sampled(SGLANG, **SHORT) == before

        engine.ok("GET", "/flush_cache")
        control("/release_memory_occupation", {})
        control("/resume_memory_occupation", {"tags": ["weights"]})
        control("/pause_generation", {})
        engine.ok("GET", "/flush_cache")
        control("/update_weights_from_disk", {"model_path": str(trained), "weight_version": "1"})
        control("/continue_generation", {})
        control("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})
        assert engine.sampled(SGLANG, **SHORT) == trained_server.expected("TEMPERATURE", **SHORT)


@contextlib.contextmanager
def running_router(log):
    """With the settings that slime gives it."""
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        port, metrics_port = first.getsockname()[1], second.getsockname()[1]
    command = [sys.executable, "-m", "sglang_router.launch_router", "--policy=round_robin"]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}"]
    command += ["--disable-circuit-breaker", "--disable-health-check"]
    router = Endpoint(f"http://127.0.0.1:{port}")

    def listening():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(requests.ConnectionError):
            return router.send("GET", "/workers").ok

    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            wait_until(listening)
            yield router
        finally:
            process.kill()


def test_sglangs_router_spreads_rollouts_over_two_daemons(server, folder, background, tmp_path):
    with Server(folder, "--enable-rl") as other, running_router(tmp_path / "log") as router:
        engines = {each.url: each for each in (server, other)}
        for url in engines:
            body = {"url": url, "worker_type": "regular"}
            router.send("POST", "/workers", json=body).raise_for_status()

        def healthy():
            return {w["url"] for w in router.read("/workers")["workers"] if w["is_healthy"]}

        wait_until(lambda: healthy() == set(engines))
        # Unlike slime's fork, this router drops custom_params and return_routed_experts.
        [sample] = server.completions("TEMPERATURE", **ROLLOUT)
        for _ in engines:
            assert checked(router.post(SGLANG, rollout()))[:2] == tokens_and_bits(sample)
        for _ in engines:
            last = router.post(SGLANG, rollout(stream=True))[-1]
            assert checked(last)[:2] == tokens_and_bits(sample)
        assert other.metric("generation_tokens_total") == 2 * len(sample.token_ids)

        calls = [background(router.post, SGLANG, endless()) for _ in engines]
        wait_until(lambda: [load(each) for each in engines.values()] == [1, 1])
        for url in healthy():
            abort_until_idle(engines[url])
        assert [essence(SGLANG, [call.result()])[2] for call in calls] == ["abort"] * 2
