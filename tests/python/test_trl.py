"""TRL's trainer."""

import dataclasses
import functools
import os
import random
import re
import subprocess
import sys
import threading
from unittest import mock

import datasets
import pytest
import torch
import transformers

import lockstep
from lockstep.torch import weight_hash
from lockstep.trl import MismatchError
from tests.harness.daemon import Daemon, free_ports
from tests.python.trl_runs import (
    EQUAL_BITS,
    assert_same_weights,
    logged,
    make_trainer,
    mean_id,
    write_model,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def client(folder):
    with Daemon(folder, "--enable-rl") as daemon, lockstep.Client(daemon.address) as connected:
        yield connected


@pytest.fixture
def make(folder, client, tmp_path):
    return functools.partial(make_trainer, folder, client, tmp_path)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"bf16": True, "gradient_accumulation_steps": 2}),
        ("granitemoe", {"bf16": False, "beta": 0.1, "top_p": 0.9}),
        ("deepseek_v4", {"bf16": True}),
        # The entropy bonus is all that gives this one a gradient.
        ("llama", {"reward": lambda completions, **_: [0] * len(completions), "entropy_coef": 1.0}),
    ],
)
def test_trl_trains_with_no_mismatch_and_leaves_its_weights_served(
    serve, tmp_path, family, options
):
    folder = write_model(tmp_path / "model", family)
    client = serve(folder, "--enable-rl")
    sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 40}
    trainer = make_trainer(
        folder, client, tmp_path / "out", gradient_checkpointing=True, **sizes, **options
    )
    initial = client.info().weight_hash
    trainer.train()
    assert (logged(trainer, EQUAL_BITS), logged(trainer, "lockstep/k3_kl")) == ([1] * 4, [0] * 4)
    assert min(logged(trainer, "grad_norm")) > 0
    assert not logged(trainer, "kl")[0]
    info = client.info()
    assert info.weight_version == "4"
    assert info.weight_hash == weight_hash(trainer.model) != initial


@pytest.mark.parametrize("truncation", [{"top_p": 0.8}, {"top_k": 5}, {"min_p": 0.2}])
def test_the_loss_is_over_the_distribution_that_was_sampled_from(make, truncation):
    trainer = make(max_steps=2, num_iterations=2, beta=0.1, **truncation)
    with mock.patch.object(trainer, "_compute_loss", wraps=trainer._compute_loss) as loss:
        trainer.train()
    assert logged(trainer, EQUAL_BITS) == [1, None]
    assert logged(trainer, "kl")[0] == 0
    batch = loss.call_args.args[1]
    sizes = (batch["sampling_mask"] >= 0).sum(2)[batch["completion_mask"].bool()]
    assert 0 < sizes.min() <= sizes.max() < 301


def test_a_step_adds_under_a_byte_to_its_peak_for_each_added_logit():
    """The peak levels off once the LM head has two whole chunks, of 220 tokens each."""
    command = [sys.executable, "-m", "tests.python.trl_memory", "--tokens", "448", "1344"]
    # Otherwise glibc keeps a varying 100 MB or so of freed tensors, which at this size is a byte.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(128 << 10)}
    report = subprocess.check_output(command, text=True, env=environment)
    assert float(re.findall(r"(\S+) bytes for each added logit", report)[0]) < 1


def test_a_repetition_penalty_is_refused_or_logged_as_the_mismatch_that_it_is(make):
    with pytest.raises(ValueError, match=r"repetition_penalty is 1\.5"):
        make(repetition_penalty=1.5)
    trainer = make(repetition_penalty=1.5, max_steps=1, own={"allow_mismatch": True})
    trainer.train()
    assert logged(trainer, EQUAL_BITS)[0] < 1
    assert logged(trainer, "lockstep/k3_kl")[0] > 0


def test_a_differing_bit_raises_before_the_optimizer_steps(make):
    trainer = make(neftune_noise_alpha=5.0)
    before = weight_hash(trainer.model)
    with pytest.raises(MismatchError) as caught:
        trainer.train()
    first = r"sample \d of rank 0 at step 0, at position \d .*: (\S+) in the rollout and (\S+) in"
    rollout, own = map(float, re.search(first, str(caught.value)).groups())
    assert rollout != own
    assert "neftune_noise_alpha" in str(caught.value)
    assert weight_hash(trainer.model) == before


