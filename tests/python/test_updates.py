"""After an update, the daemon gives what a cold start on those weights gives."""

import contextlib
import itertools
import re

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import lockstep
from lockstep import _updates
from lockstep.torch import weight_hash
from tests.e2e.checkpoints import bits, edit_config, edit_tensors, random_tokens
from tests.families import FAMILIES, and_the_rest
from tests.harness.daemon import wait_until
from tests.python.equality import emulated_kernels, load
from tests.python.updates import PROMPT, SAMPLING, fingerprint, in_flight, retrained, tensors_of

PATHS = ["disk", "stream", "shared_memory"]
STEPS = "iteration_tokens_total_count"


@pytest.fixture(params=["cpu", "emulated"])
def start(request, serve):
    """Serves a folder in RL mode, on each backend in turn."""
    cuda = {"program": "lockstepd-emulated"} if request.param == "emulated" else {}
    flags = ["--enable-rl", "--num-kv-blocks=64", f"--device={'cuda' if cuda else 'cpu'}"]

    def start(folder):
        return serve(folder, *flags, **cuda)

    start.paths = PATHS + (["cuda_ipc"] if cuda else [])
    return start


def update(client, path, folder, version=None, **options):
    if path == "disk":
        return client.update_weights_from_disk(folder, version, **options)
    with emulated_kernels() if path == "cuda_ipc" else contextlib.nullcontext():
        return client.update_weights(tensors_of(folder), version, transport=path, **options)


def over(*families):
    """GLM-4.5 and DeepSeek-V4 on both backends, and these on the CPU."""
    both = list(itertools.product(["glm4_moe", "deepseek_v4"], ["cpu", "emulated"]))
    cases = and_the_rest(both, "cpu", among=families)
    return pytest.mark.parametrize(("family", "start"), cases, indirect=["start"])


@over(*FAMILIES)
def test_a_a_b_a_by_every_path_with_a_warm_cache(checkpoint, family, start, tmp_path):
    # With a sliding window or a recurrent state, only whole blocks are reused.
    cached = 16 if FAMILIES[family].reuses_whole_blocks else len(PROMPT) - 1
    a = checkpoint(family, cuda_sizes=True)
    b = retrained(a, tmp_path / "b")
    client = start(a)
    cold = {a: fingerprint(client), b: fingerprint(start(b))}
    assert cold[a][1] != cold[b][1]
    for path in start.paths:
        for version, folder in enumerate([a, a, b, a]):
            assert client.generate(PROMPT, max_tokens=1).cached_tokens == cached
            weights = update(client, path, folder, version)
            assert fingerprint(client) == cold[folder], (path, version)
            info = client.info()
            assert (info.weight_version, info.weight_hash) == (weights.version, weights.hash)
            assert (weights.version, weights.hash) == (str(version), cold[folder][-1])


@over("glm_moe_dsa")
def test_a_sample_in_flight_goes_on_as_a_cold_start_would(checkpoint, family, start, tmp_path):
    a = checkpoint(family, cuda_sizes=True)
    folders = {"a": a, "b": retrained(a, tmp_path / "b")}
    cold = {version: start(folder) for version, folder in folders.items()}
    client, current = start(a), "a"
    update(client, "disk", a, "a")
    length = 40 if "cuda_ipc" in start.paths else 600
    for path in start.paths:
        call = in_flight(client, max_tokens=length)
        versions = [current, current := "b" if current == "a" else "a"]
        update(client, path, folders[current], current)
        client.resume()
        [sample] = call.result().completions
        assert [span.weight_version for span in sample.weight_versions] == versions
        cuts = [span.first_token for span in sample.weight_versions] + [length]
        assert cuts[0] == 0
        for version, first, end in zip(versions, cuts, cuts[1:], strict=False):
            prompt = PROMPT + sample.token_ids[:first]
            [rest] = cold[version].generate(prompt, max_tokens=end - first, **SAMPLING).completions
            assert rest.token_ids == sample.token_ids[first:end]
            assert bits(rest.logprobs) == bits(sample.logprobs[first:end])


