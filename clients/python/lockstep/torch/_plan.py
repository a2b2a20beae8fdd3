"""A model as the daemon's own code describes it. runtime/spec/spec_json.cc has the fields."""

import dataclasses
import json
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep import _native
from lockstep._results import Precision
from lockstep.torch import _devices, _kernels

DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
# A stock model may have values here that the daemon refuses, and still replay its routes.
_NOT_STRUCTURE = (
    "attention_bias",
    "hidden_act",
    "quantization_config",
    "use_sliding_window",
)


def arithmetic_difference(
    server: str, device: torch.device, dtype: torch.dtype, chosen: str | None
) -> str | None:
    """Two GPUs that match no known arithmetic need not match each other."""
    own = _devices.arithmetic(device, dtype, chosen)
    if own == server != "unknown":
        return None
    way_out = "bits agree only on devices of one known arithmetic, or with --dtype float32"
    if device.type == "cpu" and dtype != torch.float32 and server in _devices.ARITHMETICS:
        way_out = (
            f'to compute the server\'s bits on this CPU, pass arithmetic="{server}" to align, or '
            f"--arithmetic {server} to lockstep.check"
        )
    return f"the server's arithmetic is {server}, and that of {device} is {own}; {way_out}"


def model_types() -> str:
    return _native.text(_native.library().lockstep_model_types())


class Plan:
    """What the modules of an aligned model share. It survives deepcopy and pickle."""

    def __init__(
        self, config: bytes, precision: Precision, arithmetic: str | None, chosen: str | None = None
    ) -> None:
        """`precision.dtype` is empty if the weights and autocast decide.

        `arithmetic` is the server's, and `chosen` is one that the caller of align asked for.
        """
        self._config, self._precision, self._arithmetic = config, precision, arithmetic
        self.chosen_arithmetic = chosen
        self._tables: dict[tuple[torch.device, int], Tensor] = {}
        self._roundings = {}
        for dtype in DTYPES.values():  # Only the rounding depends on it.
            self.spec = _parse(self._describe("model", dtype))
            self._roundings[_kernels.dtype_code(dtype)] = vars(self.spec).pop("rounding")

    @classmethod
    def make(
        cls,
        config: Any,
        precision: Precision,
        arithmetic: str | None = None,
        chosen: str | None = None,
    ) -> "Plan":
        return cls(_config_without(config), precision, arithmetic, chosen)

    @classmethod
    def of_structure(cls, config: Any) -> "Plan":
        """Only for finding the routers of a model that may not be aligned."""
        fields = json.loads(_config_without(config, *_NOT_STRUCTURE))
        rope = fields.get("rope_parameters") or {}
        unscaled = {key: rope[key] for key in rope.keys() & {"partial_rotary_factor"}}
        fields["rope_parameters"] = unscaled | {"rope_type": "default"}
        return cls(json.dumps(fields).encode(), Precision(), None)

    def numerics(self, dtype: torch.dtype | None = None) -> bytes:
        """What a daemon with this config and precision would report. It needs a dtype."""
        return self._describe("numerics", dtype or DTYPES[self._precision.dtype]).encode()

    def change_since(self, config: Any) -> str | None:
        """A sentence on the first way in which `config` has come to describe another function."""
        text = _config_without(config)
        if text != self._config:
            live = Plan(text, self._precision, None)
            numerics = live.numerics(torch.bfloat16), self.numerics(torch.bfloat16)
            try:
                _native.library().lockstep_compare_numerics(*numerics)
            except RuntimeError as error:
                return (
                    str(error).replace("in the trainer", "now").replace("on the server", "at align")
                )
            self._config = text
        return None

    def activations(self, weight: Tensor) -> torch.dtype:
        if self._precision.dtype:
            return DTYPES[self._precision.dtype]
        kind = weight.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype

    def rounding(self, activations: torch.dtype) -> Any:
        return self._roundings[_kernels.dtype_code(activations)]

    @property
    def router_weight_is_fp32(self) -> bool:
        """Whatever type the activations have."""
        return bool(self.rounding(torch.bfloat16).router_logits == torch.float32)

    def check_arithmetic(self, device: torch.device, dtype: torch.dtype) -> None:
        chosen, server = self.chosen_arithmetic, self._arithmetic
        if chosen and chosen != (own := _devices.arithmetic(device, dtype, chosen)):
            raise RuntimeError(
                f"arithmetic is {chosen}, and that of {device} in {dtype} is {own}; only a CPU "
                "with bfloat16 activations computes another device's, so use that or leave "
                "arithmetic out"
            )
        if server and (problem := arithmetic_difference(server, device, dtype, chosen)):
            raise RuntimeError(problem)

    def rope_table(self, layer: Any, positions: int, device: torch.device) -> Tensor:
        index = layer.rope_index
        table = self._tables.get((device, index))
        if table is None or len(table) < positions:
            shape = 1 << positions.bit_length(), self.spec.ropes[index].rotary_dim
            with torch.inference_mode(False):
                table = torch.empty(shape, dtype=torch.float32, device="cpu")
                data = _native.pointer(table.data_ptr())
                _native.library().lockstep_rope_table(self._config, index, len(table), data)
                table = self._tables[device, index] = table.to(device)
        return table

    def _describe(self, what: str, dtype: torch.dtype) -> str:
        switches = dataclasses.asdict(self._precision) | {"dtype": _kernels.dtype_code(dtype)}
        text = _native.ffi.new("const char**")
        describe = getattr(_native.library(), f"lockstep_describe_{what}")
        try:
            describe(self._config, _native.Precision(**switches), text)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        return _native.text(text[0])


def _config_without(config: Any, *keys: str) -> bytes:
    fields = json.loads(config.to_json_string(use_diff=False))
    kept = {key: value for key, value in fields.items() if key not in ("architectures", *keys)}
    return json.dumps(kept).encode()


def _parse(text: str) -> Any:
    """With attributes for keys, torch's types for their names, and the daemon's very floats."""

    def record(fields: dict[str, Any]) -> Any:
        dtypes = {k: DTYPES[v] for k, v in fields.items() if isinstance(v, str) and v in DTYPES}
        return types.SimpleNamespace(**fields | dtypes)

    return json.loads(text, object_hook=record, parse_float=lambda x: float(np.float32(x)))
