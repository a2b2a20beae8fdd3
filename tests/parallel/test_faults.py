"""Ranks that differ, die or stall."""

import contextlib
import os
import re
import signal
import subprocess

import pytest

import lockstep
from tests.bench.layouts import Layout
from tests.e2e.checkpoints import edit_config
from tests.families import DENSE_FAMILIES
from tests.harness.daemon import BIN, children_of, wait_until
from tests.parallel.hosts import Host, has_ended, two_hosts
from tests.parallel.layouts import ONE_OF_EACH_KIND
from tests.python.updates import ManualUpdate, retrained, tensors_of

LIMIT = 30  # seconds, as promised
EACH_KIND = pytest.mark.parametrize("layout", ONE_OF_EACH_KIND, ids=str)


@contextlib.contextmanager
def ranks(folder, *flags, layout=ONE_OF_EACH_KIND[0], program="lockstepd"):
    command = [BIN / program, "--model", folder, "--device=cpu", "--port=0"]
    host = Host([*command, *layout.flags, *flags])
    try:
        with lockstep.Client(host.address(), timeout=600) as client:
            yield host, [host.process.pid, *children_of(host.process.pid)], client
    finally:
        host.process.kill()
        host.process.wait()


def running(client):
    """A stream that has begun and is far from its end."""
    stream = client.stream([1, 2, 3], n=256, ignore_eos=True)
    next(stream)
    return stream


def is_held_up(host):
    with lockstep.Client(host.address(), timeout=1) as hurried:
        try:
            hurried.generate([1], max_tokens=1)
        except lockstep.LockstepError as error:
            return error.code == "DEADLINE_EXCEEDED"
    return False


def assert_all_fail(host, pids, stream):
    assert host.process.wait(LIMIT) != 0
    wait_until(lambda: all(map(has_ended, pids)))
    with pytest.raises(lockstep.LockstepError) as failure:
        list(stream)
    assert failure.value.code == "UNAVAILABLE"


@EACH_KIND
@pytest.mark.parametrize("victim", [0, -1])
def test_a_rank_that_is_killed_in_a_step_ends_the_others(checkpoint, victim, layout):
    with ranks(checkpoint("qwen3_moe"), layout=layout) as (host, pids, client):
        stream = running(client)
        os.kill(pids[victim], signal.SIGKILL)
        assert_all_fail(host, pids, stream)


@EACH_KIND
def test_a_rank_that_is_stopped_in_a_step_ends_the_others(checkpoint, layout):
    with ranks(checkpoint("qwen3_moe"), layout=layout) as (host, pids, client):
        stream = running(client)
        os.kill(pids[1], signal.SIGSTOP)
        assert_all_fail(host, pids, stream)
        assert "has ended or does not answer" in host.log


@EACH_KIND
def test_an_exchange_on_a_cpu_is_timed_out(checkpoint, layout):
    flag = "--collective-timeout-seconds=2"
    with ranks(checkpoint("qwen3_moe"), flag, layout=layout) as (host, pids, client):
        os.kill(pids[2], signal.SIGSTOP)
        with pytest.raises(lockstep.UnavailableError):
            client.generate([1, 2, 3])
        assert host.process.wait(LIMIT) != 0
        assert "an exchange with rank " in host.log
        wait_until(lambda: all(map(has_ended, pids)))


@pytest.mark.parametrize("rank_dies", [False, True])
def test_an_update_that_hangs_does_not_hold_a_shutdown_up(checkpoint, rank_dies):
    folder = checkpoint("qwen3_moe")
    with ranks(folder, "--enable-rl", "--drain-seconds=0") as (host, pids, client):
        update = ManualUpdate(client, tensors_of(folder))
        update.send_bytes(len(update.data) // 2)
        wait_until(lambda: is_held_up(host))
        host.process.terminate()
        wait_until(lambda: "draining" in host.log)
        if rank_dies:
            os.kill(pids[1], signal.SIGKILL)
        assert host.process.wait(LIMIT) == int(rank_dies)
        assert all(map(has_ended, pids))
        update.close()


@EACH_KIND
def test_a_stall_in_nccl_is_timed_out(checkpoint, layout):
    flags = ["--device=cuda", "--num-kv-blocks=256", "--collective-timeout-seconds=2"]
    folder = checkpoint("qwen3_moe", cuda_sizes=True)
    with ranks(folder, *flags, layout=layout, program="lockstepd-emulated") as (host, pids, client):
        os.kill(pids[2], signal.SIGSTOP)
        with pytest.raises(lockstep.LockstepError) as failure:
            client.generate([1, 2, 3])
        assert failure.value.code == "UNAVAILABLE"
        assert host.process.wait(LIMIT) != 0
        assert "has stalled" in host.log
        wait_until(lambda: all(map(has_ended, pids)))


@pytest.mark.parametrize(("victim", "how"), [(1, signal.SIGKILL), (0, signal.SIGSTOP)])
def test_an_idle_host_notices_that_the_other_has_gone(checkpoint, victim, how):
    with two_hosts(checkpoint("qwen3_moe"), "--expert-parallel-size=4") as hosts:
        hosts[0].address()
        survivor = hosts[1 - victim]
        pids = children_of(survivor.process.pid)
        hosts[victim].process.send_signal(how)
        assert survivor.process.wait(LIMIT) != 0
        assert "has ended or does not answer" in survivor.log
        assert all(map(has_ended, pids))


def test_a_signal_to_every_process_drains_once(checkpoint):
    with two_hosts(checkpoint("qwen3_moe"), "--expert-parallel-size=4") as hosts:
        with lockstep.Client(hosts[0].address()) as client:
            stream = client.stream([1, 2, 3], max_tokens=300, ignore_eos=True)
            first = next(stream)
            for host in reversed(hosts):
                for pid in *children_of(host.process.pid), host.process.pid:
                    os.kill(pid, signal.SIGTERM)
            assert [first, *stream][-1].completions[0].finish_reason == "length"
        assert [host.process.wait(60) for host in hosts] == [0, 0]


def refusal(folder, *flags, **differences):
    with two_hosts(folder, *flags, **differences) as hosts:
        assert [host.process.wait(60) for host in hosts] == [1, 1]
        # Either of a host's ranks may be the one that is refused, and the other then logs its end.
        [first], second = (re.findall("the ranks differ in (.*)", host.log) for host in hosts)
        assert first in second or first.replace("rank 3", "rank 2") in second
        return first


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        (
            "--dtype=float32",
            'their numerics: dtype is "float32" on rank 1 and "bfloat16" on rank 0',
        ),
        ("--moe-gate-fp32=false", "their numerics: moe_gate_fp32 is false on rank 1 and true"),
        ("--expert-parallel-size=4", "--expert-parallel-size: rank "),
        ("--tensor-parallel-size=2", "--tensor-parallel-size: rank 1 has 2, and rank 0 has 1"),
    ],
)
def test_ranks_refuse_a_different_setting_by_name(checkpoint, flag, message):
    assert refusal(checkpoint("qwen3_moe"), second=[flag]).startswith(message)


