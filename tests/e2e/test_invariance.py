"""A sample's bits depend on nothing but the model, the precision and its own request."""

import pytest

from tests.e2e.calls import emulated, essence
from tests.e2e.checkpoints import bits, random_tokens
from tests.families import FAMILIES, and_the_rest
from tests.harness.daemon import Daemon

SETTINGS = [
    {},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0},
    {"temperature": 1.3, "top_k": 20, "min_p": 0.02, "repetition_penalty": 1.2},
]


def requests(lengths, max_tokens):
    return [
        (
            random_tokens(length, seed),
            SETTINGS[seed % len(SETTINGS)]
            | {"seed": seed, "max_tokens": max_tokens + seed, "ignore_eos": True},
        )
        for seed, length in enumerate(lengths)
    ]


def run_together(daemon, batch):
    calls = [
        daemon.start("Generate", prompt_token_ids=p, sampling=s, return_routed_experts=True)
        for p, s in batch
    ]
    return [essence(call.result().completions[0]) for call in calls]


def assert_scores_agree(daemon, batch, samples):
    calls = [
        daemon.start(
            "Score",
            token_ids=prompt + tokens,
            temperature=sampling.get("temperature"),
            return_routed_experts=True,
        )
        for (prompt, sampling), (tokens, _, _) in zip(batch, samples, strict=True)
    ]
    for call, (tokens, logprobs, routes) in zip(calls, samples, strict=True):
        assert bits(call.result().logprobs[-len(tokens) :]) == logprobs
        assert list(call.result().routed_experts) == routes


@pytest.mark.parametrize("precision", ["--enable-rl", "--enable-rl=false", "--dtype=float32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generate_equals_score_in_any_batch_chunk_size_and_thread_count(
    checkpoint, family, precision
):
    # Some cross a tile of keys while decoding, and one a span.
    batch = requests([1, 5, 60, 64, 130, 505, 17, 33], max_tokens=12)
    with Daemon(checkpoint(family), precision, "--threads=1") as daemon:
        alone = [essence(daemon.sample(prompt, **sampling)) for prompt, sampling in batch]
        for request, sample in zip(batch, alone, strict=True):
            assert_scores_agree(daemon, [request], [sample])

    for flags in [
        ["--threads=2"],
        ["--threads=1", "--max-num-batched-tokens=1", "--block-size=1"],
        # The KV cache holds the longest sequence and little else.
        ["--threads=3", "--max-num-batched-tokens=37", "--block-size=5", "--num-kv-blocks=106"],
    ]:
        with Daemon(checkpoint(family), precision, *flags) as daemon:
            assert run_together(daemon, batch) == alone, flags
            assert_scores_agree(daemon, batch, alone)


@pytest.mark.quick
def test_hundreds_of_samples_in_one_step_equal_their_seeds_alone(checkpoint):
    prompt = random_tokens(3)
    sampling = {"max_tokens": 4, "ignore_eos": True, "repetition_penalty": 1.5}
    with Daemon(checkpoint("granitemoe"), "--max-num-seqs=300") as daemon:
        reply = daemon.call(
            "Generate",
            prompt_token_ids=prompt,
            sampling=sampling | {"n": 300, "seed": 0},
            return_routed_experts=True,
        )
        for sample in reply.completions[::23]:
            assert essence(daemon.sample(prompt, seed=sample.seed, **sampling)) == essence(sample)


@pytest.mark.parametrize("family", FAMILIES)
def test_emulated_cuda_and_the_cpu_give_the_same_bits_in_fp32(checkpoint, family):
    folder = checkpoint(family, cuda_sizes=True)
    batch = requests([1, 62, 9, 20], max_tokens=3)
    with Daemon(folder, "--dtype=float32") as cpu:
        expected = run_together(cpu, batch)
    with emulated(folder, "--dtype=float32") as gpu:
        assert gpu.call("GetServerInfo").arithmetic == "fma"
        assert run_together(gpu, batch) == expected
        assert_scores_agree(gpu, batch, expected)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("family", "flags"),
    and_the_rest(
        [
            ("qwen3_moe", ["--enable-rl", "--high-precision-norm", "--lm-head-fp32"]),
            ("glm4_moe", []),
            ("glm_moe_dsa", []),
            ("deepseek_v4", ["--high-precision-norm"]),
        ],
        ["--enable-rl"],
    ),
)
def test_emulated_cuda_is_batch_invariant_in_bf16(checkpoint, family, flags):
    folder = checkpoint(family, cuda_sizes=True)
    batch = requests([1, 62, 9, 20], max_tokens=3)
    with emulated(folder, *flags) as gpu:
        assert gpu.call("GetServerInfo").arithmetic == "hopper"
        alone = [essence(gpu.sample(prompt, **sampling)) for prompt, sampling in batch]
    with emulated(folder, *flags, "--max-num-batched-tokens=19", "--block-size=3") as gpu:
        assert run_together(gpu, batch) == alone
        assert_scores_agree(gpu, batch, alone)
