"""What a training step asks of torch: how many calls, and which would stall a GPU or not repeat."""

import collections
import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lockstep.torch import _attention, _gemm, _kernels, align, sequence_logprobs
from lockstep.torch._layout import KeySets, Layout
from lockstep.torch._sparse_attention import SparseAttention
from tests.e2e.checkpoints import make_model, random_tokens
from tests.families import FAMILIES
from tests.families.deepseek_v4 import HEAVY, SLIDING, SPARSE
from tests.python.cuda_stand_ins import aten, cuda_stand_ins
from tests.python.equality import arrange, load
from tests.python.lora import with_lora

INPUTS, _ = arrange([random_tokens(length, seed=length) for length in (40, 5, 23)], "left")

# A family, and the change to its config that gives it so many layers of one attention type.
ATTENTION_TYPES = {
    "GQA": ("qwen3_moe", lambda _: {"mlp_only_layers": []}),
    "sliding GQA": ("gpt_oss", lambda _: {}),
    "Gated DeltaNet": ("qwen3_next", lambda n: {"layer_types": ["linear_attention"] * n}),
    "MLA": ("deepseek_v3", lambda _: {}),
    "DSA": ("deepseek_v32", lambda _: {}),
    "shared DSA": ("glm_moe_dsa", lambda layers: {"index_topk_pattern": "FS" * (layers // 2)}),
    **{
        kind: (
            "deepseek_v4",
            lambda n, kind=kind: {"layer_types": [kind] * n, "num_hash_layers": n // 2},
        )
        for kind in (SLIDING, SPARSE, HEAVY)
    },
}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.syncs = collections.Counter(), collections.Counter()
        self.sizes = set()

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        self.counts[function] += 1
        if would_sync(function, args, kwargs or {}):
            self.syncs[function] += 1
        out = function(*args, **(kwargs or {}))
        self.sizes.update(each.numel() for each in tree_leaves(out) if torch.is_tensor(each))
        return out


def would_sync(function, args, kwargs):
    """By torch's own tags: the host needs a value, or the result's shape depends on one."""
    if function.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(each is not None and each.dtype == torch.bool for each in args[1])
    if function is aten.lift_fresh.default:  # torch.tensor, whose copy to a GPU blocks
        return True
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return bool(tags & set(function.tags)) and kwargs.get("output_size") is None


@contextlib.contextmanager
def counted():
    """On a CPU these methods never reach the dispatcher."""

    def counting(name):
        real = getattr(torch.Tensor, name)

        def method(*args, **kwargs):
            calls.syncs[name] += 1
            return real(*args, **kwargs)

        return method

    methods = {name: counting(name) for name in ("tolist", "numpy", "cpu")}
    with Calls() as calls, mock.patch.multiple(torch.Tensor, **methods):
        yield calls


@pytest.mark.parametrize(
    "read",
    [
        *(int, bool, torch.nonzero, torch.unique, torch.bincount, torch.repeat_interleave),
        *(lambda x: x.tolist(), lambda x: x.cpu(), lambda x: x[x > 0], lambda x: x[[0]]),
    ],
)
def test_the_count_sees_each_way_to_sync(read):
    x = torch.ones(1, dtype=torch.long)
    with counted() as calls:
        read(x)
    assert calls.syncs


@pytest.mark.parametrize("bf16_gemm", [False, True])
def test_the_calls_of_backward_do_not_grow_with_the_experts(monkeypatch, bf16_gemm):
    monkeypatch.setattr(_gemm, "has_bf16_gemm", lambda _: bf16_gemm)

    def count(experts):
        model = align(make_model("qwen3_moe", num_experts=experts).bfloat16())
        loss = model(**INPUTS).logits.sum()
        with counted() as calls:
            loss.backward()
        return calls.counts

    few = count(4)
    assert few[aten._grouped_mm.default] == 2 * 4  # in two MoE layers
    assert count(64) == few


@pytest.mark.parametrize("kind", ATTENTION_TYPES)
def test_host_syncs_do_not_grow_with_the_layers_and_backward_has_none(monkeypatch, kind):
    monkeypatch.setitem(_attention.BLOCK_SCORES, "cpu", 4000)
    family, change = ATTENTION_TYPES[kind]

    def syncs(layers):
        model = align(make_model(family, num_hidden_layers=layers, **change(layers)).bfloat16())
        model.train().gradient_checkpointing_enable()  # So backward runs each layer's forward too.
        with counted() as forward:
            loss = model(**INPUTS).logits.sum()
        with counted() as backward:
            loss.backward()
        assert backward.counts[aten._grouped_mm.default]
        assert not backward.syncs
        return forward.syncs

    assert syncs(2) == syncs(4)


@pytest.mark.parametrize(
    ("width", "ratio", "top_k", "window", "most_calls"),
    [
        (576, 1, 2048, 0, 5400),
        (512, 0, 0, 128, 400),
        (512, 4, 512, 128, 2000),
        (512, 128, 0, 128, 800),
    ],
    ids=["DSA", "sliding window", "CSA", "HCA"],
)
def test_a_gpu_takes_32k_tokens_in_large_blocks_of_bounded_size(
    monkeypatch, width, ratio, top_k, window, most_calls
):
    """The sizes are those of GLM-5 and DeepSeek-V4-Flash. A meta tensor has no value to read."""
    tokens, budget = 32768, _attention.BLOCK_SCORES["cuda"]
    monkeypatch.setitem(_attention.BLOCK_SCORES, "meta", budget)
    monkeypatch.setattr(_kernels, "_run", lambda *_: None)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)

    layout, q = Layout(empty(1, tokens), {}), empty(tokens, 64, width)
    selected = empty(tokens, top_k, dtype=torch.int32) if top_k else None
    key_sets = KeySets(layout.runs(), layout.runs(ratio or 1), selected, window)
    distant = empty(tokens // ratio, width) if ratio else None
    recent, sinks = (
        (empty(tokens, width), empty(64, dtype=torch.float32)) if window else (None, None)
    )
    out = SparseAttention.apply(q, distant, recent, sinks, key_sets, 0.1, 512)
    of_out = torch.empty_like(out)
    with Calls() as calls:
        torch.autograd.grad(out, q, of_out)
    assert sum(count for op, count in calls.counts.items() if not op.is_view) <= most_calls
    assert budget // 2 < max(calls.sizes - {q.numel(), out.numel()}) <= 2 * budget


@pytest.mark.filterwarnings("ignore:::peft.*")
@pytest.mark.parametrize(
    ("family", "lora"),
    [
        *((family, False) for family in FAMILIES),
        ("qwen3_moe", True),
        ("deepseek_v3", True),
        ("gpt_oss", True),
    ],
)
def test_on_a_gpus_path_no_sum_is_left_to_atomics(checkpoint, family, lora):
    model = load(checkpoint(family, cuda_sizes=True))
    model = align(with_lora(model) if lora else model)
    loss = sequence_logprobs(model, **INPUTS).sum()
    with cuda_stand_ins() as mode:
        loss.backward()
    assert mode.calls[aten.embedding_dense_backward.default] == 1
    assert mode.collisions == []
    fused = not (FAMILIES[family].has_indexer or FAMILIES[family].has_compressed_attention)
    layers = sum(name.endswith("self_attn") for name, _ in model.named_modules())
    assert mode.calls[aten._flash_attention_backward.default] == fused * layers
    assert all(each.grad.isfinite().all() for each in model.parameters() if each.requires_grad)


def test_the_stand_ins_see_atomics_that_collide():
    ids, x = torch.tensor([1, 0, 1]), torch.ones(2, 2, requires_grad=True)
    reads = torch.embedding(x, ids), x[ids], x.index_select(0, ids), x.gather(0, ids[:, None])
    with cuda_stand_ins() as mode:
        torch.autograd.backward([each.sum() for each in reads])
    assert len(mode.collisions) == len(reads)
