"""Chat templates in the daemon. tests/loaders/test_chat_template.py covers the rendering itself."""

import asyncio
import json
import shutil
import subprocess

import pytest
import transformers

import lockstep
from tests.e2e import checkpoints
from tests.e2e.test_cli import lockstep as run_cli
from tests.harness.daemon import BIN, Daemon, clean_environment
from tests.loaders import chats

pytestmark = pytest.mark.quick

HELLO = [chats.say("user", "Hi {{ 1 }}")]
TEMPLATE = (
    "{{ bos_token }}{{ mood }}{% for m in messages %}[{{ m.role }}]{{ m.content }}.{% endfor %}"
    "{{ tools | tojson if tools }}{{ '[assistant]' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    """Its tokenizer puts a BOS before a text, and so does its template."""
    path = shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp("chats") / "model")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=checkpoints.byte_tokenizer(),
        bos_token="<s>",
        add_bos_token=True,
        chat_template=TEMPLATE,
    ).save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def client(folder):
    flag = '--default-chat-template-kwargs={"mood": "calm"}'
    with Daemon(folder, flag) as daemon, lockstep.Client(daemon.address) as connected:
        connected.daemon = daemon
        yield connected


def test_a_chats_tokens_are_transformers(folder, client):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [chats.say("user", chats.AWKWARD), chats.say("assistant", "It is ")]
    tools = [{"default": chats.ARGUMENTS}]
    for ours, theirs in [
        ({}, {"add_generation_prompt": True}),
        ({"add_generation_prompt": False, "tools": tools}, {"tools": tools}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
        (
            {"chat_template_kwargs": {"mood": 1.0, "bos_token": ""}},
            {"add_generation_prompt": True, "mood": 1.0, "bos_token": ""},
        ),
    ]:
        theirs = {"mood": "calm"} | theirs
        text = tokenizer.apply_chat_template(messages, tokenize=False, **theirs)
        assert client.render_chat(messages, **ours) == text
        ids = tokenizer.apply_chat_template(messages, return_dict=False, **theirs)
        assert client.tokenize(messages, **ours) == ids
    with_bos = client.tokenize(HELLO, add_special_tokens=True)
    assert with_bos == [tokenizer.bos_token_id, *client.tokenize(HELLO)]
    assert client.info().has_chat_template


def test_the_async_client_renders_chats_too(client):
    async def both():
        async with lockstep.AsyncClient(client.daemon.address) as other:
            return await other.tokenize(HELLO), await other.render_chat(HELLO)

    assert asyncio.run(both()) == (client.tokenize(HELLO), "<s>calm[user]Hi {{ 1 }}.[assistant]")


def test_a_pretrained_models_chat_with_tools_has_transformers_tokens(pretrained, text_daemon):
    request = chats.requests()["two rounds with a dict"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    messages = request.pop("messages")
    with lockstep.Client(text_daemon.address) as client:
        ids = client.tokenize(messages, **request)
    assert ids == tokenizer.apply_chat_template(messages, return_dict=False, **request)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"chat_template": "x"}, "needs a daemon that was started with --trust-request-chat"),
        ({"chat_template_kwargs": '{"chat_template": "x"}'}, "--trust-request-chat-template"),
        ({"chat_template_kwargs": '{"messages": []}'}, "chat_template_kwargs cannot set messages"),
        ({"chat_template_kwargs": "[]"}, "chat_template_kwargs is a JSON array; expected an obj"),
        ({"messages": "[{'role': 1}]"}, "messages: line 1, column 3: JSON has no single quotes"),
        ({"messages": "[" * 1000}, "nested deeper than the limit of 64 levels"),
        ({"tools": "[" + "0," * 10**6 + "0]"}, "tools: holds more than the limit of 1000000 JSON"),
        ({"messages": "[]"}, "messages is empty"),
        ({"messages": '[{}, "Hi"]'}, "messages[1] is a JSON string; expected an object"),
        (
            {"messages": '[{"content": [{"type": "image"}]}]'},
            'content[0] is a part of the kind "im',
        ),
        ({"tools": "{}"}, "tools is a JSON object; expected a list"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "both set; choose one"),
        ({"messages": "[{}]", "continue_final_message": True}, "has no text to continue"),
    ],
)
def test_a_bad_chat_is_refused(client, fields, message):
    error = client.daemon.start(
        "Tokenize", chat={"messages": json.dumps(HELLO)} | fields
    ).exception()
    assert error.code().name == "INVALID_ARGUMENT"
    assert message in error.details()


def test_a_text_takes_no_chat(client):
    error = client.daemon.start("Tokenize", text="a", chat={"messages": "[{}]"}).exception()
    assert "text and chat are both set" in error.details()
    with pytest.raises(TypeError, match="tools is for a chat"):
        client.tokenize("a", tools=[])


def test_a_model_with_an_unusable_template_serves_all_else(folder, serve, tmp_path):
    shutil.copytree(folder, tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text("\n{{ messages | batch(2) }}")
    client = serve(tmp_path / "model", "--trust-request-chat-template")
    reason = "chat_template.jinja: line 2: the filter `batch` is outside the supported subset"
    assert reason in client.daemon.log
    assert not client.info().has_chat_template
    with pytest.raises(lockstep.LockstepError, match=f"{reason}.*--chat-template FILE"):
        client.tokenize(HELLO)
    assert client.generate("Hi", max_tokens=2, ignore_eos=True).completions[0].token_ids
    own = "{{ bos_token }}{{ messages | length }}"
    assert client.render_chat(HELLO, chat_template=own) == "<s>1"
    with pytest.raises(lockstep.InvalidRequestError, match="limit of 16777216 bytes"):
        client.render_chat(HELLO, chat_template="{{ 'a' * 10000 * 10000 }}")


def test_a_template_file_replaces_the_models(folder, serve, tmp_path):
    (tmp_path / "own.jinja").write_bytes(
        "\ufeff{{ bos_token }}\r\n{{ messages[0].role }}\r\n".encode()
    )
    client = serve(folder, "--chat-template", tmp_path / "own.jinja")
    assert client.render_chat(HELLO) == "<s>\nuser"


def test_a_bad_flag_stops_the_daemon(folder, tmp_path):
    (tmp_path / "broken.jinja").write_text("{% if %}")
    for flag, message in {
        f"--chat-template={tmp_path}/absent.jinja": f"--chat-template: {tmp_path}/absent.jinja",
        f"--chat-template={tmp_path}/broken.jinja": "broken.jinja: line 1: expected an expression",
        '--default-chat-template-kwargs={"a": False}': "column 7: JSON spells it false",
        '--default-chat-template-kwargs={"tools": []}': "kwargs cannot set tools",
    }.items():
        command = [BIN / "lockstepd", "--model", folder, "--device=cpu", "--port=0", flag]
        run = subprocess.run(
            command, capture_output=True, text=True, env=clean_environment(), timeout=60
        )
        assert run.returncode != 0
        assert message in run.stderr


def test_the_command_generates_from_a_chat(client):
    flags = ["--system", 'Say "é".', '--chat-template-kwargs={"mood": "!"}', "--max-tokens=1"]
    run = run_cli(client.daemon.address, "generate", "--chat", "Hi", "--json", *flags)
    prompt = json.loads(run.stdout)["prompt_token_ids"]
    assert client.detokenize(prompt) == '<s>![system]Say "é"..[user]Hi.[assistant]'
    refused = run_cli(client.daemon.address, "generate", "Hi", "--system=x", status=2)
    assert "--system requires --chat" in refused.stderr
