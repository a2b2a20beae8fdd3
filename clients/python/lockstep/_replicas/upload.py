"""One stream of UpdateWeights messages, read once and sent to several replicas."""

import asyncio
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

from lockstep._errors import translated_errors
from lockstep._replicas.connection import Connection
from lockstep._updates import Outbox


class Uploads:
    """The slowest replica sets the pace, so memory stays bounded. One that fails drops out."""

    def __init__(
        self,
        targets: list[Connection],
        messages: Iterator[bytes],
        clock: int,
        on_read: Callable[[], None],
    ) -> None:
        self._outboxes = {
            each: Outbox(functools.partial(each.upload, clock=clock)) for each in targets
        }
        # Reading blocks, for as long as the caller's thread takes to produce a message.
        threading.Thread(target=self._copy, args=[messages], daemon=True).start()
        threading.Thread(target=self._await_metadata, args=[on_read], daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for outbox in self._outboxes.values():
            outbox.cancel()

    async def result(self, connection: Connection) -> Any:
        outbox, ended = self._outboxes[connection], asyncio.Event()
        loop = asyncio.get_running_loop()
        outbox.call.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
        try:
            await ended.wait()
        finally:
            outbox.cancel()
        with translated_errors():
            return outbox.call.result()

    def _copy(self, messages: Iterator[bytes]) -> None:
        going = list(self._outboxes.values())
        for message in messages:
            if not (going := [outbox for outbox in going if outbox.put(message)]):
                return
        for outbox in going:
            outbox.close()

    def _await_metadata(self, then: Callable[[], None]) -> None:
        for outbox in self._outboxes.values():
            outbox.call.initial_metadata()
        then()
