import dataclasses
import json
import types
from typing import Any

import torch
from torch import Tensor

from lockstep import _native
from lockstep._results import Precision
from lockstep.torch import _devices, _kernels

DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}


def arithmetic_difference(server: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Two GPUs that match no known arithmetic need not match each other."""
    own = _devices.arithmetic(device, dtype)
    if own == server != "unknown":
        return None
    return (
        f"the server's arithmetic is {server}, and that of {device} is {own}; bits agree only on "
        "devices of one known arithmetic, or with --dtype float32"
    )


@dataclasses.dataclass(eq=False)
class Plan:
    """What the modules of an aligned model share. It survives deepcopy and pickle."""

    config: bytes
    precision: Precision  # whose dtype is empty if the weights and autocast decide
    arithmetic: str | None  # the server's
    model: Any = None
    tables: dict[tuple[torch.device, bool], Tensor] = dataclasses.field(default_factory=dict)

    @classmethod
    def make(cls, config: Any, precision: Precision, arithmetic: str | None) -> "Plan":
        fields = json.loads(config.to_json_string(use_diff=False)) | {"architectures": None}
        plan = cls(json.dumps(fields).encode(), precision, arithmetic)
        model = _native.ffi.new("lockstep_model*")
        try:
            _native.library().lockstep_read_config(plan.config, model)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        plan.model = types.SimpleNamespace(**{key: getattr(model, key) for key in dir(model)})
        for key, kind in (("rule", _native.RoutingRule), ("streams", _native.StreamRule)):
            setattr(plan.model, key, kind(*(getattr(getattr(model, key), f) for f in kind._fields)))
        return plan

    def numerics(self) -> bytes:
        """What a daemon with this config and precision would report. It needs a dtype."""
        dtype = _kernels.DTYPES[DTYPES[self.precision.dtype]]
        precision = _native.Precision(**dataclasses.asdict(self.precision) | {"dtype": dtype})
        text = _native.ffi.new("const char**")
        _native.library().lockstep_describe_numerics(self.config, precision, text)
        return _native.text(text[0]).encode()

    def activations(self, weight: Tensor) -> torch.dtype:
        if self.precision.dtype:
            return DTYPES[self.precision.dtype]
        kind = weight.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype

    def check_arithmetic(self, device: torch.device, dtype: torch.dtype) -> None:
        if self.arithmetic and (problem := arithmetic_difference(self.arithmetic, device, dtype)):
            raise RuntimeError(problem)

    def check_attention(self, module: Any, x: Tensor) -> None:
        if module.training and module.attention_dropout:
            raise ValueError("attention_dropout must be 0, since the daemon drops nothing")
        self.check_arithmetic(x.device, x.dtype)

    def rope_table(self, positions: int, device: torch.device, compressed: bool = False) -> Tensor:
        key = device, compressed
        if key not in self.tables or len(self.tables[key]) < positions:
            rows = 1 << positions.bit_length()
            with torch.inference_mode(False):
                table = torch.empty(rows, self.model.rotary_dim, dtype=torch.float32, device="cpu")
                _native.library().lockstep_rope_table(
                    self.config, compressed, rows, _native.pointer(table.data_ptr())
                )
                self.tables[key] = table.to(device)
        return self.tables[key]
