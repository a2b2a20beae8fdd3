"""token_logprobs over a rollout's kept sets."""

import contextlib

import numpy as np
import pytest
import torch

from lockstep.torch import align, token_logprobs
from tests.e2e.checkpoints import bits, random_tokens
from tests.python.equality import emulated_kernels, load

PROMPT = random_tokens(5)
TEMPERATURE = 0.7
TRUNCATIONS = [
    {"top_p": 0.8},
    {"top_k": 5},
    {"min_p": 0.2},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.05},
    # The kept sets lack the stop tokens while a sample is too short.
    {"top_k": 200, "min_tokens": 3, "stop_token_ids": range(100)},
]


def sample_of(client, tokens=4, **options):
    options |= {"seed": 1, "ignore_eos": True, "logprobs_mode": "processed"}
    group = client.generate(PROMPT, max_tokens=tokens, temperature=TEMPERATURE, **options)
    return group.completions[0]


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.quick), "emulated"])
def test_kept_sets_give_the_processed_log_probs(checkpoint, serve, device):
    folder, emulated = checkpoint("qwen3_moe", cuda_sizes=True), device == "emulated"
    flags = ["--enable-rl", "--num-kv-blocks=16", f"--device={'cuda' if emulated else 'cpu'}"]
    client = serve(folder, *flags, program="lockstepd-emulated" if emulated else "lockstepd")
    with emulated_kernels() if emulated else contextlib.nullcontext():
        model = align(load(folder), client)
        for truncation in TRUNCATIONS:
            sample = sample_of(client, **truncation)
            ids = torch.tensor(PROMPT + sample.token_ids)
            logits, tokens = model(ids[None]).logits[0, len(PROMPT) - 1 : -1], ids[len(PROMPT) :]
            own = token_logprobs(logits, tokens, TEMPERATURE, kept=sample.kept_token_ids)
            assert bits(own.tolist()) == bits(sample.logprobs), truncation
            assert (own > token_logprobs(logits, tokens, TEMPERATURE)).all()


@pytest.mark.quick
def test_a_padded_batch_takes_each_samples_sets_as_they_come(checkpoint, client):
    samples = [sample_of(client, 6, top_p=0.5), sample_of(client, 2, top_k=3), sample_of(client)]
    ids = torch.tensor([PROMPT + (each.token_ids + [0] * 6)[:6] for each in samples])
    logits = align(load(checkpoint("qwen3_moe")), client)(ids).logits[:, :-1]
    kept, start = [each.kept_token_ids for each in samples], len(PROMPT) - 1
    completions = token_logprobs(logits[:, start:], ids[:, start + 1 :], TEMPERATURE, kept=kept)
    with_prompts = [[None] * start + sets for sets in kept]
    whole = token_logprobs(logits, ids[:, 1:], TEMPERATURE, kept=with_prompts)
    assert torch.equal(whole[:, start:], completions)
    for row, sample in zip(completions.tolist(), samples, strict=True):
        assert bits(row[: len(sample.token_ids)]) == bits(sample.logprobs)


@pytest.mark.quick
def test_the_gradient_is_that_of_a_softmax_over_the_set():
    torch.manual_seed(0)
    logits, weights = torch.randn(2, 2, 9, requires_grad=True), torch.randn(2, 2)
    tokens = torch.tensor([[0, 8], [3, 4]])
    kept = torch.tensor([[[0, 5, 7], [2, 8, -1]], [[-1, -1, -1], [4, -1, -1]]])
    (token_logprobs(logits, tokens, 0.5, kept=kept) * weights).sum().backward()

    exact = logits.detach().double().requires_grad_()
    for place in np.ndindex(2, 2):
        ids = [token for token in kept[place].tolist() if token >= 0] or list(range(9))
        logprob = (exact[place][ids] / 0.5).log_softmax(0)[ids.index(tokens[place])]
        (logprob * weights[place]).backward()
    assert torch.equal(logits.grad == 0, exact.grad == 0)
    torch.testing.assert_close(logits.grad, exact.grad.float())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kept", "message"),
    [
        ([[[1], [2], [4, 5]]], r"token_ids\[0, 2\] is 3, which is not in its kept set"),
        ([[[1], [2]]], "sets for 2 positions, and token_ids has 3"),
        ([[[1], [2], [3], [4]]], "sets for 4 positions, and token_ids has 3"),
        ([[1], [2], [3]], r"kept has 3 entries, and token_ids the shape \[1, 3\]"),
        ([[1, 2, 3]], r"kept\[0\]\[0\] is 1; .* need a set"),
        ([[[[1]], [2], [3]]], "nested deeper"),
        ([[[1.0], [2], [3]]], "expected token ids"),
        ([[[1, 9], [2], [3]]], "kept holds 9; the vocabulary runs from 0 to 8"),
        ([[[1, -100], [2], [3]]], "kept holds -100"),
        (torch.tensor([[1, 2, 3]]), r"got torch.int64 of \[1, 3\]"),
        (torch.ones(1, 3, 9, dtype=torch.bool), "got torch.bool"),
    ],
)
def test_sets_that_do_not_fit_the_tokens_are_refused(kept, message):
    with pytest.raises((ValueError, IndexError), match=message):
        token_logprobs(torch.zeros(1, 3, 9), torch.tensor([[1, 2, 3]]), kept=kept)
