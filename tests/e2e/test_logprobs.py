"""The log-prob modes, the likeliest tokens and the kept set, against torch on Score's logits."""

import numpy as np
import pytest
import torch
import transformers

from tests.e2e.calls import PROMPT
from tests.e2e.checkpoints import VOCAB, bits

pytestmark = pytest.mark.quick

TOP = 6
SAMPLING = {"seed": 4, "max_tokens": 12, "ignore_eos": True, "temperature": 0.7}
TRUNCATIONS = [
    {},
    {"top_k": 4},
    {"top_p": 0.4},
    {"min_p": 0.2},
    {"top_k": 40, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.5},
]
PROCESSORS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def generate(daemon, mode, sampling):
    return daemon.call(
        "Generate",
        prompt_token_ids=PROMPT,
        sampling=sampling,
        logprobs_mode=f"LOGPROBS_MODE_{mode}",
        top_logprobs=TOP,
    ).completions[0]


@pytest.mark.parametrize(("mode", "temperature"), [("TEMPERATURE", 0.7), ("RAW", 1)])
def test_unprocessed_modes_ignore_truncation_and_equal_score(daemon, mode, temperature):
    sample = generate(daemon, mode, SAMPLING | TRUNCATIONS[-1])
    assert sample.token_ids == generate(daemon, "PROCESSED", SAMPLING | TRUNCATIONS[-1]).token_ids
    scored = daemon.score([*PROMPT, *sample.token_ids], temperature=temperature, top_logprobs=TOP)
    assert bits(sample.logprobs) == bits(scored.logprobs[-12:])
    assert bits(sample.top_logprobs) == bits(scored.top_logprobs[-12 * TOP :])
    assert sample.top_token_ids == scored.top_token_ids[-12 * TOP :]
    assert not sample.kept_counts


@pytest.mark.parametrize("truncation", TRUNCATIONS)
def test_the_processed_mode_follows_transformers(daemon, truncation):
    sampling = SAMPLING | truncation
    sample = generate(daemon, "PROCESSED", sampling)
    tokens = [*PROMPT, *sample.token_ids]
    logits = torch.tensor(daemon.score(tokens, return_logits=True).logits).reshape(-1, VOCAB)
    kept = np.split(sample.kept_token_ids, np.cumsum(sample.kept_counts))
    for i, position in enumerate(range(len(PROMPT), len(tokens))):
        # bf16 logits often tie, and ties go to the lower id.
        row = logits[position - 1 : position].double() - 1e-10 * torch.arange(VOCAB)
        for name, processor in PROCESSORS.items():
            if name in sampling:
                row = processor(sampling[name])(torch.tensor([tokens[:position]]), row)
        expected = row[0].log_softmax(0)
        survivors = expected.isfinite().nonzero()[:, 0].tolist()
        assert kept[i].tolist() == (survivors if truncation else [])
        assert sample.logprobs[i] == pytest.approx(expected[tokens[position]].item(), abs=1e-5)

        best = expected.topk(TOP)
        top = slice(i * TOP, (i + 1) * TOP)
        assert sample.top_logprobs[top] == pytest.approx(best.values.tolist(), abs=1e-5)
        assert (
            sample.top_token_ids[top][: len(survivors)] == best.indices[: len(survivors)].tolist()
        )


BIAS = {3: 2.5, 9: -100.0, PROMPT[0]: 1.25}
PENALTIES = [
    {"presence_penalty": 1.5},
    {"frequency_penalty": -0.75},
    {"logit_bias": BIAS},
    {"repetition_penalty": 0.5, "repetition_ignores_prompt": True},
    {"presence_penalty": -2, "frequency_penalty": 0.25, "repetition_penalty": 0.8}
    | {"logit_bias": BIAS, "min_tokens": 5, "stop_token_ids": [3, 4]},
]


@pytest.mark.parametrize("penalties", PENALTIES)
def test_bias_and_penalties_follow_openais_formula(daemon, penalties):
    sampling = SAMPLING | {"max_tokens": 40} | penalties
    sample = generate(daemon, "PROCESSED", sampling)
    tokens = [*PROMPT, *sample.token_ids]
    logits = torch.tensor(daemon.score(tokens, return_logits=True).logits).reshape(-1, VOCAB)
    repeat = transformers.RepetitionPenaltyLogitsProcessor(penalties.get("repetition_penalty", 1.0))
    first = len(PROMPT) if "repetition_ignores_prompt" in penalties else 0
    for i, position in enumerate(range(len(PROMPT), len(tokens))):
        row = logits[position - 1].double()
        for token, bias in penalties.get("logit_bias", {}).items():
            row[token] += bias
        row = repeat(torch.tensor([tokens[first:position]], dtype=torch.long), row[None])[0]
        counts = torch.tensor(sample.token_ids[:i], dtype=torch.long).bincount(minlength=VOCAB)
        row -= penalties.get("frequency_penalty", 0) * counts
        row -= penalties.get("presence_penalty", 0) * (counts > 0)
        if i < penalties.get("min_tokens", 0):
            row[penalties["stop_token_ids"]] = -torch.inf
        expected = (row / 0.7).log_softmax(0)
        assert sample.logprobs[i] == pytest.approx(expected[tokens[position]].item(), abs=1e-5)
        best = expected.topk(TOP).values.tolist()
        assert sample.top_logprobs[i * TOP : (i + 1) * TOP] == pytest.approx(best, abs=1e-4)
    plain = generate(daemon, "PROCESSED", SAMPLING | {"max_tokens": 40})
    assert bits(sample.logprobs) != bits(plain.logprobs)
