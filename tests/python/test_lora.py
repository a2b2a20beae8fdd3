"""An aligned PEFT model computes with the merged weights that update_weights sends."""

import copy
import subprocess
import sys

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lockstep
from lockstep.torch import _kernels, align, sequence_logprobs, update_weights, weight_hash
from lockstep.torch._served import served_tensors
from tests.e2e.checkpoints import load_in_transformers, random_tokens, write
from tests.python.equality import assert_equal_bits, emulated_kernels, load
from tests.python.lora import factors, randomize, with_lora

pytestmark = pytest.mark.filterwarnings("ignore:::peft.*")

FAMILIES = ["qwen3_moe", "granitemoe", "glm_moe_dsa", "deepseek_v4", "qwen3_next", "gpt_oss"]
FP32 = lockstep.Precision(dtype="float32")
IDS = torch.tensor([random_tokens(21, seed) for seed in (1, 2)])
ADVANTAGES = torch.arange(40).cos().view(2, 20)
SOME = {
    "target_modules": ["embed_tokens", "q_proj", "lm_head"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"o_proj": 7, "o_b_proj": 7, "down_proj": 2},
    "alpha_pattern": {"q_proj": 11, "q_b_proj": 11},
}


def logprobs(model):
    return sequence_logprobs(model, IDS)


def gradients(model, logprobs_of=logprobs):
    model.zero_grad()
    (logprobs_of(model) * ADVANTAGES).sum().backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def stock_logprobs(model):
    return model(IDS).logits[:, :-1].log_softmax(2).gather(2, IDS[:, 1:, None])[..., 0]


