"""The fields of a Tokenize request, which takes a text or a chat."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from lockstep import _prompts

Messages = Sequence[Mapping[str, Any]]


class ChatOptions(TypedDict, total=False):
    """As in transformers' apply_chat_template, but a generation prompt is added by default."""

    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    chat_template: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None


def chat_fields(messages: Messages, options: ChatOptions) -> dict[str, Any]:
    if isinstance(messages, str) or (len(messages) > 0 and not _prompts.is_chat(messages)):
        raise TypeError("a chat is a list of messages, each with a role and a content")
    if unknown := options.keys() - ChatOptions.__optional_keys__:
        raise TypeError(f"{min(unknown)} is not an option; chat_template_kwargs takes variables")
    fields: dict[str, Any] = {"messages": list(messages), **options}
    for name in ("messages", "tools", "chat_template_kwargs"):
        if fields.get(name) is not None:
            fields[name] = json.dumps(fields[name], ensure_ascii=False)
    return {"chat": {name: value for name, value in fields.items() if value is not None}}


def tokenize_fields(
    text: str | Messages, add_special_tokens: bool | None, options: ChatOptions
) -> dict[str, Any]:
    if not isinstance(text, str | bytes):
        return chat_fields(text, options) | {"add_special_tokens": add_special_tokens}
    if options:
        raise TypeError(f"{min(options)} is for a chat, and this is a text")
    return {"text": text, "add_special_tokens": add_special_tokens}
