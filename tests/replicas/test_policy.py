"""The policy under seeded random failures, against a trivial model of the daemon."""

import asyncio
import collections
import itertools
import random

import pytest

from lockstep import LockstepError, UnavailableError
from lockstep._api import message
from lockstep._replicas import roster
from lockstep._replicas.continuation import joined, sample_seed
from lockstep._replicas.pool import Pool
from tests.replicas.model import POISON, ToyDaemon, ToyEndpoint, ends, next_token

pytestmark = pytest.mark.quick

MAX_TOKENS = 12


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    """Every survey tries the lost replicas, so that a seed decides all."""
    monkeypatch.setattr(roster, "PROBE_SECONDS", 0)


def pool_of(daemons, seed=0):
    endpoints = [ToyEndpoint(f"replica{i}", each) for i, each in enumerate(daemons)]
    pool = Pool(endpoints, 20, asyncio.get_running_loop())
    pool.router.placement._random.seed(seed)
    return pool


async def generate(pool, prompt, n=1, seed=None):
    fields = {"prompt_token_ids": prompt, "return_routed_experts": True, "prompt_logprobs": 0}
    sampling = {"n": n, "max_tokens": MAX_TOKENS, "seed": seed}
    request, pieces = message("GenerateRequest", sampling=sampling, **fields), []

    async def read(piece):
        pieces.append(piece)
        await asyncio.sleep(0)

    await pool.router.stream(request, pool.router.placement.group_of(fields), read)
    assert sum(len(piece.prompt_token_ids) for piece in pieces) == len(prompt)
    assert sum(piece.HasField("prompt_logprobs") for piece in pieces) == 1
    return joined(pieces)


def assert_is_one_daemons(reply, prompt, n):
    """Of a daemon that was updated where the spans say."""
    assert reply.prompt_logprobs.logprobs == prompt[1:]
    assert reply.prompt_logprobs.weight_hash == reply.completions[0].weight_versions[0].weight_hash
    assert [sample.index for sample in reply.completions] == list(range(n))
    for sample in reply.completions:
        seed = sample_seed(reply.completions[0].seed, sample.index)
        hashes = [span.weight_hash for span in sample.weight_versions]
        assert all(a != b for a, b in itertools.pairwise(hashes))
        starts = {span.first_token: span.weight_hash for span in sample.weight_versions}
        output, weights, reason = [], None, ""
        while not reason:
            weights = starts.pop(len(output), weights)
            output.append(next_token(weights, seed, prompt + output))
            reason = ends(output[-1], len(output), MAX_TOKENS)
        assert (sample.token_ids, sample.finish_reason, sample.seed) == (output, reason, seed)
        assert sample.routed_experts == prompt + output[:-1]
        assert (sample.text, starts) == ("".join(f"{token}," for token in output), {})


