"""Weights that are not finite, or that change while they are read, are never served."""

import contextlib
import math
import mmap
import os
import re
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import lockstep
from lockstep import _tensors
from tests.e2e import checkpoints
from tests.e2e.quantize import BLOCKS, MXFP4, fuse_experts, quantize
from tests.e2e.test_quantized import WHOLE_BLOCKS
from tests.e2e.test_startup_errors import failure
from tests.python.equality import emulated_kernels
from tests.python.updates import ManualUpdate, fingerprint, retrained, tensors_of

GATE = "model.layers.0.mlp.gate.weight"
NORM = "model.norm.weight"
LAST_EXPERT = "model.layers.2.mlp.experts.10.up_proj.weight"
RANKS = "--expert-parallel-size=2"
# The least fp32 number that bf16 rounds up to infinity, and the one before it.
TOO_LARGE, LARGEST = torch.tensor([0x7F7F8000, 0x7F7F7FFF], dtype=torch.int32).view(torch.float32)


@pytest.fixture(autouse=True)
def careless_client(monkeypatch):
    """Ours looks for NaN before it sends a stream. Other clients do not."""
    monkeypatch.setattr(_tensors, "is_finite", lambda _: True)


def planted(tensors, name, index, value, dtype=None):
    tensor = tensors[name].to(dtype, copy=True)
    (tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor)[index] = value
    return tensors | {name: tensor}


@contextlib.contextmanager
def refused(outcome, name, index, value):
    message = f"{name}: element {list(index)} is {value}"
    with pytest.raises(lockstep.InvalidRequestError, match=f"{outcome}.*{re.escape(message)}"):
        yield


def from_disk(client, tensors):
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, Path(folder) / "model.safetensors")
        return client.update_weights_from_disk(folder)


def shared(client, tensors):
    return client.update_weights(tensors, transport="shared_memory")


@pytest.mark.parametrize("flags", [[], [RANKS]], ids=["alone", "ranks"])
def test_a_value_that_is_not_finite_is_named_on_every_path(checkpoint, serve, tmp_path, flags):
    old = checkpoint("qwen3_moe")
    client = serve(old, "--enable-rl", *flags)
    before = fingerprint(client)
    new = tensors_of(retrained(old, tmp_path / "new"))
    fused = dict(new)
    fuse_experts(fused)
    for tensors, name, index, value, dtype, shown in [
        (new, NORM, (77,), math.nan, None, "NaN"),
        (new, GATE, (2, 0), math.inf, torch.float32, "infinity"),
        (new, "model.embed_tokens.weight", (300, 77), -math.inf, None, "-infinity"),
        (new, LAST_EXPERT, (1, 2), math.nan, torch.float16, "NaN"),
        (new, LAST_EXPERT, (3, 4), -math.inf, torch.float16, "-infinity"),
        (new, LAST_EXPERT, (5, 6), -TOO_LARGE, torch.float32, "-3.39618e+38, which rounds to inf"),
        (fused, "model.layers.2.mlp.experts.gate_up_proj", (9, 40, 3), math.nan, None, "NaN"),
    ]:
        bad = planted(tensors, name, index, value, dtype)
        for send in (from_disk, shared):
            with refused("the weights are unchanged", name, index, shown):
                send(client, bad)
        assert fingerprint(client) == before
        with refused("nothing is served", name, index, shown):
            client.update_weights(bad)
        assert client.daemon.get("/health")[0] == 503
        client.update_weights_from_disk(old)


def test_the_largest_finite_values_are_accepted(checkpoint, serve):
    client = serve(checkpoint("qwen3_moe"), "--enable-rl")
    tensors = tensors_of(checkpoint("qwen3_moe"))
    for name, value, dtype in [
        (GATE, TOO_LARGE, torch.float32),  # The gate stays in fp32.
        (LAST_EXPERT, -LARGEST, torch.float32),
        (LAST_EXPERT, torch.finfo(torch.bfloat16).max, None),
        (LAST_EXPERT, torch.finfo(torch.float16).min, torch.float16),
    ]:
        before = client.info().weight_hash
        assert shared(client, planted(tensors, name, (0, 0), value, dtype)).hash != before


def test_an_element_is_found_in_a_later_piece_of_a_large_tensor(checkpoint, serve, tmp_path):
    folder = checkpoints.edit_config(checkpoint("qwen3_moe"), tmp_path / "wide", vocab_size=20_000)
    client = serve(folder, "--enable-rl", "--load-format=dummy")
    head = {"lm_head.weight": torch.zeros(20_000, 78)}
    with refused("nothing is served", "lm_head.weight", (19_998, 5), "NaN"):
        client.update_weights(planted(head, "lm_head.weight", (19_998, 5), math.nan), partial=True)


@pytest.mark.parametrize("flags", [[], ["--dequantize"]], ids=["kept", "dequantized"])
@pytest.mark.parametrize("form", [BLOCKS, MXFP4], ids=["fp8", "mxfp4"])
def test_codes_scales_and_their_products_must_be_finite(serve, tmp_path, form, flags):
    family = "qwen3_moe" if form is BLOCKS else "deepseek_v4"
    source = checkpoints.write(tmp_path / "source", family, **WHOLE_BLOCKS)
    folder, _ = quantize(source, tmp_path, form)
    client = serve(folder, "--dynamic-load-weight", *flags)
    before, good = fingerprint(client), tensors_of(folder)
    codes = max(name for name in good if ".experts." in name and name.endswith(".weight"))
    scales = codes.removesuffix("weight") + form.scale_name
    zeros = good | {codes: torch.zeros_like(good[codes])}
    if form is BLOCKS:
        huge = planted(zeros, scales, (1, 0), 2.0**120)
        cases = [
            (planted(good, codes, (17, 3), 0xFF), codes, (17, 3), "NaN"),
            (planted(good, scales, (1, 0), math.inf), scales, (1, 0), "infinity"),
            (planted(huge, codes, (17, 3), 0x78), codes, (17, 3), "256, which its scale of"),
        ]
        harmless = planted(huge, codes, (17, 3), 0x77)
    else:
        huge = planted(zeros, scales, (17, 0), 254)
        cases = [
            (planted(good, scales, (17, 0), 255), scales, (17, 0), "NaN"),
            (planted(huge, codes, (17, 3), 0x40), codes, (17, 3), "2, which its scale of"),
        ]
        harmless = planted(huge, codes, (17, 3), 0x33)
    for bad, *fault in cases:
        with refused("the weights are unchanged", *fault):
            from_disk(client, bad)
        assert fingerprint(client) == before
        with refused("nothing is served", *fault):
            client.update_weights(bad)
        client.update_weights_from_disk(folder)
    from_disk(client, harmless)


