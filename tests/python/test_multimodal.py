"""A model with a vision tower trains on text, and the daemon knows nothing of the tower."""

import copy

import peft
import pytest
import torch

from lockstep.torch import (
    align,
    first_difference,
    record_routes,
    replay_routes,
    update_weights,
    weight_hash,
)
from tests.e2e.checkpoints import random_tokens
from tests.python.equality import assert_equal_bits, load
from tests.python.lora import randomize
from tests.python.multimodal import load_multimodal, write_multimodal

TOKENS = random_tokens(12)
IDS = torch.tensor([TOKENS])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_multimodal(tmp_path_factory.mktemp("release"), "qwen3_5_moe")


def test_its_outputs_are_the_stock_models_and_the_text_models(folder):
    model = load_multimodal(folder, torch.float32, experts_implementation="eager")
    inputs = {"labels": IDS, "output_router_logits": True, "mm_token_type_ids": 0 * IDS}
    stock, aligned = model(IDS, **inputs), align(model)(IDS, **inputs)
    for name in ("loss", "aux_loss", "logits"):
        torch.testing.assert_close(aligned[name], stock[name], atol=1e-4, rtol=1e-4)
    assert torch.equal(align(load(folder, torch.float32))(IDS).logits, aligned.logits)
    assert torch.equal(copy.deepcopy(model)(IDS).logits, aligned.logits)
    body = align(load_multimodal(folder, torch.float32).model)
    assert torch.equal(body(IDS).last_hidden_state, model.model(IDS).last_hidden_state)


def test_the_tower_is_frozen_and_neither_hashed_nor_sent(folder, serve):
    client = serve(folder, "--enable-rl")
    model, first = align(load_multimodal(folder), client), client.info().weight_hash
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad == (".visual." not in name), name
    for parameter in model.model.visual.parameters():
        parameter.fill_(torch.nan)  # An update would refuse it.
    assert weight_hash(model) == update_weights(model, client).hash == first
    assert first_difference(model, client, TOKENS) is None


@pytest.mark.parametrize(
    "inputs",
    [
        {"pixel_values": torch.ones(4, 24), "image_grid_thw": torch.tensor([[1, 2, 2]])},
        {"pixel_values_videos": torch.ones(4, 24)},
        {"mm_token_type_ids": (torch.arange(12) == 3).int()[None]},
    ],
)
def test_an_image_or_a_video_is_an_error(folder, inputs):
    with pytest.raises(ValueError, match=f"^{next(iter(inputs))} describes .* text only"):
        align(load_multimodal(folder))(IDS, **inputs)


def test_a_stock_model_replays_routes(folder):
    model = load_multimodal(folder, torch.float32, experts_implementation="eager")
    inputs = {"position_ids": torch.arange(12).expand(4, 1, -1), "use_cache": False}
    with record_routes(model) as routes:
        plain = model(IDS, **inputs).logits
    others = routes[0] * 0 + range(routes[0].shape[2])
    with replay_routes(model, [others]), record_routes(model) as used:
        assert not torch.equal(model(IDS, **inputs).logits, plain)
    assert used[0].tolist() == others.tolist()


@pytest.mark.filterwarnings("ignore:::peft.*")
def test_lora_on_all_linear_layers_trains_those_of_the_text_model(folder, serve):
    client = serve(folder, "--enable-rl")
    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    model = align(peft.get_peft_model(load_multimodal(folder), config), client)
    randomize(model)
    update_weights(model, client)
    assert_equal_bits(model, client, layouts=["left"]).backward()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert all(".language_model." in name and each.grad.any() for name, each in trained.items())
    assert any(".visual." in name and "lora_A" in name for name in model.state_dict())
