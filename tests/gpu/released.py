"""The sizes of released models with recurrent or sliding-window layers, cut to a few layers."""

from typing import Any

Config = dict[str, Any]

LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"

QWEN3_5: Config = {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, FULL],
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
QWEN3_NEXT: Config = QWEN3_5 | {
    "model_type": "qwen3_next",
    "vocab_size": 151936,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}
GPT_OSS: Config = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "default", "rope_theta": 150000},
}
MODELS = {"Qwen3.5-35B-A3B": QWEN3_5, "Qwen3-Next-80B-A3B": QWEN3_NEXT, "gpt-oss-20b": GPT_OSS}

# What a rehearsal makes of those of these keys that a model has.
EMULATED_SIZES: Config = {
    "vocab_size": 333,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_value_head_dim": 16,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "sliding_window": 9,
}
