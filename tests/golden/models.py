"""The parts of small checkpoints whose bytes are the same on every machine.

Each file in tests/families puts its own together. The golden hashes depend on all that is here, so
a model never changes once it is recorded: add another instead. A tensor's values come from
SHAKE-128 of its name, through integer operations and exact scaling. No library's random generator
or default configuration takes part.
"""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Config = dict[str, Any]
Shape = tuple[int, ...]
Layout = Iterator[tuple[str, Shape]]
# The tensors of a layer's attention or feed-forward part, from the layer's name and index.
Sublayer = Callable[[str, Config, int], Layout]
# The type as safetensors spells it, and an array with its bytes.
Stored = tuple[str, NDArray[Any]]

VOCAB = 301
FP8_BLOCK = (16, 32)
MXFP4_BLOCK = (1, 32)

# The gates are stored in fp32, so that the daemon has to round them or keep them.
FP32 = re.compile(r"\.(gate|router)\.|hc_|attn_sink|\.ape$|A_log|linear_attn\.norm")
# What released checkpoints leave unquantised, besides vectors.
UNQUANTIZED = re.compile(r"embed|head|compressor|weights_proj|in_proj_ba|shared_expert_gate")


def hashed_bytes(name: str, *shape: int) -> NDArray[np.int64]:
    stream = hashlib.shake_128(name.encode()).digest(math.prod(shape))
    return np.frombuffer(stream, np.uint8).reshape(shape).astype(np.int64)


def hashed_tokens(name: str, count: int) -> list[int]:
    return [int(token) for token in hashed_bytes(name, count, 2) @ [256, 1] % VOCAB]


