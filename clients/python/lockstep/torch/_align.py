import dataclasses
import functools
import os
from typing import Any, TypeVar

import torch
from torch import nn

from lockstep import _native
from lockstep._client import Client
from lockstep._results import Precision, ServerInfo, differences
from lockstep._tensors import is_sharded
from lockstep.torch import _peft
from lockstep.torch._agreement import check_config, check_tied_head, numerics_difference
from lockstep.torch._devices import ARITHMETICS
from lockstep.torch._fp32 import upcast
from lockstep.torch._hash import weight_hash
from lockstep.torch._plan import DTYPES, Plan, model_types
from lockstep.torch._transformers import bind, is_served, model_in

Model = TypeVar("Model", bound=nn.Module)


def align(
    model: Model,
    client: Client | ServerInfo | None = None,
    *,
    moe_gate_fp32: bool | None = None,
    rope_fp32: bool | None = None,
    high_precision_norm: bool | None = None,
    lm_head_fp32: bool | None = None,
    dtype: torch.dtype | str | None = None,
    arithmetic: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Model:
    """Makes a transformers model compute its forward pass with the daemon's kernels, in place.

    With a `client`, or its info, the precision is the server's, and anything that would keep the
    bits from agreeing is an error. Without one the defaults are RL mode's, an fp32 router and
    fp32 RoPE, and `dtype` follows autocast, or else the weights.

    With `arithmetic="hopper"` or `"ampere"`, this model computes that GPU's bits on a CPU, which
    is several times slower. On a GPU it is an error if the GPU's arithmetic is another.

    What the daemon keeps in fp32, such as a router, becomes an fp32 parameter. If loading
    rounded it, it is read again from `checkpoint`, which defaults to where the model came from.
    If it is not there, that is an error, unless the server has the model's weights as they stand.
    Indexers, which get no gradient, are frozen. Call this after casting the model and giving it
    any LoRA adapters with PEFT, and before wrapping it in DDP or sharding it.
    """
    given: dict[str, Any] = {
        "moe_gate_fp32": moe_gate_fp32,
        "rope_fp32": rope_fp32,
        "high_precision_norm": high_precision_norm,
        "lm_head_fp32": lm_head_fp32,
        "dtype": dtype and str(dtype).removeprefix("torch."),
    }
    if given["dtype"] not in (None, *DTYPES):
        raise ValueError(f"dtype is {dtype}; expected bfloat16 or float32")
    if not isinstance(client, Client | ServerInfo | None):
        raise TypeError("client must be a lockstep.Client, or the result of a client's info()")
    server = client.info() if isinstance(client, Client) else client
    precision = dataclasses.replace(
        server.precision if server else Precision(dtype=""),
        **{name: value for name, value in given.items() if value is not None},
    )
    _check_choice(arithmetic, precision, server)

    inner = model_in(model, "align") if _peft.is_peft(model) else model
    if not is_served(inner):
        raise TypeError(
            f"align takes a transformers model of {model_types()}, before any wrapper such "
            f"as DDP, and got {type(model).__name__}"
        )
    _align(inner, precision, server, arithmetic, checkpoint)
    return model


def _check_choice(arithmetic: str | None, precision: Precision, server: ServerInfo | None) -> None:
    if arithmetic is None:
        return
    if arithmetic not in ARITHMETICS:
        raise ValueError(f"arithmetic is {arithmetic!r}; expected fma, hopper or ampere")
    if arithmetic != "fma" and precision.dtype == "float32":
        raise ValueError(
            f"arithmetic is {arithmetic}, but in float32 tensor cores take no part and every "
            "device's arithmetic is fma; leave arithmetic out"
        )
    if server and arithmetic != server.arithmetic:
        raise ValueError(
            f"arithmetic is {arithmetic}, and the server's is {server.arithmetic}; bits agree only "
            "if the two are the same"
        )


def _align(
    model: Any,
    precision: Precision,
    server: ServerInfo | None,
    arithmetic: str | None,
    checkpoint: str | os.PathLike[str] | None,
) -> None:
    """Nothing that the model computes changes until everything has been checked."""
    plan = Plan.make(model.config, precision, server.arithmetic if server else None, arithmetic)
    binding = bind(model, plan)
    check_config(binding)
    check_tied_head(model)
    _peft.require_plain_call(binding.each_wrapper())
    if precision.high_precision_norm and not plan.spec.has_qk_norm:
        raise ValueError("high_precision_norm: this model has no q/k RMSNorm for it to act on")
    if server:
        _check_server(model, plan, server, DTYPES[precision.dtype])
    if getattr(model, "use_kernels", False):
        model.use_kernels = False  # The hub's kernels would replace ours at each train() or eval().
    binding.require_unpatched()
    upcast(binding, checkpoint, functools.partial(_is_on_server, model, server) if server else None)
    binding.install()


def _check_server(model: Any, plan: Plan, server: ServerInfo, dtype: torch.dtype) -> None:
    problems = differences(
        server,
        model_type=plan.spec.model_type,
        numerics_version=_native.library().lockstep_numerics_version(),
    )
    if problem := "; ".join(problems) or numerics_difference(plan, server):
        raise ValueError(problem)
    # A model that may yet move to a GPU is checked when it runs, as every model is.
    device = next(model.parameters()).device
    if device.type == "cuda" or (device.type == "cpu" and not torch.cuda.is_available()):
        plan.check_arithmetic(device, dtype)


def _is_on_server(model: nn.Module, server: ServerInfo) -> bool:
    """Whether the server has these very weights. A model that is not all here cannot tell."""
    if any(each.is_meta or is_sharded(each) for each in model.parameters()):
        return False
    return weight_hash(model, server.precision) == server.weight_hash
