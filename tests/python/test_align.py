"""What align keeps, and what it refuses."""

import copy
import dataclasses
import operator
import pickle
import shutil

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lockstep.torch import align, token_logprobs, weight_hash
from tests.e2e.checkpoints import edit_tensors, load_in_transformers, make_model, random_tokens
from tests.families import FAMILIES, SHARED_KEY_FAMILIES
from tests.python.equality import assert_equal_bits, load

IDS = torch.tensor([random_tokens(9)])


@pytest.mark.parametrize("family", FAMILIES)
def test_names_parameters_and_outputs_stay(checkpoint, family):
    model = load_in_transformers(checkpoint(family), torch.float32)
    parameters, names = dict(model.named_parameters()), list(model.state_dict())
    options = {"labels": IDS, "output_hidden_states": True}
    before = model(IDS, **options)
    assert align(model) is model
    assert list(model.state_dict()) == names
    assert all(parameters[name] is each for name, each in model.named_parameters())
    after = model(IDS, **options)
    for field in ("loss", "logits", "hidden_states"):
        torch.testing.assert_close(after[field], before[field], atol=1e-4, rtol=1e-4)
    assert torch.equal(model(IDS, logits_to_keep=2, return_dict=False)[0], after.logits[:, -2:])


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v4"])
def test_a_copy_is_aligned_and_has_its_own_weights(checkpoint, serve, family):
    client = serve(checkpoint(family), "--enable-rl")
    model = align(load(checkpoint(family)), client)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for parameter in model.parameters():
        parameter.data.zero_()
    for each in copies:
        assert_equal_bits(each, client)


def test_aligning_again_changes_the_precision(checkpoint, client):
    model = align(load(checkpoint("qwen3_moe")), rope_fp32=False, moe_gate_fp32=False)
    assert_equal_bits(align(model, client), client)


@pytest.fixture
def fp32_gates(checkpoint, tmp_path):
    def perturb(tensors):
        for name in tensors:
            if ".mlp.gate." in name:
                tensors[name] = tensors[name].float() * 1.001

    return edit_tensors(checkpoint("glm4_moe"), tmp_path / "model", perturb)


def test_a_downcast_gate_is_read_again(fp32_gates, serve):
    client = serve(fp32_gates, "--enable-rl")
    model = load(fp32_gates).bfloat16()  # This downcasts the correction bias too.
    gate = model.model.layers[1].mlp.gate.weight
    align(model, client)
    assert model.model.layers[1].mlp.gate.weight is gate
    assert not torch.equal(gate, gate.bfloat16().float())
    assert_equal_bits(model, client)


@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float32])
def test_a_rounded_gate_that_cannot_be_read_again_is_an_error(fp32_gates, serve, tmp_path, cast):
    model = load(fp32_gates).to(cast)
    moved = shutil.move(fp32_gates, tmp_path / "moved")
    client = serve(moved, "--enable-rl")
    for server in (client, None):
        with pytest.raises(ValueError, match=r"mlp\.gate\.weight .* checkpoint=FOLDER"):
            align(model, server)
    assert_equal_bits(align(model, client, checkpoint=moved), client)


def test_a_gate_that_was_rounded_and_then_upcast_is_read_again(fp32_gates, serve):
    client = serve(fp32_gates, "--enable-rl")
    for model in (load(fp32_gates).float(), load(fp32_gates, torch.float32).bfloat16().float()):
        assert_equal_bits(align(model, client), client)


def test_a_gate_that_was_loaded_in_fp16_is_read_again(fp32_gates):
    model, exact = align(load(fp32_gates, torch.float16).float()), load(fp32_gates, torch.float32)
    name = "model.layers.1.mlp.gate.weight"
    assert torch.equal(model.get_parameter(name), exact.get_parameter(name))


def test_resuming_from_a_state_dict_keeps_a_trained_gate_or_raises(checkpoint, fp32_gates, serve):
    client = serve(fp32_gates, "--enable-rl")
    state = align(load(fp32_gates)).state_dict()
    state["model.layers.1.mlp.gate.weight"] *= 1.1
    client.update_weights(state)

    loaded = load(checkpoint("glm4_moe"))
    for model in (loaded, copy.deepcopy(loaded), make_model("glm4_moe").bfloat16()):
        model.load_state_dict(state)
        with pytest.raises(ValueError, match="call align before load_state_dict"):
            align(model if model is not loaded else model.float(), client)
    model = align(load(checkpoint("glm4_moe")), client)
    model.load_state_dict(state)
    assert_equal_bits(align(model, client), client)


def test_a_gate_that_the_daemon_has_as_it_stands_is_only_upcast(fp32_gates, serve):
    client = serve(fp32_gates, "--enable-rl")
    model = load(fp32_gates)
    gate = model.model.layers[1].mlp.gate.weight
    gate.data.fill_(0.5)
    client.update_weights(model.state_dict())
    assert_equal_bits(align(model, client), client)
    assert (gate == 0.5).all()


