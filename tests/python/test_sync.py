"""lockstep.torch.update_weights sends what has changed, and is right whatever the daemon holds."""

import datetime
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as distributed
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import lockstep
from lockstep import _updates
from lockstep.torch import (
    _kernels,
    align,
    fully_shard,
    sequence_logprobs,
    update_weights,
    weight_hash,
)
from tests.python.equality import assert_equal_bits, emulated_kernels, load
from tests.python.lora import factors, with_lora

NORM = "model.norm.weight"
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def client(checkpoint, serve):
    return serve(checkpoint("qwen3_moe"), "--enable-rl")


@pytest.fixture
def model(checkpoint, client):
    return align(with_lora(load(checkpoint("qwen3_moe"))), client)


def sync(model, client, *args, **options):
    """The names in each manifest that was sent."""
    with mock.patch.object(_updates, "update", wraps=_updates.update) as update:
        weights = update_weights(model, client, *args, **options)
    info = client.info()
    assert weights == lockstep.Weights(info.weight_version, info.weight_hash)
    assert weights.hash == weight_hash(model, info.precision)
    return [[name for name, _ in call.args[1]] for call in update.call_args_list]


def step(model, name="layers.0.self_attn.q_proj.lora_B"):
    next(each for key, each in model.named_parameters() if name in key).data.add_(0.25)


@pytest.mark.parametrize("transport", ["stream", "shared_memory"])
def test_only_changed_tensors_are_sent(model, client, transport):
    [everything] = sync(model, client, 0, transport=transport)
    assert {NORM, Q_PROJ} < set(everything)
    step(model)
    assert sync(model, client, 1, transport=transport) == [[Q_PROJ]]
    step(model, NORM)
    assert sync(model, client, 1, transport=transport) == [[NORM]]
    model.model.model.layers[0].self_attn.q_proj.scale_layer(2)
    assert sync(model, client, transport=transport) == [[Q_PROJ]]
    [[smallest]] = sync(model, client, "renamed", transport=transport)
    assert smallest.endswith("q_norm.weight")
    assert client.info().weight_version == "renamed"


def test_a_daemon_that_holds_something_else_gets_everything(checkpoint, model, client):
    [everything] = sync(model, client)

    def leave_a_transaction_open():
        client.update_weights({NORM: torch.ones(78)}, update_id=client.begin_update())

    def drop_the_weights():
        client.sleep(2)
        client.wake()

    with lockstep.Client(client.daemon.address) as other:
        for disturb in (
            lambda: other.update_weights_from_disk(checkpoint("qwen3_moe")),
            lambda: other.update_weights({NORM: torch.ones(78)}, partial=True),
            leave_a_transaction_open,
            drop_the_weights,
        ):
            disturb()
            step(model)
            assert sync(model, client) == [everything]


def test_an_update_between_looking_and_sending_is_noticed(model, client):
    [everything] = sync(model, client)
    step(model)
    stale = client.info()
    served = client.update_weights({NORM: torch.ones(78)}, partial=True)
    with pytest.raises(lockstep.LockstepError, match=f"unchanged.*have the hash {served.hash}"):
        client.update_weights(
            {NORM: torch.zeros(78)}, partial=True, base_weight_hash=stale.weight_hash
        )
    infos = iter([stale])
    with mock.patch.object(client, "info", lambda info=client.info: next(infos, None) or info()):
        assert sync(model, client) == [[Q_PROJ], everything]


def test_each_daemon_gets_what_it_lacks(checkpoint, serve, model, client):
    second = serve(checkpoint("qwen3_moe"), "--dynamic-load-weight", "--dtype=float32")
    assert client.info().instance_id != second.info().instance_id
    assert sync(model, client) == sync(model, second)
    step(model)
    assert sync(model, client) == [[Q_PROJ]]
    step(model, NORM)
    assert sync(model, second) == [[Q_PROJ, NORM]]
    assert sync(model, client) == [[NORM]]


def test_one_merged_tensor_exists_at_a_time(model, client):
    merge, alive, most = _kernels.merge_lora, weakref.WeakValueDictionary(), []

    def counting(*args):
        alive[len(most)] = (merged := merge(*args)).untyped_storage()
        most.append(len(alive))
        return merged

    # The chunk that is being filled refers to the tensors that are in it.
    with (
        mock.patch.object(_kernels, "merge_lora", counting),
        mock.patch.object(_updates, "CHUNK_BYTES", 256),
    ):
        update_weights(model, client)
    assert len(most) > 40
    assert max(most) <= 3


def test_the_guards_cover_adapters(model, client):
    sync(model, client)
    before = client.info()
    step(model)
    merge = _kernels.merge_lora
    with (
        mock.patch.object(_kernels, "merge_lora", lambda *args: step(model, NORM) or merge(*args)),
        pytest.raises(lockstep.LockstepError, match=f"^{NORM} changed during"),
    ):
        update_weights(model, client)
    with pytest.raises(ValueError, match="has an adapter, and cuda_ipc"):
        update_weights(model, client, transport="cuda_ipc")
    with pytest.raises(lockstep.InvalidRequestError, match=r"call lockstep.torch.update_weights"):
        client.update_weights(model.state_dict())
    for name, factor in factors(model).items():
        if "layers.0.self_attn.q_proj" in name:
            factor.data.fill_(1e30)  # Only their product is infinite.
    with pytest.raises(lockstep.InvalidRequestError, match=f"NaN or infinity in {Q_PROJ}$"):
        update_weights(model, client)
    assert client.info() == before


def test_a_head_that_has_come_untied_is_refused(checkpoint, serve):
    client = serve(checkpoint("granitemoe"), "--enable-rl")
    model = load(checkpoint("granitemoe"))
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    assert "lm_head.weight" not in sync(model, client)[0]
    step(model, "lm_head")
    with pytest.raises(ValueError, match="differs from the embedding"):
        update_weights(model, client)


