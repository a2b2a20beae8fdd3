"""--dry-run tells from config.json what loading would need."""

import itertools
import json
import re
import subprocess

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.e2e.checkpoints import edit_config, edit_tensors
from tests.e2e.quantize import BLOCKS, MXFP4, quantize
from tests.families import FAMILIES, gpt_oss
from tests.families.deepseek_v4 import V4_FLASH
from tests.families.glm_moe_dsa import GLM_5
from tests.harness.daemon import BIN, clean_environment

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
RELEASES = {name: each for family in FAMILIES.values() for name, each in family.releases.items()}


def run(folder, *flags):
    command = [BIN / "lockstepd", "--dry-run", "--model", folder, *flags]
    return subprocess.run(
        command, capture_output=True, text=True, env=clean_environment(), timeout=120
    )


def report(folder, *flags):
    done = run(folder, *flags)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def folder_of(config, folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def gigabytes(text, part):
    return float(re.findall(rf"^  {part} +([\d.]+) GB", text, re.MULTILINE)[0])


def number(text, unit):
    return int(re.findall(rf"(\d+) {unit}", text)[0])


def unfold(numbers):
    if "..." in numbers:
        first, second, _, last = numbers.split(",")
        return range(int(first), int(last) + 1, int(second) - int(first))
    runs = [run.split("-") for run in numbers.split(",")]
    return [n for run in runs for n in range(int(run[0]), int(run[-1]) + 1)]


def shapes(text):
    found = {}
    for name, shape in re.findall(r"^  (\S+) +(\[.*\])", text, re.MULTILINE):
        parts = re.split("[{}]", name)
        choices = [unfold(part) if i % 2 else [part] for i, part in enumerate(parts)]
        for choice in itertools.product(*choices):
            found["".join(map(str, choice))] = json.loads(shape)
    return found


@pytest.mark.parametrize("name", RELEASES)
def test_a_published_model_suits_a_gpu_and_has_the_parameters_of_transformers(tmp_path, name):
    folder = folder_of(RELEASES[name].config, tmp_path)
    parameters = number(report(folder, "--device=cuda"), "parameters")
    assert float(f"{parameters / 1e9:.3g}") == RELEASES[name].billions
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    tensors = set(model.state_dict(keep_vars=True).values())  # A tied one counts once.
    assert parameters == sum(tensor.numel() for tensor in tensors if tensor.is_floating_point())


def test_glm_5(tmp_path):
    text = report(folder_of(GLM_5, tmp_path))
    parameters = number(text, "parameters")
    assert round(parameters / 1e9) == 744
    assert gigabytes(text, "weights") == pytest.approx(2 * parameters / 1e9, rel=1e-3)
    assert number(text, "bytes a token") == 78 * (512 + 64 + 128) * 2
    assert len(text.splitlines()) < 50

    experts = 75 * 256 * 3 * 2048 * 6144
    text = report(folder_of(GLM_5 | FP8, tmp_path), "--expert-parallel-size=8")
    expected = 2 * (parameters - experts) + experts / 8
    assert gigabytes(text, "weights") == pytest.approx(expected / 1e9, rel=5e-3)
    assert shapes(text)["model.layers.77.mlp.experts.255.up_proj.weight_scale_inv"] == [16, 48]


def test_deepseek_v4_flash(tmp_path):
    folder = folder_of(V4_FLASH | FP8 | {"expert_dtype": "fp4"}, tmp_path)
    (folder / "model.safetensors.index.json").write_text("{}")
    text = report(folder, "--expert-parallel-size=4")
    parameters, experts = number(text, "parameters"), 43 * 256 * 3 * 2048 * 4096
    assert round(parameters / 1e9) == 284
    expected = 2 * (parameters - experts) + experts / 4 * 17 / 32
    assert gigabytes(text, "weights") == pytest.approx(expected / 1e9, rel=5e-3)
    assert shapes(text)["layers.42.ffn.experts.255.w1.weight"] == [2048, 2048]
    assert shapes(text)["layers.42.ffn.experts.255.w1.scale"] == [2048, 128]
    assert shapes(text)["layers.42.attn.indexer.wq_b.weight"] == [8192, 1024]
    assert "layers.41.attn.indexer.wq_b.weight" not in shapes(text)
    assert len(text.splitlines()) < 70
    assert "No weights were checked" in text
    parts = ["weights", "activations", "KV cache", "sliding windows"]
    assert sum(gigabytes(text, p) for p in parts) == pytest.approx(
        gigabytes(text, "total"), abs=0.01
    )

    short = report(folder, "--expert-parallel-size=4", "--max-model-len=4096", "--dequantize")
    rope_tables = 2 * ((1 << 20) - 4096) * 64 * 4 / 1e9
    assert gigabytes(text, "activations") - gigabytes(short, "activations") >= rope_tables
    assert gigabytes(short, "weights") > 2.5 * gigabytes(text, "weights")


def fit(folder, *flags):
    """The given layout's KV cache on H100s, and the fewest that do, with their layouts."""
    text = report(folder, "--gpu-memory-gb=85", *flags).split("KV cache on GPUs")[1]
    own, fewest, rest = re.split(r"The fewest GPUs.*: (\d+)", text)
    layouts = re.findall(r"^  (--.*\d)  +(\d+) tokens", rest, re.MULTILINE)
    tokens = 0 if "no room" in own else number(own, "tokens")
    return tokens, int(fewest), {flags: int(count) for flags, count in layouts}


def test_tensor_parallelism_doubles_the_kv_cache_of_glm_4_5_air_on_four_h100s(tmp_path):
    folder = folder_of(RELEASES["GLM-4.5-Air"].config, tmp_path)
    by_experts = fit(folder, "--expert-parallel-size=4")[0]
    tokens, fewest, layouts = fit(folder, "--tensor-parallel-size=4")
    assert tokens >= 440_000 > 2 * by_experts > 0
    assert (fewest, layouts["--tensor-parallel-size 4"]) == (4, tokens)
    assert list(layouts.values()) == sorted(layouts.values(), reverse=True)
    assert "--expert-parallel-size 4" not in layouts  # Each of its caches is too short.
    assert fit(folder, "--max-model-len=4096")[1] == 3


def test_llama_70b_fits_four_h100s_and_not_two(tmp_path):
    folder = folder_of(RELEASES["Llama-3.1-70B"].config, tmp_path)
    text = report(folder, "--tensor-parallel-size=4")
    assert gigabytes(text, "weights") == pytest.approx(2 * 70.6 / 4, rel=2e-3)
    assert number(text, "bytes a token") == 80 * 2 * 2 * 128 * 2
    tokens, fewest, layouts = fit(folder, "--tensor-parallel-size=4")
    assert tokens > 3 * 131072
    assert (fewest, list(layouts)) == (3, ["--tensor-parallel-size 3"])
    assert fit(folder)[0] == 0
    assert "No layout of up to 128 GPUs" in report(folder, "--gpu-memory-gb=2")
    assert "would run on a CPU" in run(folder, "--gpu-memory-gb=85", "--device=cpu").stderr


def test_qwen3_5_35b_a3b(tmp_path):
    folder = folder_of(RELEASES["Qwen3.5-35B-A3B"].config, tmp_path)
    text = report(folder, "--max-num-seqs=100", "--num-state-snapshots=50")
    layer = "model.language_model.layers.38."
    assert shapes(text)[layer + "mlp.experts.gate_up_proj"] == [256, 1024, 2048]
    assert shapes(text)[layer + "linear_attn.in_proj_qkv.weight"] == [8192, 2048]
    assert shapes(text)["model.language_model.layers.39.self_attn.q_proj.weight"] == [8192, 2048]
    assert number(text, "bytes a token") == 20 << 10
    state = 30 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)
    assert number(text, "bytes each") == state
    assert gigabytes(text, "recurrent states") == pytest.approx(152 * state / 1e9, abs=1e-3)
    assert len(text.splitlines()) < 50


