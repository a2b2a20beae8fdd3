"""A request that loses its replica continues on another, with the same bits."""

import gc
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import lockstep
from tests.e2e.calls import PROMPT
from tests.e2e.checkpoints import bits, random_tokens
from tests.harness.daemon import wait_until
from tests.replicas.fleet import TOKENS, Blocking, exact, states, whole

EVERYTHING = {
    "n": 3,
    "max_tokens": 700,
    "min_tokens": 600,
    "stop": [*"abcdefghijklmnopqrstuvwxyz", "12"],
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.01,
    "top_k": 20,
    "logprobs_mode": "processed",
    "top_logprobs": 2,
    "prompt_logprobs": 2,
    "return_routed_experts": True,
}
LONG = {"max_tokens": 1500, "ignore_eos": True, "seed": 1}

both_clients = pytest.mark.parametrize("kind", [lockstep.Client, Blocking], ids=["sync", "async"])


@pytest.fixture
def background():
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


def stopped_midway(replicas, start, tokens):
    """Starts work, and gives it with the index of a replica that is paused so far into it."""
    alone = [replicas.alone(index) for index in range(len(replicas.daemons))]
    for each in alone:
        each.pause("keep", holder="test")
    work = start()
    waiting = lambda: [each.metric("num_requests_waiting") for each in replicas.daemons]  # noqa: E731
    wait_until(lambda: any(waiting()))
    counts = waiting()
    index = counts.index(max(counts))
    while replicas[index].metric(TOKENS) < tokens:
        gc.disable()  # A full collection takes longer than the whole request.
        try:
            alone[index].resume(holder="test")
            alone[index].pause("keep", holder="test")
        finally:
            gc.enable()
    assert replicas[index].metric("num_requests_running")
    for each in alone:
        if each is not alone[index]:
            each.resume(holder="test")
    return work, index


@both_clients
def test_a_replica_killed_in_mid_batch_changes_no_bit(fleet, background, kind):
    replicas = fleet()
    client = replicas.client(kind)
    prompts = ["Text, déjà vu", *(random_tokens(9, seed) for seed in range(3))]
    batch, victim = stopped_midway(
        replicas, lambda: background(client.generate_batch, prompts, **EVERYTHING), 1500
    )
    replicas.kill(victim)
    groups = batch.result()
    assert states(client)[victim] == "lost"

    # It went on from the tokens that had arrived, and did not start again.
    tokens = sum(len(sample.token_ids) for group in groups for sample in group.completions)
    assert replicas[1 - victim].metric(TOKENS) < tokens
    seeds = [{"seed": group.completions[0].seed} for group in groups]
    expected = replicas.alone(1 - victim).generate_batch(prompts, per_prompt=seeds, **EVERYTHING)
    assert exact(groups) == exact(expected)
    assert any(sample.stop_string for group in groups for sample in group.completions)


@both_clients
def test_a_stream_has_no_token_twice_and_none_missing(fleet, background, kind):
    replicas = fleet()
    client = replicas.client(kind)
    stream, victim = stopped_midway(
        replicas, lambda: background(list, client.stream("Déjà vu", **EVERYTHING)), 100
    )
    replicas.kill(victim)
    group = whole(stream.result())
    seed = group.completions[0].seed
    expected = replicas.alone(1 - victim).generate("Déjà vu", seed=seed, **EVERYTHING)
    assert exact(group) == exact(expected)


def test_an_update_between_two_replicas_shows_in_the_spans(fleet, background, new):
    replicas = fleet()
    client, pieces = replicas.client(), []
    before = client.info().weight_hash
    stream, victim = stopped_midway(
        replicas, lambda: background(pieces.extend, client.stream(PROMPT, **LONG)), 20
    )
    cut = int(replicas[victim].metric(TOKENS))
    wait_until(lambda: pieces and len(whole(pieces).completions[0].token_ids) == cut)
    after = client.update_weights_from_disk(new, "new").hash
    replicas.kill(victim)
    stream.result()

    [sample] = whole(pieces).completions
    spans = [lockstep.WeightSpan(0, "initial", before), lockstep.WeightSpan(cut, "new", after)]
    assert sample.weight_versions == spans
    scores = client.score(PROMPT + sample.token_ids).logprobs[len(PROMPT) - 1 :]
    assert bits(scores[cut:]) == bits(sample.logprobs[cut:])
    assert bits(scores[:cut]) != bits(sample.logprobs[:cut])


def test_a_replica_that_hangs_is_lost_and_one_that_is_paused_is_not(fleet, background):
    replicas = fleet()
    client = replicas.client(replica_timeout=2)
    work, victim = stopped_midway(replicas, lambda: background(client.generate, PROMPT, **LONG), 20)
    with pytest.raises(TimeoutError):
        work.result(timeout=3.5)
    assert (states(client)[victim], client.replicas()[victim].sequences) == ("paused", 1)
    replicas[victim].process.send_signal(signal.SIGSTOP)
    assert exact(work.result()) == exact(replicas.alone(1 - victim).generate(PROMPT, **LONG))
    assert states(client)[victim] == "lost"
    replicas[victim].process.send_signal(signal.SIGCONT)
    wait_until(lambda: states(client)[victim] == "paused")


def test_a_request_that_loses_its_replica_during_a_sleep_waits_for_the_wake(fleet, background):
    replicas = fleet()
    client = replicas.client()
    work, victim = stopped_midway(replicas, lambda: background(client.generate, PROMPT, **LONG), 20)
    client.sleep()
    replicas.kill(victim)
    with pytest.raises(TimeoutError):
        work.result(timeout=0.5)
    client.wake()
    assert exact(work.result()) == exact(replicas.alone(1 - victim).generate(PROMPT, **LONG))


def test_a_shutdown_moves_a_request_and_an_abort_ends_it(fleet, background):
    replicas = fleet(2, "--drain-seconds=0")
    client = replicas.client()
    work, victim = stopped_midway(replicas, lambda: background(client.generate, PROMPT, **LONG), 20)
    replicas[victim].process.terminate()
    assert exact(work.result()) == exact(replicas.alone(1 - victim).generate(PROMPT, **LONG))

    client.pause("keep")
    work = background(client.generate, PROMPT, request_id="mine", **LONG)
    wait_until(lambda: replicas[1 - victim].metric("num_requests_waiting"))
    client.abort("mine")
    assert work.result().completions[0].finish_reason == "abort"


def test_a_refusal_is_not_sent_again_and_a_timeout_covers_the_call(fleet):
    replicas = fleet()
    client = replicas.client()
    with pytest.raises(lockstep.InvalidRequestError, match=r"^sampling\.n is -1"):
        client.generate(PROMPT, n=-1)
    client.pause("keep")
    with pytest.raises(lockstep.LockstepError) as caught:
        replicas.client(timeout=0.5).generate(PROMPT)
    assert caught.value.code == "DEADLINE_EXCEEDED"
    for each in replicas.daemons:
        each.wait_until_idle()
    for index in range(2):
        replicas.kill(index)
    with pytest.raises(lockstep.UnavailableError, match=r"no replica can .* is lost .* is lost"):
        client.generate(PROMPT)