def test_a_mismatch_names_where_it_begins_unless_the_trace_fails(make, client):
    trainer = make(prompts=2, max_completion_length=1)
    mark = trainer.processing_class.encode("!")[0]
    marked = []  # The second prompt has one, at position 2.
    decoder = trainer.model.model
    decoder.embed_tokens.register_forward_pre_hook(lambda _, args: marked.append(args[0] == mark))
    decoder.layers[1].self_attn.v_proj.register_forward_hook(
        lambda _, __, out: out + marked[-1].unsqueeze(-1)
    )
    with pytest.raises(MismatchError, match=r"^2 of 4 .* is layers\.1\.attn\.v at position 2\."):
        trainer.train()
    with (
        mock.patch.object(client, "trace", side_effect=lockstep.UnavailableError("gone")),
        pytest.raises(MismatchError, match=r"^2 of 4 .* could not be traced: .*gone"),
    ):
        trainer.train()


@pytest.mark.parametrize(
    ("accumulation", "per_generation", "iterations", "stale"),
    [(2, 2, 1, [0, 0]), (1, 2, 1, [0, 1]), (1, 1, 2, [0, 1]), (3, 2, 1, [0, 1 / 3])],
)
def test_every_sample_is_checked_under_the_weights_that_sampled_it(
    make, client, accumulation, per_generation, iterations, stale
):
    options = {
        "gradient_accumulation_steps": accumulation,
        "steps_per_generation": per_generation,
        "num_iterations": iterations,
        "max_steps": 2,
        "max_completion_length": 1,
        "prompts": 12,
    }
    trainer = make(**options)
    trainer.train()
    assert logged(trainer, "lockstep/stale_tokens") == stale
    assert logged(trainer, EQUAL_BITS) == [None if share == 1 else 1 for share in stale]

    generate = client.generate_batch

    def one_bit_off(index, *args, **kwargs):
        groups = generate(*args, **kwargs)
        groups[index].completions[0].logprobs.view("u4")[0] ^= 1
        return groups

    # Wherever TRL's shuffle puts the sample, in this step or a later one.
    for index in range(4 * per_generation):
        with (
            mock.patch.object(client, "generate_batch", functools.partial(one_bit_off, index)),
            pytest.raises(
                MismatchError, match=f"^1 of .* sample {index} of rank 0 at step 0.*agrees"
            ),
        ):
            trainer.train()
        assert trainer.state.global_step == 0


def test_a_daemon_that_restarts_gets_the_weights_again(folder, make, serve, tmp_path):
    unbroken = make(max_steps=3)
    unbroken.train()

    port = f"--port={free_ports(1)[0]}"
    client = serve(folder, "--enable-rl", "--drain-seconds=0", port)
    daemons, calls, generate = [client.daemon], [], client.generate_batch
    later = threading.Timer(1, lambda: daemons.append(serve(folder, "--enable-rl", port).daemon))

    def restarting(*args, **kwargs):
        """After an update, it comes back with the first weights: at once, and then late."""
        calls.append(None)
        if len(calls) in (2, 4):
            daemons[-1].__exit__()
            later.function() if len(calls) == 2 else later.start()
        return generate(*args, **kwargs)

    trainer = make_trainer(folder, client, tmp_path, max_steps=3)
    with mock.patch.object(client, "generate_batch", restarting):
        trainer.train()
    later.join()
    assert len(daemons) == 3
    assert_same_weights(trainer, unbroken)

    daemons[-1].__exit__()
    trainer._daemons._timeout = 0
    with pytest.raises(lockstep.UnavailableError, match="daemon_timeout"):
        trainer.train()


def test_samples_from_another_clients_weights_or_cut_short_are_not_trained_on(folder, make, client):
    generate = client.generate_batch

    def overwritten(*args, **kwargs):
        client.update_weights_from_disk(folder, "theirs")
        return generate(*args, **kwargs)

    def aborted(*args, **kwargs):
        groups = generate(*args, **kwargs)
        samples = groups[-1].completions
        samples[0] = dataclasses.replace(samples[0], finish_reason="abort")
        return groups

    trainer = make()
    for fault, message in [(overwritten, "'theirs' .* sent '1'"), (aborted, "sample 3 .* aborted")]:
        with (
            mock.patch.object(client, "generate_batch", fault),
            pytest.raises(lockstep.LockstepError, match=message),
        ):
            trainer.train()


