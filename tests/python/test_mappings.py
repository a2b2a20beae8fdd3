"""--aoa-config, at load and in updates."""

import json
import pickle
import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch

import lockstep
from tests.bench import memory
from tests.e2e import checkpoints
from tests.e2e.checkpoints import bits, random_tokens
from tests.loaders.conversions import MAPPINGS, assert_same, converted, load, save, write_config
from tests.python.trainer_layouts import megatron, paddle

LAYOUTS = {
    "paddleformers": [paddle],
    "paddlefleet": [partial(paddle, fleet=True, grouped=True), partial(paddle, fleet=True)],
    "megatron": [megatron, partial(megatron, transformer_engine=False)],
}
LAYER = "model.layers.$LAYER_ID"
EMBEDDING = "model.embed_tokens.weight"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def with_tensors(original, folder, tensors):
    shutil.copy(original / "config.json", save(folder, tensors))
    return folder


def sendable(tensors):
    copies = {name: torch.from_numpy(array.copy()) for name, array in tensors.items()}
    return {n: t.view(torch.bfloat16) if t.dtype == torch.uint16 else t for n, t in copies.items()}


def served(client):
    return client.info().weight_hash, bits(client.score(random_tokens(12)).logprobs)


def blank(client, tensors):
    """Leaves weights that the next update must replace."""
    zeros = {name: np.zeros_like(array) for name, array in tensors.items()}
    return client.update_weights(sendable(zeros))


@pytest.mark.parametrize("trainer", LAYOUTS)
@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
def test_a_trainers_layout_serves_the_bits_of_its_hugging_face_form(
    serve, checkpoint, tmp_path, family, trainer
):
    original = checkpoint(family)
    tensors = load(original)
    expected = served(serve(original, "--enable-rl"))
    mapping = MAPPINGS / f"{trainer}-{family.replace('_', '-')}.aoa"
    forms = [layout(tensors, config_of(original)) for layout in LAYOUTS[trainer]]
    folders = [with_tensors(original, tmp_path / str(i), form) for i, form in enumerate(forms)]
    client = serve(folders[0], "--enable-rl", "--aoa-config", mapping)
    assert served(client) == expected

    for form, folder in zip(forms, folders, strict=True):
        shuffled = {name: form[name] for name in np.random.default_rng(0).permutation(list(form))}
        for update in (
            partial(client.update_weights_from_disk, folder),
            partial(client.update_weights, sendable(shuffled)),
            partial(client.update_weights, sendable(form), transport="shared_memory"),
            partial(client.update_weights_from_disk, original),
        ):
            blank(client, form)
            assert client.info().weight_hash != expected[0]
            update()
            assert served(client) == expected
        assert_same(load(converted(converted(folder, mapping), mapping, "--reverse")), form)


def test_ranks_shares_are_undone_by_the_degree(serve, tmp_path):
    original = checkpoints.write(tmp_path / "original", "glm4_moe", intermediate_size=54)
    form = megatron(load(original), config_of(original), degree=2)
    flags = ("--aoa-config", MAPPINGS / "megatron-glm4-moe.aoa", "--aoa-tp-degree=2")
    client = serve(with_tensors(original, tmp_path / "ranks", form), *flags)
    assert served(client) == served(serve(original))


def test_a_converted_checkpoint_is_refused_under_another_degree(serve, checkpoint, tmp_path):
    original = shutil.copytree(checkpoint("qwen3_moe"), tmp_path / "original")
    parts = ", ".join(f"{LAYER}.self_attn.{x}_proj.weight" for x in "kv")
    config = write_config(tmp_path, [f"{parts} -> {LAYER}.kv, fused_ffn"], aoa_config_reverse=True)
    fused = converted(original, config, "--reverse", "--aoa-tp-degree=2")
    flags = ("--enable-rl", "--aoa-config", config)
    problem = "--aoa-tp-degree is 1, but the checkpoint was converted with 2"
    with pytest.raises(RuntimeError, match=problem):
        serve(fused, *flags)
    client = serve(original, *flags)
    with pytest.raises(lockstep.InvalidRequestError, match=f"unchanged.*{problem}"):
        client.update_weights_from_disk(fused)
    assert served(serve(fused, *flags, "--aoa-tp-degree=2")) == served(client)


def test_an_update_that_fits_neither_layout_gets_the_errors_of_both(serve, checkpoint):
    original = checkpoint("qwen3_moe")
    tensors = load(original)
    del tensors["model.norm.weight"]
    client = serve(
        original, "--enable-rl", "--aoa-config", MAPPINGS / "paddleformers-qwen3-moe.aoa"
    )
    both = r"Mapped: .*the mapping gives.*As they are: model\.norm\.weight: missing"
    with pytest.raises(lockstep.InvalidRequestError, match=both):
        client.update_weights(sendable(tensors))


def test_the_log_names_the_statements_that_match_nothing(serve, checkpoint, tmp_path):
    config = write_config(tmp_path, ["a.$LAYER_ID -> _", f"{EMBEDDING} -> {EMBEDDING}", "b.* -> _"])
    client = serve(checkpoint("qwen3_moe"), "--aoa-config", config, "--aoa-apply=always")
    assert "no tensor matches aoa_statements[0], aoa_statements[2]" in client.daemon.log


