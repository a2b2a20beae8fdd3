"""Every way to store a model gives the same bits."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.e2e.checkpoints import (
    bits,
    edit_config,
    edit_tensors,
    make_model,
    random_tokens,
    with_hub_names,
    write,
)
from tests.families import FAMILIES, MOE_FAMILIES
from tests.harness.daemon import Daemon


def outcome(folder, *flags, tokens=40, **options):
    with Daemon(folder, *flags, **options) as daemon:
        return bits(daemon.score(random_tokens(tokens)).logprobs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("served", ["bfloat16", "float32"])
def test_stored_types(checkpoint, tmp_path, dtype, served):
    make_model("glm4_moe").to(dtype).save_pretrained(tmp_path)
    assert outcome(tmp_path, "--dtype", served) == outcome(
        checkpoint("glm4_moe"), "--dtype", served
    )


def test_fp32_weights_round_as_torch_rounds_them(tmp_path):
    model = make_model("llama")
    with torch.no_grad():
        for tensor in model.parameters():
            tensor *= 1.0039
    model.save_pretrained(tmp_path / "fp32")
    model.bfloat16().save_pretrained(tmp_path / "bf16")
    assert outcome(tmp_path / "fp32") == outcome(tmp_path / "bf16")


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_shards_and_the_expert_layout_of_transformers_5(checkpoint, tmp_path, family):
    model = make_model(family).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="60KB", save_original_format=False)
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) > 2
    fused = "experts.gate_up_proj"
    assert any(name.endswith(fused) for name in files)
    usual = load_file(checkpoint(family) / "model.safetensors")
    assert any(fused in name for name in usual) == (family == "gpt_oss")  # It has no other.
    assert outcome(tmp_path) == outcome(checkpoint(family))


@pytest.mark.parametrize(
    "family", [name for name, family in FAMILIES.items() if not family.has_compressed_attention]
)
def test_the_config_spelling_of_transformers_4(checkpoint, tmp_path, family):
    config = json.loads((checkpoint(family) / "config.json").read_text())
    rope = config["rope_parameters"]
    old = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope["type"] = rope.pop("rope_type")
    old |= {"rope_scaling": None if rope["type"] == "default" else rope, "rope_parameters": ...}
    old |= {"torch_dtype": "bfloat16", "dtype": ...}
    if family == "qwen3_moe":
        old |= {"num_experts": config["num_local_experts"], "num_local_experts": ...}
    folder = edit_config(checkpoint(family), tmp_path / "old", **old)
    assert outcome(folder) == outcome(checkpoint(family))


def test_deepseek_v4_as_it_is_published(tmp_path):
    saved = write(tmp_path / "saved", "deepseek_v4", compress_rates=None)  # 4 and 128
    rope = json.loads((saved / "config.json").read_text())["rope_parameters"]["compress"]
    published = {
        "compress_ratios": [0, 4, 128, 4, 0],
        "num_hash_layers": 1,
        "qk_rope_head_dim": 8,
        "rope_scaling": {"type": "yarn"}
        | {key: rope[key] for key in ("factor", "original_max_position_embeddings")},
    }
    newer = "compress_rates layer_types mlp_layer_types rope_parameters partial_rotary_factor"
    hub = with_hub_names(saved, tmp_path / "hub")
    hub = edit_config(hub, tmp_path / "config", **published, **dict.fromkeys(newer.split(), ...))
    hub = edit_tensors(hub, tmp_path / "mtp", lambda t: t.update({"mtp.0.norm": torch.ones(3)}))
    assert "layers.1.attn.indexer.compressor.ape" in load_file(hub / "model.safetensors")
    assert outcome(hub, tokens=300) == outcome(saved, tokens=300)


@pytest.mark.parametrize(
    "spelling",
    [
        {"index_topk_pattern": "FSF"},
        {"index_topk_pattern": ["full", "shared", "full"]},
        {"index_topk_freq": 2, "index_skip_topk_offset": 1},
    ],
)
def test_each_way_to_say_which_layers_share_an_indexer(checkpoint, tmp_path, spelling):
    older = {"indexer_types": ..., "index_topk_pattern": ..., "mlp_layer_types": ...} | spelling
    folder = edit_config(checkpoint("glm_moe_dsa"), tmp_path / "old", **older)
    assert outcome(folder) == outcome(checkpoint("glm_moe_dsa"))


@pytest.mark.parametrize("name", ["hc_attn_fn", "hc_ffn_base", "attn_sink", "compressor.ape"])
def test_deepseek_v4s_small_fp32_tensors_are_not_downcast(checkpoint, tmp_path, name):
    def nudge(tensors):  # by less than bf16 can hold
        tensors.update({n: t.float() * 1.001 for n, t in tensors.items() if n.endswith(name)})

    folder = edit_tensors(checkpoint("deepseek_v4"), tmp_path / "fp32", nudge)
    assert outcome(folder) != outcome(checkpoint("deepseek_v4"))


def test_a_config_saved_on_windows(checkpoint, tmp_path):
    folder = edit_config(checkpoint("llama"), tmp_path / "a folder", hidden_size=78.0)
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=2)
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert outcome(folder) == outcome(checkpoint("llama"))


@pytest.mark.parametrize("family", FAMILIES)
def test_mtp_layers_and_old_buffers_are_skipped(checkpoint, tmp_path, family):
    mtp = f"model.layers.{FAMILIES[family].config['num_hidden_layers']}"

    def add(tensors):
        tensors[f"{mtp}.eh_proj.weight"] = torch.ones(4, 4)
        tensors[f"{mtp}.input_layernorm.weight"] = torch.ones(78)
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(5)

    folder = edit_tensors(checkpoint(family), tmp_path / "mtp", add)
    assert outcome(folder) == outcome(checkpoint(family))


@pytest.mark.parametrize("both", [False, True])
def test_a_tied_embedding_under_either_name_or_both(checkpoint, tmp_path, both):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if not both:
            del tensors["model.embed_tokens.weight"]

    folder = edit_tensors(checkpoint("granitemoe"), tmp_path / "tied", rename)
    assert outcome(folder) == outcome(checkpoint("granitemoe"))


@pytest.mark.parametrize("family", FAMILIES)
def test_dummy_weights_need_the_config_alone_and_repeat(checkpoint, tmp_path, family):
    (tmp_path / "config.json").write_bytes((checkpoint(family) / "config.json").read_bytes())
    first = outcome(tmp_path, "--load-format=dummy")
    assert len(set(first)) > 30
    assert outcome(tmp_path, env={"LOCKSTEP_LOAD_FORMAT": "dummy"}) == first


def test_the_log_shows_the_device_the_precision_and_progress(checkpoint):
    with Daemon(checkpoint("llama"), "--device=auto", "--rope-fp32") as daemon:
        assert "--device auto chose cpu: " in daemon.log
        assert "rope_fp32 on" in daemon.log
        assert "loading weights: 100%" in daemon.log
