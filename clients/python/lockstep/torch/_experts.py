"""The router and the experts, as autograd functions."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lockstep._native import constants
from lockstep.torch import _kernels
from lockstep.torch._functions import Op, differentiates, swiglu_gradients
from lockstep.torch._gemm import grouped_input_gradient, grouped_weight_gradient, operand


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
    def forward(ctx: Any, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _kernels.router_logits(x, weight, dtype)

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        return grad.float() @ weight.float(), grad.float().T @ x.float(), None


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
        limit: float,
    ) -> Tensor:
        experts, weights = experts.int().contiguous(), weights.float().contiguous()
        offsets, sources, slot_rows = _kernels.dispatch(experts, len(down))
        both = _kernels.grouped_linear(x, gate_up, offsets, sources)
        gate, up = both.chunk(2, 1)
        rows = _kernels.grouped_linear(_kernels.swiglu(gate, up, limit), down, offsets, None)
        ctx.limit = limit
        routes = experts, weights, offsets, sources, slot_rows
        ctx.save_for_backward(x, gate_up, down, both, *routes)
        return _kernels.combine(rows, experts, weights, slot_rows)

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, gate_up, down, both, experts, weights, offsets, sources, slot_rows = ctx.saved_tensors
        trains_x, _, _, trains_gate_up, trains_down, _ = ctx.needs_input_grad
        dtype, (gate, up) = x.dtype, both.chunk(2, 1)
        of_x = of_gate_up = of_down = None

        # The routing weights multiply the narrow side of the down projection.
        row_weights = weights.new_empty(len(both), 1).index_put_((slot_rows,), weights[..., None])
        of_rows = operand(grad, dtype).index_select(0, sources)
        of_inner = grouped_input_gradient(of_rows, down, offsets, dtype)
        inner = _kernels.swiglu(gate, up, ctx.limit).float()
        of_weights = (of_inner * inner).sum(1)[slot_rows]
        if trains_down:
            inner = operand(inner.mul_(row_weights), dtype)
            of_down = grouped_weight_gradient(of_rows, inner, offsets, down.dtype)
        del of_rows, inner

        of_both = torch.cat(swiglu_gradients(of_inner.mul_(row_weights), gate, up, ctx.limit), 1)
        of_both = operand(of_both, dtype)
        del of_inner
        if trains_x:
            # Each token gathers its rows in ascending expert id, so no atomics are needed.
            of_rows = grouped_input_gradient(of_both, gate_up, offsets, dtype)
            of_x = _kernels.combine(of_rows, experts, torch.ones_like(weights), slot_rows)
            del of_rows
        if trains_gate_up:
            rows = operand(x, dtype).index_select(0, sources)
            of_gate_up = grouped_weight_gradient(of_both, rows, offsets, gate_up.dtype)
        return of_x, None, of_weights, of_gate_up, of_down, None
