"""The number of ranks changes no token, log-prob or route."""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lockstep.torch import align
from tests.bench.layouts import Layout
from tests.e2e.checkpoints import bits, edit_tensors, random_tokens, write
from tests.families import MOE_FAMILIES, and_the_rest
from tests.harness.daemon import BIN, children_of, wait_until
from tests.parallel.hosts import two_hosts
from tests.parallel.layouts import ONE_OF_EACH_KIND
from tests.python.equality import assert_equal_through_training, load

# So small that prompts are chunked and sequences preempted.
CRAMPED = ["--max-num-batched-tokens=24", "--block-size=4", "--num-kv-blocks=20"]
EMULATED = ["--device=cuda", "--num-kv-blocks=64", "--max-num-seqs=8"]


def outcomes(client, requests=14, longest=30):
    def one(i):
        prompt = random_tokens(1 + 7 * i % longest, seed=i % 9)
        options = {"return_routed_experts": True, "top_logprobs": i % 3}
        if i % 5 == 4:
            score = client.score([*prompt, 5], return_logits=True, **options)
            return bits(score.logprobs), bits(score.logits), score.routed_experts.tolist()
        group = client.generate(
            prompt,
            n=1 + i % 3,
            seed=i,
            max_tokens=2 + 11 * i % longest,
            top_p=0.9,
            repetition_penalty=1.2 if i % 7 == 6 else 1,
            logprobs_mode=["raw", "processed"][i % 2],
            **options,
        )
        return [
            (each.token_ids, bits(each.logprobs), each.routed_experts.tolist())
            for each in group.completions
        ]

    with ThreadPoolExecutor(requests) as pool:
        return client.info().weight_hash, list(pool.map(one, range(requests)))


def with_one_choice(source, target):
    """Every expert ties, so every token takes the first three."""

    def edit(tensors):
        for name, tensor in tensors.items():
            if ".mlp.gate." in name:
                tensor.zero_()

    return edit_tensors(source, target, edit)


@pytest.mark.parametrize("lopsided", [False, True], ids=["spread", "all on rank 0"])
@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
def test_one_to_four_ranks_give_the_bits_of_one_process(
    checkpoint, serve, tmp_path, family, lopsided
):
    folder = with_one_choice(checkpoint(family), tmp_path / "m") if lopsided else checkpoint(family)
    alone = serve(folder, "--enable-rl")
    expected = outcomes(alone)
    assert (alone.daemon.metric("expert_tokens_total", expert="3") == 0) == lopsided
    for ranks in 1, 2, 3, 4:
        client = serve(folder, "--enable-rl", f"--expert-parallel-size={ranks}", *CRAMPED)
        assert len(children_of(client.daemon.process.pid)) == ranks - 1
        assert outcomes(client) == expected, ranks


@pytest.mark.quick
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_each_family_on_three_ranks_gives_the_bits_of_one_process(checkpoint, serve, family):
    group = serve(checkpoint(family), "--enable-rl", "--expert-parallel-size=3", *CRAMPED)
    assert outcomes(group) == outcomes(serve(checkpoint(family), "--enable-rl"))


@pytest.mark.parametrize(
    ("family", "ranks"),
    and_the_rest([("qwen3_moe", 3), ("glm4_moe", 1), ("glm4_moe", 4)], 2, among=MOE_FAMILIES),
)
def test_nccl_with_graphs_gives_the_bits_of_one_gpu(checkpoint, serve, family, ranks):
    folder, options = checkpoint(family, cuda_sizes=True), {"program": "lockstepd-emulated"}
    alone = serve(folder, *EMULATED, **options)
    group = serve(folder, *EMULATED, f"--expert-parallel-size={ranks}", **options)
    assert outcomes(group, 6, 12) == outcomes(alone, 6, 12)
    assert outcomes(group, 1, 9) == outcomes(alone, 1, 9)  # All ranks but one are idle.


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3_moe", Layout(ep=4)), ("glm4_moe", Layout(2, 4)), ("qwen3_5_moe", Layout(3))],
    ids=str,
)
def test_a_trainer_in_one_process_matches_the_ranks_through_updates(
    checkpoint, serve, family, layout
):
    client = serve(checkpoint(family), "--enable-rl", *layout.flags)
    assert_equal_through_training(align(load(checkpoint(family)), client), client, 0.7)


