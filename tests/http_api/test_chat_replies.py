"""A message that transformers renders with a real template is parsed back into that message."""

import json
import subprocess
from pathlib import Path

import pytest
import trl
from transformers.utils.chat_template_utils import render_jinja_template

from tests.harness.daemon import BUILD

pytestmark = pytest.mark.quick

TEMPLATES = {
    path.stem: path.read_text()
    for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
}
CALLING = [
    name
    for name, source in TEMPLATES.items()
    if name.startswith(("qwen", "glm")) and "<tool_call>" in source
]
QUESTION = {"role": "user", "content": "What of <think> and <tool_call>?"}
ARGUMENTS = {
    "code": '\n  if a < b:\n\tprint("é😀\\n {{ x }}")\n\n',
    "tags": "</tool_call> </parameter> </arg_value> </function> <tool_call> <think>",
    "digits": "007",
    "number_as_text": "12",
    "word": "None",
    "object_as_text": '{"a": 1}',
    "empty": "",
    "count": 123456789012345678901234567890,
    "ratio": -1.5e-07,
    "whole": 2.0,
    "flag": True,
    "nothing": None,
    "items": [1, "it's", 'a "b" \\ \x00 \U000e0001', False, None],
    "options": {"z": {"deep": []}, "a": "é"},
}
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
TYPES |= {dict: "object", type(None): ["string", "null"]}


def tool(name, arguments):
    properties = {key: {"type": TYPES[type(value)]} for key, value in arguments.items()}
    schema = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


TOOLS = [tool("files.run-it", ARGUMENTS), tool("now", {})]
CALLS = [call("files.run-it", ARGUMENTS), call("now", {})]


def render(name, messages, prompt=False):
    options = {"tools": TOOLS, "chat_template": TEMPLATES[name], "add_generation_prompt": prompt}
    return render_jinja_template([messages], bos_token="", **options)[0][0]


@pytest.fixture
def drive(tmp_path):
    def run(name, messages, **fields):
        (tmp_path / "chat_template.jinja").write_text("{% set bos_token = '' %}" + TEMPLATES[name])
        line = json.dumps({"messages": messages, "tools": TOOLS} | fields)
        command = [BUILD / "tests/bin/reply_driver", tmp_path]
        return json.loads(subprocess.check_output(command, input=line.encode()))

    return run


def test_every_family_is_covered():
    assert {"qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "glm4moe", "glm5"} <= set(CALLING)


@pytest.mark.parametrize("name", CALLING)
def test_tool_calls_survive_rendering_and_parsing_at_any_cut(drive, name):
    prompt = render(name, [QUESTION], prompt=True)
    for content in ("", "First, a\n\nlook."):
        message = {"role": "assistant", "content": content, "tool_calls": CALLS}
        thought = message | {"reasoning_content": "Use <tool_call>,\n\nor not?"}
        if render(name, [QUESTION, thought]).startswith(prompt):  # A model that may think
            message = thought
        whole = render(name, [QUESTION, message])
        assert whole.startswith(prompt)
        # A sample's text leaves out the token that ends it.
        reply = whole.removeprefix(prompt).removesuffix("<|im_end|>\n")
        reply = reply.removesuffix("<|observation|>")
        thinking = prompt.rstrip().endswith("<think>")

        answer = drive(name, [QUESTION], reply=reply, thinking=thinking)
        parsed = answer["message"]
        assert parsed["content"] == content
        assert parsed["reasoning"] == (thought["reasoning_content"] if "or not?" in reply else "")
        functions = [each["function"] for each in parsed["tool_calls"]]
        calls = [call(each["name"], json.loads(each["arguments"])) for each in functions]
        assert repr(calls) == repr(CALLS)  # 2.0 is not 2, nor True 1
        assert answer["rendered"] == whole


@pytest.mark.parametrize(
    ("name", "content", "as_text"),
    [
        ("deepseekv3", "", True),
        ("deepseek_r1_distill", None, True),
        ("glm4moe", "", False),
        ("gptoss", "", False),
        ("llama3_1", "", False),
        ("qwen3_5_think", "", False),
    ],
)
def test_openais_messages_become_what_the_template_takes(drive, name, content, as_text):
    arguments = {"code": "é", "count": 10**30}
    text = json.dumps(arguments)
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    sent = [
        {"role": "user", "content": parts, "name": None, "tool_calls": []},
        {"role": "assistant", "content": None, "tool_calls": [call("now", text)]},
    ]
    made = [call("now", text if as_text else arguments)]
    meant = [
        {"role": "user", "content": parts if name in ("glm4moe", "qwen3_5_think") else "One\ntwo"},
        {"role": "assistant", "content": content, "tool_calls": made},
    ]
    rendered = drive(name, sent)["rendered"]
    assert rendered == render(name, meant)
    assert str(10**30) in rendered


def test_a_tools_parts_are_text_and_empty_reasoning_hides_none(drive):
    turn = {"role": "assistant", "content": "", "reasoning_content": "Plan", "tool_calls": CALLS}
    parts = [{"type": "text", "text": "42"}]
    sent = [QUESTION, turn | {"reasoning": ""}, {"role": "tool", "content": parts}]
    meant = [QUESTION, turn, {"role": "tool", "content": "42"}]
    assert drive("glm4moe", sent)["rendered"] == render("glm4moe", meant)
