"""Writes a few valid inputs for each fuzz target: python -m tests.fuzz.seeds FOLDER."""

import json
import struct
import sys
from pathlib import Path

import zstandard

from tests.loaders import random_templates


def safetensors():
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]},
        "b": {"dtype": "F32", "shape": [], "data_offsets": [12, 16]},
        "c": {"dtype": "F4", "shape": [0, 7], "data_offsets": [16, 16]},
    }
    yield header, bytes(range(16))
    yield {"weight_map": {"a": "one.safetensors", "b": "./sub/two.safetensors"}}, b""


def config():
    common = {
        "vocab_size": 300,
        "hidden_size": 64,
        "intermediate_size": 32,
        "moe_intermediate_size": 16,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "eos_token_id": [1, 2],
    }
    ranks = {"q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 1}
    mla = ranks | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
    indexer = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 4}
    compressed = {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 8, "sliding_window": 8}
    hybrid = {"shared_expert_intermediate_size": 16, "full_attention_interval": 2}
    families = {
        "qwen3_next": hybrid | {"linear_num_key_heads": 2, "linear_conv_kernel_dim": 4},
        "qwen3_5_moe": {"text_config": common | hybrid, "tie_word_embeddings": True},
        "gpt_oss": {"sliding_window": 8, "quantization_config": {"quant_method": "mxfp4"}},
        "deepseek_v3": mla | {"n_group": 2, "topk_group": 1, "rope_interleave": False},
        "glm_moe_dsa": mla | indexer | {"index_topk_pattern": "FSF"},
        "deepseek_v4": mla | indexer | compressed | {"compress_ratios": [0, 4, 128], "hc_mult": 2},
        "llama": {"architectures": ["LlamaForCausalLM"], "mlp_bias": True},
        "qwen3": {"layer_types": ["full_attention"], "use_sliding_window": False},
        "qwen3_moe": {"decoder_sparse_step": 1, "mlp_only_layers": [1], "num_local_experts": 8},
        "granitemoe": {"attention_multiplier": 0.2, "logits_scaling": 2},
        "glm4_moe": {
            "first_k_dense_replace": 1,
            "n_group": 2,
            "topk_group": 1,
            "n_shared_experts": 1,
            "partial_rotary_factor": 0.5,
        },
    }
    scaled = {"rope_theta": 1e4, "factor": 4, "original_max_position_embeddings": 128}
    yarn = {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1, "truncate": True}
    llama3 = {"low_freq_factor": 1, "high_freq_factor": 4}
    ropes = [
        {"rope_theta": 1e6},
        {"rope_parameters": {"rope_type": "yarn"} | scaled | yarn},
        {"rope_scaling": {"type": "llama3"} | scaled | llama3},
    ]
    for family, options in families.items():
        for rope in ropes:
            yield {"model_type": family} | common | options | rope, b'{"eos_token_id": 3}'


