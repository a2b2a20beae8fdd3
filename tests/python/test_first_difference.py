"""first_difference finds nothing in a sound model, and names a fault of one bit."""

import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as distributed

import lockstep
from lockstep.torch import (
    _difference,
    align,
    first_difference,
    fully_shard,
    sequence_logprobs,
    update_weights,
)
from lockstep.torch.layers import gqa, head
from tests.e2e.checkpoints import bits, edit_config, random_tokens, write
from tests.families import FAMILIES, QK_NORM_FAMILIES
from tests.golden.models import VOCAB
from tests.harness.daemon import Daemon
from tests.python.equality import emulated_kernels, load
from tests.python.lora import with_lora

TOKENS = random_tokens(45)
AT = 23  # It ends a run of 4 tokens, and every indexer selects there.


@pytest.fixture(scope="module")
def pair(checkpoint):
    """Gives an aligned model of a family and its daemon's client. The daemon must not change."""
    daemons = {}

    def make(family):
        if family not in daemons:
            daemons[family] = Daemon(checkpoint(family), "--enable-rl")
        client = lockstep.Client(daemons[family].address, timeout=600)
        client.daemon = daemons[family]
        return align(load(checkpoint(family)), client), client

    yield make
    for daemon in daemons.values():
        daemon.__exit__()


def flip(tensor, row, column=0, bit=0):
    """Of the values of one token, in a tensor that may have a batch dimension."""
    integers = tensor.detach().view(
        {2: torch.int16, 4: torch.int32}.get(tensor.itemsize, torch.long)
    )
    (integers[0] if len(tensor) == 1 else integers)[row].view(-1)[column] ^= 1 << bit


def plant(model, path, row=AT, column=0, result=0):
    def hook(module, inputs, output):
        flip(output[result] if isinstance(output, tuple) else output, row, column)

    return model.get_submodule(path).register_forward_hook(hook)


def place(difference):
    return difference and (difference.layer, difference.name, difference.position)


def assert_no_difference(model, client, tokens):
    """Both sides must have every name, since a value that only one has is passed over."""
    with mock.patch.object(_difference, "_compare", wraps=_difference._compare) as compare:
        assert first_difference(model, client, tokens) is None
    own, expected = compare.call_args.args
    assert own.keys() == expected.keys()


