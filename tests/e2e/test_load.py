"""Under sharing, eviction and preemption, a sample is what its seed gives alone."""

import json
import random

import pytest

from tests.bench.layouts import Layout
from tests.e2e.calls import LONG, emulated, essence, join
from tests.e2e.checkpoints import random_tokens, write
from tests.families import FAMILIES, and_the_rest
from tests.families.deepseek_v4 import SLIDING
from tests.harness.daemon import Daemon

COLD = "--enable-prefix-caching=false"
CHOICES = {
    "temperature": [0, 0.7, 1.4],
    "top_k": [1, 20],
    "top_p": [0.5, 0.95],
    "min_p": [0.05],
    "repetition_penalty": [1.3],
    "presence_penalty": [1.5],
    "frequency_penalty": [-0.5],
    "logit_bias": [{7: 3.0, 9: -100.0}],
    "min_tokens": [1],
    "n": [2, 5],
    "stop_token_ids": [list(range(0, 300, 9))],
}


def traffic(seed, count, longest_prompt, longest_output):
    """Prompts are cut from a few stems at any length, so they overlap in every way."""
    rng = random.Random(seed)
    stems = [random_tokens(longest_prompt, rng.getrandbits(32)) for _ in range(6)]
    for _ in range(count):
        tail = random_tokens(rng.choice([0, 0, 1, 7]), rng.getrandbits(32))
        sampling = {name: rng.choice(of) for name, of in CHOICES.items() if rng.random() < 0.3}
        sampling |= {"seed": rng.getrandbits(64), "max_tokens": rng.randint(1, longest_output)}
        yield {
            "prompt_token_ids": rng.choice(stems)[: rng.randint(1, longest_prompt - 7)] + tail,
            "sampling": sampling,
            "logprobs_mode": rng.randrange(3),
            "top_logprobs": rng.choice([0, 0, 1, 4]),
            "return_routed_experts": True,
        }


def assert_load_changes_nothing(loaded, cold, requests):
    calls = [
        loaded.start("GenerateStream" if i % 2 else "Generate", **request)
        for i, request in enumerate(requests)
    ]
    for i, (call, request) in enumerate(zip(calls, requests, strict=True)):
        samples = join(call) if i % 2 else call.result().completions
        assert len(samples) == request["sampling"].get("n", 1)
        for sample in samples:
            replay = request | {"sampling": request["sampling"] | {"n": 1, "seed": sample.seed}}
            reply = cold.call("Generate", **replay)
            assert reply.cached_tokens == 0
            [alone] = reply.completions
            alone.index = sample.index
            assert sample.SerializeToString() == alone.SerializeToString(), request

    for pressure in ["kv_cache_evictions", "num_preemptions", "prefix_cache_hits"]:
        assert loaded.metric(f"{pressure}_total") > 0, pressure
        assert cold.metric(f"{pressure}_total") == 0, pressure
    assert loaded.metric("kv_cache_usage_perc") == 0


@pytest.mark.parametrize(
    ("family", "block", "chunk", "kv_tokens"),
    and_the_rest(
        [
            ("qwen3_moe", 16, 2048, 512),
            ("qwen3_moe", 1, 33, 300),
            ("glm4_moe", 5, 7, 200),
            ("granitemoe", 32, 64, 384),
            ("qwen3_moe", 8, 50, 160),  # One sequence at its longest, and no more.
            ("deepseek_v3", 16, 64, 384),
            ("glm_moe_dsa", 5, 33, 250),
            ("deepseek_v4", 16, 2048, 512),
            ("deepseek_v4", 3, 7, 201),
            ("qwen3_5_moe", 16, 2048, 512),
            ("qwen3_5_moe", 1, 33, 300),
        ],
        7,
        40,
        280,
    ),
)
def test_random_traffic_equals_each_seed_alone(checkpoint, family, block, chunk, kv_tokens):
    requests = list(traffic(block, 250, longest_prompt=110, longest_output=50))
    flags = [f"--block-size={block}", f"--num-kv-blocks={kv_tokens // block}"]
    recurrent = FAMILIES[family].is_recurrent
    flags += ["--max-num-seqs=8", "--num-state-snapshots=3"] if recurrent else []
    with (
        Daemon(checkpoint(family), "--enable-rl", f"--max-num-batched-tokens={chunk}", *flags) as a,
        Daemon(checkpoint(family), "--enable-rl", "--threads=1", COLD) as cold,
    ):
        assert_load_changes_nothing(a, cold, requests)
        # Every hit began from a snapshot. Others were evicted, and their tokens computed again.
        for pressure in ["state_evictions", "prefix_cache_recomputed_tokens"] if recurrent else []:
            assert a.metric(f"{pressure}_total") > 0, pressure


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "glm_moe_dsa", "deepseek_v4", "qwen3_5_moe", "gpt_oss"]
)
def test_random_traffic_on_emulated_cuda(checkpoint, family):
    folder = checkpoint(family, cuda_sizes=True)
    flags = ["--block-size=4", "--num-kv-blocks=12", "--max-num-batched-tokens=19"]
    with emulated(folder, "--enable-rl", *flags) as a, emulated(folder, "--enable-rl", COLD) as b:
        assert_load_changes_nothing(a, b, list(traffic(0, 20, longest_prompt=24, longest_output=9)))


def ngrams(tokens):
    config = {"method": "ngram", "num_speculative_tokens": tokens, "adaptive": False}
    return f"--speculative-config={json.dumps(config)}"


