"""The router and the experts, as autograd functions."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lockstep._native import constants
from lockstep.torch import _kernels
from lockstep.torch._functions import LowRank, Op, differentiates, swiglu_gradients
from lockstep.torch._gemm import (
    grouped_input_gradient,
    grouped_weight_gradient,
    low_rank_gradients,
    operand,
)


def routing_weights(logits: Tensor, experts: Tensor, scoring: int, normalize: bool) -> Tensor:
    """The chosen experts' weights before any scale, in torch's own arithmetic."""
    logits = logits.float()
    if scoring != constants.LOCKSTEP_SOFTMAX:
        chosen = logits.gather(1, experts)
        sigmoid = scoring == constants.LOCKSTEP_SIGMOID
        scores = chosen.sigmoid() if sigmoid else functional.softplus(chosen).sqrt()
        return scores / (scores.sum(1, keepdim=True) + 1e-20) if normalize else scores
    if normalize:
        return logits.gather(1, experts).softmax(1)
    return logits.softmax(1).gather(1, experts)


def are_experts(ids: Tensor, count: int) -> bool:
    """Whether they are in range, and distinct along the last dimension, as the kernels assume."""
    return not (((ids < 0) | (ids >= count)).any() or (ids.sort().values.diff() == 0).any())


class RouterLogits(Op):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _kernels.router_logits(x, weight, dtype, bias)

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        grad = grad.float()
        of_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad @ weight.float(), grad.T @ x.float(), of_bias, None


class Route(Op):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        bias: Tensor | None,
        given: Tensor | None,
        rule: Any,
        rounding: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        experts, weights = _kernels.route(logits, bias, given, rule, rounding)
        experts = experts.long()
        ctx.save_for_backward(logits, experts)
        ctx.rule = rule
        return weights, experts

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        logits, experts = ctx.saved_tensors
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            weights = routing_weights(logits, experts, ctx.rule.scoring, ctx.rule.normalize)
        return *torch.autograd.grad(weights, logits, grad * ctx.rule.scale), None, None, None, None


class Activation(NamedTuple):
    """The experts' SwiGLU, of rows that hold both the gate and up."""

    limit: float = math.inf
    form: int = constants.LOCKSTEP_SWIGLU_SILU
    interleaved: bool = False  # The gate is in the even columns, and not in the first half.

    def __call__(self, both: Tensor) -> Tensor:
        return _kernels.swiglu(*self._split(both), self.limit, self.form)

    def gradient(self, grad: Tensor, both: Tensor) -> Tensor:
        parts = swiglu_gradients(grad, *self._split(both), self.limit, self.form)
        return torch.stack(parts, 2 if self.interleaved else 1).flatten(1)

    def _split(self, both: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = both.unflatten(1, (-1, 2)).unbind(2) if self.interleaved else both.chunk(2, 1)
        return gate, up


class Experts(Op):
    """Of the activations it keeps only gate and up, which are the smallest."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        activation: Activation,
        *lora: Any,
    ) -> Tensor:
        """`lora` is the LowRank of each of the two weights."""
        first, second = LowRank(*lora[:4]), LowRank(*lora[4:])
        experts, weights = experts.int().contiguous(), weights.float().contiguous()
        offsets, sources, slot_rows = _kernels.dispatch(experts, len(down))
        both = _kernels.grouped_linear(
            x, first.weight(gate_up, x.dtype), offsets, sources, gate_up_bias
        )
        rows = _kernels.grouped_linear(
            activation(both), second.weight(down, x.dtype), offsets, None, down_bias
        )
        ctx.activation, ctx.scales = activation, (first.scale, second.scale)
        routes = experts, weights, offsets, sources, slot_rows
        matrices = gate_up, first.up, first.down, down, second.up, second.down
        ctx.save_for_backward(x, both, down_bias, *routes, *matrices)
        return _kernels.combine(rows, experts, weights, slot_rows)

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, both, down_bias, experts, weights, offsets, sources, slot_rows, *matrices = (
            ctx.saved_tensors
        )
        trains_x, _, _, trains_gate_up, trains_down, *trains_biases = ctx.needs_input_grad[:7]
        dtype, of_gate_up_bias, of_down_bias = x.dtype, None, None
        first = _Projection(matrices[:3], ctx.scales[0], trains_gate_up, offsets, dtype)
        second = _Projection(matrices[3:], ctx.scales[1], trains_down, offsets, dtype)

        # The routing weights multiply the narrow side of the down projection.
        row_weights = weights.new_empty(len(both), 1).index_put_((slot_rows,), weights[..., None])
        of_rows = operand(grad, dtype).index_select(0, sources)
        inner = ctx.activation(both).float()
        rows = operand(inner * row_weights, dtype) if second.needs_rows else None
        of_inner, of_down, of_second = second.gradients(of_rows, rows, True)
        of_weights = (of_inner * inner).sum(1)[slot_rows]
        if down_bias is not None:
            of_weights += (grad.float() @ down_bias.to(dtype).float().T).gather(1, experts.long())
        if trains_biases[1]:
            of_down_bias = second.bias_gradient(of_rows, row_weights)
        del of_rows, inner, rows

        of_both = operand(ctx.activation.gradient(of_inner.mul_(row_weights), both), dtype)
        del of_inner
        if trains_biases[0]:
            of_gate_up_bias = first.bias_gradient(of_both, torch.ones_like(row_weights))
        rows = operand(x, dtype).index_select(0, sources) if first.needs_rows else None
        of_x, of_gate_up, of_first = first.gradients(of_both, rows, trains_x)
        if trains_x:
            # Each token gathers its rows in ascending expert id, so no atomics are needed.
            of_x = _kernels.combine(of_x, experts, torch.ones_like(weights), slot_rows)
        of_parameters = of_gate_up, of_down, of_gate_up_bias, of_down_bias
        return of_x, None, of_weights, *of_parameters, None, *of_first, *of_second


class _Projection(NamedTuple):
    """One of the experts' two grouped GEMMs, as backward sees it."""

    matrices: list[Any]  # the weight, and its LoRA factors or two Nones
    scale: float
    trains_weight: bool
    offsets: Tensor
    dtype: torch.dtype

    @property
    def needs_rows(self) -> bool:
        return self.trains_weight or self.matrices[1] is not None

    def bias_gradient(self, grad: Tensor, factors: Tensor) -> Tensor:
        """A bias is the weight of one more input, which is `factors`."""
        column = operand(factors, self.dtype)
        return grouped_weight_gradient(grad, column, self.offsets, torch.float32).squeeze(2)

    def gradients(self, grad: Tensor, rows: Any, trains_rows: bool) -> tuple[Any, Any, Any]:
        """Of its input rows, its weight, and the fields of its LowRank."""
        (weight, up, down), offsets, dtype = self.matrices, self.offsets, self.dtype
        of_rows = of_weight = of_up = of_down = None
        if self.trains_weight:
            of_weight = grouped_weight_gradient(grad, rows, offsets, weight.dtype)
        if trains_rows:
            of_rows = grouped_input_gradient(grad, weight, offsets, dtype)
        if up is not None:
            more, of_up, of_down = low_rank_gradients(
                grad, rows, up, down, self.scale, dtype, offsets
            )
            of_rows = None if of_rows is None else of_rows.add_(more)
        return of_rows, of_weight, (None, None, of_up, of_down)
