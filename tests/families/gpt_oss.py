"""gpt-oss: sliding and full GQA with sinks, and transposed experts with biases."""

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
from tests.golden.models import Config, Layout

SLIDING, FULL = "sliding_attention", "full_attention"
ROPE = YARN | {"rope_theta": 1.5e5, "truncate": False}

CONFIG = AWKWARD_SIZES | {
    "head_dim": 22,
    "intermediate_size": 29,
    "num_local_experts": 11,
    "num_experts_per_tok": 3,
    "sliding_window": 9,
    "rope_parameters": ROPE,
}
GOLDEN = models.COMMON | {
    "model_type": "gpt_oss",
    "hidden_size": 96,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "attention_bias": True,
    "num_local_experts": 11,
    "num_experts_per_tok": 3,
    "sliding_window": 9,
    "rope_parameters": ROPE,
}
MXFP4: Config = {
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    }
}
OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "num_hidden_layers": 24,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
}


def attention(name: str, config: Config, layer: int) -> Layout:
    yield from models.gqa(biased="qkvo")(name, config, layer)
    yield f"{name}.self_attn.sinks", (config["num_attention_heads"],)


def moe(name: str, config: Config, _layer: int) -> Layout:
    experts, hidden = config["num_local_experts"], config["hidden_size"]
    width = config["intermediate_size"]
    yield from models.linear(f"{name}.mlp.router", experts, hidden, bias=True)
    for part, inputs, outputs in [
        ("gate_up_proj", hidden, 2 * width),
        ("down_proj", width, hidden),
    ]:
        yield f"{name}.mlp.experts.{part}", (experts, inputs, outputs)
        yield f"{name}.mlp.experts.{part}_bias", (experts, outputs)


FAMILY = Family(
    config=CONFIG,
    cuda_sizes=CUDA_SIZES,
    fingerprint="a90d9aae215a2c3d67037c319dbc6404",
    numerics_changes=[
        *same_key(attention_bias=False, num_experts_per_tok=4, rms_norm_eps=1e-6),
        *in_rope(CONFIG, truncate=True, factor=8.0),
        ({"sliding_window": 10}, "sliding_window[0]"),
        ({"layer_types": [SLIDING, SLIDING, FULL]}, "sliding_window[1]"),
    ],
    golden={"gpt_oss_mxfp4": models.Model(GOLDEN | MXFP4, models.decoder(attention, moe))},
    has_qk_norm=False,
    variants=[
        {"layer_types": [FULL, SLIDING, SLIDING], "sliding_window": 130, "attention_bias": False},
        {"sliding_window": 2, "tie_word_embeddings": True},
    ],
    refused=[
        ({"swiglu_limit": 10}, "it must be 7"),
        ({"sliding_window": None}, "the sliding_attention layers need one"),
        ({"rope_parameters": ...}, "give it or rope_scaling"),
        (models.FP8, "the supported one for this family is mxfp4"),
        (MXFP4, "MXFP4 needs hidden_size and intermediate_size to be multiples of 32"),
    ],
    releases={"gpt-oss-20b": Release(OSS_20B, 20.9)},
)
