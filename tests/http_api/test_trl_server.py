"""TRL's own GRPOTrainer, in server mode."""

import json
import subprocess
import sys

from tests.e2e import checkpoints
from tests.harness.daemon import TIMEOUT
from tests.http_api.emulated import emulated
from tests.http_api.trl_server_run import STEPS
from tests.python.trl_runs import write_model


def test_trl_takes_its_rollouts_from_the_daemon_and_sends_it_each_step(tmp_path):
    """It sends fp32 masters, fused experts and a tied head. One buffer needs no flag."""
    config = checkpoints.cuda_sizes("qwen3_moe") | {"tie_word_embeddings": True}
    folder = write_model(tmp_path / "model", **config)
    with emulated(folder) as engine:
        arguments = [folder, engine.url, engine.address, tmp_path / "out"]
        command = [sys.executable, "-m", "tests.http_api.trl_server_run", *arguments]
        run = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
        assert run.returncode == 0, run.stderr
        generated = engine.metric("generation_tokens_total")
    report = json.loads(run.stdout.splitlines()[-1])
    steps = report["steps"]
    assert [step["served"] for step in steps] == [step["trained"] for step in steps]
    assert len({step["served"] for step in steps}) == STEPS
    assert sum(step["tokens"] for step in steps) == generated > 0
    assert report["masks"]
