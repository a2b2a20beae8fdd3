"""Real daemons that a test may kill and restart, and ways to compare what they give."""

import asyncio
import contextlib
import dataclasses

import numpy as np

import lockstep
from tests.harness.daemon import TIMEOUT, Daemon

TOKENS = "generation_tokens_total"
_DEPEND_ON_LOAD = "cached_tokens", "draft_counts"


class Fleet(contextlib.ExitStack):
    def __init__(self, folder, count, *flags, **options):
        super().__init__()
        self._command, self._options = (folder, "--threads=1", *flags), options
        self.daemons = []
        for _ in range(count):
            self.add()

    def __getitem__(self, index):
        return self.daemons[index]

    def add(self, *flags):
        self.daemons.append(self._start(*flags))

    def client(self, kind=lockstep.Client, **options):
        addresses = [each.address for each in self.daemons]
        return self.enter_context(kind(addresses, **{"timeout": TIMEOUT} | options))

    def alone(self, index):
        """A client of that daemon only."""
        return self.enter_context(lockstep.Client(self[index].address, timeout=TIMEOUT))

    def kill(self, index):
        self[index].process.kill()
        self[index].process.wait()

    def restart(self, index, *flags):
        self.kill(index)
        self.daemons[index] = self._start(f"--port={self[index].address.split(':')[1]}", *flags)

    def tokens(self):
        return [each.metric(TOKENS) for each in self.daemons]

    def _start(self, *flags):
        daemon = Daemon(*self._command, *flags, **self._options)
        self.callback(daemon.process.wait)
        self.callback(daemon.process.kill)
        self.callback(daemon.channel.close)
        return daemon


class Blocking:
    """One AsyncClient behind Client's interface."""

    def __init__(self, *args, **kwargs):
        self._client = lockstep.AsyncClient(*args, **kwargs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def __getattr__(self, name):
        return lambda *args, **kwargs: asyncio.run(getattr(self._client, name)(*args, **kwargs))

    def stream(self, *args, **kwargs):
        pieces = self._client.stream(*args, **kwargs)
        with asyncio.Runner() as runner:
            while (piece := runner.run(_next(pieces))) is not None:
                yield piece


async def _next(pieces):
    return await anext(pieces, None)


def states(client):
    return [each.state for each in client.replicas()]


def exact(value):
    """Something that compares equal only if every bit does. What the load decides may differ."""
    if dataclasses.is_dataclass(value):
        return {k: exact(v) for k, v in vars(value).items() if k not in _DEPEND_ON_LOAD}
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    return list(map(exact, value)) if isinstance(value, list) else value


def whole(pieces):
    """The Generation that a stream's pieces add up to."""
    pieces, samples = list(pieces), {}
    for piece in pieces:
        for completion in piece.completions:
            samples.setdefault(completion.index, []).append(completion)
    scores = [piece.prompt_logprobs for piece in pieces if piece.prompt_logprobs]
    return lockstep.Generation(
        [token for piece in pieces for token in piece.prompt_token_ids],
        [_joined(samples[index]) for index in sorted(samples)],
        cached_tokens=0,
        prompt_logprobs=_joined(scores) if scores else None,
    )


def _joined(parts):
    fields = {}
    for name in vars(parts[0]):
        values = [getattr(each, name) for each in parts if getattr(each, name) is not None]
        if values and isinstance(values[0], np.ndarray):
            fields[name] = np.concatenate(values)
        elif values and isinstance(values[0], list):
            fields[name] = [item for value in values for item in value]
        elif values and name in ("text", "finish_reason"):
            fields[name] = "".join(values)
    return dataclasses.replace(parts[-1], **fields)
