"""Calls the kernels on tensors. Nothing here knows of gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep import _native, _tensors
from lockstep._native import constants, ffi, pointer
from lockstep.torch import _devices
from lockstep.torch._layout import KeySets, Layout, Runs

_DTYPES: dict[torch.dtype, int] = {
    torch.bfloat16: constants.LOCKSTEP_BF16,
    torch.float32: constants.LOCKSTEP_F32,
}


class _Rows:
    """Marks a tensor as a lockstep_matrix over its last dimension."""

    def __init__(self, tensor: Tensor) -> None:
        rows = tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])
        apart = rows.stride(1) == 1 and rows.stride(0) >= rows.shape[1]
        self.tensor = rows if apart else rows.clone(memory_format=torch.contiguous_format)

    def convert(self) -> Any:
        rows = self.tensor
        return _native.Matrix(_address(rows), dtype_code(rows.dtype), *rows.shape, rows.stride(0))


class _Weight:
    """Marks a tensor as a lockstep_weight."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = _dense(tensor).view(-1, *tensor.shape[-2:])

    def convert(self) -> Any:
        return _native.Weight(
            _address(self.tensor), dtype_code(self.tensor.dtype), *self.tensor.shape
        )


class _Entries:
    """Marks a tensor as the lockstep_entries of some runs."""

    def __init__(self, tensor: Tensor, runs: Runs) -> None:
        self.tensor, self._runs = _Rows(tensor).tensor, runs

    def convert(self) -> Any:
        rows = _Rows(self.tensor).convert()
        return _native.Entries(rows, _address(self._runs.starts), self._runs.ratio)


_MARKS = _Rows, _Weight, _Entries


def _address(tensor: Tensor) -> Any:
    return pointer(tensor.data_ptr())


def _places(runs: Runs) -> Any:
    """Of the runs' last tokens."""
    return _native.Places(_address(runs.positions), _address(runs.sequences), runs.longest)


def _recurrences(layout: Layout) -> Any:
    """Each sequence starts from zeros, and stores nothing."""
    count, longest = len(layout.lengths), max(layout.lengths, default=0)
    return _native.Recurrences(_address(layout.recurrences), count, longest)


def dtype_code(dtype: torch.dtype) -> int:
    if dtype not in _DTYPES:
        raise TypeError(f"Lockstep computes in bfloat16 or float32, and this is {dtype}")
    return _DTYPES[dtype]


def _dense(tensor: Tensor) -> Tensor:
    """A parameter that is a view into a flat buffer may not be aligned for a GPU's loads."""
    aligned = tensor.data_ptr() % constants.LOCKSTEP_ALIGNMENT == 0
    return tensor.contiguous() if aligned else tensor.clone().contiguous()


def _floats(tensor: Tensor | None, rounding: torch.dtype) -> Tensor | None:
    return None if tensor is None else _dense(tensor.to(rounding).float())


def _run(op: str, *arguments: Any) -> None:
    """Bare tensors must be contiguous, and go as pointers. None is a null pointer."""
    tensors, converted = [], []
    for each in arguments:
        if isinstance(each, _MARKS):
            tensors.append(each.tensor)
            converted.append(each.convert())
        elif isinstance(each, Tensor):
            tensors.append(each)
            converted.append(_address(each))
        else:
            converted.append(ffi.NULL if each is None else each)
    places = {tensor.device for tensor in tensors}
    if len(places) != 1:
        raise RuntimeError(f"{op}: its tensors are on several devices: {sorted(map(str, places))}")
    if any(map(_tensors.is_sharded, tensors)):
        raise TypeError(f"{op}: got a DTensor; FSDP2 is supported, and tensor parallelism is not")
    [where] = places
    # The library selects its GPU for this thread. The guard puts torch's choice back.
    with torch.cuda.device(where.index if where.type == "cuda" else -1):
        _devices.device_for(where).call(op, *converted)


def _require_shapes(op: str, *expected: tuple[Tensor | None, Sequence[int]]) -> None:
    """For parameters that go as bare pointers."""
    for tensor, shape in expected:
        if tensor is not None and list(tensor.shape) != list(shape):
            raise ValueError(
                f"{op}: a parameter has the shape {list(tensor.shape)}; expected {list(shape)}"
            )


