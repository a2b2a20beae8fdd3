"""gpt-oss over /v1/chat/completions."""

import json

import openai
import pytest

from tests.http_api import harmony_model
from tests.http_api.harmony_model import ANSWER, CALL, reciting
from tests.http_api.wire import MODEL, Server

pytestmark = pytest.mark.quick

CHAT = "/v1/chat/completions"
QUESTION = {"role": "user", "content": "What is 2 + 40?"}
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"name": "add", "description": "Adds", "parameters": NUMBERS}
TOOLS = [{"type": "function", "function": ADD}]
SAID = "It is 42, <|end|> and all"  # whose marker is spelled with ordinary tokens


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    tokenizer = harmony_model.write(folder)
    with Server(folder) as running:
        running.tokenizer = tokenizer
        yield running


def prompt_ids(chat, messages, tools=TOOLS, **options):
    options = {"add_generation_prompt": True, "return_dict": False} | options
    return chat.tokenizer.apply_chat_template(messages, tools=tools, **options)


def reply_to(chat, script, **fields):
    body = {"messages": [QUESTION], "tools": TOOLS} | reciting(chat.tokenizer, script) | fields
    [choice] = chat.post(CHAT, body)["choices"]
    return choice


def outcome(choice):
    message = choice["message"]
    assert "tool_calls" not in message
    return message["reasoning"], message["content"], choice["finish_reason"]


def calling(*calls, **fields):
    made = [{"id": name, "function": {"name": name, "arguments": given}} for name, given in calls]
    return {"role": "assistant", "tool_calls": made} | fields


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_runs_a_tool_loop(chat, stream):
    def ask(messages, script):
        options = {"model": MODEL, "messages": messages, "tools": TOOLS, "n": 2, "logprobs": True}
        options |= {"reasoning_effort": "high", "extra_body": {"return_token_ids": True}}
        options |= reciting(chat.tokenizer, script)
        with openai.OpenAI(base_url=f"{chat.url}/v1", api_key="none", max_retries=0) as client:
            reply = client.chat.completions.create(**options, stream=stream)
            if stream:
                state = openai.lib.streaming.chat.ChatCompletionStreamState()
                for chunk in reply:
                    state.handle_chunk(chunk)
                reply = state.get_final_completion()
        for choice in reply.choices:
            assert [each.token for each in choice.logprobs.content] == script
        return reply.prompt_token_ids, reply.choices[1]

    prompt, choice = ask([QUESTION], CALL)
    assert prompt == prompt_ids(chat, [QUESTION], reasoning_effort="high")
    message = choice.message
    assert choice.finish_reason == "tool_calls"
    assert (message.reasoning, message.content) == ("Add them.", "On it.")
    [call] = message.tool_calls
    assert (call.function.name, call.function.arguments) == ("add", '{"a": 2, "b": 40}')

    result = {"role": "tool", "tool_call_id": call.id, "content": "42"}
    prompt, choice = ask([QUESTION, message, result], ANSWER)
    meant = calling(("add", {"a": 2, "b": 40}), thinking="Add them.\nOn it.")
    assert prompt == prompt_ids(chat, [QUESTION, meant, result], reasoning_effort="high")
    assert (choice.finish_reason, choice.message.content) == ("stop", SAID)
    assert choice.message.reasoning_content == "Add them."
    assert not choice.message.tool_calls


def test_a_request_says_what_is_parsed(chat):
    unparsed = "On it.\n" + "".join(CALL[12:-1])
    assert outcome(reply_to(chat, CALL, tool_choice="none")) == ("Add them.", unparsed, "stop")
    assert outcome(reply_to(chat, CALL, tools=[])) == ("Add them.", unparsed, "stop")
    assert outcome(reply_to(chat, ANSWER, include_reasoning=False)) == (None, SAID, "stop")
    whole = "".join(ANSWER[:-1])
    assert outcome(reply_to(chat, ANSWER, separate_reasoning=False)) == (None, whole, "stop")
    for kept in ({"skip_special_tokens": False}, {"include_stop_str_in_output": True}):
        assert outcome(reply_to(chat, ANSWER, **kept)) == ("Add them.", SAID, "stop")


