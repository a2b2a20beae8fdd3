"""Small random checkpoints, written by transformers itself."""

import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from tests.families import FAMILIES
from tests.golden.models import VOCAB


def cuda_sizes(family):
    return FAMILIES[family].cuda_sizes


def make_model(family, **overrides):
    """Every value is random and exact in bf16, so each stored type holds the same model."""
    options = json.loads(json.dumps(FAMILIES[family].config | overrides))
    torch.manual_seed(0)
    config = AutoConfig.for_model(options.pop("model_type", family), **options)
    return randomize(AutoModelForCausalLM.from_config(config), config)


def randomize(model, config):
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            noise = torch.randn(tensor.shape)
            if name.endswith("tid2eid"):
                order = torch.rand(len(tensor), config.n_routed_experts).argsort()
                value = order[:, : tensor.shape[1]]
            elif "norm" in name:
                value = tensor.mean().round() + 0.3 * noise  # Some norms are centred on 0.
            elif name.endswith("A_log"):
                value = noise - 4  # A state lasts for about a hundred tokens.
            elif "bias" in name:
                value = 0.2 * noise
            else:
                value = noise * tensor.shape[-1] ** -0.5
            # fp16 holds a bf16 value exactly unless it is tiny.
            tensor.copy_(value.bfloat16().half().float())
    return model.eval()


def write(folder, family, **overrides):
    make_model(family, **overrides).bfloat16().save_pretrained(folder)
    return Path(folder)


def write_mxfp4(folder, family, **_):
    """As gpt-oss is released, which transformers cannot write on a CPU."""
    model = FAMILIES[family].golden[f"{family}_mxfp4"]
    config = model.config | {"architectures": ["GptOssForCausalLM"]}
    folder.mkdir(exist_ok=True)
    dataclasses.replace(model, config=config).write(folder)
    return folder


def byte_tokenizer():
    """Its 256 tokens leave the last of the vocabulary without text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def edit_config(source, target, **changes):
    """A copy of the checkpoint with other values in config.json. `...` removes a key."""
    shutil.copytree(source, target)
    config = json.loads((target / "config.json").read_text()) | changes
    (target / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != ...}))
    return target


def edit_tensors(source, target, edit):
    """A copy of the checkpoint after `edit` has changed its dictionary of tensors."""
    shutil.copytree(source, target)
    tensors = load_file(source / "model.safetensors")
    edit(tensors)
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    return target


def with_hub_names(source, target):
    """A copy of what save_pretrained wrote for DeepSeek-V4, named as DeepSeek's own files are."""

    def rename(tensors):
        for name in list(tensors):
            hub = name.removeprefix("model.").replace("embed_tokens", "embed")
            hub = hub.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")
            tensors[hub] = tensors.pop(name)

    return edit_tensors(source, target, rename)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=count).tolist()


def bits(floats):
    return np.array(floats, dtype=np.float32).view(np.uint32).tolist()


def load_in_transformers(folder, dtype, experts="eager"):
    # The default, torch's grouped GEMM, takes neither fp64 nor awkward sizes.
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation=experts
    )
    # DeepSeek-V4's norms are loaded in fp32, and its next GEMM then fails.
    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.to(dtype)
    return model.eval()


def lower_index_first(scores, k, dim=-1):
    return torch.return_types.topk(
        [each.narrow(dim, 0, k) for each in scores.sort(dim=dim, descending=True, stable=True)]
    )


@torch.no_grad()
def transformers_logprobs(model, tokens, temperature=1.0, topk=lower_index_first):
    """An indexer's scores tie, at 0, and torch has no rule for ties. So it is given ours."""
    ids = torch.tensor([tokens])
    with mock.patch.object(torch.Tensor, "topk", topk):
        logits = model(ids).logits[0, :-1].double() / temperature
    return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].numpy()