def test_qwen3_next_80b(tmp_path):
    listed = shapes(report(folder_of(RELEASES["Qwen3-Next-80B-A3B"].config, tmp_path)))
    assert listed["model.layers.46.linear_attn.in_proj_qkvz.weight"] == [12288, 2048]
    assert listed["model.layers.46.linear_attn.in_proj_ba.weight"] == [64, 2048]
    assert listed["model.layers.47.mlp.experts.511.up_proj.weight"] == [512, 2048]


def test_gpt_oss_20b(tmp_path):
    text = report(folder_of(gpt_oss.OSS_20B | gpt_oss.MXFP4, tmp_path))
    parameters, experts = number(text, "parameters"), 24 * 32 * 3 * 2880 * 2880
    expected = 2 * (parameters - experts) + experts * 17 / 32
    assert gigabytes(text, "weights") == pytest.approx(expected / 1e9, rel=5e-3)
    assert shapes(text)["model.layers.23.mlp.experts.gate_up_proj_blocks"] == [32, 5760, 90, 16]
    assert shapes(text)["model.layers.23.mlp.experts.down_proj_scales"] == [32, 2880, 90]
    assert number(text, "bytes a token") == 12 * 2 * 8 * 64 * 2


# These three are listed under the names of their published files.
@pytest.mark.parametrize("family", sorted({*FAMILIES} - {"deepseek_v4", "qwen3_5", "qwen3_5_moe"}))
def test_the_list_is_what_transformers_writes(checkpoint, family):
    tensors = load_file(checkpoint(family) / "model.safetensors")
    text = report(checkpoint(family))
    assert f"The checkpoint's {len(tensors)} tensors fit" in text
    assert shapes(text) == {name: list(tensor.shape) for name, tensor in tensors.items()}


