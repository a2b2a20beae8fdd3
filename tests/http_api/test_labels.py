"""A reply names the weights that computed each part of it, and no others."""

import pytest

from tests.e2e.checkpoints import bits, random_tokens
from tests.harness.daemon import wait_until
from tests.http_api.wire import (
    ENDLESS,
    PROMPT,
    SGLANG,
    SURFACES,
    TOKENS,
    WAYS,
    Server,
    essence,
    request_for,
)


@pytest.fixture(scope="module")
def chunked(folder):
    with Server(folder, "--enable-rl", "--max-num-batched-tokens=16") as running:
        yield running


@pytest.fixture
def engine(chunked, folder):
    update(chunked, folder, "old")
    return chunked


@pytest.fixture
def cold(server, trained_server):
    """By version, a daemon that has only ever had those weights."""
    return {"old": server, "new": trained_server}


def update(engine, path, version):
    engine.post("/update_weights_from_disk", {"model_path": str(path), "weight_version": version})


def label(cold, version):
    return {"version": version, "hash": cold[version].call("GetServerInfo").weight_hash}


def about_sample(surface, event):
    return event["meta_info"] if surface == SGLANG else event["choices"][0]


def scoring_request(surface, prompt, **sampling):
    if surface == SGLANG:
        return request_for(surface, prompt=prompt, **sampling) | {"logprob_start_len": 0}
    return request_for(surface, prompt=prompt, prompt_logprobs=0, **sampling)


def prompt_part(surface, reply):
    """The bits of the prompt's log-probs, and their label."""
    part = reply if surface == TOKENS else about_sample(surface, reply)
    if surface == SGLANG:
        logprobs = [entry[0] for entry in part["input_token_logprobs"][1:]]
    else:
        logprobs = [next(iter(each.values()))["logprob"] for each in part["prompt_logprobs"][1:]]
    return bits(logprobs), part["prompt_logprobs_weights"]


def abort(engine):
    engine.post("/abort_request", {"abort_all": True})


def let_each_advance(engine):
    before = engine.metric("generation_tokens_total")
    wait_until(lambda: engine.metric("generation_tokens_total") > before + 50)


def test_every_route_says_which_weights_gave_which_tokens(engine, cold, trained, background):
    calls = [background(engine.post, way[0], request_for(*way, **ENDLESS)) for way in WAYS]
    wait_until(lambda: engine.metric("num_requests_running") == len(WAYS))
    let_each_advance(engine)
    update(engine, trained, "new")
    let_each_advance(engine)
    abort(engine)
    for (surface, stream), call in zip(WAYS, calls, strict=True):
        events = call.result() if stream else [call.result()]
        tokens, logprobs, _ = essence(surface, events)
        spans = about_sample(surface, events[-1])["weight_versions"]
        middle = spans[0]["end"]
        assert spans == [
            label(cold, "old") | {"start": 0, "end": middle},
            label(cold, "new") | {"start": middle, "end": len(tokens)},
        ]
        for span in spans:
            scored = cold[span["version"]].score(PROMPT + tokens).logprobs[len(PROMPT) - 1 :]
            part = slice(span["start"], span["end"])
            assert logprobs[part] == bits(scored[part])


@pytest.mark.parametrize("surface", SURFACES)
def test_an_update_and_an_abort_after_the_first_token_leave_the_prompts_logprobs(
    engine, cold, trained, background, surface
):
    body = scoring_request(surface, PROMPT, **ENDLESS)
    call = engine.under_way(lambda: background(engine.post, surface, body))
    update(engine, trained, "new")
    let_each_advance(engine)
    abort(engine)
    expected = bits(cold["old"].score(PROMPT).logprobs), label(cold, "old")
    assert prompt_part(surface, call.result()) == expected
    assert essence(surface, [call.result()])[2] == "abort"


def test_an_update_during_the_prefill_starts_the_prompts_logprobs_again(
    engine, cold, trained, background
):
    prompt, before = random_tokens(6000), engine.metric("expert_tokens_total")
    call = background(engine.post, SGLANG, scoring_request(SGLANG, prompt, max_tokens=1))
    wait_until(lambda: engine.metric("expert_tokens_total") > before)
    update(engine, trained, "new")
    version = call.result()["meta_info"]["weight_version"]
    expected = bits(cold[version].score(prompt).logprobs), label(cold, version)
    assert prompt_part(SGLANG, call.result()) == expected


@pytest.mark.parametrize("surface", SURFACES)
def test_a_sample_that_no_weights_computed_has_no_label(engine, background, surface):
    engine.post("/pause")
    call = background(engine.post, surface, scoring_request(surface, PROMPT, **ENDLESS))
    wait_until(lambda: engine.metric("num_requests_waiting"))
    abort(engine)
    engine.post("/resume")
    about = about_sample(surface, call.result())
    assert about["weight_versions"] == []
    assert not {"weight_version", "prompt_logprobs_weights"} & {*about, *call.result()}