def test_a_cast_after_align_is_noticed(checkpoint):
    with pytest.raises(TypeError, match="downcast from fp32"):
        align(load(checkpoint("qwen3_moe"))).bfloat16()(IDS)


@pytest.mark.parametrize(
    ("family", "hub_names"),
    [("deepseek_v4", True), ("deepseek_v4", False), ("qwen3_next", True), ("gpt_oss", True)],
)
def test_all_that_the_daemon_keeps_in_fp32_is_read_again(serve, tmp_path, family, hub_names):
    original = make_model(family)
    for tensor in original.state_dict().values():
        if tensor.is_floating_point():
            tensor *= 1.001  # bf16 holds none of them now.
    original.save_pretrained(tmp_path, save_original_format=hub_names)
    client = serve(tmp_path, "--enable-rl", f"--high-precision-norm={FAMILIES[family].has_qk_norm}")
    for model in (load(tmp_path), load(tmp_path).bfloat16(), load(tmp_path, torch.float32)):
        assert_equal_bits(align(model, client), client)
        assert weight_hash(model) == client.info().weight_hash


@pytest.mark.parametrize(
    "name",
    [
        "hc_head.hc_base",
        "layers.0.ffn_hc.fn",
        "layers.0.self_attn.sinks",
        "layers.2.self_attn.compressor.position_bias",
        "layers.1.self_attn.compressor.indexer.position_bias",
    ],
)
def test_any_of_those_that_is_downcast_or_cut_after_align_is_noticed(name):
    model = align(make_model("deepseek_v4"))
    parameter = model.model.get_parameter(name)
    whole = parameter.data
    parameter.data = whole.bfloat16()
    with pytest.raises(TypeError, match="downcast from fp32"):
        model(IDS)
    parameter.data = whole[..., 1:]
    with pytest.raises(ValueError, match="shape"):
        model(IDS)


@pytest.mark.parametrize("name", ["A_log", "dt_bias", "norm.weight"])
def test_so_is_one_of_gated_delta_net(name):
    model = align(make_model("qwen3_5"), dtype=torch.bfloat16)
    parameter = model.model.layers[0].linear_attn.get_parameter(name)
    parameter.data = parameter.data.bfloat16()
    with pytest.raises(TypeError, match=f"{name} has been downcast from fp32"):
        model(IDS)


def test_routing_by_token_needs_the_tokens_and_a_sound_table():
    model = align(make_model("deepseek_v4"))
    with pytest.raises(ValueError, match="give input_ids"):
        model(inputs_embeds=model.get_input_embeddings()(IDS))
    for row in ([0, 1, 11], [0, 1, -1], [4, 1, 4]):
        model.model.layers[0].mlp.gate.tid2eid[IDS[0, 3]] = torch.tensor(row)
        with pytest.raises(ValueError, match="distinct experts from 0 to 10"):
            model(IDS)


def test_a_layer_norm_is_known_in_an_indexer_alone():
    model = align(make_model("glm_moe_dsa"))
    model.model.norm = torch.nn.LayerNorm(78)
    with pytest.raises(TypeError, match=r"model\.norm is a .*LayerNorm"):
        align(model)


def test_an_unknown_module_is_an_error_and_nothing_changes():
    class Adapter(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = make_model("llama")
    model.model.layers[2].self_attn.q_proj.__class__ = Adapter
    with pytest.raises(TypeError, match=r"model.layers.2.self_attn.q_proj is a .*Adapter"):
        align(model)
    assert not any("forward" in vars(module) for module in model.modules())

    model = make_model("llama")
    model.model.norm.forward = lambda x: x
    with pytest.raises(TypeError, match=r"forward of model\.norm has been replaced"):
        align(model)
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
    with pytest.raises(TypeError, match="GPT2LMHeadModel"):
        align(transformers.GPT2LMHeadModel(config))


def test_what_the_daemon_would_refuse_is_refused():
    with pytest.raises(ValueError, match="rope_type"):
        align(make_model("llama", rope_parameters={"rope_type": "linear", "factor": 2.0}))
    with pytest.raises(ValueError, match="no q/k RMSNorm"):
        align(make_model("llama"), high_precision_norm=True)


@pytest.mark.parametrize(
    ("server", "options", "message"),
    [
        ({"arithmetic": "hopper"}, {}, "arithmetic is hopper, and that of cpu is fma"),
        ({"numerics_version": 0}, {}, "numerics_version"),
        ({"numerics": ""}, {}, "reports no numerics; upgrade the daemon"),
        ({"model_type": "llama"}, {}, "model_type"),
        ({}, {"rope_fp32": False}, "rope_fp32 is false in the trainer and true on the server"),
    ],
)
def test_a_server_that_cannot_agree_is_an_error(checkpoint, client, server, options, message):
    info = dataclasses.replace(client.info(), **server)
    with pytest.raises((ValueError, RuntimeError), match=message):
        align(load(checkpoint("qwen3_moe")), info, **options)(IDS)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: model.generate(IDS, max_new_tokens=2), "no KV cache"),
        (lambda model: model(IDS, torch.ones(1, 1, 9, 9)), "attention_mask"),
        (lambda model: model(IDS, position_ids=2 * torch.arange(9)[None]), "skip ahead"),
        (lambda model: model.half()(IDS), "float16"),
    ],
)
def test_a_call_that_cannot_be_exact_is_an_error(use, message):
    with pytest.raises((ValueError, TypeError), match=message):
        use(align(make_model("llama")))


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "gpt_oss", *SHARED_KEY_FAMILIES])
def test_rows_of_nothing_but_padding_are_harmless(family):
    model = align(make_model(family))
    for mask in (torch.tensor([[1], [0]]).expand(2, 9), torch.zeros(2, 9)):
        model(IDS.expand(2, 9), mask).logits.sum().backward()
    assert all(
        parameter.grad.isfinite().all()
        for parameter in model.parameters()
        if parameter.requires_grad
    )


