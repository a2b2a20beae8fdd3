"""Whole runs of the example, by verl's own entry point under Ray. Each takes minutes."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import task
import torch

from tests.verl_plugin.conftest import EXAMPLE
from tests.verl_plugin.in_process import ROLLOUT, TOOL_CALL, TOOLS


def run(folder, *overrides, status=0):
    """Returns the log."""
    recording = "trainer.save_freq=1", f"trainer.rollout_data_dir={folder}/rollouts"
    with open(log := Path(folder, "log"), "w") as output:
        finished = subprocess.run(
            [EXAMPLE / "run.sh", *recording, *overrides],
            env=os.environ | {"WORK_DIR": str(folder)},
            stdout=output,
            stderr=subprocess.STDOUT,
            timeout=3600,
        )
    assert finished.returncode == status, log.read_text()[-8000:]
    return log.read_text()


def metric(log, name):
    """By step."""
    found = re.findall(rf"\bstep:(\d+) .* {name}:(?:np\.\w+\()?([-+.e\d]+)", log)
    return {int(step): float(value) for step, value in found}


def checkpoint(folder, step):
    [path] = folder.glob(f"checkpoints/*/*/global_step_{step}")
    return path


def outcome(folder, step):
    """A step's rollouts, and the bytes of the master weights after it."""
    files = sorted(checkpoint(folder, step).glob("actor/model_*.pt"))
    shards = [each for file in files for each in torch.load(file, weights_only=False).values()]
    assert len(files) == 2
    weights = b"".join(shard.to_local().numpy().tobytes() for shard in shards)
    return (folder / f"rollouts/{step}.jsonl").read_text(), weights


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    run(folder)
    return folder


def test_every_step_has_equal_bits(first):
    assert metric((first / "log").read_text(), "lockstep/equal_bits") == {1: 1, 2: 1, 3: 1}
    assert len({outcome(first, step)[1] for step in (1, 2, 3)}) == 3


@pytest.fixture(scope="module")
def second(first, tmp_path_factory):
    """Resumes the first on one replica of two ranks, with validation, and breaks in step 4."""
    folder = tmp_path_factory.mktemp("second")
    run(
        folder,
        "trainer.resume_mode=resume_path",
        f"trainer.resume_from_path={checkpoint(first, 1)}",
        f"{ROLLOUT}.tensor_model_parallel_size=2",
        "trainer.test_freq=1",
        "trainer.total_training_steps=4",
        "actor_rollout_ref.model.external_lib=tests.verl_plugin.faulty_rank",
        status=1,
    )
    return folder


def test_a_resumed_run_on_other_replicas_has_the_same_rollouts_and_weights(first, second):
    assert metric((second / "log").read_text(), "lockstep/equal_bits") == {2: 1, 3: 1}
    for step in 2, 3:
        assert outcome(second, step) == outcome(first, step)


def test_a_fault_in_one_worker_stops_the_run_and_is_named(second):
    error = r"MismatchError: .* The first value that differs is layers\.0\.attn"
    assert re.search(error, (second / "log").read_text())
    assert not list(second.glob("checkpoints/*/*/global_step_4"))


def test_partial_rollouts_with_tools_kept_sets_and_lora(tmp_path):
    task.write(tmp_path, [TOOL_CALL])
    log = run(
        tmp_path,
        "trainer.v1.trainer_mode=lockstep_colocate_async",
        "actor_rollout_ref.model.lora_rank=4",
        f"{ROLLOUT}.multi_turn.enable=true",
        f"{ROLLOUT}.multi_turn.function_tool_path={TOOLS}",
        f"{ROLLOUT}.agent.default_agent_loop=tool_agent",
        f"{ROLLOUT}.top_k=12",
        f"{ROLLOUT}.n=4",
        "data.max_response_length=64",
    )
    equal, stale = metric(log, "lockstep/equal_bits"), metric(log, "lockstep/stale_tokens")
    assert equal == {step: 1 for step in (1, 2, 3) if stale[step] < 1}
    assert stale[1] == 0 < stale[2]
    assert max(metric(log, "training/num_turns/max").values()) > 2
