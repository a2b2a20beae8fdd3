"""torch.compile moves no bit of an aligned model."""

import inspect

import pytest
import torch

from lockstep.torch import align
from tests.e2e.checkpoints import make_model, random_tokens

IDS = torch.tensor([random_tokens(9)])


def fusing(graph, _):
    """Stands for inductor, which takes a minute: what it fuses, it computes in fp32."""
    dtypes = {}

    class Unrounded(torch.fx.Interpreter):
        def run_node(self, node):
            value = super().run_node(node)
            if node.op == "output":
                return tuple(v.to(dtypes[n]) if n in dtypes else v for n, v in outputs(node, value))
            traced = node.meta.get("example_value")
            if isinstance(traced, torch.Tensor) and traced.dtype == torch.bfloat16:
                dtypes[node] = traced.dtype
                return value.float()
            return value

    def outputs(node, values):
        return zip(node.args[0], values, strict=True)

    return Unrounded(graph).run


def whole(model):
    return torch.compile(model, backend=fusing)


def in_place(model):
    model.compile(backend=fusing)
    return model


def by_layer(model):
    for layer in model.model.layers:
        layer.compile(backend=fusing)
    return model


def by_forward(model):
    model.forward = torch.compile(model.forward, backend=fusing)
    return model


@pytest.fixture(autouse=True)
def no_compiled_code():
    torch.compiler.reset()


@pytest.mark.parametrize("compile_it", [whole, in_place, by_layer, by_forward])
@pytest.mark.parametrize("family", ["granitemoe", "glm4_moe", "qwen3_next"])
def test_a_compiled_model_gives_the_eager_logits_and_gradients(family, compile_it):
    def step(run):
        model.zero_grad()
        logits = run(IDS).logits
        logits.sum().backward()
        return logits, model.model.embed_tokens.weight.grad

    model = align(make_model(family).bfloat16())
    expected = step(model)
    assert all(map(torch.equal, step(compile_it(model)), expected))


def test_what_cannot_run_eagerly_is_an_error():
    model = align(make_model("glm4_moe").bfloat16())
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda ids: model(ids).logits, backend=fusing, fullgraph=True)(IDS)
    with pytest.raises(RuntimeError, match="cannot be traced"):
        torch.jit.trace(model, IDS)
    model.model.layers[0] = torch.compile(model.model.layers[0], backend=fusing)
    with pytest.raises(TypeError, match=r"model\.layers\.0 has been replaced"):
        model(IDS)


def test_trainers_can_still_read_the_signature():
    model = align(make_model("granitemoe"))
    assert {"input_ids", "logits_to_keep"} < set(inspect.signature(model.forward).parameters)
