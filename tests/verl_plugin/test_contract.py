"""The plug-in against verl's own classes and real daemons, without Ray."""

import asyncio
import contextlib
import dataclasses
import gc
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import task
import torch
from omegaconf import OmegaConf
from verl.trainer.ppo.padding_utils import construct_minimal_padding_template
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine import EngineRegistry
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.replica import get_rollout_replica_class

import lockstep
import lockstep.verl
from lockstep.torch import align, weight_hash
from lockstep.verl import MismatchError, _agent_loops, _batches, _options, _replica, _worker
from lockstep.verl._server import Server
from tests.e2e import checkpoints
from tests.families import FAMILIES
from tests.harness.daemon import wait_until
from tests.python.equality import load
from tests.python.multimodal import MULTIMODAL_FAMILIES, write_multimodal
from tests.verl_plugin import loops  # noqa: F401
from tests.verl_plugin.in_process import (
    KWARGS,
    ROLLOUT,
    TOOL_CALL,
    TOOLS,
    Handle,
    Run,
    compose,
    serving,
)

EQUAL = {"lockstep/equal_bits": 1, "lockstep/k3_kl": 0, "lockstep/stale_tokens": 0}
MTP = "actor_rollout_ref.model.mtp"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    task.write(folder := tmp_path_factory.mktemp("task"), [TOOL_CALL])
    os.environ |= {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    os.environ["CPU_PLATFORM_STORE"] = str(folder / "store")
    gc.freeze()  # verl collects garbage at every start, and the imports have made many objects.
    return folder / "model"


@pytest.fixture
def start(model):
    with contextlib.ExitStack() as stack:
        yield lambda *overrides, **options: Run(compose(model, *overrides), stack, **options)


def rows(nested):
    return [row.tolist() for row in nested.unbind()]


def trained_bits(batch, logprobs):
    return logprobs.values()[batch["loss_mask"].values().bool()].view(torch.int32).tolist()


def assert_equal_bits(batch, logprobs):
    assert trained_bits(batch, logprobs) == trained_bits(batch, batch["rollout_log_probs"])


def test_verl_finds_every_part_and_has_each_method_that_they_override(monkeypatch):
    monkeypatch.setenv("VERL_ENGINE_VENDOR", "lockstep")
    parts = [
        get_rollout_replica_class("lockstep"),
        get_rollout_class("lockstep"),
        EngineRegistry.get_engine_cls("language_model", "fsdp2"),
        get_trainer_cls("lockstep_sync").__base__,
        get_trainer_cls("lockstep_colocate_async"),
        _worker.AlignedWorker,
        _agent_loops.AgentLoopWorker,
        lockstep.verl.AgentLoopManager,
    ]
    new = set()
    for part in parts:
        assert part.__module__.startswith("lockstep.verl.")
        base = next(each for each in part.__mro__ if each.__module__.startswith("verl."))
        for name, method in vars(part).items():
            if inspect.isfunction(method) and not hasattr(base, name):
                new.add(name)
            elif inspect.isfunction(method) and inspect.isfunction(theirs := getattr(base, name)):
                assert inspect.iscoroutinefunction(method) == inspect.iscoroutinefunction(theirs)
    assert new == {
        *("_server", "_start", "prepare_trace", "_send", "_shard", "require_agreement", "_score"),
        *("take_metrics", "take_lockstep_metrics", "_raise_mismatch", "_require_daemons"),
    }


@pytest.mark.parametrize(
    "overrides",
    [
        [
            f"{ROLLOUT}.temperature=0.7",
            f"{ROLLOUT}.top_k=5",
            f"{ROLLOUT}.logprobs_mode=temperature",
        ],
        [f"{ROLLOUT}.dtype=float32", f"{ROLLOUT}.free_cache_engine=false"],
        [
            *(f"{KWARGS}.lm_head_fp32=true", f"{KWARGS}.high_precision_norm=true"),
            "+actor_rollout_ref.model.override_config.rms_norm_eps=1e-3",
            "actor_rollout_ref.actor.fsdp_config.model_dtype=bf16",
            "actor_rollout_ref.actor.fsdp_config.param_offload=true",
            "actor_rollout_ref.model.use_remove_padding=false",
        ],
        [f"{ROLLOUT}.top_k=5", f"{ROLLOUT}.top_p=0.8", f"{ROLLOUT}.calculate_log_probs=false"],
        [f"{KWARGS}.arithmetic=hopper", "actor_rollout_ref.actor.fsdp_config.offload_policy=true"],
    ],
    ids=["temperature", "float32", "precision", "kept_sets", "hopper"],
)
def test_old_current_and_reference_logprobs_have_the_rollouts_bits(start, overrides):
    run = start(*overrides)
    batch, first = run.sample("37"), run.served().weight_hash
    assert_equal_bits(batch, run.logprobs(batch, "ref"))
    assert run.train(batch) == EQUAL
    assert_equal_bits(batch, batch["old_log_probs"])

    served = run.served()
    assert served.weight_version == "1"
    assert first != served.weight_hash == weight_hash(run.model, served.precision)
    batch = run.sample("37")
    assert run.train(batch, mini_batches=2) == EQUAL | {
        "lockstep/stale_tokens": sum(map(len, rows(batch["responses"])[4:]))
        / len(batch["responses"].values())
    }
    assert_equal_bits(batch, batch["old_log_probs"])
    assert trained_bits(batch, batch["ref_log_prob"]) != trained_bits(batch, batch["old_log_probs"])


@pytest.mark.parametrize(
    "family", ["glm4_moe", "deepseek_v3", "granitemoe", "qwen3_5_moe", "gpt_oss"]
)
def test_other_families_keep_their_fp32_tensors_through_verls_cast(start, model, tmp_path, family):
    write = write_multimodal if family in MULTIMODAL_FAMILIES else checkpoints.write
    write = checkpoints.write_mxfp4 if family == "gpt_oss" else write
    folder = write(tmp_path, family, **FAMILIES[family].spelt_out)
    run = start(
        f"actor_rollout_ref.model.path={folder}",
        f"actor_rollout_ref.model.tokenizer_path={model}",
        "actor_rollout_ref.actor.fsdp_config.model_dtype=bf16",
    )
    run.loops.hf_model_type = None  # The family's own chat tokens are not in this tokenizer.
    assert run.served().weight_hash == weight_hash(align(load(folder)))
    for _ in range(2):
        assert run.train(run.sample("3")) == EQUAL


def draft_counts(batch):
    names = "draft_tokens", "accepted_tokens", "verify_steps"
    return [sum(row[f"spec_num_{name}"] for row in batch["extra_fields"]) for name in names]


def test_ngram_drafts_change_no_rollout_and_are_counted_for_verl(start):
    plain = start().sample("37")
    config = "{method: ngram, num_speculative_tokens: 3, adaptive: false}"
    run = start(f"{KWARGS}.speculative_config={config}")
    batch = run.sample("37")
    assert rows(batch["responses"]) == rows(plain["responses"])
    assert_equal_bits(plain, batch["rollout_log_probs"])
    drafted, accepted, steps = draft_counts(batch)
    assert 0 < accepted < drafted
    assert accepted + steps == len(batch["responses"].values())


def add_mtp_head(tensors):
    """The last token decides nearly all in the model and the head, so most drafts are right."""
    last = max(int(name.split(".")[2]) for name in tensors if name.startswith("model.layers."))
    layer, head = f"model.layers.{last}.", f"model.layers.{last + 1}."
    for name in [name for name in tensors if name.startswith(layer)]:
        tensors[head + name.removeprefix(layer)] = tensors[name].clone()
    norm = tensors["model.norm.weight"]
    tensors[f"{head}shared_head.norm.weight"] = norm.clone()
    for name in "enorm", "hnorm":
        tensors[f"{head}{name}.weight"] = torch.ones_like(norm)
    tensors[f"{head}eh_proj.weight"] = 64 * torch.eye(len(norm), 2 * len(norm), dtype=norm.dtype)
    tensors["model.embed_tokens.weight"] *= 256


def test_verls_mtp_options_draft_with_the_checkpoints_head(start, model, tmp_path, serve):
    headless = checkpoints.write(tmp_path / "none", "glm4_moe", **FAMILIES["glm4_moe"].spelt_out)
    folder = checkpoints.edit_tensors(headless, tmp_path / "head", add_mtp_head)
    options = [
        *(f"{MTP}.enable=true", f"{MTP}.enable_rollout=true", f"{MTP}.num_speculative_tokens=2"),
        f"{KWARGS}.speculative_config.adaptive=false",
        f"actor_rollout_ref.model.tokenizer_path={model}",
    ]
    run = start(*options, f"actor_rollout_ref.model.path={folder}")
    assert run.served().speculative_config == lockstep.SpeculativeConfig("mtp", 2, False, 0, 0)
    flag = '--speculative-config={"method": "mtp", "num_speculative_tokens": 2, "adaptive": false}'
    sampling = {"seed": 1, "max_tokens": 36, "ignore_eos": True}
    [expected] = serve(folder, "--enable-rl", flag).generate([1, 2], **sampling).draft_counts
    fields = run.server.generate.remote("id", [1, 2], sampling).get().extra_fields
    assert fields["spec_num_draft_tokens"] == expected.draft_tokens
    assert fields["spec_num_accepted_tokens"] == expected.accepted_tokens > 12
    run.loops.hf_model_type = None  # The family's own chat tokens are not in this tokenizer.
    assert run.train(run.sample("3")) == EQUAL

    config = compose(headless, *options)
    with pytest.raises(ValueError, match="has no MTP head to draft with"), serving(config):
        pass

    name = "model.layers.3.eh_proj.weight"
    damaged = checkpoints.edit_tensors(folder, tmp_path / "part", lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match=f"lacks {name};"), serving(compose(damaged, *options)):
        pass


def test_lora_trains_against_the_base_model_and_starts_alike_every_time(start):
    hashes = []
    for _ in range(2):
        run = start("actor_rollout_ref.model.lora_rank=4")
        hashes.append(run.served().weight_hash)
        for _ in range(2):
            batch = run.sample("37")
            assert run.train(batch, reference="base") == EQUAL
        assert rows(batch["ref_log_prob"]) == rows(run.logprobs(batch, "ref"))
        hashes.append(run.served().weight_hash)
    assert hashes[0] == hashes[2] != hashes[1] == hashes[3]


def test_a_replica_of_two_ranks_gives_the_same_samples_and_routes(start):
    routes = f"{ROLLOUT}.enable_rollout_routing_replay=true"
    alone = start(routes).sample()
    run = start(routes, expert_parallel_size=2)
    batch = run.sample()
    assert run.served().expert_parallel_size == 2
    assert rows(batch["routed_experts"]) == rows(alone["routed_experts"])
    assert rows(batch["responses"]) == rows(alone["responses"])
    assert run.train(batch) == EQUAL


def launch_on_two_nodes(config, stack, second_nodes_config=None):
    """Both nodes are this host."""
    rollout, model = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model
    replica = get_rollout_replica_class("lockstep")(0, rollout, model, gpus_per_node=1)

    def server(rank, _place):
        own = (rank and second_nodes_config) or config
        handle = Handle(Server(omega_conf_to_dataclass(own.actor_rollout_ref.rollout), model))
        stack.callback(lambda: handle.actor._daemon.kill())
        return handle

    replica._server = server
    places = [_replica._Place(f"node {i}", "127.0.0.1", str(3 + i)) for i in range(2)]
    workers = [Handle(SimpleNamespace(__ray_call__=lambda _, own=each: own)) for each in places]
    asyncio.run(replica.init_hybrid(SimpleNamespace(workers=workers)))
    return replica


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        (["tensor_model_parallel_size=2"], (2, 1)),
        (["tensor_model_parallel_size=2", "expert_parallel_size=2"], (2, 2)),
        (["data_parallel_size=2"], (1, 2)),
    ],
)
def test_a_replica_has_the_layout_that_verl_asks_for(model, sizes, expected):
    with contextlib.ExitStack() as stack:
        replica = launch_on_two_nodes(compose(model, *(f"{ROLLOUT}.{s}" for s in sizes)), stack)
        info = replica.server_handle.info.remote().get()
        assert (info.tensor_parallel_size, info.expert_parallel_size) == expected
        groups = 2 // info.tensor_parallel_size
        assert groups * info.max_num_batched_tokens == replica.config.max_num_batched_tokens


