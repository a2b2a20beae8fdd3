"""The Trace RPC. tests/python/test_first_difference.py holds every value to the trainer's."""

import grpc
import numpy as np
import pytest
import xxhash
from safetensors.torch import load_file

from tests.e2e.calls import LONG, PROMPT, emulated, essence, refusal
from tests.e2e.checkpoints import edit_tensors, random_tokens, write
from tests.families import FAMILIES
from tests.harness.daemon import Daemon, wait_until

TOKENS = random_tokens(45)
NOTHING = xxhash.xxh3_64_intdigest(b"")
# So small that prompts are chunked and sequences preempted.
CRAMPED = ["--max-num-batched-tokens=7", "--block-size=4", "--num-kv-blocks=14"]


def values_of(reply):
    return [(value.name, list(value.hashes)) for value in reply.values]


def trace(daemon, tokens=TOKENS, **fields):
    return values_of(daemon.call("Trace", token_ids=tokens, **fields))


def hashes(rows, dtype):
    return [xxhash.xxh3_64_intdigest(row.tobytes()) for row in np.asarray(rows, dtype)]


def from_position(values, first):
    return [(name, each[first:]) for name, each in values]


def in_a_crowd(client, tokens, requests):
    """Traces that start in one step with samples, which are returned too."""
    daemon = client.daemon
    client.pause("keep")
    calls = []
    for seed, fields in enumerate(requests):
        sampling = {"seed": seed, "max_tokens": 6, "ignore_eos": True}
        calls.append(daemon.start("Generate", prompt_token_ids=tokens[:9], sampling=sampling))
        calls.append(daemon.start("Trace", token_ids=tokens, **fields))
    wait_until(lambda: daemon.metric("num_requests_waiting") == len(calls))
    client.resume()
    samples = [essence(call.result().completions[0])[:2] for call in calls[::2]]
    return [values_of(call.result()) for call in calls[1::2]], samples


def assert_invariant(alone, client, tokens):
    expected = trace(alone, tokens)
    requests = [{}, {"first_position": 11}, {"first_position": 5, "decode_tokens": 9}]
    traces, samples = in_a_crowd(client, tokens, requests)
    assert traces == [from_position(expected, each.get("first_position", 0)) for each in requests]
    for seed, sample in enumerate(samples):
        own = alone.sample(tokens[:9], seed=seed, max_tokens=6, ignore_eos=True)
        assert sample == essence(own)[:2]


@pytest.mark.quick
def test_the_hashes_are_of_the_embeddings_routes_and_logits(daemon, checkpoint):
    reply = daemon.call("Trace", token_ids=TOKENS)
    info, values = daemon.call("GetServerInfo"), dict(values_of(reply))
    assert (reply.weight_version, reply.weight_hash) == (info.weight_version, info.weight_hash)

    table = load_file(checkpoint("qwen3_moe") / "model.safetensors")["model.embed_tokens.weight"]
    assert values["embedding"] == hashes(table[TOKENS].float(), "<f4")
    score = daemon.score([*TOKENS, 0], return_logits=True)
    assert values["head.logits"] == hashes(np.reshape(score.logits, (len(TOKENS), -1)), "<f4")
    routes = np.reshape(score.routed_experts, (len(TOKENS), info.moe_layers, -1))
    routed = [each for name, each in values.items() if name.endswith("mlp.router.expert_ids")]
    assert routed == [hashes(routes[:, layer], "<i4") for layer in range(info.moe_layers)]


def test_a_position_without_an_entry_or_a_selection_has_the_hash_of_no_bytes(checkpoint):
    with Daemon(checkpoint("deepseek_v4")) as daemon:
        values = dict(trace(daemon))

    def present(name):
        return [position for position, each in enumerate(values[name]) if each != NOTHING]

    assert present("layers.2.attn.compressed_kv") == [9, 19, 29, 39]
    assert present("layers.1.attn.indexer.k") == list(range(3, 45, 4))
    assert present("layers.1.attn.indexer.selection") == list(range(15, 45))  # 3 of 4 entries


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trace_is_the_same_in_any_batch_and_changes_no_sample(checkpoint, serve, family):
    alone = serve(checkpoint(family), "--enable-rl").daemon
    client = serve(checkpoint(family), "--enable-rl", *CRAMPED)
    assert_invariant(alone, client, TOKENS)


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v4"])
def test_ranks_give_the_trace_of_one_process(checkpoint, serve, family):
    alone = serve(checkpoint(family), "--enable-rl").daemon
    client = serve(checkpoint(family), "--enable-rl", "--expert-parallel-size=3", *CRAMPED)
    assert_invariant(alone, client, TOKENS)


@pytest.mark.parametrize(("family", "ranks"), [("qwen3_moe", 1), ("glm_moe_dsa", 2)])
def test_on_cuda_traces_run_between_graphs(checkpoint, serve, family, ranks):
    folder = checkpoint(family, cuda_sizes=True)
    flags = ["--enable-rl", "--num-kv-blocks=64", "--max-num-seqs=8", "--device=cuda"]
    flags += [f"--expert-parallel-size={ranks}"] if ranks > 1 else []
    client = serve(folder, *flags, program="lockstepd-emulated")
    with emulated(folder, "--enable-rl", "--num-kv-blocks=64") as alone:
        assert_invariant(alone, client, TOKENS[:18])


