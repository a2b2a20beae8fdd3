"""What has arrived of a Generate request, and the requests that would give the rest."""

import dataclasses
import secrets
from collections.abc import Iterable
from typing import Any

from lockstep._api import message


@dataclasses.dataclass
class _Sample:
    tokens: list[int]  # with any that the caller gave
    routes: int  # the positions whose routes have been passed on, or are not wanted
    begun: bool = False
    ended: bool = False
    weights: tuple[str, str] | None = None  # of its last span
    early_routes: list[int] = dataclasses.field(default_factory=list)


class Continuation:
    """Turns the messages of several daemons into those that one would have sent.

    A daemon sends a large step in pieces, with routes and the prompt's log-probs before the token.
    Those are held until the token comes, so that what has been passed on ends at a whole step.
    """

    def __init__(self, request: Any) -> None:
        self.request = request
        if not request.sampling.HasField("seed"):
            request.sampling.seed = secrets.randbits(63)
        self._prompt: list[int] = []  # once it has been passed on
        self._samples: dict[int, _Sample] = {}
        self._early_scores: Any = None

    @property
    def n(self) -> int:
        return int(self.request.sampling.n) if self.request.sampling.HasField("n") else 1

    @property
    def sequences(self) -> int:
        """How many samples have not ended."""
        return max(self.n, 0) - sum(sample.ended for sample in self._samples.values())

    def _unfinished(self) -> list[int]:
        return [i for i in range(self.n) if i not in self._samples or not self._samples[i].ended]

    def remaining(self) -> list[tuple[int, Any]]:
        """Requests for the rest, each with its first sample's index. Earlier calls are over."""
        self._early_scores = None
        for sample in self._samples.values():
            sample.early_routes.clear()
        if not any(sample.begun for sample in self._samples.values()):
            return [(0, self.request)]
        return [(index, self._request_for(index)) for index in self._unfinished()]

    def absorb(self, reply: Any, first_index: int, routes_per_token: int) -> Any | None:
        """Changes a daemon's message into the one to pass on, if there is any news."""
        if self._prompt:
            reply.ClearField("prompt_token_ids")
            reply.ClearField("cached_tokens")
        else:
            self._prompt = list(reply.prompt_token_ids)
        if reply.HasField("prompt_logprobs"):
            self._early_scores = self._early_scores or message("ScoreResponse")
            self._early_scores.MergeFrom(reply.prompt_logprobs)
            reply.ClearField("prompt_logprobs")
        for counts in reply.draft_counts:
            counts.index += first_index
        for place in reversed(range(len(reply.completions))):
            completion = reply.completions[place]
            completion.index += first_index
            if not self._absorb(completion, routes_per_token):
                del reply.completions[place]
            elif completion.index == 0 and self._early_scores is not None:
                reply.prompt_logprobs.CopyFrom(self._early_scores)
                self._early_scores = None
        return reply if reply.completions or reply.prompt_token_ids else None

    def aborted(self, prompt: Iterable[int]) -> Any:
        """The last message of a request that is aborted while it is on no replica."""
        seed = self.request.sampling.seed
        ends = [
            {"index": index, "seed": sample_seed(seed, index), "finish_reason": "abort"}
            for index in self._unfinished()
        ]
        prompt = [] if self._prompt else prompt
        return message("GenerateResponse", completions=ends, prompt_token_ids=prompt)

    def _absorb(self, completion: Any, routes_per_token: int) -> bool:
        sample = self._sample(completion.index)
        sample.tokens += completion.token_ids
        sample.ended = bool(completion.finish_reason)
        sample.early_routes += completion.routed_experts
        if not completion.token_ids and not sample.ended:
            return False
        sample.begun = True

        positions = len(self._prompt) + len(sample.tokens) - 1
        due = (positions - sample.routes) * routes_per_token
        completion.routed_experts[:] = sample.early_routes[:due]
        del sample.early_routes[:due]
        sample.routes = positions

        spans = completion.weight_versions
        if spans and (spans[0].weight_version, spans[0].weight_hash) == sample.weights:
            del spans[0]
        if spans:
            sample.weights = spans[-1].weight_version, spans[-1].weight_hash
        return True

    def _sample(self, index: int) -> _Sample:
        if index not in self._samples:
            given = list(self.request.output_token_ids)
            routes = len(self._prompt) + len(given) - 1 if given else 0
            self._samples[index] = _Sample(given, routes)
        return self._samples[index]

    def _request_for(self, index: int) -> Any:
        sample, request = self._sample(index), message("GenerateRequest")
        request.CopyFrom(self.request)
        request.ClearField("prompt")
        request.prompt_token_ids[:] = self._prompt
        request.output_token_ids[:] = sample.tokens
        request.sampling.n = 1
        request.sampling.seed = sample_seed(self.request.sampling.seed, index)
        if index > 0 or sample.begun:
            request.ClearField("prompt_logprobs")
        return request


def joined(replies: list[Any]) -> Any:
    """Generate's reply, from the messages of its stream."""
    whole = message("GenerateResponse")
    pieces: dict[int, list[Any]] = {}
    counts: dict[int, list[Any]] = {}
    for reply in replies:
        if reply.prompt_token_ids:
            whole.prompt_token_ids[:] = reply.prompt_token_ids
            whole.cached_tokens = reply.cached_tokens
        if reply.HasField("prompt_logprobs"):
            whole.prompt_logprobs.CopyFrom(reply.prompt_logprobs)
        for piece in reply.completions:
            pieces.setdefault(piece.index, []).append(piece)
        for piece in reply.draft_counts:
            counts.setdefault(piece.index, []).append(piece)
    for index in sorted(counts):
        whole.draft_counts.add(
            index=index,
            drafts=sum(piece.drafts for piece in counts[index]),
            draft_tokens=sum(piece.draft_tokens for piece in counts[index]),
            accepted_tokens=sum(piece.accepted_tokens for piece in counts[index]),
        )
    for index in sorted(pieces):
        completion = whole.completions.add()
        for piece in pieces[index]:
            completion.MergeFrom(piece)
        completion.text = "".join(piece.text for piece in pieces[index])
    return whole


def sample_seed(seed: int, index: int) -> int:
    """SampleSeed of runtime/engine/random.cc, which is Philox4x32-10 with the seed as its key."""
    if index == 0:
        return seed
    word = (1 << 32) - 1
    a, b, c, d, low, high = index, 1, 0, 0, seed & word, seed >> 32
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = second >> 32 ^ b ^ low, second & word, first >> 32 ^ d ^ high, first & word
        low, high = (low + 0x9E3779B9) & word, (high + 0xBB67AE85) & word
    return (a << 32 | b) >> 1