@pytest.mark.parametrize("shape", [(), (4,), (2, 3), (2, 0), (2, 1, 3)])
def test_token_logprobs_stands_in_for_log_softmax_and_gather(shape):
    logits = torch.randn(50, *shape).movedim(0, -1)  # It is not contiguous.
    ids = torch.randint(50, shape)
    expected = (logits / 0.5).log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    torch.testing.assert_close(token_logprobs(logits, ids, 0.5), expected)


def test_token_logprobs_refuses_what_it_cannot_index():
    logits = torch.zeros(2, 5)
    with pytest.raises(IndexError, match="-1;"):
        token_logprobs(logits, torch.tensor([1, -1]))
    with pytest.raises(ValueError, match="shape"):
        token_logprobs(logits, torch.tensor([1]))


def test_a_module_that_is_replaced_after_align_is_noticed(checkpoint, client):
    model = align(load(checkpoint("qwen3_moe")))
    model.resize_token_embeddings(320, mean_resizing=False)
    model.resize_token_embeddings(301)
    with pytest.raises(TypeError, match="lm_head has been replaced"):
        model(IDS)
    align(model)
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    assert_equal_bits(model, client).backward()


@pytest.mark.parametrize("name", ["model.layers.2", "model.layers.2.mlp"])
def test_a_kernel_patch_after_align_is_noticed(name):
    model = align(make_model("glm4_moe"))
    model.get_submodule(name).forward = lambda x, **_: x
    with pytest.raises(TypeError, match=f"{name} has been replaced"):
        model(IDS)


@pytest.mark.parametrize("entry", ["__call__", "forward", "model", "model.forward"])
@pytest.mark.parametrize("name", ["model.layers.1.self_attn.q_proj", "lm_head"])
def test_a_stock_module_is_noticed_however_the_model_is_called(entry, name):
    model = align(make_model("llama"))
    model.set_submodule(name, make_model("llama").get_submodule(name))
    with pytest.raises(TypeError, match=f"{name} has been replaced"):
        operator.attrgetter(entry)(model)(IDS)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model.config.update({"num_hidden_layers": 1}), "num_hidden_layers is 1"),
        (lambda model: model.config.update({"rms_norm_eps": 0.5}), "0.5 now and 1e-06 at align"),
        (lambda model: model.model.layers.pop(1), r"layers\.1 has been replaced"),
        (
            lambda model: setattr(model.lm_head, "bias", torch.nn.Parameter(torch.ones(301))),
            r"lm_head\.bias has been replaced",
        ),
        (
            lambda model: setattr(model.model.layers[1], "residual_multiplier", 0.5),
            r"layers\.1\.residual_multiplier is 0\.5 in the model and 0\.62",
        ),
    ],
)
def test_a_setting_that_is_edited_after_align_is_noticed(edit, message):
    model = align(make_model("granitemoe"))
    edit(model)
    with pytest.raises((ValueError, TypeError), match=message):
        model(IDS)


@pytest.mark.parametrize("family", ["llama", "deepseek_v4"])
def test_another_default_device_and_no_kept_logits_are_harmless(family):
    model = align(make_model(family))
    expected = model(IDS).logits
    with torch.device("meta"):
        assert torch.equal(model(IDS).logits, expected)
    model(IDS, logits_to_keep=torch.arange(0)).logits.sum().backward()
    assert not model.lm_head.weight.grad.any()