def test_values_are_checked_after_a_mapping(checkpoint, serve, tmp_path):
    mapping = tmp_path / "half.aoa"
    mapping.write_text(f"router^T -> {GATE}, dtype='float16'\n")
    client = serve(checkpoint("qwen3_moe"), "--enable-rl", f"--aoa-config={mapping}")
    tensors = tensors_of(checkpoint("qwen3_moe"))
    tensors["router"] = tensors.pop(GATE).T.contiguous()
    with refused("the weights are unchanged", GATE, (2, 5), "infinity"):
        from_disk(client, planted(tensors, "router", (5, 2), 1e5))


def test_values_from_a_gpu_are_checked(checkpoint, serve):
    folder = checkpoint("qwen3_moe", cuda_sizes=True)
    flags = [
        "--device=cuda",
        "--num-kv-blocks=8",
        "--max-num-seqs=2",
        "--max-num-batched-tokens=16",
    ]
    client = serve(folder, "--enable-rl", RANKS, *flags, program="lockstepd-emulated")
    name = max(name for name in tensors_of(folder) if ".experts." in name)  # Rank 1 holds it.
    bad = planted(tensors_of(folder), name, (1, 2), math.nan)
    with emulated_kernels():
        for transport, outcome in [("cuda_ipc", "unchanged"), ("nccl", "nothing is served")]:
            with refused(outcome, name, (1, 2), "NaN"):
                client.update_weights(bad, transport=transport)
        client.update_weights(tensors_of(folder), transport="nccl")


def test_a_checkpoint_with_nan_does_not_start(checkpoint, tmp_path):
    def poison(tensors):
        tensors[NORM][3] = math.nan

    folder = checkpoints.edit_tensors(checkpoint("qwen3_moe"), tmp_path / "nan", poison)
    assert f"{NORM}: element [3] is NaN" in failure(folder)


ROWS = 1 << 19
HEAD_BYTES = 4 * ROWS * 78


@pytest.fixture
def wide(checkpoint, serve, tmp_path):
    folder = checkpoints.edit_config(checkpoint("qwen3_moe"), tmp_path / "wide", vocab_size=ROWS)
    return serve(folder, "--enable-rl", "--load-format=dummy", "--max-num-seqs=1")


@contextlib.contextmanager
def stopped_in_a_reading(process, start, second=False):
    """Gives the future of `start`. If the daemon gets too far before it stops, it tries again."""

    def bytes_read():
        return int(Path(f"/proc/{process.pid}/io").read_text().split()[1])

    while True:
        before, call = bytes_read() + second * HEAD_BYTES, start()
        while bytes_read() < before + (4 << 20):
            assert not call.done() or call.exception() is None
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        try:
            if bytes_read() < before + HEAD_BYTES:
                yield call
                return
        finally:
            process.send_signal(signal.SIGCONT)
        call.result()


def test_a_file_that_is_rewritten_while_it_is_read_is_refused(wide, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"lm_head.weight": torch.zeros(ROWS, 78)}, path)

    def start():
        return pool.submit(wide.update_weights_from_disk, tmp_path, partial=True)

    with (
        ThreadPoolExecutor() as pool,
        stopped_in_a_reading(wide.daemon.process, start) as call,
        path.open("r+b") as file,
    ):
        file.seek(-HEAD_BYTES, os.SEEK_END)
        file.write(b"\1")
    assert re.search("unchanged.*model.safetensors: changed while", str(call.exception()))


def test_a_file_that_is_removed_in_the_second_reading_is_served(wide, tmp_path):
    path, tensors = tmp_path / "model.safetensors", {"lm_head.weight": torch.zeros(ROWS, 78)}
    save_file(tensors, path)

    def start():
        return pool.submit(wide.update_weights_from_disk, tmp_path, partial=True)

    with (
        ThreadPoolExecutor() as pool,
        stopped_in_a_reading(wide.daemon.process, start, second=True) as call,
    ):
        path.unlink()
    assert call.result() == wide.update_weights(tensors, partial=True)


def test_shared_memory_that_is_rewritten_while_it_is_read_is_refused(wide):
    """Through a mapping, which leaves the buffer's time as it was."""

    def start():
        tensors = [{"name": "lm_head.weight", "dtype": "F32", "shape": [ROWS, 78]}]
        buffers = [{"shared_memory": os.path.basename(file.name)}]
        update = ManualUpdate(wide, {}, partial=True, tensors=tensors, buffers=buffers)
        update.close()
        return update.call

    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        file.truncate(HEAD_BYTES)
        with mmap.mmap(file.fileno(), HEAD_BYTES) as memory:
            memory[0] = 1
            with stopped_in_a_reading(wide.daemon.process, start) as call:
                memory[0] = 2
            assert re.search("nothing is served.*lm_head.weight: changed", str(call.exception()))
