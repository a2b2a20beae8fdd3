"""The row-wise ops and the dense GEMM, as autograd functions.

Each forward is a kernel. Each backward is the derivative of the same formula without its roundings,
in torch ops that add in a fixed order. autograd casts a gradient to its input's type.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from lockstep._native import RopeForm, constants
from lockstep.torch import _kernels
from lockstep.torch._deterministic import deterministic
from lockstep.torch._gemm import low_rank_gradients, operand

_OAI_ALPHA = 1.702
# A backward pass with many fp32 temporaries takes this much of its input at a time.
BLOCK_ELEMENTS = 1 << 25


class Op(torch.autograd.Function):
    apply: ClassVar[Callable[..., Any]]


def differentiates(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a backward choose its own types, even if it is called under autocast."""

    @functools.wraps(backward)
    def without_autocast(ctx: Any, grad: Tensor, *others: Any) -> Any:
        with torch.autocast(grad.device.type, enabled=False):
            return backward(ctx, grad, *others)

    return once_differentiable(without_autocast)


def swiglu_gradients(
    grad: Tensor, gate: Tensor, up: Tensor, limit: float, form: int = constants.LOCKSTEP_SWIGLU_SILU
) -> tuple[Tensor, Tensor]:
    if limit < math.inf:
        held_gate, held_up = gate.clamp(max=limit), up.clamp(-limit, limit)
        of_gate, of_up = swiglu_gradients(grad, held_gate, held_up, math.inf, form)
        return of_gate * (held_gate == gate), of_up * (held_up == up)
    gate = gate.to(grad.dtype)
    if form == constants.LOCKSTEP_SWIGLU_OAI:  # (up + 1) * silu(alpha * gate) / alpha
        of_gate, of_up = swiglu_gradients(grad, _OAI_ALPHA * gate, up.to(grad.dtype) + 1, math.inf)
        return of_gate, of_up.div_(_OAI_ALPHA)
    return torch.ops.aten.silu_backward(grad * up, gate), grad * functional.silu(gate)


class Formula(Op):
    """Gives `kernel(*inputs)`, with the gradient of `formula(*inputs)` in fp32."""

    @staticmethod
    def forward(
        ctx: Any, kernel: Callable[..., Any], formula: Callable[..., Any], *inputs: Tensor
    ) -> Any:
        ctx.save_for_backward(*inputs)
        ctx.formula = formula
        return kernel(*inputs)

    @staticmethod
    @differentiates
    def backward(ctx: Any, *grads: Tensor) -> Any:
        with torch.enable_grad():
            inputs = [each.detach().float().requires_grad_() for each in ctx.saved_tensors]
            outputs = ctx.formula(*inputs)
        return None, None, *torch.autograd.grad(outputs, inputs, [each.float() for each in grads])


