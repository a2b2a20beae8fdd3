"""What a generating route's reply holds: kept sets, text, routes and a prompt's log-probs."""

import pytest

from tests.e2e.checkpoints import VOCAB, bits, random_tokens
from tests.http_api.wire import (
    COMPLETIONS,
    PROMPT,
    SGLANG,
    SHORT,
    TOKENS,
    Server,
    essence,
    int32s,
    kept_sets,
    request_for,
    tokens_and_bits,
)

TRUNCATED = SHORT | {"top_p": 0.7}
MARK = 256  # <|mark|>, a special token


@pytest.fixture(scope="module")
def bare(checkpoint):
    """It has no tokenizer, and its log-probs are raw."""
    with Server(checkpoint("llama")) as running:
        yield running


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("surface", [COMPLETIONS, TOKENS])
@pytest.mark.parametrize("asked", [True, False, None])
def test_kept_sets_come_on_request(server, surface, stream, asked):
    body = request_for(surface, stream, return_sampling_mask=asked, **TRUNCATED)
    events = server.post(surface, body) if stream else [server.post(surface, body)]
    masks = [mask for event in events for mask in event["choices"][0].get("sampling_mask") or []]
    [sample] = server.completions(**TRUNCATED)
    wanted = surface == TOKENS if asked is None else asked
    assert masks == (kept_sets(sample) if wanted else [])
    assert essence(surface, events)[:2] == tokens_and_bits(sample)


def test_kept_sets_are_refused_beside_logprobs_that_they_do_not_describe(bare):
    body = request_for(COMPLETIONS, return_sampling_mask=True, **TRUNCATED)
    status, text = bare.refusal(COMPLETIONS, body)
    assert (status, "--logprobs-mode" in text) == (400, True)
    [choice] = bare.post(COMPLETIONS, body | {"logprobs": None})["choices"]
    assert choice["sampling_mask"] == kept_sets(bare.completions(**TRUNCATED)[0])


def test_without_a_tokenizer_no_text_is_given_as_empty(bare):
    for stream in (False, True):
        replies = [
            bare.post(way, request_for(way, stream, **SHORT)) for way in (SGLANG, COMPLETIONS)
        ]
        sglang, vllm = replies if stream else [[reply] for reply in replies]
        assert not any("text" in event for event in sglang)
        assert {event["choices"][0]["text"] for event in vllm} == {None}
    body = request_for(SGLANG, **SHORT) | {"return_text_in_logprobs": True}
    assert "needs a tokenizer" in bare.refusal(SGLANG, body)[1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("skip", "keep", "text"),
    [(True, False, ""), (True, True, ""), (False, False, "<|mark"), (False, True, "<|mark|><|")],
)
def test_sglang_matches_stop_strings_in_special_tokens_and_before_the_minimum(
    server, stream, skip, keep, text
):
    only_marks = {"min_tokens": 5, "stop_token_ids": [*set(range(VOCAB)) - {MARK}]}
    options = {"stop": "|><|", "skip_special_tokens": skip, "no_stop_trim": keep}
    reply = server.post(SGLANG, request_for(SGLANG, stream, **only_marks, **options))
    reply = reply[-1] if stream else reply
    assert (reply["output_ids"], reply["text"]) == ([MARK, MARK], text)
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": "|><|"}


def test_vllm_matches_stop_strings_in_the_text_that_it_shows(server):
    body = request_for(COMPLETIONS, **SHORT | {"max_tokens": 1500})
    body |= {"stop": "<|mark", "include_stop_str_in_output": True}
    [skipped] = server.post(COMPLETIONS, body)["choices"]
    [shown] = server.post(COMPLETIONS, body | {"skip_special_tokens": False})["choices"]
    assert (MARK in skipped["token_ids"], skipped["finish_reason"]) == (True, "length")
    assert (shown["token_ids"][-1], shown["text"][-6:]) == (MARK, "<|mark")


@pytest.mark.parametrize("prompt", [{"input_ids": [5, 6, 7]}, {"text": "abc"}])
def test_logprob_start_len_may_reach_the_prompts_end_and_no_further(server, prompt):
    body = prompt | {"return_logprob": True, "sampling_params": {"max_new_tokens": 0}}
    for start in range(4):
        meta = server.post(SGLANG, body | {"logprob_start_len": start})["meta_info"]
        assert len(meta["input_token_logprobs"]) == 3 - start
    status, text = server.refusal(SGLANG, body | {"logprob_start_len": 4})
    assert (status, "logprob_start_len is 4" in text) == (400, True)


def test_a_request_for_no_tokens_gives_its_prompts_routes(server):
    body = request_for(SGLANG, max_tokens=0) | {"return_routed_experts": True}
    routes = int32s(server.post(SGLANG, body)["meta_info"]["routed_experts"]).reshape(-1, 3, 3)
    assert routes[:, [0, 2]].flatten().tolist() == list(server.score(PROMPT).routed_experts)


def test_a_prompt_whose_logprobs_take_several_messages_is_joined_in_order(server):
    prompt, start = random_tokens(1200), 1100
    score = server.score(prompt, top_logprobs=128)
    body = request_for(SGLANG, prompt=prompt, max_tokens=1)
    meta = server.post(SGLANG, body | {"logprob_start_len": start, "top_logprobs_num": 128})
    first, *rest = meta["meta_info"]["input_token_logprobs"]
    assert [entry[1] for entry in (first, *rest)] == prompt[start:]
    assert bits([entry[0] for entry in rest]) == bits(score.logprobs[start:])

    body = request_for(COMPLETIONS, prompt=prompt, max_tokens=0, echo=True, prompt_logprobs=128)
    [choice] = server.post(COMPLETIONS, body)["choices"]
    assert bits(choice["logprobs"]["token_logprobs"][1:]) == bits(score.logprobs)
    pairs = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    assert [entry[str(token)]["rank"] for token, entry in pairs] == list(score.ranks)
