"""What a family's file says, and the parts of configs that several families have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tests.golden.models import VOCAB, Config, Model, num_experts

# No size is a multiple of any vector width.
AWKWARD_SIZES: Config = {
    "vocab_size": VOCAB,
    "hidden_size": 78,
    "intermediate_size": 53,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "eos_token_id": 7,
    "bos_token_id": None,
}
AWKWARD_MLA = AWKWARD_SIZES | {
    "num_key_value_heads": 6,
    "q_lora_rank": 37,
    "kv_lora_rank": 27,
    "qk_nope_head_dim": 13,
    "qk_rope_head_dim": 10,
    "v_head_dim": 19,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 29,
    "first_k_dense_replace": 1,
}
AWKWARD_INDEXER: Config = {"index_n_heads": 11, "index_head_dim": 14, "index_topk": 9}

# The smallest sizes that the CUDA kernels take.
CUDA_SIZES: Config = {
    "hidden_size": 48,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
CUDA_MLA = CUDA_SIZES | {
    "num_key_value_heads": 3,
    "head_dim": 16,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
CUDA_INDEXER: Config = {"index_n_heads": 16, "index_head_dim": 32}

SHORT_YARN: Config = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0}
YARN = SHORT_YARN | {"original_max_position_embeddings": 512}

# A change to config.json, and the words that must be said of it.
Change = tuple[Config, str]


@dataclass(frozen=True)
class Release:
    """A published model's config.json, and its size in billions of parameters, to 3 digits."""

    config: Config
    billions: float


@dataclass(frozen=True)
class Family:
    """A change to a config replaces the keys that it has, and `...` removes one."""

    # A tiny model, as a person would write it for transformers. It has a model_type if that is
    # not the family's name.
    config: Config
    # The change that makes it fit the CUDA kernels.
    cuda_sizes: Config
    # Its numerics_fingerprint. Another value would break every one that users have stored.
    fingerprint: str
    # Changes to `config`, each with the field of the numerics that then differs first.
    numerics_changes: Sequence[Change]
    # The checkpoints whose outputs tests/golden/hashes.json holds, by their names there.
    golden: Mapping[str, Model]
    # Whether it has a norm that --high-precision-norm acts on.
    has_qk_norm: bool = True
    # Where its checkpoints have an MTP head, if one is served: as one more layer, or under "mtp.".
    mtp_layout: Literal["next_layer", "module"] | None = None
    # Changes to `config` that give other models to compare with transformers.
    variants: Sequence[Config] = ()
    # Changes to a saved config.json that neither transformers nor the daemon may heed.
    ignored: Sequence[Config] = ()
    # Changes to a saved config.json that stop the daemon, each with a part of its message.
    refused: Sequence[Change] = ()
    # The change to `config` with which every release of transformers builds the same model.
    spelt_out: Config = field(default_factory=dict)
    releases: Mapping[str, Release] = field(default_factory=dict)

    @property
    def has_moe(self) -> bool:
        return num_experts(self.config) > 0

    @property
    def has_indexer(self) -> bool:
        return "index_topk" in self.config

    @property
    def has_compressed_attention(self) -> bool:
        return "compress_rates" in self.config

    @property
    def is_recurrent(self) -> bool:
        return "linear_key_head_dim" in self.config

    @property
    def reuses_whole_blocks(self) -> bool:
        """Whether a cached prefix needs a window or a snapshot at its end."""
        return self.is_recurrent or "sliding_window" in self.config

    @property
    def heads_share_a_key(self) -> bool:
        return "kv_lora_rank" in self.config or self.has_compressed_attention


def same_key(**changes: object) -> list[Change]:
    return [({key: value}, key) for key, value in changes.items()]


def with_rope(config: Config, **changes: object) -> Config:
    return {"rope_parameters": config["rope_parameters"] | changes}


def in_rope(config: Config, **changes: object) -> list[Change]:
    return [(with_rope(config, **{k: v}), f"rope_parameters.{k}") for k, v in changes.items()]