def tokenizer():
    vocab = ["a", "b", "Ġ", "aa", "ab", "ĠĠ", "â", "Ĥ", "¬", "1", "?"]
    flags = ["special", "normalized", "lstrip", "rstrip", "single_word"]
    patterns = [
        {"Regex": r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s*[\r\n]+|\s+(?!\S)|\s+"},
        {"Regex": r"(?:a+b?)+1|[\p{Han}\u3040-\x{309F}]+|(?<=b)\x41*"},
        {"String": " "},
    ]
    text = "aab  <s> e\u0301 \u1100\u1161€12 it's\r\n漢 aaaaaaaaaaaa"
    for on in (False, True):
        for pattern in patterns:
            behavior = "Removed" if on else "Isolated"
            steps = [
                {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": on},
                {"type": "Digits", "individual_digits": on},
                {"type": "ByteLevel", "add_prefix_space": on, "use_regex": on},
            ]
            file = {
                "added_tokens": [
                    {"id": len(vocab) + i, "content": content} | dict.fromkeys(flags, on)
                    for i, content in enumerate(["<s>", "e\u0301"])
                ],
                "normalizer": {"type": "NFC"},
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
                "post_processor": {
                    "type": "TemplateProcessing",
                    "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
                    "special_tokens": {"<s>": {"ids": [len(vocab)]}},
                },
                "decoder": {"type": "ByteLevel"},
                "model": {
                    "type": "BPE",
                    "unk_token": "?" if on else None,
                    "fuse_unk": on,
                    "ignore_merges": on,
                    "vocab": {token: i for i, token in enumerate(vocab)},
                    "merges": ["a b", ["a", "a"], "Ġ Ġ"],
                },
            }
            yield file, text.encode()


def aoa():
    """The names are those of aoa_fuzz.cc. Statements after the NUL are read as a text file."""
    heads = "num_heads=4, num_key_value_groups=2"
    for statements in (
        ["a, b -> s, axis=1", "s^T -> s", "s -> x, y, axis=1"],
        ["t -> u, permute='[2,0,1]'", "f -> g, src_dtype='float32', dst_dtype='float16'"],
        ["a -> p[0:4], axis=0", "p[0:3] -> y, axis=0", "p_3 -> _", "_ -> z", "b -> c", "b -> d"],
        [f"q^T, k^T, v^T -> w, fused_qkv, {heads}", "a, b -> c, fused_ffn, tp_degree=2"],
        [f"q -> w, fused_qkv_old, {heads}, axis=0, src_tp_degree=2, dst_tp_degree=1"],
        ["l.$LAYER_ID.e.$EXPERT_ID^T -> m.$LAYER_ID.$EXPERT_ID, dtype='float32'"],
        [
            "l.$LAYER_ID.e.* -> @m.$LAYER_ID, axis=0",
            "@m.$LAYER_ID -> n.$LAYER_ID.*, axis=1, count=2",
        ],
        ["l.$LAYER_ID_OFFSET.e.0 -> l.$LAYER_ID_OFFSET.e.0", "a -> x, y, z, fused_qkv, " + heads],
    ):
        yield {"aoa_statements": statements, "aoa_config_reverse": False}, b""
        yield {}, "  # a comment\r\n".join(statements).encode()


def delta():
    """The tensor of delta_fuzz.cc has 16 bytes."""
    changes = {"xor": bytes(range(16)), "overwrite": struct.pack("<3I", 2, 3, 15) + b"xy"}
    for encoding, change in changes.items():
        frame = zstandard.compress(change)
        entry = {"dtype": "U8", "shape": [len(frame)], "data_offsets": [0, len(frame)]}
        header = json.dumps({"__metadata__": {"w": "0"}, "w": entry}).encode()
        for checksum in ("adler32", "blake3", "xxh3-128"):
            metadata = {
                "delta_encoding": encoding,
                "compression_format": "zstd",
                "checksum_format": checksum,
                "base_version": "000000",
            }
            for rest in (change, frame, struct.pack("<Q", len(header)) + header + frame):
                yield {"metadata": metadata, "weight_map": {"w": "shard"}}, rest


def http():
    """After the body come the target and, after another NUL, the Host header."""
    sampling = {"n": 2, "top_p": 0.5, "seed": 2**63, "stop": ["\n", "é", '"'], "ignore_eos": True}
    yield {"input_ids": [1, -2], "sampling_params": sampling}, b"/generate\0localhost:8000"
    yield {"shapes": [[2, 3], []], "a": None, "b": 1e300}, b"/pause?mode=%6Beep\0[::1]:80"
    yield {"response_format": {"type": "text"}}, b"/a%2Fb?tags=a+b&tags&format=json\x00127.0.0.1"
    yield {"text": "\x01\U0001f600", "x": {"y": {}}}, b"/?&=&\0Rollout."


def jinja():
    """The variables, and then a template."""
    generator = random_templates.Generator(seed=0)
    for _ in range(300):
        yield random_templates.VARIABLES, generator.template().encode()
    yield {}, b"{{ strftime_now('%-d %b') }}{{ '\\x41\\u00e9\\101' }}{{ dict(**{'a': 1}) }}"
    yield {}, b"{% macro m(n) %}{{ m(n - 1) if n else raise_exception(n) }}{% endmacro %}{{ m(9) }}"


for seeds in (safetensors, config, tokenizer, aoa, delta, http, jinja):
    folder = Path(sys.argv[1]) / seeds.__name__
    folder.mkdir(parents=True, exist_ok=True)
    for number, (value, rest) in enumerate(seeds()):
        (folder / f"seed-{number}").write_bytes(
            json.dumps(value, ensure_ascii=False).encode() + b"\0" + rest
        )
