"""Every field of vLLM 0.36.0's and SGLang 1.0.1's request types, and what the daemon does with it.

Each field has a value that turns it on. `defaults` has their defaults, where those are not null.
"""

from dataclasses import dataclass, field

from tests.e2e.checkpoints import VOCAB
from tests.http_api.wire import COMPLETIONS, PROMPT, SGLANG, TOKENS

MARK = 256  # <|mark|>, a special token
EOS = 2


@dataclass
class Beside:
    """A value that has an effect only together with these fields."""

    value: object
    others: dict


@dataclass
class RequestType:
    path: str
    body: dict  # a request, which has the required fields
    section: str | None = None  # where in the body the type's fields are
    defaults: dict = field(default_factory=dict)
    implemented: dict = field(default_factory=dict)
    ignored: dict = field(default_factory=dict)
    refused: dict = field(default_factory=dict)
    # Implemented, and tested elsewhere, since no reply to `body` would show their effect.
    elsewhere: tuple = ()

    @property
    def names(self):
        return [*self.implemented, *self.ignored, *self.refused, *self.elsewhere]


def each(value, names):
    return dict.fromkeys(names.split(), value)


MARKS = {"logit_bias": {str(MARK): 100}}
ENDS = {"logit_bias": {str(EOS): 100}}
LIKELY = {"logit_bias": {"5": 6, "6": 6}}  # Tokens repeat.
USAGE = {"include_usage": True}
ONE_TOKEN = {"seed": 1, "max_tokens": 1}  # Timing decides how a stream groups any more.

SAMPLING = {
    "n": 2,
    "temperature": 0.3,
    "top_k": 2,
    "top_p": 0.2,
    "min_p": 0.9,
    "repetition_penalty": Beside(2, LIKELY),
    "presence_penalty": Beside(2, LIKELY),
    "frequency_penalty": Beside(2, LIKELY),
    "logit_bias": {"5": 100},
    "stop": Beside("mark", MARKS | {"skip_special_tokens": False}),
    "stop_token_ids": [*range(VOCAB)],
    "ignore_eos": Beside(True, ENDS),
}
VLLM_SAMPLING = SAMPLING | {
    "seed": 2,
    "max_tokens": 3,
    "min_tokens": Beside(3, ENDS),
    "skip_special_tokens": Beside(False, MARKS | {"stop": "mark"}),
    "logprobs": 1,
    "prompt_logprobs": 1,
    "routed_experts_prompt_start": 3,
}
VLLM_SAMPLING_IGNORED = {
    "spaces_between_special_tokens": False,
    "stream_interval": 4,
    "watermarking": True,
}
VLLM_SAMPLING_REFUSED = {
    "allowed_token_ids": [5],
    "bad_words": ["a"],
    "logprob_token_ids": [0],
    "structured_outputs": {"regex": "a"},
    "repetition_detection": {"max_pattern_size": 4, "min_count": 2},
    "thinking_token_budget": 0,
}
VLLM_TRANSFERS = each({"do_remote_prefill": True}, "kv_transfer_params ec_transfer_params")
VLLM_DEFAULTS = {"n": 1, "max_tokens": 16, "spaces_between_special_tokens": True}
VLLM_DEFAULTS |= each(0, "min_tokens routed_experts_prompt_start")
VLLM_DEFAULTS |= each(False, "ignore_eos include_stop_str_in_output")
SGLANG_CONTROL = each("a", "rid http_worker_ipc")
TOKENS_BODY = {"token_ids": PROMPT, "sampling_params": {"seed": 1, "max_tokens": 16}}
SGLANG_BODY = {"input_ids": PROMPT, "sampling_params": {"sampling_seed": 1}, "rid": "a"}

