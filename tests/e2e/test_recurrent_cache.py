"""A hybrid model's prefix cache goes on from snapshots of its state, and changes no bit."""

import re

import pytest

from tests.e2e.calls import essence
from tests.e2e.checkpoints import edit_config, random_tokens, write
from tests.harness.daemon import Daemon, wait_until

BLOCK = 16
SAMPLING = {"max_tokens": 40, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("long"), "qwen3_5_moe", max_position_embeddings=8192)


@pytest.fixture(scope="module")
def cold(folder):
    with Daemon(folder, "--enable-rl", "--enable-prefix-caching=false") as daemon:
        yield daemon


def generate(daemon, prompt, **sampling):
    request = {"prompt_token_ids": prompt, "sampling": SAMPLING | sampling}
    return daemon.call("Generate", **request, return_routed_experts=True)


@pytest.mark.parametrize("emulated", [False, True])
def test_each_turn_computes_its_new_tokens_and_at_most_one_block_more(checkpoint, folder, emulated):
    """On a GPU, the step after a sample's stop has begun before the stop is known."""
    if emulated:
        folder, options = checkpoint("qwen3_5_moe", True), {"program": "lockstepd-emulated"}
        flags, history = ["--device=cuda", "--autotune=false", "--num-kv-blocks=64"], 5
    else:
        flags, options, history = [], {}, 4096
    replay = ["--arithmetic=hopper"] if emulated else []
    with (
        Daemon(folder, "--enable-rl", *flags, **options) as daemon,
        Daemon(folder, "--enable-rl", "--enable-prefix-caching=false", *replay) as cold,
    ):
        tokens = random_tokens(history)
        for turn, new in enumerate([0, 9, 16, 3]):
            tokens += random_tokens(new, seed=turn)
            stop = {"stop_token_ids": list(range(0, 301, 12)), "min_tokens": 12}
            reply = generate(daemon, tokens, **stop)
            assert essence(reply.completions[0]) == essence(
                generate(cold, tokens, **stop).completions[0]
            )
            assert len(tokens) - reply.cached_tokens <= (new + BLOCK if turn else history)
            tokens += reply.completions[0].token_ids


def test_a_shared_system_prompt_is_computed_twice_and_then_reused(folder, cold):
    prompts = [random_tokens(100) + random_tokens(30, seed) for seed in (1, 2, 3, 4)]
    with Daemon(folder, "--enable-rl") as daemon:
        replies = [generate(daemon, prompt) for prompt in prompts]
        assert daemon.metric("prefix_cache_recomputed_tokens_total") == 96
    assert [reply.cached_tokens for reply in replies] == [0, 0, 96, 96]
    assert essence(replies[3].completions[0]) == essence(generate(cold, prompts[3]).completions[0])


def test_a_cancelled_sample_leaves_its_last_snapshot(folder, cold):
    prompt = random_tokens(20)
    with Daemon(folder, "--enable-rl") as daemon:
        endless = SAMPLING | {"max_tokens": 8000}
        stream = daemon.start("GenerateStream", prompt_token_ids=prompt, sampling=endless)
        next(stream)
        stream.cancel()
        wait_until(lambda: daemon.metric("kv_cache_held_bytes") == 0)
        done = int(daemon.metric("generation_tokens_total"))
        tokens = prompt + list(generate(cold, prompt, max_tokens=done).completions[0].token_ids)
        reply = generate(daemon, tokens)
    assert len(tokens) - reply.cached_tokens <= BLOCK
    assert essence(reply.completions[0]) == essence(generate(cold, tokens).completions[0])


@pytest.mark.parametrize(("flags", "hits"), [([], 32), (["--num-state-snapshots=4"], 0)])
def test_snapshots_stay_within_their_budget(folder, flags, hits):
    with Daemon(folder, "--max-num-seqs=2", *flags) as daemon:
        prompts = [random_tokens(20, seed) for seed in range(20)]
        turns = [
            prompt + list(daemon.sample(prompt, max_tokens=20, ignore_eos=True).token_ids)
            for prompt in prompts
        ]
        replies = [
            daemon.call("Generate", prompt_token_ids=turn, sampling={"max_tokens": 1})
            for turn in turns
        ]
        assert {reply.cached_tokens for reply in replies} == {hits}
        assert (daemon.metric("state_evictions_total") == 0) == (hits > 0)


def test_a_linear_layer_holds_the_same_memory_at_any_length(tmp_path):
    layers = {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    write(tmp_path, "qwen3_5", **layers, max_position_embeddings=1 << 20)
    state = 6 * 13 * 11 * 4 + 3 * (2 * 2 * 13 + 6 * 11) * 2
    with Daemon(tmp_path) as daemon:
        for length in (1024, 32768):
            prompt, sampling = random_tokens(length), {"ignore_eos": True}
            stream = daemon.start("GenerateStream", prompt_token_ids=prompt, sampling=sampling)
            next(stream)
            # The step that leaves a block boundary holds the snapshot too.
            assert daemon.metric("kv_cache_held_bytes") in (state, 2 * state)
            stream.cancel()
            wait_until(lambda: daemon.metric("kv_cache_held_bytes") == 0)


def test_the_default_number_of_sequences_leaves_room_for_their_states(folder, tmp_path):
    sizes = {"linear_key_head_dim": 1024, "linear_value_head_dim": 1024}  # 50 MB a sequence
    large = edit_config(folder, tmp_path / "large", **sizes)
    with Daemon(large, "--load-format=dummy") as daemon:
        running, snapshots = re.findall(r"of (\d+) sequences .* and (\d+) snapshots", daemon.log)[0]
        assert 1 <= daemon.call("GetServerInfo").max_num_seqs == int(running) <= 28
        assert int(running) < int(snapshots) <= 56
    with Daemon(large, "--load-format=dummy", "--max-num-seqs=30") as daemon:
        assert daemon.call("GetServerInfo").max_num_seqs == 30
