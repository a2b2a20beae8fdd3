"""Makes backward take a GPU's path on CPU tensors.

The dispatcher still checks each call against the op's schema. Each stand-in then asserts what the
op's CUDA source requires, and computes its result with another of torch's ops.
"""

import collections
import contextlib
import itertools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.torch import _gemm

aten = torch.ops.aten


def require_deterministic_mode():
    assert torch.are_deterministic_algorithms_enabled()
    assert not torch.is_deterministic_algorithms_warn_only_enabled()


def flash_sequences(tensors, offsets, key_offsets, max_q, max_k, dropout):
    """Makes the checks of flash_api.cpp, and gives each sequence's tensors in the CPU's layout."""
    q, k, v, *like_q = tensors
    tokens, heads, dim = q.shape
    for each in tensors:
        assert (each.dtype, each.stride(2), each.data_ptr() % 16) == (torch.bfloat16, 1, 0)
    assert all(each.shape == q.shape for each in like_q)
    assert k.shape == v.shape == (tokens, k.shape[1], dim)
    assert (heads % k.shape[1], dim % 8, dropout) == (0, 0, 0)
    assert dim <= 256
    assert (offsets.dtype, offsets.is_contiguous()) == (torch.int32, True)
    assert torch.equal(offsets, key_offsets)
    assert (offsets[0], offsets[-1]) == (0, tokens)
    assert max_q == max_k >= offsets.diff().max()
    for rows in itertools.starmap(slice, itertools.pairwise(offsets.tolist())):
        yield rows, [each[None, rows].float().transpose(1, 2) for each in tensors]


def flash_result(sequences):
    return torch.cat(sequences, 2)[0].transpose(0, 1).bfloat16().contiguous()


def flash_forward(q, k, v, *arguments, scale):
    """As mha_varlen_fwd."""
    *sequences, causal, _ = arguments
    results = [
        aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, causal, scale=scale)
        for _, inputs in flash_sequences((q, k, v), *sequences)
    ]
    outs, lses = zip(*results, strict=True)
    return flash_result(outs), torch.cat(lses, 2)[0].contiguous(), *torch.empty(3, 0)


def flash_backward(grad, q, k, v, out, lse, *arguments, scale, **window):
    """As mha_varlen_bwd. A query sees `window_size_left` keys before its own."""
    require_deterministic_mode()
    *sequences, causal, _, _ = arguments
    assert window.get("window_size_right", 0) == 0

    def mask(rows):
        if window:
            length = rows.stop - rows.start
            return torch.full((length, length), -torch.inf).tril(-window["window_size_left"] - 1)

    tokens, heads, _ = q.shape
    assert (lse.dtype, lse.numel()) == (torch.float32, heads * tokens)
    lse = lse.as_strided((heads, tokens), (tokens, 1)).T  # It takes the address, and no strides.
    results = [
        aten._scaled_dot_product_flash_attention_for_cpu_backward(
            of_out,
            *inputs,
            lse[None, rows].contiguous().mT,
            0.0,
            causal,
            attn_mask=mask(rows),
            scale=scale,
        )
        for rows, (*inputs, of_out) in flash_sequences((q, k, v, out, grad), *sequences)
    ]
    return tuple(map(flash_result, zip(*results, strict=True)))


def grouped_mm(a, b, offs):
    """As GroupMM.cu and GroupMMCommon.cuh. The CPU's op makes the checks that the two share."""
    assert (a.dtype, a.data_ptr() % 16, b.data_ptr() % 16) == (b.dtype, 0, 0)
    assert a.numel()
    assert offs.is_contiguous()
    # In any other layout, each group would need a multiple of 8 rows.
    assert (a.stride(1 if b.dim() == 3 else 0), b.stride(-1)) == (1, 1)
    assert offs[-1] == len(a if b.dim() == 3 else b)  # Later rows would be left unwritten.
    out = aten._grouped_mm(a, b, offs)
    if b.dim() == 2:
        out[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan  # as on Blackwell
    return out


def bmm_with_dtype(a, b, dtype):
    assert (a.dtype, b.dtype, dtype) == (torch.bfloat16, torch.bfloat16, torch.float32)
    return torch.bmm(a.float(), b.float())


STAND_INS = {
    aten._flash_attention_forward.default: flash_forward,
    aten._flash_attention_backward.default: flash_backward,
    aten._grouped_mm.default: grouped_mm,
    aten.bmm.dtype: bmm_with_dtype,
}


class StandIns(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()
        self.collisions = []

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        self.calls[function] += 1
        if not torch.are_deterministic_algorithms_enabled() and collides(function, args):
            self.collisions.append(function)
        return STAND_INS.get(function, function)(*args, **(kwargs or {}))


def collides(function, args):
    """Whether it sends two values to one place, which a GPU does in no fixed order."""
    match function.overloadpacket.__name__.strip("_"):
        case "embedding_dense_backward":
            places = args[1].reshape(-1, 1)
        case "index_add" | "index_copy":
            places = args[2][:, None]
        case "index_put" | "index_put_impl":
            indices = [each for each in args[1] if each is not None and each.dtype != torch.bool]
            if not indices:
                return False
            places = torch.stack(torch.broadcast_tensors(*indices), -1).flatten(0, -2)
        case "scatter_add":
            return bool((args[2].sort(args[1]).values.diff(dim=args[1]) == 0).any())
        case _:
            return False
    return len(places.unique(dim=0)) < len(places)


@contextlib.contextmanager
def cuda_stand_ins():
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(_gemm, "has_bf16_gemm", return_value=True),
        StandIns() as mode,
    ):
        yield mode