def test_the_figures_are_those_of_a_daemon(serve, checkpoint, tmp_path):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "intermediate_size": 512}
    folder = edit_config(checkpoint("deepseek_v4"), tmp_path / "wide", **sizes, **MXFP4.config())
    flags = ["--load-format=dummy", "--device=cpu", "--num-kv-blocks=200000"]
    text, log = report(folder, *flags), serve(folder, *flags).daemon.log
    weights, pools = re.findall(r"([\d.]+) GB of weights; .* \(([\d.]+) GB\)", log)[0]
    assert gigabytes(text, "weights") == pytest.approx(float(weights), abs=0.006)
    both = gigabytes(text, "KV cache") + gigabytes(text, "sliding windows")
    assert both == pytest.approx(float(pools), abs=0.007)


def test_ranks_add_the_buffers_of_their_exchange(tmp_path):
    folder, step = folder_of(GLM_5, tmp_path), "--max-num-batched-tokens=1024"
    alone = gigabytes(report(folder, step), "activations")
    gathered_rows = 8 * 1024 * 8 * 6144 * 2 / 1e9
    text = report(folder, step, "--expert-parallel-size=8")
    assert gigabytes(text, "activations") > alone + gathered_rows
    assert "86 of each layer's 256 experts" in report(folder, "--expert-parallel-size=3")


def test_it_checks_the_headers(checkpoint, tmp_path):
    quantized, _ = quantize(checkpoint("qwen3_moe"), tmp_path, BLOCKS)
    assert "tensors fit" in report(quantized)
    name = "model.layers.2.mlp.experts.3.down_proj.weight_scale_inv"
    done = run(edit_tensors(quantized, tmp_path / "bad", lambda tensors: tensors.pop(name)))
    assert done.returncode == 1
    assert f"{name}: missing" in done.stderr
    assert shapes(done.stdout)[name] == [5, 1]
    assert "11 experts a layer" in run(quantized, "--expert-parallel-size=12").stderr


def test_it_refuses_what_could_not_start(checkpoint):
    folder = checkpoint("llama")
    assert "on CPUs" in report(folder)
    assert "hidden_size is 78; a GPU needs a multiple of 16" in run(folder, "--device=cuda").stderr
    assert "holds only 32 tokens" in run(folder, "--num-kv-blocks=2", "--max-model-len=99").stderr
