"""Sends updates and the other calls of the Control service to all replicas at once."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from lockstep._api import enum_values
from lockstep._errors import LockstepError, UnavailableError
from lockstep._replicas.connection import Connection
from lockstep._replicas.roster import Roster
from lockstep._replicas.router import Router
from lockstep._replicas.upload import Uploads
from lockstep._results import ServerInfo, Weights

Send = Callable[[Connection], Coroutine[Any, Any, Any]]
Outcomes = dict[Connection, Any]  # a reply or a LockstepError

_log = logging.getLogger("lockstep")


class Commander:
    """A call succeeds if some replica took it and none refused it. A lost one is left behind."""

    def __init__(self, roster: Roster, router: Router) -> None:
        self._roster, self._router = roster, router
        self._updating = asyncio.Lock()
        self._clock = 0  # the last that was sent
        self._transaction = ""
        self._incomplete: set[str] = set()  # the addresses that have missed a part of it
        self._broadcast_group: list[Connection] = []

    async def command(self, name: str, request: Any) -> Any:
        """For a call that changes no weights."""
        if name == "Inference.Abort":
            self._router.abort(None if request.all else request.request_id)
        elif name == "Control.Pause":
            return await self._pause(name, request)
        elif name == "Control.Resume":
            return await self._resume(name, request)
        elif name == "Control.BeginUpdate":
            self._transaction, self._incomplete = request.update_id, set()
        await self._roster.survey(lost_too=True)
        return await self._verdict(name, await self._to_members(name, request))

    async def update(self, name: str, request: Any) -> Any:
        """For an update from disk, a commit or a new name."""
        return await self._update(
            name,
            request,
            lambda targets, clock: _to_all(targets, lambda each: each.call(name, request, clock)),
        )

    async def upload(
        self, manifest: Any, messages: Iterator[bytes], on_read: Callable[[], None]
    ) -> Any:
        """`on_read` is called once every replica has read the buffers that it must confirm."""

        async def send(targets: list[Connection], clock: int) -> Outcomes:
            if together := manifest.HasField("broadcast"):
                if not set(self._broadcast_group) <= set(targets):
                    raise UnavailableError(
                        "a replica has left the NCCL group; send the update again", "UNAVAILABLE"
                    )
                targets = self._broadcast_group
            with Uploads(targets, messages, clock, on_read) as uploads:
                return await _to_all(targets, uploads.result, together=together)

        return await self._update("Control.UpdateWeights", manifest, send)

    async def receivers(self, manifest: Any) -> list[Connection]:
        """Those that the update would go to now."""
        await self._roster.survey(lost_too=True)
        return self._targets("Control.UpdateWeights", manifest)

    async def join_broadcast(self, receivers: list[Connection], fields: dict[str, Any]) -> Any:
        """Each replica's ranks follow those of the one before."""
        requests, offset = {}, fields["rank_offset"]
        for each in receivers:
            requests[each] = fields | {"rank_offset": offset}
            offset += ServerInfo.parse(each.report.info).world_size
        name, self._broadcast_group = "Control.JoinBroadcast", receivers
        outcomes = await _to_all(receivers, lambda e: e.call(name, requests[e]), together=True)
        return await self._verdict(name, outcomes)

    async def _pause(self, name: str, request: Any) -> Any:
        roster = self._roster
        roster.pauses.forget_resume(request.holder)  # The survey outlasts any that is being sent.
        await roster.survey(lost_too=True)
        roster.pauses.note_pause(request.holder)
        if request.mode == enum_values("pause_mode")["abort"]:
            self._router.abort_scheduled()
        outcomes = await self._to_members(name, request)
        await roster.survey()
        roster.pauses.note_takers(request.holder, (e for e in outcomes if _succeeded(outcomes[e])))
        return await self._verdict(name, outcomes)

    async def _resume(self, name: str, request: Any) -> Any:
        roster = self._roster
        await roster.survey(lost_too=True)
        outcomes = await self._to_members(name, request)
        if taken := {each.address for each, reply in outcomes.items() if _succeeded(reply)}:
            roster.pauses.note_resume(request.holder, {e.address for e in roster.replicas} - taken)
        # One that is stale serves nothing, so it does no harm by refusing to resume.
        return await self._verdict(name, outcomes, excuse_stale=True)

    async def _to_members(self, name: str, request: Any) -> Outcomes:
        return await _to_all(self._members(), lambda each: each.call(name, request))

    async def _update(
        self,
        name: str,
        request: Any,
        send: Callable[[list[Connection], int], Coroutine[Any, Any, Outcomes]],
    ) -> Any:
        roster = self._roster
        async with self._updating:
            await roster.survey(lost_too=True)
            targets = self._targets(name, request)
            # The time orders it after an earlier trainer's updates, even if no replica shows them.
            self._clock = clock = max(roster.clock + 1, self._clock + 1, time.time_ns())
            self._router.between_updates.clear()
            try:
                outcomes = await send(targets, clock)
                taken = {each: reply for each, reply in outcomes.items() if _succeeded(reply)}
                if _is_part(name, request):
                    self._note_part(request.update_id, taken)
                elif taken:
                    await self._note_commit(request, clock, taken)
                return await self._verdict(name, outcomes)
            finally:
                self._router.between_updates.set()

    def _members(self) -> list[Connection]:
        if members := self._roster.members():
            return members
        raise self._roster.nobody("be reached")

    def _targets(self, name: str, request: Any) -> list[Connection]:
        """What builds on the current weights must not reach others, which it would make newest."""
        roster, update_id = self._roster, getattr(request, "update_id", "")
        # Those that have missed nothing come first, since the first one's reply is returned.
        targets = sorted(self._members(), key=lambda each: not roster.missed_nothing(each))
        if update_id:
            missed = self._incomplete if update_id == self._transaction else set()
            targets = [each for each in targets if each.address not in missed]
            # If none has it open, they say why, or repeat the answer to a commit.
            inside = [each for each in targets if each.report.info.open_update_id == update_id]
            targets = inside or list(filter(roster.missed_nothing, targets))
        if _builds_on_current(name, request):
            targets = list(filter(roster.missed_nothing, targets))
        if not targets:
            raise roster.nobody("take a part of an update")
        return targets

    def _note_part(self, update_id: str, taken: Outcomes) -> None:
        if update_id != self._transaction:  # Another client began it.
            self._transaction, self._incomplete = update_id, set()
        if taken:
            everyone = {each.address for each in self._roster.replicas}
            self._incomplete |= everyone - {each.address for each in taken}

    async def _note_commit(self, request: Any, clock: int, taken: Outcomes) -> None:
        roster, held = self._roster, {each: Weights.parse(reply) for each, reply in taken.items()}
        roster.advance(clock, list(held.values()))
        self._router.placement.forget()
        await roster.survey()
        roster.evict_stale(at_once=True)
        if update_id := getattr(request, "update_id", ""):
            left = [e for e in roster.members() if e.report.info.open_update_id == update_id]
            await _to_all(left, lambda e: e.call("Control.AbortUpdate", {"update_id": update_id}))
        if len({each.hash for each in held.values()}) > 1:
            hashes = ", ".join(f"{w.hash} at {each.address}" for each, w in held.items())
            raise LockstepError(
                f"the update left the replicas with different weights: the hash is {hashes}. Check "
                "that they read the same files and have the same flags, and send a complete update",
                "FAILED_PRECONDITION",
            )

    async def _verdict(self, name: str, outcomes: Outcomes, *, excuse_stale: bool = False) -> Any:
        roster = self._roster
        replies = list(filter(_succeeded, outcomes.values()))
        failures = {each: error for each, error in outcomes.items() if not _succeeded(error)}
        refusals = []
        for each, error in failures.items():
            excused = excuse_stale and not roster.is_current(each)
            if not excused and not await roster.has_left(each, error):
                refusals.append((each, error))
            elif replies:
                _log.warning("the replica at %s missed %s: %s", each.address, name, error)
        if replies and not refusals:
            return replies[0]
        connection, error = (refusals or list(failures.items()))[0]
        others = f" ({len(replies)} of the other replicas took the call)" if replies else ""
        raise type(error)(f"{connection.address}: {error}{others}", error.code)


def _is_part(name: str, request: Any) -> bool:
    return name.startswith("Control.UpdateWeights") and bool(request.update_id)


def _builds_on_current(name: str, request: Any) -> bool:
    """For a part, its commit decides that."""
    if name == "Control.SetWeightVersion":
        return True
    has_base = name == "Control.UpdateWeights" and request.base_weight_hash
    return bool(has_base or (request.partial and not _is_part(name, request)))


def _succeeded(outcome: Any) -> bool:
    return not isinstance(outcome, LockstepError)


async def _to_all(targets: list[Connection], send: Send, *, together: bool = False) -> Outcomes:
    """With `together` they wait for each other, so the first failure ends all, and is raised."""

    async def outcome(connection: Connection) -> Any:
        try:
            return await connection.run(send(connection), is_request=False)
        except LockstepError as error:
            if together:
                raise type(error)(f"{connection.address}: {error}", error.code) from None
            return error

    try:
        async with asyncio.TaskGroup() as group:
            tasks = {each: group.create_task(outcome(each)) for each in targets}
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return {each: task.result() for each, task in tasks.items()}
