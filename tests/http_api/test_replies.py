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
    [choice] = server.post(COMPLETIONS, body | {"return_token_ids": False})["choices"]
    assert bits(choice["logprobs"]["token_logprobs"][1:]) == bits(score.logprobs)
    pairs = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    assert [entry[str(token)]["rank"] for token, entry in pairs] == list(score.ranks)


def test_a_character_of_several_tokens_is_spelled_by_its_last(server, tokenizer):
    """The penalty lets each biased token come once, in the order of the biases."""
    tokens = tokenizer.encode("€B").ids
    order = {"logit_bias": dict(zip(map(str, tokens), (100, 80, 60, 40), strict=True))}
    body = order | {"prompt": "a", "temperature": 0, "repetition_penalty": 1000}
    body |= {"max_tokens": 4, "logprobs": 2}
    [choice] = server.post(COMPLETIONS, body)["choices"]
    spelled = ["", "", "€", "B"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("€B", spelled)
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1]
    events = server.post(COMPLETIONS, body | {"stream": True})
    assert [t for event in events for t in event["choices"][0]["logprobs"]["tokens"]] == spelled

    scored = {"prompt": tokens, "max_tokens": 0, "prompt_logprobs": 0}
    entries = server.post(COMPLETIONS, scored)["choices"][0]["prompt_logprobs"][1:]
    assert [each["decoded_token"] for entry in entries for each in entry.values()] == spelled[1:]


def test_tokens_that_are_spelled_alike_share_the_highest_logprob(server):
    body = request_for(COMPLETIONS, **SHORT | {"max_tokens": 40}, logprobs=128)
    by_text, by_id = (
        server.post(COMPLETIONS, body | {"return_tokens_as_token_ids": ids})["choices"][0]
        for ids in (False, True)
    )
    lists = by_text["logprobs"]
    rows = list(zip(lists["tokens"], lists["token_logprobs"], lists["top_logprobs"], strict=True))
    assert all(top[token] >= own for token, own, top in rows)
    assert any(top[token] > own for token, own, top in rows)
    best = [max(top.values()) for top in by_id["logprobs"]["top_logprobs"]]
    assert [max(top.values()) for _, _, top in rows] == best


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_repeats_special_tokens_and_the_offsets_count_in_its_text(server, tokenizer, as_ids):
    text = "<|mark|>é<|mark|>a"
    body = {"prompt": tokenizer.encode(text).ids if as_ids else text, "echo": True, "logprobs": 0}
    [choice] = server.post(COMPLETIONS, body | SHORT)["choices"]
    lists = choice["logprobs"]
    assert choice["text"].startswith(text)
    assert lists["tokens"][:5] == ["<|mark|>", "", "é", "<|mark|>", "a"]
    assert lists["text_offset"][:6] == [0, 8, 8, 9, 17, 18]


def test_with_token_ids_echo_gives_the_prompts_logprobs_apart(server):
    reply = server.post(COMPLETIONS, request_for(COMPLETIONS, echo=True, **SHORT))
    [sample], [choice] = server.completions(**SHORT), reply["choices"]
    assert (essence(COMPLETIONS, [reply])[:2], choice["text"]) == (
        tokens_and_bits(sample),
        sample.text,
    )
    scores = [each["logprob"] for entry in choice["prompt_logprobs"][1:] for each in entry.values()]
    assert bits(scores) == bits(server.score(PROMPT).logprobs)


