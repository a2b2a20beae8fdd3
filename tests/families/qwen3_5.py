"""Qwen3.5, dense: Gated DeltaNet and gated attention."""

from tests.families import _qwen_hybrid as hybrid
from tests.families._family import Family, Release, same_key, with_rope
from tests.families._qwen_hybrid import FULL, LINEAR
from tests.golden import models

CONFIG = hybrid.HYBRID | {"model_type": "qwen3_5_text"} | with_rope(hybrid.HYBRID, **hybrid.MROPE)
GOLDEN = hybrid.GOLDEN | {"model_type": "qwen3_5_text", "tie_word_embeddings": True}
DENSE_27B = {
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
}

FAMILY = Family(
    config=CONFIG,
    cuda_sizes=hybrid.CUDA_HYBRID,
    fingerprint="712e787d46e524b0d2fc66b2af1c00fa",
    mtp_layout="module",
    numerics_changes=[*hybrid.NUMERICS_CHANGES, *same_key(intermediate_size=54)],
    golden={"qwen3_5": models.Model(GOLDEN, models.decoder(hybrid.mixer(False)))},
    variants=[
        {"attention_bias": True, "tie_word_embeddings": True, "linear_conv_kernel_dim": 2},
        {"layer_types": None, "full_attention_interval": 3, "linear_num_key_heads": 6},
        {"layer_types": [FULL, LINEAR, LINEAR], "linear_num_key_heads": 1},
    ],
    ignored=[with_rope(CONFIG, mrope_section=[3, 0, 0])],
    refused=hybrid.REFUSED,
    releases={"Qwen3.5-27B": Release(hybrid.multimodal("qwen3_5", DENSE_27B), 26.9)},
)
