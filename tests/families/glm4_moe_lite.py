"""GLM-4.7-Flash: DeepSeek-V3's layers under other defaults."""

from tests.families._family import AWKWARD_MLA, CUDA_MLA, YARN, Family, Release, same_key
from tests.golden import models

HEADS = {"num_attention_heads": 5, "num_key_value_heads": 5}
# Only layer 0 is dense, whatever first_k_dense_replace says.
CONFIG = AWKWARD_MLA | HEADS | {"first_k_dense_replace": 2, "num_nextn_predict_layers": 1}
GOLDEN = {
    **models.COMMON,
    **models.GROUPED_ROUTING,
    **models.MLA,
    **HEADS,
    "model_type": "glm4_moe_lite",
    "v_head_dim": 32,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
    "first_k_dense_replace": 0,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
LAYOUT = models.decoder(models.mla(), models.mlp_or_moe(dense_layers=1))
FLASH = {
    "model_type": "glm4_moe_lite",
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "num_hidden_layers": 47,
    "num_nextn_predict_layers": 1,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "vocab_size": 154880,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "rope_theta": 1e6,
    "rope_scaling": None,
    "partial_rotary_factor": 1.0,
}

FAMILY = Family(
    config=CONFIG,
    cuda_sizes=CUDA_MLA | HEADS | {"v_head_dim": 32},
    fingerprint="2905db55e9938f4ffe330aa9821bc077",
    mtp_layout="next_layer",
    numerics_changes=[
        *same_key(rms_norm_eps=1e-6, v_head_dim=13, q_lora_rank=None, rope_interleave=False),
        *same_key(routed_scaling_factor=2.5, n_shared_experts=2, norm_topk_prob=False),
        ({"mlp_layer_types": ["dense", "dense", "sparse"]}, "mlp_layer_types[1]"),
    ],
    golden={"glm4_moe_lite": models.Model(GOLDEN, LAYOUT)},
    variants=[
        # MLA's norms keep 1e-6. Only an epsilon this large shows that within the tolerance.
        {"rms_norm_eps": 0.01, "mlp_layer_types": ["sparse", "dense", "sparse"]},
        {"q_lora_rank": None, "rope_interleave": False, "n_group": 3, "topk_group": 2},
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ],
    ignored=[{"mlp_layer_types": ..., "first_k_dense_replace": 0}],
    refused=[({"attention_bias": True}, "attention_bias is true")],
    releases={"GLM-4.7-Flash": Release(FLASH, 29.9)},
)
