"""What verl's config means for Lockstep, and the options that Lockstep refuses.

It needs no model, so the check runs before one is loaded.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, Self

from omegaconf import OmegaConf

from lockstep._results import Precision

NAME = "lockstep"  # of the rollout, of its engine_kwargs and of the engine's vendor

_ROLLOUT = "actor_rollout_ref.rollout"
_KWARGS = f"{_ROLLOUT}.engine_kwargs.{NAME}"
_MTP = "actor_rollout_ref.model.mtp"
_DTYPES = {"bfloat16": "bfloat16", "bf16": "bfloat16", "float32": "float32", "fp32": "float32"}
_SWITCHES = [field.name for field in dataclasses.fields(Precision) if field.name != "dtype"]
# By the name in verl's config, or in the daemon's for the one that verl lacks.
_LOGPROBS_MODES = {
    "processed_logprobs": "processed",
    "raw_logprobs": "raw",
    "temperature": "temperature",
}

# The daemon's flags that the plug-in sets, and what decides them.
_OWN_FLAGS = {
    **dict.fromkeys(
        [
            *("host", "port", "http_port", "api_key_file", "admin_key_file"),
            *("allow_control_without_admin_key", "tls_cert_file", "tls_key_file"),
            *("ssl_certfile", "ssl_keyfile"),
        ],
        "each daemon listens on loopback, with a key of its own",
    ),
    **dict.fromkeys(
        [
            *("tensor_parallel_size", "expert_parallel_size", "nnodes", "node_rank"),
            *("master_addr", "master_port", "local_rank"),
        ],
        f"set {_ROLLOUT}.tensor_model_parallel_size, data_parallel_size and expert_parallel_size",
    ),
    **dict.fromkeys(
        ["model", "load_format", "aoa_config", "enable_rl"],
        "the daemons take their config and their weights from the actor",
    ),
    "device": "the daemons run on the workers' devices",
    **{
        name: f"set {_ROLLOUT}.{name}"
        for name in (
            *("dtype", "max_model_len", "max_num_seqs", "max_num_batched_tokens"),
            *("gpu_memory_utilization", "enable_prefix_caching", "logprobs_mode"),
        )
    },
}

_OWN_KERNELS = "the trainer runs the daemon's kernels, and never holds all the logits"
_NO_QUANTIZATION = "both sides compute with the actor's weights as they are; leave it out"
_WHOLE_SEQUENCES = "a sequence must stay on one GPU to keep its bits; use use_dynamic_bsz"

# Options that must be unset or have this value, and why.
_FIXED: dict[str, tuple[Any, str]] = {
    f"{_ROLLOUT}.name": (NAME, "Lockstep's trainers check Lockstep's rollouts"),
    f"{_ROLLOUT}.pipeline_model_parallel_size": (1, "use tensor_model_parallel_size"),
    f"{_ROLLOUT}.quantization": (None, _NO_QUANTIZATION),
    f"{_ROLLOUT}.quantization_config_file": (None, _NO_QUANTIZATION),
    f"{_ROLLOUT}.repetition_penalty": (1, "verl's agent loops ignore it, and so does its loss"),
    f"{_ROLLOUT}.full_determinism": (
        False,
        "rollouts repeat without it, and it would send every request to one replica",
    ),
    f"{_ROLLOUT}.scheduling_policy": ("fcfs", "the daemon serves requests in their order"),
    f"{_ROLLOUT}.disaggregation.enabled": (False, "one daemon does prefill and decode"),
    f"{_ROLLOUT}.prometheus.enable": (False, "the daemons listen on loopback only"),
    f"{_ROLLOUT}.profiler.enable": (
        False,
        "verl's profilers do not reach the daemon; set it to false, and profile the actor alone",
    ),
    f"{_ROLLOUT}.checkpoint_engine.backend": ("naive", "each worker updates its own daemon"),
    "actor_rollout_ref.hybrid_engine": (True, "the daemons share the actor's GPUs"),
    "actor_rollout_ref.model.use_liger": (False, _OWN_KERNELS),
    "actor_rollout_ref.model.use_fused_kernels": (False, _OWN_KERNELS),
    "actor_rollout_ref.model.tiled_mlp.enabled": (False, _OWN_KERNELS),
    "actor_rollout_ref.model.enable_activation_offload": (
        False,
        "it replaces each layer's forward pass; use enable_gradient_checkpointing",
    ),
    f"{_MTP}.enable_train": (False, "the trainer does not run the MTP layers"),
    "actor_rollout_ref.model.lora.rank": (0, "that is Megatron's; use model.lora_rank"),
    "actor_rollout_ref.actor.use_fused_kernels": (False, _OWN_KERNELS),
    "actor_rollout_ref.actor.use_prefix_grouper": (False, _OWN_KERNELS),
    "actor_rollout_ref.actor.calculate_sum_pi_squared": (False, _OWN_KERNELS),
    "actor_rollout_ref.actor.qat.enable": (False, _NO_QUANTIZATION),
    **{
        f"actor_rollout_ref.{role}.{option}": rule
        for role in ("actor", "ref")
        for option, rule in {
            "strategy": ("fsdp2", "only the FSDP2 engine is aligned"),
            "ulysses_sequence_parallel_size": (1, _WHOLE_SEQUENCES),
            "fsdp_config.ulysses_sequence_parallel_size": (1, _WHOLE_SEQUENCES),
            "fsdp_config.qat.enable": (False, _NO_QUANTIZATION),
        }.items()
    },
    "distillation.enabled": (False, "the engine gives no logits, and the daemon is no teacher"),
}


@dataclasses.dataclass(frozen=True)
class Options:
    """Those of a rollout config that the daemon and the trainer must agree on, and our own."""

    precision: Precision
    arithmetic: str | None
    logprobs_mode: Any
    allow_mismatch: bool
    program: str
    speculative_config: dict[str, Any] | None
    flags: dict[str, Any]  # the other engine_kwargs

    @classmethod
    def parse(cls, rollout: Any) -> Self:
        given = _kwargs(rollout)
        switches = {name: given.pop(name) for name in _SWITCHES if name in given}
        arithmetic = given.pop("arithmetic", "auto")
        return cls(
            Precision(**switches, dtype=_DTYPES[rollout.dtype]),
            None if arithmetic == "auto" else arithmetic,
            _LOGPROBS_MODES[rollout.logprobs_mode],
            given.pop("allow_mismatch", False),
            given.pop("program", "lockstepd"),
            _speculative_config(rollout.mtp, given.pop("speculative_config", None)),
            given,
        )


def _kwargs(rollout: Any) -> dict[str, Any]:
    given = rollout.engine_kwargs.get(NAME) or {}
    return {name.replace("-", "_"): value for name, value in given.items() if value is not None}


def _speculative_config(mtp: Any, given: Any) -> dict[str, Any] | None:
    """As under vLLM, the keys in engine_kwargs override those that verl's `mtp` gives."""
    try:
        keys = json.loads(given) if isinstance(given, str) else given
    except json.JSONDecodeError:
        keys = given
    if keys is not None and not isinstance(keys, Mapping):
        raise ValueError(
            f"{_KWARGS}.speculative_config is {given!r}: expected a mapping such as "
            "{method: ngram, num_speculative_tokens: 4}"
        )
    config = {}
    if mtp is not None and mtp.enable and mtp.enable_rollout:
        config = {"method": mtp.method, "num_speculative_tokens": mtp.num_speculative_tokens}
    return config | {key: value for key, value in (keys or {}).items() if value is not None} or None


