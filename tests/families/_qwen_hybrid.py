"""What Qwen3-Next and Qwen3.5 have in common."""

from tests.families._family import AWKWARD_SIZES, CUDA_SIZES, Change, in_rope, same_key
from tests.golden import models
from tests.golden.models import Config, Layout, Sublayer, linear

LINEAR, FULL = "linear_attention", "full_attention"

HYBRID = AWKWARD_SIZES | {
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 13,
    "linear_value_head_dim": 11,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
MROPE: Config = {"mrope_section": [1, 1, 1], "mrope_interleaved": True}
MOE: Config = {
    "num_experts": 11,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 29,
    "shared_expert_intermediate_size": 31,
}
CUDA_HYBRID = CUDA_SIZES | {
    "layer_types": [LINEAR, FULL],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "shared_expert_intermediate_size": 32,
}

NUMERICS_CHANGES: list[Change] = [
    *same_key(linear_num_key_heads=3, linear_num_value_heads=4, linear_key_head_dim=14),
    *same_key(linear_value_head_dim=12, linear_conv_kernel_dim=3, head_dim=32, rms_norm_eps=1e-5),
    *in_rope(HYBRID, rope_theta=1e4),
    ({"layer_types": [LINEAR, LINEAR, FULL]}, "attention_type[1]"),
]
REFUSED: list[Change] = [
    ({"linear_num_key_heads": 4}, "it must divide linear_num_value_heads"),
    ({"linear_conv_kernel_dim": 9}, "it must be from 2 to 8"),
    ({"linear_key_head_dim": 4096, "linear_value_head_dim": 4096}, "state is too large"),
    ({"layer_types": [LINEAR, FULL, "sliding_attention"]}, "linear_attention, full_attention"),
    ({"output_gate_type": "sigmoid"}, 'only "silu" is supported'),
    ({"attn_output_gate": False}, "always has its gate"),
]

RELEASED: Config = {
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262144,
    "rope_parameters": HYBRID["rope_parameters"],
}

GOLDEN = {
    **models.COMMON,
    "layer_types": [LINEAR, FULL],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 48,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": HYBRID["rope_parameters"],
}
GOLDEN_MOE = GOLDEN | models.MOE | {"num_experts": 11, "shared_expert_intermediate_size": 48}


def multimodal(model_type: str, text: Config) -> Config:
    """A release's config.json, without what it says of its vision tower."""
    return {"model_type": model_type, "text_config": RELEASED | {"vocab_size": 248320} | text}


def mixer(fused_by_key_head: bool) -> Sublayer:
    def layout(name: str, config: Config, layer: int) -> Layout:
        hidden = config["hidden_size"]
        if config["layer_types"][layer] == FULL:
            for tensor, shape in models.gqa(qk_norm=True)(name, config, layer):
                yield tensor, (2 * shape[0], hidden) if "q_proj" in tensor else shape
            return
        name, heads = f"{name}.linear_attn", config["linear_num_value_heads"]
        values = heads * config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
        apart = {"qkv": channels, "z": values, "b": heads, "a": heads}
        fused = {"qkvz": channels + values, "ba": 2 * heads}
        for part, rows in (fused if fused_by_key_head else apart).items():
            yield from linear(f"{name}.in_proj_{part}", rows, hidden)
        yield f"{name}.conv1d.weight", (channels, 1, config["linear_conv_kernel_dim"])
        yield f"{name}.A_log", (heads,)
        yield f"{name}.dt_bias", (heads,)
        yield f"{name}.norm.weight", (config["linear_value_head_dim"],)
        yield from linear(f"{name}.out_proj", hidden, values)

    return layout


def moe(name: str, config: Config, layer: int) -> Layout:
    yield from models.mlp_or_moe()(name, config, layer)
    width = config["shared_expert_intermediate_size"]
    yield from models.swiglu(f"{name}.mlp.shared_expert", config, width)
    yield from linear(f"{name}.mlp.shared_expert_gate", 1, config["hidden_size"])
