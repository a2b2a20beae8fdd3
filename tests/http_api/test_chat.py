"""/v1/chat/completions, with the `openai` package, TRL's client, and Miles's requests."""

import base64
import io
import json
from unittest import mock

import numpy as np
import openai
import pytest
import transformers
from trl.generation import vllm_client

from tests.e2e.checkpoints import bits
from tests.http_api import chat_model
from tests.http_api.chat_model import ANSWER, CALL, CONTEXT, script_ids
from tests.http_api.wire import MODEL, Endpoint, Server, int32s, tokens_and_bits

pytestmark = pytest.mark.quick

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "What is {{ 2 + 40 }}? naïve 😀"}]
NUMBERS = {"type": "object", "properties": {"b": {"type": "integer"}, "a": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": NUMBERS}},
    {"type": "function", "function": {"description": "The time", "name": "now"}},
]
CALLS = [("add", '{"a": 2, "b": 40}'), ("now", "{}")]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    tokenizer = chat_model.write(folder)
    flags = ["--enable-rl", "--enable-return-routed-experts", "--trust-request-chat-template"]
    with Server(folder, *flags) as running:
        running.tokenizer = tokenizer
        yield running


@pytest.fixture
def client(chat):
    with openai.OpenAI(base_url=f"{chat.url}/v1", api_key="none", max_retries=0) as made:
        yield made


def reciting(chat, script):
    """Sampling fields under which the model begins that script, and then goes on by itself."""
    first = script_ids(chat.tokenizer, script)[0]
    return {"seed": 1, "max_tokens": 20, "logit_bias": {first: 10}, "presence_penalty": 2}


def prompt_ids(chat, messages, **options):
    options = {"add_generation_prompt": True, "return_dict": False} | options
    return chat.tokenizer.apply_chat_template(messages, **options)


def reply_to(chat, script, **fields):
    body = {"messages": QUESTION, "tools": TOOLS} | reciting(chat, script) | fields
    [choice] = chat.post(CHAT, body)["choices"]
    return choice


def calls_in(message):
    return [tuple(each["function"].values()) for each in message.get("tool_calls", [])]


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_runs_a_tool_loop_with_grpcs_logprobs(chat, client, stream):
    sent, meant, ids = list(QUESTION), list(QUESTION), []
    for script in (CALL, CALL, ANSWER):
        sampling = reciting(chat, script)
        options = {"model": MODEL, "messages": sent, "tools": TOOLS, "logprobs": True} | sampling
        if stream:
            chunks = list(client.chat.completions.create(**options, stream=True))
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in chunks:
                openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
                state.handle_chunk(chunk)
            [choice] = state.get_final_completion().choices
        else:
            reply = client.chat.completions.create(**options)
            openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
            [choice] = reply.choices
        entries = choice.logprobs.content

        tokens, logprobs = chat.expected(prompt=prompt_ids(chat, meant, tools=TOOLS), **sampling)
        assert tokens == script_ids(chat.tokenizer, script)
        assert bits([each.logprob for each in entries]) == logprobs
        text = "".join(script) + chat_model.END
        assert "".join(each.token for each in entries) == text
        assert bytes(byte for each in entries for byte in each.bytes) == text.encode()
        ids.append(tuple(logprobs))

        message = choice.message
        if script is ANSWER:
            assert (choice.finish_reason, message.content) == ("stop", "It is 42 €")
            assert not message.tool_calls
            break
        assert (choice.finish_reason, message.content) == ("tool_calls", "On it.")
        assert message.reasoning == message.reasoning_content == "Add them."
        assert [
            (each.function.name, each.function.arguments) for each in message.tool_calls
        ] == CALLS
        ids += [each.id for each in message.tool_calls]
        results = [
            {"role": "tool", "tool_call_id": each.id, "content": "42"}
            for each in message.tool_calls
        ]
        sent += [message, *results]
        calls = [{"name": name, "arguments": json.loads(arguments)} for name, arguments in CALLS]
        turn = {"content": "On it.", "reasoning_content": "Add them.", "tool_calls": calls}
        meant += [{"role": "assistant"} | turn, *results]
    assert len(set(ids)) == len(ids)  # so the log-probs do depend on the earlier turns


@pytest.mark.parametrize("stream", [False, True])
def test_a_group_has_grpcs_tokens_logprobs_and_routes(chat, stream):
    sampling = {"n": 3, "seed": 5, "max_tokens": 9, "temperature": 1.3, "ignore_eos": True}
    body = {"messages": QUESTION, "logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    body |= {"chat_template_kwargs": {"enable_thinking": False}, "stream": stream} | sampling
    if stream:
        body["stream_options"] = {"include_usage": True}
    events = chat.post(CHAT, body) if stream else [chat.post(CHAT, body)]
    prompt = prompt_ids(chat, QUESTION, enable_thinking=False)
    assert events[0]["prompt_token_ids"] == prompt
    assert events[-1]["usage"]["total_tokens"] == len(prompt) + 27
    for expected in chat.completions(prompt=prompt, top=2, **sampling):
        own = [c for event in events for c in event["choices"] if c["index"] == expected.index]
        if stream:
            assert own.pop(0)["delta"] == {"role": "assistant", "content": ""}
        entries = [entry for each in own for entry in each["logprobs"]["content"]]
        tokens = [token for each in own for token in each["token_ids"]]
        assert (tokens, bits([each["logprob"] for each in entries])) == tokens_and_bits(expected)
        top = [other["logprob"] for each in entries for other in each["top_logprobs"]]
        assert bits(top) == bits(expected.top_logprobs)
        assert [each["finish_reason"] for each in own] == [None] * (len(own) - 1) + ["length"]
        assert own[-1]["weight_versions"][0]["hash"] == expected.weight_versions[0].weight_hash
        files = [base64.b64decode(each["routed_experts"]) for each in own if each["routed_experts"]]
        routes = np.concatenate([np.load(io.BytesIO(each)) for each in files])
        assert routes[:, [0, 2]].ravel().tolist() == list(expected.routed_experts)


def test_the_openai_client_gathers_a_streamed_group_into_the_whole_reply(chat, client):
    options = {"model": MODEL, "messages": QUESTION, "n": 3, "logprobs": True}
    options |= reciting(chat, ANSWER)
    with client.chat.completions.stream(**options) as stream:
        gathered = stream.get_final_completion().choices
    whole = client.chat.completions.create(**options).choices
    assert [each.logprobs.content for each in gathered] == [each.logprobs.content for each in whole]
    assert [each.message.content for each in gathered] == [each.message.content for each in whole]


def test_a_request_says_what_is_parsed(chat):
    after = "".join(CALL).partition("</think>\n\n")[2]
    choice = reply_to(chat, CALL, tool_choice="none")
    assert (choice["message"]["content"], choice["finish_reason"]) == (after, "stop")
    assert reply_to(chat, CALL, tools=[])["message"]["content"] == after
    kept = reply_to(chat, CALL, separate_reasoning=False, skip_special_tokens=False)["message"]
    assert (kept["content"], kept["reasoning"]) == ("<think>\nAdd them.\n</think>\n\nOn it.", None)
    assert reply_to(chat, CALL, include_reasoning=False)["message"]["reasoning"] is None
    assert calls_in(reply_to(chat, CALL, parallel_tool_calls=False)["message"]) == CALLS[:1]


def test_a_call_that_is_cut_short_is_content(chat):
    choice = reply_to(chat, CALL, max_completion_tokens=5)
    assert (choice["finish_reason"], calls_in(choice["message"])) == ("length", CALLS[:1])
    assert choice["message"]["content"] == 'On it.\n<tool_call>\n{"name": "now"}\n</tool_'


def test_a_reply_goes_on_inside_the_reasoning_that_its_prompt_opened(chat):
    opened = {"logit_bias": {}, "seed": 1}
    ids = prompt_ids(chat, QUESTION) + script_ids(chat.tokenizer, CALL)[:1]
    assert reply_to(chat, CALL, input_ids=ids, **opened)["message"]["reasoning"] == "Add them."
    started = [*QUESTION, {"role": "assistant", "content": "<think>So:"}]
    fields = {"messages": started, "continue_final_message": True}
    message = reply_to(chat, CALL[1:], **fields)["message"]
    assert (message["reasoning"], calls_in(message)) == ("\nAdd them.", CALLS)


def test_miles_gets_sglangs_meta_info_for_its_own_tokens(chat):
    ids = prompt_ids(chat, QUESTION, tools=TOOLS)[3:]  # which no rendering would give
    sampling = {"temperature": 0.7, "top_p": 0.9}
    fields = {"model": "default", "input_ids": ids, "logprobs": True, "return_meta_info": True}
    fields |= {"no_stop_trim": False, "return_routed_experts": True, "routed_experts_start_len": 7}
    choice = reply_to(chat, CALL, **fields, **sampling, spaces_between_special_tokens=False)
    assert calls_in(choice["message"]) == CALLS
    [expected] = chat.completions("TEMPERATURE", ids, **reciting(chat, CALL), **sampling)
    meta = choice["meta_info"]
    logprobs, tokens, _ = zip(*meta["output_token_logprobs"], strict=True)
    assert (list(tokens), bits(logprobs)) == tokens_and_bits(expected)
    assert (meta["completion_tokens"], meta["prompt_tokens"]) == (len(tokens), len(ids))
    routes = int32s(meta["routed_experts"]).reshape(len(ids) + len(tokens) - 8, 3, -1)[:, [0, 2]]
    assert routes.ravel().tolist() == list(expected.routed_experts)[7 * routes[0].size :]


def test_trls_client_chats_with_a_template_of_its_own(chat):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{{ tools | tojson }}{{ sign }}"
    with mock.patch.object(vllm_client, "is_vllm_available", return_value=True):
        trl = vllm_client.VLLMClient(chat.url)
    with trl.session:
        options = {"tools": TOOLS, "chat_template": template, "n": 2, "max_tokens": 5}
        output = trl.chat(
            [QUESTION], **options, chat_template_kwargs={"sign": "!"}, generation_kwargs={"seed": 2}
        )
    prompt = prompt_ids(chat, QUESTION, tools=TOOLS, chat_template=template, sign="!")
    assert output["prompt_ids"] == [prompt]
    expected = chat.completions(prompt=prompt, n=2, max_tokens=5, seed=2)
    logprobs = [bits(np.ravel(each)) for each in output["logprobs"]]
    pairs = zip(output["completion_ids"], logprobs, strict=True)
    assert list(pairs) == [tokens_and_bits(each) for each in expected]


def test_tokenize_renders_messages_as_the_route_does(chat):
    sent = [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}, *QUESTION]
    meant = [{"role": "system", "content": "Be brief"}, *QUESTION]
    body = {"messages": sent, "tools": TOOLS, "reasoning_effort": "none"}
    expected = prompt_ids(chat, meant, tools=TOOLS, enable_thinking=False)
    assert chat.post("/tokenize", body)["tokens"] == expected
    asked = {"max_tokens": 0, "return_token_ids": True, "return_prompt_text": True}
    reply = chat.post(CHAT, body | asked | {"prompt_logprobs": 0})
    assert reply["prompt_token_ids"] == expected
    assert reply["prompt_text"] == chat.tokenizer.decode(expected)
    scores = [next(iter(each.values()))["logprob"] for each in reply["prompt_logprobs"][1:]]
    assert bits(scores) == bits(chat.score(expected).logprobs)


@pytest.mark.parametrize("limit", [None, CONTEXT])
def test_a_reply_ends_when_the_context_is_full(chat, limit):
    body = {"input_ids": [5] * (CONTEXT - 20), "ignore_eos": True, "max_tokens": limit}
    assert chat.post(CHAT, body)["usage"]["total_tokens"] == CONTEXT


def saying(content, **fields):
    return {"messages": [{"role": "user", "content": content} | fields]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": None}, "messages: expected a list"),
        ({"messages": []}, "messages"),
        ({"messages": ["hi"]}, "messages[0]: expected an object"),
        (saying("a", role=None), "messages[0].role"),
        (saying(5), "messages[0].content"),
        (saying([{"type": "image_url"}]), 'messages[0].content[0].type is "image_url"'),
        (saying([{"text": "a", "video": "b"}]), 'content[0] is a part of the kind "video"'),
        (saying("a", tool_calls=[{"function": 1}]), "messages[0].tool_calls[0].function.name"),
        (
            saying("a", tool_calls=[{"function": {"name": "f", "arguments": "{'a': 1}"}}]),
            "messages[0].tool_calls[0].function.arguments",
        ),
        (saying("a" * CONTEXT), "maximum context length is 2048"),
        (saying("a" * 5_000_000), "maximum context length is 2048"),
        (
            {"max_completion_tokens": CONTEXT, "return_meta_info": True},
            "Lower max_completion_tokens",
        ),
        ({"max_completion_tokens": -1}, "max_completion_tokens is -1"),
        ({"tools": [{"name": "f"}]}, "tools[0]"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "chat_template": "{{ messages }}"}, 'tool_choice is "auto"'),
        ({"chat_template": "{{ raise_exception('No.') }}"}, "No."),
        ({"chat_template": "{# #}"}, "messages is empty"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"input_ids": [10**6]}, "input_ids"),
        ({"return_routed_experts": True}, "return_meta_info"),
        ({"return_meta_info": True, "stream": True}, "return_meta_info"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_is_refused_by_name(chat, fields, words):
    status, text = chat.refusal(CHAT, {"messages": QUESTION} | fields)
    assert status == 400
    assert words in json.loads(text)["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_a_template_must_exist_and_a_requests_own_must_be_trusted(server, path):
    assert "--chat-template" in server.refusal(path, {"messages": QUESTION})[1]
    body = {"messages": QUESTION, "chat_template": "hi"}
    assert "--trust-request-chat-template" in server.refusal(path, body)[1]


def test_the_pretrained_model_answers_a_chat(text_daemon, pretrained):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 8, "return_token_ids": True}
    reply = Endpoint(f"http://{text_daemon.http_address}").post(CHAT, body)
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    assert reply["prompt_token_ids"] == tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert "Paris" in reply["choices"][0]["message"]["content"]