def assert_some_drafts_were_accepted_and_some_not(daemon):
    accepted = daemon.metric("spec_decode_num_accepted_tokens_total")
    assert 0 < accepted < daemon.metric("spec_decode_num_draft_tokens_total")


@pytest.mark.parametrize(
    ("family", "block", "tokens", "layout"),
    [
        ("qwen3_moe", 16, 4, Layout()),
        ("qwen3_moe", 4, 3, Layout(ep=2)),
        ("glm_moe_dsa", 5, 2, Layout()),
        ("deepseek_v4", 3, 7, Layout()),
        ("gpt_oss", 2, 16, Layout()),
        ("qwen3_5_moe", 4, 6, Layout()),
        ("qwen3_next", 4, 3, Layout(tp=2)),
    ],
)
def test_random_traffic_with_drafts_equals_each_seed_alone_without(
    checkpoint, family, block, tokens, layout
):
    flags = [f"--block-size={block}", f"--num-kv-blocks={280 // block}", ngrams(tokens)]
    flags += ["--max-num-batched-tokens=48", "--max-num-seqs=8"]
    flags += layout.flags
    with (
        Daemon(checkpoint(family), "--enable-rl", *flags) as a,
        Daemon(checkpoint(family), "--enable-rl", "--threads=1", COLD) as cold,
    ):
        requests = traffic(tokens, 120, longest_prompt=110, longest_output=50)
        assert_load_changes_nothing(a, cold, list(requests))
        assert_some_drafts_were_accepted_and_some_not(a)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v4", "qwen3_5_moe", "gpt_oss"])
def test_random_traffic_on_emulated_cuda_with_drafts(checkpoint, family):
    folder = checkpoint(family, cuda_sizes=True)
    flags = ["--block-size=4", "--num-kv-blocks=12", "--max-num-batched-tokens=19", ngrams(3)]
    requests = list(traffic(0, 20, longest_prompt=24, longest_output=9))
    # These choose between two tokens, so nearly every step has drafts and half of them are right.
    for request in requests[::2]:
        request["prompt_token_ids"] = [*request["prompt_token_ids"][:6], 7, 7, 8, 8, 7]
        seed, coin = request["sampling"]["seed"], {7: 100.0, 8: 100.0}
        request["sampling"] = {"seed": seed, "max_tokens": 14, "temperature": 2, "logit_bias": coin}
    with emulated(folder, "--enable-rl", *flags) as a, emulated(folder, "--enable-rl", COLD) as b:
        assert_load_changes_nothing(a, b, requests)
        assert_some_drafts_were_accepted_and_some_not(a)


@pytest.mark.parametrize("length", [15, 16, 17, 32, 33])
def test_a_prompt_on_a_block_edge_or_wholly_cached_gives_the_cold_result(checkpoint, length):
    request = {
        "prompt_token_ids": random_tokens(length),
        "sampling": LONG | {"seed": 1},
        "return_routed_experts": True,
    }
    with Daemon(checkpoint("qwen3_moe"), "--block-size=16") as daemon:
        cold, warm = (daemon.call("Generate", **request) for _ in range(2))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, length - 1)
    assert essence(warm.completions[0]) == essence(cold.completions[0])


def test_a_sliding_layer_holds_no_block_behind_its_window(tmp_path):
    write(tmp_path, "deepseek_v4", num_hidden_layers=1, layer_types=[SLIDING])
    block = 4 * 22 * 2  # tokens, channels, bytes
    with Daemon(tmp_path, "--enable-rl", "--block-size=4") as daemon:
        sampling = {"ignore_eos": True, "n": 64}  # They take long to fill the context.
        stream = daemon.start(
            "GenerateStream", prompt_token_ids=random_tokens(999), sampling=sampling
        )
        next(stream)
        # Two blocks behind each sample, its own, and at most two more of a step that is under way.
        assert 0 < daemon.metric("kv_cache_held_bytes") <= 64 * 5 * block
        stream.cancel()


@pytest.mark.parametrize(("flags", "hits"), [([], 32), (["--num-cached-windows=0"], 0)])
def test_more_conversations_than_run_at_once_find_their_last_turn(checkpoint, flags, hits):
    limits = ["--max-num-seqs=2", "--max-num-batched-tokens=16"]
    with Daemon(checkpoint("deepseek_v4"), *limits, *flags) as daemon:
        prompts = [random_tokens(20, seed) for seed in range(30)]
        turns = [
            p + list(daemon.sample(p, max_tokens=20, ignore_eos=True).token_ids) for p in prompts
        ]
        replies = [
            daemon.call("Generate", prompt_token_ids=t, sampling={"max_tokens": 1}) for t in turns
        ]
        assert {reply.cached_tokens for reply in replies} == {hits}
        assert (daemon.metric("window_evictions_total") == 0) == (hits > 0)


@pytest.mark.parametrize("caching", ["on", "off"])
@pytest.mark.parametrize(
    ("family", "again"),
    [("qwen3_moe", 1), *((name, 203 % 16) for name in ("deepseek_v4", "qwen3_5_moe", "gpt_oss"))],
)
def test_a_group_prefills_its_prompt_once(checkpoint, family, again, caching):
    with Daemon(checkpoint(family), f"--enable-prefix-caching={caching}") as daemon:
        sampling = {"n": 50, "max_tokens": 1}
        daemon.call("Generate", prompt_token_ids=random_tokens(203), sampling=sampling)
        # The others compute the last token again, for its logits; with a window or a state, the
        # last block.
        assert daemon.metric("iteration_tokens_total_sum") == 203 + 49 * again
