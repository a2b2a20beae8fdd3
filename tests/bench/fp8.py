"""Compares a checkpoint with an FP8 copy of it, in memory and in speed.

    .venv/bin/python -m tests.bench.fp8 --model FOLDER [--threads N] [--per-channel]

The model is as for speed.py. The copy has fp32 scales: one for each block of 128 by 128, as Qwen's
has, or with --per-channel one for each row, as llm-compressor's has.
"""

import json
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.bench.common import alternate, make_parser, verified_loads
from tests.bench.loads import Loads
from tests.harness.daemon import Daemon

BLOCK = 128
LOADS: dict[str, Callable[[Loads], float]] = {
    "decode, 1 stream": lambda side: side.decode(1, 4, 64).tokens_per_second,
    "decode, 32 streams": lambda side: side.decode(32, 4, 12).tokens_per_second,
    "512-token prefill": lambda side: side.prefill(512),
}


def quantization_config(per_channel: bool) -> dict[str, object]:
    if not per_channel:
        return {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"weights": weights, "input_activations": {"dynamic": True}}},
    }


def write_copy(source: Path, target: Path, per_channel: bool) -> None:
    for index in source.glob("*.index.json"):
        shutil.copy(index, target)
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = quantization_config(per_channel)
    (target / "config.json").write_text(json.dumps(config))
    for shard in source.glob("*.safetensors"):
        tensors = load_file(shard)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            rows, cols = (1, tensors[name].shape[1]) if per_channel else (BLOCK, BLOCK)
            blocks = tensors[name].float().unflatten(0, (-1, rows)).unflatten(2, (-1, cols))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            tensors[name] = (blocks / scales).to(torch.float8_e4m3fn).flatten(2).flatten(0, 1)
            tensors[name + "_scale_inv"] = scales[:, 0, :, 0].contiguous()
        save_file(tensors, target / shard.name)


def compare(daemons: list[Daemon]) -> None:
    bf16, fp8 = map(verified_loads, daemons)
    in_bf16, in_fp8 = (each.anonymous_bytes() / 1e9 for each in daemons)
    print(f"memory: {in_bf16:.2f} GB in bf16, {in_fp8:.2f} GB in FP8: {in_fp8 / in_bf16:.2f} times")
    for name, load in LOADS.items():
        in_bf16, in_fp8, ratios = alternate(bf16, fp8, load)
        print(f"{name}: {in_bf16:.1f} and {in_fp8:.1f} tokens/s, ", end="")
        print(f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})")


def main() -> None:
    parser = make_parser(__doc__, model=True, threads=True)
    parser.add_argument("--per-channel", action="store_true")
    args = parser.parse_args()
    flags = ["--enable-rl", "--enable-prefix-caching=false", f"--threads={args.threads}"]
    with tempfile.TemporaryDirectory() as scratch:
        write_copy(args.model, Path(scratch), args.per_channel)
        with Daemon(args.model, *flags) as bf16, Daemon(scratch, *flags) as fp8:
            compare([bf16, fp8])


if __name__ == "__main__":
    main()
