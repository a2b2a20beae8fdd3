"""Whether a model is the one that its config describes, and computes what a server does."""

import copy
import itertools
from typing import Any

import torch

from lockstep import _native
from lockstep._results import ServerInfo
from lockstep._tensors import is_sharded
from lockstep.torch._plan import Plan
from lockstep.torch._roles import plain_name

# What modules that keep their own forward method have copied from the config.
_CONSTANTS = ("embedding_multiplier", "residual_multiplier")


def numerics_difference(plan: Plan, server: ServerInfo) -> str | None:
    """A sentence on the first field that differs."""
    if not server.numerics:
        return f"the server's release, {server.version}, reports no numerics; upgrade the daemon"
    try:
        _native.library().lockstep_compare_numerics(plan.numerics(), server.numerics.encode())
    except RuntimeError as error:
        return f"{error}; give both sides the same config.json and precision"
    return None


def check_config(model: Any) -> None:
    """The numerics are read from the config, which may not describe a model that was edited."""
    if not getattr(model.config, "is_causal", True):
        raise ValueError("is_causal is False in the model's config, and the daemon is causal")
    with torch.device("meta"):
        described = _structure(type(model)(copy.deepcopy(model.config)))
    live = _structure(model)
    for name in described | live:
        if live.get(name) != described.get(name):
            raise ValueError(
                f"{name} is {live.get(name, 'absent')} in the model and "
                f"{described.get(name, 'absent')} by its config; make the config describe the "
                "model, and serve that"
            )
    if model.config.tie_word_embeddings and _has_own_head(model):
        raise ValueError(
            "tie_word_embeddings is true, and lm_head.weight differs from the embedding; call "
            "model.tie_weights(), or set it to false and serve that"
        )


def _has_own_head(model: Any) -> bool:
    """Whether the head is known to hold other values than the embedding."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head is None or head.weight is embedding.weight:
        return False
    if any(each.weight.is_meta or is_sharded(each.weight) for each in (head, embedding)):
        return False
    return not torch.equal(head.weight, embedding.weight)


def live_settings(decoder: Any) -> dict[str, Any]:
    """What the stock forward methods that an aligned model keeps read on every call."""
    return {
        "num_hidden_layers": decoder.config.num_hidden_layers,
        "the number of layers": len(decoder.layers),
    } | _constants(decoder)


def _structure(model: Any) -> dict[str, Any]:
    """Each tensor's shape, and each constant's value."""
    tensors = itertools.chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )
    return {plain_name(name): list(tensor.shape) for name, tensor in tensors} | _constants(model)


def _constants(model: Any) -> dict[str, Any]:
    return {
        plain_name(f"{name}.{key}").lstrip("."): vars(module)[key]
        for name, module in model.named_modules()
        for key in _CONSTANTS
        if key in vars(module)
    }