def test_a_replica_spans_nodes_on_its_workers_gpus_and_sees_any_of_them_fail(model):
    two = f"{ROLLOUT}.tensor_model_parallel_size=2"
    with contextlib.ExitStack() as stack:
        replica = launch_on_two_nodes(compose(model, two), stack)
        for gpu, server in enumerate(replica.servers, 3):
            environment = Path(f"/proc/{server.actor._daemon._process.pid}/environ").read_text()
            assert f"CUDA_VISIBLE_DEVICES={gpu}" in environment.split("\0")
        asyncio.run(replica.sleep())

        bad = compose(model, two, f"{KWARGS}.no_such_flag=1")
        with pytest.raises(RuntimeError, match="--no-such-flag"):
            launch_on_two_nodes(compose(model, two), stack, bad)


def test_seeds_repeat_and_no_two_samples_share_one(start):
    run = start(
        f"{ROLLOUT}.ignore_eos=true",
        f"{ROLLOUT}.val_kwargs.temperature=1",
        f"{ROLLOUT}.val_kwargs.n=4",
    )
    first, refill = (rows(run.sample("11")["responses"]) for _ in range(2))
    validated = rows(run.sample("11", validate=True)["responses"])
    run.restart_manager()
    assert rows(run.sample("11")["responses"]) == first
    run.step += 1
    next_step = rows(run.sample("11")["responses"])
    drafts = rows(run.sample("11", agent_name="two_drafts")["responses"])
    every = [*first, *refill, *validated, *next_step, *drafts]
    assert len(set(map(tuple, every))) == len(every) == 48


