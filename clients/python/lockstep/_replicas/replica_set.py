"""Gives the clients calls that look like those of one daemon, from any thread or event loop."""

import asyncio
import concurrent.futures
import functools
import itertools
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any

from lockstep import _api
from lockstep._replicas.connection import Connection
from lockstep._replicas.pool import Pool
from lockstep._replicas.router import Emit

Future = concurrent.futures.Future[Any]

_UPDATES = ("Control.UpdateWeightsFromDisk", "Control.CommitUpdate", "Control.SetWeightVersion")
_OPENING = threading.Lock()  # No set holds it, so that an unused one can be pickled.


@functools.cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """A blocking stream would need a thread, and a batch has thousands. All sets share this one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="lockstep-replicas", daemon=True).start()
    return loop


class ReplicaSet:
    """Every method returns at once, with a concurrent future unless it says otherwise."""

    def __init__(self, endpoints: list[_api.Endpoint], replica_timeout: float) -> None:
        self._settings = endpoints, replica_timeout
        self._pool: Pool | None = None

    def start(self, name: str, request: Any) -> Any:
        """As Endpoint.call, but the errors are LockstepErrors."""
        pool = self._opened()
        if name == "Control.UpdateWeights":
            return _Upload(pool, request)
        proto = _api.request(name, request)
        if name == "Inference.GetServerInfo":
            return pool.submit(pool.info)
        if name in _UPDATES:
            return pool.submit(pool.commander.update, name, proto)
        if name == "Inference.Abort" or name.startswith("Control."):
            return pool.submit(pool.commander.command, name, proto)
        if name in ("Inference.Tokenize", "Inference.Detokenize"):
            return pool.submit(pool.router.ask, name, proto)
        group = pool.router.placement.group_of(request)
        if name == "Inference.GenerateStream":
            return Stream(pool, functools.partial(pool.router.stream, proto, group))
        if name == "Inference.Generate":
            return pool.submit(pool.router.generate, proto, group)
        return pool.submit(pool.router.compute, name, proto, group)

    def groups_of(self, requests: Sequence[Mapping[str, Any]]) -> object:
        """While the result is held, those of the requests that have one prompt share a replica."""
        return list(map(self._opened().router.placement.group_of, requests))

    def states(self) -> Future:
        pool = self._opened()
        return pool.submit(pool.states)

    def wait_until_ready(self, timeout: float) -> Future:
        pool = self._opened()
        return pool.submit(pool.wait_until_ready, timeout, timed=False)

    def receivers(self, manifest: Mapping[str, Any]) -> Future:
        pool = self._opened()
        return pool.submit(pool.commander.receivers, _api.message("Manifest", **manifest))

    def join_broadcast(self, receivers: list[Connection], **fields: Any) -> Future:
        pool = self._opened()
        return pool.submit(pool.commander.join_broadcast, receivers, fields)

    def close(self) -> Future:
        pool, self._pool = self._opened(), None
        return asyncio.run_coroutine_threadsafe(pool.close(), pool.loop)

    def _opened(self) -> Pool:
        with _OPENING:
            self._pool = self._pool or Pool(*self._settings, _loop_of(os.getpid()))
            return self._pool


class Stream:
    """The messages of a request, for `for` or `async for`. It reads ahead by one."""

    def __init__(self, pool: Pool, produce: Callable[[Emit], Coroutine[Any, Any, None]]) -> None:
        self._loop = pool.loop
        self._queue: asyncio.Queue[Any] = asyncio.Queue()
        self._call = pool.submit(produce, self._emit)
        self._call.add_done_callback(
            lambda _: self._loop.call_soon_threadsafe(self._queue.put_nowait, None)
        )

    def __iter__(self) -> Iterator[Any]:
        while (reply := self._next().result()) is not None:
            yield reply
        self._call.result()

    async def __aiter__(self) -> AsyncIterator[Any]:
        while (reply := await asyncio.wrap_future(self._next())) is not None:
            yield reply
        self._call.result()

    def cancel(self) -> None:
        self._call.cancel()

    async def _emit(self, reply: Any) -> None:
        self._queue.put_nowait(reply)
        await self._queue.join()

    def _next(self) -> Future:
        async def take() -> Any:
            reply = await self._queue.get()
            self._queue.task_done()
            return reply

        return asyncio.run_coroutine_threadsafe(take(), self._loop)


class _Upload:
    """A future, with the one other method of a gRPC call that an update uses."""

    def __init__(self, pool: Pool, messages: Iterator[bytes]) -> None:
        first, self._read = next(messages), threading.Event()
        manifest = _api.message("UpdateWeightsRequest").FromString(first).manifest
        every = itertools.chain([first], messages)
        self._future = pool.submit(pool.commander.upload, manifest, every, self._read.set)
        self._future.add_done_callback(lambda _: self._read.set())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._future, name)

    def initial_metadata(self) -> None:
        self._read.wait()
