"""The GEMMs of the backward pass, which are torch's. Each adds in a fixed order."""

import torch
from torch import Tensor
from torch.nn import functional

# torch's grouped GEMM wants every row to start at a multiple of this many bytes.
_ALIGNMENT = 16
# Where the experts' weights or their gradients would have to be upcast whole, this many columns or
# rows of each go at a time.
_STRIP = 256


def has_bf16_gemm(device: torch.device) -> bool:
    """A CPU without bf16 dot instructions multiplies bf16 many times slower than fp32."""
    return device.type != "cpu" or torch.cpu._is_avx512_bf16_supported()


def operand(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor rounded to `dtype`, in the type in which its device multiplies that fastest."""
    rounded = tensor.to(dtype)
    return rounded if has_bf16_gemm(tensor.device) else rounded.float()


def bmm_fp32(a: Tensor, b: Tensor) -> Tensor:
    """The product, left in fp32. Only on a GPU may the operands be bf16."""
    return torch.bmm(a, b) if a.dtype == torch.float32 else torch.bmm(a, b, torch.float32)


def grouped_input_gradient(
    grad: Tensor, weight: Tensor, offsets: Tensor, dtype: torch.dtype
) -> Tensor:
    """grad[run] @ weight[group], for the run of rows that `offsets` gives each group.

    `grad` is an operand of `dtype`, and the weight is [groups, outputs, inputs].
    """
    grad = _aligned(grad)
    if grad.dtype == dtype:
        return _grouped(grad, _aligned(weight.to(dtype)), offsets)
    # One buffer serves every strip, since faulting new pages in takes longer than the upcast.
    buffer = _empty_aligned(grad, *weight.shape[:2], min(weight.shape[2], _STRIP))
    strips = (buffer[..., : s.shape[2]].copy_(s.to(dtype)) for s in weight.split(_STRIP, 2))
    return torch.cat([_grouped(grad, strip, offsets) for strip in strips], 1)


def grouped_weight_gradient(grad: Tensor, x: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    """grad[run].T @ x[run] for each group, from two operands. The result has `dtype`."""
    grad, x = _aligned(grad), _aligned(x)
    if grad.dtype.itemsize <= dtype.itemsize:
        gradient = _grouped(grad.T, x, offsets)
    else:
        gradient = grad.new_empty(len(offsets) - 1, grad.shape[1], x.shape[1], dtype=dtype)
        for strip, out in zip(grad.split(_STRIP, 1), gradient.split(_STRIP, 1), strict=True):
            out.copy_(_grouped(strip.T, x, offsets))
    if gradient.is_cuda:  # torch's kernel for Blackwell leaves garbage in a group without rows.
        gradient.masked_fill_((offsets.diff() == 0)[:, None, None], 0)
    return gradient.to(dtype)


def low_rank_gradients(
    grad: Tensor,
    x: Tensor,
    up: Tensor,
    down: Tensor,
    scale: float,
    dtype: torch.dtype,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of x, up and down in x @ (scale * up @ down).T, without a tensor of the weight's size.

    `grad` and x are operands of `dtype`. With `offsets`, the factors are stacks of groups.
    """

    def times(rows: Tensor, factor: Tensor) -> Tensor:
        if offsets is None:
            return rows @ operand(factor, dtype)
        return grouped_input_gradient(rows, factor, offsets, dtype)

    def outer(left: Tensor, right: Tensor) -> Tensor:
        if offsets is None:
            return (left.mT @ right).float()
        return grouped_weight_gradient(left, right, offsets, torch.float32)

    low, of_low = operand(times(x, down.mT), dtype), operand(times(grad, up) * scale, dtype)
    return times(of_low, down), outer(grad, low).mul_(scale), outer(of_low, x)


def _grouped(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    if not a.numel():  # A GPU's kernel describes its operands by their addresses.
        groups = () if b.dim() == 3 else (len(offsets) - 1,)
        return a.new_zeros(*groups, len(a), b.shape[-1])
    return functional.grouped_mm(a, b, offs=offsets[1:])


def _aligned(tensor: Tensor) -> Tensor:
    """The same values in aligned rows. A parameter in a flat buffer may start anywhere."""
    row_bytes = tensor.shape[-1] * tensor.element_size()
    if tensor.is_contiguous() and row_bytes % _ALIGNMENT == tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return _empty_aligned(tensor, *tensor.shape).copy_(tensor)


def _empty_aligned(like: Tensor, *shape: int) -> Tensor:
    *rows, width = shape
    padding = -width % (_ALIGNMENT // like.element_size())
    return like.new_empty(*rows, width + padding)[..., :width]