def test_each_kind_of_tensor_alone(checkpoint, start, tmp_path):
    a = checkpoint("glm4_moe", cuda_sizes=True)
    client = start(a)
    original = fingerprint(client)
    expert = original[2][-1][0][0]
    kinds = {
        re.sub(r"\d+", "N", n): n
        for n in tensors_of(a)
        if not re.search(rf"\.experts\.(?!{expert}\.)", n)
    }
    assert len(kinds) == 25
    for i, name in enumerate(kinds.values()):
        changed = retrained(a, tmp_path / name, [name])
        (alone := changed / "alone").mkdir()
        save_file({name: tensors_of(changed)[name]}, alone / "model.safetensors")
        update(client, start.paths[i % len(start.paths)], alone, partial=True)
        updated = fingerprint(client)
        assert updated[1:3] != original[1:3], name
        cold = start(changed)
        assert updated == fingerprint(cold), name
        cold.daemon.__exit__()
        client.update_weights({name: tensors_of(a)[name]}, partial=True)
    assert fingerprint(client) == original


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v4"])
def test_updates_under_load_never_serve_partial_weights(checkpoint, family, serve, tmp_path):
    """With no pause, and with scores that take many steps."""
    a = checkpoint(family)
    folders = {"initial": a, "0": retrained(a, tmp_path / "b"), "1": a}
    cold = {version: serve(folder, "--enable-rl") for version, folder in folders.items()}
    client = serve(a, "--enable-rl", "--max-num-batched-tokens=8", "--num-kv-blocks=150")
    daemon, scored = client.daemon, random_tokens(1000)
    turns = itertools.count()

    def update_during(call):
        """Updates once the call is some steps in, and returns the new version."""
        steps, turn = daemon.metric(STEPS), next(turns)
        wait_until(lambda: call.done() or daemon.metric(STEPS) > steps + 20)
        update(client, PATHS[turn % 3], folders[str(turn % 2)], turn % 2)
        return str(turn % 2)

    # A score that an update interrupts starts again, so it reports the new version.
    scores, interrupted = [], 0
    while interrupted < 6:
        assert len(scores) < 1000, "no update met a score"
        calls = [daemon.start("Score", token_ids=scored) for _ in range(10)]
        version = update_during(calls[-1])
        scores += [call.result() for call in calls]
        interrupted += any(score.weight_version == version for score in scores[-10:])
    sampling = {"n": 100, "max_tokens": 300, "ignore_eos": True}
    call = daemon.start("Generate", prompt_token_ids=PROMPT, sampling=sampling)
    for _ in range(12):
        if not call.done():
            update_during(call)
    group = call.result()

    whole = {version: bits(each.score(scored).logprobs) for version, each in cold.items()}
    assert all(bits(score.logprobs) == whole[score.weight_version] for score in scores)
    samples = group.completions
    assert max(len(sample.weight_versions) for sample in samples) > 1
    for sample in samples:
        expected = np.empty(300, np.float32)
        for span in sample.weight_versions:
            logprobs = cold[span.weight_version].score([*PROMPT, *sample.token_ids]).logprobs
            expected[span.first_token :] = logprobs[-300:][span.first_token :]
        assert bits(sample.logprobs) == bits(expected)


@pytest.mark.quick
@pytest.mark.parametrize("gate", ["--moe-gate-fp32", "--moe-gate-fp32=false"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_values_round_as_they_do_at_load(checkpoint, serve, tmp_path, dtype, gate):
    def upcast(tensors):
        tensors.update({name: (each.float() * 1.003).to(dtype) for name, each in tensors.items()})

    a = checkpoint("glm4_moe")
    stored = edit_tensors(a, tmp_path / "stored", upcast)
    client = serve(a, gate, "--dynamic-load-weight")
    original = fingerprint(client)
    client.update_weights({name: each.numpy() for name, each in tensors_of(stored).items()})
    assert fingerprint(client) == fingerprint(serve(stored, gate))
    info = client.info()
    assert info.weight_hash == weight_hash(load(stored, torch.float32), info.precision)
    client.update_weights(tensors_of(a))
    assert fingerprint(client) == original


@pytest.mark.quick
@pytest.mark.parametrize("family", FAMILIES)
def test_the_hash_depends_on_the_values_alone(checkpoint, serve, family):
    folder = checkpoint(family, cuda_sizes=True)
    model = load(folder)
    client = serve(folder, "--enable-rl")
    gpu = serve(folder, "--enable-rl", "--device=cuda", program="lockstepd-emulated")
    expected = weight_hash(model)
    assert client.info().weight_hash == gpu.info().weight_hash == expected
    # Its experts are fused, and here its order is reversed and its matrices are column-major.
    state = [
        (name, each.mT.contiguous().mT if each.dim() > 1 else each)
        for name, each in model.state_dict().items()
    ]
    assert client.update_weights(reversed(state)) == lockstep.Weights(expected, expected)

    first, second, *_ = model.model.layers
    first.input_layernorm, second.input_layernorm = second.input_layernorm, first.input_layernorm
    assert client.update_weights(model.state_dict()).hash == weight_hash(model) != expected


def test_twenty_thousand_tensors_take_a_few_messages(checkpoint, serve, tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 52, "num_local_experts": 128, "moe_intermediate_size": 1}
    folder = edit_config(checkpoint("qwen3_moe"), tmp_path / "model", mlp_only_layers=[], **sizes)
    client = serve(folder, "--enable-rl", "--load-format=dummy", "--num-kv-blocks=9")
    experts = {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight": np.ones(shape, np.float16)
        for layer in range(52)
        for expert in range(128)
        for name, shape in [("gate", (1, 78)), ("up", (1, 78)), ("down", (78, 1))]
    }
    encode, sent = _updates._encode, []
    monkeypatch.setattr(_updates, "_encode", lambda *args: sent.append(1) or encode(*args))
    assert client.info().weight_hash != client.update_weights(experts, partial=True).hash
    assert (len(experts), len(sent)) == (19968, 2)

    with pytest.raises(lockstep.InvalidRequestError) as caught:
        client.update_weights({f"actor.{name}": each for name, each in experts.items()})
    for listed in [
        "actor.model.layers.{0-51}.mlp.experts.{0-127}.up_proj.weight: the model of config.json",
        "; model.layers.{0-51}.mlp.experts.{0-127}.down_proj.weight: missing",
        "; lm_head.weight: missing",
    ]:
        assert listed in str(caught.value)
