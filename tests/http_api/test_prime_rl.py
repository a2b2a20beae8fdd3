"""prime-rl's own `renderers` client, and the calls in its utils/client.py."""

import asyncio
import base64
import io

import numpy as np
import openai
import renderers
from renderers.client import generate
from transformers import PreTrainedTokenizerFast

from tests.e2e.checkpoints import bits
from tests.http_api.wire import (
    ENDLESS,
    MODEL,
    PROMPT,
    SHORT,
    TOKENS,
    Server,
    essence,
    kept_sets,
    tokens_and_bits,
)


def prime_rollout(version, **sampling):
    defaults = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "logprobs": 1}
    defaults |= {"stop_token_ids": [], "skip_special_tokens": False}
    body = {"model": MODEL, "token_ids": PROMPT, "sampling_params": defaults | sampling}
    return body | {"cache_salt": str(version)}


def test_prime_rl_rolls_out(server):
    reply = server.post(TOKENS, prime_rollout(0, return_token_ids=True, **SHORT))
    assert essence(TOKENS, [reply]) == (*server.expected(**SHORT), "length")
    [choice] = reply["choices"]
    spelled = [entry["token"] for entry in choice["logprobs"]["content"]]
    assert spelled == [f"token_id:{token}" for token in choice["token_ids"]]


def test_a_rollout_without_a_limit_runs_past_sixteen_tokens(server):
    reply = server.post(TOKENS, prime_rollout(0, seed=1))
    tokens, *_, reason = essence(TOKENS, [reply])
    assert (len(tokens) > 16, reason) == (True, "stop")


def test_prime_rl_takes_the_first_entry_for_the_prompts_token(server):
    sampling = {"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "prompt_logprobs": 1}
    reply = server.post(TOKENS, {"model": MODEL, "token_ids": PROMPT, "sampling_params": sampling})
    first, *rest = reply["prompt_logprobs"]
    assert first is None
    logprobs = [next(iter(entry.values()))["logprob"] for entry in rest]
    assert bits(logprobs) == bits(server.score(PROMPT).logprobs)


def test_prime_rl_updates_with_a_rollout_in_flight(folder, trained, trained_server, background):
    with Server(folder, "--enable-rl") as engine:
        old = engine.expected(**SHORT)
        call = engine.under_way(
            lambda: background(engine.post, TOKENS, prime_rollout(0, **ENDLESS))
        )
        engine.post("/pause?mode=keep&clear_cache=false")
        engine.post("/update_weights", {"weight_dir": str(trained)})
        assert not call.done()
        engine.under_way(lambda: engine.post("/resume"))
        engine.post("/pause?mode=abort")
        engine.post("/resume")

        tokens, logprobs, reason = essence(TOKENS, [call.result()])
        assert (tokens[:3], logprobs[:3], reason) == (old[0][:3], old[1][:3], "abort")
        assert logprobs[-1] == bits(trained_server.score(PROMPT + tokens).logprobs[-1])
        reply = engine.post(TOKENS, prime_rollout(1, **SHORT))
        assert essence(TOKENS, [reply])[:2] == trained_server.expected(**SHORT)


def rendered_rollout(server, tokenizer, **sampling):
    chat = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|mark|>",
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    )

    async def roll_out():
        async with openai.AsyncOpenAI(base_url=server.url + "/v1", api_key="EMPTY") as client:
            return await generate(
                client=client,
                renderer=renderers.DefaultRenderer(chat),
                messages=[{"role": "user", "content": "One, and then another"}],
                model=MODEL,
                sampling_params=sampling,
                cache_salt="0",
            )

    return asyncio.run(roll_out())


def test_a_later_turn_is_served_though_no_routes_are_wanted(server, tokenizer):
    """It sends routed_experts_prompt_start with every turn after the first."""
    result = rendered_rollout(server, tokenizer, routed_experts_prompt_start=5, top_p=0.8, **SHORT)
    [sample] = server.completions(prompt=result["prompt_ids"], top_p=0.8, **SHORT)
    sampled = result["completion_ids"], bits(result["completion_logprobs"])
    assert sampled == tokens_and_bits(sample)
    assert (result["sampling_mask"], result["routed_experts"]) == (kept_sets(sample), None)


def test_router_replay_gets_every_layer_from_the_row_that_it_lacks(folder, tokenizer):
    flags = "--enable-return-routed-experts", "--routed-experts-format=prime-rl"
    with Server(folder, "--enable-rl", *flags) as engine:
        for start in (0, 5):
            result = rendered_rollout(engine, tokenizer, routed_experts_prompt_start=start, **SHORT)
            [sample] = engine.completions(prompt=result["prompt_ids"], **SHORT)
            given = result["routed_experts"]
            routes = np.frombuffer(base64.b64decode(given["data"]), given["dtype"])
            routes = routes.reshape(given["shape"])
            expected = np.reshape(sample.routed_experts, (-1, 2, 3))[start:]
            assert (given["start"], routes[:, [0, 2]].tolist()) == (start, expected.tolist())
            assert not routes[:, 1].any()


def test_vllms_own_routes_start_from_any_row_of_the_prompt(folder):
    with Server(folder, "--enable-rl", "--enable-return-routed-experts") as engine:
        [sample] = engine.completions(max_tokens=1, seed=1)
        for start in (3, len(PROMPT)):
            body = prime_rollout(0, routed_experts_prompt_start=start, max_tokens=1, seed=1)
            given = engine.post(TOKENS, body)["choices"][0]["routed_experts"]
            expected = np.reshape(sample.routed_experts, (-1, 2, 3))[start:]
            routes = np.load(io.BytesIO(base64.b64decode(given)))
            np.testing.assert_array_equal(routes[:, [0, 2]], expected)
