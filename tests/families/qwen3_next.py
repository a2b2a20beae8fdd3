"""Qwen3-Next: the layers of Qwen3.5, with DeltaNet's projections fused by key head."""

from tests.families import _qwen_hybrid as hybrid
from tests.families._family import Family, Release, same_key
from tests.golden import models

CONFIG = hybrid.HYBRID | hybrid.MOE | {"norm_topk_prob": True, "mlp_only_layers": [1]}
GOLDEN = hybrid.GOLDEN_MOE | models.FP8 | {"model_type": "qwen3_next"}
NEXT_80B = hybrid.RELEASED | {
    "model_type": "qwen3_next",
    "vocab_size": 151936,
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

FAMILY = Family(
    config=CONFIG,
    cuda_sizes=hybrid.CUDA_HYBRID,
    fingerprint="da85a9f4ae3cb85eee4866ce1c99b857",
    mtp_layout="module",
    numerics_changes=[
        *hybrid.NUMERICS_CHANGES,
        *same_key(norm_topk_prob=False),
        ({"mlp_only_layers": [2]}, "mlp_layer_types[1]"),
    ],
    golden={"qwen3_next_fp8": models.Model(GOLDEN, models.decoder(hybrid.mixer(True), hybrid.moe))},
    variants=[{"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": []}],
    releases={"Qwen3-Next-80B-A3B": Release(NEXT_80B, 79.7)},
)
