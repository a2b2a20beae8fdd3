"""A connection to one run of one daemon. It never reaches that daemon's successor."""

import asyncio
import dataclasses
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

import grpc

from lockstep._api import Endpoint
from lockstep._errors import LockstepError, UnavailableError, translated_errors

Result = TypeVar("Result")

# The metadata of server/grpc/replica_metadata.h
INSTANCE_KEY = "lockstep-instance-id"
CLOCK_KEY = "lockstep-update-clock"
STATE_KEY = "lockstep-state"


@dataclasses.dataclass(frozen=True)
class Report:
    """What a daemon says about itself."""

    info: Any  # a ServerInfo message
    clock: int  # of its last update, or 0
    state: str  # "serving", "asleep" or "draining"

    @property
    def paused(self) -> bool:
        """Unlike `info.paused`, it also holds while a pause waits for requests."""
        return bool(self.info.pause_holders or self.info.open_update_id)


class Connection:
    """Once the daemon has answered, every call names its instance, which any other refuses."""

    report: Report  # the one that the roster has judged
    latest: Report

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.address = endpoint.address
        self.closed = False
        self.load = 0  # the sequences that this client has in flight there
        self.last_whole: Report | None = None  # the last judged one that had a hash
        self.reports = 0  # how many have been judged
        self.last_unpaused = 0  # that count, when one last showed no pause
        self._endpoint, self._timeout = endpoint, timeout
        milliseconds = max(round(timeout * 1000), 2000)  # The daemon takes one ping a second.
        self._options = {
            "grpc.keepalive_time_ms": milliseconds,
            "grpc.keepalive_timeout_ms": milliseconds,
            "grpc.use_local_subchannel_pool": 1,  # so as not to inherit an earlier one's backoff
        }
        self._channel = endpoint.connect(grpc.aio, self._options)
        self._metadata: dict[str, str] = {}
        self._requests: set[asyncio.Task[Any]] = set()
        self._commands: set[asyncio.Task[Any]] = set()
        self._why_cancelled = ""

    async def probe(self) -> None:
        brief = dataclasses.replace(self._endpoint, timeout=self._timeout)
        call = brief.call(self._channel, "Inference.GetServerInfo", {}, self._metadata)
        with translated_errors():
            info = await call
        said = dict(iter(await call.trailing_metadata()))
        if CLOCK_KEY not in said:
            raise LockstepError(
                f"its release, {info.version}, cannot serve as a replica; upgrade the daemon",
                "FAILED_PRECONDITION",
            )
        self._metadata = {INSTANCE_KEY: info.instance_id}
        self.latest = Report(info, int(said[CLOCK_KEY]), said[STATE_KEY])

    def adopt_latest(self) -> None:
        self.report, self.reports = self.latest, self.reports + 1
        if self.report.info.weight_hash:
            self.last_whole = self.report
        if not self.report.paused:
            self.last_unpaused = self.reports

    def start(self, name: str, request: Any, clock: int | None = None) -> Any:
        """A grpc.aio call."""
        return self._endpoint.call(self._channel, name, request, self._metadata_with(clock))

    async def call(self, name: str, request: Any, clock: int | None = None) -> Any:
        with translated_errors():
            return await self.start(name, request, clock)

    def upload(self, messages: Iterator[bytes], clock: int) -> Any:
        """A blocking call of UpdateWeights, on a channel of its own that probes do not wait behind.

        grpc.aio would report a failed write in place of the daemon's reason for refusing.
        """
        channel = self._endpoint.connect(grpc, self._options)
        metadata = self._metadata_with(clock)
        call = self._endpoint.call(channel, "Control.UpdateWeights", messages, metadata)
        loop = asyncio.get_running_loop()
        call.add_done_callback(lambda _: loop.call_soon_threadsafe(channel.close))
        return call

    async def run(self, work: Coroutine[Any, Any, Result], *, is_request: bool) -> Result:
        """Raises UnavailableError if the connection is closed first, or the request is evicted."""
        tasks = self._requests if is_request else self._commands
        task, caller = asyncio.create_task(work), asyncio.current_task()
        tasks.add(task)
        if self.closed:
            task.cancel()
        try:
            return await task
        except asyncio.CancelledError:
            raise UnavailableError(self._why_cancelled, "UNAVAILABLE") from None
        finally:
            tasks.discard(task)
            if caller is not None and caller.cancelling():  # even if the work failed meanwhile
                raise asyncio.CancelledError

    def evict(self, why: str) -> None:
        """Makes the requests in flight go elsewhere."""
        self._why_cancelled = why
        for task in self._requests:
            task.cancel()

    async def close(self, why: str) -> None:
        self.closed = True
        self.evict(why)
        for task in self._commands:
            task.cancel()
        await self._channel.close()

    def _metadata_with(self, clock: int | None) -> dict[str, str]:
        return self._metadata if clock is None else self._metadata | {CLOCK_KEY: str(clock)}
