"""Updates and the other control calls reach every replica."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import lockstep
from lockstep import _tensors, _updates
from lockstep.torch import _broadcast
from tests.e2e.calls import PROMPT
from tests.harness.daemon import wait_until
from tests.python.equality import emulated_kernels
from tests.python.updates import retrained, tensors_of
from tests.replicas.fleet import Blocking, states

NORM = "model.norm.weight"
CUDA = ["--device=cuda", "--num-kv-blocks=64", "--max-num-seqs=4"]


def served(replicas, *indices):
    infos = (replicas.alone(index).info() for index in indices or range(len(replicas.daemons)))
    return set(map(lockstep.Weights.parse, infos))


@pytest.mark.parametrize("kind", [lockstep.Client, Blocking], ids=["sync", "async"])
def test_each_update_reaches_all_and_reads_its_tensors_once(fleet, old, new, kind, monkeypatch):
    monkeypatch.setattr(_updates, "CHUNK_BYTES", 5000)
    replicas = fleet(3)
    client, hashes = replicas.client(kind), []
    for transport, folder in [("stream", new), ("shared_memory", old)]:
        tensors = tensors_of(folder)
        with mock.patch.object(_tensors, "whole", wraps=_tensors.whole) as read:
            weights = client.update_weights(iter(tensors.items()), transport, transport=transport)
        assert (served(replicas), read.call_count) == ({weights}, len(tensors))
        hashes.append(weights.hash)

    update_id = client.begin_update()
    pairs = list(tensors_of(new).items())
    for bucket in (pairs[:10], pairs[10:]):
        client.update_weights(bucket, update_id=update_id)
    assert {client.commit_update(update_id, "parts")} == served(replicas)
    assert client.info().weight_hash == hashes[0] != hashes[1]
    assert {client.update_weights_from_disk(old, "disk")} == served(replicas)
    assert {client.set_weight_version("renamed")} == served(replicas)

    with pytest.raises(lockstep.InvalidRequestError, match=rf"(?s)127.*unchanged.*{NORM}: missing"):
        client.update_weights({k: v for k, v in tensors_of(new).items() if k != NORM})
    assert served(replicas) == {lockstep.Weights("renamed", hashes[1])}


def test_a_replica_killed_during_a_stream_is_left_behind(fleet, new, monkeypatch):
    replicas, encode = fleet(), _updates._encode
    monkeypatch.setattr(_updates, "CHUNK_BYTES", 1000)

    def killing(parts, size, position):
        if position == 20_000:
            replicas.kill(0)
        return encode(parts, size, position)

    monkeypatch.setattr(_updates, "_encode", killing)
    client = replicas.client()
    assert {client.update_weights(tensors_of(new), "new")} == served(replicas, 1)
    assert states(client) == ["lost", "serving"]


def test_a_replica_that_refuses_an_update_is_named_and_loses_its_requests(fleet, new, tmp_path):
    replicas = fleet(1)
    (key := tmp_path / "key").write_text("a-long-enough-secret")
    replicas.add(f"--admin-key-file={key}")
    client, stubborn = (
        replicas.client(),
        lockstep.Client(replicas[1].address, admin_key=key.read_text()),
    )
    with stubborn, ThreadPoolExecutor() as pool:
        stubborn.pause("keep")
        replicas.alone(0).sleep()
        clients = client, replicas.client(replica_timeout=2)  # The second is not told.
        queued = [pool.submit(each.generate, PROMPT, max_tokens=2) for each in clients]
        wait_until(lambda: replicas[1].metric("num_requests_waiting") == 2)
        replicas.alone(0).wake()
        with pytest.raises(
            lockstep.LockstepError, match=f"^{replicas[1].address}: .*1 of the other"
        ):
            client.update_weights_from_disk(new, "new")
        for each in queued:
            [span] = each.result().completions[0].weight_versions
            assert span.weight_version == "new"
    assert states(client) == ["serving", "stale"]


def test_pause_sleep_and_reset_reach_all(fleet, old):
    replicas = fleet()
    client = replicas.client()

    def cached():
        return [replicas.alone(i).generate(PROMPT, max_tokens=1).cached_tokens for i in range(2)]

    assert [cached(), cached()] == [[0, 0], [5, 5]]
    client.reset_prefix_cache()
    assert cached() == [0, 0]

    client.pause(holder="trainer")
    assert (states(client), client.info().pause_holders) == (["paused"] * 2, ["trainer"])
    replicas.restart(0)  # It has missed the pause, and so gets nothing until the resume.
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(client.generate_batch, [[1], [2], [3]], max_tokens=1)
        wait_until(lambda: replicas[1].metric("num_requests_waiting") == 3)
        client.resume(holder="trainer")
        queued.result()

    for level in (1, 2):
        client.sleep(level)
        assert states(client) == ["asleep"] * 2
        with pytest.raises(lockstep.UnavailableError, match="is asleep"):
            client.generate(PROMPT)
        with pytest.raises(lockstep.UnavailableError, match=r"not ready within 0 s: .* asleep"):
            client.wait_until_ready(0)
        assert client.detokenize(client.tokenize("awake")) == "awake"
        if level == 2:
            client.update_weights_from_disk(old)
        client.wake()
        assert states(client) == ["serving"] * 2


def test_one_broadcast_reaches_every_rank_of_every_replica(fleet, checkpoint, tmp_path):
    old = checkpoint("qwen3_moe", cuda_sizes=True)
    new = retrained(old, tmp_path / "new")
    replicas = fleet(0, *CUDA, folder=old, program="lockstepd-emulated")
    replicas.add("--tensor-parallel-size=2")
    replicas.add()
    client = replicas.client()
    expected = client.update_weights_from_disk(new, "new")
    client.update_weights_from_disk(old)
    with emulated_kernels(), mock.patch.object(_broadcast, "PACKED_BYTES", 100_000):
        assert client.update_weights(tensors_of(new), "new", transport="nccl") == expected
        assert served(replicas) == {expected}

        replicas.restart(1)  # The group forms again without it, and then with it.
        part = {NORM: tensors_of(old)[NORM]}
        client.update_weights(part, "part", partial=True, transport="nccl")
        assert states(client) == ["serving", "stale"]
        client.update_weights(tensors_of(new), "new", transport="nccl")
        assert served(replicas) == {expected}
        assert {client.update_weights(tensors_of(old), transport="cuda_ipc")} == served(replicas)
