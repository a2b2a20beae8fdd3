"""What a start, or a dry run, makes of a checkpoint's MTP head."""

import re

import pytest
from safetensors.torch import load_file

from tests.e2e.calls import PROMPT, essence
from tests.e2e.checkpoints import edit_config, edit_tensors
from tests.e2e.quantize import BLOCKS, quantize
from tests.e2e.test_dry_run import report
from tests.e2e.test_startup_errors import failure
from tests.harness.daemon import Daemon
from tests.mtp.drafts import mtp_flag

MTP = mtp_flag(2)


def test_a_model_without_a_head_is_refused_with_the_way_out(checkpoint, with_head, tmp_path):
    none = edit_config(with_head("glm4_moe"), tmp_path / "none", num_nextn_predict_layers=0)
    none = edit_config(none, tmp_path / "one key", num_mtp_layers=...)
    part = edit_tensors(with_head("qwen3_5"), tmp_path / "part", lambda t: t.pop("mtp.fc.weight"))
    for folder, cause in [
        (checkpoint("qwen3_moe"), "no MTP head is served for qwen3_moe"),
        (none, "config.json gives the model 0 MTP layers"),
        (checkpoint("deepseek_v3"), "model.layers.3.eh_proj.weight: missing"),
        (part, "does not save: mtp.fc.weight: missing"),
    ]:
        message = failure(folder, "--device=cpu", MTP)
        assert cause in message
        assert 'use "ngram" in place of "mtp"' in message


def identity(folder, *flags):
    with Daemon(folder, *flags) as daemon:
        info = daemon.call("GetServerInfo")
        sample = daemon.sample(PROMPT, seed=1, max_tokens=9, ignore_eos=True)
        return info.weight_hash, info.numerics_fingerprint, essence(sample)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe"])
def test_dummy_weights_are_the_same_beside_a_head(checkpoint, family):
    dummy = checkpoint(family), "--load-format=dummy"
    assert identity(*dummy, MTP) == identity(*dummy)


def test_an_fp32_router_in_the_head_leaves_the_models_in_bf16(with_head, tmp_path):
    def widen(tensors):
        name = "mtp.layers.0.mlp.gate.weight"
        tensors[name] = tensors[name].float()

    folder = edit_tensors(with_head("qwen3_5_moe"), tmp_path / "wide", widen)
    assert identity(folder, MTP) == identity(folder)


def test_a_dry_run_counts_the_head(with_head):
    folder = with_head("qwen3_5_moe")
    head = [t for name, t in load_file(folder / "model.safetensors").items() if "mtp." in name]
    without, served = (report(folder, "--device=cpu", *flags) for flags in ([], [MTP]))
    assert f"{len(head)} of them would be skipped" in without
    assert "; 0 of them would be skipped" in served
    model = without.splitlines()[0]
    assert f"{model}, and an MTP head of {sum(t.numel() for t in head)} parameters" in served
    assert re.search(r"mtp\.fc\.weight +\[78, 156\] +BF16", served)
    # The model has one layer of full attention, and the head is another.
    kv = [int(re.findall(r"(\d+) bytes a token", text)[0]) for text in (without, served)]
    assert kv[1] == 2 * kv[0]


def test_the_heads_experts_stay_quantised(with_head, tmp_path):
    folder, _ = quantize(with_head("deepseek_v3"), tmp_path, BLOCKS)
    listed = report(folder, "--device=cpu", MTP)
    assert re.search(r"layers\.\{1-3\}\.mlp\.experts\S+up_proj\.weight .* F8_E4M3", listed)
