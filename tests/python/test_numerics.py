"""numerics_fingerprint: what it covers, what it leaves out, and who compares it."""

import dataclasses
import json
import re
import shutil
from unittest import mock

import pytest
import torch
import xxhash
from transformers import AutoConfig

import lockstep
from lockstep import Precision, _native
from lockstep.torch import _devices, align
from lockstep.torch._plan import Plan
from tests.e2e.checkpoints import bits, edit_config, edit_tensors, make_model, random_tokens
from tests.families import FAMILIES
from tests.families._family import with_rope
from tests.families.deepseek_v4 import HEAVY, SLIDING
from tests.python.equality import assert_equal_bits, load

TOKENS = random_tokens(23)


def as_written(family):
    """With sizes and options alone, as a person would write it."""
    return {"model_type": family} | FAMILIES[family].config


def as_saved(config):
    """As transformers 5 saves it, with every default spelt out."""
    loaded = AutoConfig.for_model(**json.loads(json.dumps(config)))
    return json.loads(loaded.to_json_string(use_diff=False))


def numerics(config, **precision):
    return Plan(json.dumps(config).encode(), Precision(**precision), None).numerics()


def difference(trainer, server):
    with pytest.raises(RuntimeError) as raised:
        _native.library().lockstep_compare_numerics(trainer, server)
    return str(raised.value)


def rope(family, **changes):
    return with_rope(FAMILIES[family].config, **changes)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_value_of_the_function_is_named_when_it_changes(family):
    config = as_written(family)
    for change, field in FAMILIES[family].numerics_changes:
        said = difference(numerics(config | change), numerics(config))
        assert said.startswith(f"{field} is "), change


@pytest.mark.parametrize("field", dataclasses.fields(Precision), ids=lambda field: field.name)
def test_each_precision_switch_is_named(field):
    config = as_written("qwen3_moe")
    other = "float32" if field.name == "dtype" else not field.default
    assert difference(numerics(config, **{field.name: other}), numerics(config)) == (
        f"{field.name} is {json.dumps(other)} in the trainer and {json.dumps(field.default)} on "
        "the server"
    )


def test_floats_are_shown_as_they_were_written_and_a_field_of_one_side_is_named():
    config = as_written("glm4_moe")
    assert difference(numerics(config | {"rms_norm_eps": 1e-6}), numerics(config)) == (
        "rms_norm_eps is 1e-06 in the trainer and 1e-05 on the server"
    )
    assert difference(numerics(config | {"topk_group": 3}), numerics(config)) == (
        "n_group is unused in the trainer and 3 on the server"
    )
    assert "the numerics on the server" in difference(numerics(config), b"[" * 10**5)


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_and_what_changes_no_result_do_not_count(family):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    base = as_written(family)
    if mxfp4 := family == "gpt_oss":  # It takes no other, and that needs whole blocks.
        base |= {"hidden_size": 96, "intermediate_size": 32}
    unrelated = {
        "max_position_embeddings": 999,
        "eos_token_id": [1, 2],
        "num_nextn_predict_layers": 1,
        "quantization_config": {"quant_method": "mxfp4"} if mxfp4 else fp8,
        "dtype": "float16",
        "router_aux_loss_coef": 0.5,
    }
    assert numerics(as_saved(base)) == numerics(base | unrelated) == numerics(base)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_key_that_is_left_out_is_missed_or_has_the_default_of_transformers(family):
    def outcome(config):
        try:
            return numerics(config).decode()
        except ValueError as error:
            return "missed" if re.search("is missing|is not given", str(error)) else "refused"

    for key in FAMILIES[family].config:
        config = {k: v for k, v in as_written(family).items() if k != key}
        assert outcome(config) == "missed" or outcome(config) == outcome(as_saved(config)), key


@pytest.mark.parametrize(
    "family",
    [
        name
        for name, family in FAMILIES.items()
        if "rope_parameters" in family.config and not family.has_compressed_attention
    ],
)
def test_the_spellings_of_transformers_4_and_5_agree(family):
    old = as_written(family)
    scaling = dict(old.pop("rope_parameters"))
    old["rope_theta"] = int(scaling.pop("rope_theta"))
    scaling["type"] = scaling.pop("rope_type")
    old["rope_scaling"] = scaling if len(scaling) > 1 else None
    assert numerics(old) == numerics(as_saved(as_written(family)))


@pytest.mark.parametrize(
    ("family", "both", "one"),
    [
        ("qwen3_moe", {"mlp_only_layers": []}, {"intermediate_size": 99}),
        ("qwen3_moe", {"mlp_only_layers": [0, 1, 2]}, {"num_experts_per_tok": 1}),
        ("glm4_moe", {"topk_group": 3}, {"n_group": 1, "topk_group": 1}),
        ("deepseek_v4", {"layer_types": [SLIDING] * 4}, {"compress_rope_theta": 9.0}),
        ("deepseek_v4", {"layer_types": [HEAVY] * 4}, {"rope_theta": 9.0, "index_topk": 1}),
    ],
)
def test_the_values_of_a_part_that_the_model_lacks_do_not_count(family, both, one):
    assert numerics(as_written(family) | both | one) == numerics(as_written(family) | both)


def test_the_longest_context_counts_where_rope_is_scaled_by_it():
    config = as_written("qwen3") | rope("qwen3", factor=None)
    said = difference(numerics(config | {"max_position_embeddings": 1024}), numerics(config))
    assert said.startswith("rope_parameters.factor is 2.0 in the trainer and 4.0")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_keeps_its_fingerprint(family):
    assert xxhash.xxh3_128_hexdigest(numerics(as_written(family))) == FAMILIES[family].fingerprint


