"""Whatever stops the daemon from starting, it says so in one line that names the cause."""

import os
import re
import socket
import subprocess

import pytest
import torch

from tests.e2e.checkpoints import edit_config, edit_tensors
from tests.families import FAMILIES
from tests.harness.daemon import BIN, Daemon, clean_environment

GATE = "model.layers.2.mlp.gate.weight"


def failure(model, *flags, env=None, program="lockstepd"):
    command = [BIN / program, "--model", model, "--port=0", *map(str, flags)]
    run = subprocess.run(
        command, capture_output=True, text=True, env=clean_environment(env), timeout=120
    )
    assert run.returncode in (1, 2)
    *before, last = run.stderr.splitlines()
    assert " error " in last
    assert all(" info " in line for line in before)
    return last


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({GATE: None}, f"{GATE}: missing"),
        (
            {"model.layers.0.mlp.experts.4.up_proj.weight": None},
            "experts.4.up_proj.weight: missing",
        ),
        (
            {GATE: torch.zeros(5, 78)},
            f"{GATE}: shape [5, 78], expected [11, 78] (num_local_experts in config.json)",
        ),
        ({GATE: torch.zeros(11 * 78)}, f"{GATE}: shape [858], expected [11, 78]"),
        ({GATE: torch.zeros(11, 78, dtype=torch.int8)}, f"{GATE}: type I8"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.zeros(132)}, "q_proj.bias"),
        ({"two\nlines": torch.zeros(1)}, "two\\nlines"),
        (
            {"model.layers.0.mlp.experts.down_proj": torch.zeros(11, 78, 29)},
            "experts.down_proj: differs from model.layers.0.mlp.experts.0.down_proj.weight",
        ),
    ],
)
def test_a_bad_tensor(checkpoint, tmp_path, change, message):
    def edit(tensors):
        for name, tensor in change.items():
            tensors.pop(name) if tensor is None else tensors.update({name: tensor})

    assert message in failure(edit_tensors(checkpoint("qwen3_moe"), tmp_path / "bad", edit))


@pytest.mark.parametrize("experts", [[4, 1, 4], [0, 1, 11], [-1, 2, 3]])
def test_a_bad_row_in_a_table_of_experts(checkpoint, tmp_path, experts):
    def edit(tensors):
        tensors["model.layers.0.ffn.gate.tid2eid"][17] = torch.tensor(experts)

    line = failure(edit_tensors(checkpoint("deepseek_v4"), tmp_path / "bad", edit))
    assert f"tid2eid: token 17 has the experts {experts}; expected distinct ids below 11" in line


def test_a_truncated_file(checkpoint, tmp_path):
    file = edit_config(checkpoint("llama"), tmp_path / "cut") / "model.safetensors"
    os.truncate(file, file.stat().st_size - 1)
    line = failure(file.parent)
    assert "model.safetensors" in line
    assert "truncated" in line
    assert "model.norm.weight" in line


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", {"model_type": "mixtral"}, 'model_type is "mixtral"; the supported ones are'),
        (
            "llama",
            {"architectures": ["LlamaForTokenClassification"]},
            "LlamaForTokenClassification",
        ),
        ("llama", {"hidden_size": ...}, "hidden_size is missing"),
        ("llama", {"hidden_size": "78"}, 'hidden_size is "78"; expected an integer'),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads is 0"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads is 4"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ("llama", {"rms_norm_eps": -1}, "rms_norm_eps is -1"),
        ("llama", {"head_dim": 13}, "head_dim is 13"),
        ("llama", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, 'quant_method is "awq"'),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, 'rope_type is "longrope"'),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2}}, "merge the two"),
        ("llama", {"rope_parameters": {"factor": 4.0}}, "factor is 4.0; it needs a rope_type"),
        ("llama", {"rope_parameters": {"rope_theta": None}}, "rope_theta is null"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2e-38}}, "beyond fp32"),
        ("llama", {"num_hidden_layers": 10**7}, "layers is 10000000; the limit is 4096"),
        ("llama", {"head_dim": 10**6}, "head_dim is 1000000; the limit is 4096"),
        *((name, *each) for name, family in FAMILIES.items() for each in family.refused),
    ],
)
def test_a_bad_config(checkpoint, tmp_path, family, change, message):
    assert message in failure(edit_config(checkpoint(family), tmp_path / "bad", **change))


@pytest.mark.quick
def test_the_supported_families_are_those_that_the_tests_know(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "unknown"}')
    supported = re.search(r"the supported ones are (\w+(, \w+)*)", failure(tmp_path))[1]
    assert sorted(supported.split(", ")) == sorted(FAMILIES)


@pytest.mark.parametrize("target", ["gone", "generation_config.json"])
def test_a_broken_link_to_the_generation_config(checkpoint, tmp_path, target):
    link = edit_config(checkpoint("llama"), tmp_path / "bad") / "generation_config.json"
    link.unlink()
    link.symlink_to(target)
    assert f"{link}: " in failure(link.parent)


def test_an_unsupported_tokenizer_step(checkpoint, tmp_path):
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

    folder = edit_config(checkpoint("llama"), tmp_path / "bad")
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    assert "Lowercase" in failure(folder)


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (["--no-such-flag"], {}, "--no-such-flag"),
        (["--threads=0"], {}, '--threads is "0"'),
        (["--port=65536"], {}, '--port is "65536"'),
        (["--dtype=float16"], {}, '--dtype is "float16"; expected bfloat16|float32'),
        (["--moe-gate-fp32=maybe"], {}, '--moe-gate-fp32 is "maybe"'),
        (["--gpu-memory-utilization=90"], {}, '--gpu-memory-utilization is "90"'),
        ([], {"FD_ENABLE_RL": "2"}, 'FD_ENABLE_RL is "2"'),
        (["--enable-rl"], {"LOCKSTEP_ENABLE_RL": "y"}, 'LOCKSTEP_ENABLE_RL is "y"'),
        ([], {"LOCKSTEP_BLOCK_SIZE": "16k"}, 'LOCKSTEP_BLOCK_SIZE is "16k"'),
        (["--high-precision-norm"], {}, "--high-precision-norm: this llama model has no q/k"),
        (["--max-model-len=2049"], {}, "max_position_embeddings"),
        (["--max-model-len=100", "--num-kv-blocks=2"], {}, "--num-kv-blocks"),
        (["--device=cuda"], {"CUDA_VISIBLE_DEVICES": ""}, "--device cuda: "),
    ],
)
def test_a_bad_flag_or_variable(checkpoint, flags, env, message):
    assert message in failure(checkpoint("llama"), *flags, env=env)


def test_a_model_that_is_nowhere(tmp_path):
    assert "nobody/nothing" in failure("nobody/nothing", env={"HF_HUB_CACHE": str(tmp_path)})
    assert "config.json" in failure(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({}, "hidden_size is 78"), ({"hidden_size": 96, "intermediate_size": 64}, "head_dim is 26")],
)
def test_a_shape_that_cuda_does_not_take(checkpoint, tmp_path, change, message):
    folder = edit_config(checkpoint("llama"), tmp_path / "odd", **change)
    assert message in failure(folder, "--device=cuda", program="lockstepd-emulated")


def test_a_port_in_use(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        line = failure(checkpoint("llama"), "--port", port)
    assert f"127.0.0.1:{port}: Address already in use" in line


def test_a_port_that_another_daemon_has(checkpoint):
    with Daemon(checkpoint("llama")) as first:
        assert "already in use" in failure(
            checkpoint("llama"), "--port", first.address.split(":")[1]
        )
