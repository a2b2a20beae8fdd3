"""What a step must read and compute, from a model's config.json."""

import json
from pathlib import Path

QWEN = Path(__file__).parent / "qwen3-30b-a3b"


class Shape:
    """Of a bf16 qwen3_moe or granitemoe model in which every layer has experts."""

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_text())
        self.layers: int = config["num_hidden_layers"]
        self.hidden: int = config["hidden_size"]
        self.heads: int = config["num_attention_heads"]
        self.kv_heads: int = config["num_key_value_heads"]
        self.head_dim: int = config.get("head_dim", self.hidden // self.heads)
        self.experts: int = config.get("num_experts") or config["num_local_experts"]
        self.top_k: int = config["num_experts_per_tok"]
        self.expert_width: int = config.get("moe_intermediate_size") or config["intermediate_size"]
        self.vocabulary: int = config["vocab_size"]

        # In parameters.
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        self._dense: int = self.layers * self.hidden * (attention + self.experts)
        self._expert: int = 3 * self.hidden * self.expert_width
        self._head: int = self.vocabulary * self.hidden
        tables = 1 if config.get("tie_word_embeddings") else 2
        self.expert_bytes = 2 * self.layers * self.experts * self._expert
        self.weight_bytes = self.expert_bytes + 2 * (self._dense + tables * self._head)

    def kv_bytes(self, tokens: float) -> float:
        return 4 * tokens * self.layers * self.kv_heads * self.head_dim

    def step_bytes(self, experts: float, keys: float) -> float:
        """`experts` counts those that it reads in all layers, and `keys` those of all sequences."""
        return 2 * (self._dense + experts * self._expert + self._head) + self.kv_bytes(keys)

    def step_flops(self, tokens: int, context: float, samples: int) -> float:
        """Each token attends to `context` keys on average."""
        attention = 2 * self.heads * self.head_dim * context
        per_token = self._dense + self.layers * (self.top_k * self._expert + attention)
        return 2 * (tokens * per_token + samples * self._head)


def write_cut(folder: Path, **changes: int) -> Path:
    """Qwen3-30B-A3B's config.json, cut to 4 layers and 16,384 tokens (5.1 GB), then changed."""
    config = json.loads((QWEN / "config.json").read_text())
    folder.mkdir(exist_ok=True)
    cut = config | {"num_hidden_layers": 4, "vocab_size": 16384} | changes
    (folder / "config.json").write_text(json.dumps(cut))
    return folder
