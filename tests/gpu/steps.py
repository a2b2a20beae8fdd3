"""The steps, in order of what they tell about a GPU that Lockstep has never met."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.gpu import conformance, equality, scripts, speed
from tests.gpu.context import Context


@dataclass(frozen=True)
class Step:
    name: str
    limit: int  # seconds, on a GPU
    run: Callable[[Context], None]
    purpose: str


STEPS = [
    Step("self-check", 20, equality.self_check, "the daemon starts, and knows the arithmetic"),
    Step("generate-score", 20, equality.generate_against_score, "Generate equals Score"),
    Step("speed", 100, speed.targets, "Qwen3-30B-A3B's speed, beside the targets"),
    Step("conformance", 100, conformance.suite, "every op equals the reference"),
    Step("trainer", 60, scripts.trainer, "an aligned PyTorch model equals the daemon"),
    Step("gradients", 60, scripts.gradients, "backward is near fp64, repeats, and does not sync"),
    Step("kernel-times", 90, speed.kernels, "each kernel's time in real steps"),
    Step("real-sizes", 120, conformance.real_sizes, "ops of real sizes equal the reference"),
    Step("real-layer", 90, equality.real_layer, "one real layer in fp32 equals the CPU"),
    Step("replay", 90, equality.replay, "one real layer in bf16 equals its replay on the CPU"),
    Step("hybrid-layers", 180, equality.hybrid_layers, "Qwen3.5 and gpt-oss layers equal the CPU"),
    Step("hybrid-times", 90, speed.hybrid_kernels, "each kernel's time in Qwen3.5 and gpt-oss"),
    Step("tuning", 90, equality.tuning, "the tuner changes no bit of one real layer"),
    Step("cublaslt", 60, equality.cublaslt, "cuBLASLt changes no bit of one real layer"),
    Step("golden", 120, scripts.golden, "whole models give the golden hashes"),
    Step("batching", 30, equality.batching, "chunks and KV blocks change no bit"),
    Step("speculation", 90, equality.speculation, "drafts change no bit, in any cache group"),
    Step("float32", 30, equality.float32, "a small model in fp32 equals the CPU"),
    Step("emulator", 60, equality.emulator, "a small model in bf16 equals the emulator"),
    Step("subnormals", 30, conformance.subnormals, "subnormal sums equal the reference"),
    Step("exactness-price", 100, scripts.exactness_price, "each kernel's time beside PyTorch's"),
    Step("training-speed", 60, scripts.training_speed, "a training step's time beside stock"),
    Step("update-speed", 180, scripts.update_speed, "an update's time, in each layout"),
    Step("speed-no-pdl", 100, speed.without_overlap, "the speed without dependent launch"),
    Step("other-families", 210, scripts.other_families, "the trainer's other families"),
    Step("nccl", 240, equality.nccl, "each layout of all GPUs gives one GPU's bits"),
    Step("layout-speed", 480, speed.layouts, "Qwen3-30B-A3B's speed, in each layout"),
    Step("memcheck", 100, conformance.memcheck, "compute-sanitizer finds no stray access"),
    Step("racecheck", 100, conformance.racecheck, "compute-sanitizer finds no race"),
]
