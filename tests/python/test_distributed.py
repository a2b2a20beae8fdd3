"""Two Gloo ranks."""

import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as distributed
from torch.distributed import fsdp

import lockstep
from lockstep import _tensors
from lockstep.torch import align, fully_shard, sequence_logprobs, weight_hash
from tests.e2e.checkpoints import bits, random_tokens
from tests.python.equality import assert_equal_bits, load

NORM = "model.norm.weight"
BF16 = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
# By rank. The second has too few tokens for a selection, or for the longest compressor's run.
LENGTHS = [(3, 20), (2,)]


def loss_of(model, client, rank):
    return assert_equal_bits(model, client, 0.7, ["left"], LENGTHS[rank])


def chunked_loss_of(model, client, rank):
    """The second rank has no label to score, and must take part all the same."""
    tokens = random_tokens(LENGTHS[rank][-1])
    ids = torch.tensor([tokens])
    labels = torch.full_like(ids, -100) if rank else ids
    logprobs, entropy = sequence_logprobs(model, ids, None, 0.7, labels=labels, return_entropy=True)
    expected = [0] if rank else client.score(tokens, temperature=0.7).logprobs
    assert bits(logprobs[0].tolist()) == bits(expected)
    return -(logprobs + entropy / 10).mean()


def train(folder, client, wrap, dtype, rank):
    def make():
        return align(load(folder, dtype), client)

    alone = make()
    losses = loss_of, chunked_loss_of
    sum(loss(alone, client, each) / 2 for loss in losses for each in range(2)).backward()
    inner = make()
    model = wrap(inner)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(2):
        for loss in losses:
            loss(model, client, rank).backward()
        if step == 0:
            for sharded, (name, whole) in zip(
                model.parameters(), alone.named_parameters(), strict=True
            ):
                if not whole.requires_grad:
                    continue
                grad = getattr(sharded.grad, "full_tensor", sharded.grad.detach)()
                assert (grad - whole.grad).norm() < 2**-6 * whole.grad.norm(), name
        optimizer.step()
        optimizer.zero_grad()

        distributed.barrier()
        if rank == 0 or isinstance(model, fsdp.FSDPModule):
            assert client.update_weights(inner.state_dict(), step).version == str(step)
        distributed.barrier()
        assert weight_hash(inner) == client.info().weight_hash != weight_hash(alone)
    loss_of(model, client, rank)
    return inner


def assert_one_ranks_bad_shard_fails_both(state, client, rank):
    norm = state[NORM] = state[NORM].clone()
    shard, whole = norm.to_local(), _tensors.whole

    def stepping(tensor):
        shard.add_(rank)
        return whole(tensor)

    before = client.info().weight_hash
    for transport in ("stream", "shared_memory"):
        with (
            mock.patch.object(_tensors, "whole", stepping),
            pytest.raises(lockstep.LockstepError, match=f"^{NORM} changed"),
        ):
            client.update_weights({NORM: norm}, partial=True, transport=transport)
    shard[0] = torch.nan if rank else 1
    with pytest.raises(lockstep.InvalidRequestError, match=f"NaN or infinity in {NORM}$"):
        client.update_weights(state)
    assert client.info().weight_hash == before


def run_rank(rank, store, jobs):
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(minutes=5), world_size=2, rank=rank
    )
    wrappers = [
        (torch.nn.parallel.DistributedDataParallel, torch.bfloat16),
        (fully_shard, torch.bfloat16),
        (lambda model: fully_shard(model, mp_policy=BF16), torch.float32),
    ]
    for folder, address in jobs:
        client = lockstep.Client(address, timeout=600)
        for wrap, dtype in wrappers:
            distributed.barrier()
            client.update_weights_from_disk(folder)
            distributed.barrier()
            model = train(folder, client, wrap, dtype, rank)

        # A refusal reaches both ranks, and leaves neither waiting for the other.
        with pytest.raises(lockstep.InvalidRequestError, match="stray"):
            client.update_weights(model.state_dict() | {"stray": torch.ones(1)})
        assert_one_ranks_bad_shard_fails_both(model.state_dict(), client, rank)
        with pytest.raises(TypeError, match="group of its own"):
            loss_of(fsdp.fully_shard(align(load(folder, torch.float32)), mp_policy=BF16), client, 0)
        masters = fully_shard(align(load(folder), dtype="float32").float(), mp_policy=BF16)
        with pytest.raises(TypeError, match="downcast from fp32"):
            chunked_loss_of(masters, client, 0)
        rounding = fsdp.MixedPrecisionPolicy(output_dtype=torch.bfloat16)
        rounded = fsdp.fully_shard(align(load(folder, torch.float32)), mp_policy=rounding)
        with pytest.raises(TypeError, match="log-probs have been rounded"):
            chunked_loss_of(rounded, client, 0)
    distributed.destroy_process_group()


def test_ddp_and_fsdp2_keep_the_bits_through_training(checkpoint, serve, tmp_path):
    families = "qwen3_moe", "glm4_moe", "granitemoe", "glm_moe_dsa", "deepseek_v4"
    folders = [checkpoint(family) for family in (*families, "qwen3_5_moe")]
    jobs = [(folder, serve(folder, "--enable-rl").daemon.address) for folder in folders]
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store", jobs), nprocs=2)
