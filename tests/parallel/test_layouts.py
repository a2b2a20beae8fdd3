"""No layout of ranks changes a token, a log-prob, a route, a trace or the weight hash.

Each family takes some of the layouts, in rotation. With --every-layout it takes them all.
"""

import contextlib
import itertools

import pytest

import lockstep
from lockstep.torch import align
from tests.e2e.calls import emulated
from tests.e2e.checkpoints import cuda_sizes, random_tokens, write
from tests.e2e.test_load import traffic
from tests.e2e.test_trace import trace
from tests.families import FAMILIES
from tests.harness.daemon import Daemon, children_of
from tests.parallel.layouts import BOTH, EXPERT, TENSOR
from tests.python.equality import assert_equal_bits, emulated_kernels, load
from tests.python.updates import retrained, tensors_of


def layouts_of(family, config, turn=0):
    with_experts = FAMILIES[family].has_moe
    if config.getoption("every_layout"):
        return TENSOR + (BOTH + EXPERT) * with_experts
    turn += list(FAMILIES).index(family)
    return [kind[turn % len(kind)] for kind in [TENSOR, BOTH][: 1 + with_experts]]


def with_four_heads(family):
    """The family's sizes for CUDA, with a head for each of four ranks."""
    sizes = FAMILIES[family].config | cuda_sizes(family)
    changes = {"moe_intermediate_size": 32} if FAMILIES[family].has_moe else {}
    if sizes["num_attention_heads"] < 4:
        changes["num_attention_heads"] = 4
        changes |= {"num_key_value_heads": 4} if "kv_lora_rank" in sizes else {}
        changes |= {"o_groups": 2} if "o_groups" in sizes else {}
    if FAMILIES[family].is_recurrent:
        changes["linear_num_value_heads"] = 4
    return cuda_sizes(family) | changes


def results(daemon, requests):
    calls = [daemon.start("Generate", **request) for request in requests]
    samples = [each for call in calls for each in call.result().completions]
    for span in (span for each in samples for span in each.weight_versions):
        span.ClearField("weight_version")  # Only the hash names the values.
    return daemon.call("GetServerInfo").weight_hash, [each.SerializeToString() for each in samples]


@contextlib.contextmanager
def connected(daemon):
    with daemon, lockstep.Client(daemon.address, timeout=600) as client:
        yield daemon, client


@pytest.mark.parametrize("family", FAMILIES)
def test_on_gloo_under_random_load_and_through_updates(checkpoint, tmp_path, pytestconfig, family):
    old = checkpoint(family)
    new = retrained(old, tmp_path / "new")
    requests = list(traffic(1, 24, longest_prompt=60, longest_output=20))
    with Daemon(old, "--enable-rl") as first, Daemon(new, "--enable-rl") as second:
        before, after = results(first, requests), results(second, requests[:6])
        traced = trace(first)
    cramped = ["--max-num-batched-tokens=24", "--block-size=4", "--num-kv-blocks=24"]
    for layout in layouts_of(family, pytestconfig):
        with connected(Daemon(old, "--enable-rl", *cramped, *layout.flags)) as (daemon, client):
            assert len(children_of(daemon.process.pid)) == layout.ranks - 1
            assert results(daemon, requests) == before, layout
            assert daemon.metric("num_preemptions_total") > 0
            assert trace(daemon) == traced, layout
            client.update_weights(tensors_of(new))
            assert results(daemon, requests[:6]) == after, layout
            client.update_weights_from_disk(old)
            assert client.info().weight_hash == before[0], layout
            assert_equal_bits(align(load(old), client), client, 0.7, layouts=["packed"])


@pytest.mark.parametrize("family", FAMILIES)
def test_on_nccl_with_graphs_under_random_load_and_through_updates(tmp_path, pytestconfig, family):
    old = write(tmp_path / "old", family, **with_four_heads(family))
    new = retrained(old, tmp_path / "new")
    requests = list(traffic(2, 5, longest_prompt=16, longest_output=6))
    tokens = random_tokens(5)
    # A CPU computes a GPU's bits much sooner than the emulator does.
    alone = "--enable-rl", "--arithmetic=hopper"
    with Daemon(old, *alone) as first, Daemon(new, *alone) as second:
        before, after = results(first, requests), results(second, requests[:1])
        traced = trace(first, tokens)
    flags = ["--enable-rl", "--max-num-batched-tokens=19", "--block-size=4", "--num-kv-blocks=12"]
    layouts = layouts_of(family, pytestconfig, turn=1)
    if not pytestconfig.getoption("every_layout"):
        layouts = [layouts[list(FAMILIES).index(family) % len(layouts)]]
    for layout, padding in zip(layouts, itertools.cycle([0, 4096])):
        own = [*flags, *layout.flags, f"--expert-padding-kb={padding}"]
        with connected(emulated(old, *own)) as (daemon, client), emulated_kernels():
            assert results(daemon, requests) == before, layout
            assert trace(daemon, tokens) == traced, layout
            client.update_weights(tensors_of(new), transport="nccl")
            assert results(daemon, requests[:1]) == after, layout
            client.update_weights(tensors_of(old), transport="cuda_ipc")
            assert client.info().weight_hash == before[0], layout
            sizes = {"layouts": ["packed"], "lengths": [3], "max_tokens": 2}
            assert_equal_bits(align(load(old), client), client, 0.7, **sizes)
