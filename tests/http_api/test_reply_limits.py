"""The limits count a request as a whole and its reply as it is sent, and bound real memory."""

import pytest

from tests.bench import memory
from tests.http_api.wire import (
    COMPLETIONS,
    ENDLESS,
    PROMPT,
    SGLANG,
    SHORT,
    SURFACES,
    TOKENS,
    Server,
    request_for,
)

MIB = 1 << 20


@pytest.fixture(scope="module")
def small(folder):
    flags = ["--max-output-mb=1", "--max-queued-seqs=1000", "--max-queued-tokens=1000"]
    with Server(folder, "--enable-rl", *flags) as running:
        yield running


def with_top(surface, top, **sampling):
    """Each token has the log-probs of that many others."""
    if surface == SGLANG:
        return request_for(surface, **sampling) | {"top_logprobs_num": top}
    spelling = {"return_tokens_as_token_ids": True} if surface == COMPLETIONS else {}
    return request_for(surface, logprobs=top, **sampling) | spelling


def assert_never_fits(engine, surface, body, flag):
    status, text = engine.refusal(surface, body)
    assert (status, flag in text) == (400, True), text


@pytest.mark.parametrize(
    ("batch", "flag"),
    [
        ({"prompt": [[1]] * 11, "n": 100}, "--max-queued-seqs"),
        ({"prompt": [PROMPT] * 51}, "--max-queued-tokens"),
        ({"prompt": ["a" * 20] * 51}, "--max-queued-tokens"),
        ({"prompt": [[1]] * 100, "max_tokens": 1000}, "--max-output-mb"),
    ],
)
def test_a_batch_that_cannot_fit_as_a_whole_is_refused_before_it_runs(small, batch, flag):
    before = small.metric("prompt_tokens_total")
    assert_never_fits(small, COMPLETIONS, request_for(COMPLETIONS, **SHORT) | batch, flag)
    assert small.metric("prompt_tokens_total") == before


@pytest.mark.parametrize("surface", SURFACES)
def test_a_reply_that_is_sure_to_be_too_large_is_refused_before_it_runs(small, surface):
    before = small.metric("prompt_tokens_total")
    assert_never_fits(small, surface, request_for(surface, **ENDLESS), "--max-output-mb")
    assert small.metric("prompt_tokens_total") == before


@pytest.mark.parametrize("surface", SURFACES)
def test_the_output_limit_is_on_the_bytes_that_are_sent(server, small, surface):
    def body(n):
        return with_top(surface, 20, n=n, **SHORT)

    each = len(server.ok("POST", surface, json=body(50)).content) / 50
    assert len(small.ok("POST", surface, json=body(int(0.96 * MIB / each))).content) > 0.9 * MIB
    assert_never_fits(small, surface, body(int(1.04 * MIB / each)), "--max-output-mb")


def test_a_batch_ends_as_soon_as_its_kept_sets_pass_the_limit(small):
    """No one prompt's samples pass it."""
    body = request_for(COMPLETIONS, **SHORT | {"max_tokens": 400, "top_p": 0.99})
    body |= {"prompt": [[1]] * 40, "return_sampling_mask": True}
    before = small.metric("generation_tokens_total")
    assert_never_fits(small, COMPLETIONS, body, "--max-output-mb")
    small.wait_until_idle()
    assert 0 < small.metric("generation_tokens_total") - before < 40 * 400


def test_a_reply_that_passes_the_total_with_what_is_on_its_way_never_fits(folder):
    with Server(folder, "--enable-rl", "--max-total-output-mb=4") as engine:
        for n, tokens in [(4096, 2), (48, 120), (64, 120)]:
            body = request_for(TOKENS, n=n, max_tokens=tokens, top_p=0.999, ignore_eos=True)
            assert_never_fits(engine, TOKENS, body, "--max-total-output-mb")
            engine.wait_until_idle()


def test_kept_sets_that_nobody_asked_for_take_no_room(small):
    body = request_for(COMPLETIONS, **SHORT | {"n": 8, "max_tokens": 400, "top_p": 0.99})
    assert len(small.post(COMPLETIONS, body)["choices"]) == 8


@pytest.mark.parametrize("surface", SURFACES)
def test_a_reply_takes_about_three_times_its_size_at_most(folder, surface, sanitized):
    sampling = SHORT | {"n": 64, "max_tokens": 60}
    with Server(folder) as engine:
        engine.ok("POST", surface, json=with_top(surface, 0, **sampling))
        before = memory.resident(engine.process.pid, "VmHWM")
        size = len(engine.ok("POST", surface, json=with_top(surface, 128, **sampling)).content)
        assert sanitized or memory.resident(engine.process.pid, "VmHWM") - before < 3.5 * size
