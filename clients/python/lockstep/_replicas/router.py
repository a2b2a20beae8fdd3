"""Runs each request on one replica, and moves it to another if that one leaves."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from lockstep._errors import LockstepError, UnavailableError, translated_errors
from lockstep._replicas.connection import Connection
from lockstep._replicas.continuation import Continuation, joined
from lockstep._replicas.placement import Group, Placement
from lockstep._replicas.roster import PROBE_SECONDS, Roster
from lockstep._results import Weights

Result = TypeVar("Result")
Emit = Callable[[Any], Awaitable[None]]

MOST_LOSSES = 3  # A request that loses this many replicas may be what kills them.
CHECKPOINT_TOKENS = 128  # about how many of each sample's a loss can undo, if it is not streamed

_SHUTTING_DOWN = "the server is shutting down"  # Stopping() of runtime/engine/engine.cc


@dataclasses.dataclass(eq=False)
class _Flight:
    request_id: str
    group: Group
    aborted: bool = False
    connection: Connection | None = None  # where it is, or was last
    placed_at: int = 0  # that connection's count of reports
    dismissed: bool = False  # whether that daemon has aborted a sample of it

    @property
    def scheduled(self) -> bool:
        """A daemon keeps a request that arrives during a pause outside its schedule."""
        return self.connection is not None and self.connection.last_unpaused >= self.placed_at


@dataclasses.dataclass(frozen=True)
class _Renaming:
    """A replica may hold the current weights under another name, as one that has restarted does."""

    held: Weights
    version: str

    def __call__(self, labelled: Iterable[Any]) -> None:
        for each in labelled:
            if Weights.parse(each) == self.held:
                each.weight_version = self.version


class _AbortedError(LockstepError):
    """This client aborted the request while it was on no replica."""


class Router:
    def __init__(self, roster: Roster, placement: Placement) -> None:
        self.between_updates = asyncio.Event()
        self.between_updates.set()
        self.placement = placement
        self._roster = roster
        self._flights: set[_Flight] = set()

    def abort(self, request_id: str | None) -> None:
        """Keeps those requests, or with None all, from going on elsewhere."""
        for flight in self._flights:
            flight.aborted |= request_id in (None, flight.request_id)

    def abort_scheduled(self) -> None:
        """The same for those that a pause in the mode abort ends."""
        for flight in self._flights:
            flight.aborted |= flight.scheduled

    async def ask(self, name: str, request: Any) -> Any:
        """For a call that needs no weights."""
        roster, tried = self._roster, set[Connection]()
        if not roster.members():
            await roster.survey(lost_too=True)
        while len(tried) < MOST_LOSSES and (others := set(roster.members()) - tried):
            tried.add(connection := min(others, key=lambda each: each.load))
            try:
                return await connection.run(connection.call(name, request), is_request=False)
            except LockstepError as error:
                if not await roster.has_left(connection, error):
                    raise
        raise roster.nobody("answer")

    async def compute(self, name: str, request: Any, group: Group) -> Any:
        """A score or a trace, which starts again if it is moved."""

        async def attempt(connection: Connection, rename: _Renaming) -> Any:
            rename([reply := await connection.call(name, request)])
            return reply

        return await self._serve(_Flight("", group), lambda: 1, attempt)

    async def generate(self, request: Any, group: Group) -> Any:
        """It streams too, so that a sample that is moved goes on from about where it was."""
        replies = []

        async def keep(reply: Any) -> None:
            replies.append(reply)

        await self.stream(request, group, keep, whole=True)
        return joined(replies)

    async def stream(self, request: Any, group: Group, emit: Emit, *, whole: bool = False) -> None:
        """`emit` must take its message before it first waits, since it may be cancelled there."""
        flight, continuation = _Flight(request.request_id, group), Continuation(request)

        async def read(connection: Connection, rename: _Renaming, index: int, part: Any) -> None:
            info = connection.report.info
            routes = info.moe_layers * info.experts_per_token * part.return_routed_experts
            if whole:
                part.min_message_bytes = _checkpoint_bytes(part, routes)
            call = connection.start("Inference.GenerateStream", part)
            try:
                with translated_errors():
                    async for reply in call:
                        if any(each.finish_reason == "abort" for each in reply.completions):
                            await self._refuse_a_shutdowns_abort(connection, flight)
                        rename(span for each in reply.completions for span in each.weight_versions)
                        rename([reply.prompt_logprobs])
                        if news := continuation.absorb(reply, index, routes):
                            await emit(news)
            finally:
                call.cancel()

        async def attempt(connection: Connection, rename: _Renaming) -> None:
            try:
                async with asyncio.TaskGroup() as reads:
                    for index, part in continuation.remaining():
                        reads.create_task(read(connection, rename, index, part))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

        try:
            await self._serve(flight, lambda: continuation.sequences, attempt)
        except _AbortedError:
            prompt = request.prompt_token_ids
            if request.prompt:
                prompt = (await self.ask("Inference.Tokenize", {"text": request.prompt})).token_ids
            await emit(continuation.aborted(prompt))

    async def _serve(
        self,
        flight: _Flight,
        sequences: Callable[[], int],
        attempt: Callable[[Connection, _Renaming], Coroutine[Any, Any, Result]],
    ) -> Result:
        roster, lost = self._roster, list[str]()
        self._flights.add(flight)
        try:
            while True:
                connection, load = await self._place(flight), sequences()
                rename = _Renaming(Weights.parse(connection.report.info), roster.current.version)
                connection.load += load
                try:
                    return await connection.run(attempt(connection, rename), is_request=True)
                except LockstepError as error:
                    failure = error
                finally:
                    connection.load -= load
                if not await roster.has_left(connection, failure):
                    raise failure
                drained = flight.dismissed or connection.report.state == "draining"
                drained |= _SHUTTING_DOWN in str(failure)
                if not drained and (connection.closed or roster.is_ready(connection)):
                    lost.append(connection.address)
                if len(lost) == MOST_LOSSES:
                    raise UnavailableError(
                        f"the request lost {len(lost)} replicas ({', '.join(lost)}) and may be the "
                        f"cause, so it is not sent again. The last failure was: {failure}",
                        "UNAVAILABLE",
                    )
        finally:
            self._flights.discard(flight)

    async def _place(self, flight: _Flight) -> Connection:
        roster = self._roster
        while True:
            # In the middle of an update, the first replica to finish would get every request.
            await self.between_updates.wait()
            for lost_too in (False, True):
                await roster.survey(lost_too=lost_too)
                if flight.aborted:
                    raise _AbortedError("the request was aborted", "ABORTED")
                if ready := self._ready():
                    flight.connection = chosen = self.placement.choose(flight.group, ready)
                    flight.placed_at, flight.dismissed = chosen.reports, False
                    return chosen
            if not any(self._would_keep(each, flight) for each in roster.members()):
                raise roster.nobody("take the request")
            await asyncio.sleep(PROBE_SECONDS)

    def _ready(self) -> list[Connection]:
        """A replica may have missed this client's pause, or anybody's resume."""
        roster = self._roster
        ready = [
            e for e in roster.members() if roster.is_ready(e) and not roster.pauses.missed_pause(e)
        ]
        return [each for each in ready if not each.report.paused] or ready

    def _would_keep(self, connection: Connection, flight: _Flight) -> bool:
        """Whether the request would wait there, were that the only daemon."""
        roster, state = self._roster, connection.report.state
        if roster.is_ready(connection):  # It has missed a pause.
            return True
        awaits_tensors = state == "serving" and roster.missed_nothing(connection)
        return flight.connection is not None and (state == "asleep" or awaits_tensors)

    async def _refuse_a_shutdowns_abort(self, connection: Connection, flight: _Flight) -> None:
        """A daemon that runs out of time to drain aborts its samples, which nobody asked for."""
        flight.dismissed = True
        if not flight.aborted:
            await self._roster.survey()
            if connection.closed or connection.report.state == "draining":
                raise UnavailableError(_SHUTTING_DOWN, "UNAVAILABLE")


def _checkpoint_bytes(request: Any, routes_per_token: int) -> int:
    values = 2 + 2 * max(request.top_logprobs, 0) + routes_per_token
    return int(min(4 * values * CHECKPOINT_TOKENS * max(request.sampling.n, 1), 1 << 20))
