"""Qwen3.5 with experts, and a gated shared expert."""

from tests.families import _qwen_hybrid as hybrid
from tests.families._family import Family, Release, same_key, with_rope
from tests.golden import models

CONFIG = {
    **{key: value for key, value in hybrid.HYBRID.items() if key != "intermediate_size"},
    **hybrid.MOE,
    **with_rope(hybrid.HYBRID, **hybrid.MROPE),
    "model_type": "qwen3_5_moe_text",
}
GOLDEN = hybrid.GOLDEN_MOE | {"model_type": "qwen3_5_moe_text", "head_dim": 256}
LAYOUT = models.decoder(hybrid.mixer(False), hybrid.moe)
A3B = hybrid.multimodal(
    "qwen3_5_moe",
    {
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
)

FAMILY = Family(
    config=CONFIG,
    cuda_sizes=hybrid.CUDA_HYBRID,
    fingerprint="14d70554d67030831121cfc977523ce7",
    mtp_layout="module",
    numerics_changes=[*hybrid.NUMERICS_CHANGES, *same_key(shared_expert_intermediate_size=32)],
    golden={"qwen3_5_moe": models.Model(GOLDEN, LAYOUT)},
    ignored=[{"norm_topk_prob": False, "mlp_only_layers": [1]}],
    releases={"Qwen3.5-35B-A3B": Release(A3B, 34.7)},
)
