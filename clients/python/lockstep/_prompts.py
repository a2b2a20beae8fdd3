"""The forms in which a caller may give a prompt, or several."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

TokenIds = Sequence[int] | Mapping[str, Any]
"""Token ids, or what a tokenizer or its apply_chat_template returns for one sequence."""

Prompt = str | TokenIds | Sequence[Mapping[str, Any]]
"""Text, token ids, or the messages of a chat."""

# A list, or what a tokenizer or its apply_chat_template returns for a batch.
TokenBatch = Sequence[TokenIds] | Mapping[str, Any]
Prompts = Sequence[Prompt] | Mapping[str, Any]


def as_list(ids: Any) -> list[Any]:
    """Takes arrays and tensors too."""
    return list(ids.tolist() if hasattr(ids, "tolist") else ids)


def is_chat(prompt: Any) -> bool:
    return not isinstance(prompt, Mapping) and len(prompt) > 0 and _is_message(prompt[0])


def token_ids(given: Any) -> list[int]:
    """Of one sequence, which may come as a batch of one."""
    if isinstance(given, str):
        raise TypeError("expected token ids, and got text; tokenize it first")
    ids = _unpadded(given) if isinstance(given, Mapping) else as_list(given)
    if not ids or _is_number(ids[0]):
        return ids
    if len(ids) == 1 and not isinstance(ids[0], str):
        return token_ids(ids[0])
    raise TypeError(
        f"expected one sequence, and got a list of {len(ids)}; use generate_batch or score_batch"
    )


def each_of(batch: Iterable[Any]) -> list[Any]:
    """Refuses one prompt, which would otherwise be taken apart."""
    if isinstance(batch, str):
        raise TypeError("expected a list of prompts, and got one string")
    prompts = _unpadded(batch) if isinstance(batch, Mapping) else as_list(batch)
    if prompts and (_is_number(prompts[0]) or _is_message(prompts[0])):
        what = "one chat" if _is_message(prompts[0]) else "the token ids of one"
        raise TypeError(f"expected a list of prompts, and got {what}; put it in a list")
    return prompts


def _is_number(value: Any) -> bool:
    return not isinstance(value, Iterable) or getattr(value, "ndim", None) == 0


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "input_ids" not in value


def _unpadded(encoding: Mapping[str, Any]) -> list[Any]:
    """A tokenizer's input_ids, of one sequence or of several, less what its mask hides."""
    if "input_ids" not in encoding:
        raise TypeError(
            f"a mapping must hold a tokenizer's input_ids, and this one has {list(encoding)}; "
            "a chat is a list of messages"
        )

    def visible(ids: list[Any], mask: list[Any]) -> list[Any]:
        pairs = zip(ids, mask, strict=True)
        if ids and not _is_number(ids[0]):
            return [visible(as_list(row), as_list(shown)) for row, shown in pairs]
        return [token for token, shown in pairs if shown]

    ids, mask = as_list(encoding["input_ids"]), encoding.get("attention_mask")
    return ids if mask is None else visible(ids, as_list(mask))
