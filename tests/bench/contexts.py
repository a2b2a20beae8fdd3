"""Measures how one layer's decode time and KV memory grow with the context, for each kind.

    .venv/bin/python -m tests.bench.contexts [--threads N]

Attention has the shape of DeepSeek-V4-Flash's or of GLM-5's, and all else is thin.
"""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from tests.bench.common import make_parser, serve
from tests.bench.loads import Decode

CONTEXTS = 1000, 10000
THIN: dict[str, Any] = {
    "vocab_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 64,
    "index_head_dim": 128,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "n_routed_experts": 6,
    "num_experts_per_tok": 6,
    "max_position_embeddings": 16384,
}
V4 = {
    "model_type": "deepseek_v4",
    "hidden_size": 4096,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_n_heads": 64,
}
MLA = {
    "hidden_size": 6144,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_n_heads": 32,
}
LAYERS: dict[str, dict[str, Any]] = {
    "sliding": V4 | {"compress_ratios": [0]},
    "heavily compressed": V4 | {"compress_ratios": [128]},
    "compressed sparse": V4 | {"compress_ratios": [4]},
    "MLA with DSA": MLA | {"model_type": "glm_moe_dsa"},
    "dense MLA": MLA | {"model_type": "deepseek_v3"},
}


def compare_contexts(name: str, folder: Path, contexts: tuple[int, int], threads: int) -> None:
    """The contexts alternate, and after the first round their prompts are cached."""
    runs: dict[int, list[Decode]] = {context: [] for context in contexts}
    with serve(folder, threads, "--load-format=dummy") as loads:
        for context in (*contexts, *reversed(contexts)) * 3:
            runs[context].append(loads.decode(1, context, 32, f"--seed={context}"))
    short, long = (statistics.median(run.seconds for run in each) * 1e3 for each in runs.values())
    small, large = (statistics.median(run.kv_bytes for run in each) / 1e6 for each in runs.values())
    print(f"{name}: {short:.2f} and {long:.2f} ms a token ({long / short:.2f} times), ", end="")
    print(f"{small:.2f} and {large:.2f} MB of cache")


def main() -> None:
    args = make_parser(__doc__, model=False, threads=True).parse_args()
    print("medians at {} and at {} tokens".format(*CONTEXTS))
    for name, config in LAYERS.items():
        with tempfile.TemporaryDirectory() as scratch:
            (Path(scratch) / "config.json").write_text(json.dumps(THIN | config))
            compare_contexts(name, Path(scratch), CONTEXTS, args.threads)


if __name__ == "__main__":
    main()
