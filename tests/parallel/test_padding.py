"""Decode graphs that return only the computed rows give the bits of one rank."""

import pytest

from tests.e2e.calls import emulated
from tests.e2e.checkpoints import cuda_sizes
from tests.e2e.test_load import COLD, assert_load_changes_nothing, traffic
from tests.harness.daemon import Daemon
from tests.mtp import heads
from tests.mtp.drafts import counts, mtp_flag
from tests.parallel.test_faults import refusal
from tests.parallel.test_same_bits import EMULATED, outcomes, with_one_choice

NEVER_PAD = "--expert-padding-kb=0"


@pytest.mark.parametrize(
    ("lopsided", "ranks"),
    [
        (False, ["--expert-parallel-size=3"]),
        (True, ["--expert-parallel-size=3"]),
        (False, ["--expert-parallel-size=4", "--tensor-parallel-size=2"]),
    ],
    ids=["spread", "all on rank 0", "uneven tokens"],
)
def test_overlapped_steps_without_padding(checkpoint, serve, tmp_path, lopsided, ranks):
    folder = checkpoint("glm4_moe", cuda_sizes=True)
    folder = with_one_choice(folder, tmp_path / "m") if lopsided else folder
    alone = serve(folder, "--arithmetic=hopper")
    group = serve(folder, *EMULATED, *ranks, NEVER_PAD, program="lockstepd-emulated")
    assert outcomes(group, 6, 12) == outcomes(alone, 6, 12)
    assert outcomes(group, 1, 9) == outcomes(alone, 1, 9)  # One group has all the tokens.


def test_drafts_and_recurrent_state_without_padding(tmp_path):
    folder = heads.write(tmp_path, "qwen3_5_moe", True, **cuda_sizes("qwen3_5_moe"))
    flags = ["--block-size=4", "--num-kv-blocks=10", "--max-num-batched-tokens=19"]
    ranks = ["--expert-parallel-size=2", NEVER_PAD]
    with (
        emulated(folder, "--enable-rl", mtp_flag(2), *flags, *ranks) as loaded,
        Daemon(folder, "--enable-rl", "--arithmetic=hopper", "--threads=1", COLD) as cold,
    ):
        requests = list(traffic(0, 16, longest_prompt=24, longest_output=12))
        assert_load_changes_nothing(loaded, cold, requests)
        drafted, accepted = counts(loaded)
        assert 0 < accepted < drafted


@pytest.mark.parametrize(("flags", "look_ups"), [([], 2), ([NEVER_PAD], 1)])
def test_the_flag_chooses_who_plans_the_return(checkpoint, flags, look_ups):
    """With padding, a second look-up in each layer does on the device what the host would."""
    folder = checkpoint("qwen3_moe", cuda_sizes=True)
    with emulated(folder, "--expert-parallel-size=2", "--profile-kernels", *flags) as daemon:
        daemon.sample([1], max_tokens=4, ignore_eos=True)
        daemon.wait_until_idle()
        layers = daemon.metric("kernel_launches_total", kernel="Dispatch")
        assert daemon.metric("kernel_launches_total", kernel="LookUp") == look_ups * layers > 0


def test_ranks_that_would_pad_differently_refuse_to_start(checkpoint):
    assert refusal(checkpoint("qwen3_moe"), second=[NEVER_PAD]).startswith("--expert-padding-kb")
