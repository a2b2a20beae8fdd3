"""An update commits on every rank, or serves on none."""

from unittest import mock

import pytest

import lockstep
from lockstep.torch import _broadcast
from tests.e2e.checkpoints import bits, random_tokens
from tests.harness.daemon import wait_until
from tests.parallel.hosts import two_hosts
from tests.parallel.layouts import ONE_OF_EACH_KIND
from tests.python.equality import emulated_kernels
from tests.python.updates import ManualUpdate, fingerprint, in_flight, retrained, tensors_of

LAST_EXPERT = "model.layers.0.mlp.experts.10.down_proj.weight"
CUDA = ["--enable-rl", "--device=cuda", "--num-kv-blocks=64", "--max-num-seqs=4"]


@pytest.fixture
def old(checkpoint):
    return checkpoint("qwen3_moe", cuda_sizes=True)


@pytest.fixture
def new(old, tmp_path):
    return retrained(old, tmp_path / "new")


def on_every_rank(client, length=20):
    """Several prompts at once, which are spread over the ranks."""
    prompts = [random_tokens(length, seed=seed) for seed in range(4)]
    groups = client.generate_batch(prompts, max_tokens=3, seed=1, ignore_eos=True)
    return [bits(group.completions[0].logprobs) for group in groups], client.info().weight_hash


@pytest.mark.parametrize("layout", ONE_OF_EACH_KIND, ids=str)
def test_each_path_gives_a_cold_start(serve, old, new, tmp_path, layout):
    one_expert = retrained(old, tmp_path / "one", [LAST_EXPERT])
    cold = {
        folder: on_every_rank(serve(folder, "--enable-rl")) for folder in (old, new, one_expert)
    }
    client = serve(old, "--enable-rl", *layout.flags)
    assert on_every_rank(client) == cold[old]
    for folder, update in [
        (new, lambda: client.update_weights_from_disk(new)),
        (old, lambda: client.update_weights(tensors_of(old))),
        (
            one_expert,
            lambda: client.update_weights(
                {LAST_EXPERT: tensors_of(one_expert)[LAST_EXPERT]}, partial=True
            ),
        ),
        (new, lambda: client.update_weights(tensors_of(new), transport="shared_memory")),
    ]:
        update()
        assert on_every_rank(client) == cold[folder]