def check(config: Any) -> None:
    """`config` is the whole of verl's."""
    finders = _fixed_problems, _rollout_problems, _speculation_problems, _dtype_problems
    if problems := [problem for find in finders for problem in find(config)]:
        raise ValueError("Lockstep cannot run with these:\n- " + "\n- ".join(problems))


def _fixed_problems(config: Any) -> Iterator[str]:
    for path, (required, reason) in _FIXED.items():
        if (value := OmegaConf.select(config, path)) not in (None, required):
            yield f"{path} is {value!r} and must be {required!r}: {reason}"


def _rollout_problems(config: Any) -> Iterator[str]:
    rollout, judge = config.actor_rollout_ref.rollout, config.reward.reward_model
    if rollout.logprobs_mode not in _LOGPROBS_MODES:
        yield (
            f"{_ROLLOUT}.logprobs_mode is {rollout.logprobs_mode!r}: expected one of "
            f"{', '.join(_LOGPROBS_MODES)}"
        )
    elif rollout.logprobs_mode == "raw_logprobs" and rollout.temperature != 1:
        yield (
            f"{_ROLLOUT}.logprobs_mode is 'raw_logprobs', and the loss has a temperature of "
            f"{rollout.temperature}: set it to temperature or processed_logprobs"
        )
    for name, value in _kwargs(rollout).items():
        if name in _OWN_FLAGS:
            yield f"{_KWARGS} has {name}: {_OWN_FLAGS[name]}"
        elif name in (*_SWITCHES, "allow_mismatch") and not isinstance(value, bool):
            yield f"{_KWARGS}.{name} is {value!r}: expected true or false"
    if judge.enable and OmegaConf.select(judge, "rollout.name") == NAME:
        yield "reward.reward_model.rollout.name is 'lockstep': use vllm or sglang for that model"


def _speculation_problems(config: Any) -> Iterator[str]:
    rollout, mtp = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model.mtp
    if mtp.enable and not mtp.enable_rollout:
        yield (
            f"{_MTP}.enable is True and enable_rollout is not: the trainer neither loads nor saves "
            "the MTP layers, so set both or neither"
        )
    try:
        drafting = _speculative_config(rollout.mtp, _kwargs(rollout).get("speculative_config"))
    except ValueError as error:
        yield str(error)
        return
    if drafting and str(drafting.get("method")).endswith("mtp") and not mtp.enable:
        yield (
            f"{_KWARGS}.speculative_config has the method {drafting['method']!r}: set "
            f"{_MTP}.enable and enable_rollout, or verl takes the MTP layers out of the config"
        )


def _dtype_problems(config: Any) -> Iterator[str]:
    engines = [f"actor_rollout_ref.{role}.fsdp_config" for role in ("actor", "ref")]
    types = "model_dtype", "mixed_precision.param_dtype"
    for path in [f"{_ROLLOUT}.dtype", *(f"{each}.{name}" for each in engines for name in types)]:
        if (value := OmegaConf.select(config, path)) not in (None, *_DTYPES):
            yield f"{path} is {value!r}: the kernels compute in bfloat16 or float32"
