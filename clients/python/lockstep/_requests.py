"""From a caller's arguments to the fields of a request, for both clients."""

import contextlib
import dataclasses
import math
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict

import xxhash

from lockstep import _prompts
from lockstep._api import DEFAULT_ADDRESS, Endpoint, enum_values, field_numbers
from lockstep._prompts import Prompt, Prompts, as_list
from lockstep._replicas.replica_set import ReplicaSet
from lockstep._results import ServerInfo

Folder = str | os.PathLike[str]
PauseMode = Literal["wait", "abort", "keep"]
LogprobsMode = Literal["temperature", "raw", "processed"]

_SAMPLING_FIELDS = field_numbers("SamplingParams").keys()


class GenerateOptions(TypedDict, total=False):
    """As in inference.proto. None means unset."""

    n: int | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    repetition_ignores_prompt: bool | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    keep_special_tokens: bool | None
    keep_stop: bool | None
    trim_after_stop: bool | None
    stop_sees_special_tokens: bool | None
    stop_before_min_tokens: bool | None
    min_tokens_bans_eos: bool | None
    request_id: str | None
    logprobs_mode: LogprobsMode | None
    top_logprobs: int | None
    prompt_logprobs: int | None
    return_routed_experts: bool | None
    omit_kept_token_ids: bool | None
    min_message_bytes: int | None
    output_token_ids: Sequence[int] | None
    speculate: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


class ScoreOptions(TypedDict, total=False):
    temperature: float | None
    return_logits: bool | None
    return_routed_experts: bool | None
    top_logprobs: int | None


def _enum_number(option: str, value: str) -> int:
    known = enum_values(option)
    if value not in known:
        raise ValueError(f"{option} is {value!r}; expected one of {', '.join(known)}")
    return known[value]


def pause_fields(mode: PauseMode, holder: str) -> dict[str, Any]:
    return {"mode": _enum_number("pause_mode", mode), "holder": holder}


def abort_fields(request_id: str | None, everything: bool) -> dict[str, Any]:
    if (request_id is None) != everything:
        raise TypeError("abort takes either a request_id or all=True")
    return {"request_id": request_id, "all": everything}


def pull_fields(source_dir: Folder, target_version: int, local: Folder) -> dict[str, Any]:
    return {
        "source_dir": os.fspath(source_dir),
        "target_version": target_version,
        "local_checkpoint_dir": os.fspath(local),
    }


def update_fields(version: object, partial: bool, update_id: str) -> dict[str, Any]:
    """What a manifest, an update from disk and a commit have in common."""
    name = "" if version is None else str(version)
    return {"weight_version": name, "partial": partial, "update_id": update_id}


def each_seeded(
    prompts: Prompts, options: GenerateOptions, per_prompt: Sequence[GenerateOptions] | None
) -> Iterator[tuple[Prompt, GenerateOptions]]:
    """One seed for every prompt would give them all the same random words."""
    seed, batch = options.get("seed"), _prompts.each_of(prompts)
    if per_prompt is not None and len(per_prompt) != len(batch):
        raise ValueError(f"per_prompt has {len(per_prompt)} entries for {len(batch)} prompts")
    for i, prompt in enumerate(batch):
        own = options
        if seed is not None and i > 0:  # The first keeps the seed, as a group's first sample does.
            own = own | {"seed": derived_seed(operator.index(seed), i)}
        yield prompt, own if per_prompt is None else own | per_prompt[i]


def derived_seed(*key: int | str) -> int:
    """Neighbouring keys give unrelated seeds. It fits an int64, as the daemon's seeds do."""
    return xxhash.xxh3_64_intdigest(repr(key).encode()) >> 1


def _replica_set(addresses: list[str], common: Endpoint, replica_timeout: float) -> ReplicaSet:
    if not addresses or not all(isinstance(each, str) and each for each in addresses):
        raise ValueError(f"address is {addresses!r}; expected HOST:PORT, or a list of one or more")
    for each in addresses:
        if addresses.count(each) > 1:
            raise ValueError(f"address has {each} {addresses.count(each)} times; list it once")
    if not 0 < replica_timeout < math.inf:
        raise ValueError(f"replica_timeout is {replica_timeout}; expected seconds, more than 0")
    endpoints = [dataclasses.replace(common, address=each) for each in addresses]
    return ReplicaSet(endpoints, replica_timeout)


class BaseClient:
    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        tls: bool = False,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        tokenizer: Any = None,
        replica_timeout: float = 20,
    ) -> None:
        """`ca_file` implies `tls`. `timeout` is in seconds, for each call.

        `tokenizer` is for chats: one of transformers, or its name or folder. The default is the
        daemon's --model, if that is on this machine too.

        A list of addresses names replicas, which then serve as one daemon; see docs/replicas.md.
        One that is silent for `replica_timeout` seconds is lost.
        """
        self._endpoint = Endpoint(str(address), api_key, admin_key, tls, ca_file, timeout)
        self._replicas: ReplicaSet | None = None
        if not isinstance(address, str):
            self._replicas = _replica_set(list(address), self._endpoint, replica_timeout)
        self._tokenizer = tokenizer
        self._channel: Any = None
        self._model: ServerInfo | None = None  # for the fields that never change

    @contextlib.contextmanager
    def _as_batch(self, requests: Sequence[Mapping[str, Any]]) -> Iterator[None]:
        """Those of the requests that have one prompt go to one replica, however they are timed."""
        held = self._replicas and self._replicas.groups_of(requests)
        yield
        del held

    def _generate_fields(
        self, prompt: Prompt, options: GenerateOptions, model: ServerInfo
    ) -> dict[str, Any]:
        if unknown := options.keys() - GenerateOptions.__optional_keys__:
            raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
        fields: dict[str, Any] = {k: v for k, v in options.items() if v is not None}
        sampling = {name: fields.pop(name) for name in fields.keys() & _SAMPLING_FIELDS}
        if isinstance(sampling.get("stop"), str):
            sampling["stop"] = [sampling["stop"]]
        if sampling.get("top_k") == -1:  # "off", as vLLM and SGLang spell it
            del sampling["top_k"]
        if "logprobs_mode" in fields:
            fields["logprobs_mode"] = _enum_number("logprobs_mode", fields["logprobs_mode"])
        if "output_token_ids" in fields:
            fields["output_token_ids"] = _prompts.token_ids(fields["output_token_ids"])
        template = fields.pop("chat_template_kwargs", {})
        if isinstance(prompt, str):
            fields["prompt"] = prompt
        elif _prompts.is_chat(prompt):
            fields["prompt_token_ids"] = self._render(prompt, template, model)
        else:
            fields["prompt_token_ids"] = _prompts.token_ids(prompt)
        return fields | {"sampling": sampling}

    def _render(self, chat: Any, template: Mapping[str, Any], model: ServerInfo) -> list[int]:
        if self._tokenizer is None or isinstance(self._tokenizer, str | os.PathLike):
            from transformers import AutoTokenizer

            source = self._tokenizer or model.model
            try:
                self._tokenizer = AutoTokenizer.from_pretrained(
                    source, local_files_only=self._tokenizer is None
                )
            except (OSError, ValueError) as error:
                raise ValueError(
                    f"a chat needs the checkpoint's template, and no tokenizer loads from "
                    f"{source!r}; pass the client tokenizer=NAME_OR_FOLDER"
                ) from error
        defaults = {"add_generation_prompt": not template.get("continue_final_message")}
        return as_list(
            self._tokenizer.apply_chat_template(
                list(chat), tokenize=True, return_dict=False, **{**defaults, **template}
            )
        )
