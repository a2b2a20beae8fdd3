"""An aligned model gives the daemon's bits in whichever release of transformers is installed.

tests/transformers.sh runs this file with another release than the other tests have.
"""

import pytest
import torch
from transformers import CONFIG_MAPPING

from lockstep.torch import align, record_routes, replay_routes, sequence_logprobs, weight_hash
from tests.e2e.checkpoints import bits, load_in_transformers, make_model, random_tokens, write
from tests.families import FAMILIES, MOE_FAMILIES
from tests.python.equality import assert_equal_bits, load
from tests.python.multimodal import MULTIMODAL_FAMILIES, load_multimodal, write_multimodal

TOKENS = random_tokens(21)
IDS = torch.tensor([TOKENS])
FAMILIES_HERE = [name for name in FAMILIES if name in CONFIG_MAPPING]


@pytest.fixture
def checkpoint(tmp_path_factory):
    """As this release saves it."""
    return lambda name: write(tmp_path_factory.mktemp(name), name, **FAMILIES[name].spelt_out)


@pytest.mark.parametrize("family", FAMILIES_HERE)
def test_through_training_with_checkpointing_and_a_reload(checkpoint, serve, tmp_path, family):
    client = serve(folder := checkpoint(family), "--enable-rl")
    model = align(load(folder), client)
    first = client.info().weight_hash
    assert weight_hash(model) == first

    calls = []
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    model.gradient_checkpointing_enable()
    logprobs = sequence_logprobs(model.eval().train(), IDS)
    assert bits(logprobs[0].tolist()) == bits(client.score(TOKENS).logprobs)
    logprobs.sum().backward()
    assert len(calls) == 2, "the layer runs again in backward, once"
    assert all(each.grad is not None for each in model.parameters() if each.requires_grad)

    torch.optim.AdamW(model.parameters(), lr=1e-2).step()
    model.save_pretrained(tmp_path)
    assert client.update_weights(model.state_dict()).hash == weight_hash(model) != first
    assert_equal_bits(model, client)
    assert_equal_bits(align(load(tmp_path), client), serve(tmp_path, "--enable-rl"))


@pytest.mark.parametrize("family", MULTIMODAL_FAMILIES)
def test_a_folder_with_a_vision_tower_trains_as_either_class(serve, tmp_path, family):
    tied = not FAMILIES[family].has_moe
    folder = write_multimodal(tmp_path / "release", family, tie_word_embeddings=tied)
    client = serve(folder, "--enable-rl")
    text, model = align(load(folder), client), align(load_multimodal(folder), client)
    assert weight_hash(text) == weight_hash(model) == (first := client.info().weight_hash)
    assert_equal_bits(text, client, layouts=["packed"])

    model.gradient_checkpointing_enable()
    assert_equal_bits(model, client, layouts=["left"]).backward()
    torch.optim.AdamW(model.parameters(), lr=1e-2).step()
    assert client.update_weights(model.state_dict()).hash == weight_hash(model) != first
    model.save_pretrained(saved := tmp_path / "saved")
    assert client.update_weights_from_disk(saved).hash == weight_hash(model)
    assert_equal_bits(align(load_multimodal(saved), client), client, layouts=["packed"])


@pytest.mark.parametrize("family", [name for name in MOE_FAMILIES if name in FAMILIES_HERE])
def test_a_stock_model_records_and_replays_its_routes(checkpoint, family):
    model = load_in_transformers(checkpoint(family), torch.float32)
    plain = model(IDS, use_cache=False).logits
    with record_routes(model) as routes:
        assert torch.equal(model(IDS, use_cache=False).logits, plain)
    with replay_routes(model, [routes[0][..., ::-1].copy()]):
        torch.testing.assert_close(model(IDS, use_cache=False).logits, plain, atol=1e-4, rtol=1e-4)

    others = routes[0] * 0 + range(routes[0].shape[2])
    with replay_routes(model, [others]), record_routes(model) as used:
        assert (model(IDS, use_cache=False).logits - plain).abs().max() > 0.1
    assert used[0].tolist() == others.tolist()


def test_the_loss_and_the_other_outputs_are_the_stock_models(checkpoint):
    model = load_in_transformers(checkpoint("qwen3_moe"), torch.float32)
    ids = torch.tensor([random_tokens(9, seed) for seed in range(2)])
    mask = torch.arange(9) < torch.tensor([[9], [5]])
    inputs = {"attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    inputs |= {"output_router_logits": True, "output_hidden_states": True}
    stock, aligned = model(ids, **inputs), align(model)(ids, **inputs)
    for name in ("loss", "aux_loss"):
        torch.testing.assert_close(aligned[name], stock[name])
    for name, real in ("hidden_states", mask), ("router_logits", mask.flatten()):
        for own, expected in zip(aligned[name], stock[name], strict=True):
            torch.testing.assert_close(own[real], expected[real], atol=1e-4, rtol=1e-4)


def test_a_kv_cache_is_refused_under_any_name():
    with pytest.raises(ValueError, match="no KV cache"):
        align(make_model("llama")).generate(IDS, max_new_tokens=2)
