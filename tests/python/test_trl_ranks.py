"""TRL's trainer on two ranks, under DDP and under FSDP2."""

import os
from unittest import mock

import pytest
import torch
import transformers
from torch import distributed

import lockstep
from lockstep import _ranks
from lockstep.torch import weight_hash
from lockstep.trl import MismatchError
from tests.harness.daemon import Daemon, free_ports
from tests.python.trl_ranks import Job, assert_served, is_sharded, on_two_ranks
from tests.python.trl_runs import (
    EACH_STEP,
    EQUAL_BITS,
    SHORT_TURNS,
    after_step,
    assert_same_weights,
    disturb,
    logged,
    weights_of,
    with_tools,
    write_model,
)


def assert_saved(trainer, folder):
    """The daemon and from_pretrained both read it."""
    expected = weights_of(trainer)
    distributed.barrier()
    with mock.patch.dict(os.environ, FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    trainer.client.update_weights_from_disk(folder, "saved")
    assert_served(trainer, "saved")


def each_daemon_is_updated_once(job, rank):
    shared = [job.addresses[0], f"ipv4:{job.addresses[0]}"]  # one daemon under two names
    once = 0 if rank else 3
    for address, updates in [(job.addresses[rank], 3), (shared[rank], once), (job.addresses, once)]:
        trainer = job.make(address)
        with mock.patch.object(trainer.client, "_start", wraps=trainer.client._start) as start:
            trainer.train()
        assert logged(trainer, EQUAL_BITS) == [1, 1]
        assert [call.args[0] for call in start.mock_calls].count("Control.UpdateWeights") == updates
        assert_served(trainer, "2")


def ranks_fail_together(job, rank):
    trainer = job.make(max_completion_length=1)
    disturb(trainer, lambda: rank == 1)
    with pytest.raises(MismatchError, match=r"of rank 1 at step 0.* is layers\.0\.attn\.v at"):
        trainer.train()
    trainer = job.make(max_completion_length=1)
    disturb(trainer, lambda: rank == 1)
    if rank == 1:
        trainer.client.trace = mock.Mock(side_effect=lockstep.UnavailableError("gone"))
    with pytest.raises(MismatchError, match=r"of rank 1 at step 0.* could not be traced"):
        trainer.train()
    trainer = job.make(max_completion_length=1, own={"allow_mismatch": True})
    disturb(trainer, lambda: rank == 1)
    trainer.train()
    assert logged(trainer, EQUAL_BITS) == [0.5, 0.5]

    with pytest.raises(lockstep.InvalidRequestError, match="top_k"):
        job.make(top_k=-5 if rank else 0).train()


def a_restart_amid_tool_calls_changes_nothing(job, rank):
    """Rank 1's daemon restarts in its second step, by when rank 0 has taken its last turn."""
    [port] = free_ports(1)
    daemons = [Daemon(job.folder, "--enable-rl", "--drain-seconds=0", f"--port={port}")]

    def run(restart):
        options = SHORT_TURNS | {"max_completion_length": 150, "per_device_train_batch_size": 6}
        trainer = job.make(
            daemons[0].address,
            own=with_tools(job.folder),
            max_tool_calling_iterations=2 * rank,
            **options,
        )
        generate, steps = trainer.client.generate_batch, []

        def restarting(*args, **kwargs):
            steps.append(trainer.state.global_step)
            if restart and steps.count(1) == 2:
                daemons[-1].__exit__()
                daemons.append(Daemon(job.folder, "--enable-rl", f"--port={port}"))
            return generate(*args, **kwargs)

        with mock.patch.object(trainer.client, "generate_batch", restarting):
            trainer.train()
        assert logged(trainer, EQUAL_BITS) == [1, 1]
        return trainer

    try:
        trainer = run(restart=True)
        assert _ranks.gather(len(daemons)) == [1, 2]
        assert_same_weights(trainer, run(restart=False))
    finally:
        daemons[-1].__exit__()
    trainer._daemons._timeout = 0
    with pytest.raises(lockstep.UnavailableError, match="daemon_timeout"):
        trainer.train()


def under_ddp(rank, job):
    each_daemon_is_updated_once(job, rank)
    ranks_fail_together(job, rank)
    a_restart_amid_tool_calls_changes_nothing(job, rank)

    options = {"steps_per_generation": 2, "max_steps": 3}
    unbroken = job.train(**EACH_STEP, **options)
    assert_same_weights(job.train(1, **options), unbroken)

    trainer = job.make()
    if rank == 1:
        after_step(trainer, 1, lambda: trainer.model.lm_head.weight.data.mul_(2))
    with pytest.raises(lockstep.LockstepError, match="rank 1's daemon serves version '1'"):
        trainer.train()


def under_fsdp2(rank, job):
    ddp, sharded = (logged(job.train(fsdp=on, max_steps=1), "grad_norm") for on in (False, True))
    assert sharded == pytest.approx(ddp, rel=2**-6)
    each_daemon_is_updated_once(job, rank)
    ranks_fail_together(job, rank)
    a_restart_amid_tool_calls_changes_nothing(job, rank)

    options = {
        "max_steps": 3,
        "gradient_accumulation_steps": 2,
        "num_iterations": 2,
        "beta": 0.1,
        "sync_ref_model": True,
        "ref_model_sync_steps": 1,
        "top_k": 20,
        "model_init_kwargs": {"dtype": "bfloat16"},
        "fsdp_config": {"reshard_after_forward": False},
    }
    unbroken = job.train(eval_strategy="steps", eval_steps=1, **EACH_STEP, **options)
    assert is_sharded(unbroken.ref_model)
    assert logged(unbroken, "kl")[0] == 0
    assert {parameter.dtype for parameter in unbroken.model.parameters()} == {torch.float32}
    assert_saved(unbroken, job.out / "checkpoint-3")
    assert_same_weights(job.train(1, **options), unbroken)
    with pytest.raises(ValueError, match="FSDP did not save it with this state_dict_type"):
        job.train(1, fsdp_config={"state_dict_type": "SHARDED_STATE_DICT"})

    # Rank 1 trains on no token at all, since nothing ends its completions.
    stops = {"stop_token_ids": list(range(100))} if rank == 0 else None
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    trainer = job.make(
        generation_kwargs=stops,
        mask_truncated_completions=True,
        eval_strategy="steps",
        eval_steps=1,
        **EACH_STEP,
        **best,
    )
    assert trainer.evaluate()[f"eval_{EQUAL_BITS}"] == 1
    trainer.train()
    assert_served(trainer, str(trainer.state.best_global_step))
    assert_saved(trainer, trainer.state.best_model_checkpoint)


def as_accelerate_launches_it(rank, jobs):
    os.environ.update(
        ACCELERATE_USE_FSDP="true",
        FSDP_VERSION="2",
        FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP",
        FSDP_CPU_RAM_EFFICIENT_LOADING="true",
        FSDP_ACTIVATION_CHECKPOINTING="true",
    )
    for job in jobs:
        initial = lockstep.Client(job.addresses[rank]).info()
        fresh = job.make()
        assert weight_hash(fresh.model, initial.precision) == initial.weight_hash
        assert fresh.model.is_gradient_checkpointing
        unbroken = job.train(beta=0.1, **EACH_STEP)
        assert logged(unbroken, "kl")[0] == 0
        assert_same_weights(job.train(1, beta=0.1), unbroken)
        unbroken.save_model(str(job.out / "final"))
        assert_saved(unbroken, job.out / "final")


@pytest.fixture
def job(serve, tmp_path):
    def make(family="qwen3_moe", *flags, **config):
        folder = write_model(tmp_path / family, family, max_position_embeddings=2048)
        addresses = [serve(folder, "--enable-rl", *flags).daemon.address for _ in range(2)]
        return Job(folder, tmp_path / f"{family}-out", addresses, **config)

    return make


def test_under_ddp(job, tmp_path):
    on_two_ranks(under_ddp, tmp_path, job())


def test_under_fsdp2_from_the_trainers_options(job, tmp_path):
    on_two_ranks(under_fsdp2, tmp_path, job(fsdp=True))


def test_under_fsdp2_from_accelerates_options(job, tmp_path):
    jobs = [job("granitemoe", "--dtype=float32"), job("deepseek_v4")]
    on_two_ranks(as_accelerate_launches_it, tmp_path, jobs)