def test_if_one_gpu_has_no_room_for_graphs_all_go_on_without(checkpoint, serve):
    folder, options = checkpoint("glm4_moe", cuda_sizes=True), {"program": "lockstepd-emulated"}
    crowded = {"CUDA_EMULATOR_NO_GRAPHS_ON": "3"}
    group = serve(folder, *EMULATED, *Layout(2, 4).flags, env=crowded, **options)
    assert outcomes(group, 3, 12) == outcomes(serve(folder, *EMULATED, **options), 3, 12)


def test_a_kernel_choice_need_only_fit_some_rank(checkpoint, serve):
    """Of 48 outputs, rank 0 has 16 and rank 1 has 32."""
    flags = [checkpoint("llama", cuda_sizes=True), *EMULATED, "--tensor-parallel-size=2"]
    serve(*flags, "--kernel-choices=16x32=16x64,32x32=16x64", program="lockstepd-emulated")
    with pytest.raises(RuntimeError, match=r"48x32=16x64.*this model's GEMMs are"):
        serve(*flags, "--kernel-choices=48x32=16x64", program="lockstepd-emulated")


def test_a_dense_model_takes_an_expert_parallel_size_of_one(checkpoint, serve):
    clients = [serve(checkpoint("llama"), *flags) for flags in ([], ["--expert-parallel-size=1"])]
    first, second = (bits(each.score(random_tokens(9)).logprobs) for each in clients)
    assert first == second


def test_results_longer_than_one_message_arrive_whole(checkpoint, serve):
    sequences = [random_tokens(1000, seed=seed) for seed in range(2)]
    flags = ["--expert-parallel-size=2", "--max-num-batched-tokens=1000", "--enable-rl"]
    client, alone = (
        serve(checkpoint("qwen3_moe"), *flags),
        serve(checkpoint("qwen3_moe"), "--enable-rl"),
    )
    client.pause("keep")
    with ThreadPoolExecutor(2) as pool:
        scores = [pool.submit(client.score, each, return_logits=True) for each in sequences]
        wait_until(lambda: client.daemon.metric("num_requests_waiting") == 2)
        client.resume()
        for score, each in zip(scores, sequences, strict=True):
            assert bits(score.result().logits) == bits(alone.score(each, return_logits=True).logits)


def test_a_group_stays_together_and_finds_its_prefix_again(checkpoint, serve):
    client = serve(checkpoint("qwen3_moe"), "--enable-rl", "--expert-parallel-size=3")
    prompts = [random_tokens(33, seed=seed) for seed in range(3)]
    client.pause("keep")
    with ThreadPoolExecutor(1) as pool:
        groups = pool.submit(
            client.generate_batch,
            [*prompts, *prompts[::-1], *prompts],
            max_tokens=2,
            ignore_eos=True,
        )
        wait_until(lambda: client.daemon.metric("num_requests_waiting") == 9)
        client.resume()
        assert sorted(group.cached_tokens for group in groups.result()) == [0] * 3 + [32] * 6
    for prompt in prompts:
        assert client.generate([*prompt, 1, 2], max_tokens=1).cached_tokens >= 32
    client.daemon.wait_until_idle()
    assert client.daemon.metric("generation_tokens_total") == 9 * 2 + 3


# Whichever rank hashes a split matrix reads all of it, which makes 1/4 + 3/4 * 1/4.
@pytest.mark.parametrize(("layout", "share"), [(Layout(ep=4), 1 / 4), (Layout(tp=4), 7 / 16)])
def test_a_rank_reads_only_what_it_holds_or_hashes(serve, tmp_path, layout, share):
    write(tmp_path, "qwen3_moe", hidden_size=64, moe_intermediate_size=4096, num_experts=8)
    size = (tmp_path / "model.safetensors").stat().st_size
    pid = serve(tmp_path, *layout.flags).daemon.process.pid
    for rank in pid, *children_of(pid):
        read = int(re.findall(r"rchar: (\d+)", Path(f"/proc/{rank}/io").read_text())[0])
        # It also reads its own program, to compare builds.
        assert share - 0.01 < (read - (BIN / "lockstepd").stat().st_size) / size < share + 0.05


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v4", "glm_moe_dsa", "gpt_oss"])
def test_random_weights_do_not_depend_on_the_layout(checkpoint, serve, family):
    flags = checkpoint(family), "--load-format=dummy"
    assert outcomes(serve(*flags, "--tensor-parallel-size=3"), 5) == outcomes(serve(*flags), 5)


