"""The router and the experts, as autograd functions."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lockstep._native import constants
from lockstep.torch import _kernels
from lockstep.torch._functions import Op, differentiates, operand, swiglu_gradients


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


def has_logits_first(router_output: tuple[Tensor, ...]) -> bool:
    """transformers' routers return logits, weights and expert ids, or those in reverse."""
    return router_output[0].is_floating_point()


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
        ctx.save_for_backward(x, weights, gate_up, down, both, offsets, sources, slot_rows)
        return _kernels.combine(rows, experts, weights, slot_rows)

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weights, gate_up, down, both, offsets, sources, slot_rows = ctx.saved_tensors
        dtype = x.dtype
        runs = [slice(*ends) for ends in itertools.pairwise(offsets.tolist())]
        used = [(expert, run) for expert, run in enumerate(runs) if run.stop > run.start]
        x, grad = operand(x, dtype), operand(grad, dtype)

        gate, up = both.chunk(2, 1)
        of_inner = grad.new_empty(gate.shape)  # before the routing weight
        for expert, run in used:
            torch.mm(grad[sources[run]], operand(down[expert], dtype), out=of_inner[run])
        inner = _kernels.swiglu(gate, up, ctx.limit).float()
        of_weights = (of_inner * inner).sum(1)[slot_rows]
        row_weights = weights.new_empty(len(both), 1).index_put_((slot_rows,), weights[..., None])
        inner = operand(inner * row_weights, dtype)
        halves = swiglu_gradients(of_inner * row_weights, gate, up, ctx.limit)
        of_both = operand(torch.cat(halves, 1), dtype)
        del halves

        # An expert sees a token once, so a token's sum runs in ascending expert id on any device.
        of_x = torch.zeros_like(x, dtype=torch.float32)
        for expert, run in used:
            part = of_both[run] @ operand(gate_up[expert], dtype)
            of_x.index_add_(0, sources[run], part.float())

        def outer(weight: Tensor, factors: Any) -> Tensor:
            gradient = torch.empty_like(weight)
            for expert, run in enumerate(runs):
                left, right = factors(run)
                if left.dtype == weight.dtype:
                    torch.mm(left.T, right, out=gradient[expert])
                else:
                    gradient[expert] = left.T @ right
            return gradient

        *_, trains_gate_up, trains_down, _ = ctx.needs_input_grad
        return (
            of_x,
            None,
            of_weights,
            outer(gate_up, lambda run: (of_both[run], x[sources[run]])) if trains_gate_up else None,
            outer(down, lambda run: (grad[sources[run]], inner[run])) if trains_down else None,
            None,
        )
