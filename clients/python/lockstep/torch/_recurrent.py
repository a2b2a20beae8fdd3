"""The recurrent ops of Gated DeltaNet, as autograd functions. Their inputs have no padding.

The forward kernels go token by token. The delta rule's backward pass differentiates its chunked
form (Yang et al., "Gated Delta Networks", 2024), in which a chunk of tokens is a few GEMMs.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.torch import _kernels
from lockstep.torch._functions import BLOCK_ELEMENTS, Op, differentiates
from lockstep.torch._layout import Layout

CHUNK = 64
# Backward takes as many chunks at a time as have about this many elements of state.
BLOCK_STATES = {"cpu": 1 << 20, "cuda": 1 << 24}
# A decay below the exponential of this counts as 0. Its products would be subnormal, which is slow.
_LEAST_LOG_DECAY = -32.0


class CausalConv(Op):
    """x is [tokens, channels], and the weight [channels, taps]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layout: Layout) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.positions = layout.runs().positions
        return _kernels.causal_conv(x, weight, layout)

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        channels = max(1, BLOCK_ELEMENTS // max(len(x), 1))
        blocks = zip(
            grad.split(channels, 1), x.split(channels, 1), weight.split(channels), strict=True
        )
        of_x, of_weight = zip(
            *(_conv_gradients(*each, ctx.positions[:, None]) for each in blocks), strict=True
        )
        return torch.cat(of_x, 1), torch.cat(of_weight), None


def _conv_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    taps = weight.to(x.dtype).float().flip(1).T.contiguous()  # by how far back they read

    def earlier(back: int) -> Tensor:
        return functional.pad(x, (0, 0, back, 0))[: len(x)].masked_fill_(positions < back, 0)

    sums = x * taps[0]
    for back in range(1, len(taps)):
        sums.addcmul_(earlier(back), taps[back])
    of_sums = torch.ops.aten.silu_backward(grad.float(), sums)
    of_taps = [(of_sums * earlier(back)).sum(0) for back in range(len(taps))]
    of_x = torch.mul(of_sums, taps[0], out=sums)
    for back in range(1, len(taps)):
        of_sums.masked_fill_(positions < back, 0)
        of_x[:-back].addcmul_(of_sums[back:], taps[back])
    return of_x.to(x.dtype), torch.stack(of_taps[::-1], 1)


class DeltaRule(Op):
    """q, k and v are [tokens, heads, width], and b and a are [tokens, value heads].

    It saves only its inputs. Backward runs the kernel again for the state at each chunk's start.
    The chunks are cut from the packed tokens, so one may hold parts of several sequences.
    """

    @staticmethod
    def forward(ctx: Any, layout: Layout, epsilon: float, *inputs: Tensor) -> Tensor:
        """`inputs` are q, k, v, b, a, A_log and dt_bias. `epsilon` is that of the L2 norms."""
        ctx.save_for_backward(*inputs)
        ctx.layout, ctx.positions, ctx.epsilon = layout, layout.runs().positions, epsilon
        return _kernels.delta_rule(inputs, layout)[0]

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        *by_token, a_log, dt_bias = inputs = ctx.saved_tensors
        states = _kernels.delta_rule(inputs, ctx.layout, states_every=CHUNK)[1]
        of_tokens = [torch.empty_like(each) for each in by_token]
        of_heads = [torch.zeros_like(each) for each in (a_log, dt_bias)]
        of_state = states.new_zeros(states.shape[1:])
        at_once = max(1, BLOCK_STATES[grad.device.type] // of_state.numel())

        for first in reversed(range(0, len(states), at_once)):
            rows = slice(first * CHUNK, (first + at_once) * CHUNK)
            leaves = [each[rows] for each in by_token] + [a_log, dt_bias]
            leaves = [each.detach().float().requires_grad_() for each in leaves]
            with torch.enable_grad():
                starts = states[first : first + at_once]
                chunks = _chunked_form(ctx.epsilon, ctx.positions[rows], starts, *leaves)
            of_chunks, of_state = _chunk_gradients(chunks, starts, grad[rows], of_state)
            *parts, of_a_log, of_dt_bias = torch.autograd.grad(
                chunks[: len(of_chunks)], leaves, of_chunks
            )
            for whole, part in zip(of_tokens, parts, strict=True):
                whole[rows] = part
            of_heads[0] += of_a_log
            of_heads[1] += of_dt_bias
        return None, None, *of_tokens, *of_heads


class _Chunks(NamedTuple):
    """Each is [chunks, value heads, ...]. If a chunk starts from the state S, then

    its outputs = queries @ S + scores @ errors
    its last state = decay * S + keys.T @ errors
    """

    errors: Tensor  # the e of each token
    queries: Tensor  # decayed from the chunk's start
    scores: Tensor
    keys: Tensor  # decayed to the chunk's end
    decay: Tensor
    reads: Tensor  # The errors are a constant - reads @ S.


def _chunked_form(epsilon: float, positions: Tensor, states: Tensor, *inputs: Tensor) -> _Chunks:
    q, k, v, b, a, a_log, dt_bias = inputs
    q, k = (_in_chunks(x * (x.square().sum(2, keepdim=True) + epsilon).rsqrt()) for x in (q, k))
    q = q / math.sqrt(q.shape[3])
    beta = _in_chunks(b.sigmoid()[..., None])
    log_decays = -a_log.exp() * functional.softplus(a + dt_bias)
    from_start, between = _decays(_in_chunks(log_decays[..., None]), positions)

    def shared(x: Tensor) -> Tensor:
        """From key heads to value heads."""
        return x[:, :, None].expand(-1, -1, v.shape[1] // k.shape[1], -1, -1).flatten(1, 2)

    # Each error depends on the earlier ones. The decays between them factor out of that system.
    system = (beta * shared(k @ k.mT)).tril(-1)
    identity = torch.eye(CHUNK, dtype=v.dtype, device=v.device)
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    mixing, keys = inverse * between * beta.mT, shared(k)
    reading = keys * from_start
    return _Chunks(
        errors=mixing @ (_in_chunks(v) - reading @ states),
        queries=shared(q) * from_start,
        scores=shared(q @ k.mT) * between,
        keys=keys * between[:, :, -1:].mT,
        decay=from_start[:, :, -1:],
        reads=mixing.detach() @ reading.detach(),
    )


def _decays(log_decays: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    """What is left at each token of its chunk's first state, and of the state after each token.

    Nothing is left of another sequence. Each exponent is a sum of its own, because a difference of
    two running sums would lose a weak decay that follows strong ones.
    """
    tokens = torch.arange(CHUNK, device=positions.device)
    sources = torch.arange(-1, CHUNK, device=positions.device)
    distance = tokens[:, None] - sources
    exponents = (log_decays.mT * (distance[:, 1:] >= 0)) @ (distance > 0).to(log_decays.dtype)
    reached = (distance >= 0) & (distance <= _in_chunks(positions[:, None, None]))
    left = exponents.clamp(min=_LEAST_LOG_DECAY).exp() * (reached & (exponents > _LEAST_LOG_DECAY))
    return left.tensor_split([1], 3)


def _chunk_gradients(
    chunks: _Chunks, states: Tensor, grad: Tensor, of_last: Tensor
) -> tuple[list[Tensor], Tensor]:
    """Of all but `reads`, and of the first state, from those of the outputs and the last state."""
    of_out = _in_chunks(grad.float())
    of_errors = chunks.scores.mT @ of_out
    # The gradient of a chunk's first state is an affine function of that of its last.
    offsets = chunks.queries.mT @ of_out - chunks.reads.mT @ of_errors
    factors = (chunks.reads.mT @ chunks.keys).neg_()
    factors.diagonal(0, 2, 3).add_(chunks.decay[..., 0])
    backwards = [of_last]
    for offset, factor in zip(offsets.unbind()[::-1], factors.unbind()[::-1], strict=True):
        backwards.append(torch.baddbmm(offset, factor, backwards[-1]))
    of_first, of_ends = backwards.pop(), torch.stack(backwards[::-1])
    return [
        of_errors.add_(chunks.keys @ of_ends),
        of_out @ states.mT,
        of_out @ chunks.errors.mT,
        chunks.errors @ of_ends.mT,
        (states * of_ends).sum((2, 3), keepdim=True),
    ], of_first


def _in_chunks(x: Tensor) -> Tensor:
    """From [tokens, heads, width] to [chunks, heads, CHUNK, width], filled up with zeros."""
    padded = functional.pad(x, (0, 0, 0, 0, 0, -len(x) % CHUNK))
    return padded.reshape(-1, CHUNK, *x.shape[1:]).transpose(1, 2).contiguous()
