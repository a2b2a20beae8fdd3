"""Qwen3: dense, with q/k norms. Its cases cover YaRN's options."""

from tests.families._family import AWKWARD_SIZES, CUDA_SIZES, SHORT_YARN, YARN, Family, in_rope
from tests.golden import models

CONFIG = AWKWARD_SIZES | {"head_dim": 18, "attention_bias": True, "rope_parameters": YARN}
GOLDEN = {
    **models.COMMON,
    "model_type": "qwen3",
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "rope_parameters": models.YARN,
}

FAMILY = Family(
    config=CONFIG,
    cuda_sizes=CUDA_SIZES,
    fingerprint="d80b56dadcf46b921b1924d75943a8ef",
    numerics_changes=[
        *in_rope(CONFIG, factor=2, beta_fast=16, beta_slow=2, truncate=False),
        *in_rope(CONFIG, original_max_position_embeddings=256, attention_factor=1.5),
    ],
    golden={"qwen3": models.Model(GOLDEN, models.decoder(models.gqa(qk_norm=True)))},
    variants=[
        {"rope_parameters": SHORT_YARN | {"truncate": False, "beta_fast": 8, "beta_slow": 2}},
        {"rope_parameters": SHORT_YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
        {"rope_parameters": SHORT_YARN | {"attention_factor": 0.9}},
    ],
    ignored=[{"sliding_window": 5, "max_window_layers": 0, "layer_types": ...}],
    refused=[({"use_sliding_window": True}, "use_sliding_window is true")],
)