def test_a_stream_has_the_prompts_logprobs_in_each_samples_first_event(server):
    """At 128 a position they take several messages."""
    prompt = random_tokens(600)
    body = {"prompt": prompt, "echo": True, "logprobs": 128, "n": 2} | SHORT
    events = [event["choices"][0] for event in server.post(COMPLETIONS, body | {"stream": True})]
    for choice in server.post(COMPLETIONS, body)["choices"]:
        parts = [part for part in events if part["index"] == choice["index"]]
        assert len(parts[0]["logprobs"]["tokens"]) > len(prompt)
        assert "".join(part["text"] for part in parts) == choice["text"]
        for name, whole in choice["logprobs"].items():
            assert [each for part in parts for each in part["logprobs"][name]] == whole, name

    scores = bits(server.score(PROMPT).logprobs)
    body = request_for(SGLANG, stream=True, n=2, **SHORT) | {"logprob_start_len": 0}
    for event in server.post(SGLANG, body):
        assert bits([each[0] for each in event["meta_info"]["input_token_logprobs"][1:]]) == scores

    body = request_for(TOKENS, stream=True, prompt_logprobs=0, **SHORT) | {"return_token_ids": True}
    first, *rest = server.post(TOKENS, body)
    entries = [each for entry in first["prompt_logprobs"][1:] for each in entry.values()]
    assert (bits([each["logprob"] for each in entries]), first["prompt_token_ids"]) == (
        scores,
        PROMPT,
    )
    assert not any("prompt_logprobs" in event or "prompt_token_ids" in event for event in rest)


@pytest.mark.parametrize("surface", [COMPLETIONS, TOKENS])
def test_each_event_can_count_its_choices_tokens(server, surface):
    options = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    *events, last = server.post(surface, request_for(surface, True, n=2, **SHORT) | options)
    counts = [0, 0]
    for event in events:
        [choice], usage = event["choices"], event["usage"]
        counts[choice["index"]] += len(choice["token_ids"])
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (20, counts[choice["index"]])
    assert (counts, last["usage"]["completion_tokens"]) == ([12, 12], 24)


def test_the_token_route_lists_the_sampled_token_first_and_says_what_stopped_it(server):
    [sample] = server.completions(top=40, **SHORT)
    stop = sample.token_ids[-1]
    body = request_for(TOKENS, logprobs=40, stop_token_ids=[stop], **SHORT)
    [choice] = server.post(TOKENS, body)["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)
    for i, entry in enumerate(choice["logprobs"]["content"]):
        ranks = dict(zip(sample.top_token_ids[40 * i : 40 * i + 40], range(1, 41), strict=True))
        own = (sample.token_ids[i], ranks.pop(sample.token_ids[i], None))
        listed = [(each["token_id"], each["rank"]) for each in entry["top_logprobs"]]
        assert ((entry["token_id"], entry["rank"]), listed) == (own, [own, *ranks.items()])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("start", [0, 7, len(PROMPT), -1])
def test_sglangs_routes_can_start_inside_the_prompt(server, stream, start):
    body = request_for(SGLANG, stream, **SHORT)
    body |= {"return_routed_experts": True, "routed_experts_start_len": start}
    reply = server.post(SGLANG, body)
    meta = (reply[-1] if stream else reply)["meta_info"]
    first = len(PROMPT) - 1 if start < 0 else start
    routes = int32s(meta["routed_experts"]).reshape(-1, 3, 3)[:, [0, 2]].flatten().tolist()
    assert routes == server.completions(**SHORT)[0].routed_experts[first * 6 :]
    assert meta.get("routed_experts_start_len", 0) == first


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_of_sglangs_batch_can_have_its_own_fields(server, stream):
    fields = {
        "input_ids": [PROMPT, PROMPT[:7], PROMPT[3:]],
        "rid": ["a", "b", "c"],
        "sampling_params": [
            {"max_new_tokens": 5, "sampling_seed": 1, "stop_token_ids": [*range(VOCAB)]},
            {"max_new_tokens": 3, "temperature": 0},
            {"max_new_tokens": 4, "sampling_seed": 2, "top_k": 3},
        ],
        "return_logprob": [True, False, True],
        "logprob_start_len": [-1, 0, 4],
        "top_logprobs_num": [2, 0, 1],
    }
    common = {"return_prompt_token_ids": True, "lora_path": [None] * 3}
    replies = server.post(SGLANG, fields | common | {"stream": stream})
    if stream:
        replies = [each for _, each in sorted({e.pop("index"): e for e in replies}.items())]
    assert [reply["prompt_token_ids"] for reply in replies] == fields["input_ids"]
    for i, reply in enumerate(replies):
        alone = server.post(SGLANG, {name: values[i] for name, values in fields.items()} | common)
        for each in (reply, alone):
            del each["meta_info"]["cached_tokens"]
        assert reply == alone