CHAT_TEMPLATE = (
    "{{ tools }}{{ documents }}{{ reasoning_effort }}{{ sign }}{{ add_generation_prompt }}"
    "{% for message in messages %}{{ message.content }}.{% endfor %}"
)
CHAT_BODY = {"messages": [{"role": "user", "content": "a"}]}
CHAT_DEFAULTS = {"add_generation_prompt": True}
CHAT_DEFAULTS |= each(False, "continue_final_message add_special_tokens")
CHAT = {
    "messages": [{"role": "user", "content": "b"}],
    "add_generation_prompt": False,
    "continue_final_message": True,
    "chat_template_kwargs": {"sign": "b"},
    "documents": [{"text": "b"}],
    "reasoning_effort": "low",
}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CHAT_REFUSED = each({"a": 1}, "media_io_kwargs mm_processor_kwargs")
CHAT_REFUSED |= {"response_format": {"type": "json_object"}}
META = {"return_meta_info": True}
SGLANG_CHAT_SWITCHES = """
    return_hidden_states return_cached_tokens_details return_spec_tokens_details use_audio_in_video
    return_input_ids_in_sglext return_output_ids_in_sglext return_flat_raw_output_top_logprobs
    return_flat_raw_sampling_mask
"""
SGLANG_CHAT_FORMS = (
    "stream_reasoning return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64"
)

