"""Holds an aligned model to a daemon's bits. tests/gpu.sh runs this file for every family."""

import argparse
import contextlib
import sys
import tempfile
import traceback
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

import lockstep
from lockstep import _native
from lockstep.torch import _devices, align, record_routes, token_logprobs
from tests.e2e import checkpoints
from tests.e2e.checkpoints import bits, random_tokens
from tests.families import FAMILIES
from tests.harness.daemon import BUILD, Daemon


def load(folder, dtype=torch.bfloat16):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).train()


def arrange(sequences, layout):
    """The model's inputs, and each sequence's row and first column."""
    if layout == "packed":
        starts = torch.tensor([0, *map(len, sequences)]).cumsum(0).tolist()
        inputs = {
            "input_ids": torch.tensor([[token for each in sequences for token in each]]),
            "position_ids": torch.cat([torch.arange(len(each)) for each in sequences])[None],
        }
        return inputs, [(0, start) for start in starts[:-1]]
    width = max(map(len, sequences))
    ids, mask = torch.zeros(2, len(sequences), width, dtype=torch.long)
    places = []
    for row, each in enumerate(sequences):
        spare = width - len(each)
        start = {"left": spare, "right": 0, "both": spare // 2}[layout]
        ids[row, start : start + len(each)] = torch.tensor(each)
        mask[row, start : start + len(each)] = 1
        places.append((row, start))
    return {"input_ids": ids, "attention_mask": mask}, places


def assert_equal_bits(
    model, client, temperature=1.0, layouts=("left", "packed"), lengths=(1, 61, 9), max_tokens=7
):
    """Samples, then compares log-probs, logits and routes. Returns a loss over the rollout."""
    prompts = [random_tokens(length, seed=length) for length in lengths]
    options = {"temperature": temperature, "return_routed_experts": True}
    groups = client.generate_batch(
        prompts, max_tokens=max_tokens, ignore_eos=True, seed=0, **options
    )
    samples = [group.completions[0] for group in groups]
    sequences = [prompt + each.token_ids for prompt, each in zip(prompts, samples, strict=True)]
    scores = [client.score(each, return_logits=True, **options) for each in sequences]
    routed = samples[0].routed_experts is not None
    device = next(model.parameters()).device

    loss = 0
    for layout in layouts:
        inputs, places = arrange(sequences, layout)
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        with record_routes(model) if routed else contextlib.nullcontext() as routes:
            logits = model(**inputs).logits
        logprobs = token_logprobs(logits[:, :-1], inputs["input_ids"][:, 1:], temperature)
        assert logprobs.requires_grad
        for i, (row, start) in enumerate(places):
            end = start + len(sequences[i]) - 1
            sampled = logprobs[row, end - max_tokens : end]
            assert bits(sampled.tolist()) == bits(samples[i].logprobs), (layout, i)
            assert bits(logits[row, start:end].tolist()) == bits(scores[i].logits), (layout, i)
            assert not routed or routes[i].tolist() == samples[i].routed_experts.tolist()
            loss = loss - sampled.mean()
    return loss


def assert_equal_through_training(model, client, temperature=1.0, transport="stream", **sizes):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    hashes = {client.info().weight_hash}
    for step in range(2):
        assert_equal_bits(model, client, temperature, **sizes).backward()
        optimizer.step()
        optimizer.zero_grad()
        hashes.add(client.update_weights(model.state_dict(), step, transport=transport).hash)
    assert len(hashes) == 3
    assert_equal_bits(model, client, temperature, **sizes)


@contextlib.contextmanager
def emulated_kernels():
    """CPU tensors go through the C ABI's CUDA path."""
    library = _native.load(str(BUILD / "tests/lib/liblockstep-emulated.so"))
    device = _devices.Device(library, "cuda", 0, _native.ffi.NULL)
    with mock.patch.object(_devices, "device_for", return_value=device):
        yield


def assert_equal_on_cuda(folder, emulated, *flags, transport="cuda_ipc", length=9, env=None):
    program = "lockstepd-emulated" if emulated else "lockstepd"
    flags = ["--device=cuda", "--dynamic-load-weight", "--num-kv-blocks=256", *flags]
    sizes = {"lengths": (1, length), "max_tokens": 2} if emulated else {"lengths": (1, 61, 9, 600)}
    with (
        Daemon(folder, *flags, program=program, env=env) as daemon,
        lockstep.Client(daemon.address) as client,
        emulated_kernels() if emulated else torch.cuda.stream(torch.cuda.Stream()),
    ):
        model = align(load(folder).to("cpu" if emulated else "cuda"), client)
        assert_equal_through_training(model, client, 0.7, transport, **sizes)


def check_family(family, emulated, flags, env):
    """Prints a line for each trial, and returns whether all passed."""
    trials = [("--enable-rl", "cuda_ipc"), ("--enable-rl=false", "cuda_ipc")]
    if emulated or torch.cuda.device_count() > 1:  # NCCL refuses two ranks on one GPU.
        trials.append(("--enable-rl", "nccl"))
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.write(folder, family, **checkpoints.cuda_sizes(family))
        for mode, transport in trials:
            name = f"{family} {mode}, updated over {transport}"
            try:
                with torch.cuda.device(1 if transport == "nccl" and not emulated else -1):
                    assert_equal_on_cuda(
                        folder, emulated, mode, *flags, transport=transport, env=env
                    )
            except Exception as error:
                traceback.print_exc()
                print(f"FAILED {name}: {error!r}", flush=True)
                passed = False
            else:
                print(f"{name}: equal in every bit", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulated", action="store_true")
    parser.add_argument("--families", choices=["all", "first", "rest"], default="all")
    # Torch has its own cuBLASLt and NCCL, and may not start with a toolkit's before them.
    parser.add_argument("--library-path", help="LD_LIBRARY_PATH, for the daemons alone")
    parser.add_argument("--daemon-flag", action="append", default=[], dest="flags")
    args = parser.parse_args()
    env = {"LD_LIBRARY_PATH": args.library_path} if args.library_path else None
    ordered = sorted(FAMILIES, key=lambda name: name != "qwen3_moe")
    families = {"all": ordered, "first": ordered[:1], "rest": ordered[1:]}[args.families]
    passed = [check_family(each, args.emulated, args.flags, env) for each in families]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
