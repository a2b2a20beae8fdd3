"""Whether two daemons may stand in for each other, given the same weights."""

import json
from collections.abc import Iterator
from typing import Any

_SAME_FIELDS = ("arithmetic", "max_model_len", "eos_token_ids", "has_tokenizer")


def difference(address: str, info: Any, other_address: str, other: Any) -> str | None:
    """A sentence on the first difference between two ServerInfos that can show in a result."""
    for name, own, theirs in _compared(info, other):
        if own != theirs:
            return (
                f"{name} is {own} at {address} and {theirs} at {other_address}; start every "
                "replica with the same model and flags, on the same kind of device"
            )
    return None


def _compared(info: Any, other: Any) -> Iterator[tuple[str, Any, Any]]:
    if info.numerics_fingerprint != other.numerics_fingerprint:
        own, theirs = (dict(_leaves(json.loads(each.numerics))) for each in (info, other))
        for name in own | theirs:
            yield f"the numerics differ: {name}", own.get(name, "unset"), theirs.get(name, "unset")
        yield "numerics_fingerprint", info.numerics_fingerprint, other.numerics_fingerprint
    for name in _SAME_FIELDS:
        yield name, getattr(info, name), getattr(other, name)
    if info.arithmetic == "unknown":
        yield "the arithmetic is unknown, and the device", info.device, other.device


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, f"{path}.{key}" if path else str(key))
    else:
        yield path, json.dumps(value)
