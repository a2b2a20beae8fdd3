"""What a step is given."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.bench.layouts import Layout, layouts_of
from tests.bench.shape import QWEN
from tests.gpu import released
from tests.gpu.findings import Recorder, Skip

SMALL_MODEL = {
    "model_type": "glm4_moe",
    "num_hidden_layers": 2,
    "vocab_size": 333,
    "hidden_size": 64,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "use_qk_norm": True,
    "attention_bias": True,
    "intermediate_size": 48,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 1024,
}
# What a rehearsal makes of Qwen3-30B-A3B.
EMULATED_SIZES = {
    "num_hidden_layers": 1,
    "vocab_size": 333,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}


@dataclass(frozen=True)
class Context:
    """`facts` holds what CUDA and earlier steps have recorded. Any may be absent:

    gpus         a description of each
    arithmetic   what the self-check found
    self_check   whether it passed
    tuner_works  False if only a daemon without the tuner passed Generate against Score
    """

    emulated: bool
    programs: Path  # laid out as a build folder is
    library_path: str
    out: Path
    log: Path
    facts: dict[str, Any]
    record: Recorder

    @property
    def gpu_daemon(self) -> str:
        return "lockstepd-emulated" if self.emulated else "lockstepd"

    @property
    def gpu(self) -> dict[str, Any]:
        """The first, or nothing."""
        return next(iter(self.facts.get("gpus", [])), {})

    @property
    def layouts(self) -> list[Layout]:
        """Of all GPUs, up to 8. One rank also goes through NCCL."""
        return layouts_of(2 if self.emulated else min(len(self.facts.get("gpus", [])), 8) or 1)

    def program(self, name: str) -> Path:
        return self.programs / "bin" / name

    def require_gpu(self, reason: str = "it needs a real GPU") -> None:
        if self.emulated:
            raise Skip(reason)

    def require_hopper(self) -> None:
        """Goes on if the arithmetic is not known, since the step may then show why."""
        if (arithmetic := self.facts.get("arithmetic", "hopper")) != "hopper":
            raise Skip(f"it needs the hopper arithmetic, and this GPU's is {arithmetic}")

    def small_model(self) -> Path:
        return self._write("small", SMALL_MODEL)

    def qwen(self, **changes: int) -> Path:
        config = json.loads((QWEN / "config.json").read_text()) | changes
        return self._write("qwen", config | (EMULATED_SIZES if self.emulated else {}))

    def hybrid(self, name: str) -> Path:
        """One layer of each kind of a model in `released`."""
        config = released.MODELS[name]
        small = {key: size for key, size in released.EMULATED_SIZES.items() if key in config}
        return self._write(name, config | (small if self.emulated else {}))

    def _write(self, name: str, config: dict[str, Any]) -> Path:
        folder = self.programs / "models" / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        return folder
