"""Chats that take real templates through their branches, as requests for chat_driver."""

import json

AWKWARD = (
    " \n\u00a0{{ 7 * 7 }} {% raise_exception('x') %} {# no #} 'single' \"double\" \\n \\ <b>&amp; "
    "<|im_end|> <|start_of_role|> <｜User｜> [gMASK] %s {0} \r\n\t\x00\x1b\x1f\x7f\x85\xad "
    "e\u0301 Straße İΣ 混合 \u200b\u2028\ufeff 👩\u200d👧 \U0010ffff\u3000\n "
)
ARGUMENTS = {
    "city": "Zürich",
    "note": AWKWARD,
    AWKWARD: "it's",
    "integers": [0, -1, 2**53 + 1, 2**63, -(2**63) - 1, 10**40],
    "floats": [0.1, -0.0, 1.0, 1e15, 1e16, 1e-4, 1e-5, 1 / 3, 5e-324, 1.7976931348623157e308],
    "big": 123456789012345678901234567890,
    "ratio": 2.50,
    "exact": True,
    "nothing": None,
    "nested": {"z": [], "a": {}, "items": [{"b": False, "quote": "'\""}]},
}


def tool(name, description, properties, **schema):
    parameters = {"type": "object", "properties": properties, **schema}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool(
        "get_weather",
        "The weather <now> & later.",
        {
            "city": {"type": "string", "description": 'It\'s a name, such as "Zürich".'},
            "unit": {"type": "string", "enum": ["°C", "°F"], "default": "°C"},
            "days": {"type": "integer", "minimum": 1, "default": 3},
        },
        required=["city"],
    ),
    tool("ping", "Takes nothing.", {}),
]
INTRICATE_TOOL = tool(
    "plan",
    AWKWARD,
    {
        "Zone": {"type": ["string", "null"], "nullable": True, "description": AWKWARD},
        "tags": {"type": "array", "items": {"type": "string"}},
        "anything": {"type": "array"},
        "steps": {
            "type": "array",
            "items": {
                "type": "object",
                "properties": {
                    "at": {"type": "number", "maximum": 1e21},
                    "on": {"type": "boolean"},
                },
                "required": ["at"],
            },
        },
        "items": {"type": "object", "properties": {"keys": {"type": "string"}}},
        "either": {"oneOf": [{"type": "string", "description": "A"}, {"type": "integer"}]},
        "any": {"anyOf": [{"type": "number"}, {"type": "null"}], "default": None},
    },
    required=["Zone", "steps"],
    additionalProperties=False,
)
KWARGS = [
    {"enable_thinking": False, "thinking": False},
    {"enable_thinking": True, "thinking": True, "thinking_mode": "thinking"},
    {"clear_thinking": False, "preserve_thinking": True, "truncate_history_thinking": False},
    {"reasoning_effort": "high", "model_identity": AWKWARD, "add_vision_id": True},
    {"reasoning_effort": "low", "tools_in_user_message": False, "date_string": "1 May 2024"},
    {"builtin_tools": ["browser", "python", "code_interpreter", "get_weather"]},
    {"documents": [{"title": "Sky", "text": AWKWARD}], "controls": {"citations": True}},
]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, arguments, identifier):
    return {
        "id": identifier,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def tool_round(number, arguments, result, content=""):
    identifier = f"call{number:05}"
    thought = {"reasoning_content": "I need the weather.", "thinking": "I need the weather."}
    calls = [call("get_weather", arguments, identifier)]
    return [
        say("assistant", content, tool_calls=calls, **({} if content else thought)),
        say("tool", result, tool_call_id=identifier, name="get_weather"),
    ]


def conversations():
    """Yields a name, messages and tools."""
    system, question = say("system", "Be brief."), say("user", "Is it warm?")
    answer, thanks = say("assistant", "Yes. "), say("user", "Thanks!")
    yield "one question", [question], None
    yield "turns", [system, question, answer, thanks], None
    yield "a finished turn", [question, answer], None
    yield "empty texts", [say(role, "") for role in ("system", "user", "assistant", "user")], []
    yield "awkward", [say(role, AWKWARD) for role in ("system", "user", "assistant", "user")], None
    yield "roles out of order", [answer, question, thanks, system, say("critic", "No.")], None
    yield "a developer", [say("developer", "Be brief."), question], TOOLS
    inline = say("assistant", "<think>\n Hm. \n</think>\n\nYes.")
    yield "reasoning in the content", [question, inline, thanks, inline], None
    apart = say("assistant", "Yes.", reasoning_content=AWKWARD, thinking=AWKWARD, reasoning=AWKWARD)
    yield "reasoning apart", [question, apart, thanks, apart], None
    parts = [{"type": "text", "text": AWKWARD}, {"type": "text", "text": "Two "}]
    yield "parts", [say(role, parts) for role in ("system", "user", "assistant")], None
    yield "an image", [say("user", [{"type": "image"}, parts[1]])], None
    yield "tools", [question], TOOLS
    yield "an intricate tool", [system, question], [INTRICATE_TOOL]
    yield "bare tools", [question], [each["function"] for each in TOOLS]
    for form, arguments in (("dict", ARGUMENTS), ("string", json.dumps(ARGUMENTS))):
        loop = [system, question, *tool_round(1, arguments, AWKWARD)]
        yield f"a call with a {form}", loop, TOOLS
        more = [answer, thanks, *tool_round(2, arguments, '{"t": 21.5}', "Again."), answer]
        yield f"two rounds with a {form}", loop + more, TOOLS
        calls = [call("get_weather", arguments, "call00001"), call("ping", arguments, "call00002")]
        results = [say("tool", each["id"], tool_call_id=each["id"]) for each in reversed(calls)]
        parallel = [question, say("assistant", "", tool_calls=calls), *results]
        yield f"parallel calls with a {form}", parallel, TOOLS
        silent = [question, say("assistant", None, tool_calls=calls[:1]), results[1]]
        yield f"no content with a {form}", silent, TOOLS
    yield "a structured result", [question, *tool_round(1, {"city": "Oslo"}, ARGUMENTS)], TOOLS
    yield "a result in parts", [question, *tool_round(1, {}, parts)], TOOLS


def requests():
    """By name."""
    made = {}
    for name, messages, tools in conversations():
        chat = {"messages": messages, "tools": tools}
        made[name] = {**chat, "add_generation_prompt": True}
        if messages[-1]["role"] == "assistant":
            made[f"{name}, whole"] = chat
            made[f"{name}, continued"] = {**chat, "continue_final_message": True}
    for kwargs in KWARGS:
        for name in ("reasoning apart", "two rounds with a dict"):
            made[f"{name}, {next(iter(kwargs.items()))}"] = {**made[name], "kwargs": kwargs}
    return made


def agent_chat(rounds, result_bytes, as_text=False):
    """A question, and then that many tool calls with their results."""
    line = 'def größe(x):  # "é" <b>\n'
    result = line * (result_bytes // len(line.encode()))
    messages = [say("system", "Be brief."), say("user", "Fix the bug.")]
    for number in range(rounds):
        arguments = {"city": f"City {number}", "days": number}
        messages += tool_round(number, json.dumps(arguments) if as_text else arguments, result)
    return {"messages": messages, "tools": TOOLS, "add_generation_prompt": True}
