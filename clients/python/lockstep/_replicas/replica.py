"""One address, and whichever daemon answers there."""

import asyncio
import logging
import math
import time

from lockstep._api import Endpoint
from lockstep._errors import LockstepError
from lockstep._replicas.connection import Connection

# What gRPC may report for a broken connection. A daemon gives some of them for other reasons.
BROKEN_CODES = ("UNAVAILABLE", "CANCELLED", "INTERNAL", "UNKNOWN")

_log = logging.getLogger("lockstep")


class Replica:
    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.address = endpoint.address
        self.connection: Connection | None = None
        self.failure: LockstepError | None = None  # of the last probe, if there is no connection
        self._endpoint, self._timeout = endpoint, timeout
        self._probe: asyncio.Task[None] | None = None
        self._probed_at = -math.inf

    @property
    def lost(self) -> bool:
        return self.failure is not None

    @property
    def denies(self) -> bool:
        """Whether a daemon is there, and turned the probe down, as it does one without a key."""
        silent = (*BROKEN_CODES, "DEADLINE_EXCEEDED")
        return self.failure is not None and self.failure.code not in silent

    @property
    def seconds_since_probe(self) -> float:
        """From its start."""
        return time.monotonic() - self._probed_at

    def probe(self) -> asyncio.Task[None]:
        """Starts one, unless one is under way."""
        if self._probe is None or self._probe.done():
            self._probe, self._probed_at = asyncio.create_task(self._look()), time.monotonic()
        return self._probe

    async def close(self) -> None:
        if self._probe is not None:
            self._probe.cancel()
            await asyncio.wait([self._probe])
        if self.connection is not None:
            await self.connection.close("the client was closed")

    async def _look(self) -> None:
        if self.connection is not None:
            failure = await _failure_of(self.connection)
            if failure is None:
                return
            _log.warning("lost the replica at %s: %s", self.address, failure)
            self.connection, self.failure = None, failure
            if failure.code == "DEADLINE_EXCEEDED":  # Any other may be due to a restart.
                return
        fresh, first = Connection(self._endpoint, self._timeout), not self.lost
        self.failure = await _failure_of(fresh)
        if self.failure is None:
            self.connection = fresh
        elif first:
            _log.warning("cannot reach the replica at %s: %s", self.address, self.failure)


async def _failure_of(connection: Connection) -> LockstepError | None:
    """Probes it, and closes it unless it answers."""
    try:
        await connection.probe()
    except LockstepError as error:
        await connection.close(str(error))
        return error
    except asyncio.CancelledError:
        await connection.close("the client was closed")
        raise
    return None
