"""What calls return. inference.proto says what each field means."""

import dataclasses
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int32]


def _copy(cls: Any, proto: Any, **converted: Any) -> Any:
    names = (field.name for field in dataclasses.fields(cls) if field.name not in converted)
    return cls(**{name: getattr(proto, name) for name in names}, **converted)


def _array(values: Any, dtype: Any, *shape: int) -> Any:
    """None for a field that was not filled."""
    return np.array(values, dtype).reshape(shape) if values else None


def differences(server: object, **trainer: object) -> list[str]:
    """A sentence for each of the trainer's values that differs from the server's field."""
    return [
        f"{name} is {value} in the trainer and {getattr(server, name)} on the server"
        for name, value in trainer.items()
        if value != getattr(server, name)
    ]


@dataclasses.dataclass(frozen=True)
class Precision:
    """The defaults are RL mode's."""

    moe_gate_fp32: bool = True
    rope_fp32: bool = True
    high_precision_norm: bool = False
    lm_head_fp32: bool = False
    dtype: str = "bfloat16"


@dataclasses.dataclass(frozen=True)
class SpeculativeConfig:
    method: str
    num_speculative_tokens: int
    adaptive: bool
    prompt_lookup_min: int
    prompt_lookup_max: int


@dataclasses.dataclass(frozen=True)
class ServerInfo:
    precision: Precision
    arithmetic: str
    numerics_version: int
    numerics_fingerprint: str
    numerics: str  # JSON
    weight_version: str
    weight_hash: str
    paused: bool
    pause_holders: list[str]
    open_update_id: str
    version: str
    device: str
    rl_mode: bool
    instance_id: str
    model: str
    model_type: str
    vocab_size: int
    moe_layers: int
    num_experts: int
    experts_per_token: int
    expert_quantization: str
    quantized_layers: int
    eos_token_ids: list[int]
    has_tokenizer: bool
    has_chat_template: bool
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_kv_blocks: int
    prefix_caching: bool
    expert_parallel_size: int
    speculative_config: SpeculativeConfig | None = None
    tensor_parallel_size: int = 1

    @property
    def world_size(self) -> int:
        """The daemon's ranks."""
        return max(self.tensor_parallel_size, self.expert_parallel_size)

    @classmethod
    def parse(cls, proto: Any) -> Self:
        precision = _copy(Precision, proto.precision)
        lists = {name: list(getattr(proto, name)) for name in ("eos_token_ids", "pause_holders")}
        speculates = proto.HasField("speculative_config")
        drafting = _copy(SpeculativeConfig, proto.speculative_config) if speculates else None
        info: Self = _copy(cls, proto, precision=precision, speculative_config=drafting, **lists)
        return info


@dataclasses.dataclass(frozen=True)
class Weights:
    version: str
    hash: str

    @classmethod
    def parse(cls, proto: Any) -> Self:
        return cls(proto.weight_version, proto.weight_hash)


@dataclasses.dataclass(frozen=True)
class ReplicaState:
    """One replica, as its client sees it. docs/replicas.md explains the states."""

    address: str
    state: str  # "serving", "paused", "asleep", "draining", "stale", "lost" or "refused"
    reason: str  # for the last three
    weight_version: str
    weight_hash: str
    sequences: int  # that this client has in flight there

    def __str__(self) -> str:
        return f"{self.address} is {self.state}" + (f" ({self.reason})" if self.reason else "")


@dataclasses.dataclass(frozen=True)
class WeightSpan:
    """The weights of a completion's tokens, from `first_token` up to the next span."""

    first_token: int
    weight_version: str
    weight_hash: str


def _routes(proto: Any, info: ServerInfo) -> Any:
    return _array(proto.routed_experts, np.int32, -1, info.moe_layers, info.experts_per_token)


@dataclasses.dataclass(frozen=True, eq=False)
class Completion:
    """One sample, or in a stream what is new of it. What was not asked for is None."""

    index: int
    token_ids: list[int]
    logprobs: Floats
    text: str | None  # None if the daemon has no tokenizer
    finish_reason: str
    seed: int
    weight_versions: list[WeightSpan]
    routed_experts: Integers | None  # [prompt and output tokens - 1, MoE layers, k]
    top_token_ids: Integers | None  # [tokens, top_logprobs], as is the next
    top_logprobs: Floats | None
    kept_token_ids: list[Integers] | None  # for each token; empty if nothing was truncated
    stop_string: str | None = None  # the one that ended the sample

    @classmethod
    def parse(cls, proto: Any, info: ServerInfo) -> Self:
        tokens = len(proto.token_ids)
        ends = np.cumsum(proto.kept_counts, dtype=np.int64)
        kept = np.split(np.array(proto.kept_token_ids, np.int32), ends)[:-1]
        completion: Self = _copy(
            cls,
            proto,
            token_ids=list(proto.token_ids),
            text=proto.text if info.has_tokenizer else None,
            logprobs=np.array(proto.logprobs, np.float32),
            weight_versions=[_copy(WeightSpan, span) for span in proto.weight_versions],
            routed_experts=_routes(proto, info),
            top_token_ids=_array(proto.top_token_ids, np.int32, tokens, -1),
            top_logprobs=_array(proto.top_logprobs, np.float32, tokens, -1),
            kept_token_ids=kept or None,
            stop_string=proto.stop_string or None,
        )
        return completion


@dataclasses.dataclass(frozen=True, eq=False)
class Score:
    """Row i of each array is about token i + 1. What was not asked for is None."""

    logprobs: Floats
    weight_version: str
    logits: Floats | None
    routed_experts: Integers | None
    top_token_ids: Integers | None
    top_logprobs: Floats | None
    ranks: Integers | None
    weight_hash: str

    @classmethod
    def parse(cls, proto: Any, info: ServerInfo) -> Self:
        tokens = len(proto.logprobs)
        return cls(
            logprobs=np.array(proto.logprobs, np.float32),
            weight_version=proto.weight_version,
            logits=_array(proto.logits, np.float32, tokens, -1),
            routed_experts=_routes(proto, info),
            top_token_ids=_array(proto.top_token_ids, np.int32, tokens, -1),
            top_logprobs=_array(proto.top_logprobs, np.float32, tokens, -1),
            ranks=_array(proto.ranks, np.int32, tokens),
            weight_hash=proto.weight_hash,
        )


@dataclasses.dataclass(frozen=True, eq=False)
class TracedValue:
    name: str
    hashes: NDArray[np.uint64]  # one for each position


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    values: list[TracedValue]  # in the order in which they are computed
    weight_version: str
    weight_hash: str

    @classmethod
    def parse(cls, proto: Any) -> Self:
        values = [TracedValue(each.name, np.array(each.hashes, np.uint64)) for each in proto.values]
        return cls(values, proto.weight_version, proto.weight_hash)


@dataclasses.dataclass(frozen=True)
class DraftCounts:
    """What speculative decoding did for the sample of that index. It depends on the load."""

    index: int
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Generation:
    prompt_token_ids: list[int]
    completions: list[Completion]
    cached_tokens: int
    prompt_logprobs: Score | None = None
    # For the samples that had drafts.
    draft_counts: list[DraftCounts] = dataclasses.field(default_factory=list)

    @classmethod
    def parse(cls, proto: Any, info: ServerInfo) -> Self:
        completions = [Completion.parse(completion, info) for completion in proto.completions]
        scored = proto.HasField("prompt_logprobs")
        score = Score.parse(proto.prompt_logprobs, info) if scored else None
        counts = [_copy(DraftCounts, each) for each in proto.draft_counts]
        return cls(list(proto.prompt_token_ids), completions, proto.cached_tokens, score, counts)
