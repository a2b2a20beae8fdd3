"""What a step must read and compute, from a model's config.json."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

QWEN = Path(__file__).parent / "qwen3-30b-a3b"
QWEN3_5 = Path(__file__).parent / "qwen3.5-35b-a3b"
GPT_OSS = Path(__file__).parent / "gpt-oss-20b"
RELEASES = {folder.name: folder for folder in (QWEN, QWEN3_5, GPT_OSS)}

MXFP4_BYTES = 17 / 32  # of a weight, with its share of a scale


@dataclass
class LinearLayers:
    """The sums over all layers of Gated DeltaNet."""

    parameters: int = 0
    state_bytes: int = 0  # of one sequence
    recurrence_flops: int = 0  # of one token

    @classmethod
    def of(cls, config: dict[str, Any], layers: int) -> "LinearLayers":
        heads, key_dim = config["linear_num_value_heads"], config["linear_key_head_dim"]
        values, taps = heads * config["linear_value_head_dim"], config["linear_conv_kernel_dim"]
        channels = 2 * config["linear_num_key_heads"] * key_dim + values
        return cls(
            layers
            * (config["hidden_size"] * (channels + 2 * values + 2 * heads) + channels * taps),
            layers * (4 * key_dim * values + 2 * (taps - 1) * channels),
            # An element of the state takes a multiplication and three multiply-adds.
            layers * 7 * key_dim * values,
        )


def attention_windows(config: dict[str, Any]) -> list[float]:
    """For each layer that keeps keys, the most that a query sees."""
    layers = config["num_hidden_layers"]
    if "layer_types" in config:
        kinds = config["layer_types"]
    elif config["model_type"] == "gpt_oss":
        kinds = (["sliding_attention", "full_attention"] * layers)[:layers]
    else:
        kinds = ["full_attention"] * (layers // config.get("full_attention_interval", 1))
    return [
        config["sliding_window"] if kind == "sliding_attention" else math.inf
        for kind in kinds
        if kind != "linear_attention"
    ]


class Shape:
    """Of a qwen3_moe, granitemoe, qwen3_5_moe or gpt_oss model in which every layer has experts.

    Its weights are bf16, but for gpt-oss's experts, which may be MXFP4.
    """

    def __init__(self, folder: Path) -> None:
        outer = json.loads((folder / "config.json").read_text())
        config = outer.get("text_config", outer)
        self.layers: int = config["num_hidden_layers"]
        self.hidden: int = config["hidden_size"]
        self.heads: int = config["num_attention_heads"]
        self.kv_heads: int = config["num_key_value_heads"]
        self.head_dim: int = config.get("head_dim", self.hidden // self.heads)
        self.experts: int = config.get("num_experts") or config["num_local_experts"]
        self.top_k: int = config["num_experts_per_tok"]
        self.expert_width: int = config.get("moe_intermediate_size") or config["intermediate_size"]
        self.vocabulary: int = config["vocab_size"]

        self._windows = attention_windows(config)
        self.linear_layers = self.layers - len(self._windows)
        hybrid = config["model_type"].startswith("qwen3_5")
        self._linear = LinearLayers.of(config, self.linear_layers) if hybrid else LinearLayers()

        # In parameters. Qwen3.5 gates its attention, and its shared expert.
        attention = ((3 if hybrid else 2) * self.heads + 2 * self.kv_heads) * self.head_dim
        shared = 3 * config["shared_expert_intermediate_size"] + 1 if hybrid else 0
        rows = len(self._windows) * attention + self.layers * (self.experts + shared)
        self._dense: int = self.hidden * rows + self._linear.parameters
        self._expert: int = 3 * self.hidden * self.expert_width
        self._head: int = self.vocabulary * self.hidden

        mxfp4 = outer.get("quantization_config", {}).get("quant_method") == "mxfp4"
        biases = 2 * self.expert_width + self.hidden if config["model_type"] == "gpt_oss" else 0
        self._one_expert_bytes = int(self._expert * (MXFP4_BYTES if mxfp4 else 2)) + 2 * biases
        tables = 1 if outer.get("tie_word_embeddings") else 2
        self.expert_bytes = self.layers * self.experts * self._one_expert_bytes
        self.weight_bytes = self.expert_bytes + 2 * (self._dense + tables * self._head)

    def cache_bytes(self, tokens: float, sequences: int) -> float:
        """The keys, values and recurrent states of sequences that have `tokens` in all."""
        keys = sum(min(tokens, sequences * window) for window in self._windows)
        return 4 * keys * self.kv_heads * self.head_dim + sequences * self._linear.state_bytes

    def step_bytes(self, experts: float, keys: float, sequences: int) -> float:
        """`experts` counts those that it reads in all layers, and `keys` those of all sequences.

        What it writes is left out, a recurrent state too.
        """
        weights = 2 * (self._dense + self._head) + experts * self._one_expert_bytes
        return weights + self.cache_bytes(keys, sequences)

    def step_flops(self, tokens: int, context: float, samples: int) -> float:
        """Each token has `context` keys before it on average."""
        keys = sum(min(context, window) for window in self._windows)
        attention = 2 * self.heads * self.head_dim * keys
        products = self._dense + self.layers * self.top_k * self._expert + attention
        return tokens * (2 * products + self._linear.recurrence_flops) + 2 * samples * self._head


def write_cut(folder: Path, release: Path = QWEN, **changes: object) -> Path:
    """A release's config.json, cut to 4 layers and 16,384 tokens, then changed."""
    config = json.loads((release / "config.json").read_text())
    folder.mkdir(exist_ok=True)
    cut = config | {"num_hidden_layers": 4, "vocab_size": 16384} | changes
    (folder / "config.json").write_text(json.dumps(cut))
    return folder
