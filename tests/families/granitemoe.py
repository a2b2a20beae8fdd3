"""Granite MoE: four multipliers, and each layer's experts stacked in two tensors."""

from tests.families._family import AWKWARD_SIZES, CUDA_SIZES, Family, same_key
from tests.golden import models

CONFIG = AWKWARD_SIZES | {
    "hidden_size": 84,
    "num_local_experts": 7,
    "num_experts_per_tok": 2,
    "attention_bias": True,
    "tie_word_embeddings": True,
    "embedding_multiplier": 3.3,
    "attention_multiplier": 0.21,
    "residual_multiplier": 0.62,
    "logits_scaling": 1.7,
}
GOLDEN = {
    **models.COMMON,
    "model_type": "granitemoe",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_local_experts": 7,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": True,
    "embedding_multiplier": 3.3,
    "attention_multiplier": 0.21,
    "residual_multiplier": 0.62,
    "logits_scaling": 1.7,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
}


def stacked_experts(name: str, config: models.Config, _layer: int) -> models.Layout:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    experts = config["num_local_experts"]
    yield f"{name}.block_sparse_moe.router.layer.weight", (experts, hidden)
    yield f"{name}.block_sparse_moe.input_linear.weight", (experts, 2 * width, hidden)
    yield f"{name}.block_sparse_moe.output_linear.weight", (experts, hidden, width)


FAMILY = Family(
    config=CONFIG,
    cuda_sizes=CUDA_SIZES,
    fingerprint="be0b3d0b802b8f12aabf2b6e48323267",
    numerics_changes=[
        *same_key(embedding_multiplier=3, attention_multiplier=0.2, residual_multiplier=0.6),
        *same_key(logits_scaling=2),
    ],
    golden={"granitemoe": models.Model(GOLDEN, models.decoder(models.gqa(), stacked_experts))},
    has_qk_norm=False,
)