def test_a_limit_or_a_stop_string_cuts_the_reply(chat):
    assert outcome(reply_to(chat, ANSWER, max_tokens=4)) == ("Add them.", "", "length")
    cut = "On it.\n" + "".join(CALL[12:-2])
    assert outcome(reply_to(chat, CALL, max_tokens=len(CALL) - 2)) == ("Add them.", cut, "length")
    stops = [".<|end|><|start|>user", "2, "]  # The first holds text back, and never comes.
    assert outcome(reply_to(chat, ANSWER, stop=stops)) == ("Add them.", "It is 4", "stop")


def test_a_call_ends_a_sample_unless_eos_is_ignored(chat):
    assert reply_to(chat, CALL)["stop_reason"] is None
    ended = reply_to(chat, CALL, return_meta_info=True)["meta_info"]["finish_reason"]
    assert ended == {"type": "stop", "matched": chat.tokenizer.convert_tokens_to_ids("<|call|>")}
    choice = reply_to(chat, CALL, ignore_eos=True)
    assert choice["finish_reason"] == "length"
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "add"


def test_a_reply_continues_the_final_message(chat):
    started = [QUESTION, {"role": "assistant", "content": "So: It is 42, <|"}]
    choice = reply_to(chat, ANSWER, messages=started, continue_final_message=True)
    assert outcome(choice) == (None, "end|> and all", "stop")


def test_nothing_that_the_template_passes_over_is_lost(chat):
    results = [{"role": "tool", "tool_call_id": name, "content": name * 2} for name in "fg"]
    sent = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": [{"type": "text", "text": "Be kind."}]},
        QUESTION,
        calling(("f", "{}"), ("g", '{"a": 1}'), reasoning_content="Both"),
        *reversed(results),
    ]
    meant = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        QUESTION,
        calling(("f", {}), thinking="Both"),
        results[0],
        calling(("g", {"a": 1})),
        results[1],
    ]
    tools = [{"type": "function", "function": {"name": "f"}}]
    described = [{"type": "function", "function": {"name": "f", "description": ""}}]
    expected = prompt_ids(chat, meant, described)
    assert chat.post("/tokenize", {"messages": sent, "tools": tools})["tokens"] == expected
    sent[-2:] = [{"role": "tool", "content": each["content"]} for each in results]
    assert chat.post("/tokenize", {"messages": sent, "tools": tools})["tokens"] == expected


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"reasoning_effort": "none"}, 'reasoning_effort is "none"; this model knows "low"'),
        ({"chat_template_kwargs": {"reasoning_effort": 3}}, "reasoning_effort"),
        ({"messages": [QUESTION, QUESTION | {"role": "system"}]}, 'messages[1].role is "system"'),
        ({"messages": [QUESTION | {"role": "tool"}]}, "no previous assistant message"),
        ({"messages": []}, "messages is empty"),
    ],
)
def test_a_bad_chat_is_refused_by_name(chat, fields, words):
    status, text = chat.refusal(CHAT, {"messages": [QUESTION]} | fields)
    assert status == 400
    assert words in json.loads(text)["error"]["message"]


def test_a_reply_that_was_left_as_written_can_be_sent_back(chat):
    def next_prompt(**fields):
        reply = reply_to(chat, ANSWER, **fields)["message"]
        body = {"messages": [QUESTION, reply, QUESTION], "max_tokens": 1, "return_token_ids": True}
        return reply["content"], chat.post(CHAT, body)["prompt_token_ids"]

    (written, from_written), (_, from_parsed) = next_prompt(separate_reasoning=False), next_prompt()
    assert "<|channel|>analysis<|message|>" in written
    assert from_written == from_parsed
