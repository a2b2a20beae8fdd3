"""GLM-4.5: GQA with partial RoPE, and sigmoid routing over groups of experts."""

from tests.families._family import AWKWARD_SIZES, CUDA_SIZES, YARN, Family, Release, same_key
from tests.golden import models

CONFIG = AWKWARD_SIZES | {
    "head_dim": 20,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 29,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 2.5,
    "attention_bias": True,
    "use_qk_norm": True,
}
GOLDEN = {
    **models.COMMON,
    **models.GROUPED_ROUTING,
    "model_type": "glm4_moe",
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "n_shared_experts": 2,
    "attention_bias": True,
    "use_qk_norm": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}
LAYOUT = models.decoder(models.gqa(biased="qkv", qk_norm=True), models.mlp_or_moe(dense_layers=1))
AIR = {
    "model_type": "glm4_moe",
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attention_bias": True,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 131072,
}

FAMILY = Family(
    config=CONFIG,
    cuda_sizes=CUDA_SIZES,
    fingerprint="97656e4077789cc7429d354d4d6c7ed4",
    mtp_layout="next_layer",
    numerics_changes=[
        *same_key(use_qk_norm=False, n_shared_experts=1, routed_scaling_factor=2.0),
        *same_key(n_group=4, topk_group=1),
        ({"partial_rotary_factor": 1.0}, "rotary_dim"),
        ({"first_k_dense_replace": 2}, "mlp_layer_types[1]"),
    ],
    golden={"glm4_moe": models.Model(GOLDEN, LAYOUT)},
    variants=[
        {"n_group": 1, "topk_group": 1, "use_qk_norm": False},
        {"norm_topk_prob": False, "first_k_dense_replace": 0},
        {"rope_parameters": YARN},
    ],
    refused=[({"n_group": 5}, "n_group is 5"), ({"topk_group": 4}, "topk_group is 4")],
    releases={"GLM-4.5-Air": Release(AIR, 107)},
)
