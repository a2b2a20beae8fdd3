"""GLM-5: MLA with DSA, in which some layers reuse an earlier layer's selection of keys."""

from tests.families._family import (
    AWKWARD_INDEXER,
    AWKWARD_MLA,
    CUDA_INDEXER,
    CUDA_MLA,
    Family,
    Release,
    same_key,
)
from tests.golden import models

GOLDEN = {
    **models.COMMON,
    **models.GROUPED_ROUTING,
    **models.MLA,
    "model_type": "glm_moe_dsa",
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 1e-5,
    "indexer_types": ["full", "shared"],
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 9,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
}
LAYOUT = models.decoder(models.mla(indexed_layers=[0]), models.mlp_or_moe(dense_layers=1))
GLM_5 = {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 78,
    "first_k_dense_replace": 3,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "vocab_size": 154880,
    "max_position_embeddings": 202752,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
}

FAMILY = Family(
    config=AWKWARD_MLA | AWKWARD_INDEXER | {"index_topk_pattern": "FSF"},
    cuda_sizes=CUDA_MLA | CUDA_INDEXER,
    fingerprint="b6e2f7252d249bdfc5b90d5178b84a33",
    mtp_layout="next_layer",
    numerics_changes=[
        *same_key(index_n_heads=12, index_head_dim=16, index_topk=10),
        ({"index_topk_pattern": "FFF"}, "indexer_types[1]"),
    ],
    golden={"glm_moe_dsa": models.Model(GOLDEN, LAYOUT)},
    variants=[{"index_topk": 530, "mlp_layer_types": ["sparse", "dense", "sparse"]}],
    refused=[
        ({"indexer_types": ["full"]}, "it needs an entry for each layer"),
        ({"indexer_types": ["shared"] * 3}, "no selection to share"),
        ({"index_head_dim": 8}, "index_head_dim is 8"),
    ],
    spelt_out={"mlp_layer_types": ["dense", "sparse", "sparse"]},
    releases={"GLM-5": Release(GLM_5, 744)},
)