def test_wrappers_are_removed(checkpoint, client):
    model = load(checkpoint("qwen3_moe"), torch.float32)
    layers = model.model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), checkpoint_wrapper(layers[1])
    wrapped = torch.compile(model)
    step(model, NORM)
    sync(wrapped, client)
    step(model, NORM)
    named = {f"module.{name}": each for name, each in wrapped.named_parameters()}
    assert "module._orig_mod.model.layers.0._checkpoint_wrapped_module.mlp.gate.weight" in named
    assert client.update_weights(named).hash == weight_hash(wrapped)
    with pytest.raises(lockstep.InvalidRequestError, match="past the last layer"):
        client.update_weights(named | {"module.model.layers.3.mlp.gate.weight": torch.ones(1)})


@pytest.mark.parametrize("transport", ["cuda_ipc", "nccl"])
def test_the_transports_of_a_gpu(checkpoint, serve, transport):
    folder = checkpoint("qwen3_moe", cuda_sizes=True)
    flags = "--device=cuda", "--enable-rl", "--num-kv-blocks=256"
    client = serve(folder, *flags, program="lockstepd-emulated")
    with emulated_kernels():
        model = align(with_lora(load(folder)) if transport == "nccl" else load(folder), client)
        sync(model, client, transport=transport)
        step(model, "layers.0.self_attn.q_proj.lora_B" if transport == "nccl" else Q_PROJ)
        assert sync(model, client, transport=transport) == [[Q_PROJ]]
        assert_equal_bits(model, client, 0.7, ["left"], (3,), 2)
        client.close()


def train_sharded(folder, clients, rank, wrap, dtype, **options):
    def make():
        return align(with_lora(load(folder, dtype), **options), clients[0])

    def backward(model, rank):
        ids = torch.arange(20).view(2, 10)[rank, None]
        (sequence_logprobs(model, ids).sum() / 2).backward()

    alone, model, client = make(), wrap(make()), clients[rank]
    sharded = isinstance(model, fsdp.FSDPModule)
    if sharded:  # as TRL takes its reference log-probs
        with torch.no_grad(), model.disable_adapter():
            sequence_logprobs(model, torch.arange(5)[None])
    assert update_weights(model, client, senders={0, 1}).hash == weight_hash(alone)
    backward(alone, 0)
    backward(alone, 1)
    backward(model, rank)
    for own, (name, whole) in zip(model.parameters(), alone.named_parameters(), strict=True):
        if whole.grad is not None:
            grad = 2 * getattr(own.grad, "full_tensor", own.grad.detach)()
            assert (grad - whole.grad).norm() <= 2**-7 * whole.grad.norm(), name

    torch.optim.AdamW(model.parameters(), lr=1e-2).step()
    [sent] = sync(model, client, senders={0, 1})
    assert "model.layers.0.input_layernorm.weight" not in sent
    assert client.info().weight_hash != weight_hash(alone)
    assert_equal_bits(model, client, 0.7, ["left"], (9,))
    distributed.barrier()
    return model


def run_rank(rank, store, jobs):
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(minutes=5), world_size=2, rank=rank
    )
    bf16 = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)

    def shard(model):
        return fully_shard(model, mp_policy=bf16)

    def connect(family):
        folder, addresses = jobs[family]
        return folder, [lockstep.Client(address, timeout=600) for address in addresses]

    saved = {"modules_to_save": ["post_attention_layernorm"]}
    train_sharded(*connect("deepseek_v4"), rank, shard, torch.bfloat16, **saved)
    train_sharded(*connect("glm_moe_dsa"), rank, shard, torch.float32)
    folder, clients = connect("qwen3_moe")
    train_sharded(folder, clients, rank, torch.nn.parallel.DistributedDataParallel, torch.bfloat16)
    model = train_sharded(folder, clients, rank, shard, torch.bfloat16, **saved)

    # A change in one rank's shard counts, and one daemon that has fallen behind is caught up.
    client = clients[rank]
    model.reshard()
    model.model.model.norm.weight.to_local().add_(rank)
    assert sync(model, client, senders={0, 1}) == [[NORM]]
    if rank == 1:
        client.update_weights_from_disk(folder)
    assert len(sync(model, client, senders={0, 1})[0]) > 20

    # Two senders that share a daemon, and a sender that is not rank 0.
    for senders in {0, 1}, {1}:
        distributed.barrier()
        model.model.model.norm.weight.to_local().add_(1)
        with mock.patch.object(_updates, "_send", wraps=_updates._send) as send:
            sync(model, clients[0], senders=senders)
        assert send.call_count == (rank == min(senders))
    with pytest.raises(ValueError, match=r"senders is \[0\] on rank 0 and \[1\] on another"):
        update_weights(model, client, senders={rank})
    with pytest.raises(ValueError, match="ranks below 2"):
        update_weights(model, client, senders={2})

    narrowed = fsdp.fully_shard(align(with_lora(load(folder))), mp_policy=bf16)
    with pytest.raises(TypeError, match=r"an adapter of .* has been downcast"):
        sequence_logprobs(narrowed, torch.arange(5)[None])
    distributed.destroy_process_group()


def test_adapters_under_ddp_and_fsdp2_with_a_daemon_for_each_rank(checkpoint, serve, tmp_path):
    folders = {each: checkpoint(each) for each in ("deepseek_v4", "glm_moe_dsa", "qwen3_moe")}
    jobs = {
        family: (folder, [serve(folder, "--enable-rl").daemon.address for _ in range(2)])
        for family, folder in folders.items()
    }
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store", jobs), nprocs=2)