def assert_same(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_the_bits_stay_equal_through_training(checkpoint, serve, family):
    client = serve(checkpoint(family), "--enable-rl")
    model = align(with_lora(load(checkpoint(family)), trained=False, **PATTERNS), client)
    hashes = {initial := client.info().weight_hash}
    assert weight_hash(model) == initial
    with torch.no_grad():
        reference = logprobs(model)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(2):
        assert_equal_bits(model, client, 0.7, ["left"], (1, 20)).backward()
        optimizer.step()
        optimizer.zero_grad()
        hashes.add(served := update_weights(model, client, step).hash)
        assert served == weight_hash(model)
    assert len(hashes) == 3
    assert_equal_bits(model, client, 0.7, ["packed"], (1, 20))
    assert logprobs(model)[0].tolist() == list(client.score(IDS[0]).logprobs)

    with model.disable_adapter():
        assert torch.equal(logprobs(model), reference)
        assert weight_hash(model) == initial
    assert not torch.equal(logprobs(model), reference)


def test_an_fp32_base_is_merged_before_it_is_rounded(checkpoint, serve):
    client = serve(checkpoint("qwen3_moe"), "--dynamic-load-weight")
    model = load(checkpoint("qwen3_moe"), torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.001)
    model = align(with_lora(model), client)
    update_weights(model, client)
    assert_equal_bits(model, client, 0.7, ["left"], (9,))


@pytest.mark.parametrize("family", [*FAMILIES, "deepseek_v3"])
def test_merged_weights_and_gradients_are_pefts(checkpoint, family):
    """Ours in fp32 may be as far from PEFT's in fp64 as a few of PEFT's own errors in fp32."""

    def make(dtype):
        model = with_lora(load_in_transformers(checkpoint(family), torch.float32), **PATTERNS)
        return model.to(dtype).train()

    exact, stock, ours = make(torch.float64), make(torch.float32), align(make(torch.float32))
    wanted, near = gradients(exact, stock_logprobs), gradients(stock, stock_logprobs)
    found = gradients(ours)
    wanted = {name: each for name, each in wanted.items() if ".indexer." not in name}
    assert found.keys() == wanted.keys()
    assert len(found) > 20
    worst = max((near[name] - each).norm() / each.norm() for name, each in wanted.items())
    for name, each in wanted.items():
        assert (found[name] - each).norm() <= 4 * worst * each.norm(), name
    assert worst < 1e-4

    merged = exact.merge_and_unload().state_dict()
    for name, tensor in served_tensors(ours, FP32, "test")[1].items():
        error = (tensor.whole() - merged[name]).abs().max()
        assert error <= 2**-22 * merged[name].abs().max(), name


def test_the_merge_rounds_once_on_every_device():
    """Small integers make every fp32 operation exact, so fp64 gives the one right answer."""
    torch.manual_seed(0)
    weight = torch.randint(-255, 256, (3, 37, 141)).bfloat16()
    up, down = torch.randint(-300, 300, (3, 37, 40)), torch.randint(-9, 9, (3, 40, 141))
    product = up.double() @ down.double() / 64
    expected = (weight + product).bfloat16()
    assert not torch.equal(expected, weight + product.bfloat16())
    arguments = weight, up.float(), down.float(), 1 / 64, torch.bfloat16
    assert torch.equal(_kernels.merge_lora(*arguments), expected)
    with emulated_kernels():
        assert torch.equal(_kernels.merge_lora(*arguments), expected)


class Shapes(TorchDispatchMode):
    """Of the results of GEMMs."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if "mm" in function.__name__:
            self.seen.add(result.shape)
        return result


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_training_keeps_no_merged_weight_and_makes_no_gradient_of_its_size(checkpoint, family):
    stock = load(checkpoint(family), torch.float32)
    large = {
        each.shape
        for name, each in stock.named_parameters()
        if "_proj" in name and "bias" not in name
    }
    large.add(stock.lm_head.weight.shape)
    model = align(with_lora(stock))
    own = {each.untyped_storage().data_ptr() for each in model.parameters()}
    kept = set()

    def pack(tensor):
        if tensor.untyped_storage().data_ptr() not in own:
            kept.add(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = logprobs(model).sum()
    with Shapes() as shapes:
        loss.backward()
    assert kept
    assert shapes.seen
    assert (kept | shapes.seen) & large == set()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_moves_no_bit(checkpoint, reentrant):
    model = align(with_lora(load(checkpoint("qwen3_moe"))))
    plain = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(gradients(model), plain)


def test_switching_stacking_and_merging_adapters(checkpoint, serve):
    client = serve(checkpoint("qwen3_moe"), "--enable-rl")
    model = align(with_lora(load(checkpoint("qwen3_moe")), **SOME), client)
    model.add_adapter("other", peft.LoraConfig(r=2, **SOME))
    randomize(model, "other")
    hashes = []

    def check():
        hashes.append(update_weights(model, client).hash)
        assert logprobs(model)[0].tolist() == list(client.score(IDS[0]).logprobs)

    for active in "default", "other", ["default", "other"]:
        model.base_model.set_adapter(active)
        check()
    assert gradients(model).keys() == factors(model).keys()
    model.merge_adapter()
    check()
    with model.disable_adapter():
        check()
    assert len(set(hashes)) == 5

    hashes.clear()
    model = align(model.merge_and_unload(), client)
    check()


def test_stacked_adapters_have_pefts_gradients(checkpoint):
    def make(dtype):
        model = with_lora(load_in_transformers(checkpoint("qwen3_moe"), torch.float32), **SOME)
        model.add_adapter("other", peft.LoraConfig(r=2, **SOME))
        randomize(model, "other")
        model.base_model.set_adapter(["default", "other"])
        return model.to(dtype)

    found = gradients(align(make(torch.float32)))
    for name, each in gradients(make(torch.float64), stock_logprobs).items():
        assert (found[name] - each).norm() <= 1e-4 * each.norm(), name


def test_a_saved_adapter_loads_with_the_same_bits(checkpoint, tmp_path):
    folder = checkpoint("qwen3_moe")
    targets = {"target_modules": ["q_proj"], "modules_to_save": ["input_layernorm", "lm_head"]}
    model = align(with_lora(load(folder), **targets))
    before = logprobs(model)
    trained = gradients(model)
    assert any("lm_head.modules_to_save" in name for name in trained)
    assert not any("original_module" in name for name in trained)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path)

    loaded = align(peft.PeftModel.from_pretrained(load(folder), tmp_path))
    assert weight_hash(loaded) == weight_hash(model)
    assert torch.equal(logprobs(loaded), logprobs(model))
    assert torch.equal(logprobs(copy.deepcopy(model)), logprobs(model))
    assert not torch.equal(logprobs(model), before)
    with model.disable_adapter():
        assert torch.equal(logprobs(model), logprobs(align(load(folder))))


Q = {"target_modules": ["q_proj"]}
REFUSED = {
    "lora_dropout is 0.1": peft.LoraConfig(**Q, lora_dropout=0.1),
    "is a DoraLinearVariant": peft.LoraConfig(**Q, use_dora=True),
    "set lora_bias=False": peft.LoraConfig(**Q, lora_bias=True),
    "is a peft.*TrainableTokens": peft.LoraConfig(**Q, trainable_token_indices=[1]),
    "self_attn, which has modules inside": peft.LoraConfig(
        target_parameters=["experts.down_proj"], target_modules=[], modules_to_save=["self_attn"]
    ),
    "gate.weight, which must stay fp32": peft.LoraConfig(**Q, modules_to_save=["mlp.gate"]),
    "has a IA3Config": peft.IA3Config(**Q, feedforward_modules=[]),
    "has a PromptTuningConfig": peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_no_merged_weight_can_match_is_refused(checkpoint, message):
    model = peft.get_peft_model(load(checkpoint("qwen3_moe")), REFUSED[message])
    with pytest.raises((TypeError, ValueError), match=message):
        align(model)


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        Q | {"modules_to_save": ["lm_head"]},
    ],
)
def test_tied_tensors_stay_tied(tmp_path, targets):
    model = load(write(tmp_path, "qwen3_moe", tie_word_embeddings=True))
    model = peft.get_peft_model(model, peft.LoraConfig(**targets))
    for function in align, weight_hash:
        with pytest.raises(ValueError, match="an adapter would make two"):
            function(model)


def test_changes_after_align_are_refused(checkpoint):
    def make(dtype=torch.bfloat16):
        return align(with_lora(load(checkpoint("llama"), dtype), **Q), dtype="bfloat16")

    model = make().eval()
    expected = logprobs(model)
    with pytest.raises(ValueError, match="adapter_names"):
        model(IDS, adapter_names=["default", "__base__"])
    assert torch.equal(logprobs(model), expected)

    model.add_adapter("dora", peft.LoraConfig(**Q, use_dora=True))
    with pytest.raises(ValueError, match="DoraLinearVariant"):
        logprobs(model)
    with pytest.raises(TypeError, match=r"an adapter of .*q_proj.weight has been downcast"):
        logprobs(make().bfloat16())
    model = make(torch.float32)
    model.model.model.layers[0].self_attn.q_proj.base_layer.bfloat16()
    with pytest.raises(TypeError, match=r"^model.layers.0.self_attn.q_proj.weight has been down"):
        logprobs(model)
    with pytest.raises(TypeError, match="q_proj has been replaced since align"):
        logprobs(with_lora(align(load(checkpoint("llama"))), **Q))


def test_peft_is_not_imported_for_a_model_without_it():
    code = "import sys, lockstep.torch; sys.exit('peft' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
