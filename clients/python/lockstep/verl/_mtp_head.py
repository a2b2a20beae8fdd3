"""A checkpoint's MTP head. transformers does not load it, so no update from the actor has it."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open


def read_mtp_head(model_config: Any) -> dict[str, torch.Tensor]:
    """As it is stored. `model_config` is verl's, and the workers have already loaded its model."""
    folder = Path(model_config.local_path)
    if not folder.is_dir():
        folder = Path(snapshot_download(model_config.local_path, local_files_only=True))
    layers = model_config.hf_config.get_text_config().num_hidden_layers
    prefix = f"model.layers.{layers}."
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            names = file.keys()
            for name in names:
                if name.startswith(("mtp.", prefix)):
                    tensors[name] = file.get_tensor(name)
    if not tensors:
        raise ValueError(
            f"{model_config.path} has no MTP head to draft with, and a folder that transformers "
            "saved never has; use the released checkpoint, or the method ngram"
        )
    # The daemon started on random weights, and would draft with those of any that are not sent.
    modules = ["enorm", "hnorm", "eh_proj", "shared_head.norm"]
    if any(name.startswith("mtp.") for name in tensors):
        prefix, modules = "mtp.", ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]
    if missing := sorted({f"{prefix}{module}.weight" for module in modules} - tensors.keys()):
        raise ValueError(
            f"the MTP head in {model_config.path} lacks {', '.join(missing)}; use the released "
            "checkpoint with all of its layers, or the method ngram"
        )
    return tensors