def test_a_loops_own_seed_does_not_make_a_groups_samples_equal():
    class Echo:
        async def generate(self, request_id, prompt_ids, sampling_params):
            return sampling_params["seed"]

    class Seeded(_agent_loops._Seeding, Echo):
        pass

    async def seed(sample, given):
        _agent_loops.TRAJECTORY.set(_agent_loops.Trajectory(sample, trained=True))
        return await Seeded().generate("", prompt_ids=[1], sampling_params={"seed": given})

    seeds = [asyncio.run(seed(*each)) for each in [(0, 7), (1, 7), (0, 8), (0, 7)]]
    assert (len(set(seeds)), seeds[0]) == (3, seeds[3])


def test_a_tool_loop_trains_on_its_sampled_turns_with_their_kept_sets(start):
    run = start(
        f"{ROLLOUT}.multi_turn.enable=true",
        f"{ROLLOUT}.multi_turn.function_tool_path={TOOLS}",
        f"{ROLLOUT}.agent.default_agent_loop=tool_agent",
        f"{ROLLOUT}.top_k=12",
        "data.max_response_length=64",
    )
    batch = run.sample("1234")
    masks = ["".join(map(str, row)) for row in rows(batch["loss_mask"])]
    assert sum(bool(re.search("10+1", mask)) for mask in masks) > 2, "samples have two turns"
    assert run.train(batch) == EQUAL
    assert_equal_bits(batch, batch["old_log_probs"])


