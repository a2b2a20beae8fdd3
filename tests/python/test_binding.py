"""align finds a model's parts by its tensors, and runs nothing of transformers' own."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lockstep.torch import align, weight_hash
from tests.e2e.checkpoints import make_model, random_tokens
from tests.families import FAMILIES

IDS = torch.tensor([random_tokens(21)])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_classes_and_their_forward_methods_do_not_matter(family):
    def forward(self):
        raise AssertionError("the stock method ran")

    model = make_model(family)
    for module in model.modules():
        if type(module).__module__.startswith("transformers."):
            module.__class__ = type("Renamed", (type(module),), {"forward": forward})
    assert torch.equal(align(model)(IDS).logits, align(make_model(family))(IDS).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_module_with_a_parameter_is_called_once(family):
    model, called = align(make_model(family)), []
    for name, module in model.named_modules():
        module.register_forward_hook(lambda *_, name=name: called.append(name))
    model(IDS)
    expected = [
        name
        for name, module in model.named_modules()
        if list(module.parameters()) and not name.endswith(("layers", "kv_b_proj"))
    ]
    assert sorted(called) == sorted(expected)


def test_a_checkpoint_wrapper_that_is_added_after_align_runs():
    model, calls = align(make_model("llama")), []
    model.model.layers[1].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    model(IDS).logits.sum().backward()
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("name", "module", "message"),
    [
        ("model.norm", nn.LayerNorm(78, bias=False), "a plain RMSNorm there"),
        ("model.layers.0.mlp.up_proj", nn.Embedding(53, 78), "a plain Linear there"),
        (
            "model.layers.0.mlp.up_proj",
            nn.Sequential(nn.Linear(78, 53)),
            "a plain Linear there",
        ),
        ("model.layers.0.extra", nn.Linear(2, 3), r"extra\.weight is \[3, 2\] in the model"),
    ],
)
def test_a_model_that_cannot_be_bound_is_an_error(name, module, message):
    model = make_model("llama")
    model.set_submodule(name, module)
    with pytest.raises((TypeError, ValueError), match=message):
        align(model)


def test_a_hook_that_changes_the_activations_type_is_an_error():
    model = align(make_model("llama").bfloat16())
    model.model.layers[1].register_forward_hook(lambda _, __, out: out.float())
    with pytest.raises(TypeError, match=r"layers\.1 gave torch\.float32"):
        model(IDS)


def test_a_head_may_be_added_beside_the_decoder():
    model = align(make_model("llama"))
    expected = model(IDS).logits
    model.value_head = nn.Linear(78, 1)
    assert torch.equal(model(IDS).logits, expected)
    assert weight_hash(model) == weight_hash(make_model("llama"))


def test_a_copy_of_one_module_leaves_the_model_behind():
    model, memo = align(make_model("llama")), {}
    norm = copy.deepcopy(model.model.norm, memo)
    assert id(model.lm_head.weight) not in memo
    with pytest.raises(TypeError, match="copied out of an aligned model"):
        norm(torch.ones(1, 78))
    assert torch.equal(copy.deepcopy(model.model)(IDS)[0], model.model(IDS)[0])


def test_a_head_that_comes_untied_is_an_error():
    model = align(make_model("granitemoe"))
    model.lm_head.weight = nn.Parameter(2 * model.lm_head.weight.detach())
    for use in (lambda: model(IDS), lambda: weight_hash(model)):
        with pytest.raises(ValueError, match="tie_weights"):
            use()


def test_an_moe_block_can_be_called_alone():
    model, seen = align(make_model("glm4_moe")), []
    block = model.model.layers[1].mlp
    with block.register_forward_hook(lambda _, args, out: seen.extend([args[0], out])):
        model(IDS)
    assert torch.equal(block(seen[0]), seen[1])


def test_the_layers_import_no_transformers():
    code = "import sys, lockstep.torch.layers; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
