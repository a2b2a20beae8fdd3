"""gpt-oss's replies are split into reasoning, content and calls, however they are cut."""

import json
import random
import re
import subprocess

import pytest
import transformers
from renderers.parsing import parse_gpt_oss

from tests.e2e import checkpoints
from tests.harness.daemon import BUILD
from tests.http_api.harmony_model import MARKERS

pytestmark = pytest.mark.quick

PROMPT = "<|start|>user<|message|>Hi<|end|><|start|>assistant"
NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
COMMENTARY = "<|channel|>commentary<|message|>"
CALL = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
CALL_HEADERS = [
    CALL,
    " to=functions.f<|channel|>commentary json<|message|>",
    "<|channel|>commentary to=functions.f<|constrain|>json<|message|>",
    "<|channel|>analysis to=functions.f<|message|>",
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    backend = checkpoints.byte_tokenizer()
    backend.add_special_tokens(MARKERS)
    made = transformers.TokenizersBackend(tokenizer_object=backend)
    made.path = tmp_path_factory.mktemp("harmony") / "tokenizer.json"
    backend.save(str(made.path))
    return made


def ids_of(tokenizer, text):
    """A marker between « and » is spelled with ordinary tokens."""
    pieces = enumerate(re.split("[«»]", text))
    return [
        token
        for i, each in pieces
        for token in tokenizer.encode(each, split_special_tokens=i % 2 == 1)
    ]


def parse(tokenizer, replies, prompt=PROMPT, **flags):
    shared = {"prompt": ids_of(tokenizer, prompt), "reasoning": True, "tool_calls": True} | flags
    lines = "\n".join(json.dumps(shared | {"reply": reply}) for reply in replies)
    command = [BUILD / "tests/bin/harmony_driver", tokenizer.path]
    return list(
        map(json.loads, subprocess.check_output(command, input=lines.encode()).splitlines())
    )


def parts(tokenizer, reply, **options):
    return parse(tokenizer, [ids_of(tokenizer, reply)], **options)[0]


def test_random_replies_are_read_as_prime_rls_renderers_read_them(tokenizer):
    rng = random.Random(1)
    words = ["é😀", " ", "\n", "to=functions.g", "final", '"', *(f"«{each}»" for each in MARKERS)]

    def text():
        return "[" + "".join(rng.choices(words, k=rng.randrange(6))) + "]"

    replies = []
    for _ in range(100):
        call = rng.choice(CALL_HEADERS) + json.dumps({"a": text()}, ensure_ascii=False) + "<|call|>"
        ending = rng.choice([[FINAL + text() + "<|return|>"], [call], [COMMENTARY + text(), call]])
        replies.append(
            ids_of(tokenizer, NEXT.join([ANALYSIS + text()] * rng.randrange(2) + ending))
        )
    ids = {f"{each[2:-2]}_id": tokenizer.convert_tokens_to_ids(each) for each in MARKERS}
    opening = ids_of(tokenizer, "<|start|>assistant")
    for reply, (reasoning, content, calls) in zip(replies, parse(tokenizer, replies), strict=True):
        theirs = parse_gpt_oss(tokenizer, opening + reply, **ids)
        assert (reasoning, content) == (theirs.reasoning_content or "", theirs.content)
        assert calls == [[each.name, each.raw] for each in theirs.tool_calls]


def test_messages_keep_their_space_and_a_newline_joins_them(tokenizer):
    messages = [ANALYSIS + " a\n", COMMENTARY + "b", ANALYSIS, ANALYSIS + "c", FINAL + "\nd "]
    assert parts(tokenizer, NEXT.join(messages)) == [" a\n\nc", "b\n\nd ", []]


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=f<|message|>",
        "<|channel|>commentary to=functions.f<|channel|>commentary<|message|>",
        " to=functions.f<|channel|>commentary to=functions.f json<|message|>",
        " to=functions.f<|message|>",
    ],
)
def test_a_call_survives_the_slips_that_the_model_makes_in_a_header(tokenizer, header):
    assert parts(tokenizer, header + '{"a": 1.0}') == ["", "", [["f", '{"a": 1.0}']]]


@pytest.mark.parametrize(
    "reply",
    [
        "No header at all",
        "<|channel|>final No marker",
        "<|channel|>anal",
        "Early" + FINAL + "late",
        "<|channel|>aside<|message|>a<|end|>",
        "«<|channel|>»analysis«<|message|>»a",
        CALL + '{"a": ',
        CALL + "[1]<|call|>",
        "<|channel|>commentary to=functions.<|message|>{}",
        "<|channel|>analysis to=python code<|message|>print(1)",
        "<|channel|>analysis to=browser.search<|message|>{}",
        "<|start|>functions.f to=assistant" + COMMENTARY + "{}<|end|>",
        "<|start|>user<|message|>a",
    ],
)
def test_what_cannot_be_read_is_content_as_it_was_written(tokenizer, reply):
    assert parts(tokenizer, reply) == ["", re.sub("[«»]", "", reply), []]


def test_a_message_that_is_left_open_ends_where_the_next_starts(tokenizer):
    assert parts(tokenizer, ANALYSIS + "a<|start|>assistant" + FINAL + "b") == ["a", "b", []]


def test_what_is_not_to_be_parsed_is_content_as_it_was_written(tokenizer):
    thought, call = ANALYSIS + "a<|end|>", "<|start|>assistant" + CALL + "{}"
    assert parts(tokenizer, thought + call, tool_calls=False) == ["a", call, []]
    assert parts(tokenizer, thought + call, reasoning=False) == ["", thought, [["f", "{}"]]]
    whole = thought + "<|start|>assistant" + FINAL + "b"
    assert parts(tokenizer, whole, reasoning=False) == ["", whole, []]


def test_a_reply_goes_on_from_any_place_at_which_its_prompt_ends(tokenizer):
    before = ANALYSIS + "ab" + NEXT + CALL + '{"c": 1}'
    for prompt, reply, expected in [
        (PROMPT + ANALYSIS + "a", before.removeprefix(ANALYSIS + "a"), "b"),
        (PROMPT + "<|channel|>", before.removeprefix("<|channel|>"), "ab"),
        (PROMPT.removesuffix("<|start|>assistant"), "<|start|>assistant" + before, "ab"),
        ("No marker", before, "ab"),
        (PROMPT + before.removesuffix("1}"), "1}", ""),
    ]:
        assert parts(tokenizer, reply, prompt=prompt) == [expected, "", [["f", '{"c": 1}']]]
    assert parts(tokenizer, "b", prompt=PROMPT + FINAL + "a") == ["", "b", []]


def test_a_broken_character_before_a_marker_does_not_move_it(tokenizer):
    cut = ids_of(tokenizer, ANALYSIS + "€")[:-1]
    assert parse(tokenizer, [cut + ids_of(tokenizer, NEXT + FINAL + "a")]) == [["\ufffd", "a", []]]


def test_any_tokens_give_the_same_parts_whole_and_streamed(tokenizer):
    rng = random.Random(2)
    pieces = [*MARKERS, *CALL_HEADERS, NEXT, ANALYSIS, FINAL, "{}", " ", "€", "assistant"]
    pieces = [ids_of(tokenizer, each) for each in pieces] + [tokenizer.encode("€")[:1]]
    replies = [[t for each in rng.choices(pieces, k=12) for t in each] for _ in range(500)]
    assert all(map(any, zip(*parse(tokenizer, replies), strict=True)))  # The driver compares them.
