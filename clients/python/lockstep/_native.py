"""capi/lockstep.h, through ctypes."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_void_p
from importlib import resources
from typing import Any


def _integers(*names: str) -> list[tuple[str, Any]]:
    return [(name, c_int32) for name in names]


def _floats(*names: str) -> list[tuple[str, Any]]:
    return [(name, c_float) for name in names]


class Matrix(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_integers("dtype", "rows", "cols"), ("stride", c_int64))


class Weight(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_integers("dtype", "groups", "rows", "cols"))


class RoutingRule(ctypes.Structure):
    SOFTMAX, SIGMOID, SQRT_SOFTPLUS = range(3)
    _fields_ = (
        *_integers("scoring", "top_k", "normalize", "num_groups", "top_groups"),
        ("scale", c_float),
    )


class Sequences(ctypes.Structure):
    _fields_ = (
        ("sequences", c_void_p),
        ("first_keys", c_void_p),
        *_integers("count", "max_queries", "max_keys"),
    )


class RopeForm(ctypes.Structure):
    _fields_ = (*_integers("first", "adjacent", "narrow_table", "inverse"),)


class Places(ctypes.Structure):
    _fields_ = (("positions", c_void_p), ("sequences", c_void_p), ("max_length", c_int32))


class Entries(ctypes.Structure):
    _fields_ = (("rows", Matrix), ("starts", c_void_p), ("ratio", c_int32))


class Keys(ctypes.Structure):
    _fields_ = (
        ("distant", Entries),
        ("selected", c_void_p),
        ("top_k", c_int32),
        ("recent", Entries),
        ("window", c_int32),
    )


class StreamRule(ctypes.Structure):
    _fields_ = (*_integers("streams", "sinkhorn_rounds"), ("epsilon", c_float))


class Model(ctypes.Structure):
    _fields_ = (
        *_integers("head_dim", "rotary_dim", "router_is_fp32", "qk_norm"),
        *_floats("norm_epsilon", "attention_scale", "logits_divisor", "swiglu_limit"),
        ("rule", RoutingRule),
        *_integers("kv_rank", "plain_dim", "adjacent_rope"),
        ("latent_epsilon", c_float),
        *_integers("index_dim", "index_top_k", "window", "output_groups"),
        ("streams", StreamRule),
    )


class Precision(ctypes.Structure):
    _fields_ = (
        *_integers("dtype", "moe_gate_fp32", "rope_fp32", "high_precision_norm", "lm_head_fp32"),
    )


GiveUp = ctypes.CFUNCTYPE(ctypes.c_int)

_INT, _PTR = c_int32, c_void_p
_FALLIBLE: dict[str, list[Any]] = {
    "read_config": [c_char_p, POINTER(Model)],
    "describe_numerics": [c_char_p, Precision, POINTER(c_char_p)],
    "compare_numerics": [c_char_p, c_char_p],
    "rope_table": [c_char_p, _INT, _INT, _PTR],
    "open_cpu": [_INT, POINTER(_PTR)],
    "open_cuda": [_INT, _PTR, POINTER(_PTR)],
    "export": [_PTR, _PTR, c_int64, c_char_p, POINTER(c_int64)],
    "nccl_id": [_PTR, c_char_p],
    "nccl_open": [_PTR, c_char_p, _INT, _INT, GiveUp, POINTER(_PTR)],
    "nccl_broadcast": [_PTR, _PTR, c_int64],
    "scale": [_PTR, Matrix, c_float, c_float],
    "rms_norm": [_PTR, Matrix, _PTR, _INT, c_float, _INT, Matrix],
    "layer_norm": [_PTR, Matrix, _PTR, _PTR, c_float, Matrix],
    "rope": [_PTR, Matrix, _INT, _INT, _PTR, _PTR, _INT, RopeForm, Matrix],
    "matmul": [_PTR, Matrix, Weight, _PTR, _PTR, _PTR, Matrix],
    "block_matmul": [_PTR, Matrix, Weight, Matrix],
    "swiglu": [_PTR, Matrix, Matrix, c_float, Matrix],
    "attention": [_PTR, Matrix, Matrix, Matrix, _INT, c_float, Sequences, Matrix, _PTR],
    "pool": [_PTR, Entries, Matrix, _PTR, Places, Matrix, _PTR, _PTR],
    "select": [_PTR, Matrix, Matrix, Entries, Places, _INT, _PTR],
    "sparse_attention": [_PTR, Matrix, _INT, Keys, Places, c_float, _PTR, Matrix],
    "read_streams": [_PTR, Matrix, Matrix, _PTR, _PTR, c_float, StreamRule, Matrix],
    "write_streams": [_PTR, Matrix, Matrix, Matrix],
    "gate": [_PTR, Matrix, _PTR, Matrix],
    "route": [_PTR, Matrix, _PTR, RoutingRule, _INT, _PTR, _PTR, _PTR, _PTR],
    "dispatch": [_PTR, _PTR, _INT, _INT, _INT, _PTR, _PTR, _PTR],
    "combine": [_PTR, Matrix, _PTR, _PTR, _PTR, _INT, Matrix],
    "log_probs": [_PTR, Matrix, _PTR, _PTR, _PTR],
}


def load(path: str) -> ctypes.CDLL:
    """Its functions raise RuntimeError where they would return -1."""
    loaded = ctypes.CDLL(path)

    def check(result: Any, *_: Any) -> Any:
        if result != 0:
            raise RuntimeError(loaded.lockstep_error().decode(errors="replace"))

    for name, parameters in _FALLIBLE.items():
        function = getattr(loaded, f"lockstep_{name}")
        function.argtypes, function.errcheck = parameters, check
    loaded.lockstep_error.restype = loaded.lockstep_arithmetic.restype = c_char_p
    loaded.lockstep_arithmetic.argtypes = loaded.lockstep_nccl_close.argtypes = [_PTR]
    loaded.lockstep_close.argtypes = [_PTR]
    loaded.lockstep_close.restype = loaded.lockstep_nccl_close.restype = None
    return loaded


@functools.cache
def library() -> ctypes.CDLL:
    return load(str(resources.files("lockstep") / "lib" / "liblockstep.so"))
