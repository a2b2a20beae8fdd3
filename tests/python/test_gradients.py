"""Backward is that of the stock model, and is repeatable."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lockstep.torch
from lockstep.torch import _attention, _gemm, align, token_logprobs
from tests.e2e.checkpoints import load_in_transformers, make_model, random_tokens, write
from tests.families import FAMILIES, SHARED_KEY_FAMILIES
from tests.python.equality import arrange, load

SEQUENCES = [random_tokens(length, seed=length) for length in (70, 5, 33)]
SEQUENCES += [random_tokens(33, seed) for seed in (1, 2)]
ROUNDOFF = 2.0**-24


@pytest.fixture(params=[False, True], ids=["fp32 GEMMs", "bf16 GEMMs"])
def either_gemm(request, monkeypatch):
    """Backward as on a CPU without bf16 instructions, and as on one with them or on a GPU."""
    monkeypatch.setattr(_gemm, "has_bf16_gemm", lambda _: request.param)


def stock_logprobs(logits, ids, temperature):
    return (logits / temperature).log_softmax(-1).gather(-1, ids[..., None])[..., 0]


def train_step(model, logprobs_of, inputs):
    """Everything that one SGD step reads or writes, by name."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"].bool()
    embedded = model.get_input_embeddings()(ids)
    embedded.retain_grad()
    if model.config.model_type == "deepseek_v4":  # It routes by token id.
        with model.get_input_embeddings().register_forward_hook(lambda *_: embedded):
            logits = model.train()(ids, attention_mask=mask).logits
    else:
        logits = model.train()(inputs_embeds=embedded, attention_mask=mask).logits
    logprobs = logprobs_of(logits[:, :-1], ids[:, 1:], 0.7)[mask[:, :-1] & mask[:, 1:]]
    advantages = torch.arange(len(logprobs)).cos()
    (advantages * logprobs).mean().backward()
    results = {"logits": logits[mask], "logprobs": logprobs, "inputs": embedded.grad}
    results |= {
        f"{name}.grad": each.grad
        for name, each in model.named_parameters()
        if each.grad is not None
    }
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    results |= model.state_dict()
    return {name: each.detach().double() for name, each in results.items()}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [*((family, {}) for family in FAMILIES), ("qwen3_moe", {"norm_topk_prob": False})],
)
def test_fp32_is_as_near_to_fp64_as_stock_autograd_is(tmp_path, monkeypatch, family, overrides):
    """The tolerance is derived from the inputs: it is how far rounding takes the stock fp32 model.

    Ours makes as many roundings in another order, so its error is another sample of that size. The
    factor covers the spread of two such samples. A wrong term would be off by 10^4 times as much.
    """
    monkeypatch.setitem(_attention.BLOCK_SCORES, "cpu", 15000)  # 70 is split, 33s are paired.
    folder = write(tmp_path, family, **overrides)
    inputs, _ = arrange(SEQUENCES, "right")
    exact, stock = (
        train_step(load_in_transformers(folder, dtype), stock_logprobs, inputs)
        for dtype in (torch.float64, torch.float32)
    )
    ours = train_step(align(load(folder, torch.float32)), token_logprobs, inputs)
    assert ours.keys() == exact.keys()
    # The largest error of one or three numbers is too erratic a measure. The next test has these.
    for name, truth in exact.items():
        if name.endswith("scale.grad"):
            continue
        size = truth.abs().max()
        tolerance = 4 * max((stock[name] - truth).abs().max(), ROUNDOFF * size)
        assert 0 < tolerance < 1e-4 * size, name
        assert (ours[name] - truth).abs().max() <= tolerance, name


def test_a_hyper_connections_scale_has_the_gradient_that_its_projection_implies(checkpoint):
    """Only their product counts, so scale * its gradient is the sum of fn * its gradient."""
    model = align(load(checkpoint("deepseek_v4"), torch.float32))
    before = {name: each.detach().double() for name, each in model.named_parameters()}
    results = train_step(model, token_logprobs, arrange(SEQUENCES, "right")[0])
    scales = [name for name in before if name.endswith("scale")]
    assert len(scales) == 9
    for name in scales:
        fn = name.removesuffix("scale") + "fn"
        parts = (before[fn] * results[f"{fn}.grad"]).tensor_split([4, 8])
        for term, part in zip(before[name] * results[f"{name}.grad"], parts, strict=False):
            assert abs(term - part.sum()) < 4 * ROUNDOFF * part.abs().sum(), name


