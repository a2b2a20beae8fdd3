"""The Inference service's behaviour, through Python's gRPC."""

import json
import math

import grpc
import numpy as np
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.e2e.calls import ENDLESS, LONG, PROMPT, join, refusal
from tests.e2e.checkpoints import (
    VOCAB,
    bits,
    byte_tokenizer,
    edit_config,
    edit_tensors,
    random_tokens,
)
from tests.harness.daemon import SERVICE, Daemon

pytestmark = pytest.mark.quick


def test_health_and_reflection(daemon):
    health = health_pb2_grpc.HealthStub(daemon.channel)
    for service in ("", SERVICE):
        reply = health.Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
    reflection = ProtoReflectionDescriptorDatabase(daemon.channel)
    assert SERVICE in reflection.get_services()
    assert reflection.FindFileContainingSymbol("grpc.health.v1.Health").service[0].name == "Health"


def test_a_stream_adds_up_to_the_unary_reply(daemon):
    request = {
        "prompt_token_ids": PROMPT,
        "sampling": LONG | {"n": 3, "seed": 1},
        "return_routed_experts": True,
    }
    messages = list(daemon.start("GenerateStream", **request))
    assert [token for message in messages for token in message.prompt_token_ids] == PROMPT
    whole = daemon.call("Generate", **request).completions
    assert join(messages) == list(whole)
    assert [len(sample.routed_experts) for sample in whole] == [(6 + 30 - 1) * 2 * 3] * 3


def test_seeds_replay_their_samples_and_samples_differ(daemon):
    def group(**seed):
        sampling = LONG | {"n": 4} | seed
        return daemon.call("Generate", prompt_token_ids=PROMPT, sampling=sampling).completions

    samples = [*group(seed=0), *group(seed=1), *group(), *group()]
    assert [samples[0].seed, samples[4].seed] == [0, 1]
    assert len({tuple(sample.token_ids) for sample in samples}) == 16
    for sample in samples:
        assert daemon.sample(PROMPT, seed=sample.seed, **LONG).token_ids == sample.token_ids


def test_a_resubmitted_sample_continues_as_if_unbroken(daemon):
    sampling = {"seed": 3, "ignore_eos": True, "repetition_penalty": 1.3}
    whole = daemon.sample(PROMPT, max_tokens=30, **sampling)
    rest = daemon.sample(PROMPT + whole.token_ids[:11], max_tokens=19, **sampling)
    assert list(rest.token_ids) == whole.token_ids[11:]
    assert bits(rest.logprobs) == bits(whole.logprobs[11:])


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0.6}, {"top_k": 5}, {"top_p": 0.3}, {"min_p": 0.4}]
)
def test_samples_fit_the_distribution_that_transformers_would_use(daemon, sampling):
    from transformers import (
        MinPLogitsWarper,
        TemperatureLogitsWarper,
        TopKLogitsWarper,
        TopPLogitsWarper,
    )

    [(name, value)] = sampling.items()
    warper = {
        "temperature": TemperatureLogitsWarper,
        "top_k": TopKLogitsWarper,
        "top_p": TopPLogitsWarper,
        "min_p": MinPLogitsWarper,
    }[name](value)
    logits = torch.tensor(daemon.score([*PROMPT, 0], return_logits=True).logits[-VOCAB:])
    # bf16 logits often tie, and ties go to the lower id.
    untied = logits.double() - 1e-9 * torch.arange(VOCAB)
    expected = 4000 * warper(None, untied[None])[0].softmax(0).numpy()

    request = sampling | {"n": 4000, "max_tokens": 1, "seed": 0}
    samples = daemon.call("Generate", prompt_token_ids=PROMPT, sampling=request).completions
    counts = np.bincount([sample.token_ids[0] for sample in samples], minlength=VOCAB)
    kept = expected > 0
    assert counts[~kept].sum() == 0
    chi_square = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_square < kept.sum() + 5 * math.sqrt(2 * kept.sum())


def test_greedy_sampling_under_a_repetition_penalty_follows_transformers(daemon):
    from transformers import RepetitionPenaltyLogitsProcessor

    plain = daemon.sample(PROMPT, temperature=0, **LONG)
    sample = daemon.sample(PROMPT, temperature=0, repetition_penalty=1.7, **LONG)
    assert sample.token_ids != plain.token_ids
    tokens = PROMPT + list(sample.token_ids)
    logits = torch.tensor(daemon.score(tokens, return_logits=True).logits).reshape(-1, VOCAB)
    penalize = RepetitionPenaltyLogitsProcessor(1.7)
    for i in range(len(PROMPT), len(tokens)):
        assert tokens[i] == penalize(torch.tensor([tokens[:i]]), logits[i - 1 : i]).argmax()


