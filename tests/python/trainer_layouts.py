"""Hugging Face tensors in the trainers' layouts, made with NumPy and no AOA statement."""

import re

import numpy as np


def upcast(bf16):
    return bf16 if bf16.dtype == np.float32 else (bf16.astype(np.uint32) << 16).view(np.float32)


def _fuse(tensors, config, degree):
    """Joins q, k and v by KV head, and gate and up by rank, still as [out, in]."""
    fused = {}
    for name, tensor in tensors.items():
        if ".q_proj." in name:
            parts = [tensors[name.replace(".q_proj.", f".{x}_proj.")] for x in "qkv"]
            name, shares = name.replace(".q_proj.", ".qkv_proj."), config["num_key_value_heads"]
        elif ".gate_proj." in name:
            parts = [tensor, tensors[name.replace(".gate_proj.", ".up_proj.")]]
            name = name.replace(".gate_proj.", ".up_gate_proj.")
            shares = 1 if ".experts." in name else degree
        elif re.search(r"\.(k|v|up)_proj\.", name):
            continue
        else:
            parts, shares = [tensor], 1
        rest = tensor.shape[1:]
        joined = np.concatenate([part.reshape(shares, -1, *rest) for part in parts], axis=1)
        fused[name] = joined.reshape(-1, *rest)
    return fused


def paddle(tensors, config, fleet=False, grouped=False):
    qwen = config["model_type"] == "qwen3_moe"
    result, stacks = {}, {}
    for name, tensor in _fuse(tensors, config, 1).items():
        if name.endswith("_proj.weight"):
            tensor = tensor.T
        elif name.endswith("mlp.gate.weight"):
            tensor = upcast(tensor).T if qwen and not fleet else upcast(tensor)
        if fleet:
            name = name.replace("model.embed_tokens", "model.embedding.embed_tokens")
            name = name.replace("lm_head", "model.lm_head")
            name = re.sub(r"\.([qk])_norm", r".\1_layernorm", name) if qwen else name
        if grouped and (expert := re.match(r"(.*)\.experts\.(\d+)\.(up|down)", name)):
            stack = f"{expert[1]}.grouped_gemm_experts.weight{1 if expert[3] == 'up' else 2}"
            stacks.setdefault(stack, {})[int(expert[2])] = tensor
        else:
            result[name] = tensor
    return result | {name: np.vstack([s[e] for e in sorted(s)]) for name, s in stacks.items()}


def megatron(tensors, config, transformer_engine=True, degree=1):
    renames = [
        ("model.embed_tokens", "embedding.word_embeddings"),
        ("model.norm", "decoder.final_layernorm"),
        ("lm_head", "output_layer"),
        ("model.layers", "decoder.layers"),
        ("self_attn", "self_attention"),
        ("qkv_proj", "linear_qkv"),
        ("o_proj", "linear_proj"),
        (r"([qk])_norm", r"\1_layernorm"),
        ("up_gate_proj", "linear_fc1"),
        ("down_proj", "linear_fc2"),
        (r"mlp\.gate\.", "mlp.router."),
        ("e_score_correction_bias", "expert_bias"),
        ("post_attention_layernorm", "pre_mlp_layernorm"),
    ]
    if transformer_engine:
        renames.append(("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"))
        renames.append((r"experts\.(\d+)\.(.*)", r"experts.\2\1"))
    else:
        renames.append((r"experts\.(\d+)", r"experts.local_experts.\1"))
    result = {}
    for name, tensor in _fuse(tensors, config, degree).items():
        layer, found, _ = name.partition("post_attention_layernorm")
        if found and transformer_engine and f"{layer}mlp.gate.weight" not in tensors:
            name = f"{layer}mlp.linear_fc1.layer_norm_weight"
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        result[name] = tensor
    return result
