"""Sampling values at the ends of their ranges, and calls that no load would let through."""

import grpc
import numpy as np
import pytest
import torch

from lockstep.torch import token_logprobs
from tests.e2e.calls import LONG, PROMPT, essence, refusal
from tests.e2e.checkpoints import VOCAB, bits, random_tokens
from tests.harness.daemon import Daemon

TINIEST, GREATEST = 1e-45, 3.4e38


@pytest.mark.parametrize("temperature", [TINIEST, 1e-30, 9.9e-7])
def test_a_temperature_too_small_to_divide_by_is_greedy(daemon, temperature):
    sample = daemon.sample(PROMPT, temperature=temperature, top_p=0.5, **LONG)
    assert essence(sample) == essence(daemon.sample(PROMPT, temperature=0, **LONG))
    score = daemon.score(PROMPT + list(sample.token_ids), temperature=temperature)
    assert bits(score.logprobs[-30:]) == bits(sample.logprobs)


@pytest.mark.parametrize("temperature", [TINIEST, 9.9e-7, 9.9999999e-7, 1e-6, GREATEST])
def test_the_trainer_treats_an_extreme_temperature_as_score_does(daemon, temperature):
    score = daemon.score(PROMPT, temperature=temperature, return_logits=True)
    logits = torch.tensor(score.logits).view(-1, VOCAB)
    trained = token_logprobs(logits, torch.tensor(PROMPT[1:]), temperature)
    assert bits(trained.tolist()) == bits(score.logprobs)


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1e-6, "repetition_penalty": 1e-3},
        {"temperature": GREATEST, "repetition_penalty": 1e3, "top_p": 0.5},
        {"top_p": TINIEST},
        {"top_p": 1 - 2**-24, "min_p": TINIEST, "top_k": 2**31 - 1},
        {"min_p": 1},
        {"min_tokens": 30, "stop_token_ids": range(1, VOCAB), "top_k": 5},
    ],
)
def test_extreme_values_give_tokens_with_finite_logprobs(daemon, sampling):
    for mode in ("TEMPERATURE", "PROCESSED"):
        request = {"sampling": LONG | sampling, "logprobs_mode": f"LOGPROBS_MODE_{mode}"}
        [sample] = daemon.call("Generate", prompt_token_ids=PROMPT, **request).completions
        assert np.isfinite(sample.logprobs).tolist() == [True] * 30


def test_leaving_out_the_kept_sets_changes_nothing_else(daemon):
    request = {"prompt_token_ids": PROMPT, "logprobs_mode": "LOGPROBS_MODE_PROCESSED"}
    request["sampling"] = LONG | {"top_p": 0.5, "seed": 1}
    [full] = daemon.call("Generate", **request).completions
    [bare] = daemon.call("Generate", omit_kept_token_ids=True, **request).completions
    assert essence(bare) == essence(full)
    assert (len(full.kept_counts), len(bare.kept_counts), len(bare.kept_token_ids)) == (30, 0, 0)


@pytest.mark.parametrize("flag", ["--max-output-mb", "--max-total-output-mb"])
def test_output_that_can_never_fit_is_a_bad_request(checkpoint, flag):
    def check(rpc, **fields):
        code, message = refusal(daemon.start(rpc, **fields), streamed=rpc == "GenerateStream")
        assert (code, f"{flag} is 1;" in message) == (grpc.StatusCode.INVALID_ARGUMENT, True)

    many, long = LONG | {"n": 400}, random_tokens(2000)
    with Daemon(checkpoint("llama"), f"{flag}=1") as daemon:
        check("Generate", prompt_token_ids=PROMPT, sampling=many, top_logprobs=20)
        check("GenerateStream", prompt_token_ids=long, prompt_logprobs=128)
        check("Score", token_ids=long, return_logits=True)
        assert daemon.metric("prompt_tokens_total") == 0

        # Only sampling tells how large the kept sets are.
        processed = {"logprobs_mode": "LOGPROBS_MODE_PROCESSED", "sampling": many | {"top_p": 0.99}}
        check("Generate", prompt_token_ids=PROMPT, **processed)
        assert 0 < daemon.metric("generation_tokens_total") < 400 * 30