def test_stop_tokens_and_min_tokens(daemon):
    free = daemon.sample(PROMPT, seed=5, **LONG)
    assert free.finish_reason == "length"
    stop = {"seed": 5, "stop_token_ids": [free.token_ids[4]]} | LONG
    stopped = daemon.sample(PROMPT, **stop)
    assert (list(stopped.token_ids), stopped.finish_reason) == (free.token_ids[:5], "stop")

    nearly_all = list(range(1, VOCAB))
    held = daemon.sample(PROMPT, min_tokens=3, stop_token_ids=nearly_all, temperature=0)
    assert held.token_ids[:3] == [0, 0, 0]
    assert len(held.token_ids) == 4


def test_generation_config_gives_eos_ids_and_no_sampling_defaults(checkpoint, daemon, tmp_path):
    free = daemon.sample(PROMPT, seed=5, **LONG).token_ids
    folder = edit_config(checkpoint("qwen3_moe"), tmp_path / "model", eos_token_id=None)
    settings = {"eos_token_id": [free[6], free[9]], "temperature": 0.1, "top_k": 1}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    with Daemon(folder, "--enable-rl", "--max-model-len=20") as other:
        assert other.sample(PROMPT, seed=5).token_ids == free[:7]
        filled = other.sample(PROMPT, seed=5, ignore_eos=True)
        assert (filled.token_ids, filled.finish_reason) == (free[:14], "length")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt_token_ids": []}, "prompt_token_ids"),
        ({"prompt_token_ids": [1, VOCAB]}, "prompt_token_ids"),
        ({"prompt_token_ids": [-1]}, "prompt_token_ids"),
        ({"prompt_token_ids": [1] * 2048}, "prompt_token_ids"),
        ({"top_logprobs": 129}, "top_logprobs"),
        ({"top_logprobs": -1}, "top_logprobs"),
        ({"prompt_logprobs": 129}, "prompt_logprobs"),
        ({"sampling": {"min_tokens": 1, "stop_token_ids": range(VOCAB)}}, "sampling.min_tokens"),
        ({"logprobs_mode": 9}, "logprobs_mode"),
        ({"request_id": "x" * 1025}, "request_id"),
        ({"prompt": "both"}, "prompt and prompt_token_ids"),
        ({"prompt": "text", "prompt_token_ids": []}, "prompt needs a tokenizer"),
        *[
            ({"sampling": {name: value}}, f"sampling.{name}")
            for name, values in {
                "max_tokens": [-1, 2043],
                "min_tokens": [-1, 2043],
                "temperature": [-1, math.nan, math.inf],
                "top_k": [-1],
                "top_p": [0, 1.1, math.nan],
                "min_p": [-0.1, 2],
                "repetition_penalty": [0, math.inf],
                "presence_penalty": [-2.5, math.nan],
                "frequency_penalty": [2.5, math.nan],
                "logit_bias": [{VOCAB: 1}, {-1: 1}, {1: 101}, {1: math.nan}],
                "n": [0, 4097],
                "stop": [["x"]],
                "stop_token_ids": [[VOCAB], [1] * 4097],
            }.items()
            for value in values
        ],
    ],
)
def test_a_bad_generate_request_names_its_field(daemon, fields, named):
    for rpc in ("Generate", "GenerateStream"):
        call = daemon.start(rpc, **({"prompt_token_ids": PROMPT} | fields))
        code, message = refusal(call, streamed=rpc == "GenerateStream")
        assert code == grpc.StatusCode.INVALID_ARGUMENT
        assert message.startswith(named)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [1, VOCAB]}, "token_ids"),
        ({"token_ids": [1] * 2049}, "token_ids"),
        ({"token_ids": PROMPT, "temperature": -1}, "temperature"),
    ],
)
def test_a_bad_score_request_names_its_field(daemon, fields, named):
    code, message = refusal(daemon.start("Score", **fields))
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert message.startswith(named)


def test_score_takes_one_token_up_to_a_full_context(daemon):
    assert [len(daemon.score(random_tokens(n)).logprobs) for n in (1, 2, 2048)] == [0, 1, 2047]


