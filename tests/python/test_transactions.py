"""Updates in several parts, pauses with holders, and how an operator sees them."""

import asyncio
import dataclasses

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from safetensors.torch import save_file

import lockstep
from tests.harness.daemon import TIMEOUT, wait_until
from tests.python.updates import PROMPT, ManualUpdate, fingerprint, retrained, tensors_of

SERVING = health_pb2.HealthCheckResponse.SERVING
NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING


@pytest.fixture(scope="module")
def old(checkpoint):
    return checkpoint("qwen3_moe")


@pytest.fixture(scope="module")
def new(old, tmp_path_factory):
    return retrained(old, tmp_path_factory.mktemp("transactions") / "new")


@pytest.fixture(scope="module")
def halves(new):
    tensors = list(tensors_of(new).items())
    return dict(tensors[::2]), dict(tensors[1::2])


def queued_request(daemon):
    call = daemon.start("Generate", prompt_token_ids=PROMPT, sampling={"max_tokens": 1})
    wait_until(lambda: daemon.metric("num_requests_waiting"))
    return call


def watch_health(daemon):
    stub = health_pb2_grpc.HealthStub(daemon.channel)
    return (each.status for each in stub.Watch(health_pb2.HealthCheckRequest(), TIMEOUT))


@pytest.mark.quick
@pytest.mark.parametrize("ranks", [1, 2])
def test_parts_by_any_path_appear_together_at_the_commit(old, new, halves, serve, tmp_path, ranks):
    client = serve(old, "--enable-rl", f"--expert-parallel-size={ranks}")
    before = client.info()
    save_file(halves[1], tmp_path / "model.safetensors")
    update_id = client.begin_update()
    call = queued_request(client.daemon)
    client.update_weights(halves[0], update_id=update_id)
    with pytest.raises(lockstep.LockstepError, match=r"the update stays open: .*: missing"):
        client.commit_update(update_id, 7)
    client.update_weights_from_disk(tmp_path, update_id=update_id)
    assert client.info() == dataclasses.replace(before, paused=True, open_update_id=update_id)
    assert not call.done()

    weights = client.commit_update(update_id, 7)
    [span] = call.result().completions[0].weight_versions
    assert (span.weight_version, span.weight_hash) == ("7", weights.hash)
    assert fingerprint(client) == fingerprint(serve(new, "--enable-rl"))


def test_a_transaction_refills_weights_that_a_sleep_has_dropped(old, new, halves, serve):
    cold = serve(new, "--enable-rl")
    client = serve(old, "--enable-rl")

    async def refill():
        async with lockstep.AsyncClient(client.daemon.address) as other:
            await other.abort_update(await other.begin_update())
            await other.sleep(2)
            update_id = await other.begin_update()
            for half in halves:
                with pytest.raises(lockstep.LockstepError, match="send it again"):
                    await other.commit_update(update_id, partial=True)
                await other.update_weights(half, update_id=update_id)
            await other.commit_update(update_id)
            await other.wake()

    asyncio.run(refill())
    assert fingerprint(client) == fingerprint(cold)


def test_a_part_that_never_reaches_the_weights_fails_its_transaction(old, halves, serve):
    client = serve(old, "--enable-rl")
    before = fingerprint(client)

    def by_async_client(method, argument, update_id):
        async def send():
            async with lockstep.AsyncClient(client.daemon.address) as other:
                await getattr(other, method)(argument, update_id=update_id)

        asyncio.run(send())

    def by_client(method, argument, update_id):
        getattr(client, method)(argument, update_id=update_id)

    def by_grpc(_, path, update_id):
        client._call("Control.UpdateWeightsFromDisk", path=path, update_id=update_id)

    not_finite = {name: tensor * float("nan") for name, tensor in halves[0].items()}
    parts = [("update_weights", each) for each in (not_finite, [1])]
    parts += [("update_weights_from_disk", None)]
    for send, method, argument in [
        *((send, *part) for send in (by_client, by_async_client) for part in parts),
        (by_grpc, "", "a\0b"),
    ]:
        update_id = client.begin_update()
        with pytest.raises((lockstep.LockstepError, TypeError, ValueError)):
            send(method, argument, update_id)
        with pytest.raises(lockstep.LockstepError, match="is not open"):
            client.commit_update(update_id, 7, partial=True)
    assert fingerprint(client) == before


def test_a_named_holder_resumes_in_the_middle_of_anothers_transaction(old, halves, serve):
    client = serve(old, "--enable-rl")
    client.pause("keep", holder="evaluator")
    update_id, call = client.begin_update(), queued_request(client.daemon)
    client.update_weights(halves[0], update_id=update_id)
    client.resume(holder="evaluator")
    client.update_weights(halves[1], update_id=update_id)
    weights = client.commit_update(update_id)
    assert call.result().completions[0].weight_versions[0].weight_hash == weights.hash


def test_an_abandoned_transaction_that_wrote_nothing_lets_the_old_weights_serve(old, serve):
    client = serve(old, "--enable-rl", "--update-idle-seconds=1")
    before = fingerprint(client)
    update_id = client.begin_update()
    assert fingerprint(client) == before
    with pytest.raises(lockstep.LockstepError, match="silent for --update-idle-seconds"):
        client.commit_update(update_id, partial=True)


def test_an_abandoned_transaction_that_wrote_serves_nothing(old, new, halves, serve):
    client = serve(old, "--enable-rl", "--update-idle-seconds=3")
    daemon, update_id = client.daemon, client.begin_update()
    client.update_weights(halves[0], update_id=update_id)
    call = queued_request(daemon)
    wait_until(lambda: "not whole" in daemon.get("/health")[1])
    with pytest.raises(lockstep.LockstepError, match="partly updated"):
        client.resume()
    with pytest.raises(lockstep.LockstepError, match="is not open"):
        client.update_weights(halves[1], update_id=update_id)
    assert not call.done()
    weights = client.update_weights_from_disk(new)
    assert call.result().completions[0].weight_versions[0].weight_hash == weights.hash


def test_a_stream_that_stalls_is_not_healthy(old, new, serve):
    client = serve(old, "--enable-rl", "--update-idle-seconds=15")
    health = watch_health(client.daemon)
    assert next(health) == SERVING
    update = ManualUpdate(client, tensors_of(new))
    update.send_bytes(len(update.data) // 2)
    assert next(health) == NOT_SERVING
    assert "silent client" in client.daemon.get("/health")[1]
    update.send_bytes(len(update.data) - update.position)
    update.finish()
    assert next(health) == SERVING


def test_a_pause_and_the_version_show_in_the_log_the_metrics_and_the_info(old, serve):
    client = serve(old, "--enable-rl")
    daemon, name = client.daemon, 'eval "2"\n\\'
    weights = client.update_weights_from_disk(old, name)
    assert daemon.metric("weights_info", weight_version=name, weight_hash=weights.hash) == 1
    assert daemon.metric("paused") == 0

    client.pause(holder=name)
    client.pause()
    call = queued_request(daemon)
    client.resume()
    assert (client.info().pause_holders, client.info().paused) == ([name], True)
    assert (daemon.metric("paused"), daemon.metric("pause_holder_info", holder=name)) == (1, 1)
    last_line = daemon.log.splitlines()[-1]
    assert last_line.endswith(r'resumed by the unnamed holder; still paused by "eval \"2\"\n\\"')
    assert not call.done()
    client.resume(holder=name)
    assert call.result().completions[0].finish_reason == "length"

    client.begin_update()
    client.sleep()
    assert [daemon.metric(each) for each in ("paused", "weight_update_open", "asleep")] == [1] * 3
