"""What each module of a stock transformers model is."""

import enum
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule

# By model_type, how its class names begin.
FAMILIES = {
    "qwen3_moe": "Qwen3Moe",
    "glm4_moe": "Glm4Moe",
    "granitemoe": "GraniteMoe",
    "qwen3": "Qwen3",
    "llama": "Llama",
    "deepseek_v3": "DeepseekV3",
    "glm_moe_dsa": "GlmMoeDsa",
    "deepseek_v4": "DeepseekV4",
}


class Role(enum.Enum):
    CAUSAL_LM = enum.auto()
    DECODER = enum.auto()
    LAYER = enum.auto()
    ATTENTION = enum.auto()
    ROTARY = enum.auto()
    NORM = enum.auto()
    MLP = enum.auto()
    ROUTER = enum.auto()
    EXPERTS = enum.auto()
    LINEAR = enum.auto()
    EMBEDDING = enum.auto()
    CONTAINER = enum.auto()  # It has no arithmetic but an exact sum, or is never called.

    LATENT_ATTENTION = enum.auto()
    LATENT_INDEXER = enum.auto()
    LAYER_NORM = enum.auto()

    WINDOWED_ATTENTION = enum.auto()
    COMPRESSOR = enum.auto()
    COMPRESSED_INDEXER = enum.auto()
    SCORER = enum.auto()
    BLOCK_LINEAR = enum.auto()

    STREAM_LAYER = enum.auto()
    STREAM_READER = enum.auto()
    STREAM_HEAD = enum.auto()


_BY_SUFFIX = {
    "ForCausalLM": Role.CAUSAL_LM,
    "Model": Role.DECODER,
    "DecoderLayer": Role.LAYER,
    "Attention": Role.ATTENTION,
    "RotaryEmbedding": Role.ROTARY,
    "RMSNorm": Role.NORM,
    "MLP": Role.MLP,
    "TopKRouter": Role.ROUTER,
    "TopkRouter": Role.ROUTER,
    "Experts": Role.EXPERTS,
    "SparseMoeBlock": Role.CONTAINER,
    "MoE": Role.CONTAINER,
}
_BY_FAMILY = {
    "deepseek_v3": {"Attention": Role.LATENT_ATTENTION},
    "glm_moe_dsa": {"Attention": Role.LATENT_ATTENTION, "Indexer": Role.LATENT_INDEXER},
    "deepseek_v4": {
        "Attention": Role.WINDOWED_ATTENTION,
        "HCACompressor": Role.COMPRESSOR,
        "CSACompressor": Role.COMPRESSOR,
        "Indexer": Role.COMPRESSED_INDEXER,
        "IndexerScorer": Role.SCORER,
        "GroupedLinear": Role.BLOCK_LINEAR,
        "UnweightedRMSNorm": Role.NORM,
        "HashRouter": Role.ROUTER,
        "DecoderLayer": Role.STREAM_LAYER,
        "HyperConnection": Role.STREAM_READER,
        "HyperHead": Role.STREAM_HEAD,
    },
}
_ROLES = {
    "torch.nn.modules.normalization.LayerNorm": Role.LAYER_NORM,
    "torch.nn.modules.linear.Linear": Role.LINEAR,
    "torch.nn.modules.sparse.Embedding": Role.EMBEDDING,
    "torch.nn.modules.container.ModuleList": Role.CONTAINER,
    f"{checkpoint_wrapper.__name__}.CheckpointWrapper": Role.CONTAINER,
    "torch.nn.modules.activation.SiLU": Role.CONTAINER,
    "transformers.activations.SiLUActivation": Role.CONTAINER,
    "transformers.activations.SqrtSoftplusActivation": Role.CONTAINER,
} | {
    f"transformers.models.{family}.modeling_{family}.{prefix}{suffix}": role
    for family, prefix in FAMILIES.items()
    for suffix, role in (_BY_SUFFIX | _BY_FAMILY.get(family, {})).items()
}


def class_name(module: nn.Module) -> str:
    """In full, and as it was before FSDP2 made a subclass."""
    cls = next(each for each in type(module).__mro__ if not issubclass(each, FSDPModule))
    return f"{cls.__module__}.{cls.__qualname__}"


def role_of(module: nn.Module) -> Role | None:
    """None for any other class, a subclass included."""
    return _ROLES.get(class_name(module))


def plain_name(name: str) -> str:
    """Of a module or a tensor, as state_dict spells it."""
    return name.replace("._checkpoint_wrapped_module", "")


def find(model: nn.Module, *roles: Role) -> Iterator[tuple[str, Any]]:
    return ((name, module) for name, module in model.named_modules() if role_of(module) in roles)


def _is_granite(router: nn.Module) -> bool:
    return class_name(router).endswith("GraniteMoeTopKRouter")


def router_output(router: nn.Module, logits: Tensor, weights: Tensor, experts: Tensor) -> Any:
    """In the family's order. Swapping the ends is its own inverse, so this also reads an output."""
    return (experts, weights, logits) if _is_granite(router) else (logits, weights, experts)
