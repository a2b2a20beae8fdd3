"""Failures that meet a pause, a sleep, a drain or a bad update, against the model of the daemon."""

import asyncio
import functools
import random

import pytest

from lockstep import LockstepError, UnavailableError
from lockstep._api import message
from lockstep._replicas import roster, router
from lockstep._replicas.connection import STATE_KEY
from tests.replicas.model import ToyDaemon
from tests.replicas.test_policy import assert_is_one_daemons, generate, pool_of

pytestmark = pytest.mark.quick

PROMPT = [1, 2]


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    for module in (roster, router):
        monkeypatch.setattr(module, "PROBE_SECONDS", 0)


class Daemon(ToyDaemon):
    """It can also pause, sleep, drain and refuse calls. A test keeps requests there with `slow`."""

    def __init__(self, weights="0"):
        super().__init__(random.Random(0))
        self.weights, self.state, self.slow = weights, "serving", False
        self.refuses, self.misreads, self.farewell, self.arrivals = (), False, "", 0

    def restart(self):
        super().restart()
        self.holders = set()

    async def answer(self, name, request, metadata):
        if name in self.refuses:
            raise LockstepError("refused", "FAILED_PRECONDITION")
        if name in ("Control.Pause", "Control.Resume"):
            await self.turns(None)
            holder = request["holder"] if isinstance(request, dict) else request.holder
            (self.holders.add if name == "Control.Pause" else self.holders.discard)(holder)
            return message("PauseResponse"), {}
        reply, trailers = await super().answer(name, request, metadata)
        if name == "Inference.GetServerInfo":
            reply.pause_holders[:] = self.holders
        elif self.misreads:
            reply.weight_hash = self.weights = "misread"
        return reply, trailers | {STATE_KEY: self.state}

    async def stream(self, request, metadata):
        self.arrivals += 1
        while self.slow or self.holders or self.state == "asleep" or not self.weights:
            if self.farewell:
                self.reachable = False
                if self.farewell == "error":
                    raise UnavailableError("the server is shutting down", "UNAVAILABLE")
                yield message("GenerateResponse", completions=[{"finish_reason": "abort"}])
            await asyncio.sleep(0)
            await self.turns(None)
        async for reply in super().stream(request, metadata):
            yield reply


def scenario(test):
    @functools.wraps(test)
    def run(**arguments):
        asyncio.run(asyncio.wait_for(test(**arguments), 60))

    return run


async def settle():
    for _ in range(400):
        await asyncio.sleep(0)


async def started(pool, daemon, call=None):
    """A request that is in flight there, and stays until `slow` is cleared."""
    daemon.slow = True
    await pool.states()
    others = [e.connection for e in pool._roster.replicas if e._endpoint.daemon is not daemon]
    for each in others:
        each.load += 1
    before, work = daemon.arrivals, asyncio.create_task(call or generate(pool, PROMPT))
    await settle()
    for each in others:
        each.load -= 1
    assert daemon.arrivals == before + 1
    return work


async def update(pool, path, *, partial=False):
    request = message("UpdateWeightsFromDiskRequest", path=path, partial=partial)
    await pool.commander.update("Control.UpdateWeightsFromDisk", request)


async def pause(pool, mode="KEEP"):
    request = message("PauseRequest", mode=f"PAUSE_MODE_{mode}")
    await pool.commander.command("Control.Pause", request)


async def resume(pool):
    await pool.commander.command("Control.Resume", message("ResumeRequest"))


async def states(pool):
    await pool.states()  # One that was lost may answer only after the first survey.
    await settle()
    return [each.state for each in await pool.states()]


async def weights_of(work):
    assert_is_one_daemons(reply := await work, PROMPT, 1)
    return [span.weight_hash for span in reply.completions[0].weight_versions]


@scenario
async def test_different_hashes_stop_all_sampling_even_if_one_replica_is_lost():
    a, b = daemons = [Daemon(), Daemon()]
    pool, b.misreads = pool_of(daemons), True
    work = await started(pool, b)
    with pytest.raises(LockstepError, match="different weights"):
        await update(pool, "1")
    a.reachable = b.slow = b.misreads = False
    for call in (work, generate(pool, PROMPT), update(pool, "2", partial=True)):
        with pytest.raises(LockstepError, match="weights differ"):
            await call
    await update(pool, "2")
    assert await weights_of(generate(pool, PROMPT)) == ["2"]


@pytest.mark.parametrize(
    ("clock", "late", "expected"), [(0, False, "stale"), (5, True, "stale"), (0, True, "serving")]
)
@scenario
async def test_only_a_newcomer_before_any_update_may_differ(clock, late, expected):
    a, b = daemons = [Daemon(), Daemon("other")]
    pool, a.clock, b.clock = pool_of(daemons), clock, clock
    for b.reachable in (not late, True):
        await states(pool)
    b.reachable = False
    assert await states(pool) == [expected, "lost"]


