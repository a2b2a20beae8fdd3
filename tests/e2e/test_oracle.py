"""The daemon against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.e2e import checkpoints
from tests.e2e.checkpoints import bits, load_in_transformers, random_tokens, transformers_logprobs
from tests.families import FAMILIES, INDEXER_FAMILIES, MOE_FAMILIES
from tests.harness.daemon import Daemon


def assert_fp32_matches(folder, record_property):
    tokens = random_tokens(600)  # more than one span of keys
    ends = [len(tokens)]

    def topk(scores, k, dim=-1):
        """Rounding decides between two unequal scores this close, so the comparison ends there."""
        if scores.shape[:-1] == (1, len(tokens)) and scores.shape[-1] > k:  # an indexer's
            gaps = -scores[0].sort(descending=True).values.diff()[:, k - 1]
            ends.extend(((gaps > 0) & (gaps < 1e-6)).nonzero().flatten().tolist())
        return checkpoints.lower_index_first(scores, k, dim)

    expected = transformers_logprobs(load_in_transformers(folder, torch.float64), tokens, 0.7, topk)
    assert min(ends) > 550
    with Daemon(folder, "--dtype=float32") as daemon:
        errors = np.abs(daemon.score(tokens, temperature=0.7).logprobs - expected)
    error = errors[: min(ends)].max()
    record_property("largest_error", float(error))
    assert error < 1e-4
    assert expected.std() > 0.5  # A flat distribution would hide faults.


@pytest.mark.quick
@pytest.mark.parametrize("family", FAMILIES)
def test_fp32_logprobs_are_within_1e_4_of_fp64(checkpoint, family, record_property):
    assert_fp32_matches(checkpoint(family), record_property)


@pytest.mark.parametrize(
    ("family", "options"),
    [(name, each) for name, family in FAMILIES.items() for each in family.variants],
)
def test_config_options_act_as_in_transformers(tmp_path, family, options, record_property):
    assert_fp32_matches(checkpoints.write(tmp_path, family, **options), record_property)


@pytest.mark.parametrize(
    ("family", "change"),
    [(name, each) for name, family in FAMILIES.items() for each in family.ignored],
)
def test_what_transformers_ignores_is_ignored(checkpoint, tmp_path, family, change):
    def outcome(folder):
        tokens = random_tokens(40)
        theirs = transformers_logprobs(load_in_transformers(folder, torch.float32), tokens)
        with Daemon(folder) as daemon:
            fingerprint = daemon.call("GetServerInfo").numerics_fingerprint
            return bits(theirs), bits(daemon.score(tokens).logprobs), fingerprint

    changed = checkpoints.edit_config(checkpoint(family), tmp_path / "changed", **change)
    assert outcome(changed) == outcome(checkpoint(family))


@pytest.mark.parametrize("family", INDEXER_FAMILIES)
def test_an_indexers_ties_go_to_the_earlier_key(tmp_path, family, record_property):
    """With one head, half of the scores are 0."""
    assert_fp32_matches(checkpoints.write(tmp_path, family, index_n_heads=1), record_property)

    def higher_index_first(scores, k, dim=-1):
        values, indices = checkpoints.lower_index_first(scores.flip(dim), k, dim)
        return torch.return_types.topk([values, scores.shape[dim] - 1 - indices])

    model, tokens = load_in_transformers(tmp_path, torch.float64), random_tokens(99)
    other = transformers_logprobs(model, tokens, topk=higher_index_first)
    assert np.abs(other - transformers_logprobs(model, tokens)).max() > 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_error_is_at_most_a_quarter_above_transformers_own(
    checkpoint, family, record_property
):
    # A flipped route is a rare, large error, so the means need many tokens to settle.
    texts = [random_tokens(256, seed) for seed in range(32)]

    def in_transformers(*how):
        model = load_in_transformers(checkpoint(family), *how)
        return np.array([transformers_logprobs(model, tokens) for tokens in texts])

    exact = in_transformers(torch.float64)
    with Daemon(checkpoint(family)) as daemon:
        ours = np.array([daemon.score(tokens).logprobs for tokens in texts])
    # The better of its two ways to add up experts.
    ways = ["eager", "batched_mm"] if family in MOE_FAMILIES else ["eager"]
    theirs = min(np.abs(in_transformers(torch.bfloat16, way) - exact).mean() for way in ways)
    ratio = np.abs(ours - exact).mean() / theirs
    record_property("error_ratio", float(ratio))
    assert ratio <= 1.25


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_routes_are_those_of_transformers(checkpoint, family):
    tokens = random_tokens(50)
    model = load_in_transformers(checkpoint(family), torch.float64)
    chosen = []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, args: chosen.append(args[1]))
    transformers_logprobs(model, tokens)
    expected = torch.stack(chosen, dim=1)[:-1].numpy()

    with Daemon(checkpoint(family), "--dtype=float32") as daemon:
        info = daemon.call("GetServerInfo")
        routes = np.reshape(
            daemon.score(tokens).routed_experts, (-1, info.moe_layers, info.experts_per_token)
        )
    assert np.sort(routes).tolist() == np.sort(expected).tolist()


def test_pretrained_greedy_text_in_fp32_equals_transformers(pretrained):
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompts = [
        tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True),
        "def fibonacci(n):",
    ]
    with Daemon(pretrained, "--dtype=float32", "--max-model-len=256") as daemon:
        sampling = {"temperature": 0, "max_tokens": 32}
        replies = [daemon.call("Generate", prompt=p, sampling=sampling) for p in prompts]

    model = load_in_transformers(pretrained, torch.float32)
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        expected = model.generate(ids, do_sample=False, max_new_tokens=32)[0, ids.shape[1] :]
        assert list(reply.prompt_token_ids) == ids[0].tolist()
        assert list(reply.completions[0].token_ids) == expected.tolist()
        assert reply.completions[0].text == tokenizer.decode(expected, skip_special_tokens=True)
