"""Qwen2 and Qwen2.5: dense, with a bias on q, k and v and none on o, which no key says."""

from tests.families._family import (
    AWKWARD_SIZES,
    CUDA_SIZES,
    YARN,
    Family,
    Release,
    in_rope,
    same_key,
)
from tests.golden import models

# As in the smallest release, 7 queries share a KV head, and the embedding is tied.
CONFIG = AWKWARD_SIZES | {
    "hidden_size": 84,
    "num_attention_heads": 14,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
GOLDEN = {
    **models.COMMON,
    "model_type": "qwen2",
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "tie_word_embeddings": True,
    "sliding_window": 5,
    "use_sliding_window": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}


def release(billions: float, layers: int, hidden: int, mlp: int, heads: tuple[int, int]) -> Release:
    tied = billions < 4
    config = {
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": 151936 if tied else 152064,
        "tie_word_embeddings": tied,
        "rope_theta": 1e6,
        "sliding_window": 32768,
        "use_sliding_window": False,
    }
    return Release(config, billions)


FAMILY = Family(
    config=CONFIG,
    cuda_sizes=CUDA_SIZES | {"num_attention_heads": 7, "head_dim": 32},
    fingerprint="b9432ed84f6ba5b77981f240795d2c4c",
    numerics_changes=[
        *same_key(head_dim=8, num_key_value_heads=7, tie_word_embeddings=False, rms_norm_eps=1e-5),
        *in_rope(CONFIG, rope_theta=1e4),
    ],
    golden={"qwen2": models.Model(GOLDEN, models.decoder(models.gqa(biased="qkv")))},
    has_qk_norm=False,
    variants=[
        {"num_attention_heads": 5, "num_key_value_heads": 1, "head_dim": 22},
        {"tie_word_embeddings": False, "rope_parameters": YARN},
    ],
    ignored=[
        {"attention_bias": False},
        {"attention_bias": True, "mlp_bias": True},
        {"sliding_window": 5, "max_window_layers": 0, "layer_types": ...},
    ],
    refused=[
        ({"use_sliding_window": True}, "use_sliding_window is true"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types"),
    ],
    releases={
        "Qwen2.5-0.5B": release(0.494, layers=24, hidden=896, mlp=4864, heads=(14, 2)),
        "Qwen2.5-7B": release(7.62, layers=28, hidden=3584, mlp=18944, heads=(28, 4)),
        "Qwen2.5-32B": release(32.8, layers=64, hidden=5120, mlp=27648, heads=(40, 8)),
    },
)