def _empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(shape or like.shape, dtype=dtype or like.dtype, device=like.device)


def export(tensor: Tensor) -> tuple[bytes, int]:
    """The CUDA IPC handle of a contiguous tensor's allocation, and its offset there."""
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)
    handle, offset = ffi.new("char[]", constants.LOCKSTEP_IPC_HANDLE_BYTES), ffi.new("int64_t*")
    _run("export", tensor, tensor.nbytes, handle, offset)
    return bytes(ffi.buffer(handle)), offset[0]


def divide(x: Tensor, divisor: float) -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    _run("scale", _Rows(out), 1, divisor)
    return out


def rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, high_precision: bool, dtype: torch.dtype
) -> Tensor:
    """The weight has been rounded."""
    out = _empty(x, dtype=dtype)
    scale, width = _floats(weight, torch.float32), x.shape[-1] if weight is None else len(weight)
    _run("rms_norm", _Rows(x), scale, width, epsilon, high_precision, _Rows(out))
    return out


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    out, scale = _empty(x), _floats(weight, torch.float32)
    x, gate, rows = (each.flatten(1) for each in (x, gate, out))
    _run("gated_norm", _Rows(x), _Rows(gate), scale, len(weight), epsilon, _Rows(rows))
    return out


def sigmoid_gate(x: Tensor, gate: Tensor, weight: Tensor | None = None) -> Tensor:
    """With a weight, each row has one gate: its product with that row of `gate`."""
    _require_shapes("sigmoid_gate", (weight, (1, gate.shape[-1])))
    out = _empty(x)
    _run("sigmoid_gate", _Rows(x), _Rows(gate), _floats(weight, x.dtype), _Rows(out))
    return out


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    _require_shapes("layer_norm", (weight, x.shape[-1:]), (bias, x.shape[-1:]))
    out = _empty(x)
    vectors = _floats(weight, x.dtype), _floats(bias, x.dtype)
    _run("layer_norm", _Rows(x), *vectors, epsilon, _Rows(out))
    return out


def rope(
    x: Tensor,
    positions: Tensor,
    table: Tensor,
    fp32: bool,
    form: Any,
    dtype: torch.dtype,
) -> Tensor:
    """x is [tokens, heads, head_dim]."""
    out = _empty(x, dtype=dtype)
    sizes = x.shape[2], table.shape[1]
    _run("rope", _Rows(x.flatten(1)), *sizes, positions, table, fp32, form, _Rows(out.flatten(1)))
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = _empty(x, *x.shape[:-1], len(weight), dtype=dtype)
    factor = _Weight(weight.to(x.dtype))
    _run("matmul", _Rows(x), factor, _floats(bias, x.dtype), None, None, _Rows(out))
    return out


def grouped_linear(
    x: Tensor, weight: Tensor, offsets: Tensor, sources: Tensor | None, biases: Tensor | None = None
) -> Tensor:
    """A weight that is a transposed view is copied, for as long as the kernel needs it."""
    _require_shapes("grouped_matmul", (biases, weight.shape[:2]))
    out = _empty(x, len(x if sources is None else sources), weight.shape[1])
    factor = _Weight(weight.to(x.dtype, memory_format=torch.contiguous_format))
    _run("grouped_matmul", _Rows(x), factor, _floats(biases, x.dtype), offsets, sources, _Rows(out))
    return out