@pytest.mark.usefixtures("either_gemm")
@pytest.mark.parametrize("family", ["qwen3", "granitemoe"])
def test_bf16_gradients_are_as_near_as_those_of_stock_bf16(tmp_path, family):
    # With every expert chosen, no rounding can flip a route.
    folder = write(tmp_path, family, num_experts_per_tok=7)
    # One batch gives a bias's error too few numbers, and stock's error depends on the CPU.
    batches = [SEQUENCES]
    batches += [
        [random_tokens(len(each), seed + i) for i, each in enumerate(SEQUENCES)]
        for seed in (10, 20, 30)
    ]

    def gradients(make, logprobs_of):
        steps = [train_step(make(), logprobs_of, arrange(each, "right")[0]) for each in batches]
        names = (name for name in steps[0] if name.endswith(".grad"))
        return {name: torch.stack([step[name] for step in steps]) for name in names}

    exact = gradients(lambda: load_in_transformers(folder, torch.float64), stock_logprobs)
    stock = gradients(lambda: load_in_transformers(folder, torch.bfloat16), stock_logprobs)
    ours = gradients(lambda: align(load(folder)), token_logprobs)
    for name in exact:
        assert (ours[name] - exact[name]).norm() < 1.3 * (stock[name] - exact[name]).norm(), name


@pytest.mark.usefixtures("either_gemm")
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v4"])
def test_so_are_those_of_the_high_precision_norm(tmp_path, family):
    # Every expert and every key is chosen.
    options = {"num_experts_per_tok": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
    folder = write(tmp_path, family, index_topk=99, **options)
    inputs, _ = arrange(SEQUENCES, "right")
    exact = train_step(load_in_transformers(folder, torch.float64), stock_logprobs, inputs)
    stock = train_step(
        load_in_transformers(folder, torch.bfloat16).bfloat16(), stock_logprobs, inputs
    )
    ours = train_step(align(load(folder), high_precision_norm=True), token_logprobs, inputs)
    for name in (name for name in exact if name.endswith(".grad") and exact[name].numel() > 99):
        assert (ours[name] - exact[name]).norm() < 1.5 * (stock[name] - exact[name]).norm(), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("family", FAMILIES)
def test_runs_and_kernel_threads_change_no_bit(checkpoint, family, dtype):
    def run(threads):
        lockstep.torch.set_num_threads(threads)
        try:
            model = align(load(checkpoint(family), dtype))
            return train_step(model, token_logprobs, arrange(SEQUENCES, "left")[0])
        finally:
            lockstep.torch.set_num_threads(None)

    first = run(1)
    for other in (run(1), run(2)):
        assert [name for name in first if not torch.equal(first[name], other[name])] == []


@pytest.mark.parametrize("family", SHARED_KEY_FAMILIES)
def test_sparse_attention_never_holds_a_square_of_scores(monkeypatch, family):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            sizes = (each.numel() for each in tree_leaves(out) if torch.is_tensor(each))
            self.size = max([self.size, *sizes])
            return out

    monkeypatch.setitem(_attention.BLOCK_SCORES, "cpu", 1 << 17)
    model, length = align(make_model(family)).model, 1000
    with Largest() as largest:
        model(torch.tensor([random_tokens(length)])).last_hidden_state.sum().backward()
    # The widest activation is DeepSeek-V4's residual streams.
    assert 1 << 17 < largest.size <= length * 4 * model.config.hidden_size < length**2 / 3


def test_transposed_experts_are_not_kept_a_second_time(checkpoint):
    model, saved = align(load(checkpoint("gpt_oss"))), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(torch.tensor([SEQUENCES[1]]))
    stacks = {each.data_ptr(): each.numel() for each in model.parameters() if each.dim() == 3}
    assert {each.data_ptr() for each in saved if each.numel() in stacks.values()} == stacks.keys()


def test_an_unused_expert_gets_zeros_and_a_frozen_one_nothing(checkpoint):
    model = align(load(checkpoint("granitemoe")))
    first, second, _ = (layer.block_sparse_moe.experts for layer in model.model.layers)
    second.requires_grad_(False)
    model(torch.tensor([[5]])).logits.float().square().sum().backward()
    for weight in (first.gate_up_proj, first.down_proj):
        assert weight.grad.flatten(1).any(1).sum() == 2
    assert second.gate_up_proj.grad is None


def test_the_routers_auxiliary_loss_is_the_stock_one(checkpoint):
    inputs, _ = arrange(SEQUENCES, "right")
    gradients = []
    folder = checkpoint("qwen3_moe")
    for model in (load_in_transformers(folder, torch.float32), align(load(folder, torch.float32))):
        model(**inputs, output_router_logits=True).aux_loss.backward()
        gradients.append(model.model.layers[0].mlp.gate.weight.grad)
    assert gradients[0].abs().max() > 1e-3
    torch.testing.assert_close(gradients[1], gradients[0])
