"""Codes and scales are replaced together, or not at all."""

import pytest

import lockstep
from lockstep import _updates
from tests.e2e import checkpoints
from tests.e2e.quantize import BLOCKS, CHANNELS, MXFP4, Format, fuse_experts, quantize
from tests.e2e.test_quantized import DENSE, EXPERT, WHOLE_BLOCKS, WIDE, results
from tests.loaders.conversions import MAPPINGS, load
from tests.python.equality import emulated_kernels
from tests.python.test_mappings import config_of, sendable
from tests.python.trainer_layouts import megatron
from tests.python.updates import ManualUpdate, tensors_of

RANKS = "--expert-parallel-size=2"


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two quantised folders, each with its twin."""

    def write(family, form, **sizes):
        root = tmp_path_factory.mktemp("versions")
        source = checkpoints.write(root / "source", family, **sizes)
        return [quantize(source, root / str(seed), form, seed) for seed in (0, 1)]

    return write


def send_in_order(client, tensors):
    """update_weights would put them in its own."""
    update = ManualUpdate(client, tensors)
    while update.position < len(update.data):
        update.send_bytes(min(len(update.data) - update.position, 1 << 20))
    update.finish()


def sort(tensors, key):
    return {name: tensors[name] for name in sorted(tensors, key=key)}


@pytest.mark.parametrize(
    ("family", "form", "sizes", "flags"),
    [
        ("qwen3_moe", Format((128, 128)), WIDE, [RANKS]),
        ("glm_moe_dsa", BLOCKS, {}, []),
        ("glm_moe_dsa", BLOCKS, {}, [RANKS, "--dequantize"]),
        ("deepseek_v4", MXFP4, WHOLE_BLOCKS, [RANKS]),
    ],
)
def test_each_path_and_order_gives_a_cold_start(serve, versions, family, form, sizes, flags):
    (old, old_twin), (new, new_twin) = versions(family, form, **sizes)
    cold = {old: results(serve(old_twin)), new: results(serve(new_twin))}
    assert cold[old][0] != cold[new][0]
    client = serve(old, "--dynamic-load-weight", *flags)
    paths = [
        client.update_weights_from_disk,
        lambda folder: client.update_weights(tensors_of(folder)),
        lambda folder: client.update_weights(tensors_of(folder), transport="shared_memory"),
        lambda folder: send_in_order(client, sort(tensors_of(folder), str)),
        lambda folder: send_in_order(client, sort(tensors_of(folder), lambda n: "scale" in n)),
        lambda folder: send_in_order(client, sort(tensors_of(folder), lambda n: "scale" not in n)),
    ]
    for folder, path in zip([new, old] * 3, paths, strict=True):
        path(folder)
        assert results(client) == cold[folder]


def test_scales_may_have_a_wrappers_prefix(serve, versions):
    (old, _), (new, _) = versions("glm_moe_dsa", BLOCKS)
    wrapped = {f"module.{name}": each for name, each in tensors_of(new).items()}
    updated = serve(old, "--dynamic-load-weight").update_weights(wrapped)
    assert updated.hash == serve(new).info().weight_hash


def test_fused_experts_in_a_stream(serve, versions):
    (old, _), (new, twin) = versions("qwen3_moe", BLOCKS, **WHOLE_BLOCKS)
    client = serve(old, "--dynamic-load-weight", RANKS)
    before = results(client)
    for folder, expected, send in [
        (new, results(serve(twin)), send_in_order),
        (old, before, lockstep.Client.update_weights),
    ]:
        tensors = tensors_of(folder)
        fuse_experts(tensors)
        send(client, sort(tensors, str))
        assert results(client) == expected


def test_bf16_or_half_a_pair_is_refused_and_the_old_weights_serve_on(serve, versions):
    (old, _), (new, twin) = versions("qwen3_moe", BLOCKS)
    client = serve(old, "--enable-rl", RANKS)
    assert client.daemon.log.count("--dequantize") == 1
    before, tensors = results(client), tensors_of(new)

    def refused(message):
        return pytest.raises(lockstep.LockstepError, match=f"the weights are unchanged.*{message}")

    with refused("kept quantised.*--dequantize"):
        client.update_weights(tensors_of(twin))
    with refused("kept quantised.*--dequantize"):
        client.update_weights_from_disk(twin)
    for name in EXPERT, DENSE:
        scales = f"{name}_scale_inv"
        with refused(f"{scales}: missing"):
            client.update_weights({name: tensors[name]}, partial=True)
        with refused(f"{scales}: scales without their tensor"):
            client.update_weights({scales: tensors[scales]}, partial=True)
    assert results(client) == before

    experts = {name: tensor for name, tensor in tensors.items() if ".experts." in name}
    others = {name: tensor for name, tensor in tensors_of(twin).items() if name not in experts}
    client.update_weights(experts, partial=True)
    client.update_weights(others, partial=True)
    assert results(client) == results(serve(twin, "--enable-rl"))


def test_a_dequantised_daemon_takes_bf16(serve, versions):
    (old, _), (_, twin) = versions("qwen3_moe", BLOCKS)
    client = serve(old, "--enable-rl", "--dequantize")
    assert "--dequantize" not in client.daemon.log
    client.update_weights(tensors_of(twin))
    assert results(client) == results(serve(twin, "--enable-rl"))


@pytest.mark.parametrize(("form", "sizes"), [(MXFP4, WHOLE_BLOCKS), (CHANNELS, {}), (BLOCKS, {})])
def test_a_device_sleeps_and_takes_a_broadcast(serve, versions, form, sizes):
    sizes = checkpoints.cuda_sizes("qwen3_moe") | sizes
    (old, old_twin), (new, new_twin) = versions("qwen3_moe", form, **sizes)

    def start(folder, *flags):
        small = ["--num-kv-blocks=8", "--max-num-seqs=2", "--max-num-batched-tokens=64"]
        flags = ["--dynamic-load-weight", "--device=cuda", *small, *flags]
        return serve(folder, *flags, program="lockstepd-emulated")

    client, plain = start(old, RANKS), start(old_twin)
    client.sleep(1)
    client.wake()
    assert results(client) == results(plain)
    assert client.info().weight_hash == serve(old).info().weight_hash
    client.sleep(2)
    with emulated_kernels():
        client.update_weights(tensors_of(new), transport="nccl")
    client.wake()
    plain.update_weights_from_disk(new_twin)
    assert results(client) == results(plain)


def test_the_client_sends_scales_just_before_their_tensors():
    names = ["a.weight", "b.weight", "hc.scale", "c", "c_scale_inv", "b.scale", "a.weight_scale"]
    moved = ["a.weight_scale", "a.weight", "b.scale", "b.weight", "hc.scale", "c_scale_inv", "c"]
    assert [name for name, _ in _updates._scales_first([(name, 0) for name in names])] == moved


@pytest.mark.parametrize("when", ["auto", "updates"])
def test_a_trainer_with_its_own_layout_starts_from_a_quantised_checkpoint(serve, versions, when):
    (old, old_twin), (_, twin) = versions("qwen3_moe", BLOCKS)
    mapping = ["--aoa-config", MAPPINGS / "megatron-qwen3-moe.aoa", f"--aoa-apply={when}"]
    client = serve(old, "--enable-rl", "--dequantize", *mapping)
    assert results(client) == results(serve(old_twin, "--enable-rl"))
    client.update_weights(sendable(megatron(load(twin), config_of(twin))))
    assert results(client) == results(serve(twin, "--enable-rl"))
