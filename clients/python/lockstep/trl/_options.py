"""Refuses the options of TRL's trainer that Lockstep's would ignore, or could not match.

It needs no model, so it runs before one is loaded.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import ProcessorMixin
from trl.trainer.grpo_config import GRPOConfig

from lockstep.trl import _fsdp

_NO_ENGINE = "the client's daemon samples in place of vLLM and transformers"
_NO_CORRECTION = "the trainer's log-probs are the rollout's, so there is no mismatch to correct"
_DAEMONS_DTYPE = "the trainer computes in the daemon's --dtype"
_NO_DEEPSPEED = "shard with FSDP2 in place of DeepSpeed"

# Fields of GRPOConfig that must keep their defaults, and why.
REFUSED_FIELDS = {
    **dict.fromkeys(
        [
            "use_vllm",
            "vllm_mode",
            "vllm_model_impl",
            "vllm_enable_sleep_mode",
            "vllm_group_port",
            "use_transformers_continuous_batching",
            "transformers_continuous_batching_config",
            "use_transformers_paged",
            "cache_implementation",
        ],
        _NO_ENGINE,
    ),
    **dict.fromkeys(
        ["vllm_server_base_url", "vllm_server_host", "vllm_server_port"],
        "pass the trainer client=lockstep.Client(ADDRESS)",
    ),
    "vllm_server_timeout": "pass the trainer daemon_timeout",
    "vllm_gpu_memory_utilization": "start the daemon with --gpu-memory-utilization",
    "vllm_max_model_length": "start the daemon with --max-model-len",
    "vllm_tensor_parallel_size": "start the daemon with --tensor-parallel-size",
    "vllm_structured_outputs_regex": "the daemon has no structured outputs",
    **dict.fromkeys(
        [
            "vllm_importance_sampling_mode",
            "vllm_importance_sampling_clip_max",
            "vllm_importance_sampling_clip_min",
            "vllm_importance_sampling_cap",
        ],
        _NO_CORRECTION,
    ),
    "cast_lm_head_to_fp32": "start the daemon with --lm-head-fp32, which the trainer follows",
    "ds3_gather_for_generation": _NO_DEEPSPEED,
    # These are inherited from TrainingArguments.
    **dict.fromkeys(["fp16", "fp16_full_eval", "bf16_full_eval"], _DAEMONS_DTYPE),
    "use_liger_kernel": "the trainer runs the daemon's kernels",
    "label_smoothing_factor": "GRPO's loss has no labels",
    "train_sampling_strategy": "GRPO orders its prompts by shuffle_dataset",
}

# Arguments of the constructor that must be None, and why.
REFUSED_ARGUMENTS = {
    "rollout_func": "the trainer must sample by itself to check the tokens; use tools or "
    "environment_factory for several turns",
    "quantization_config": "the daemon's kernels do not run bitsandbytes' layers",
}

_STOP_STRINGS = "stop", "stop_strings"  # as vLLM and transformers call them
_GENERATION_KWARGS = *_STOP_STRINGS, "stop_token_ids"


def check(args: Any, arguments: Mapping[str, Any], allow_mismatch: bool) -> None:
    """`args` is a GRPOConfig or None, and `arguments` are those of TRL's constructor."""
    problems = [*_argument_problems(arguments), *_fsdp.problems(args)]
    problems += _adapter_problems(arguments.get("peft_config"), args)
    if args is not None:
        problems += _config_problems(args, allow_mismatch)
    if problems:
        raise ValueError(
            "Lockstep's GRPOTrainer cannot run with these:\n- " + "\n- ".join(problems)
        )


def stop_strings(args: Any) -> list[str]:
    given = [(args.generation_kwargs or {}).get(name) or [] for name in _STOP_STRINGS]
    return [stop for each in given for stop in ([each] if isinstance(each, str) else each)]


def stop_token_ids(args: Any) -> list[int]:
    return list((args.generation_kwargs or {}).get("stop_token_ids") or [])


def _argument_problems(arguments: Mapping[str, Any]) -> Iterator[str]:
    for name, reason in REFUSED_ARGUMENTS.items():
        if arguments.get(name) is not None:
            yield f"{name} is given: {reason}"
    if isinstance(arguments.get("processing_class"), ProcessorMixin):
        yield "processing_class is a processor: the daemon serves text only, so pass a tokenizer"


def _adapter_problems(config: Any, args: Any) -> Iterator[str]:
    """The common ones. align checks the rest, once there is a model."""
    if getattr(config, "peft_type", "LORA") != "LORA":
        yield f"peft_config is a {type(config).__name__}: only LoRA merges into the weights"
    elif getattr(config, "lora_dropout", 0) and not getattr(args, "disable_dropout", False):
        yield f"lora_dropout is {config.lora_dropout}: the daemon drops nothing, so set it to 0"


def _config_problems(args: Any, allow_mismatch: bool) -> Iterator[str]:
    if args.max_completion_length is None and args.loss_type == "dr_grpo":
        yield "max_completion_length is None: the dr_grpo loss divides by it, so give a number"
    for field in dataclasses.fields(GRPOConfig):
        if field.name in REFUSED_FIELDS and (value := getattr(args, field.name)) != field.default:
            yield f"{field.name} is {value!r}: {REFUSED_FIELDS[field.name]}"
    if args.deepspeed_plugin is not None:  # `accelerate launch` may have set it.
        yield f"deepspeed is on: {_NO_DEEPSPEED}"
    for name in (args.generation_kwargs or {}).keys() - _GENERATION_KWARGS:
        yield (
            f"generation_kwargs has {name!r}: it may hold only {', '.join(_GENERATION_KWARGS)}. "
            "Sampling follows GRPOConfig's own fields, such as temperature, as the loss does"
        )
    if args.repetition_penalty != 1 and not allow_mismatch:
        yield (
            f"repetition_penalty is {args.repetition_penalty}: tokens would be sampled from "
            "another distribution than the one that is trained; set it to 1, or pass "
            "allow_mismatch=True"
        )