GENERATING = {
    "CompletionRequest": RequestType(
        COMPLETIONS,
        {"prompt": PROMPT, "seed": 1, "request_id": "a"},
        defaults=VLLM_DEFAULTS
        | each([], "stop stop_token_ids bad_words")
        | each(False, "echo stream use_beam_search return_weight_versions return_token_offsets")
        | {"length_penalty": 1.0, "add_special_tokens": True, "priority": 0}
        | {"mm_payload": "tensors"},
        implemented=VLLM_SAMPLING
        | each(True, "echo stream return_token_ids")
        | {
            "prompt": "a",
            "request_id": "b",
            "stream_options": Beside(USAGE, {"stream": True, "max_tokens": 1}),
            "include_stop_str_in_output": Beside(True, {"stop_token_ids": [5]} | LIKELY),
            "return_tokens_as_token_ids": Beside(True, {"logprobs": 0}),
            "truncate_prompt_tokens": 3,
            "truncation_side": Beside("right", {"truncate_prompt_tokens": 3}),
        },
        ignored=VLLM_SAMPLING_IGNORED
        | each("a", "user session_id cache_salt")
        | each(True, "return_weight_versions return_token_offsets return_mm_kwargs")
        | {"priority": 3, "length_penalty": 2, "mm_payload": "none"},
        refused=VLLM_SAMPLING_REFUSED
        | VLLM_TRANSFERS
        | {
            "suffix": "a",
            "use_beam_search": True,
            "prompt_embeds": "AAAA",
            "response_format": {"type": "json_object"},
            "vllm_xargs": {"a": 1},
        },
        elsewhere=("model", "add_special_tokens"),
    ),
    # vLLM's and SGLang's, on one route
    "ChatCompletionRequest": RequestType(
        "/v1/chat/completions",
        CHAT_BODY | {"seed": 1, "max_tokens": 16, "request_id": "a"},
        defaults=VLLM_DEFAULTS
        | CHAT_DEFAULTS
        | each([], "stop stop_token_ids bad_words")
        | each(0, "top_logprobs priority routed_experts_start_len")
        | each(False, "logprobs echo stream use_beam_search return_weight_versions no_stop_trim")
        | each(False, "return_token_offsets return_routed_experts return_meta_info")
        | each(False, f"return_prompt_token_ids {SGLANG_CHAT_SWITCHES}")
        | each(
            True, f"include_reasoning parallel_tool_calls separate_reasoning {SGLANG_CHAT_FORMS}"
        )
        | {"length_penalty": 1.0, "mm_payload": "tensors", "tool_choice": "none"},
        implemented=VLLM_SAMPLING
        | CHAT
        | each(True, "logprobs stream return_token_ids return_prompt_text")
        | each(True, "return_meta_info return_prompt_token_ids")
        | each(
            Beside(True, {"stop_token_ids": [5]} | LIKELY),
            "include_stop_str_in_output no_stop_trim",
        )
        | each("b", "request_id rid")
        | {
            "tools": Beside(TOOLS, {"tool_choice": "none"}),
            "max_completion_tokens": 3,
            "input_ids": PROMPT,
            "top_logprobs": Beside(1, {"logprobs": True}),
            "stream_options": Beside(USAGE, {"stream": True, "max_tokens": 1}),
            "return_tokens_as_token_ids": Beside(True, {"logprobs": True}),
            "return_routed_experts": Beside(True, META),
            "routed_experts_start_len": Beside(1, META | {"return_routed_experts": True}),
            "custom_params": Beside({"return_top_p_token_ids": True}, META | {"top_p": 0.5}),
            "truncate_prompt_tokens": 3,
            "truncation_side": Beside("right", {"truncate_prompt_tokens": 3}),
        },
        ignored=VLLM_SAMPLING_IGNORED
        | each("a", "user session_id cache_salt extra_key")
        | each(True, "return_weight_versions return_token_offsets return_mm_kwargs")
        | each(False, SGLANG_CHAT_FORMS)
        | {"priority": 3, "length_penalty": 2, "mm_payload": "none", "routed_dp_rank": 1},
        refused=VLLM_SAMPLING_REFUSED
        | VLLM_TRANSFERS
        | CHAT_REFUSED
        | each(True, f"echo use_beam_search {SGLANG_CHAT_SWITCHES}")
        | each("a", "regex ebnf stop_regex lora_path task custom_logit_processor bootstrap_host")
        | each({"a": 1}, "vllm_xargs session_params thinking watermark images_config video_config")
        | each(1, "max_dynamic_patch min_dynamic_patch bootstrap_port bootstrap_room")
        | {"doc_split_options": {"a": 1}, "sampling_logprobs_mode": "support"}
        | {"disagg_prefill_dp_rank": 1},
        elsewhere=(
            *("model", "chat_template", "add_special_tokens", "tool_choice", "parallel_tool_calls"),
            *("include_reasoning", "separate_reasoning", "return_sampling_mask"),
        ),
    ),
    "TokenizeChatRequest": RequestType(
        "/tokenize",
        CHAT_BODY,
        defaults=CHAT_DEFAULTS | {"return_token_strs": False},
        implemented=CHAT | {"tools": TOOLS},
        refused=CHAT_REFUSED | {"return_token_strs": True},
        elsewhere=("model", "chat_template", "add_special_tokens"),
    ),
    "StreamOptions": RequestType(
        COMPLETIONS,
        {"prompt": PROMPT, "seed": 1, "request_id": "a", "max_tokens": 1, "stream": True},
        "stream_options",
        defaults=each(False, "include_usage continuous_usage_stats"),
        implemented={
            "include_usage": True,
            "continuous_usage_stats": Beside(True, {"include_usage": True}),
        },
    ),
    "GenerateRequest": RequestType(
        TOKENS,
        TOKENS_BODY | {"request_id": "a"},
        defaults=each(False, "return_prompt_features stream")
        | {"output_mode": "tokens", "priority": 0},
        implemented={
            "request_id": "b",
            "token_ids": [5],
            "sampling_params": ONE_TOKEN,
            "return_token_ids": True,
            "stream": True,
            "stream_options": Beside(USAGE, {"stream": True, "sampling_params": ONE_TOKEN}),
        },
        ignored=each({"a": 1}, "reasoning_parser_kwargs parse_context")
        | {"token_offsets": [[0, 1]], "reasoning_ended": True, "cache_salt": "a", "priority": 3},
        refused=VLLM_TRANSFERS
        | each({"a": 1}, "features mm_processor_kwargs media_io_kwargs")
        | {
            "content_parts": [{"type": "image_url"}],
            "return_prompt_features": True,
            "encode_media_fragment": "image",
            "output_mode": "text",
        },
        elsewhere=("model",),
    ),
    "vllm.SamplingParams": RequestType(
        TOKENS,
        TOKENS_BODY | {"request_id": "a"},
        "sampling_params",
        defaults=VLLM_DEFAULTS
        | each(0, "presence_penalty frequency_penalty top_k min_p")
        | each(0, "output_kind output_text_buffer_length")
        | each(1, "repetition_penalty temperature top_p")
        | each(False, "flat_logprobs skip_clone")
        | each(True, "detokenize skip_special_tokens"),
        implemented=VLLM_SAMPLING,
        ignored=VLLM_SAMPLING_IGNORED
        | each(True, "flat_logprobs skip_clone skip_reading_prefix_cache")
        | {"detokenize": False, "output_kind": 2, "output_text_buffer_length": 3}
        | {"include_stop_str_in_output": True},  # The reply has no text.
        refused=VLLM_SAMPLING_REFUSED
        | {
            "prompt_logprob_token_ids": [[5]],
            "prompt_logprob_start": 3,
            "extra_args": {"a": 1},
            "trace_decode_token_ids": [5],
        },
    ),
    "TokenizeCompletionRequest": RequestType(
        "/tokenize",
        {"prompt": "a"},
        defaults={"add_special_tokens": True, "return_token_strs": False},
        implemented={"prompt": "b"},
        refused={"return_token_strs": True},
        elsewhere=("model", "add_special_tokens"),
    ),
    "DetokenizeRequest": RequestType(
        "/detokenize", {"tokens": [5]}, implemented={"tokens": [6]}, elsewhere=("model",)
    ),
    "GenerateReqInput": RequestType(
        SGLANG,
        SGLANG_BODY | {"sampling_params": {"sampling_seed": 1, "max_new_tokens": 4}},
        defaults=each(
            False,
            """use_audio_in_video return_text_in_logprobs return_flat_raw_top_logprobs
            return_flat_raw_output_top_logprobs return_flat_raw_top_logprobs_b64
            return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64 stream
            return_hidden_states return_routed_experts return_indexer_topk background
            require_reasoning no_logs return_bytes return_entropy return_prompt_token_ids""",
        )
        | {"log_metrics": True, "routed_experts_start_len": 0},
        implemented=each(True, "return_logprob stream return_routed_experts")
        | {
            "rid": "b",
            "input_ids": [5],
            "sampling_params": {"sampling_seed": 1, "max_new_tokens": 1},
            "logprob_start_len": Beside(0, {"return_logprob": True}),
            "top_logprobs_num": Beside(1, {"return_logprob": True}),
            "return_text_in_logprobs": Beside(True, {"return_logprob": True}),
            "routed_experts_start_len": Beside(3, {"return_routed_experts": True}),
            "return_prompt_token_ids": True,
        },
        ignored=each("a", "session_id routing_key conversation_id extra_key cache_salt")
        | each({"a": "b"}, "custom_labels external_trace_header kv_hints")
        | each(1, "routed_dp_rank priority received_time")
        | {"log_metrics": False, "no_logs": True},
        refused=each(
            True,
            """use_audio_in_video return_sampling_mask return_flat_raw_top_logprobs
            return_flat_raw_output_top_logprobs return_flat_raw_top_logprobs_b64
            return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64 return_hidden_states
            return_indexer_topk background require_reasoning return_bytes return_entropy
            need_wait_for_mm_inputs watermark""",
        )
        | each(
            "a",
            """image_data video_data audio_data lora_path lora_id custom_logit_processor
            bootstrap_host bootstrap_pair_key http_worker_ipc""",
        )
        | each(["a"], "mm_hashes mm_routing_labels mm_content_hashes modalities encoder_urls")
        | each(
            {"a": 1},
            """video_config session_params positional_embed_overrides num_items_assigned
            encoder_handoff images_config mm_processor_kwargs""",
        )
        | each(
            0,
            """bootstrap_port bootstrap_room decode_tp_size disagg_prefill_dp_rank
            max_thinking_tokens max_dynamic_patch min_dynamic_patch image_max_dynamic_patch
            video_max_dynamic_patch bidir_prefix_len""",
        )
        | each([0], "token_ids_logprob decision_layout")
        | each([0], "multi_item_delimiter_indices token_indices_to_pool")
        | each([[0]], "input_embeds token_ids_logprob_rows")
        | {"sampling_logprobs_mode": "support"},
        elsewhere=("text",),
    ),
    "sglang.SamplingParams": RequestType(
        SGLANG,
        SGLANG_BODY,
        "sampling_params",
        defaults={"max_new_tokens": 128, "top_k": 1 << 30}
        | each(0, "min_p frequency_penalty presence_penalty min_new_tokens")
        | each(0, "stop_str_max_len stop_regex_max_len")
        | each(1, "temperature top_p repetition_penalty n")
        | each(False, "ignore_eos no_stop_trim is_normalized ebnf_full_assistant")
        | each(True, "skip_special_tokens spaces_between_special_tokens"),
        implemented=SAMPLING
        | {
            "sampling_seed": 2,
            "max_new_tokens": 3,
            "min_new_tokens": Beside(3, ENDS),
            "skip_special_tokens": Beside(False, MARKS),
            "no_stop_trim": Beside(True, {"stop_token_ids": [5]} | LIKELY),
            "custom_params": Beside({"return_top_p_token_ids": True}, {"top_p": 0.2}),
        },
        ignored=each(4, "stream_interval stop_str_max_len stop_regex_max_len")
        | {"spaces_between_special_tokens": False},
        refused=each("a", "stop_regex json_schema regex ebnf structural_tag")
        | each("a", "stop_strs stop_regex_strs")
        | each(True, "is_normalized ebnf_full_assistant")
        | {"beam_width": 2, "watermark": {"enabled": True}},
    ),
}

