"""DeepSeek-V3.2: MLA with DSA in every layer. MLA's RoPE is interleaved; the indexer's is not."""

from tests.families._family import (
    AWKWARD_INDEXER,
    AWKWARD_MLA,
    CUDA_INDEXER,
    CUDA_MLA,
    YARN,
    Family,
    Release,
    same_key,
    with_rope,
)
from tests.golden import models

CONFIG = {
    **AWKWARD_MLA,
    **AWKWARD_INDEXER,
    "n_group": 3,
    "topk_group": 2,
    # The two differ, so that both the RoPE table and the softmax are scaled.
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}
GOLDEN = {
    **models.COMMON,
    **models.GROUPED_ROUTING,
    **models.MLA,
    "model_type": "deepseek_v32",
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 9,
    "rope_parameters": models.YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
LAYOUT = models.decoder(models.mla(indexed_layers=[0, 1]), models.mlp_or_moe(dense_layers=1))
V32 = {
    "model_type": "deepseek_v32",
    "architectures": ["DeepseekV32ForCausalLM"],
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "vocab_size": 129280,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}

FAMILY = Family(
    config=CONFIG,
    cuda_sizes=CUDA_MLA | CUDA_INDEXER,
    fingerprint="e31054670fb22fc5c9220783138a5a21",
    mtp_layout="next_layer",
    numerics_changes=[
        *same_key(index_n_heads=12, index_head_dim=16, index_topk=10, n_group=4, topk_group=1),
        ({"first_k_dense_replace": 2}, "mlp_layer_types[1]"),
        (with_rope(CONFIG, mscale=2), "rope_parameters.attention_factor"),
    ],
    golden={"deepseek_v32": models.Model(GOLDEN, LAYOUT)},
    variants=[
        {"index_topk": 530, "mlp_layer_types": ["sparse", "dense", "sparse"]},
        {"rms_norm_eps": 0.01, "rope_parameters": None, "n_shared_experts": 2},
    ],
    # Its relatives read these.
    ignored=[
        {"rope_interleave": False, "mlp_bias": True},
        {"indexer_types": ["full", "shared", "full"], "index_topk_pattern": "FSF"},
    ],
    refused=[
        ({"attention_bias": True}, "attention_bias is true"),
        ({"q_lora_rank": None}, "q_lora_rank"),
        ({"index_head_dim": 8}, "index_head_dim is 8"),
    ],
    releases={"DeepSeek-V3.2": Release(V32, 672)},
)
