"""Whether a model is the one that its config describes, and computes what a server does."""

from typing import Any

import numpy as np
import torch

from lockstep import _native
from lockstep._results import ServerInfo
from lockstep._tensors import is_sharded, whole
from lockstep.torch._plan import Plan
from lockstep.torch.layers import Binding

# What stock modules copy from the config. An aligned model computes with the config's value.
_CONSTANTS = ("embedding_multiplier", "residual_multiplier")


def numerics_difference(
    plan: Plan, server: ServerInfo, dtype: torch.dtype | None = None
) -> str | None:
    """A sentence on the first field that differs."""
    if not server.numerics:
        return f"the server's release, {server.version}, reports no numerics; upgrade the daemon"
    try:
        _native.library().lockstep_compare_numerics(plan.numerics(dtype), server.numerics.encode())
    except RuntimeError as error:
        return f"{error}; give both sides the same config.json and precision"
    return None


def check_config(binding: Binding) -> None:
    """The numerics are read from the config, which may not describe a model that was edited."""
    model: Any = binding.model
    if not getattr(model.config.get_text_config(), "is_causal", True):
        raise ValueError("is_causal is False in the model's config, and the daemon is causal")
    if change := binding.plan.change_since(model.config):
        raise ValueError(f"the model's config has changed: {change}; call align again")
    for key in _CONSTANTS:
        described = np.float32(getattr(binding.plan.spec, key))
        for path, module in binding.modules.items():
            if np.float32(value := vars(module).get(key, described)) != described:
                raise ValueError(
                    f"{path}.{key} is {value} in the model and {described!s} by its config; make "
                    "the config describe the model, and serve that"
                )


def check_tied_head(model: Any, *, gather: bool = False) -> None:
    """It passes a model that is not all here, unless it may gather shards, as a collective."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if not model.config.tie_word_embeddings or head is None or head.weight is embedding.weight:
        return
    weights = head.weight, embedding.weight
    if any(each.is_meta or (is_sharded(each) and not gather) for each in weights):
        return
    if not torch.equal(*map(whole, weights)):
        raise ValueError(
            "tie_word_embeddings is true, and lm_head.weight differs from the embedding; call "
            "model.tie_weights(), or set it to false and serve that"
        )
