"""Llama: the plainest decoder, with a bias wherever it can have one."""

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
    "head_dim": 26,
    "attention_bias": True,
    "mlp_bias": True,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 5e4,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    },
}
GOLDEN = {
    **models.COMMON,
    "model_type": "llama",
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 48,
    "attention_bias": True,
    "mlp_bias": True,
    "rope_parameters": CONFIG["rope_parameters"],
}
LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    **with_rope(CONFIG, rope_theta=5e5, original_max_position_embeddings=8192),
}

FAMILY = Family(
    config=CONFIG,
    cuda_sizes=CUDA_SIZES,
    fingerprint="cae92aa9875f397c31ad874f5a70ba3d",
    numerics_changes=[
        *same_key(mlp_bias=False),
        *in_rope(CONFIG, factor=4, low_freq_factor=2, high_freq_factor=8),
        *in_rope(CONFIG, original_max_position_embeddings=256),
    ],
    golden={"llama": models.Model(GOLDEN, models.decoder(models.gqa(biased="qkvo")))},
    has_qk_norm=False,
    variants=[{"rope_parameters": None, "num_key_value_heads": 6, "mlp_bias": False}],
    releases={"Llama-3.1-70B": Release(LLAMA_70B, 70.6)},
)
