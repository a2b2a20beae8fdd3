"""TRL's own VLLMClient, and the routes that steer a vLLM server."""

from unittest import mock

import numpy as np
import pytest
from trl.generation import vllm_client

from tests.e2e.checkpoints import bits, random_tokens
from tests.harness.daemon import wait_until
from tests.http_api.wire import (
    COMPLETIONS,
    ENDLESS,
    MODEL,
    PROMPT,
    SGLANG,
    SHORT,
    TOKENS,
    Server,
    essence,
    kept_sets,
    request_for,
    tokens_and_bits,
)

PROMPTS = [PROMPT, random_tokens(5, seed=1)]
SAMPLING = {"n": 2, "temperature": 0.7, "top_p": 0.8, "max_tokens": 9}


@pytest.fixture
def trl(server):
    with mock.patch.object(vllm_client, "is_vllm_available", return_value=True):
        client = vllm_client.VLLMClient(server.url)
    with client.session:
        yield client


def assert_are_samples(output, samples):
    assert output["completion_ids"] == [list(each.token_ids) for each in samples]
    assert output["logprob_token_ids"] == [[[t] for t in each.token_ids] for each in samples]
    sampled = [bits(np.ravel(each)) for each in output["logprobs"]]
    assert sampled == [bits(each.logprobs) for each in samples]


def cached_tokens(server):
    return server.call("Generate", prompt_token_ids=PROMPT, sampling=SHORT).cached_tokens


def test_trl_generates(server, trl, tokenizer):
    texts = ["One", "and another"]
    for given, prompts in [(PROMPTS, PROMPTS), (texts, [tokenizer.encode(t).ids for t in texts])]:
        output = trl.generate(given, generation_kwargs={"seed": 1}, **SAMPLING)
        assert output["prompt_ids"] == prompts
        samples = [s for p in prompts for s in server.completions(prompt=p, seed=1, **SAMPLING)]
        assert_are_samples(output, samples)
    assert trl.generate(PROMPTS, logprobs=None)["logprobs"] is None


@pytest.mark.parametrize("vllm_0_32", [False, True])
def test_trl_gets_the_sampling_mask(server, trl, monkeypatch, vllm_0_32):
    """The client reads log-probs in the shape of whichever vLLM is installed beside it."""
    monkeypatch.setattr(vllm_client, "_HAS_GENERATE_LOGPROBS", vllm_0_32)
    seed = {"seed": 1}
    output = trl.generate(PROMPTS, generation_kwargs=seed, return_sampling_mask=True, **SAMPLING)
    samples = [s for p in PROMPTS for s in server.completions(prompt=p, **seed, **SAMPLING)]
    assert_are_samples(output, samples)
    assert [[*map(sorted, mask)] for mask in output["sampling_mask"]] == [*map(kept_sets, samples)]


def test_trl_scores_sequences_at_temperature_one(server, trl):
    output = trl.get_sequence_logprobs(PROMPTS, [3, 3], top_logprobs=4, temperature=0.5)
    for i, tokens in enumerate(PROMPTS):
        score = server.score(tokens, top_logprobs=4)
        assert bits(np.ravel(output["actual_logprobs"][i])) == bits(score.logprobs[2:])
        assert bits(np.ravel(output["logprobs"][i])) == bits(score.top_logprobs[8:])
        assert np.ravel(output["logprob_token_ids"][i]).tolist() == score.top_token_ids[8:]