@pytest.mark.parametrize("lost", [False, True])
@scenario
async def test_requests_leave_a_stale_replica_although_no_other_serves(lost):
    a, b = daemons = [Daemon(), Daemon()]
    pool, b.refuses = pool_of(daemons), ["Control.UpdateWeightsFromDisk"]
    work = await started(pool, b)
    a.state = b.state = "asleep"
    with pytest.raises(LockstepError, match="refused"):
        await update(pool, "1")
    a.state, b.state, b.slow, a.reachable = "serving", "serving", False, not lost
    if lost:
        with pytest.raises(UnavailableError, match=r"is lost.*is stale"):
            await work
    else:
        assert await weights_of(work) == ["1"]


@scenario
async def test_a_request_that_moves_waits_for_whole_weights_and_a_new_one_does_not():
    a, b = daemons = [Daemon(), Daemon()]
    work = await started(pool := pool_of(daemons), a)
    a.reachable, b.weights = False, ""
    await settle()
    with pytest.raises(UnavailableError, match="not whole"):
        await generate(pool, PROMPT)
    await update(pool, "1")
    assert await weights_of(work) == ["1"]


@pytest.mark.parametrize("how", ["missed", "refused"])
@scenario
async def test_a_resume_is_sent_again(how):
    a, b = daemons = [Daemon(), Daemon()]
    await pause(pool := pool_of(daemons))
    if how == "missed":
        b.reachable = False
    else:
        b.weights, b.refuses = "", ["Control.Resume"]
    await resume(pool)
    a.reachable, b.reachable, b.refuses = False, True, ()
    assert await states(pool) == ["lost", "serving" if how == "missed" else "stale"]
    await update(pool, "1")
    assert not b.holders
    assert await weights_of(generate(pool, PROMPT)) == ["1"]


@scenario
async def test_a_missed_resume_does_not_undo_a_later_pause():
    _, b = daemons = [Daemon(), Daemon()]
    await pause(pool := pool_of(daemons))
    b.reachable = False
    await resume(pool)
    b.reachable = True
    await pause(pool_of(daemons))
    assert await states(pool) == ["paused"] * 2


@scenario
async def test_a_pause_outlives_the_replicas_that_took_it():
    a, b = daemons = [Daemon(), Daemon()]
    await pause(pool := pool_of(daemons))
    a.reachable = False
    b.restart()
    work = asyncio.create_task(generate(pool, PROMPT))
    await settle()
    assert (work.done(), b.arrivals) == (False, 0)
    await resume(pool)
    assert await weights_of(work) == ["0"]


@scenario
async def test_a_pause_that_another_client_ended_or_that_all_refused_holds_nothing():
    a, b = daemons = [Daemon(), Daemon()]
    await pause(pool := pool_of(daemons))
    await resume(pool_of(daemons))
    a.holders.add("")  # It is passed over, like any that is paused alone.
    assert await weights_of(generate(pool, PROMPT)) == ["0"]
    a.holders.clear()
    a.refuses = b.refuses = ["Control.Pause"]
    with pytest.raises(LockstepError, match="refused"):
        await pause(pool)
    assert await weights_of(generate(pool, PROMPT)) == ["0"]


@pytest.mark.parametrize("sign", ["state", "abort", "error"])
@scenario
async def test_drains_are_not_losses(sign):
    daemons = [Daemon() for _ in range(router.MOST_LOSSES + 1)]
    for each in daemons:
        each.slow = True
    work = await started(pool := pool_of(daemons), daemons[0])
    for _ in range(router.MOST_LOSSES):
        [host] = [each for each in daemons if each.arrivals and each.reachable]
        if sign == "state":
            host.state = "draining"
            await pool.states()
            host.reachable = False
        else:
            host.farewell = sign
        await settle()
    for each in daemons:
        each.slow = False
    assert await weights_of(work) == ["0"]


@scenario
async def test_a_replica_whose_weights_are_not_whole_is_ready_for_an_update():
    pool = pool_of([Daemon(), Daemon("")])
    await pool.wait_until_ready(0)
    assert await states(pool) == ["serving", "stale"]


@scenario
async def test_a_partial_retry_skips_a_replica_that_had_other_weights():
    a, b = daemons = [Daemon(), Daemon("other")]
    pool = pool_of(daemons)
    for b.reachable in (False, True):
        await states(pool)
    a.weights = b.weights = ""
    await update(pool, "1", partial=True)
    assert (a.weights, b.weights) == ("+1", "")


@pytest.mark.parametrize("queued", [False, True])
@scenario
async def test_a_pause_aborts_a_lost_request_only_if_its_daemon_would_have(queued):
    a, _ = daemons = [Daemon(), Daemon()]
    await pause(pool := pool_of(daemons))
    request = message(
        "GenerateRequest", prompt_token_ids=PROMPT, sampling={"n": 1, "max_tokens": 5}
    )
    group = pool.router.placement.group_of({"prompt_token_ids": PROMPT})
    work = await started(pool, a, pool.router.generate(request, group))
    if not queued:
        await resume(pool)
    await pause(pool, "ABORT")
    await resume(pool)
    a.reachable = False
    assert ((await work).completions[0].finish_reason == "abort") != queued