@pytest.mark.parametrize(
    ("family", "sizes", "flags"),
    [
        ("qwen3_moe", {"tie_word_embeddings": True}, ["--dtype=float32"]),
        ("deepseek_v3", {"q_lora_rank": None}, ["--lm-head-fp32"]),
        ("deepseek_v4", {"o_groups": 1}, []),
        ("qwen3_moe", {"num_key_value_heads": 3}, ["--high-precision-norm"]),
        ("qwen3_5_moe", {"linear_num_key_heads": 6}, []),
    ],
)
def test_other_forms_of_a_family_split_too(serve, tmp_path, family, sizes, flags):
    write(tmp_path, family, **sizes)
    group = serve(tmp_path, *flags, "--tensor-parallel-size=2")
    assert outcomes(group, 5) == outcomes(serve(tmp_path, *flags), 5)


@pytest.mark.parametrize("layout", [Layout(2, 1), *ONE_OF_EACH_KIND], ids=str)
def test_clients_see_the_true_sizes(checkpoint, serve, layout):
    client = serve(checkpoint("qwen3_moe"), *layout.flags)
    info, experts, groups = client.info(), layout.ep or 1, layout.ranks // layout.tp
    assert (info.tensor_parallel_size, info.expert_parallel_size) == (layout.tp, experts)
    assert info.world_size == layout.ranks

    def read(path):
        return json.loads(client.daemon.get(path)[1])

    # SGLang's tp_size counts every GPU, and its dp_size the groups of attention among them.
    sizes = {"tp_size": layout.ranks, "ep_size": experts, "dp_size": groups}
    assert read("/server_info").items() >= (sizes | {"enable_dp_attention": groups > 1}).items()
    assert read("/get_world_size") == {"world_size": layout.ranks}
    assert read("/get_world_size?include_dp=false") == {"world_size": layout.tp}
    assert client.daemon.get("/get_world_size?include_dp=some")[0] == 400


def test_ranks_that_use_every_cpu_are_bound_to_their_own(checkpoint, serve):
    allowed = os.sched_getaffinity(0)
    if len(allowed) % 2:
        pytest.skip("two ranks cannot divide these CPUs")

    def masks(threads):
        client = serve(checkpoint("llama"), "--tensor-parallel-size=2", f"--threads={threads}")
        pid = client.daemon.process.pid
        return [os.sched_getaffinity(each) for each in (pid, *children_of(pid))]

    first, second = masks(len(allowed) // 2)
    assert (first | second, first & second, len(first)) == (allowed, set(), len(second))
    assert masks(len(allowed)) == [allowed] * 2


@pytest.fixture
def namespaces():
    """Two hosts with no loopback in common, at 10.77.0.1 and 10.77.0.2."""
    names = [f"lockstep-{os.getpid()}-{i}" for i in (0, 1)]
    made = subprocess.run(["ip", "netns", "add", names[0]], capture_output=True, text=True)
    if made.returncode != 0:
        pytest.skip(f"network namespaces need root: {made.stderr.strip()}")
    try:
        commands = [
            f"netns add {names[1]}",
            f"link add wire netns {names[0]} type veth peer wire netns {names[1]}",
        ]
        for i, name in enumerate(names):
            commands += [f"-n {name} address add 10.77.0.{i + 1}/24 dev wire"]
            commands += [f"-n {name} link set {device} up" for device in ("wire", "lo")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_four_ranks_in_two_network_namespaces(checkpoint, daemon, namespaces):
    def samples(prefix, address):
        options = ["--token-ids=1,2,3", "-n3", "--seed=1", "--max-tokens=20", "--routed-experts"]
        command = [*prefix, BIN / "lockstep", "generate", "--json", *options, "--server", address]
        return json.loads(subprocess.check_output(command))["completions"]

    size = "--expert-parallel-size=4"
    with two_hosts(checkpoint("qwen3_moe"), size, master="10.77.0.1", prefixes=namespaces) as hosts:
        address = hosts[0].address()
        assert samples(namespaces[0], address) == samples([], daemon.address)
        # Its four prompts go to the four ranks.
        subprocess.run(
            [*namespaces[0], BIN / "lockstep", "verify", "--server", address], check=True
        )
        hosts[1].process.terminate()
        assert [host.process.wait(60) for host in hosts] == [0, 0]
