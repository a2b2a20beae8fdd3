"""Which replicas there are, and which of them hold the current weights.

Each update carries a clock that is later than any before it, and a daemon reports that of its last.
So the current weights are those with the latest clock that this client has seen or sent. A survey
asks every replica, and thus finds any update that ended before it began, whoever sent it.
"""

import asyncio
import contextlib
import logging
import time
from typing import Any

from lockstep._api import Endpoint
from lockstep._errors import LockstepError, UnavailableError
from lockstep._replicas import agreement
from lockstep._replicas.connection import Connection
from lockstep._replicas.pauses import Pauses
from lockstep._replicas.replica import BROKEN_CODES, Replica
from lockstep._results import ReplicaState, Weights

PROBE_SECONDS = 1.0  # between surveys while calls are in flight, and between tries of a lost one

_UNKNOWN = Weights("", "")

_log = logging.getLogger("lockstep")


class Roster:
    def __init__(self, endpoints: list[Endpoint], timeout: float) -> None:
        self.replicas = [Replica(endpoint, timeout) for endpoint in endpoints]
        self.clock, self.current = -1, _UNKNOWN
        self.pauses = Pauses()
        self._split = False  # whether replicas have held different weights at this clock
        self._timeout = timeout
        self._members: list[Connection] = []
        self._refused: dict[Connection, str] = {}
        self._reference: tuple[str, Any] | None = None  # an address and its info, once all agreed
        self._stale_since: dict[Connection, float] = {}
        self._last_round: asyncio.Task[None] | None = None
        self._next_round: asyncio.Task[None] | None = None  # which has not begun

    async def survey(self, *, lost_too: bool = False) -> None:
        """Returns once every replica has answered a probe that began after this call, or is lost.

        Callers share probes. One that was lost before is given a moment, and only with `lost_too`.
        """
        for each, probe in [(e, e.probe()) for e in self.replicas if lost_too and e.lost]:
            await asyncio.wait([probe], timeout=max(PROBE_SECONDS - each.seconds_since_probe, 0))
        if self._next_round is None:
            self._last_round = self._next_round = asyncio.create_task(self._round(self._last_round))
        await asyncio.shield(self._next_round)

    async def has_left(self, connection: Connection, error: LockstepError) -> bool:
        """Whether a call failed because of its replica, and not because the daemon refused it."""
        if error.code not in BROKEN_CODES:
            return False
        await self.survey()
        return error.code == "UNAVAILABLE" or connection.closed

    def members(self) -> list[Connection]:
        """Those that answer and agree in all but the weights. It raises if they never agreed."""
        if self._reference is None:
            self.require_no_refusal()
        return [each for each in self._members if not each.closed]

    def require_no_refusal(self) -> None:
        for why in self._refused.values():
            raise LockstepError(why, "FAILED_PRECONDITION")
        for each in self.replicas:
            if each.failure is not None and each.denies:
                raise type(each.failure)(f"{each.address}: {each.failure}", each.failure.code)

    def is_current(self, connection: Connection) -> bool:
        return bool(self.current.hash) and connection.report.info.weight_hash == self.current.hash

    def is_ready(self, connection: Connection) -> bool:
        return self.is_current(connection) and connection.report.state == "serving"

    def missed_nothing(self, connection: Connection) -> bool:
        """Whether it is current, or was until a failed update or a sleep took some tensors away."""
        report, whole = connection.report, connection.last_whole
        if whole is not None and whole.clock == report.clock:
            return bool(whole.info.weight_hash == self.current.hash)
        return report.clock == self.clock and not self._split

    def advance(self, clock: int, weights: list[Weights]) -> None:
        """Takes in what the replicas with that clock hold.

        If they ever differ, none is current until a later clock. But before any update, one that
        comes late with other weights is merely stale.
        """
        if clock > self.clock:
            self.clock, self.current, self._split = clock, _UNKNOWN, False
        if clock < self.clock or self._split or (clock == 0 and self.current.hash):
            return
        if whole := [each for each in (self.current, *weights) if each.hash]:
            self._split = len({each.hash for each in whole}) > 1
            self.current = _UNKNOWN if self._split else whole[0]

    def evict_stale(self, *, at_once: bool = False) -> None:
        """Moves requests off stale replicas. Another client's update may still be under way."""
        can_move = any(map(self.is_ready, self._members))
        for each, since in self._stale_since.items():
            due = at_once or self._split or time.monotonic() - since >= self._timeout
            if due and (can_move or not self.missed_nothing(each)):
                each.evict(self._why_stale(each))

    def nobody(self, can: str) -> LockstepError:
        """The error of a call that no replica can take."""
        states = "; ".join(map(str, self.states()))
        if self._split:
            return LockstepError(f"the replicas' weights differ: {states}", "FAILED_PRECONDITION")
        return UnavailableError(f"no replica can {can}: {states}", "UNAVAILABLE")

    def states(self) -> list[ReplicaState]:
        return [self._state_of(each) for each in self.replicas]

    async def close(self) -> None:
        if self._last_round is not None:
            self._last_round.cancel()
        await asyncio.gather(*(each.close() for each in self.replicas))

    async def _round(self, previous: asyncio.Task[None] | None) -> None:
        if previous is not None:
            await asyncio.wait([previous])
        self._next_round = None
        for each in self.replicas:
            if each.lost and each.seconds_since_probe >= PROBE_SECONDS:
                each.probe()
        await self._look()
        if late := [
            e for e in self._members if self.is_current(e) and self.pauses.missed_resumes(e)
        ]:
            await asyncio.gather(*map(self._resume, late))
            await self._look()

    async def _resume(self, connection: Connection) -> None:
        """If it fails, the next round tries again."""
        for holder in self.pauses.missed_resumes(connection):
            with contextlib.suppress(LockstepError, TimeoutError):
                async with asyncio.timeout(self._timeout):
                    await connection.call("Control.Resume", {"holder": holder})

    async def _look(self) -> None:
        await asyncio.gather(*(each.probe() for each in self.replicas if not each.lost))
        self._admit([each.connection for each in self.replicas if each.connection is not None])
        if self._members:
            latest = max(each.report.clock for each in self._members)
            self.advance(latest, self._held_at(latest))
        self.pauses.observe(self._members)
        self._stale_since = {
            each: self._stale_since.get(each, time.monotonic())
            for each in self._members
            if not self.is_current(each)
        }

    def _admit(self, connections: list[Connection]) -> None:
        """A member keeps its place, and a newcomer must agree with the first that were admitted."""
        for each in connections:
            each.adopt_latest()
        members = [each for each in self._members if each in connections]
        refused = {}
        for each in connections:
            if each in members:
                continue
            if why := self._why_refused(each, members):
                refused[each] = why
                if self._reference is not None and each not in self._refused:
                    _log.warning("refused the replica at %s: %s", each.address, why)
            else:
                members.append(each)
        self._refused = refused
        if self._reference is None:
            if refused or any(each.denies for each in self.replicas) or not members:
                return
            self._reference = members[0].address, members[0].report.info
        self._members = [each for each in connections if each in members]

    def _why_refused(self, newcomer: Connection, members: list[Connection]) -> str | None:
        info = newcomer.report.info
        for each in members:
            if each.report.info.instance_id == info.instance_id:
                return f"{each.address} and {newcomer.address} lead to one daemon; list it once"
        first = (members[0].address, members[0].report.info) if members else None
        reference = self._reference or first
        return reference and agreement.difference(newcomer.address, info, *reference)

    def _held_at(self, clock: int) -> list[Weights]:
        reports = (each.report for each in self._members)
        return [Weights.parse(each.info) for each in reports if each.clock == clock]

    def _why_stale(self, connection: Connection) -> str:
        held, current = Weights.parse(connection.report.info), self.current
        own = f"it has version {held.version!r} with hash {held.hash}"
        if not held.hash:
            own = "its weights are not whole"
        elif self._split:
            own += ", and another replica has had other weights since the last update or the start"
        elif current.hash:
            own += f", and the current weights are {current.version!r} with hash {current.hash}"
        return f"{own}; send a complete update"

    def _state_of(self, replica: Replica) -> ReplicaState:
        connection = replica.connection
        if connection is None or not hasattr(connection, "report"):
            why = str(replica.failure or "it has only just answered")
            state = "refused" if replica.denies else "lost"
            return ReplicaState(replica.address, state, why, "", "", 0)
        report, reason = connection.report, ""
        state = "paused" if report.state == "serving" and report.paused else report.state
        if connection not in self._members:
            state, reason = "refused", self._refused.get(connection, "another one is refused")
        elif not self.is_current(connection) and (report.info.weight_hash or state != "asleep"):
            state, reason = "stale", self._why_stale(connection)
        weights = report.info.weight_version, report.info.weight_hash
        return ReplicaState(replica.address, state, reason, *weights, connection.load)