def test_a_prompt_token_outside_the_likeliest_has_its_true_rank(server):
    tokens = PROMPT + server.expected(max_tokens=3, temperature=0, ignore_eos=True)[0]
    body = {"model": MODEL, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": 2}
    first, *rest = server.post(COMPLETIONS, body)["choices"][0]["prompt_logprobs"]
    logits = np.reshape(server.score(tokens, return_logits=True).logits, (len(rest), -1))
    orders = np.argsort(-logits, kind="stable").tolist()
    ranks = [entry[str(token)]["rank"] for token, entry in zip(tokens[1:], rest, strict=True)]
    assert ranks == [order.index(t) + 1 for t, order in zip(tokens[1:], orders, strict=True)]
    assert first is None
    assert min(ranks) == 1 < 3 < max(ranks)


def test_trl_resets_the_cache_and_reads_the_server(server, trl, monkeypatch):
    for replies_with_json in (False, True):
        monkeypatch.setattr(vllm_client, "_HAS_RESET_PREFIX_CACHE_SUCCESS", replies_with_json)
        cached_tokens(server)
        trl.reset_prefix_cache()
        assert [cached_tokens(server), cached_tokens(server)] == [0, len(PROMPT) - 1]
    assert trl.get_world_size() == 1
    assert {"model_config", "weight_transfer_config"} <= set(trl.get_server_info())


def test_a_pause_aborts_by_default_and_holds_new_requests(server, background):
    call = server.under_way(lambda: background(server.post, TOKENS, request_for(TOKENS, **ENDLESS)))
    server.post("/pause")
    assert essence(TOKENS, [call.result()])[2] == "abort"
    held = background(server.sampled, COMPLETIONS, **SHORT)
    wait_until(lambda: server.metric("num_requests_waiting"))
    assert not held.done()
    server.post("/resume")
    assert held.result() == server.expected(**SHORT)
    assert server.refusal("/pause?mode=soon")[0] == 400


def test_requests_are_aborted_by_their_ids_or_all_at_once(server, background):
    def start(name):
        body = request_for(TOKENS, **ENDLESS) | {"request_id": name}
        return background(server.post, TOKENS, body)

    a, b, c, d = map(start, "abcd")
    wait_until(lambda: server.metric("num_requests_running") == 4)
    server.post("/abort_requests", {"request_ids": ["a", "b"]})
    server.post("/inference/v1/abort_requests", {"request_ids": "c"})
    assert {essence(TOKENS, [call.result()])[2] for call in (a, b, c)} == {"abort"}
    assert not d.done()
    assert server.post("/abort_requests", {}) == {"status": "aborted", "aborted": 1}
    assert essence(TOKENS, [d.result()])[2] == "abort"


def test_a_sleep_or_an_update_can_abort_the_requests_in_flight(server, folder, background):
    update = {"model_path": str(folder), "abort_all_requests": True}
    for path, body in [("/update_weights_from_disk", update), ("/sleep?mode=abort", {})]:
        endless = request_for(TOKENS, **ENDLESS)
        call = server.under_way(lambda endless=endless: background(server.post, TOKENS, endless))
        assert server.refusal(path, body | {"novelty": 1})[0] == 400
        server.under_way(lambda: None)
        server.post(path, body)
        assert essence(TOKENS, [call.result()])[2] == "abort"
    server.post("/wake_up")


def test_waking_goes_in_stages_around_an_update(folder, trained, trained_server):
    with Server(folder, "--enable-rl") as engine:
        before = tokens_and_bits(engine.sample(PROMPT, **SHORT))
        assert engine.post("/sleep?level=1") == {"status": "sleeping", "level": 1}
        assert engine.read("/is_sleeping") == {"is_sleeping": True}
        assert engine.refusal(COMPLETIONS, request_for(COMPLETIONS, **SHORT))[0] == 503
        assert engine.post("/wake_up") == {"status": "awake", "tags": None}
        assert engine.read("/is_sleeping") == {"is_sleeping": False}
        assert engine.sampled(SGLANG, **SHORT) == before

        engine.post("/sleep?level=2")
        assert engine.post("/wake_up?tags=weights") == {"status": "sleeping", "tags": ["weights"]}
        assert engine.refusal(COMPLETIONS, request_for(COMPLETIONS, **SHORT))[0] == 503
        engine.post("/update_weights", {"weight_dir": str(trained)})
        engine.post("/wake_up?tags=kv_cache")
        assert engine.sampled(COMPLETIONS, **SHORT) == trained_server.expected(**SHORT)