def sigmoid_gate(x: Tensor, gate: Tensor, *weight: Tensor) -> Any:
    """x * sigmoid(gate), or with a weight of [1, width], x * sigmoid(gate @ weight.T)."""

    def formula(x: Tensor, gate: Tensor, weight: Tensor | None = None) -> Tensor:
        return x * (gate if weight is None else gate @ weight.T).sigmoid()

    return Formula.apply(_kernels.sigmoid_gate, formula, x, gate, *weight)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Any:
    """x and the gate are [tokens, heads, width]."""

    def formula(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        inverse = (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return x * inverse * weight * functional.silu(gate)

    kernel = functools.partial(_kernels.gated_norm, epsilon=epsilon)
    if x.numel() <= BLOCK_ELEMENTS:
        return Formula.apply(kernel, formula, x, gate, weight)
    rows = max(1, BLOCK_ELEMENTS // x[0].numel())
    blocks = zip(x.split(rows), gate.split(rows), strict=True)
    return torch.cat([Formula.apply(kernel, formula, *block, weight) for block in blocks])


class Embedding(Op):
    """On a GPU, torch's own backward may add a token's rows with atomics."""

    @staticmethod
    def forward(ctx: Any, token_ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(token_ids)
        ctx.table = len(weight), -1 if padding_idx is None else padding_idx
        return functional.embedding(token_ids, weight)

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        [token_ids] = ctx.saved_tensors
        with deterministic() if grad.is_cuda else contextlib.nullcontext():
            of_weight = torch.ops.aten.embedding_dense_backward(grad, token_ids, *ctx.table, False)
        return None, of_weight, None


class LowRank(NamedTuple):
    """A weight's LoRA adapters. A GEMM takes these as its last arguments, for autograd to see.

    The merged weight lasts only as long as the kernel needs it. Backward takes the base and the
    factors instead.
    """

    merge: Callable[[torch.dtype], Tensor] | None = None
    scale: float = 1
    up: Any = None
    down: Any = None

    def weight(self, base: Tensor, dtype: torch.dtype) -> Tensor:
        return self.merge(dtype) if self.merge else base


class Linear(Op):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, *lora: Any
    ) -> Tensor:
        low_rank = LowRank(*lora)
        ctx.scale = low_rank.scale
        ctx.save_for_backward(x, weight, low_rank.up, low_rank.down)
        return _kernels.linear(x, low_rank.weight(weight, x.dtype), bias, dtype)

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, *matrices = ctx.saved_tensors
        rows = operand(grad.reshape(-1, grad.shape[-1]), x.dtype)
        of_x, of_weight, *of_factors = _gradients(ctx, rows, x.reshape(-1, x.shape[-1]), *matrices)
        of_bias = rows.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        of_x = None if of_x is None else of_x.view(x.shape)
        return of_x, of_weight, of_bias, None, None, None, *of_factors


class BlockLinear(Op):
    """x is [tokens, groups, inputs], and the weight [groups, outputs, inputs]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *lora: Any) -> Tensor:
        low_rank = LowRank(*lora)
        ctx.scale = low_rank.scale
        ctx.save_for_backward(x, weight, low_rank.up, low_rank.down)
        return _kernels.block_linear(x, low_rank.weight(weight, x.dtype))

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, *matrices = ctx.saved_tensors
        rows = operand(grad, x.dtype).transpose(0, 1)
        of_x, of_weight, *of_factors = _gradients(ctx, rows, x.transpose(0, 1), *matrices)
        return None if of_x is None else of_x.transpose(0, 1), of_weight, None, None, *of_factors


def _gradients(
    ctx: Any, rows: Tensor, x: Tensor, weight: Tensor, up: Tensor | None, down: Tensor
) -> tuple[Tensor | None, ...]:
    """Of x, the weight and its two factors, from the gradient of a GEMM's output rows."""
    dtype, (trains_x, trains_weight, *_) = x.dtype, ctx.needs_input_grad
    of_x = rows @ operand(weight, dtype) if trains_x else None
    if trains_weight or up is not None:
        x = operand(x, dtype)
    of_weight = rows.mT @ x if trains_weight else None
    if up is None:
        return of_x, of_weight, None, None
    more, of_up, of_down = low_rank_gradients(rows, x, up, down, ctx.scale, dtype)
    return None if of_x is None else of_x.add_(more), of_weight, of_up, of_down


class RmsNorm(Op):
    """The weight, if there is one, is rounded to `dtype`, and the result to `out_dtype`.

    A weight that is `zero_centered` then has 1 added to it, in fp32.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        epsilon: float,
        high_precision: bool,
        dtype: torch.dtype,
        out_dtype: torch.dtype,
        zero_centered: bool = False,
    ) -> Tensor:
        rounded = None if weight is None else weight.to(dtype)
        if rounded is not None and zero_centered:
            weight = rounded = 1 + rounded.float()
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return _kernels.rms_norm(x, rounded, epsilon, high_precision, out_dtype)

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        x, grad = x.float(), grad.float()
        inverse = (x.square().mean(-1, keepdim=True) + ctx.epsilon).rsqrt()
        unit, of_unit = x * inverse, grad if weight is None else grad * weight
        of_x = (of_unit - unit * (of_unit * unit).mean(-1, keepdim=True)) * inverse
        of_weight = None if weight is None else (grad * unit).reshape(-1, len(weight)).sum(0)
        return of_x, of_weight, None, None, None, None, None


class Rope(Op):
    """x is [tokens, heads, head_dim], and `rounding` is the spec's `rope` or `key_rope`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        positions: Tensor,
        table: Tensor,
        rounding: Any,
        dtype: torch.dtype,
        first: int = 0,
        interleaved: bool = False,
        inverse: bool = False,
    ) -> Tensor:
        ctx.angles = positions, table
        ctx.back = RopeForm(first, interleaved, False, not inverse)
        form = RopeForm(first, interleaved, rounding.downcast_table, inverse)
        return _kernels.rope(x, positions, table, rounding.fp32, form, dtype)

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        positions, table = ctx.angles
        turned_back = _kernels.rope(grad.float(), positions, table, True, ctx.back, torch.float32)
        return turned_back, None, None, None, None, None, None, None


class SwiGlu(Op):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, limit: float) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.limit = limit
        return _kernels.swiglu(gate, up, limit)

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        return *swiglu_gradients(grad, gate, up, ctx.limit), None


class Divide(Op):
    """On a GPU, torch would multiply by the reciprocal."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, divisor: float) -> Tensor:
        ctx.divisor = divisor
        return _kernels.divide(x, divisor)

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad / ctx.divisor, None