def test_statements_towards_the_trainer_are_inverted_from_the_models_sizes(
    serve, checkpoint, tmp_path
):
    original = checkpoint("granitemoe")
    tensors = load(original)
    tensors["head"] = tensors[EMBEDDING]
    for layer in range(3):
        prefix = f"model.layers.{layer}"
        parts = [tensors.pop(f"{prefix}.self_attn.{x}_proj.weight") for x in "qkv"]
        tensors[f"{prefix}.qkv"] = np.vstack(parts).T
    tensors["norm.0"], tensors["norm.1"] = np.split(tensors.pop("model.norm.weight"), 2)
    inputs = ", ".join(f"{LAYER}.self_attn.{x}_proj.weight^T" for x in "qkv")
    statements = [f"{inputs} -> {LAYER}.qkv, axis=1", f"{EMBEDDING} -> head"]
    statements.append("model.norm.weight -> norm.*, axis=0")
    config = write_config(tmp_path, statements, aoa_config_reverse=True)
    folder = with_tensors(original, tmp_path / "fused", tensors)
    client = serve(folder, "--enable-rl", "--aoa-config", config)
    expected = served(serve(original, "--enable-rl"))
    assert served(client) == expected
    for whole in (tensors, load(original)):
        blank(client, tensors)
        client.update_weights(sendable(whole))
        assert served(client) == expected

    untied = tensors | {"head": tensors["head"][::-1]}
    with pytest.raises(lockstep.InvalidRequestError, match=r"weights are unchanged.*differ"):
        client.update_weights_from_disk(save(tmp_path / "untied", untied))
    with pytest.raises(lockstep.InvalidRequestError, match=r"nothing is served.*differ"):
        client.update_weights(sendable(untied))


def test_a_partial_update_takes_whole_statements_and_errors_change_nothing(
    serve, checkpoint, client, tmp_path
):
    original = checkpoint("qwen3_moe")
    tensors = load(original)
    config = write_config(
        tmp_path,
        [
            f"top.$LAYER_ID, bottom.$LAYER_ID -> {LAYER}.self_attn.q_proj.weight, axis=0",
            "norm -> model.norm.weight",
        ],
    )
    mapped = serve(original, "--enable-rl", "--aoa-config", config)
    top, bottom = np.split(tensors["model.layers.1.self_attn.q_proj.weight"], [5])
    for parts, problem in (
        ({"bottom.1": bottom}, 'column 1: there is no tensor "top.1", though other inputs'),
        ({"top.1": top, "bottom.1": top}, "gives [10, 78], but the model has [132, 78]"),
        ({"top.1": top, "bottom.1": bottom, "stray": top}, "stray: the model of config.json"),
    ):
        with pytest.raises(lockstep.InvalidRequestError, match="unchanged.*" + re.escape(problem)):
            mapped.update_weights(sendable(parts), partial=True)
    assert served(mapped) == served(client)
    mapped.update_weights(sendable({"top.1": top * 0, "bottom.1": bottom}), partial=True)
    assert served(mapped) != served(client)
    mapped.update_weights(sendable({"bottom.1": bottom, "top.1": top}), partial=True)
    assert served(mapped) == served(client)


def test_a_square_tensor_that_fits_both_layouts_is_never_guessed(serve, checkpoint, tmp_path):
    original = checkpoint("granitemoe")
    tensors = load(original)
    turned = {n: t.T if n.endswith("o_proj.weight") else t for n, t in tensors.items()}
    name = f"{LAYER}.self_attn.o_proj.weight"
    flags = ("--enable-rl", "--aoa-config", write_config(tmp_path, [f"{name}^T -> {name}"]))
    with pytest.raises(RuntimeError, match=r"--aoa-apply always or updates.*o_proj"):
        serve(original, *flags)
    expected = served(serve(original, "--enable-rl"))
    folder = with_tensors(original, tmp_path / "turned", turned)
    assert served(serve(folder, *flags, "--aoa-apply=always")) == expected
    client = serve(original, *flags, "--aoa-apply=updates")
    assert served(client) == expected
    blank(client, turned)
    client.update_weights(sendable(turned))
    assert served(client) == expected


def test_a_stream_is_held_only_as_long_as_it_must_be(serve, checkpoint, tmp_path, sanitized):
    rows = 1 << 20
    folder = checkpoints.edit_config(
        checkpoint("granitemoe"), tmp_path / "big", vocab_size=rows * 2
    )
    statements = [f"top, bottom -> {EMBEDDING}, axis=0", f"{EMBEDDING} -> lm_head.weight"]
    flags = ("--enable-rl", "--load-format=dummy", "--num-kv-blocks=8", "--max-num-seqs=1")
    client = serve(folder, *flags, "--aoa-config", write_config(tmp_path, statements))

    def peak():
        return memory.resident(client.daemon.process.pid, "VmHWM")

    def cut(*sizes):
        return {name: np.zeros((size, 84), np.float32) for name, size in sizes}

    late = cut(("bottom", 2 * rows - 1), ("top", 1))
    advice = r'unchanged.*672 MiB.*limit of 400: "bottom" waits for "top"'
    with pytest.raises(lockstep.InvalidRequestError, match=advice):
        client.update_weights(late, partial=True)
    before, old = peak(), client.info().weight_hash
    client.update_weights(dict(reversed(late.items())), partial=True)
    assert client.info().weight_hash != old
    assert sanitized or peak() - before < 200 << 20


def test_pickles_are_refused_at_load_and_in_updates(serve, client, tmp_path):
    (tmp_path / "0_0.distcp").write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(RuntimeError, match=r"0_0\.distcp.*export safetensors"):
        serve(tmp_path)
    with pytest.raises(lockstep.InvalidRequestError, match=r"0_0\.distcp.*export safetensors"):
        client.update_weights_from_disk(tmp_path)
