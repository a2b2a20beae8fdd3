"""What each module of a stock transformers model is.

transformers names a family's classes with one prefix, and with suffixes that the families share.
The spec gives the prefix, and its layer types say which suffixes the model may have.
"""

import enum
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule


class Role(enum.Enum):
    CAUSAL_LM = enum.auto()
    DECODER = enum.auto()
    LAYER = enum.auto()
    ROTARY = enum.auto()
    NORM = enum.auto()
    LINEAR = enum.auto()
    EMBEDDING = enum.auto()
    CONTAINER = enum.auto()  # It has no arithmetic but an exact sum, or is never called.

    ATTENTION = enum.auto()
    INDEXER = enum.auto()
    LAYER_NORM = enum.auto()
    COMPRESSOR = enum.auto()
    SCORER = enum.auto()
    BLOCK_LINEAR = enum.auto()

    MLP = enum.auto()
    ROUTER = enum.auto()
    EXPERTS = enum.auto()

    HYPER_CONNECTION = enum.auto()
    HYPER_HEAD = enum.auto()


# What takes the place of the modules' forward methods.
Forwards = dict[Role, Callable[..., Any]]

_BY_CLASS = {
    "torch.nn.modules.normalization.LayerNorm": Role.LAYER_NORM,
    "torch.nn.modules.linear.Linear": Role.LINEAR,
    "torch.nn.modules.sparse.Embedding": Role.EMBEDDING,
    "torch.nn.modules.container.ModuleList": Role.CONTAINER,
    f"{checkpoint_wrapper.__name__}.CheckpointWrapper": Role.CONTAINER,
    "torch.nn.modules.activation.SiLU": Role.CONTAINER,
    "transformers.activations.SiLUActivation": Role.CONTAINER,
    "transformers.activations.SqrtSoftplusActivation": Role.CONTAINER,
}
_SUFFIXES = {
    "ForCausalLM": Role.CAUSAL_LM,
    "Model": Role.DECODER,
    "DecoderLayer": Role.LAYER,
    "RotaryEmbedding": Role.ROTARY,
    "RMSNorm": Role.NORM,
}
_SUFFIXES_BY_TYPE = {
    "gqa": {"Attention": Role.ATTENTION},
    "mla": {"Attention": Role.ATTENTION, "Indexer": Role.INDEXER},
    "compressed": {
        "Attention": Role.ATTENTION,
        "HCACompressor": Role.COMPRESSOR,
        "CSACompressor": Role.COMPRESSOR,
        "Indexer": Role.INDEXER,
        "IndexerScorer": Role.SCORER,
        "GroupedLinear": Role.BLOCK_LINEAR,
        "UnweightedRMSNorm": Role.NORM,
    },
    "mlp": {"MLP": Role.MLP},
    "moe": {
        "SparseMoeBlock": Role.CONTAINER,
        "MoE": Role.CONTAINER,
        "TopKRouter": Role.ROUTER,
        "TopkRouter": Role.ROUTER,
        "HashRouter": Role.ROUTER,
        "Experts": Role.EXPERTS,
        "MLP": Role.MLP,
    },
}
_HYPER_SUFFIXES = {
    "HyperConnection": Role.HYPER_CONNECTION,
    "HyperHead": Role.HYPER_HEAD,
    "UnweightedRMSNorm": Role.NORM,
}


class Roles:
    """Of the modules that models with these specs are made of."""

    def __init__(self, *specs: Any) -> None:
        self._by_class = dict(_BY_CLASS)
        for spec in specs:
            suffixes = _SUFFIXES | (_HYPER_SUFFIXES if spec.hyper_connections else {})
            for layer in spec.layers:
                suffixes |= _SUFFIXES_BY_TYPE[layer.mixer.type] | _SUFFIXES_BY_TYPE[layer.ffn.type]
            file = f"transformers.models.{spec.model_type}.modeling_{spec.model_type}"
            prefix = spec.architecture.removesuffix("ForCausalLM")
            self._by_class |= {f"{file}.{prefix}{end}": role for end, role in suffixes.items()}

    def of(self, module: nn.Module) -> Role | None:
        """None for any other class, a subclass included."""
        return self._by_class.get(class_name(module))

    def knows(self, name: str, module: nn.Module) -> bool:
        """Whether such a module may stand under that name."""
        role = self.of(module)
        return role is not None and (role is not Role.LAYER_NORM or ".indexer." in name)

    def find(self, model: nn.Module, *roles: Role) -> Iterator[tuple[str, Any]]:
        return ((name, each) for name, each in model.named_modules() if self.of(each) in roles)


def stock_class(module: nn.Module) -> Any:
    """As it was before FSDP2 made a subclass."""
    return next(each for each in type(module).__mro__ if not issubclass(each, FSDPModule))


def class_name(module: nn.Module) -> str:
    cls = stock_class(module)
    return f"{cls.__module__}.{cls.__qualname__}"


def plain_name(name: str) -> str:
    """Of a module or a tensor, as state_dict spells it."""
    return name.replace("._checkpoint_wrapped_module", "")