# In an order that leaves the daemon serving. The test fills in `model_path`.
CONTROL = {
    "AbortReq": RequestType(
        "/abort_request",
        {"rid": "a"},
        defaults=each(False, "abort_all from_non_owner"),
        refused=each("a", "http_worker_ipc abort_message")
        | each([{"version": "a"}], "weight_versions prefill_weight_versions")
        | {"finished_reason": {"type": "abort"}, "from_non_owner": True},
        elsewhere=("rid", "abort_all"),
    ),
    "PauseGenerationReqInput": RequestType(
        "/pause_generation",
        {},
        defaults={"mode": "abort"},
        refused=SGLANG_CONTROL | {"control_id": "a"},
        elsewhere=("mode",),
    ),
    "ContinueGenerationReqInput": RequestType(
        "/continue_generation",
        {},
        defaults={"torch_empty_cache": True},
        ignored={"torch_empty_cache": False},
        refused=SGLANG_CONTROL | {"control_id": "a"},
    ),
    "UpdateWeightFromDiskReqInput": RequestType(
        "/update_weights_from_disk",
        {"model_path": None},
        defaults=each(False, "abort_all_requests is_async torch_empty_cache")
        | each(False, "keep_pause recapture_cuda_graph")
        | {"token_step": 0, "flush_cache": True},
        ignored=each(True, "is_async torch_empty_cache keep_pause recapture_cuda_graph")
        | {"token_step": 3, "flush_cache": False},
        refused=SGLANG_CONTROL | {"load_format": "gguf", "manifest": {"a": 1}},
        elsewhere=("model_path", "weight_version", "abort_all_requests"),
    ),
    "UpdateWeightVersionReqInput": RequestType(
        "/update_weight_version",
        {"new_version": "a"},
        defaults={"abort_all_requests": True},
        refused=SGLANG_CONTROL,
        elsewhere=("new_version", "abort_all_requests"),
    ),
    "ReleaseMemoryOccupationReqInput": RequestType(
        "/release_memory_occupation", {}, ignored={"tags": ["kv_cache"]}, refused=SGLANG_CONTROL
    ),
    "ResumeMemoryOccupationReqInput": RequestType(
        "/resume_memory_occupation", {}, refused=SGLANG_CONTROL, elsewhere=("tags",)
    ),
}