def test_a_loop_with_several_outputs_and_no_logprobs_is_checked_too(start):
    run = start()
    assert run.train(run.sample(agent_name="two_drafts", sampling={"top_k": 3})) == EQUAL
    with pytest.raises(MismatchError, match="No request of the agent loop sampled that token"):
        run.train(run.sample(agent_name="two_drafts", edit=True))


def test_an_aborted_sample_continues_and_only_its_fresh_tokens_are_compared(start, model):
    run = start(
        f"{ROLLOUT}.ignore_eos=true",
        f"{ROLLOUT}.top_k=8",
        "data.max_response_length=200",
        client=_agent_loops.ResumingServerClient,
    )
    whole, calls = run.sample("5"), []
    server, generate = run.server.actor, run.server.actor._client.generate

    async def abort_after_ten(prompt, **options):
        """An abort comes at any time. This fixes the time, and keeps the daemon's reply."""
        calls.append(prompt)
        if len(calls) > 4:
            return await generate(prompt, **options)
        reply = await generate(prompt, **options | {"max_tokens": 10})
        cut = dataclasses.replace(reply.completions[0], finish_reason="abort")
        while len(calls) < 4:
            await asyncio.sleep(0.01)
        server._paused = True
        return dataclasses.replace(reply, completions=[cut])

    server._client.generate = abort_after_ten
    for train_between in False, True:
        calls.clear()
        run.restart_manager()
        run.submit("5")
        wait_until(lambda: len(calls) == 4 and not server._running)
        if train_between:
            run.train(whole)
        run.server.resume_generation.remote().get()
        batch = run.collect()
        assert (rows(batch["responses"]) == rows(whole["responses"])) != train_between
    assert rows(batch[_batches.STEPS]) == [[0] * 10 + [1] * 190] * 4
    assert run.train(batch) == EQUAL | {"lockstep/stale_tokens": 0.05}


