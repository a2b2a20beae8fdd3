"""MTP heads in transformers, and checkpoints that have one.

transformers loads a head by itself only for GLM-4.5 and DeepSeek-V3. For the other families, its
MtpLayer is put together here from the family's own decoder layer and norm, as vLLM does it.
"""

import copy
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer, MtpModel

from tests.e2e import checkpoints
from tests.e2e.quantize import fuse_experts
from tests.families import FAMILIES

LOADED_BY_TRANSFORMERS = ["glm4_moe", "deepseek_v3"]
FAVOURITES = 4  # tokens

# What makes layer 0 the head's kind of layer, in the configs that have the key.
_HEADS_LAYER = {
    "first_k_dense_replace": 0,
    "mlp_layer_types": ["sparse"],
    "mlp_only_layers": [],
    "indexer_types": ["full"],
}


def prefixes(family, config):
    """From the names in an MtpLayer to those in a checkpoint."""
    if FAMILIES[family].mtp_layout == "module":
        return {
            "enorm.": "mtp.pre_fc_norm_embedding.",
            "hnorm.": "mtp.pre_fc_norm_hidden.",
            "eh_proj.": "mtp.fc.",
            "mtp_block.": "mtp.layers.0.",
            "post_norm.": "mtp.norm.",
        }
    layer = f"model.layers.{config.num_hidden_layers}."
    same = {name: layer + name for name in ("enorm.", "hnorm.", "eh_proj.")}
    return same | {"post_norm.": f"{layer}shared_head.norm.", "mtp_block.": layer}


def _renamed(tensors, renames):
    """Those that begin with a key of `renames`. The first such key counts."""
    renamed = {}
    for name, tensor in tensors.items():
        if old := next(filter(name.startswith, renames), None):
            renamed[renames[old] + name.removeprefix(old)] = tensor
    return renamed


def new_head(model):
    config = copy.deepcopy(model.config)
    for key, value in _HEADS_LAYER.items():
        if hasattr(config, key):
            setattr(config, key, value)
    if hasattr(config, "linear_key_head_dim"):
        config.layer_types = ["full_attention"]
    head = MtpLayer(config, type(model.model.layers[0]), type(model.model.norm), 0)
    # GLM-5's layer also gives its selection of keys.
    head.mtp_block.register_forward_hook(lambda _, __, out: out[0] if type(out) is tuple else out)
    return head


def head_tensors(family, model, head):
    """In bf16, with a tensor for each projection of each expert, as most releases have them."""
    tensors = {}
    for name, tensor in _renamed(head.state_dict(), prefixes(family, model.config)).items():
        stem, _, fused = name.rpartition(".experts.")
        if not stem:
            tensors[name] = tensor
            continue
        parts = ["gate", "up"] if fused == "gate_up_proj" else ["down"]
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{stem}.experts.{expert}.{part}_proj.weight"] = rows
    return {name: tensor.bfloat16().clone() for name, tensor in tensors.items()}


def save(folder, family, model, head):
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    file = folder / "model.safetensors"
    save_file(load_file(file) | head_tensors(family, model, head), file, {"format": "pt"})
    return folder


def write(folder, family, favour=False, **overrides):
    """A random model and head.

    With `favour`, both mostly choose among a few tokens, so that many drafts are right by chance.
    """
    model = checkpoints.make_model(family, **overrides)
    head = checkpoints.randomize(new_head(model), model.config)
    if favour:
        model.lm_head.weight.data[:FAVOURITES] *= 16
    return save(folder, family, model, head)


def load(folder, family, dtype):
    """The model and its head."""
    model = checkpoints.load_in_transformers(folder, dtype)
    if family in LOADED_BY_TRANSFORMERS:
        expect_head(model)
        return model, MtpModel.from_pretrained(model).layers[0].eval()
    tensors = load_file(folder / "model.safetensors")
    fuse_experts(tensors)
    head = new_head(model).to(dtype)
    for buffer in head.buffers():  # A router's bias stays fp32, as it does in the model.
        buffer.data = buffer.float()
    renames = {saved: own for own, saved in prefixes(family, model.config).items()}
    head.load_state_dict(_renamed(tensors, renames))
    return model, head.eval()


def expect_head(model):
    """transformers looks for a head only at the layer numbers of released models."""
    model._keys_to_ignore_on_load_unexpected = [
        rf"model\.layers\.{model.config.num_hidden_layers}\..*"
    ]


def run_head(model, head, next_ids, hidden):
    """Its outputs, where row t of `hidden` is followed by the token next_ids[t]."""
    length = hidden.shape[1]
    positions = torch.arange(1, length + 1).expand(len(hidden), -1)
    # Multimodal RoPE takes a position on each of three axes.
    axes = (3,) if "mrope_section" in model.config.rope_parameters else ()
    future = torch.full((length, length), torch.finfo(hidden.dtype).min, dtype=hidden.dtype).triu(1)
    return head(
        model.model.embed_tokens(next_ids),
        hidden,
        position_embeddings=model.model.rotary_emb(hidden, positions.expand(*axes, -1, -1)),
        attention_mask=future.expand(len(hidden), 1, -1, -1),
        position_ids=positions,
        past_key_values=None,
    )


def our_ties():
    """A context in which an indexer's ties go to the earlier key."""
    return mock.patch.object(torch.Tensor, "topk", checkpoints.lower_index_first)
