"""Which replica takes a request: the one that has its prefix cached, or else the least busy."""

import array
import collections
import random
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import xxhash

from lockstep._replicas.connection import Connection

_BLOCK_BYTES = 128  # 16 token ids
_REMEMBERED_PROMPTS = 1 << 16
# A later turn stays with its conversation unless that replica is busier than the idlest by this.
_SPARE_SHARE, _SPARE_SEQUENCES = 0.25, 8


class Group:
    """The requests with one prompt. They share a replica for as long as anything holds this."""

    def __init__(self, prompt: bytes) -> None:
        self.prompt = prompt
        self.connection: Connection | None = None


class Placement:
    def __init__(self) -> None:
        self._groups: weakref.WeakValueDictionary[bytes, Group] = weakref.WeakValueDictionary()
        self._grouping = threading.Lock()
        # By the hash of a prompt's whole blocks, with the most recent last.
        self._earlier: collections.OrderedDict[int, Connection] = collections.OrderedDict()
        self._random = random.Random()  # The global one may be a trainer's, which must repeat.

    def group_of(self, fields: Mapping[str, Any]) -> Group:
        """Any thread may call it."""
        ids = fields.get("prompt_token_ids") or fields.get("token_ids") or ()
        prompt = fields.get("prompt", "").encode() or array.array("q", ids).tobytes()
        with self._grouping:
            return self._groups.setdefault(prompt, Group(prompt))

    def choose(self, group: Group, ready: list[Connection]) -> Connection:
        if group.connection in ready:
            assert group.connection is not None
            return group.connection
        least = min(each.load for each in ready)
        limit = least * (1 + _SPARE_SHARE) + _SPARE_SEQUENCES
        prefixes = _prefix_hashes(group.prompt)
        known = map(self._earlier.get, reversed(prefixes))
        chosen = next((each for each in known if each is not None), None)
        if chosen is None or chosen not in ready or chosen.load > limit:
            # At random, so that several clients do not all begin with the same replica.
            chosen = self._random.choice([each for each in ready if each.load == least])
        if prefixes:
            self._remember(prefixes[-1], chosen)
        group.connection = chosen
        return chosen

    def forget(self) -> None:
        """For when the prefix caches have been emptied."""
        self._earlier.clear()

    def _remember(self, prefix: int, connection: Connection) -> None:
        self._earlier[prefix] = connection
        self._earlier.move_to_end(prefix)
        if len(self._earlier) > _REMEMBERED_PROMPTS:
            self._earlier.popitem(last=False)


def _prefix_hashes(prompt: bytes) -> list[int]:
    digest, hashes = xxhash.xxh3_64(), []
    for end in range(_BLOCK_BYTES, len(prompt) + 1, _BLOCK_BYTES):
        digest.update(prompt[end - _BLOCK_BYTES : end])
        hashes.append(digest.intdigest())
    return hashes
