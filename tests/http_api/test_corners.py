"""Requests whose cost or course is easy to misjudge."""

import base64
import contextlib
import io

import numpy as np
import pytest

from tests.harness.daemon import wait_until
from tests.http_api.wire import (
    COMPLETIONS,
    ENDLESS,
    PROMPT,
    SGLANG,
    SHORT,
    TOKENS,
    Server,
    head,
    request_for,
)


@pytest.fixture(scope="module")
def small(folder):
    flags = ["--enable-rl", "--enable-return-routed-experts", "--max-output-mb=1"]
    with Server(folder, *flags) as running:
        yield running


@pytest.mark.parametrize("surface", [COMPLETIONS, TOKENS])
def test_vllms_routed_experts_are_a_file_that_numpy_reads(small, surface):
    [choice] = small.post(surface, request_for(surface, **SHORT))["choices"]
    routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    assert (routes.dtype, routes.shape) == (np.uint8, (len(PROMPT) + 11, 3, 3))
    assert not routes[:, 1].any()
    assert routes[:, [0, 2]].flatten().tolist() == list(
        small.completions(**SHORT)[0].routed_experts
    )


@pytest.mark.parametrize("surface", [COMPLETIONS, TOKENS])
def test_a_streams_routes_add_up_from_the_row_that_was_asked_for(small, surface):
    body = request_for(surface, stream=True, routed_experts_prompt_start=7, **SHORT)
    files = [event["choices"][0]["routed_experts"] for event in small.post(surface, body)]
    routes = np.concatenate([np.load(io.BytesIO(base64.b64decode(each))) for each in files])
    expected = small.completions(**SHORT)[0].routed_experts[7 * 6 :]
    assert routes[:, [0, 2]].flatten().tolist() == expected


def test_routes_that_fit_as_a_file_are_not_refused_for_their_size_as_int32(small):
    """A group's samples all begin in one step, each with the prompt's routes: 1.8 MiB as int32."""
    body = {"prompt": PROMPT * 100, "n": 40, "max_tokens": 1}
    files = {choice["routed_experts"] for choice in small.post(COMPLETIONS, body)["choices"]}
    [routes] = [np.load(io.BytesIO(base64.b64decode(each))) for each in files]
    [sample] = small.completions(prompt=PROMPT * 100, max_tokens=1)
    assert routes[:, [0, 2]].flatten().tolist() == list(sample.routed_experts)


def test_a_count_is_checked_where_nothing_is_generated(small):
    body = {"prompt": "abc", "max_tokens": 0, "echo": True, "logprobs": -1}
    status, text = small.refusal(COMPLETIONS, body)
    assert (status, "logprobs: expected 0 or more" in text) == (400, True)


@pytest.mark.parametrize(
    "more",
    [{"prompt_logprobs": 20, "n": 256}, {"stream": True, "prompt": PROMPT * 10, "n": 4096}],
    ids=["scores", "streamed ids"],
)
def test_a_prompt_that_each_sample_repeats_counts_towards_the_output_limit(small, more):
    status, text = small.refusal(COMPLETIONS, request_for(COMPLETIONS, max_tokens=1) | more)
    assert (status, "--max-output-mb" in text) == (400, True)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (SGLANG, {}, "text: give either it or input_ids"),
        (SGLANG, {"text": "a", "input_ids": [1]}, "text: give either it or input_ids"),
        (SGLANG, {"text": ""}, "text: a prompt is empty"),
        (SGLANG, {"input_ids": [[1], []]}, "input_ids: a prompt is empty"),
        (COMPLETIONS, {"prompt": []}, "prompt: a prompt is empty"),
        (TOKENS, {"token_ids": []}, "token_ids: the prompt is empty"),
    ],
)
def test_a_missing_prompt_is_named_in_the_surfaces_own_words(small, path, body, message):
    status, text = small.refusal(path, body)
    assert (status, message in text) == (400, True)


def test_stop_lists_are_not_copied_without_limit(small):
    body = {"prompt": [[1]] * 4096, "stop": ["a" * 1000] * 256}
    assert "the stop lists and biases of all prompts" in small.refusal(COMPLETIONS, body)[1]


def test_a_chunks_header_has_a_limit(small):
    with small.open_socket() as connection:
        connection.sendall(head(SGLANG, None, "Transfer-Encoding: chunked") + b"1;")
        sent = 0
        with contextlib.suppress(ConnectionError):
            while sent < 200 << 20:
                sent += connection.send(b"a" * (1 << 16))
        assert sent < 200 << 20


def test_an_image_tag_cannot_put_the_daemon_to_sleep(small):
    assert small.send("GET", "/release_memory_occupation").status_code == 405
    assert small.send("GET", "/flush_cache", headers={"Referer": "http://a/"}).status_code == 403


def test_a_paused_engine_returns_an_aborted_request_with_its_prompts_logprobs(small, background):
    # A stop string that never comes keeps its size from being known in advance.
    body = request_for(SGLANG, stop="never", **ENDLESS) | {"logprob_start_len": 0}
    reply = small.under_way(lambda: background(small.post, SGLANG, body))
    small.post("/pause_generation")
    wait_until(reply.done)
    small.post("/continue_generation")
    meta = reply.result()["meta_info"]
    assert (meta["finish_reason"]["type"], len(meta["input_token_logprobs"])) == (
        "abort",
        len(PROMPT),
    )


def test_a_refused_call_leaves_a_transfer_as_it_was(small):
    small.post("/start_weight_update")
    assert small.refusal("/resume", {"x": 1})[0] == 400
    assert small.read("/is_paused") == {"is_paused": True}
    for _ in range(2):
        small.post("/finish_weight_update", {"weight_version": "7"})
    assert small.read("/weight_info") == {"weight_version": "7"}
    assert small.read("/is_paused") == {"is_paused": False}
    assert small.refusal("/finish_weight_update", {"weight_version": "8"})[0] == 400
