"""DeepSeek-V3: MLA, YaRN that also scales the softmax, and groups of experts."""

from tests.families._family import AWKWARD_MLA, CUDA_MLA, YARN, Family, same_key, with_rope
from tests.golden import models

CONFIG = AWKWARD_MLA | {
    "n_group": 3,
    "topk_group": 2,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
GOLDEN = {
    **models.COMMON,
    **models.GROUPED_ROUTING,
    **models.MLA,
    "model_type": "deepseek_v3",
    "rope_parameters": models.YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
LAYOUT = models.decoder(models.mla(), models.mlp_or_moe(dense_layers=1))

FAMILY = Family(
    config=CONFIG,
    cuda_sizes=CUDA_MLA,
    fingerprint="ed3232da71c03af21536eb5f6b75c9de",
    mtp_layout="next_layer",
    numerics_changes=[
        *same_key(q_lora_rank=None, kv_lora_rank=28, qk_nope_head_dim=14, qk_rope_head_dim=12),
        *same_key(v_head_dim=20, rope_interleave=False),
        (with_rope(CONFIG, mscale=2), "rope_parameters.attention_factor"),
        (with_rope(CONFIG, mscale=2, mscale_all_dim=2), "attention_multiplier"),
    ],
    golden={"deepseek_v3": models.Model(GOLDEN, LAYOUT)},
    variants=[{"q_lora_rank": None, "rope_interleave": False, "rope_parameters": None}],
    refused=[
        ({"attention_bias": True}, "attention_bias is true"),
        ({"qk_rope_head_dim": 7}, "qk_rope_head_dim is 7; it must be even"),
        ({"n_routed_experts": ...}, "n_routed_experts is missing"),
    ],
)
