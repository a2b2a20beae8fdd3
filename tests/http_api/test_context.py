"""Requests at the edge of the context, and the words by which clients know them."""

import json
import re
import shutil

import pytest
from tokenizers import Tokenizer, processors

from tests.e2e.checkpoints import random_tokens
from tests.http_api.wire import (
    COMPLETIONS,
    SGLANG,
    SURFACES,
    TOKENS,
    Server,
    essence,
    request_for,
    tokens_and_bits,
)

CONTEXT = 64
MARK = 256
PLAIN = {"ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def short(folder, tokenizer, tmp_path_factory):
    """Its tokenizer puts <|mark|> before a text."""
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("context") / "model")
    marking = Tokenizer.from_str(tokenizer.to_str())
    marking.post_processor = processors.TemplateProcessing(
        "<|mark|> $A", special_tokens=[("<|mark|>", MARK)]
    )
    marking.save(str(copy / "tokenizer.json"))
    with Server(copy, "--enable-rl", f"--max-model-len={CONTEXT}") as running:
        yield running


def error_of(server, path, body):
    status, text = server.refusal(path, body)
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "BadRequestError")
    return error


def numbers(error, pattern):
    """verifiers and LiteLLM look for the first phrase, without regard to case."""
    assert f"this model's maximum context length is {CONTEXT} tokens" in error["message"].lower()
    return [int(each) for each in re.search(pattern, error["message"]).groups()]


@pytest.mark.parametrize("surface", SURFACES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [CONTEXT, CONTEXT + 9])
def test_a_prompt_that_leaves_no_room_is_refused_in_the_engines_words(
    short, surface, stream, length
):
    error = error_of(short, surface, request_for(surface, stream, random_tokens(length)))
    if surface == SGLANG:
        pattern = r"Input length \((\d+) tokens\) exceeds the maximum allowed length \((\d+) tokens"
        assert numbers(error, pattern) == [length, CONTEXT - 1]
    else:
        pattern = r"contains (\d+) input tokens.* longer than the maximum model length of (\d+)"
        assert numbers(error, pattern) == [length, CONTEXT]
    assert error["param"] == "input_tokens"


@pytest.mark.parametrize(("path", "key"), [(COMPLETIONS, "prompt"), (SGLANG, "text")])
@pytest.mark.parametrize("size", [100, 100_000])
def test_so_is_a_text_even_if_it_is_too_long_to_be_tokenized(short, path, key, size):
    error = error_of(short, path, {key: "a" * size})
    assert numbers(error, r"(?:contains |length \()(\d+)") == [101 if size == 100 else size]
    assert f"Shorten {key}," in error["message"]


def test_a_limit_past_the_context_is_refused_with_the_numbers_to_correct_it(short):
    prompt = random_tokens(50)
    error = error_of(short, COMPLETIONS, request_for(COMPLETIONS, prompt=prompt, max_tokens=15))
    pattern = r"requested (\d+) output tokens .* contains (\d+) input tokens, for a total of (\d+)"
    assert (numbers(error, pattern), error["param"]) == ([15, 50, 65], "max_tokens")

    error = error_of(short, SGLANG, request_for(SGLANG, prompt=prompt, max_tokens=15))
    pattern = r"total of (\d+) tokens: (\d+) tokens from the input messages and (\d+) tokens for"
    assert numbers(error, pattern) == [65, 50, 15]
    assert error["message"].startswith("Requested token count exceeds the model's maximum context")
    assert error["param"] == "sampling_params.max_new_tokens"


@pytest.mark.parametrize(
    ("surface", "limit"),
    [
        *((surface, {"max_tokens": 14}) for surface in SURFACES),
        *((surface, {}) for surface in SURFACES),
        *((surface, {"max_tokens": None}) for surface in SURFACES),
        (TOKENS, {"max_tokens": 2**31 - 1}),
        (TOKENS, {"max_tokens": 100, "min_tokens": 100}),
        (COMPLETIONS, {"max_tokens": 15, "truncate_prompt_tokens": -1}),
    ],
)
def test_otherwise_a_sample_ends_when_the_context_is_full(short, surface, limit):
    prompt = random_tokens(50)
    reply = short.post(surface, request_for(surface, prompt=prompt, **PLAIN, **limit))
    tokens, _, reason = essence(surface, [reply])
    least = {"min_tokens": 14, "min_tokens_bans_eos": True} if "min_tokens" in limit else {}
    [sample] = short.completions(prompt=prompt, max_tokens=14, **PLAIN, **least)
    assert (tokens, reason) == (tokens_and_bits(sample)[0], "length")


def test_each_prompt_of_a_batch_has_its_own_room(short):
    body = {"prompt": [random_tokens(length) for length in (10, 55, 63)], "return_token_ids": True}
    choices = short.post(COMPLETIONS, body | PLAIN)["choices"]
    assert [len(choice["token_ids"]) for choice in choices] == [16, 9, 1]


@pytest.mark.parametrize("surface", SURFACES)
def test_a_prompt_that_fills_the_context_can_be_scored(short, surface):
    body = request_for(surface, prompt=random_tokens(CONTEXT), max_tokens=0)
    assert essence(surface, [short.post(surface, body)]) == ([], [], "length")


def prompt_ids(server, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 1, "return_token_ids": True} | fields
    return server.post(COMPLETIONS, body)["choices"][0]["prompt_token_ids"]


def test_truncation_keeps_the_end_of_token_ids_unless_told_otherwise(short):
    ids = random_tokens(100)
    assert prompt_ids(short, ids, truncate_prompt_tokens=5) == ids[-5:]
    assert prompt_ids(short, ids, truncate_prompt_tokens=5, truncation_side="right") == ids[:5]
    assert prompt_ids(short, ids[:3], truncate_prompt_tokens=5) == ids[:3]
    assert prompt_ids(short, ids, truncate_prompt_tokens=-1) == ids[1 - CONTEXT :]
    assert prompt_ids(short, ids, truncate_prompt_tokens=-1, max_tokens=0) == ids[-CONTEXT:]
    for wrong in (-2, 0, CONTEXT + 1):
        body = {"prompt": ids, "truncate_prompt_tokens": wrong}
        assert error_of(short, COMPLETIONS, body)["param"] == "truncate_prompt_tokens"


@pytest.mark.parametrize("text", ["abcdef", "abc" + "€" * 50_000 + "def"])
def test_truncation_spares_what_the_tokenizer_adds(short, tokenizer, text):
    start, end = (tokenizer.encode(part).ids for part in ("abc", "def"))
    cut = {"truncate_prompt_tokens": 4}
    assert prompt_ids(short, text, **cut) == [MARK, *end]
    assert prompt_ids(short, text, **cut, truncation_side="right") == [MARK, *start]
    assert prompt_ids(short, text, truncate_prompt_tokens=3, add_special_tokens=False) == end


def test_a_text_gets_special_tokens_unless_it_declines_them(short, tokenizer):
    ids = tokenizer.encode("abc").ids
    for fields, expected in [({}, [MARK, *ids]), ({"add_special_tokens": False}, ids)]:
        assert prompt_ids(short, "abc", **fields) == expected
        assert short.post("/tokenize", {"prompt": "abc"} | fields)["tokens"] == expected
    echoed = short.post(COMPLETIONS, {"prompt": "abc", "echo": True, "max_tokens": 0})
    assert echoed["choices"][0]["text"] == "abc"
