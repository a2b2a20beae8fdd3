"""What the client keeps from the daemon, and what a killed client leaves behind."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import lockstep
from lockstep import _shared_memory, _tensors, _updates
from lockstep.torch import _broadcast
from tests.harness.daemon import children_of, wait_until
from tests.python.equality import emulated_kernels
from tests.python.updates import fingerprint, retrained, tensors_of

NORM = "model.norm.weight"
CUDA = ["--enable-rl", "--device=cuda", "--num-kv-blocks=64", "--max-num-seqs=4"]
# It says when it has reached that function, and then waits there to be killed.
STALLS = """
import signal, sys, numpy, lockstep
def stall(*_):
    print(flush=True)
    signal.pause()
setattr(getattr(lockstep, sys.argv[1]), sys.argv[2], stall)
lockstep.Client(sys.argv[3]).update_weights({"w": numpy.ones(9)}, transport="shared_memory")
"""


@pytest.mark.quick
@pytest.mark.parametrize("transport", ["stream", "nccl"])
def test_nan_and_infinity_are_named_before_anything_is_sent(client, transport):
    def ones(dtype, last):
        return torch.tensor([1.0] * 99 + [last]).to(dtype)

    tensors = {
        "fine": ones(torch.bfloat16, 3e38),
        "empty": torch.ones(0, 3),
        "ids": torch.arange(3),
        "bf16": ones(torch.bfloat16, torch.nan),
        "transposed": ones(torch.float32, -torch.inf).view(10, 10).T,
        "fp8": ones(torch.float8_e4m3fn, torch.nan),
        "array": ones(torch.float16, torch.inf).numpy(),
    }
    with (
        mock.patch.object(_tensors, "_BLOCK_VALUES", 16),
        mock.patch.object(client, "_start", side_effect=AssertionError("a call was started")),
        pytest.raises(lockstep.InvalidRequestError, match=r"in bf16, transposed, fp8, array$"),
    ):
        client.update_weights(tensors, transport=transport)


def stepped_midway(tensors):
    """As an optimizer on another thread would, it changes every tensor when half have been read."""
    whole, middle = _tensors.whole, list(tensors.values())[len(tensors) // 2]

    def read(tensor):
        for each in tensors.values() if tensor is middle else []:
            each *= 2
        return whole(tensor)

    return mock.patch.object(_tensors, "whole", read)


@pytest.mark.parametrize("transport", ["stream", "shared_memory", "nccl", "cuda_ipc"])
def test_weights_that_change_while_they_are_sent_are_not_published(
    checkpoint, serve, tmp_path, monkeypatch, transport
):
    folder = checkpoint("qwen3_moe", cuda_sizes=True)
    tensors = tensors_of(retrained(folder, tmp_path / "new"))
    if transport in ("nccl", "cuda_ipc"):
        client = serve(folder, *CUDA, program="lockstepd-emulated")
    else:
        client = serve(folder, "--enable-rl")
        tensors = {name: tensor.float().numpy() for name, tensor in tensors.items()}
    before = fingerprint(client)
    monkeypatch.setattr(_updates, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(_broadcast, "PACKED_BYTES", 1)
    with emulated_kernels():
        with (
            stepped_midway(tensors),
            pytest.raises(lockstep.LockstepError, match=r"and \d+ more changed during update_w"),
        ):
            client.update_weights(tensors, "torn", transport=transport)
        if transport == "shared_memory":
            assert fingerprint(client) == before
        client.update_weights(tensors_of(folder), "whole", transport=transport)
    assert fingerprint(client) == before
    assert re.findall(r'updated to "(\w+)"', client.daemon.log) == ["whole"]


def test_a_step_before_an_async_updates_task_has_begun_fails_it(checkpoint, serve):
    folder = checkpoint("qwen3_moe")
    client, tensors = serve(folder, "--enable-rl"), tensors_of(folder)
    before = fingerprint(client)

    async def overlap():
        async with lockstep.AsyncClient(client.daemon.address) as other:
            update = asyncio.create_task(other.update_weights(tensors, "before the step"))
            tensors[NORM] *= 2
            await update

    with pytest.raises(lockstep.LockstepError, match=f"{NORM} changed during update_weights"):
        asyncio.run(overlap())
    assert fingerprint(client) == before


@pytest.mark.quick
def test_a_torn_stream_lacks_its_last_chunk(client, monkeypatch):
    """The daemon would commit once it had every byte, even if the call were then cancelled."""
    tensors, sent = {name: torch.ones(8) for name in "abcd"}, []
    monkeypatch.setattr(_updates, "CHUNK_BYTES", 32)
    monkeypatch.setattr(_updates, "_send", lambda _, __, chunks: sent.extend(chunks))
    with stepped_midway(tensors), pytest.raises(lockstep.LockstepError, match="a, b, c, d changed"):
        client.update_weights(tensors)
    assert len(sent) == 3


@pytest.mark.quick
def test_a_gpus_checksum_sees_changes_that_cancel_in_a_plain_sum():
    torch.manual_seed(0)
    tensor = torch.randn(3 * 2048 + 5).bfloat16()
    changes = [tensor * 2, -tensor, tensor.roll(1), tensor.roll(2048)]
    for first, second in [(0, 1), (0, 2048), (-1, -2)]:
        changes.append(tensor.clone())
        changes[-1][[first, second]] = tensor[[second, first]]
    changes.append(tensor.clone())  # These cancel in every row and column.
    changes[-1].view(torch.int16)[[0, 1, 2048, 2049]] += torch.tensor([1, -1, -1, 1]).short()
    sums = _tensors._weighted_sums(tensor)
    assert torch.equal(sums, _tensors._weighted_sums(tensor.clone()))
    assert not any(torch.equal(sums, _tensors._weighted_sums(each)) for each in changes)


@pytest.fixture
def stalled(daemon):
    """Starts a trainer that stalls in an update. Gives its process, and its file in /dev/shm."""
    trainers = []

    def start(*function):
        command = [sys.executable, "-c", STALLS, *function, daemon.address]
        trainer = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
        trainers.append(trainer)
        trainer.stdout.readline()
        opened = [link.readlink() for link in Path(f"/proc/{trainer.pid}/fd").iterdir()]
        [file] = [path for path in opened if path.parent == _shared_memory.FOLDER]
        assert file.stat().st_mode & 0o777 == 0o600
        return trainer, file

    yield start
    for trainer in trainers:
        trainer.kill()
        trainer.communicate()


@pytest.mark.parametrize("function", [("_tensors", "whole"), ("_updates", "_send")])
def test_a_killed_trainer_leaves_nothing_in_shared_memory(stalled, function):
    trainer, file = stalled(*function)
    os.killpg(trainer.pid, signal.SIGKILL)
    wait_until(lambda: not file.exists())

    # A job scheduler sends SIGTERM to every process of the job.
    trainer, file = stalled(*function)
    for pid in [*children_of(trainer.pid), trainer.pid]:
        os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not file.exists())


def test_the_next_update_removes_a_file_whose_janitor_was_killed_too(stalled, client):
    (killed, abandoned), (_, in_use) = (stalled("_updates", "_send") for _ in range(2))
    for pid in [*children_of(killed.pid), killed.pid]:
        os.kill(pid, signal.SIGKILL)
    killed.wait()
    with pytest.raises(lockstep.InvalidRequestError):  # So the shared daemon keeps its weights.
        client.update_weights({NORM: np.ones(1, np.float32)}, transport="shared_memory")
    assert (abandoned.exists(), in_use.exists()) == (False, True)
