"""DeepSeek-V4: compressed attention (CSA and HCA), hyper-connections, and routing by token id."""

from tests.families._family import (
    AWKWARD_INDEXER,
    AWKWARD_SIZES,
    CUDA_SIZES,
    YARN,
    Family,
    Release,
    same_key,
)
from tests.golden import models
from tests.golden.models import VOCAB, Config, Layout, linear

SLIDING = "sliding_attention"
SPARSE = "compressed_sparse_attention"
HEAVY = "heavily_compressed_attention"

CONFIG = {
    **AWKWARD_SIZES,
    **AWKWARD_INDEXER,
    "num_hidden_layers": 4,
    "num_key_value_heads": 1,
    "head_dim": 22,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 37,
    "o_groups": 3,
    "o_lora_rank": 17,
    "intermediate_size": 29,
    "moe_intermediate_size": 29,
    "n_routed_experts": 11,
    "num_experts_per_tok": 3,
    "num_hash_layers": 1,
    "swiglu_limit": 1.5,
    "sliding_window": 7,
    "index_topk": 3,
    "layer_types": [SLIDING, SPARSE, HEAVY, SPARSE],
    "compress_rates": {SPARSE: 4, HEAVY: 10},
    "rope_parameters": YARN,
}
GOLDEN = {
    **models.COMMON,
    **models.MOE,
    "model_type": "deepseek_v4",
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SPARSE, HEAVY],
    "compress_rates": {SPARSE: 4, HEAVY: 10},
    "sliding_window": 7,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 16,
    "o_groups": 3,
    "o_lora_rank": 16,
    "index_n_heads": 16,
    "index_head_dim": 16,
    "index_topk": 3,
    "n_routed_experts": 7,
    "num_hash_layers": 1,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.5,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "rope_parameters": {
        "main": {"rope_type": "default", "rope_theta": 1e4},
        "compress": models.YARN | {"attention_factor": 1.0},
    },
}
V4_FLASH = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 43,
    "num_hash_layers": 3,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
    "hidden_size": 4096,
    "vocab_size": 129280,
    "max_position_embeddings": 1 << 20,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 6,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "sliding_window": 128,
    "hc_mult": 4,
}


def compressor(name: str, config: Config, kind: str, dim: int) -> Layout:
    width = 2 * dim if kind == SPARSE else dim  # Those entries overlap.
    yield f"{name}.ape", (config["compress_rates"][kind], width)
    yield from linear(f"{name}.wkv", width, config["hidden_size"])
    yield from linear(f"{name}.wgate", width, config["hidden_size"])
    yield f"{name}.norm.weight", (dim,)


def compressed_attention(name: str, config: Config, kind: str) -> Layout:
    hidden, heads, dim = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    rank, groups = config["q_lora_rank"], config["o_groups"]
    yield from linear(f"{name}.wq_a", rank, hidden)
    yield f"{name}.q_norm.weight", (rank,)
    yield from linear(f"{name}.wq_b", heads * dim, rank)
    yield from linear(f"{name}.wkv", dim, hidden)
    yield f"{name}.kv_norm.weight", (dim,)
    yield f"{name}.attn_sink", (heads,)
    yield from linear(f"{name}.wo_a", groups * config["o_lora_rank"], heads * dim // groups)
    yield from linear(f"{name}.wo_b", hidden, groups * config["o_lora_rank"])
    if kind != SLIDING:
        yield from compressor(f"{name}.compressor", config, kind, dim)
    if kind == SPARSE:
        yield from models.indexer_queries(f"{name}.indexer", config)
        yield from compressor(f"{name}.indexer.compressor", config, kind, config["index_head_dim"])


def hyper_connection(name: str, config: Config, coefficients: int, scales: int) -> Layout:
    yield f"{name}_fn", (coefficients, config["hc_mult"] * config["hidden_size"])
    yield f"{name}_base", (coefficients,)
    yield f"{name}_scale", (scales,)


def layout(config: Config) -> Layout:
    """Under the names of DeepSeek's own files."""
    hidden, experts, streams = config["hidden_size"], config["n_routed_experts"], config["hc_mult"]
    yield "embed.weight", (VOCAB, hidden)
    for layer, kind in enumerate(config["layer_types"]):
        name = f"layers.{layer}"
        for part in ("attn", "ffn"):
            yield from hyper_connection(f"{name}.hc_{part}", config, streams * (streams + 2), 3)
            yield f"{name}.{part}_norm.weight", (hidden,)
        yield from compressed_attention(f"{name}.attn", config, kind)
        hashed = layer < config["num_hash_layers"]
        yield from linear(f"{name}.ffn.gate", experts, hidden, bias=not hashed)
        if hashed:
            yield f"{name}.ffn.gate.tid2eid", (VOCAB, config["num_experts_per_tok"])
        for expert in ["shared_experts", *(f"experts.{i}" for i in range(experts))]:
            width = config["moe_intermediate_size"]
            yield from models.swiglu(f"{name}.ffn.{expert}", config, width, ("w1", "w3", "w2"))
    yield from hyper_connection("hc_head", config, streams, 1)
    yield "norm.weight", (hidden,)
    yield "head.weight", (VOCAB, hidden)


FAMILY = Family(
    config=CONFIG,
    cuda_sizes={
        **CUDA_SIZES,
        "num_hidden_layers": 3,
        "intermediate_size": 16,
        "head_dim": 32,
        "q_lora_rank": 16,
        "o_lora_rank": 16,
        "index_n_heads": 16,
        "index_head_dim": 16,
    },
    fingerprint="07e7abaef8ac73021e8188da9719be7f",
    numerics_changes=[
        *same_key(head_dim=24, qk_rope_head_dim=10, q_lora_rank=38, o_groups=2, o_lora_rank=18),
        *same_key(sliding_window=8, swiglu_limit=2, hc_mult=2, hc_sinkhorn_iters=5, hc_eps=1e-5),
        ({"num_hash_layers": 2}, "mlp_layer_types[1]"),
        ({"compress_rates": {SPARSE: 4, HEAVY: 12}}, "compress_ratios[2]"),
        ({"rope_theta": 2e4}, "rope_parameters.main.rope_theta"),
        ({"compress_rope_theta": 2e4}, "rope_parameters.compress.rope_theta"),
    ],
    golden={
        "deepseek_v4": models.Model(GOLDEN, layout),
        "deepseek_v4_mxfp4": models.Model(GOLDEN | models.FP8 | {"expert_dtype": "fp4"}, layout),
    },
    variants=[
        {"hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 0.01, "index_topk": 70},
        {"sliding_window": 128, "compress_rates": {SPARSE: 4, HEAVY: 128}},
    ],
    refused=[
        ({"layer_types": ..., "compress_ratios": [8] * 4}, "are 0, 4, 128"),
        ({"scoring_func": "sigmoid"}, 'scoring_func is "sigmoid"'),
        ({"o_groups": 5}, "o_groups is 5"),
        ({"hc_mult": 9}, "hc_mult is 9; the limit is 8"),
    ],
    releases={"DeepSeek-V4-Flash": Release(V4_FLASH, 284)},
)