def test_the_server_reports_and_logs_what_a_trainer_works_out(daemon, client):
    info = client.info()
    assert info.numerics.encode() == numerics(as_written("qwen3_moe"))
    assert info.numerics_fingerprint == FAMILIES["qwen3_moe"].fingerprint
    assert f"numerics_fingerprint {info.numerics_fingerprint}, of {info.numerics}" in daemon.log


ALL_SWITCHES = ["--enable-rl", "--high-precision-norm", "--lm-head-fp32"]


@pytest.mark.parametrize(
    ("family", "common", "switches"),
    [
        ("llama", [], ["--moe-gate-fp32"]),
        ("glm_moe_dsa", ["--dtype=float32", "--moe-gate-fp32=false"], ALL_SWITCHES),
        ("deepseek_v4", ["--dtype=float32"], ALL_SWITCHES),
    ],
)
def test_a_switch_that_is_left_out_moves_no_bit(checkpoint, serve, family, common, switches):
    off, on = serve(checkpoint(family), *common), serve(checkpoint(family), *common, *switches)
    assert off.info().precision != on.info().precision
    assert off.info().numerics_fingerprint == on.info().numerics_fingerprint
    assert bits(off.score(TOKENS).logprobs) == bits(on.score(TOKENS).logprobs)


def test_align_names_the_field_in_which_the_config_differs(client):
    model = make_model("qwen3_moe", **rope("qwen3_moe", rope_theta=1e4))
    with pytest.raises(ValueError, match=r"rope_theta is 10000\.0 in the trainer and 1000000\.0 "):
        align(model, client)
    assert not any("forward" in vars(module) for module in model.modules())

    model = make_model("qwen3_moe", max_position_embeddings=999, eos_token_id=3)
    assert_equal_bits(align(model, client), client)
    model.resize_token_embeddings(320, mean_resizing=False)
    with pytest.raises(ValueError, match="vocab_size is 320 in the trainer and 301 on the server"):
        align(model, client)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda model: model.set_input_embeddings(torch.nn.Embedding(320, 84)),
            r"embed_tokens\.weight is \[320, 84\] in the model and \[301, 84\] by its config",
        ),
        (lambda model: model.model.layers.pop(2), r"layers\.2\..* is absent in the model"),
        (
            lambda model: model.set_output_embeddings(torch.nn.Linear(84, 301)),
            r"lm_head\.bias is \[301\] in the model and absent",
        ),
        (
            lambda model: model.config.update({"residual_multiplier": 0.5}),
            r"residual_multiplier is 0\.62 in the model and 0\.5 by its config",
        ),
        (lambda model: model.config.update({"is_causal": False}), "is_causal"),
        (
            lambda model: model.set_output_embeddings(torch.nn.Linear(84, 301, bias=False)),
            "tie_word_embeddings is true, and lm_head.weight differs",
        ),
    ],
)
def test_align_refuses_a_model_that_its_config_no_longer_describes(edit, message):
    model = make_model("granitemoe")
    edit(model)
    with pytest.raises(ValueError, match=message):
        align(model)


def test_two_unknown_arithmetics_are_not_equal(checkpoint, client):
    info = dataclasses.replace(client.info(), arithmetic="unknown")
    with (
        mock.patch.object(_devices, "arithmetic", return_value="unknown"),
        pytest.raises(RuntimeError, match="one known arithmetic"),
    ):
        align(load(checkpoint("qwen3_moe")), info)(torch.tensor([TOKENS]))


def test_an_update_from_a_folder_of_another_function_writes_nothing(checkpoint, serve, tmp_path):
    client = serve(checkpoint("qwen3_moe"), "--enable-rl")
    before = client.info().weight_hash
    trained = edit_tensors(
        checkpoint("qwen3_moe"), tmp_path / "trained", lambda t: t["model.norm.weight"].mul_(2)
    )
    refusals = {
        "num_experts_per_tok is 2 in the folder's config.json and 3 on": {"num_experts_per_tok": 2},
        "rope_type": rope("qwen3_moe", rope_type="linear"),
        "model_type": {"model_type": ...},
    }
    for i, (message, change) in enumerate(refusals.items()):
        with pytest.raises(lockstep.LockstepError, match=f"weights are unchanged.*{message}"):
            client.update_weights_from_disk(edit_config(trained, tmp_path / str(i), **change))
    assert client.info().weight_hash == before

    harmless = {"architectures": ["Pipe"], "quantization_config": {"quant_method": "other"}}
    after = client.update_weights_from_disk(edit_config(trained, tmp_path / "same", **harmless))
    (trained / "config.json").unlink()
    assert client.update_weights_from_disk(trained).hash == after.hash != before


def test_under_a_mapping_only_a_transformers_config_is_compared(checkpoint, serve, tmp_path):
    def rename(tensors):
        tensors["final_norm"] = tensors.pop("model.norm.weight") * 2

    (tmp_path / "mapping.aoa").write_text("final_norm -> model.norm.weight\n")
    client = serve(checkpoint("llama"), "--enable-rl", f"--aoa-config={tmp_path}/mapping.aoa")
    trained = edit_tensors(checkpoint("llama"), tmp_path / "trained", rename)
    with pytest.raises(lockstep.LockstepError, match=r"rms_norm_eps is 0\.5 in the folder's"):
        client.update_weights_from_disk(edit_config(trained, tmp_path / "other", rms_norm_eps=0.5))
    own = shutil.copytree(trained, tmp_path / "own")
    (own / "config.json").write_text('{"num_layers": 3}')
    before = client.info().weight_hash
    assert client.update_weights_from_disk(own).hash != before