def block_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x is [tokens, groups, inputs], and the weight [groups, outputs, inputs]."""
    out = _empty(x, len(x), *weight.shape[:2])
    _run("block_matmul", _Rows(x.flatten(1)), _Weight(weight.to(x.dtype)), _Rows(out.flatten(1)))
    return out


def merge_lora(
    weight: Tensor, up: Tensor, down: Tensor, scale: float, dtype: torch.dtype
) -> Tensor:
    """weight + scale * up @ down, rounded once to `dtype`. All three may be stacks of experts."""
    *groups, outputs, inputs = weight.shape
    rank = up.shape[-1]
    _require_shapes("merge_lora", (up, [*groups, outputs, rank]), (down, [*groups, rank, inputs]))
    out = _empty(weight, dtype=dtype)
    factors = _Rows(up.float()), _Rows(down.float())
    _run("merge_lora", weight.shape[:-2].numel(), _Rows(weight), *factors, scale, _Rows(out))
    return out


def swiglu(
    gate: Tensor, up: Tensor, limit: float, form: int = constants.LOCKSTEP_SWIGLU_SILU
) -> Tensor:
    out = _empty(gate)
    _run("swiglu_as", form, _Rows(gate), _Rows(up), limit, _Rows(out))
    return out


def attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scale: float, window: int, layout: Layout
) -> tuple[Tensor, Tensor]:
    """The three are [tokens, heads, head_dim]. A window of 0 is the whole past."""
    _require_shapes("attention", (sinks, q.shape[1:2]))
    spans, longest = layout.spans, max(layout.lengths, default=0)
    out, log_sum_exp = _empty(q), _empty(q, *q.shape[:2], dtype=torch.float32)
    first_keys = spans[:, 0].contiguous()
    batch = _native.Sequences(_address(spans), _address(first_keys), len(spans), longest, longest)
    inputs = [_Rows(each.flatten(1)) for each in (q, k, v)]
    options = q.shape[2], scale, window, _floats(sinks, q.dtype)
    _run("windowed_attention", *inputs, *options, batch, _Rows(out.flatten(1)), log_sum_exp)
    return out, log_sum_exp


def causal_conv(x: Tensor, weight: Tensor, layout: Layout) -> Tensor:
    """x is [tokens, channels], and the weight [channels, taps]."""
    out, taps = _empty(x), weight.shape[-1]
    _require_shapes("causal_conv", (weight, (x.shape[1], taps)))
    _run("causal_conv", _Rows(x), _floats(weight, x.dtype), taps, _recurrences(layout), _Rows(out))
    return out


def delta_rule(
    inputs: Sequence[Tensor], layout: Layout, states_every: int = 0
) -> tuple[Tensor, Tensor]:
    """Of q, k and v as [tokens, heads, width], b, a, A_log and dt_bias.

    Also gives the state after 0 packed tokens, after `states_every` of them, and so on, short of
    the last token: [any, value heads, key width, value width].
    """
    q, k, v, b, a, *decay = inputs
    _require_shapes("delta_rule", *((each, b.shape[1:]) for each in decay))
    count = -(-len(q) // states_every) if states_every else 0
    out, states = _empty(v), _empty(v, count, v.shape[1], k.shape[2], v.shape[2], dtype=torch.float)
    states[:1].zero_()
    batch = _recurrences(layout)
    if count > 1:
        ends = torch.arange(1, len(q) + 1, dtype=torch.int32, device=q.device)
        stores = torch.where((ends % states_every == 0) & (ends < len(q)), ends // states_every, -1)
        batch = batch._replace(stores=_address(stores), states=_Rows(states.flatten(1)).convert())
    matrices = [_Rows(each.flatten(1)) for each in (q, k, v, b, a)]
    vectors = [_floats(each, torch.float32) for each in decay]
    _run("delta_rule", *matrices, *vectors, k.shape[2], batch, _Rows(out.flatten(1)))
    return out, states


def pool(values: Tensor, gates: Tensor, bias: Tensor, runs: Runs, width: int) -> Tensor:
    """The values and gates are those of `runs.members`."""
    _require_shapes("pool", (bias, (runs.ratio, gates.shape[1])))
    out = _empty(values, len(runs.positions), width)
    unused = _empty(runs.positions), _empty(runs.positions)
    inputs = _Entries(values, runs), _Rows(gates), _floats(bias, torch.float32)
    _run("pool", *inputs, _places(runs), _Rows(out), *unused)
    return out


def select(
    q: Tensor, weights: Tensor, keys: Tensor, runs: Runs, tokens: Runs, top_k: int
) -> Tensor:
    """q is [tokens, heads, width], and there is a key for each of the runs."""
    out = _empty(q, len(q), top_k, dtype=torch.int32)
    inputs = _Rows(q.flatten(1)), _Rows(weights), _Entries(keys, runs)
    _run("select", *inputs, _places(tokens), top_k, out)
    return out


def sparse_attention(
    q: Tensor,
    distant: Tensor | None,
    recent: Tensor | None,
    sinks: Tensor | None,
    key_sets: KeySets,
    scale: float,
    value_dim: int,
) -> Tensor:
    """q is [tokens, heads, width]."""
    _require_shapes("sparse_attention", (sinks, q.shape[1:2]))
    keys: dict[str, Any] = {"window": key_sets.window}
    if distant is not None:
        distant = distant.contiguous()  # It must outlive the pointer.
        keys["distant"] = _Entries(distant, key_sets.runs).convert()
    if recent is not None:
        recent = recent.contiguous()
        keys["recent"] = _Entries(recent, key_sets.tokens).convert()
    if key_sets.selected is not None:
        keys |= {"selected": _address(key_sets.selected), "top_k": key_sets.selected.shape[1]}
    out = _empty(q, *q.shape[:2], value_dim)
    where = _native.Keys(**keys), _places(key_sets.tokens)
    sinks = _floats(sinks, torch.float32)
    _run(
        "sparse_attention",
        _Rows(q.flatten(1)),
        q.shape[1],
        *where,
        scale,
        sinks,
        _Rows(out.flatten(1)),
    )
    return out


def read_streams(
    x: Tensor,
    logits: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_epsilon: float,
    rule: Any,
) -> tuple[Tensor, Tensor]:
    """x is [..., streams, width]. Returns the sublayer's input, and the coefficients."""
    parts = 1 if logits.shape[-1] == rule.streams else 3
    _require_shapes("read_streams", (scale, [parts]), (base, logits.shape[-1:]))
    out = _empty(x, *x.shape[:-2], x.shape[-1])
    coefficients = logits.clone(memory_format=torch.contiguous_format)
    inputs = _Rows(x.flatten(-2)), _Rows(coefficients), *(_dense(each) for each in (scale, base))
    _run("read_streams", *inputs, norm_epsilon, rule, _Rows(out))
    return out, coefficients


