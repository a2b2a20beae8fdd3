"""Generate scores its own prompt, with the bits that Score gives."""

import numpy as np
import pytest

from tests.e2e.calls import ENDLESS, emulated, essence, join
from tests.e2e.checkpoints import VOCAB, bits, random_tokens
from tests.harness.daemon import Daemon

PROMPT = random_tokens(45)
GROUP = {"n": 4, "max_tokens": 20, "ignore_eos": True, "seed": 1, "temperature": 0.7}


@pytest.fixture(scope="module", params=["qwen3_moe", "deepseek_v4"])
def chunked(checkpoint, request):
    """A prompt takes several steps."""
    with Daemon(checkpoint(request.param), "--max-num-batched-tokens=16") as running:
        yield running


def generate(daemon, prompt=PROMPT, **fields):
    return daemon.call("Generate", prompt_token_ids=prompt, return_routed_experts=True, **fields)


def test_a_cached_prompt_is_scored_and_its_samples_stay_the_same(chunked):
    plain = generate(chunked, sampling=GROUP)
    scored = generate(chunked, sampling=GROUP, prompt_logprobs=3)
    expected = chunked.call("Score", token_ids=PROMPT, top_logprobs=3)
    assert scored.prompt_logprobs.SerializeToString() == expected.SerializeToString()
    assert expected.weight_hash == chunked.call("GetServerInfo").weight_hash
    assert [*map(essence, scored.completions)] == [*map(essence, plain.completions)]
    assert not plain.HasField("prompt_logprobs")


def assert_true_ranks(daemon):
    logits = np.reshape(daemon.score(PROMPT, return_logits=True).logits, (-1, VOCAB))
    order = np.argsort(-logits, kind="stable").tolist()
    expected = [row.index(token) + 1 for row, token in zip(order, PROMPT[1:], strict=True)]
    reply = generate(daemon, sampling={"max_tokens": 1}, prompt_logprobs=0)
    assert list(reply.prompt_logprobs.ranks) == expected


def test_a_rank_is_a_tokens_place_among_all_logits(chunked):
    assert_true_ranks(chunked)


@pytest.mark.parametrize("length", [1, 2, 45])
def test_a_request_for_no_tokens_gives_its_prompts_logprobs_and_routes(chunked, length):
    reply = generate(chunked, PROMPT[:length], sampling={"max_tokens": 0}, prompt_logprobs=0)
    [sample], score = reply.completions, chunked.score(PROMPT[:length])
    assert (list(sample.token_ids), sample.finish_reason) == ([], "length")
    assert bits(reply.prompt_logprobs.logprobs) == bits(score.logprobs)
    assert sample.routed_experts == score.routed_experts
    assert sample.weight_versions[0].weight_hash == reply.prompt_logprobs.weight_hash != ""


def test_a_gpu_and_a_second_process_give_true_ranks_too(checkpoint):
    folder = checkpoint("qwen3_moe", cuda_sizes=True)
    with emulated(folder) as gpu:
        assert_true_ranks(gpu)
    with Daemon(folder, "--expert-parallel-size=2") as ranks:
        # It keeps the first rank busy, so that the second one gets the prompt.
        busy = ranks.start("GenerateStream", prompt_token_ids=[1], sampling=ENDLESS)
        next(busy)
        assert_true_ranks(ranks)
        busy.cancel()


def test_a_preempted_prefill_scores_each_position_once(checkpoint):
    flags = "--max-num-batched-tokens=4", "--block-size=4", "--num-kv-blocks=24"
    prompts = [random_tokens(45, seed=seed) for seed in range(8)]
    with Daemon(checkpoint("llama"), *flags) as tight:
        request = {"sampling": GROUP | {"n": 1, "max_tokens": 40}, "prompt_logprobs": 2}
        calls = [tight.start("Generate", prompt_token_ids=each, **request) for each in prompts]
        scores = [call.result().prompt_logprobs for call in calls]
        assert tight.metric("num_preemptions_total") > 0
        assert scores == [tight.call("Score", token_ids=each, top_logprobs=2) for each in prompts]


def test_a_full_contexts_logprobs_are_streamed_in_small_messages(daemon):
    request = {"prompt_token_ids": random_tokens(2048), "prompt_logprobs": 128}
    request["sampling"] = {"max_tokens": 0, "seed": 1}
    whole = daemon.call("Generate", **request)
    first, *rest = messages = list(daemon.start("GenerateStream", **request))
    assert max(message.ByteSize() for message in messages) < 1 << 20 < whole.ByteSize()
    for message in rest:
        first.prompt_logprobs.MergeFrom(message.prompt_logprobs)
    assert first.prompt_logprobs == whole.prompt_logprobs
    assert join(messages) == list(whole.completions)