def test_tokenize_needs_a_tokenizer(daemon):
    assert refusal(daemon.start("Tokenize", text="x"))[0] == grpc.StatusCode.FAILED_PRECONDITION


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v4"])
def test_other_requests_carry_on_beside_bad_ones(checkpoint, tmp_path, family):
    def poison(tensors):
        """Token 0 alone has a first feature, which the first norm's weight makes overflow."""
        [embedding] = (tensors[name] for name in tensors if "embed" in name)
        norms = ("layers.0.input_layernorm.weight", "layers.0.attn_norm.weight")
        [norm] = (tensors[name] for name in tensors if name.endswith(norms))
        embedding[:, 0] = 0
        embedding[0, 0] = 100
        norm[0] = 3e38

    sampling = {"seed": 1, "max_tokens": 400, "min_tokens": 400, "stop_token_ids": [0]}
    with Daemon(edit_tensors(checkpoint(family), tmp_path / "nan", poison)) as daemon:
        expected = daemon.call("Generate", prompt_token_ids=PROMPT, sampling=sampling)
        good = daemon.start("GenerateStream", prompt_token_ids=PROMPT, sampling=sampling)
        first = next(good)
        invalid = daemon.start("Generate", prompt_token_ids=[VOCAB])
        not_a_number = daemon.start("Generate", prompt_token_ids=[5, 0, 5], sampling={"n": 3})
        assert refusal(invalid)[0] == grpc.StatusCode.INVALID_ARGUMENT
        assert "NaN" in refusal(not_a_number)[1]
        assert "NaN" in refusal(daemon.start("Score", token_ids=[5, 0, 5]))[1]
        assert join([first, *good]) == list(expected.completions)

        # A NaN must not reach another request through the blocks of a common prefix.
        prefix = [token or 1 for token in random_tokens(40, seed=9)]
        bad = daemon.start("Generate", prompt_token_ids=[*prefix, 0, 5])
        innocent = daemon.sample(prefix, **sampling)
        assert "NaN" in refusal(bad)[1]
        scored = daemon.score(prefix + list(innocent.token_ids))
        assert bits(innocent.logprobs) == bits(scored.logprobs[-400:])
        assert innocent.routed_experts == scored.routed_experts


def test_abort_returns_the_partial_output(daemon):
    stream = daemon.start(
        "GenerateStream", request_id="a", prompt_token_ids=PROMPT, sampling=ENDLESS | {"seed": 2}
    )
    first = next(stream)
    daemon.call("Abort", request_id="a")
    samples = join([first, *stream])
    assert [sample.finish_reason for sample in samples] == ["abort"] * ENDLESS["n"]
    partial = samples[0].token_ids
    assert (
        daemon.sample(PROMPT, seed=2, max_tokens=len(partial), ignore_eos=True).token_ids == partial
    )


def test_a_cancelled_stream_makes_way_for_the_next_request(checkpoint):
    with Daemon(checkpoint("llama"), "--max-num-seqs=1") as daemon:
        stream = daemon.start("GenerateStream", prompt_token_ids=PROMPT, sampling=ENDLESS)
        next(stream)
        waiting = daemon.start("Generate", prompt_token_ids=PROMPT, sampling=LONG)
        stream.cancel()
        assert waiting.result().completions[0].finish_reason == "length"


def test_a_deadline_frees_the_blocks(daemon):
    call = daemon.start("Generate", timeout=0.5, prompt_token_ids=PROMPT, sampling=ENDLESS)
    assert refusal(call)[0] == grpc.StatusCode.DEADLINE_EXCEEDED
    finished = daemon.metric("request_success_total")
    daemon.wait_until_idle()
    assert daemon.metric("request_success_total") - finished < ENDLESS["n"] / 2


STORY = {"prompt": "Once upon a time", "sampling": {"temperature": 0, "max_tokens": 24}}


def test_text_round_trips(text_daemon):
    text = "Grüße, 世界 🌍\t\n  x"
    ids = text_daemon.call("Tokenize", text=text).token_ids
    assert text_daemon.call("Detokenize", token_ids=ids).text == text
    code, message = refusal(text_daemon.start("Detokenize", token_ids=[10**6]))
    assert (code, message[:9]) == (grpc.StatusCode.INVALID_ARGUMENT, "token_ids")


def test_streamed_text_never_splits_a_character(text_daemon):
    request = STORY | {"prompt": "🦒🦒🦒🦒🦒🦒🦒"}
    [sample] = join(text_daemon.start("GenerateStream", **request))
    assert "🦒🦒" in sample.text
    assert len(text_daemon.call("Tokenize", text="🦒").token_ids) > 1
    assert sample.text == text_daemon.call("Detokenize", token_ids=sample.token_ids).text


def test_a_stop_string_across_tokens_ends_the_text_before_it(text_daemon):
    [free] = text_daemon.call("Generate", **STORY).completions
    cut = len(text_daemon.call("Detokenize", token_ids=free.token_ids[:9]).text) - 1
    stop = free.text[cut : cut + 8]
    request = STORY | {"sampling": STORY["sampling"] | {"stop": [stop]}}
    [stopped] = join(text_daemon.start("GenerateStream", **request))
    assert (stopped.text, stopped.finish_reason) == (free.text[:cut], "stop")
    assert stop in text_daemon.call("Detokenize", token_ids=stopped.token_ids).text


def test_an_id_with_no_text_passes_through(checkpoint, tmp_path):
    folder = edit_config(checkpoint("llama"), tmp_path / "model")
    tokenizer = byte_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    with Daemon(folder) as daemon:
        reply = daemon.call(
            "Generate", prompt_token_ids=[VOCAB - 1], sampling=LONG | {"max_tokens": 99, "seed": 0}
        )
    [sample] = reply.completions
    assert reply.prompt_token_ids == [VOCAB - 1]
    assert max(sample.token_ids) >= 256
    assert sample.text == tokenizer.decode(list(sample.token_ids))
