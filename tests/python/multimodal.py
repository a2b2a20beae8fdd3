"""Tiny folders like the releases that have a vision tower."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.e2e.checkpoints import make_model

MULTIMODAL_FAMILIES = ["qwen3_5", "qwen3_5_moe"]
_FP32 = "A_log", "linear_attn.norm.weight"
_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "patch_size": 2,
    "num_position_embeddings": 4,
}


def write_multimodal(folder, family, **overrides):
    """As in those, the experts are fused, and bf16 cannot hold the values of a few tensors."""
    text = make_model(family, **overrides)
    config = AutoConfig.for_model(
        family,
        text_config=text.config.to_dict(),
        vision_config=_VISION | {"out_hidden_size": text.config.hidden_size},
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    model = AutoModelForImageTextToText.from_config(config).bfloat16()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    for name, parameter in model.named_parameters():
        if name.endswith(_FP32):
            parameter.data = parameter.detach().float() * 1.001
    model.save_pretrained(folder, save_original_format=False)
    return folder


def load_multimodal(folder, dtype=torch.bfloat16, **options):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, **options).train()