@pytest.mark.parametrize("layout", ONE_OF_EACH_KIND[:2], ids=str)
def test_a_broken_stream_serves_nowhere_until_a_whole_update(serve, old, new, layout):
    client = serve(old, "--enable-rl", *layout.flags)
    waiting = in_flight(client, max_tokens=400)
    update = ManualUpdate(client, tensors_of(new))
    update.send_bytes(len(update.data) * 2 // 3)
    with pytest.raises(lockstep.LockstepError, match="nothing is served"):
        update.finish()
    assert client.daemon.get("/health")[0] == 503
    client.update_weights(tensors_of(new))
    client.resume()
    assert len(waiting.result().completions[0].token_ids) == 400
    assert on_every_rank(client) == on_every_rank(serve(new, "--enable-rl"))


def test_hosts_that_find_different_things_at_a_path(old, new, tmp_path):
    cwds = [tmp_path / "first", tmp_path / "second"]
    for cwd, folder in zip(cwds, (new, old), strict=True):
        cwd.mkdir()
        (cwd / "differs").symlink_to(folder)
    (cwds[0] / "only here").symlink_to(new)
    with two_hosts(old, cwds=cwds) as hosts, lockstep.Client(hosts[0].address()) as client:
        before = on_every_rank(client)
        with pytest.raises(lockstep.LockstepError, match="the weights are unchanged: rank 1: "):
            client._call("Control.UpdateWeightsFromDisk", path="only here")
        assert on_every_rank(client) == before
        with pytest.raises(lockstep.LockstepError, match=r"nothing is served.*rank 1 has another"):
            client._call("Control.UpdateWeightsFromDisk", path="differs")
        client.update_weights_from_disk(old)
        assert on_every_rank(client) == before


@pytest.mark.parametrize("flags", [["--enable-rl"], CUDA], ids=["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["expert", "tensor"])
def test_all_ranks_sleep_and_wake(serve, old, flags, kind):
    client = serve(old, *flags, f"--{kind}-parallel-size=2", program="lockstepd-emulated")
    before = on_every_rank(client, 3)
    client.sleep(1)
    client.wake()
    assert on_every_rank(client, 3) == before
    client.sleep(2)
    client.wake()
    assert client.daemon.get("/health")[0] == 503
    client.update_weights(tensors_of(old))
    assert on_every_rank(client, 3) == before


@pytest.mark.parametrize("flags", [[], ["--expert-parallel-size=3"]], ids=["alone", "ranks"])
def test_a_trainer_broadcasts_over_nccl(serve, old, new, flags):
    expected = fingerprint(serve(new, *CUDA, program="lockstepd-emulated"))
    client = serve(old, *CUDA, *flags, program="lockstepd-emulated")
    before = fingerprint(client)
    with emulated_kernels(), mock.patch.object(_broadcast, "PACKED_BYTES", 20_000):
        assert client.update_weights(tensors_of(new), "new", transport="nccl").version == "new"
        assert fingerprint(client) == expected

        short = {name: tensor for name, tensor in tensors_of(old).items() if name != LAST_EXPERT}
        with pytest.raises(lockstep.LockstepError, match=f"(?s)unchanged.*{LAST_EXPERT}"):
            client.update_weights(short, transport="nccl")
        assert fingerprint(client) == expected

        for _ in range(2):
            client.update_weights(tensors_of(old), transport="nccl")
            assert fingerprint(client) == before


def test_both_transports_of_a_gpu_are_copied_on_the_device(serve, old, new):
    layout = ONE_OF_EACH_KIND[2]
    client = serve(old, *CUDA, *layout.flags, "--profile-kernels", program="lockstepd-emulated")
    expected = {old: fingerprint(client)}
    client.update_weights_from_disk(new)
    expected[new] = fingerprint(client)
    launches = 1  # the self-check's
    for transport, folder in [("cuda_ipc", old), ("nccl", new)]:
        with emulated_kernels():
            client.update_weights(tensors_of(folder), transport=transport)
        assert fingerprint(client) == expected[folder]
        launches += 1
        assert client.daemon.metric("kernel_launches_total", kernel="CopyWeights") == launches


def test_a_trainer_that_fails_after_the_first_batch_leaves_nothing_served(serve, old, new):
    client = serve(
        old,
        *CUDA,
        "--expert-parallel-size=2",
        program="lockstepd-emulated",
        env={"CUDA_EMULATOR_MEMORY_MB": "48"},  # so that a batch has 96 KiB
    )
    before, pack = fingerprint(client), _broadcast._pack

    def fail_after(parts):
        def some_parts(*arguments):
            yield from list(pack(*arguments))[parts]
            raise MemoryError

        failures = client.daemon.log.count("NCCL failed")
        with mock.patch.object(_broadcast, "_pack", some_parts), pytest.raises(MemoryError):
            client.update_weights(tensors_of(new), transport="nccl")
        wait_until(lambda: client.daemon.log.count("NCCL failed") > failures)

    with emulated_kernels(), mock.patch.object(_broadcast, "PACKED_BYTES", 20_000):
        fail_after(slice(1))
        assert fingerprint(client) == before
        fail_after(slice(-1))
        wait_until(lambda: client.daemon.get("/health")[0] == 503)
        client.update_weights(tensors_of(old), transport="nccl")
    assert fingerprint(client) == before


def test_a_join_that_is_given_up_frees_the_daemon(serve, old):
    client = serve(old, *CUDA, "--update-idle-seconds=1000000", program="lockstepd-emulated")
    before = fingerprint(client)
    with (
        lockstep.Client(client.daemon.address, timeout=1) as trainer,
        pytest.raises(lockstep.LockstepError, match="Deadline"),
    ):
        trainer._call(
            "Control.JoinBroadcast", nccl_unique_id=b"x" * 128, rank_offset=1, world_size=2
        )
    assert fingerprint(client) == before


def test_a_daemon_on_a_cpu_refuses_to_join_at_once(serve, old):
    client = serve(old, "--enable-rl")
    with emulated_kernels(), pytest.raises(lockstep.LockstepError, match="NCCL needs a GPU"):
        client.update_weights(tensors_of(old), transport="nccl")
