"""The `openai` package against /v1."""

import openai
import pytest

from tests.e2e.checkpoints import bits
from tests.http_api.wire import CONTEXT, MODEL, PROMPT, SHORT, tokens_and_bits

# The package says so of every call to completions.
pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore:deprecated")]

TEXTS = ["Once upon a time", "naïve 😀"]
AS_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as made:
        yield made


@pytest.fixture
def complete(client):
    def create(prompt, extra=AS_IDS, **options):
        options = {"model": MODEL, "max_tokens": SHORT["max_tokens"], "seed": 1} | options
        extra = extra | {"ignore_eos": True}
        return client.completions.create(prompt=prompt, extra_body=extra, **options)

    return create


def test_the_model_is_listed(client):
    [card] = client.models.list()
    assert (card.id, card.object, card.max_model_len) == (MODEL, "model", CONTEXT)
    openai.types.Model.model_validate(card.to_dict())


@pytest.mark.parametrize("as_text", [True, False])
def test_choices_are_grouped_by_prompt(server, complete, tokenizer, as_text):
    prompts = [tokenizer.encode(text).ids for text in TEXTS]
    reply = complete(TEXTS if as_text else prompts, n=3, logprobs=0)
    openai.types.Completion.model_validate(reply.to_dict())
    expected = [(p, each) for p in prompts for each in server.completions(prompt=p, n=3, **SHORT)]
    assert [choice.index for choice in reply.choices] == [*range(6)]
    for choice, (prompt, sample) in zip(reply.choices, expected, strict=True):
        assert (choice.token_ids, bits(choice.logprobs.token_logprobs)) == tokens_and_bits(sample)
        assert (choice.prompt_token_ids, choice.text) == (prompt, sample.text)
        assert choice.finish_reason == "length"
    usage, read = reply.usage, sum(map(len, prompts))
    assert (usage.prompt_tokens, usage.completion_tokens) == (read, 6 * 12)
    assert usage.total_tokens == read + 6 * 12


@pytest.mark.parametrize("unset", [openai.omit, None])
def test_the_default_is_sixteen_tokens_and_no_logprobs(complete, unset):
    reply = complete(TEXTS[0], {}, max_tokens=unset)
    assert (reply.usage.completion_tokens, reply.choices[0].logprobs) == (16, None)


def test_the_likeliest_tokens_come_with_the_sampled_one(server, complete):
    [sample] = server.completions(top=3, **SHORT)
    logprobs = complete(PROMPT, logprobs=3).choices[0].logprobs
    assert logprobs.tokens == [f"token_id:{token}" for token in sample.token_ids]
    assert len(logprobs.top_logprobs) == len(logprobs.text_offset) == 12
    for i, top in enumerate(logprobs.top_logprobs):
        tokens = [sample.token_ids[i], *sample.top_token_ids[3 * i : 3 * i + 3]]
        values = bits([sample.logprobs[i], *sample.top_logprobs[3 * i : 3 * i + 3]])
        expected = {f"token_id:{t}": value for t, value in zip(tokens, values, strict=True)}
        assert {token: bits(value) for token, value in top.items()} == expected


def test_a_truncated_token_has_vllms_lowest_logprob(complete):
    logprobs = complete(PROMPT, AS_IDS | {"top_k": 1}, logprobs=2).choices[0].logprobs
    assert [sorted(top.values()) for top in logprobs.top_logprobs] == [[-9999, 0]] * 12


@pytest.mark.parametrize("max_tokens", [0, 12])
def test_echo_scores_the_prompt(server, complete, tokenizer, max_tokens):
    text = TEXTS[0]
    prompt = tokenizer.encode(text).ids
    [sample] = server.completions(prompt=prompt, **SHORT)
    [choice] = complete(text, {}, echo=True, logprobs=1, max_tokens=max_tokens).choices
    assert choice.text == text + (sample.text if max_tokens else "")
    assert choice.logprobs.tokens[: len(text)] == list(text)
    assert choice.logprobs.text_offset[: len(text)] == [*range(len(text))]
    first, *rest = choice.logprobs.token_logprobs
    assert (first, choice.logprobs.top_logprobs[0]) == (None, None)
    assert bits(rest) == bits([*server.score(prompt).logprobs, *sample.logprobs[:max_tokens]])


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text(complete, stream):
    text = complete(PROMPT, max_tokens=60).choices[0].text
    stop = next(each for each in text[5:] if each.isascii() and each not in text[:5])
    for extra, kept in [({}, ""), ({"include_stop_str_in_output": True}, stop)]:
        reply = complete(PROMPT, extra, max_tokens=60, stop=stop, stream=stream)
        choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
        assert "".join(choice.text for choice in choices) == text.partition(stop)[0] + kept
        assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", stop)


def test_a_stream_adds_up_to_the_reply(complete):
    options = {"n": 2, "logprobs": 1, "max_tokens": 40}
    whole = complete(TEXTS, **options)
    *chunks, last = complete(TEXTS, stream=True, stream_options={"include_usage": True}, **options)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
            joined = [each for part in parts for each in getattr(part.logprobs, name)]
            assert joined == getattr(choice.logprobs, name), name
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]


@pytest.mark.parametrize("stream", [False, True])
def test_errors_arrive_as_the_packages_own(complete, stream):
    with pytest.raises(openai.NotFoundError, match="other"):
        complete(PROMPT, model="other", stream=stream)
    with pytest.raises(openai.BadRequestError) as caught:
        complete(PROMPT, max_tokens=CONTEXT, stream=stream)
    assert "max_tokens" in caught.value.body["message"]
    assert (caught.value.type, caught.value.param) == ("BadRequestError", "max_tokens")