class World:
    """One client updates and two sample, while all replicas but one crash and are cut off."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.daemons = [ToyDaemon(self.random) for _ in range(4)]
        self.sender, self.reader = pool_of(self.daemons, seed), pool_of(self.daemons, seed + 1)
        self.history = ["0"]  # the weights of each update that has been begun
        self.current = 0  # the last that has ended
        self.counts = collections.Counter()

    async def wait(self, most):
        for _ in range(self.random.randrange(most)):
            await asyncio.sleep(0)

    async def break_things(self):
        fragile = self.random.sample(self.daemons, 3)
        while True:
            await self.wait(120)
            daemon = self.random.choice(fragile)
            daemon.reachable = self.random.random() < 0.7
            if self.random.random() < 0.4:
                daemon.restart()

    async def update(self, partial):
        name = str(len(self.history))
        self.history.append(f"{self.history[-1]}+{name}" if partial else name)
        request = message("UpdateWeightsFromDiskRequest", path=name, partial=partial)
        reply = await self.sender.commander.update("Control.UpdateWeightsFromDisk", request)
        assert reply.weight_hash == self.history[-1]
        assert {each.weight_hash for each in await self.sender.states()} <= {"", *self.history}
        self.current += 1

    async def train(self):
        for _ in range(6):
            await self.wait(500)
            await self.update(partial=self.random.random() < 0.4)

    async def sample(self, pool):
        for _ in range(5):
            await self.wait(200)
            prompt, n = self.random.choices([1, 2], k=3), self.random.randint(1, 3)
            oldest = self.current
            try:
                reply = await generate(pool, prompt, n, self.random.getrandbits(64))
            except UnavailableError as error:
                self.counts[str(error).partition(" (")[0]] += 1
                continue
            assert_is_one_daemons(reply, prompt, n)
            spans = [span for sample in reply.completions for span in sample.weight_versions]
            assert {span.weight_hash for span in spans} <= set(self.history[oldest:])
            self.counts["served"] += 1
            self.counts["across updates"] += len(spans) > n

    async def run(self):
        breaking = asyncio.create_task(self.break_things())
        await asyncio.gather(self.train(), *map(self.sample, [self.sender, self.reader] * 2))
        breaking.cancel()
        self.counts["sent"] = sum(each.requests for each in self.daemons)
        for each in self.daemons:
            each.reachable = True
        await self.wait(2)
        for pool in (self.sender, self.reader):
            for _ in range(10):
                await pool.states()
        await self.update(partial=False)
        for pool in (self.sender, self.reader):
            assert {(each.state, each.sequences) for each in await pool.states()} == {
                ("serving", 0)
            }
            await pool.close()
        return self.counts


def test_random_failures_change_no_result_and_no_stale_replica_is_sampled():
    async def run(seed):
        return await World(seed).run()

    counts = collections.Counter()
    for seed in range(40):
        print("seed", seed)
        counts += asyncio.run(run(seed))
    print(counts)
    assert counts.keys() <= {"served", "across updates", "sent", "the request lost 3 replicas"}
    assert counts["served"] > 0.95 * 40 * 20
    assert counts["across updates"] > 100
    assert counts["sent"] > counts["served"] + 100


def test_a_request_that_kills_replicas_stops_at_three_and_a_refused_one_at_one():
    async def run():
        daemons = [ToyDaemon(random.Random(0)) for _ in range(8)]
        pool = pool_of(daemons)
        with pytest.raises(LockstepError, match=r"^the prompt is empty$"):
            await generate(pool, [])
        assert sum(each.requests for each in daemons) == 1
        with pytest.raises(UnavailableError, match=r"lost 3 replicas \(replica.* may be the cause"):
            await generate(pool, [POISON])
        assert sum(each.reachable for each in daemons) == 5
        assert_is_one_daemons(await generate(pool, [1, 2], 3), [1, 2], 3)

    asyncio.run(run())


def test_groups_are_spread_evenly_and_a_shared_prefix_does_not_draw_them_all():
    async def run(prompts):
        daemons = [ToyDaemon(random.Random(0)) for _ in range(4)]
        pool = pool_of(daemons)
        await asyncio.gather(*(generate(pool, prompt) for prompt in prompts))
        return sorted(each.requests for each in daemons)

    assert asyncio.run(run([[1, group] for group in range(8) for _ in range(5)])) == [10] * 4
    least, *_, most = asyncio.run(run([[1] * 16 + [i] for i in range(100)]))
    assert most <= 1.25 * least + 9


def test_a_request_that_is_aborted_between_replicas_ends_with_what_it_has():
    async def run():
        daemons = [ToyDaemon(random.Random(0)) for _ in range(2)]
        pool, pieces = pool_of(daemons), []
        fields = {"prompt_token_ids": [1], "request_id": "mine"}

        async def read(piece):
            pieces.append(piece)
            if piece.completions:
                max(daemons, key=lambda each: each.requests).reachable = False
                pool.router.abort("mine")

        sampling = {"n": 2, "max_tokens": 1000, "seed": 1}
        request = message(
            "GenerateRequest", sampling=sampling, return_routed_experts=True, **fields
        )
        await pool.router.stream(request, pool.router.placement.group_of(fields), read)
        assert sum(each.requests for each in daemons) == 1
        return joined(pieces).completions

    samples = asyncio.run(run())
    assert [(each.finish_reason, each.seed) for each in samples] == [
        ("abort", sample_seed(1, index)) for index in range(2)
    ]
    assert any(each.token_ids for each in samples)
