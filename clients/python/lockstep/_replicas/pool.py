"""The replicas while a client is open: its calls in flight, and the watch that they need."""

import asyncio
import concurrent.futures
import time
from collections.abc import Callable, Coroutine
from typing import Any

from lockstep import _api, _readiness
from lockstep._errors import LockstepError, UnavailableError
from lockstep._replicas.commander import Commander
from lockstep._replicas.placement import Placement
from lockstep._replicas.roster import PROBE_SECONDS, Roster
from lockstep._replicas.router import Router
from lockstep._results import ReplicaState

Work = Callable[..., Coroutine[Any, Any, Any]]


class Pool:
    def __init__(
        self,
        endpoints: list[_api.Endpoint],
        replica_timeout: float,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.loop = loop
        self._roster = Roster(endpoints, replica_timeout)
        self.router = Router(self._roster, Placement())
        self.commander = Commander(self._roster, self.router)
        self._timeout = endpoints[0].timeout
        self._calls: set[asyncio.Task[Any]] = set()
        self._watch: asyncio.Task[None] | None = None
        self._closed = False

    def submit(
        self, work: Work, *arguments: Any, timed: bool = True
    ) -> concurrent.futures.Future[Any]:
        """Any thread may call it. The client's timeout covers the whole call, wherever it runs."""
        call = self._run(work, arguments, self._timeout if timed else None)
        return asyncio.run_coroutine_threadsafe(call, self.loop)

    async def info(self) -> Any:
        """A current replica's, with the names of all instances. Without one the hash is empty."""
        roster = self._roster
        await roster.survey(lost_too=True)
        if not (members := roster.members()):
            raise roster.nobody("be reached")
        current = list(filter(roster.is_current, members))
        infos = [each.report.info for each in current or members]
        info = _api.message("ServerInfo")
        info.CopyFrom(infos[0])
        info.instance_id = ",".join(sorted(each.report.info.instance_id for each in members))
        info.weight_version = roster.current.version if current else ""
        info.weight_hash = roster.current.hash if current else ""
        info.paused = all(each.paused for each in infos)
        info.pause_holders[:] = sorted({name for each in infos for name in each.pause_holders})
        info.open_update_id = max(each.open_update_id for each in infos)
        return info

    async def states(self) -> list[ReplicaState]:
        await self._roster.survey(lost_too=True)
        return self._roster.states()

    async def wait_until_ready(self, timeout: float) -> None:
        """For every replica. A stale one counts, since it is ready for the update that it needs."""
        deadline = time.monotonic() + timeout
        while True:
            states = await self.states()
            self._roster.require_no_refusal()
            absent = ("lost", "asleep", "draining")
            if not (late := [e for e in states if e.state in absent]):
                return
            if time.monotonic() >= deadline:
                why = "; ".join(map(str, late))
                raise UnavailableError(
                    f"the replicas were not ready within {timeout:g} s: {why}",
                    "UNAVAILABLE",
                )
            await asyncio.sleep(_readiness.POLL_SECONDS)

    async def close(self) -> None:
        self._closed = True
        if tasks := [*self._calls, *filter(None, [self._watch])]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        await self._roster.close()

    async def _run(self, work: Work, arguments: tuple[Any, ...], timeout: float | None) -> Any:
        task = asyncio.current_task()
        assert task is not None
        self._calls.add(task)
        if self._watch is None or self._watch.done():
            self._watch = asyncio.create_task(self._keep_watch())
        try:
            async with asyncio.timeout(timeout):
                return await work(*arguments)
        except TimeoutError:
            raise LockstepError("Deadline Exceeded", "DEADLINE_EXCEEDED") from None
        except asyncio.CancelledError:
            if self._closed:
                raise LockstepError("the client was closed", "CANCELLED") from None
            raise
        finally:
            self._calls.discard(task)

    async def _keep_watch(self) -> None:
        """A replica that hangs fails no call by itself, and nor does one that falls behind."""
        while self._calls:
            await asyncio.sleep(PROBE_SECONDS)
            if self._calls:
                await self._roster.survey()
                if self.router.between_updates.is_set():
                    self._roster.evict_stale()