def inverse_root_exponent(width: int) -> int:
    """Of the power of two that is within a factor of 1.5 of width ** -0.5."""
    return -(width.bit_length() // 2)


def floats(name: str, shape: Shape) -> Stored:
    # Bell-shaped, with a deviation of 1.15 * 2**15.
    noise = (hashed_bytes(name, *shape, 4, 2) @ [256, 1]).sum(-1) - 2 * 0xFFFF
    if name.endswith("norm.weight"):
        noise, exponent = noise + (1 << 17), -2
    elif name.endswith("A_log"):  # near -4, so that a state lasts
        noise, exponent = noise - (1 << 17), 0
    elif len(shape) == 1:
        exponent = -2
    else:
        exponent = inverse_root_exponent(shape[-1])
    values = np.ldexp(noise, exponent - 15).astype("<f4")  # exact: the integers have 19 bits
    if FP32.search(name):
        return "F32", values
    return "BF16", (values.view("<u4") >> 16).astype("<u2")


def scale_bytes(name: str, shape: Shape, block: tuple[int, int]) -> NDArray[np.int64]:
    return hashed_bytes(name + " scales", -(-shape[0] // block[0]), -(-shape[1] // block[1]))


def e4m3(name: str, shape: Shape) -> tuple[Stored, Stored]:
    """Every code but the NaNs, under scales that are not powers of two."""
    codes = hashed_bytes(name, *shape)
    codes[codes & 0x7F == 0x7F] -= 1
    exponent = inverse_root_exponent(shape[1]) - 15
    scales = np.ldexp(256 + scale_bytes(name, shape, FP8_BLOCK), exponent)
    return ("F8_E4M3", codes.astype(np.uint8)), ("F32", scales.astype("<f4"))


def mxfp4(name: str, shape: Shape) -> tuple[Stored, Stored]:
    codes = hashed_bytes(name, shape[0], shape[1] // 2)
    exponents = 124 + inverse_root_exponent(shape[1]) + scale_bytes(name, shape, MXFP4_BLOCK) % 3
    return ("I8", codes.astype(np.uint8)), ("F8_E8M0", exponents.astype(np.uint8))


def mxfp4_blocks(name: str, shape: Shape) -> Iterator[tuple[str, Stored]]:
    """gpt-oss's layout, for transposed experts."""
    experts, inputs, outputs = shape
    (_, codes), (_, scales) = mxfp4(name, (experts * outputs, inputs))
    yield f"{name}_blocks", ("U8", codes.reshape(experts, outputs, -1, 16))
    yield f"{name}_scales", ("U8", scales.reshape(experts, outputs, -1))


def expert_table(name: str, shape: Shape, experts: int) -> Stored:
    order = hashed_bytes(name, shape[0], experts).argsort(kind="stable")
    return "I64", order[:, : shape[1]].astype("<i8")


def linear(name: str, outputs: int, inputs: int, bias: bool = False) -> Layout:
    yield f"{name}.weight", (outputs, inputs)
    if bias:
        yield f"{name}.bias", (outputs,)


def swiglu(
    name: str,
    config: Config,
    width: int,
    parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Layout:
    hidden, bias = config["hidden_size"], config.get("mlp_bias", False)
    gate, up, down = parts
    yield from linear(f"{name}.{gate}", width, hidden, bias)
    yield from linear(f"{name}.{up}", width, hidden, bias)
    yield from linear(f"{name}.{down}", hidden, width, bias)


def gqa(biased: str = "", qk_norm: bool = False) -> Sublayer:
    """`biased` has the first letter of each projection with a bias."""

    def layout(name: str, config: Config, _layer: int) -> Layout:
        name, hidden, dim = f"{name}.self_attn", config["hidden_size"], config["head_dim"]
        queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
        yield from linear(f"{name}.q_proj", queries, hidden, "q" in biased)
        yield from linear(f"{name}.k_proj", keys, hidden, "k" in biased)
        yield from linear(f"{name}.v_proj", keys, hidden, "v" in biased)
        yield from linear(f"{name}.o_proj", hidden, queries, "o" in biased)
        if qk_norm:
            yield f"{name}.q_norm.weight", (dim,)
            yield f"{name}.k_norm.weight", (dim,)

    return layout


def mla(indexed_layers: Container[int] = ()) -> Sublayer:
    def layout(name: str, config: Config, layer: int) -> Layout:
        name = f"{name}.self_attn"
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
        nope, rope = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        value = config["v_head_dim"]
        yield from linear(f"{name}.q_a_proj", q_rank, hidden)
        yield f"{name}.q_a_layernorm.weight", (q_rank,)
        yield from linear(f"{name}.q_b_proj", heads * (nope + rope), q_rank)
        yield from linear(f"{name}.kv_a_proj_with_mqa", kv_rank + rope, hidden)
        yield f"{name}.kv_a_layernorm.weight", (kv_rank,)
        yield from linear(f"{name}.kv_b_proj", heads * (nope + value), kv_rank)
        yield from linear(f"{name}.o_proj", hidden, heads * value)
        if layer in indexed_layers:
            yield from indexer_queries(f"{name}.indexer", config)
            yield from linear(f"{name}.indexer.wk", config["index_head_dim"], hidden)
            yield f"{name}.indexer.k_norm.weight", (config["index_head_dim"],)
            yield f"{name}.indexer.k_norm.bias", (config["index_head_dim"],)

    return layout


def indexer_queries(name: str, config: Config) -> Layout:
    heads = config["index_n_heads"]
    yield from linear(f"{name}.wq_b", heads * config["index_head_dim"], config["q_lora_rank"])
    yield from linear(f"{name}.weights_proj", heads, config["hidden_size"])


def mlp_or_moe(dense_layers: int = 0) -> Sublayer:
    def layout(name: str, config: Config, layer: int) -> Layout:
        experts = num_experts(config)
        if not experts or layer < dense_layers:
            yield from swiglu(f"{name}.mlp", config, config["intermediate_size"])
            return
        width = config["moe_intermediate_size"]
        yield from linear(f"{name}.mlp.gate", experts, config["hidden_size"])
        for expert in range(experts):
            yield from swiglu(f"{name}.mlp.experts.{expert}", config, width)
        if shared := config.get("n_shared_experts"):
            yield f"{name}.mlp.gate.e_score_correction_bias", (experts,)
            yield from swiglu(f"{name}.mlp.shared_experts", config, shared * width)

    return layout


def decoder(attention: Sublayer, ffn: Sublayer | None = None) -> Callable[[Config], Layout]:
    def layout(config: Config) -> Layout:
        hidden = config["hidden_size"]
        yield "model.embed_tokens.weight", (VOCAB, hidden)
        for layer in range(config["num_hidden_layers"]):
            name = f"model.layers.{layer}"
            yield f"{name}.input_layernorm.weight", (hidden,)
            yield from attention(name, config, layer)
            yield f"{name}.post_attention_layernorm.weight", (hidden,)
            yield from (ffn or mlp_or_moe())(name, config, layer)
        yield "model.norm.weight", (hidden,)
        if not config["tie_word_embeddings"]:
            yield "lm_head.weight", (VOCAB, hidden)

    return layout


def num_experts(config: Config) -> int:
    spellings = ("num_experts", "num_local_experts", "n_routed_experts")
    return sum(config.get(key, 0) for key in spellings)


@dataclasses.dataclass(frozen=True)
class Model:
    config: Config
    layout: Callable[[Config], Layout]

    def tensors(self) -> Iterator[tuple[str, Stored]]:
        method = self.config.get("quantization_config", {}).get("quant_method")
        for name, shape in self.layout(self.config):
            plain = len(shape) != 2 or FP32.search(name) or UNQUANTIZED.search(name)
            if name.endswith("tid2eid"):
                yield name, expert_table(name, shape, num_experts(self.config))
            elif method == "mxfp4" and len(shape) == 3:
                yield from mxfp4_blocks(name, shape)
            elif plain or method != "fp8":
                yield name, floats(name, shape)
            else:
                is_fp4 = self.config.get("expert_dtype") == "fp4" and ".experts." in name
                codes, scales = mxfp4(name, shape) if is_fp4 else e4m3(name, shape)
                yield name, codes
                yield f"{name}_scale_inv", scales

    def write(self, folder: Path) -> None:
        header, data = {}, bytearray()
        for name, (dtype, values) in self.tensors():
            offsets = [len(data), len(data) + values.nbytes]
            header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
            data += values.tobytes()
        text = json.dumps(header).encode()
        (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
        (folder / "config.json").write_text(json.dumps(self.config))


# The widths suit the CUDA kernels, and are no whole number of their tiles.
COMMON: Config = {
    "vocab_size": VOCAB,
    "hidden_size": 80,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
    "tie_word_embeddings": False,
    "eos_token_id": 7,
}
MOE: Config = {"num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}
GROUPED_ROUTING = MOE | {
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
}
MLA: Config = {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
YARN: Config = {
    "rope_type": "yarn",
    "rope_theta": 5e4,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
FP8: Config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": FP8_BLOCK}}