def test_requests_wait_through_an_abort_and_a_sleep_unless_they_are_rejected(start):
    run = start()
    server = run.server
    address, key = server.credentials.remote().get()
    control = lockstep.Client(address, api_key=key)

    def ask():
        return server.generate.remote("", [11, 1], {"seed": 1}, image_data=None)

    expected = ask().get().token_ids
    control.pause("keep")
    held = ask()
    wait_until(lambda: server.actor._running)
    server.abort_all_requests.remote().get()
    assert held.get().stop_reason == "aborted"
    control.resume()

    waiting = ask()
    run.sleep()
    run.update()
    assert not waiting._future.done()
    server.resume_generation.remote().get()
    assert (waiting.get().token_ids, waiting.get().extra_fields["global_steps"]) == (expected, 1)
    server.abort_all_requests.remote(reject_request=True).get()
    assert (ask().get().stop_reason, ask().get().token_ids) == ("aborted", [])
    control.close()


def test_the_samples_that_pad_a_batch_count_for_nothing(start):
    run = start(f"{ROLLOUT}.top_k=5", "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=128")
    run.submit("1")
    run.collect()
    source = next(iter(run._stored.values()))
    for i in range(2):
        run._stored[f"pad_{i}_0"] = construct_minimal_padding_template(source, {}, 12)[0]
    run._prompts = 0
    assert run.train(run.collect()) == EQUAL


def test_a_mismatch_names_the_layer_before_the_optimizer_steps(start):
    run = start()
    batch, before = run.sample(), run.served().weight_hash
    run.model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda m, i, out: out * 1.5)
    with pytest.raises(MismatchError, match=r"in sample p0_0, .* is layers\.1\.attn\.\w+ at pos"):
        run.train(batch)
    assert weight_hash(run.model) == before


def test_a_mismatch_says_if_the_weights_have_changed(start):
    run = start()
    batch = run.sample()
    with torch.no_grad():
        run.model.lm_head.weight.mul_(2)
    with pytest.raises(MismatchError, match="something else has changed the weights"):
        run.train(batch)


def test_an_allowed_mismatch_shows_in_the_metrics(start):
    run = start(f"{KWARGS}.allow_mismatch=true")
    metrics = run.train(run.sample(agent_name="two_drafts", sampling={"temperature": 0.5}))
    assert metrics["lockstep/equal_bits"] < 0.1
    assert metrics["lockstep/k3_kl"] > 0


def test_a_checkpoint_resumes_in_every_bit_and_its_model_is_served(start, tmp_path, serve):
    save = "actor_rollout_ref.actor.checkpoint.save_contents=[model,optimizer,extra,hf_model]"
    run = start(save)
    run.train(run.sample())
    run.worker.save_checkpoint(str(tmp_path), global_step=1)
    saved = run.served().weight_hash
    run.train(run.sample())
    final = run.served().weight_hash
    assert serve(tmp_path / "huggingface", "--enable-rl").info().weight_hash == saved

    resumed = start(save)
    resumed.worker.load_checkpoint(str(tmp_path))
    resumed.sleep()
    resumed.update()
    assert resumed.train(resumed.sample()) == EQUAL
    assert resumed.served().weight_hash == final != saved


def test_a_daemon_needs_its_key_and_shows_it_nowhere(model, capfd):
    with serving(compose(model)) as server:
        server.remove_files.remote().get()
        address, key = server.credentials.remote().get()
        command = Path(f"/proc/{server.actor._daemon._process.pid}/cmdline").read_text()
        assert address.startswith("127.0.0.1:")
        with lockstep.Client(address) as client, pytest.raises(lockstep.LockstepError) as refusal:
            client.sleep(2)
        assert refusal.value.code == "UNAUTHENTICATED"
        assert not Path(re.findall(r"--api-key-file=([^\0]+)", command)[0]).exists()
    log = capfd.readouterr().err
    assert "serving on" in log
    assert key not in command + log


def test_a_daemon_that_fails_shows_its_own_error(model, start):
    for override, error, message in [
        (
            f"{KWARGS}.no_such_flag=1",
            RuntimeError,
            "(?s)lockstepd ended with status.*--no-such-flag",
        ),
        (f"{KWARGS}.program=/no/lockstepd", FileNotFoundError, "/no/lockstepd is no program"),
    ]:
        with pytest.raises(error, match=message), serving(compose(model, override)):
            pass
    run = start(f"{ROLLOUT}.free_cache_engine=false")
    run.server.stop.remote().get()
    with pytest.raises(RuntimeError, match="lockstepd ended with signal 9"):
        run.sleep()


