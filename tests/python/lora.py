"""What the tests of LoRA share."""

import peft
import torch
from torch import nn


def everything(model):
    """LoraConfig's targets for every matrix that is not tied to another."""
    ends = ("embed_tokens", "lm_head") if model.config.tie_word_embeddings else ()
    modules = [
        name
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, nn.Embedding) and not name.endswith(ends)
    ]
    parameters = [
        f"{name}.{key}"
        for name, module in model.named_modules()
        for key, tensor in module.named_parameters(recurse=False)
        if tensor.dim() > 1 and type(module) not in (nn.Linear, nn.Embedding, nn.Conv1d)
        if not name.endswith(
            ("compressor", "indexer")
        )  # PEFT cannot wrap these and their children.
    ]
    return {"target_modules": modules, "target_parameters": parameters}


def with_lora(model, trained=True, **options):
    """If `trained`, the factors that PEFT makes zero are random too."""
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | everything(model) | options)
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(model, config)
    if trained:
        randomize(wrapped)
    return wrapped


@torch.no_grad()
def randomize(model, adapter="default"):
    for name, factor in model.named_parameters():
        if "lora_" in name and f".{adapter}" in name:
            factor.copy_(torch.randn(factor.shape) / 16)


def factors(model):
    return {name: each for name, each in model.named_parameters() if "lora_" in name}
