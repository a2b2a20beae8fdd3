"""Quantised copies of a checkpoint, each with a twin that torch has dequantised to bf16."""

import dataclasses
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.e2e.checkpoints import edit_config

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# What released checkpoints leave in 16 bits, besides vectors.
PLAIN = r"embed|head|\.gate\.|compressor|weights_proj|in_proj_[ab]|shared_expert_gate"
EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.(.*)")


@dataclasses.dataclass(frozen=True)
class Format:
    block: tuple[int, int] | None = (16, 32)  # None: a scale for each row
    scale_type: torch.dtype = torch.float32
    scale_name: str = "weight_scale_inv"  # "weight_scale" means compressed-tensors
    mxfp4_type: torch.dtype | None = None  # of the routed experts' bytes
    plain: str = PLAIN
    listed: tuple[str, ...] = ()  # in config.json, as not quantised

    def config(self):
        if self.scale_name == "weight_scale":
            weights = {"type": "float", "num_bits": 8, "block_structure": self.block}
            weights["strategy"] = "block" if self.block else "channel"
            group = {"weights": weights, "input_activations": {"dynamic": True}}
            section = {"quant_method": "compressed-tensors", "format": "float-quantized"}
            section |= {"config_groups": {"group_0": group}, "ignore": self.listed}
        else:
            section = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": self.block}
            section["modules_to_not_convert"] = self.listed
        return {"quantization_config": section, "expert_dtype": "fp4" if self.mxfp4_type else ...}


BLOCKS = Format()
CHANNELS = Format(None, torch.bfloat16, "weight_scale")
MXFP4 = Format(scale_type=torch.float8_e8m0fnu, scale_name="scale", mxfp4_type=torch.int8)


def scales_for(weight, block, largest, dtype):
    """As they are stored, and spread over the weight's shape. They differ from block to block."""
    rows, cols = weight.shape
    padded = torch.nn.functional.pad(weight.abs(), (0, -cols % block[1], 0, -rows % block[0]))
    peaks = padded.unflatten(0, (-1, block[0])).unflatten(2, (-1, block[1])).amax((1, 3))
    scales = peaks / largest * (1.01 + torch.rand(peaks.shape))
    if dtype.itemsize == 1:
        exponents = scales.log2().ceil()
        stored, scales = (exponents + 127).to(torch.uint8).view(dtype), exponents.exp2()
    else:
        stored = scales.to(dtype)
        scales = stored.float()
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return stored, spread[:rows, :cols]


def to_e4m3(weight, form):
    scales, spread = scales_for(weight, form.block or (1, weight.shape[1]), 448, form.scale_type)
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def to_mxfp4(weight, form):
    scales, spread = scales_for(weight, (1, 32), 12, form.scale_type)
    steps = torch.bucketize((weight / spread).abs(), (E2M1[1:] + E2M1[:-1]) / 2)
    nibbles = (steps + 8 * weight.signbit()).to(torch.uint8)
    codes = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(form.mxfp4_type)
    return codes, scales, E2M1[steps].copysign(weight) * spread


def quantize(source, target, form, seed=0):
    """Gives the quantised folder and its twin. Another seed gives other codes and scales."""
    torch.manual_seed(seed)
    quantized, twin = {}, load_file(source / "model.safetensors")
    for name, tensor in twin.items():
        quantized[name] = tensor
        if tensor.dim() == 2 and name.endswith(".weight") and not re.search(form.plain, name):
            convert = to_mxfp4 if form.mxfp4_type and EXPERT.match(name) else to_e4m3
            quantized[name], scales, values = convert(tensor.float(), form)
            quantized[name.removesuffix("weight") + form.scale_name] = scales
            twin[name] = values.bfloat16()
    folders = [
        edit_config(source, Path(target) / "quantized", **form.config()),
        edit_config(source, Path(target) / "twin"),
    ]
    for folder, tensors in zip(folders, (quantized, twin), strict=True):
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folders


def fuse_experts(tensors):
    """Into the layout of transformers' state_dict, in place."""
    fused = {}
    for found in sorted(filter(None, map(EXPERT.match, tensors)), key=lambda m: (int(m[2]), m[3])):
        stem, expert, projection, last = found.groups()
        name = "down_proj" if projection == "down_proj" else "gate_up_proj"
        parts = fused.setdefault(f"{stem}.{name}{last.removeprefix('weight')}", {})
        parts.setdefault(expert, []).append(tensors.pop(found[0]))
    for name, experts in fused.items():
        tensors[name] = torch.stack([torch.cat(parts) for parts in experts.values()])
