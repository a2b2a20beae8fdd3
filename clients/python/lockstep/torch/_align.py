import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from lockstep import _native
from lockstep._client import Client
from lockstep._results import Precision, ServerInfo, differences
from lockstep._tensors import is_sharded
from lockstep.torch import _compressed_attention, _forwards, _hyper_connections, _mla
from lockstep.torch._agreement import check_config, live_settings, numerics_difference
from lockstep.torch._fp32 import widen
from lockstep.torch._hash import weight_hash
from lockstep.torch._plan import DTYPES, Plan
from lockstep.torch._roles import FAMILIES, Role, class_name, find, plain_name, role_of

Model = TypeVar("Model", bound=nn.Module)

_FORWARDS: dict[Role, Callable[..., Any]] = {
    Role.DECODER: _forwards.decoder,
    Role.LAYER: _forwards.layer,
    Role.EMBEDDING: _forwards.embedding,
    Role.ROTARY: _forwards.rotary,
    Role.ATTENTION: _forwards.attention,
    Role.NORM: _forwards.norm,
    Role.LINEAR: _forwards.linear,
    Role.MLP: _forwards.mlp,
    Role.ROUTER: _forwards.router,
    Role.EXPERTS: _forwards.experts,
    Role.LATENT_ATTENTION: _mla.attention,
    Role.LATENT_INDEXER: _mla.indexer,
    Role.LAYER_NORM: _mla.layer_norm,
    Role.WINDOWED_ATTENTION: _compressed_attention.attention,
    Role.COMPRESSOR: _compressed_attention.compressor,
    Role.COMPRESSED_INDEXER: _compressed_attention.indexer,
    Role.SCORER: _compressed_attention.scorer,
    Role.BLOCK_LINEAR: _compressed_attention.block_linear,
    Role.STREAM_LAYER: _hyper_connections.layer,
    Role.STREAM_READER: _hyper_connections.reader,
    Role.STREAM_HEAD: _hyper_connections.head,
}


class _Forward:
    """A module's forward method. It runs eagerly under torch.compile, and so does all it calls."""

    def __init__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._bound = functools.partial(function, *args, **kwargs)
        self.check: Callable[[], None] | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.check:
            self.check()
        return self._bound(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers read it to choose what to pass."""
        return inspect.signature(self._bound)


def align(
    model: Model,
    client: Client | ServerInfo | None = None,
    *,
    moe_gate_fp32: bool | None = None,
    rope_fp32: bool | None = None,
    high_precision_norm: bool | None = None,
    lm_head_fp32: bool | None = None,
    dtype: torch.dtype | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Model:
    """Makes a transformers model compute its forward pass with the daemon's kernels, in place.

    With a `client`, or its info, the precision is the server's, and anything that would keep the
    bits from agreeing is an error. Without one the defaults are RL mode's, an fp32 gate and fp32
    RoPE, and `dtype` follows autocast, or else the weights.

    What the daemon keeps in fp32, such as an fp32 gate, becomes an fp32 parameter. If loading
    rounded it, it is read again from `checkpoint`, which defaults to where the model came from.
    If it is not there, that is an error, unless the server has the model's weights as they stand.
    Indexers, which get no gradient, are frozen. Call this after casting the model, and before
    wrapping it in DDP or sharding it.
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

    # Nothing changes until everything has been checked.
    _check_modules(model)
    plan = Plan.make(model.config, precision, server.arithmetic if server else None)
    check_config(model)
    if precision.high_precision_norm and not plan.model.qk_norm:
        raise ValueError("high_precision_norm: this model has no q/k RMSNorm for it to act on")
    if server:
        _check_server(model, plan, server)
    is_served = functools.partial(_is_served, model, server) if server else None
    widen(model, precision.moe_gate_fp32, checkpoint, is_served)
    for _, indexer in find(model, Role.LATENT_INDEXER, Role.COMPRESSED_INDEXER):
        indexer.requires_grad_(False)  # DDP would wait for their gradients.
    for name, module in model.named_modules():
        if forward := _forward_of(plan, plain_name(name), module):
            module.forward = forward
    # No hook runs for model.forward(), which adapters call, and losses call the decoder alone.
    for _, decoder in find(model, Role.DECODER):
        decoder.forward.check = functools.partial(
            _check_decoder, model, decoder, live_settings(decoder)
        )
    if _check_still_aligned not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_check_still_aligned)
    return model


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _check_still_aligned(model: nn.Module, _: Any) -> None:
    """A resized vocabulary, an adapter or a kernel patch brings in other arithmetic."""
    whole = role_of(model) is Role.DECODER
    for name, module in model.named_modules():
        role, forward = role_of(module), vars(module).get("forward")
        foreign = role is None or ((forward or role in _FORWARDS) and not _is_ours(forward))
        if foreign and (whole or name.startswith(("model.", "lm_head"))):
            raise TypeError(f"{name} has been replaced since align; call align again")


def _check_decoder(model: nn.Module, decoder: nn.Module, aligned: dict[str, Any]) -> None:
    _check_still_aligned(model, ())
    for name, value in live_settings(decoder).items():
        if value != aligned.get(name):
            raise ValueError(
                f"{name} is {value}, and was {aligned.get(name)} at align; call align again"
            )


def _is_ours(forward: Any) -> bool:
    return isinstance(forward, _Forward)


def _forward_of(plan: Plan, name: str, module: nn.Module) -> Callable[..., Any] | None:
    role = role_of(module)
    if role is Role.CAUSAL_LM and plan.model.logits_divisor != 1:
        return _Forward(_forwards.scaled_causal_lm, plan, module)
    if role not in _FORWARDS:
        return None
    options = {"wide": plan.precision.lm_head_fp32} if name == "lm_head" else {}
    return _Forward(_FORWARDS[role], plan, module, **options)


def _check_modules(model: nn.Module) -> None:
    if role_of(model) not in (Role.CAUSAL_LM, Role.DECODER):
        raise TypeError(
            f"align takes a transformers model of {', '.join(FAMILIES)}, before any wrapper such "
            f"as DDP, and got {class_name(model)}"
        )
    for name, module in model.named_modules():
        role = role_of(module)
        if role is None or (role is Role.LAYER_NORM and ".indexer." not in name):
            raise TypeError(
                f"{name} is a {class_name(module)}, whose arithmetic align does not know"
            )
        patch = vars(module).get("forward")
        if patch and not _is_ours(patch):
            raise TypeError(
                f"the forward of {name or 'the model'} has been replaced, as device_map and kernel "
                "patches do; call align first, on a model that is on one device"
            )


def _check_server(model: Any, plan: Plan, server: ServerInfo) -> None:
    problems = differences(
        server,
        model_type=model.config.model_type,
        numerics_version=_native.library().lockstep_numerics_version(),
    )
    if problem := "; ".join(problems) or numerics_difference(plan, server):
        raise ValueError(problem)
    # A model that may yet move to a GPU is checked when it runs, as every model is.
    device = next(model.parameters()).device
    if device.type == "cuda" or (device.type == "cpu" and not torch.cuda.is_available()):
        plan.check_arithmetic(device, DTYPES[plan.precision.dtype])


def _is_served(model: nn.Module, server: ServerInfo) -> bool:
    """Whether the server has these very weights. A model that is not all here cannot tell."""
    if any(each.is_meta or is_sharded(each) for each in model.parameters()):
        return False
    return weight_hash(model, server.precision) == server.weight_hash