def test_a_daemon_dies_with_its_owner(model):
    script = f"""
import pathlib, runpy, sys, types
class Config:
    def to_json_file(self, path):
        path.write_bytes(pathlib.Path({str(model / "config.json")!r}).read_bytes())
config = types.SimpleNamespace(hf_config=Config(), generation_config=None, tokenizer=None)
Daemon = runpy.run_path({str(Path(lockstep.verl.__file__).with_name("_daemon.py"))!r})["Daemon"]
daemon = Daemon("lockstepd", config, {{"device": "cpu", "num_kv_blocks": 64}}, {{}})
daemon.address()
daemon.remove_files()
print(daemon._process.pid, flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as owner:
        command = Path(f"/proc/{int(owner.stdout.readline())}/cmdline")
        assert "lockstepd" in command.read_text()
        owner.kill()

    def gone():
        with contextlib.suppress(OSError):
            return not command.read_text()  # A zombie has none.
        return True

    wait_until(gone)


def test_a_bad_request_is_refused_by_name(start):
    server = start().server
    for prompt, sampling, media, message in [
        ([1] * 40, {}, {}, "a prompt has 40 tokens, which leaves no room in a context of 40"),
        ([1], {"n": 2}, {}, "n is 2"),
        ([1], {"best_of": 2}, {}, "unknown options: best_of"),
        ([1], {}, {"image_data": ["a picture"]}, "has image_data"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            server.generate.remote("", prompt, sampling, **media).get()
    late_turn = server.generate.remote("", [1] * 30, {"ignore_eos": True}).get()
    assert len(late_turn.token_ids) == 10


def test_every_refused_option_is_verls_and_is_named_at_once(model):
    config = compose(model)
    _options.check(config)
    changed = {
        path: not required if isinstance(required, bool) else "other"
        for path, (required, _) in _options._FIXED.items()
    }
    for path in changed:
        assert OmegaConf.select(config, path, default="absent") != "absent" or path.endswith(
            "repetition_penalty"
        )
    changed |= {
        f"{ROLLOUT}.dtype": "float16",
        f"{ROLLOUT}.logprobs_mode": "raw_logits",
        f"{ROLLOUT}.engine_kwargs.lockstep.allow_mismatch": "no",
        "actor_rollout_ref.ref.fsdp_config.model_dtype": "fp16",
    }
    for path, value in (changed | {f"{ROLLOUT}.engine_kwargs.lockstep.api-key-file": "k"}).items():
        OmegaConf.update(config, path, value, force_add=True)
    with pytest.raises(ValueError, match="lockstep has api_key_file: each daemon") as refusal:
        lockstep.verl.SyncTrainer(config)
    for path, value in changed.items():
        assert f"- {path} is {value!r}" in str(refusal.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"{ROLLOUT}.logprobs_mode=raw_logprobs", f"{ROLLOUT}.temperature=0.5"], "raw_logprobs"),
        (
            [f"+{ROLLOUT}.agent.agent_loop_manager_class=verl.trainer.ppo.v1.AgentLoopManagerTQ"],
            "derive it from lockstep.verl.AgentLoopManager",
        ),
        (
            ["reward.reward_model.enable=true", "reward.reward_model.rollout.name=lockstep"],
            "use vllm or sglang",
        ),
        ([f"{MTP}.enable=true"], "set both or neither"),
        ([f"{KWARGS}.speculative_config.method=mtp"], f"set {MTP}.enable and enable_rollout"),
        ([f"{KWARGS}.speculative_config=ngram"], "is 'ngram': expected a mapping"),
    ],
)
def test_the_trainer_refuses(model, overrides, message):
    with pytest.raises(ValueError, match=message):
        lockstep.verl.SyncTrainer(compose(model, *overrides))


def test_the_rollout_refuses_a_trainer_that_is_not_lockstep(model, monkeypatch):
    monkeypatch.delenv("VERL_ENGINE_VENDOR", raising=False)
    config = compose(model).actor_rollout_ref
    with pytest.raises(ValueError, match=r"set trainer\.v1\.trainer_mode to lockstep_sync"):
        ActorRolloutRefWorker(config, "rollout").init_model()
