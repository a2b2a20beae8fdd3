"""Qwen3-MoE: GQA with q/k norms, and softmax routing. Most tests of the daemon itself serve it."""

import json

from tests.bench.shape import QWEN
from tests.families._family import (
    AWKWARD_SIZES,
    CUDA_SIZES,
    Family,
    Release,
    in_rope,
    same_key,
    with_rope,
)
from tests.golden import models

CONFIG = AWKWARD_SIZES | {
    "head_dim": 22,
    "num_experts": 11,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 29,
    "norm_topk_prob": True,
    "mlp_only_layers": [1],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
GOLDEN = {
    **models.COMMON,
    **models.MOE,
    "model_type": "qwen3_moe",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 11,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
LAYOUT = models.decoder(models.gqa(qk_norm=True))

FAMILY = Family(
    config=CONFIG,
    cuda_sizes=CUDA_SIZES,
    fingerprint="eaa3a117f42ddc1e93f46cff0f26a071",
    numerics_changes=[
        *same_key(vocab_size=302, hidden_size=80, num_hidden_layers=4, tie_word_embeddings=True),
        *same_key(rms_norm_eps=1.0000001e-6, num_attention_heads=4, num_key_value_heads=3),
        *same_key(head_dim=24, attention_bias=True, intermediate_size=54, num_experts=12),
        *same_key(num_experts_per_tok=4, moe_intermediate_size=30, norm_topk_prob=False),
        *in_rope(CONFIG, rope_theta=1e4),
        (with_rope(CONFIG, rope_type="yarn", factor=2), "rope_parameters.rope_type"),
        ({"mlp_only_layers": [2]}, "mlp_layer_types[1]"),
        ({"decoder_sparse_step": 3}, "mlp_layer_types[0]"),
    ],
    golden={
        "qwen3_moe": models.Model(GOLDEN, LAYOUT),
        "qwen3_moe_fp8": models.Model(GOLDEN | models.FP8 | {"head_dim": 32}, LAYOUT),
    },
    variants=[
        {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": []},
        {"attention_bias": True, "tie_word_embeddings": True},
    ],
    refused=[
        ({"num_experts": 12}, "disagrees with num_experts"),
        ({"num_experts_per_tok": 12}, "num_experts_per_tok is 12"),
        ({"num_hidden_layers": 10**7}, "num_hidden_layers is 10000000"),
        ({"num_local_experts": 2**16 + 1}, "the limit is 65536 a layer"),
        ({"num_local_experts": 2**16, "num_hidden_layers": 16}, "or 10^6 experts"),
    ],
    releases={"Qwen3-30B-A3B": Release(json.loads((QWEN / "config.json").read_text()), 30.5)},
)