def write_streams(x: Tensor, delta: Tensor, coefficients: Tensor) -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    _run("write_streams", _Rows(out.flatten(-2)), _Rows(delta), _Rows(coefficients))
    return out


def router_logits(
    x: Tensor, weight: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    if weight.shape[1] != x.shape[1]:
        raise ValueError(f"a router weight of shape {list(weight.shape)} got rows of {x.shape[1]}")
    _require_shapes("gate", (bias, weight.shape[:1]))
    out = _empty(x, len(x), len(weight), dtype=dtype)
    _run("biased_gate", _Rows(x), _floats(weight, dtype), _floats(bias, dtype), _Rows(out))
    return out


def route(
    logits: Tensor,
    bias: Tensor | None,
    given: Tensor | None,
    rule: Any,
    rounding: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """`given` has each row's experts, if the logits do not choose them."""
    experts = _empty(logits, len(logits), rule.top_k, dtype=torch.int32)
    weights = _empty(experts, dtype=torch.float32)
    bias = _floats(bias, torch.float32)
    table = rows = None
    if given is not None:
        _require_shapes("route", (given, experts.shape))
        table = given.int().contiguous()
        rows = torch.arange(len(table), dtype=torch.int32, device=table.device)
    _run("route", _Rows(logits), bias, rule, dtype_code(rounding), table, rows, experts, weights)
    return experts, weights


def dispatch(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Offsets, sources and slot rows."""
    out = _empty(experts, count + 1), _empty(experts, experts.numel()), _empty(experts)
    _run("dispatch", experts, *experts.shape, count, *out)
    return out


def combine(rows: Tensor, experts: Tensor, weights: Tensor, slot_rows: Tensor) -> Tensor:
    out = _empty(rows, len(experts), rows.shape[1])
    _run("combine", _Rows(rows), experts, weights, slot_rows, experts.shape[1], _Rows(out))
    return out


def log_probs(logits: Tensor, temperatures: Tensor, token_ids: Tensor) -> Tensor:
    out = _empty(temperatures)
    _run("log_probs", _Rows(logits), temperatures, token_ids, out)
    return out