@pytest.mark.parametrize("precision", ["rl", "plain", "all fp32 switches", "float32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_sound_model_has_no_difference(checkpoint, serve, family, precision):
    norm = ["--high-precision-norm"] if family in QK_NORM_FAMILIES else []
    flags = {
        "rl": ["--enable-rl"],
        "plain": ["--enable-rl=false", "--moe-gate-fp32=false"],
        "all fp32 switches": ["--enable-rl", "--lm-head-fp32", *norm],
        "float32": ["--dtype=float32"],
    }[precision]
    client = serve(checkpoint(family), *flags, "--max-num-batched-tokens=13")
    model = align(load(checkpoint(family)), client)
    for length in 45, 1:
        assert_no_difference(model, client, TOKENS[:length])


@pytest.mark.parametrize(
    "flags", [["--enable-rl"], ["--enable-rl=false", "--lm-head-fp32"]], ids=str
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_sound_model_has_no_difference_on_cuda(checkpoint, serve, family, flags):
    folder = checkpoint(family, cuda_sizes=True)
    options = "--device=cuda", "--num-kv-blocks=64", "--max-num-batched-tokens=13"
    client = serve(folder, *flags, *options, program="lockstepd-emulated")
    with emulated_kernels():
        assert_no_difference(align(load(folder), client), client, TOKENS[:20])


# A hook on that module of layer 1 flips the lowest bit of one element. RoPE passes that one by.
IN_A_LAYER = [
    ("glm4_moe", "input_layernorm", {}, "attn.norm"),
    ("glm4_moe", "self_attn.q_norm", {"column": -1}, "attn.q"),
    ("glm4_moe", "self_attn.k_norm", {"column": -1}, "attn.k"),
    ("glm4_moe", "self_attn.v_proj", {}, "attn.v"),
    ("glm4_moe", "self_attn.o_proj", {}, "attn.out"),
    ("glm4_moe", "post_attention_layernorm", {}, "mlp.norm"),
    ("glm4_moe", "mlp.gate", {}, "mlp.router.logits"),
    ("glm4_moe", "mlp.gate", {"result": 1}, "mlp.router.weights"),
    ("glm4_moe", "mlp.experts", {}, "mlp.experts.out"),
    ("glm4_moe", "mlp.shared_experts.down_proj", {}, "mlp.shared_experts.out"),
    ("glm4_moe", "mlp", {}, "mlp.out"),
    ("glm4_moe", "", {}, "mlp.residual"),
    ("llama", "mlp.down_proj", {}, "mlp.out"),
    ("deepseek_v32", "self_attn.q_a_layernorm", {}, "attn.q_latent"),
    ("deepseek_v32", "self_attn.kv_a_layernorm", {}, "attn.kv"),
    ("deepseek_v32", "self_attn.indexer.k_norm", {"column": -1}, "attn.indexer.k"),
    ("deepseek_v32", "self_attn.indexer.wq_b", {"column": -1}, "attn.indexer.q"),
    ("deepseek_v32", "self_attn.indexer.weights_proj", {}, "attn.indexer.weights"),
    ("deepseek_v32", "self_attn.indexer", {}, "attn.indexer.selection"),
    ("deepseek_v32", "self_attn", {}, "attn.out"),
    ("deepseek_v4", "attn_hc", {}, "attn.hc.out"),
    ("deepseek_v4", "ffn_hc", {"result": 1}, "mlp.hc.coefficients"),
    ("deepseek_v4", "self_attn.q_a_norm", {}, "attn.q_latent"),
    ("deepseek_v4", "self_attn.kv_norm", {}, "attn.kv"),
    ("deepseek_v4", "self_attn.compressor.kv_norm", {"row": AT // 4}, "attn.compressed_kv"),
    ("deepseek_v4", "self_attn.compressor.indexer.kv_norm", {"row": AT // 4}, "attn.indexer.k"),
    ("deepseek_v4", "self_attn.compressor.indexer", {}, "attn.indexer.selection"),
]


@pytest.mark.parametrize(("family", "module", "where", "name"), IN_A_LAYER)
def test_one_bit_in_a_layer_is_named(pair, family, module, where, name):
    model, client = pair(family)
    plant(model, f"model.layers.1.{module}".rstrip("."), **where)
    assert place(first_difference(model, client, TOKENS)) == (1, f"layers.1.{name}", AT)


@pytest.mark.parametrize(
    ("family", "module", "name"),
    [
        ("llama", "model.embed_tokens", "embedding"),
        ("llama", "model.norm", "head.norm"),
        ("llama", "lm_head", "head.logits"),
        ("deepseek_v4", "model.hc_head", "head.hc.out"),
    ],
)
def test_one_bit_outside_the_layers_is_named(pair, family, module, name):
    model, client = pair(family)
    plant(model, module)
    assert place(first_difference(model, client, TOKENS)) == (None, name, AT)


@pytest.mark.quick
def test_a_fault_in_a_kernel_or_in_the_models_own_hook_is_named(pair):
    model, client = pair("llama")
    attend = gqa.attend

    def faulty(*arguments):
        flip(out := attend(*arguments), AT)
        return out

    with mock.patch.object(gqa, "attend", faulty):
        found = first_difference(model, client, TOKENS)
    assert (place(found), found.cause) == ((0, "layers.0.attn.context", AT), None)
    assert str(found).startswith(
        "The first value that differs is layers.0.attn.context at position 23. Both sides have"
    )
    model.register_forward_hook(lambda _, __, output: flip(output.logits, AT))
    assert place(first_difference(model, client, TOKENS)) == (None, "head.logits", AT)


def test_a_sign_bit_of_an_expert_shows_at_its_first_token_and_blames_the_weights(pair):
    model, client = pair("qwen3_moe")
    routes = client.score([*TOKENS, 0], return_routed_experts=True).routed_experts[:, 0]
    first, expert = max((int((routes == each).any(1).argmax()), each) for each in set(routes.flat))
    assert first > 0
    layer = next(i for i, each in enumerate(model.model.layers) if hasattr(each.mlp, "experts"))
    with torch.no_grad():
        model.model.layers[layer].mlp.experts.down_proj[expert, 0, 0] *= -1
    found = first_difference(model, client, TOKENS)
    assert place(found) == (layer, f"layers.{layer}.mlp.experts.out", first)
    assert f"and {client.info().weight_hash} on the server; send the weights" in str(found)


def test_a_routers_bias_changes_the_experts_and_not_the_logits(pair):
    model, client = pair("glm4_moe")
    model.model.layers[1].mlp.gate.e_score_correction_bias.neg_()
    assert first_difference(model, client, TOKENS).name == "layers.1.mlp.router.expert_ids"


def test_other_numerics_or_another_arithmetic_is_given_as_the_cause(checkpoint, serve, tmp_path):
    folder = checkpoint("llama", cuda_sizes=True)
    model = align(load(folder))  # Its activations follow its weights.
    client = serve(edit_config(folder, tmp_path / "m", rms_norm_eps=0.5), "--enable-rl")
    found = first_difference(model, client, TOKENS)
    assert place(found) == (0, "layers.0.attn.norm", 0)
    assert "rms_norm_eps is 1e-06 in the trainer and 0.5 on the server" in str(found)

    model = align(load(folder), lm_head_fp32=True)
    flags = "--enable-rl", "--lm-head-fp32", "--device=cuda", "--num-kv-blocks=64"
    found = first_difference(model, serve(folder, *flags, program="lockstepd-emulated"), TOKENS)
    assert "the server's arithmetic is hopper, and that of cpu is fma" in str(found)


def test_a_long_sequence_takes_several_calls_and_few_logits_at_a_time(serve, tmp_path):
    folder = write(tmp_path, "llama", num_hidden_layers=2, max_position_embeddings=4200)
    client, tokens = serve(folder, "--enable-rl"), random_tokens(4200)
    model, rows = align(load(folder), client), []
    model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    with mock.patch.dict(head.CHUNK_LOGITS, cpu=1000 * VOCAB):
        assert first_difference(model, client, tokens) is None
        assert rows == [840] * 5
        plant(model, "model.layers.1.mlp", row=5)
        plant(model, "model.layers.0.mlp", row=4150)
        assert place(first_difference(model, client, tokens)) == (0, "layers.0.mlp.out", 4150)


def test_it_sees_the_training_mode_and_leaves_the_model_as_it_was(pair):
    model, client = pair("qwen3_moe")
    model.gradient_checkpointing_enable()
    ids = torch.tensor([TOKENS])
    pending = sequence_logprobs(model, ids).sum()
    noise = model.model.embed_tokens.register_forward_hook(
        lambda module, _, x: x + torch.rand_like(x) if module.training else x
    )
    state = torch.get_rng_state()
    assert first_difference(model, client, ids).name == "embedding"
    assert torch.equal(torch.get_rng_state(), state)
    assert model.training
    assert first_difference(model.eval(), client, ids) is None
    assert all(each.grad is None for each in model.parameters())
    noise.remove()
    model.train()
    pending.backward()
    assert bits(sequence_logprobs(model, ids)[0].tolist()) == bits(client.score(TOKENS).logprobs)


@pytest.mark.filterwarnings("ignore:::peft.*")
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v4"])
def test_a_peft_model_differs_until_its_merged_weights_are_sent(checkpoint, serve, family):
    client = serve(checkpoint(family), "--enable-rl")
    model = align(with_lora(load(checkpoint(family))), client)
    assert first_difference(model, client, TOKENS).cause.startswith("weight_hash is")
    with model.disable_adapter():
        assert first_difference(model, client, TOKENS) is None
    update_weights(model, client)
    assert_no_difference(model, client, TOKENS)
    plant(model, "base_model.model.model.layers.1.mlp")
    found = first_difference(model, client, TOKENS)
    assert (place(found), found.cause) == ((1, "layers.1.mlp.out", AT), None)


def test_bad_arguments_are_named(pair, checkpoint):
    model, client = pair("llama")
    with pytest.raises(TypeError, match="first_difference takes one aligned model"):
        first_difference(load(checkpoint("llama")), client, TOKENS)
    with pytest.raises(TypeError, match="needs an LM head"):
        first_difference(model.model, client, TOKENS)
    with pytest.raises(TypeError, match="client is a ServerInfo"):
        first_difference(model, client.info(), TOKENS)
    for tokens, message in ([], "has 0 tokens"), ([1, VOCAB], f"token 1 is {VOCAB}"):
        with pytest.raises(lockstep.InvalidRequestError, match=message):
            first_difference(model, client, tokens)


def run_rank(rank, store, folder, address):
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(minutes=5), world_size=2, rank=rank
    )
    client = lockstep.Client(address, timeout=600)
    replicated = torch.nn.parallel.DistributedDataParallel(align(load(folder), client))
    if rank == 0:
        assert first_difference(replicated, client, TOKENS) is None
    sequence_logprobs(replicated, torch.tensor([TOKENS])).sum().backward()

    model = align(load(folder), client)
    torch.distributed.fsdp.fully_shard(model.lm_head)
    fully_shard(model)
    shards, tokens = list(model.parameters()), TOKENS[: 2 if rank else None]
    with mock.patch.dict(head.CHUNK_LOGITS, cpu=10 * VOCAB):
        assert first_difference(model, client, tokens) is None
    assert all(now is before for now, before in zip(model.parameters(), shards, strict=True))

    def gradients(between):
        model.zero_grad()
        loss = sequence_logprobs(model, torch.tensor([TOKENS])).sum()
        between()
        loss.backward()
        return [bits(each.grad.to_local().flatten().tolist()) for each in shards]

    assert gradients(lambda: first_difference(model, client, tokens)) == gradients(lambda: None)
    if rank == 0:
        plant(model, "model.layers.1.mlp")
    found = first_difference(model, client, tokens)
    assert place(found) == (None if rank else (1, "layers.1.mlp.out", AT))
    assert rank or found.cause is None
    with pytest.raises(lockstep.InvalidRequestError, match="token 0 is -1"):
        first_difference(model, client, [-rank])
    distributed.destroy_process_group()


def test_one_rank_of_ddp_and_all_ranks_of_fsdp2_can_ask(pair, checkpoint, tmp_path):
    address = pair("glm4_moe")[1].daemon.address
    arguments = tmp_path / "store", checkpoint("glm4_moe"), address
    torch.multiprocessing.spawn(run_rank, arguments, nprocs=2)
