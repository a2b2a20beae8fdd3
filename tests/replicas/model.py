"""A trivial daemon behind an Endpoint's interface. Each wait lasts a random number of turns."""

import asyncio
import dataclasses
import itertools
import zlib

from lockstep import LockstepError, UnavailableError
from lockstep._api import message
from lockstep._replicas.connection import CLOCK_KEY, INSTANCE_KEY, STATE_KEY
from lockstep._replicas.continuation import sample_seed

POISON = 666  # A prompt that begins with it kills its daemon.

_instances = itertools.count()


def next_token(weights, seed, tokens):
    return zlib.crc32(repr((weights, seed, tokens)).encode()) % 50


def ends(token, generated, max_tokens):
    return "stop" if token == 0 else "length" if generated == max_tokens else ""


class ToyDaemon:
    """Its hash spells out its history. A position's route is its token, as is its log-prob."""

    def __init__(self, random):
        self.random, self.reachable, self.requests = random, True, 0
        self.restart()

    def restart(self):
        self.instance, self.weights, self.clock = str(next(_instances)), "0", 0

    async def turns(self, instance):
        for _ in range(self.random.randrange(4)):
            await asyncio.sleep(0)
        if not self.reachable or instance not in (None, self.instance):
            raise UnavailableError("gone", "UNAVAILABLE")

    async def answer(self, name, request, metadata):
        await self.turns(metadata.get(INSTANCE_KEY))
        labels = {"weight_version": self.weights, "weight_hash": self.weights}
        if name == "Inference.GetServerInfo":
            shape = {"moe_layers": 1, "experts_per_token": 1}
            info = message("ServerInfo", instance_id=self.instance, **shape, **labels)
            return info, {CLOCK_KEY: str(self.clock), STATE_KEY: "serving"}
        assert name == "Control.UpdateWeightsFromDisk"
        self.weights = f"{self.weights}+{request.path}" if request.partial else request.path
        self.clock = int(metadata[CLOCK_KEY])
        labels = dict.fromkeys(labels, self.weights)
        await self.turns(metadata[INSTANCE_KEY])  # The reply may be lost.
        return message("UpdateWeightsResponse", **labels), {}

    async def stream(self, request, metadata):
        instance, waiting = metadata[INSTANCE_KEY], []
        await self.turns(instance)
        self.requests += 1
        prompt = list(request.prompt_token_ids)
        if not prompt:
            raise LockstepError("the prompt is empty", "INVALID_ARGUMENT")
        self.reachable &= prompt[0] != POISON
        samples = [self._sample(request, index) for index in range(request.sampling.n)]
        while samples:
            await self.turns(instance)
            sample = self.random.choice(samples)
            if (piece := next(sample, None)) is None:
                samples.remove(sample)
            else:
                waiting.append(piece)
            if waiting and (not samples or self.random.random() < 0.6):
                yield _one_message(waiting, prompt)
                waiting, prompt = [], []

    def _sample(self, request, index):
        """Each step comes in pieces, as a large one does."""
        prompt, seed = list(request.prompt_token_ids), sample_seed(request.sampling.seed, index)
        tokens, labelled, reason = prompt + list(request.output_token_ids), None, ""
        while not reason:
            weights, generated = self.weights, len(tokens) - len(prompt)
            labels = {"weight_version": weights, "weight_hash": weights}
            if request.HasField("prompt_logprobs") and index == 0 and labelled is None:
                for token in prompt[1:]:
                    yield message("ScoreResponse", logprobs=[token], **labels)
            for token in tokens[-1:] if generated else tokens:
                yield message("Completion", index=index, seed=seed, routed_experts=[token])
            tokens.append(token := next_token(weights, seed, tokens))
            reason = ends(token, generated + 1, request.sampling.max_tokens)
            spans = [{"first_token": generated, **labels}] * (weights != labelled)
            news = {"token_ids": [token], "text": f"{token},", "weight_versions": spans}
            labelled = weights
            yield message("Completion", index=index, seed=seed, finish_reason=reason, **news)


def _one_message(pieces, prompt):
    reply, places = message("GenerateResponse", prompt_token_ids=prompt), {}
    for piece in pieces:
        if piece.DESCRIPTOR.name == "ScoreResponse":
            reply.prompt_logprobs.MergeFrom(piece)
            continue
        if piece.index not in places:
            places[piece.index] = reply.completions.add()
        text = places[piece.index].text + piece.text
        places[piece.index].MergeFrom(piece)
        places[piece.index].text = text
    return reply


@dataclasses.dataclass(frozen=True)
class ToyEndpoint:
    address: str
    daemon: ToyDaemon
    timeout: float | None = None

    def connect(self, *_):
        return self

    async def close(self):
        pass

    def call(self, _, name, request, metadata):
        return _Call(self.daemon, name, request, metadata)


class _Call:
    def __init__(self, daemon, *call):
        self._daemon, self._call = daemon, call

    def __await__(self):
        reply, self._trailers = yield from self._daemon.answer(*self._call).__await__()
        return reply

    def __aiter__(self):
        return self._daemon.stream(*self._call[1:])

    async def trailing_metadata(self):
        return self._trailers.items()

    def cancel(self):
        pass
