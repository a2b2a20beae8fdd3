"""An error names the field as the caller wrote it, in its message and as its `param`."""

import json

import pytest

from tests.http_api.wire import COMPLETIONS, PROMPT, SGLANG, SURFACES, TOKENS, request_for


def assert_names(server, path, body, field):
    status, text = server.refusal(path, body)
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, field), text
    assert error["message"].startswith(field), text
    assert "sampling." not in error["message"]


@pytest.mark.parametrize("surface", SURFACES)
def test_a_sampling_field(server, surface):
    cases = [
        {"temperature": -1},
        {"temperature": "1"},
        {"top_p": 2},
        {"top_k": -2},
        {"min_p": 2},
        {"n": 0},
        {"repetition_penalty": 0},
        {"presence_penalty": 2.5},
        {"frequency_penalty": -2.5},
        {"logit_bias": {"100000": 1}},
        {"logit_bias": {"five": 1}},
        {"logit_bias": {"5": "1"}},
        {"logit_bias": {"5": 1, "05": 2}},
        {"logit_bias": dict.fromkeys(map(str, range(1025)), 1)},
        {"logit_bias": [5]},
        {"stop": [""]},
        {"stop_token_ids": [100_000]},
        {"max_tokens": -1},
        {"min_tokens": -1},
    ]
    if surface != SGLANG:
        cases += [{name: n} for name in ("logprobs", "prompt_logprobs") for n in (-1, 129)]
        cases += [{"routed_experts_prompt_start": n} for n in (-1, len(PROMPT) + 1)]
    for case in cases:
        [name] = case
        if surface == SGLANG:
            name = name.replace("_tokens", "_new_tokens")
        field = name if surface == COMPLETIONS else f"sampling_params.{name}"
        assert_names(server, surface, request_for(surface, **case), field)


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (COMPLETIONS, {"prompt": [100_000]}, "prompt"),
        (COMPLETIONS, {"prompt": "a", "request_id": "a" * 2000}, "request_id"),
        (COMPLETIONS, {"prompt": "a", "echo": True, "logprobs": 129}, "logprobs"),
        (TOKENS, {"token_ids": [100_000]}, "token_ids"),
        (SGLANG, {"input_ids": [[1], [100_000]]}, "input_ids"),
        (SGLANG, {"text": "a", "rid": "a" * 2000}, "rid"),
        (SGLANG, {"text": ["a", "b"], "rid": ["a"]}, "rid"),
        (SGLANG, {"text": ["a", "b"], "sampling_params": [{}, {"n": 2}]}, "sampling_params[1].n"),
        (SGLANG, {"text": ["a", "b"], "sampling_params": [{}, 5]}, "sampling_params"),
        (
            SGLANG,
            {"text": "a", "return_logprob": True, "top_logprobs_num": 129},
            "top_logprobs_num",
        ),
        (
            SGLANG,
            {"text": "a", "return_logprob": True, "logprob_start_len": -2},
            "logprob_start_len",
        ),
        (
            SGLANG,
            {"text": "a", "return_routed_experts": True, "routed_experts_start_len": 2},
            "routed_experts_start_len",
        ),
        ("/detokenize", {"tokens": [100_000]}, "tokens"),
        ("/abort_request", {}, "rid"),
        ("/abort_requests", {"request_ids": [""]}, "request_ids"),
        ("/update_weights_from_disk", {"model_path": ""}, "model_path"),
        ("/update_weights", {"weight_dir": ""}, "weight_dir"),
        ("/update_weight_version", {"new_version": "a" * 2000}, "new_version"),
        ("/pause", {"holder": "a" * 2000}, "holder"),
        ("/pause?mode=soon", {}, "mode"),
        ("/sleep?level=0", {}, "level"),
        ("/sleep?mode=wait", {}, "mode"),
        ("/wake_up?tags=all", {}, "tags"),
    ],
)
def test_any_other_field(server, path, body, field):
    assert_names(server, path, body, field)