def test_a_preempted_trace_goes_on_where_it_was(checkpoint, serve):
    client = serve(checkpoint("qwen3_moe"), "--enable-rl", *CRAMPED)
    daemon = client.daemon
    expected = trace(daemon)
    client.pause("keep")
    calls = [daemon.start("Trace", token_ids=TOKENS, decode_tokens=40) for _ in range(3)]
    wait_until(lambda: daemon.metric("num_requests_waiting") == 3)
    client.resume()
    assert [values_of(call.result()) for call in calls] == [expected] * 3
    assert daemon.metric("num_preemptions_total") > 0


def test_decoded_tokens_take_a_step_each_and_nothing_comes_from_the_prefix_cache(checkpoint):
    with Daemon(checkpoint("llama")) as daemon:
        daemon.sample(TOKENS, max_tokens=1)
        steps = daemon.metric("iteration_tokens_total_count")
        tokens = daemon.metric("iteration_tokens_total_sum")
        trace(daemon, first_position=40, decode_tokens=8)
        assert daemon.metric("iteration_tokens_total_count") == steps + 9
        assert daemon.metric("iteration_tokens_total_sum") == tokens + len(TOKENS)


@pytest.mark.parametrize(("family", "blocks"), [("llama", 400), ("deepseek_v4", 130)])
def test_long_traces_share_few_positions_a_step(checkpoint, serve, family, blocks):
    tokens, flags = random_tokens(300), ["--block-size=4", f"--num-kv-blocks={blocks}"]
    client = serve(checkpoint(family), "--enable-rl", *flags)
    daemon = client.daemon
    expected = trace(daemon, tokens)
    assert daemon.metric("iteration_tokens_total_count") == 3
    assert trace(daemon, tokens, first_position=200) == from_position(expected, 200)
    assert daemon.metric("iteration_tokens_total_count") == 4
    assert in_a_crowd(client, tokens, [{}] * 3)[0] == [expected] * 3
    steps = daemon.metric("iteration_tokens_total_count")
    assert steps >= 4 + 3 * len(tokens) // (128 + 3)


def test_a_trace_that_an_update_interrupts_starts_again(checkpoint, serve, tmp_path):
    def double(tensors):
        tensors["model.embed_tokens.weight"] *= 2

    other = edit_tensors(checkpoint("llama"), tmp_path / "other", double)
    tokens, client = random_tokens(2000), serve(checkpoint("llama"), "--enable-rl")
    daemon = client.daemon
    for _ in range(100):
        call = daemon.start("Trace", token_ids=tokens, decode_tokens=1999)
        wait_until(lambda call=call: call.done() or daemon.metric("num_requests_running"))
        client.pause("keep")
        if daemon.metric("num_requests_running"):
            break
        client.resume()
    weights = client.update_weights_from_disk(other, "new")
    client.resume()
    assert (call.result().weight_version, call.result().weight_hash) == ("new", weights.hash)
    assert values_of(call.result()) == trace(daemon, tokens)


def test_values_that_are_not_finite_are_traced_and_reach_no_other_request(checkpoint, tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][0, 0] = 100
        tensors["model.layers.0.input_layernorm.weight"][0] = 3e38

    prefix = [token or 1 for token in TOKENS]
    with Daemon(edit_tensors(checkpoint("llama"), tmp_path / "nan", poison)) as daemon:
        assert "NaN" in refusal(daemon.start("Score", token_ids=[5, 0, 5]))[1]
        assert trace(daemon, [*prefix, 0])[-1][0] == "head.logits"
        sampling = LONG | {"max_tokens": 1}
        assert (
            daemon.call("Generate", prompt_token_ids=prefix, sampling=sampling).cached_tokens == 0
        )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "token_ids has 0 tokens"),
        ({"token_ids": [1, -1]}, "token_ids: token 1 is -1"),
        ({"token_ids": PROMPT, "first_position": 6}, "first_position is 6; expected 0 to 5"),
        ({"token_ids": PROMPT, "first_position": -1}, "first_position is -1"),
        ({"token_ids": PROMPT, "decode_tokens": 6}, "decode_tokens is 6; expected 0 to 5"),
        ({"token_ids": PROMPT, "decode_tokens": -1}, "decode_tokens is -1"),
    ],
)
def test_a_bad_request_names_its_field(daemon, fields, message):
    code, details = refusal(daemon.start("Trace", **fields))
    assert (code, details[: len(message)]) == (grpc.StatusCode.INVALID_ARGUMENT, message)


def test_a_reply_that_is_too_large_is_refused_before_it_is_computed(tmp_path):
    folder = write(tmp_path, "llama", num_hidden_layers=4, max_position_embeddings=5000)
    with Daemon(folder, "--max-output-mb=1") as daemon:
        _, message = refusal(daemon.start("Trace", token_ids=[1] * 4100))
        assert message.startswith("first_position is 0; expected 4 to 4099")
        _, message = refusal(daemon.start("Trace", token_ids=[1] * 4096))
        assert "--max-output-mb is 1" in message
        assert daemon.metric("iteration_tokens_total_count") == 0