def test_ranks_refuse_another_build_config_or_checkpoint(checkpoint, tmp_path):
    folder = checkpoint("qwen3_moe")
    assert refusal(folder, programs=["lockstepd", "lockstepd-emulated"]).startswith("their build")
    other = edit_config(folder, tmp_path / "config", rms_norm_eps=0.5)
    assert refusal(folder, second=["--model", other]).startswith(
        "their numerics: rms_norm_eps is 0.5 on rank 1 and 1e-06 on rank 0"
    )
    other = edit_config(folder, tmp_path / "shorter", max_position_embeddings=99)
    assert "max_position_embeddings: rank 1 has 99" in refusal(folder, second=["--model", other])
    other = retrained(folder, tmp_path / "weights", ["model.norm.weight"])
    assert "rank 1 has another model.norm.weight" in refusal(folder, second=["--model", other])


def test_hosts_that_split_a_matrix_notice_that_their_files_differ(checkpoint, tmp_path):
    folder, name = checkpoint("llama"), "model.layers.1.mlp.up_proj.weight"
    other = retrained(folder, tmp_path / "other", [name])
    found = refusal(folder, layout=["--tensor-parallel-size=2"], second=["--model", other])
    assert f"rank 1 has another {name}" in found


def test_ranks_compare_what_their_mappings_do(checkpoint, tmp_path):
    def mapping(name, text):
        (tmp_path / name).write_text(text)
        return f"--aoa-config={tmp_path / name}"

    folder = checkpoint("qwen3_moe")
    common = mapping("first", "head -> lm_head.weight"), "--aoa-apply=updates"
    for flag in (
        mapping("second", "head^T -> lm_head.weight"),
        "--aoa-apply=always",
        "--aoa-tp-degree=2",
    ):
        assert refusal(folder, *common, second=[flag]).startswith(flag.split("=")[0])

    same = mapping("same", "# Only the layout differs.\nhead   ->   lm_head.weight\n")
    other = edit_config(folder, tmp_path / "config", transformers_version="9", pad_token_id=3)
    with two_hosts(folder, *common, second=[same, "--model", other]) as hosts:
        assert hosts[0].address()


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("qwen3_moe", ["--expert-parallel-size=12"], "has 11 experts a layer; use 1 to 11"),
        ("qwen3_moe", ["--tensor-parallel-size=7"], "has 6 heads a layer; use 1 to 6"),
        ("qwen3_moe", Layout(4, 12).flags, "use a multiple of 4 up to 8"),
        ("qwen3_moe", Layout(2, 5).flags, "--tensor-parallel-size, such as 4 or 6"),
        ("qwen3_moe", ["--tensor-parallel-size=3", "--nnodes=2"], "divide --tensor-parallel-size"),
        ("qwen3_moe", ["--gpu-memory-gb=85"], "needs --dry-run"),
        *(
            (name, ["--expert-parallel-size=2"], "0 experts a layer; use --tensor-parallel-size")
            for name in DENSE_FAMILIES
        ),
        ("qwen3_moe", ["--expert-parallel-size=3", "--nnodes=2"], "does not divide"),
        ("qwen3_moe", ["--expert-parallel-size=2", "--nnodes=2"], "--nnodes needs --master-addr"),
        ("qwen3_moe", ["--node-rank=1"], "expected less than --nnodes"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(checkpoint, family, flags, message):
    command = [BIN / "lockstepd", "--model", checkpoint(family), "--port=0", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    assert message in line