def test_the_best_checkpoint_is_served_under_its_own_step(make, client, serve, tmp_path):
    def worse_later(completion_ids, trainer_state, **_):
        return [each - trainer_state.global_step for each in mean_id(completion_ids)]

    each_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps"}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "reward"}
    trainer = make(worse_later, max_steps=3, save_steps=1, **each_step, **best)
    trainer.train()
    expected = "1", serve(tmp_path / "checkpoint-1", "--enable-rl").info().weight_hash
    assert (client.info().weight_version, client.info().weight_hash) == expected
    assert trainer.evaluate()[f"eval_{EQUAL_BITS}"] == 1
    assert (client.info().weight_version, client.info().weight_hash) == expected

    trainer.model.lm_head.weight.data *= 2
    assert trainer.evaluate()[f"eval_{EQUAL_BITS}"] == 1


def test_evaluating_does_not_change_the_run(make):
    def noisy(completion_ids, **_):
        return [each + random.random() for each in mean_id(completion_ids)]

    runs = []
    for evaluation in [{}, {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True}]:
        runs.append(make(noisy, steps_per_generation=2, **evaluation))
        runs[-1].train()
    assert_same_weights(*runs)


@pytest.mark.parametrize(
    "options",
    [
        {"model_init_kwargs": {"dtype": "bfloat16"}, "eval_strategy": "steps", "eval_steps": 1},
        # Checkpoints fall among a generation's steps, and an epoch's last step is a short one.
        {"gradient_accumulation_steps": 3, "steps_per_generation": 2, "num_iterations": 2},
        {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1, "top_k": 20},
    ],
    ids=["bf16 with fp32 gates", "reused rollouts", "moving reference"],
)
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(make, serve, tmp_path, options):
    options = options | {"prompts": 4, "max_steps": 5}
    unbroken = make(save_strategy="steps", save_steps=1, **options)
    unbroken.train()
    gate = unbroken.model.model.layers[0].mlp.gate.weight
    assert not torch.equal(gate, gate.bfloat16().float())
    served = serve(tmp_path / "checkpoint-5", "--enable-rl").info()
    assert served.weight_hash == weight_hash(unbroken.model)
    for step in (1, 2, 3):  # in the first epoch, at its end, and in the second
        resumed = make(**options)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert_same_weights(resumed, unbroken)


def test_a_resumed_run_finds_its_place_in_a_later_pass_over_an_iterable_dataset(make, tmp_path):
    prompts = datasets.Dataset.from_dict({"prompt": ["Hi" + "!" * i for i in range(4)]})

    def run(checkpoint=None):
        own = {"train_dataset": prompts.to_iterable_dataset(), "eval_dataset": None}
        trainer = make(own=own, max_steps=5, save_strategy="steps", save_steps=1)
        trainer.train(checkpoint)
        return trainer

    unbroken = run()
    for step in (2, 3, 4):  # A pass takes two steps. Each run writes the next one's checkpoint.
        assert_same_weights(run(str(tmp_path / f"checkpoint-{step}")), unbroken)


@pytest.mark.parametrize("step", [1, 2], ids=["amid a generation's steps", "after them"])
def test_a_checkpoint_without_rollouts_or_a_reference_resumes(make, tmp_path, step):
    """Earlier releases wrote neither."""
    options = {"steps_per_generation": 2, "beta": 0.1, "sync_ref_model": True}
    unbroken = make(save_strategy="steps", save_steps=step, **options)
    unbroken.train()
    checkpoint = tmp_path / f"checkpoint-{step}"
    for name in ("rollouts_0.pth", "ref_model.pth"):
        (checkpoint / name).unlink()
    resumed = make(**options)
    resumed.train(str(checkpoint))
    assert logged(resumed, EQUAL_BITS)[step:] == [1, 1, None][step - 1 :]
    if step == 2:  # No rollout was in use, and the reference had not yet moved.
        assert_same_weights(resumed, unbroken)


def test_a_checkpoint_whose_experts_would_be_dropped_is_refused(make, tmp_path):
    first = make(save_strategy="steps", save_steps=1, max_steps=1)
    first.train()
    checkpoint = str(tmp_path / "checkpoint-1")
    first.model.save_pretrained(checkpoint)  # with the hub's names, as TRL's own trainer saves
    with pytest.raises(ValueError, match=r"experts\.0\..* save_original_format=False"):
        make(max_steps=1).train(checkpoint)

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    model.save_pretrained(checkpoint, save_original_format=False)
    resumed = make(max_steps=1)
    resumed.train(checkpoint)
    assert_same_weights(resumed, first)
