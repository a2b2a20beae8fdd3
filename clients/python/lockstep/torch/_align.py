import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from lockstep import _native
from lockstep._client import Client
from lockstep._results import Precision, ServerInfo, differences
from lockstep._tensors import is_sharded
from lockstep.torch import _compressed_attention, _forwards, _hyper_connections, _mla
from lockstep.torch._agreement import check_config, live_settings, numerics_difference
from lockstep.torch._experts import has_logits_first
from lockstep.torch._fp32 import upcast
from lockstep.torch._hash import weight_hash
from lockstep.torch._plan import DTYPES, Plan, is_served, model_types
from lockstep.torch._roles import Forwards, Role, Roles, class_name, plain_name, stock_class

Model = TypeVar("Model", bound=nn.Module)

_FORWARDS: Forwards = {
    Role.DECODER: _forwards.decoder,
    Role.LAYER: _forwards.decoder_layer,
    Role.EMBEDDING: _forwards.embedding,
    Role.ROTARY: _forwards.rotary,
    Role.NORM: _forwards.norm,
    Role.LINEAR: _forwards.linear,
    Role.MLP: _forwards.mlp,
    Role.ROUTER: _forwards.router,
    Role.EXPERTS: _forwards.experts,
}
_GQA_FORWARDS: Forwards = {Role.ATTENTION: _forwards.gqa}
_FORWARDS_BY_MIXER = {
    "gqa": _GQA_FORWARDS,
    "mla": _mla.FORWARDS,
    "compressed": _compressed_attention.FORWARDS,
}
_KEEP_THEIR_FORWARD = (Role.CAUSAL_LM, Role.CONTAINER)


class _Forward:
    """A module's forward method or hook. Under torch.compile it runs eagerly, with all it calls."""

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
    bits from agreeing is an error. Without one the defaults are RL mode's, an fp32 router and
    fp32 RoPE, and `dtype` follows autocast, or else the weights.

    What the daemon keeps in fp32, such as a router, becomes an fp32 parameter. If loading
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
    if not is_served(model):
        _refuse(model)
    plan = Plan.make(model.config, precision, server.arithmetic if server else None)
    _check_modules(model, plan.roles)
    check_config(model)
    if precision.high_precision_norm and not plan.spec.has_qk_norm:
        raise ValueError("high_precision_norm: this model has no q/k RMSNorm for it to act on")
    if server:
        _check_server(model, plan, server, DTYPES[precision.dtype])
    forwards = {
        module: forward
        for name, module in model.named_modules()
        if (forward := _forward_of(plan, model.config, plain_name(name), module))
    }
    on_server = functools.partial(_is_on_server, model, server) if server else None
    upcast(model, plan, checkpoint, on_server)

    for _, indexer in plan.roles.find(model, Role.INDEXER):
        indexer.requires_grad_(False)  # DDP would wait for their gradients.
    for module, forward in forwards.items():
        module.forward = forward
    # No hook runs for model.forward(), which adapters call, and losses call the decoder alone.
    for _, decoder in plan.roles.find(model, Role.DECODER):
        decoder.forward.check = functools.partial(
            _check_decoder, plan.roles, model, decoder, live_settings(decoder)
        )
    hooks = model._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if _is_ours(hook)]:
        del hooks[key]
    model.register_forward_pre_hook(_Forward(_check_still_aligned, plan.roles))
    return model


def _check_still_aligned(roles: Roles, model: nn.Module, _: Any) -> None:
    """A resized vocabulary, an adapter or a kernel patch brings in other arithmetic."""
    whole = roles.of(model) is Role.DECODER
    for name, module in model.named_modules():
        role, forward = roles.of(module), vars(module).get("forward")
        foreign = role is None or (
            (forward or role not in _KEEP_THEIR_FORWARD) and not _is_ours(forward)
        )
        if foreign and (whole or name.startswith(("model.", "lm_head"))):
            raise TypeError(f"{name} has been replaced since align; call align again")


def _check_decoder(
    roles: Roles, model: nn.Module, decoder: nn.Module, aligned: dict[str, Any]
) -> None:
    _check_still_aligned(roles, model, ())
    for name, value in live_settings(decoder).items():
        if value != aligned.get(name):
            raise ValueError(
                f"{name} is {value}, and was {aligned.get(name)} at align; call align again"
            )


def _is_ours(forward: Any) -> bool:
    return isinstance(forward, _Forward)


def _forward_of(plan: Plan, config: Any, name: str, module: nn.Module) -> _Forward | None:
    role, layer = plan.roles.of(module), plan.layer_of(name)
    if role is Role.CAUSAL_LM and plan.spec.logits_divisor != 1:
        return _Forward(_forwards.scaled_causal_lm, plan, layer, module)
    if role is None or role in _KEEP_THEIR_FORWARD:
        return None
    forwards = _FORWARDS | (_hyper_connections.FORWARDS if plan.spec.hyper_connections else {})
    forwards |= _FORWARDS_BY_MIXER[layer.mixer.type] if layer else {}
    forward = _forwards.lm_head if name == "lm_head" else forwards[role]
    if role is Role.ROUTER:
        logits_first = has_logits_first(_stock_output(module, config, layer.ffn.hashed))
        return _Forward(forward, plan, layer, module, logits_first=logits_first)
    return _Forward(forward, plan, layer, module)


def _stock_output(router: nn.Module, config: Any, takes_token_ids: bool) -> Any:
    """Its MoE block unpacks a router's output in an order that no signature tells."""
    with torch.device("meta"):
        token_ids = [torch.zeros(1, dtype=torch.long)] if takes_token_ids else []
        return stock_class(router)(config).forward(torch.empty(1, config.hidden_size), *token_ids)


def _refuse(model: nn.Module) -> NoReturn:
    raise TypeError(
        f"align takes a transformers model of {model_types()}, before any wrapper such "
        f"as DDP, and got {class_name(model)}"
    )


def _check_modules(model: nn.Module, roles: Roles) -> None:
    if roles.of(model) not in (Role.CAUSAL_LM, Role.DECODER):
        _refuse(model)
    for name, module in model.named_modules():
        if not roles.knows(name, module):
            raise TypeError(
                f"{name} is a {class_name(module)}, whose arithmetic align does not know"
            )
        patch = vars(module).get("forward")
        if patch and not _is_ours(patch):
            raise TypeError(
                f"the forward of {name or 'the model'} has been replaced, as device_map and kernel "
                "patches do; call align first, on a model that is on one device"
            )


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
