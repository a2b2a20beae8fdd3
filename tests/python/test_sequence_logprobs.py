"""sequence_logprobs gives the bits of token_logprobs, and never holds all the logits."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lockstep.torch import align, sequence_logprobs, token_logprobs
from lockstep.torch.layers import head
from tests.e2e.checkpoints import bits, make_model, random_tokens
from tests.families import FAMILIES
from tests.golden.models import VOCAB
from tests.python.equality import arrange, load

SEQUENCES = [random_tokens(length, seed=length) for length in (23, 1, 10)]
IDS = torch.tensor([random_tokens(12, seed) for seed in range(2)])


@pytest.fixture(autouse=True)
def chunks_of_five_tokens(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5 * VOCAB)


def entropy_of(logits, temperature):
    return torch.distributions.Categorical(logits=logits.double() / temperature).entropy()


@pytest.mark.quick
@pytest.mark.parametrize("flags", [[], ["--enable-rl", "--lm-head-fp32"]], ids=["bf16", "fp32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_the_daemons_bits(checkpoint, serve, family, flags):
    client = serve(checkpoint(family), *flags)
    model = align(load(checkpoint(family)), client)
    for layout in ("left", "packed"):
        inputs, places = arrange(SEQUENCES, layout)
        logprobs, entropy = sequence_logprobs(model, **inputs, temperature=0.7, return_entropy=True)
        logits = model(**inputs).logits[:, :-1]
        assert torch.equal(logprobs, token_logprobs(logits, inputs["input_ids"][:, 1:], 0.7))
        torch.testing.assert_close(entropy, entropy_of(logits, 0.7).float())
        for tokens, (row, start) in zip(SEQUENCES[::2], places[::2], strict=True):
            own = logprobs[row, start : start + len(tokens) - 1]
            assert bits(own.tolist()) == bits(client.score(tokens, temperature=0.7).logprobs)


@pytest.mark.parametrize("weights", [(1, 0), (0, 1), (1, -3)], ids=["logprobs", "entropy", "both"])
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_its_gradients_are_those_of_the_whole_logits_and_repeat(family, weights):
    model = align(make_model(family))
    labels = IDS.masked_fill(torch.arange(12) % 4 == 2, -100)
    kept = torch.stack([IDS[:, 1:], IDS[:, 1:] // 2, torch.full_like(IDS[:, 1:], -1)], 2)
    kept[0, :4] = -1

    def gradients(results):
        scales = torch.linspace(-1, 2, 11)
        pairs = zip(weights, results, strict=True)
        loss = sum(weight * (each * scales).sum() for weight, each in pairs if weight)
        return torch.autograd.grad(loss, list(model.parameters()))

    def chunked():
        return sequence_logprobs(
            model, IDS, None, 0.7, labels=labels, kept=kept, return_entropy=True
        )

    logits = model(IDS).logits[:, :-1]
    whole = (
        token_logprobs(logits, labels[:, 1:], 0.7, kept=kept),
        entropy_of(logits, 0.7) * (labels[:, 1:] != -100),
    )
    assert torch.equal(chunked()[0], whole[0])
    first, second = gradients(chunked()), gradients(chunked())
    assert all(map(torch.equal, first, second))
    for own, expected in zip(first, gradients(whole), strict=True):
        assert (own - expected).norm() <= 1e-5 * expected.norm() + 1e-6


def test_ignored_labels_give_zero_and_logits_to_keep_gives_the_last():
    model = align(make_model("llama"))
    everything = sequence_logprobs(model, IDS)
    labels = IDS.masked_fill(torch.arange(12) < 8, -100)
    logprobs, entropy = sequence_logprobs(model, IDS, labels=labels, return_entropy=True)
    assert torch.equal(logprobs[:, 7:], everything[:, 7:])
    assert not logprobs[:, :7].any()
    assert torch.equal(entropy != 0, logprobs != 0)
    assert torch.equal(sequence_logprobs(model, IDS, logits_to_keep=4), everything[:, 7:])
    assert sequence_logprobs(model, IDS[:, :1]).shape == (2, 0)

    sequence_logprobs(model, IDS, labels=torch.full_like(IDS, -100)).sum().backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_aux_loss_trains_the_routers_under_checkpointing(reentrant):
    plain, checkpointed = (align(make_model("qwen3_moe").train()) for _ in range(2))
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected = plain(IDS, output_router_logits=True).aux_loss
    _, aux_loss = sequence_logprobs(checkpointed, IDS, return_aux_loss=True)
    assert aux_loss == expected
    torch.autograd.backward([expected, aux_loss])
    first, second = (each.model.layers[2].mlp.gate.weight.grad for each in (plain, checkpointed))
    assert first.any()
    assert torch.equal(first, second)


def test_kept_sets_give_a_rollouts_processed_logprobs(checkpoint, client):
    prompt = SEQUENCES[2]
    options = {"top_k": 5, "logprobs_mode": "processed", "ignore_eos": True}
    [sample] = client.generate(prompt, max_tokens=7, **options).completions
    model = align(load(checkpoint("qwen3_moe")), client)
    ids = torch.tensor([prompt + sample.token_ids])
    logprobs = sequence_logprobs(model, ids, kept=[sample.kept_token_ids], logits_to_keep=7)
    assert bits(logprobs[0].tolist()) == bits(sample.logprobs)


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made under it held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes = {}, 0

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        for storage in (
            each.untyped_storage() for each in tree_leaves(out) if torch.is_tensor(each)
        ):
            self.live[StorageWeakRef(storage)] = storage.nbytes()
        self.live = {ref: size for ref, size in self.live.items() if not ref.expired()}
        self.bytes = max(self.bytes, sum(self.live.values()))
        return out


def test_a_step_holds_under_one_byte_for_each_added_logit(monkeypatch):
    vocabulary = 151936
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 16 * vocabulary)
    model = align(make_model("llama", vocab_size=vocabulary, num_hidden_layers=1).bfloat16())

    def peak(length):
        with Peak() as held:
            ids = torch.tensor([random_tokens(length)])
            sum(sequence_logprobs(model, ids, return_entropy=True)).sum().backward()
        model.zero_grad()
        return held.bytes

    assert peak(160) - peak(40) < 120 * vocabulary


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_ids": IDS[0]}, r"input_ids is torch.int64 of shape \[12\]"),
        ({"input_ids": IDS.tolist()}, "input_ids is a list"),
        ({"labels": IDS[:, 1:]}, "without shifting"),
        ({"labels": IDS - 400}, "labels holds -"),
        ({"logits_to_keep": 12}, "logits_to_keep is 12"),
        ({"temperature": -1}, "temperature is -1"),
        ({"kept": torch.zeros(2, 12, 1, dtype=torch.long)}, "need kept"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        sequence_logprobs(align(make_model("llama")), **{"input_ids": IDS} | options)


def test_it_needs_an_aligned_model_with_a_head():
    with pytest.raises(TypeError, match="align first"):
        sequence_logprobs(make_model("llama"), IDS)
    for body in (align(make_model("llama").model), align(make_model("llama")).model):
        with pytest.raises(TypeError, match="needs an LM head"):
            sequence_logprobs(body, IDS)
