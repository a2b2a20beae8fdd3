"""`lockstep verify` against a replay, and what it says of a fault."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

from tests.e2e.calls import emulated
from tests.e2e.checkpoints import edit_config, edit_tensors
from tests.e2e.test_cli import lockstep
from tests.harness.daemon import Daemon

PROMPT = [11, 12, 13]
SMALL = ["--token-ids=11,12,13", "--max-tokens=4", "-n2", "--seed=0"]


def verify(server, replay, *flags, status=0):
    return lockstep(server, "verify", *SMALL, f"--replay={replay.address}", *flags, status=status)


def flip(source, target, name, index):
    """A copy of the checkpoint in which those elements differ in their lowest bit."""

    def edit(tensors):
        tensors[name].view(torch.int16)[index] ^= 1

    return edit_tensors(source, target, edit)


@contextlib.contextmanager
def faulty_device(sound, faulty, is_faulty=lambda rpc, request: True):
    """The address of a daemon that claims the weights of `sound`, and computes some calls with
    those of `faulty`, as one with a bad memory cell would."""
    hashes = [each.call("GetServerInfo").weight_hash.encode() for each in (faulty, sound)]
    own_id = sound.call("GetServerInfo").instance_id.encode()

    class Proxy(grpc.GenericRpcHandler):
        def service(self, details):
            def forward(request, _):
                daemon = faulty if is_faulty(details.method.split("/")[-1], request) else sound
                reply = daemon.channel.unary_unary(details.method)(request)
                return reply.replace(*hashes).replace(own_id, own_id[::-1])

            return grpc.unary_unary_rpc_method_handler(forward)

    proxy = grpc.server(ThreadPoolExecutor(4), [Proxy()])
    port = proxy.add_insecure_port("127.0.0.1:0")
    proxy.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        proxy.stop(None)


def test_a_gpu_passes_against_its_replay_and_a_fault_in_it_is_named(checkpoint, tmp_path):
    folder = checkpoint("qwen3_moe", cuda_sizes=True)
    flipped = flip(folder, tmp_path / "m", "model.layers.1.self_attn.v_proj.weight", (..., 5))
    with (
        emulated(folder, "--enable-rl") as gpu,
        emulated(flipped, "--enable-rl") as bad_gpu,
        Daemon(folder, "--enable-rl", "--arithmetic=hopper") as replay,
    ):
        assert "0 of 8 log-probs differ" in verify(gpu.address, replay).stdout
        with faulty_device(gpu, bad_gpu) as address:
            run = verify(address, replay, status=1)
            report = json.loads(verify(address, replay, "--json", status=1).stdout)
    assert "The first value that differs is layers.1.attn.v at position 0." in run.stdout
    assert "the server and the replay disagree" in run.stderr
    expected = {"layer": 1, "name": "layers.1.attn.v", "position": 0, "decode_only": False}
    assert report["first_difference"] == expected
    assert report["token_ids"][: len(PROMPT)] == PROMPT[: len(report["token_ids"])]


@pytest.fixture(scope="module")
def sound_but_for_the_prompt(checkpoint, tmp_path_factory):
    """It has another embedding for every token that the prompt lacks."""
    folder = checkpoint("qwen3_moe")
    rows = torch.ones(json.loads((folder / "config.json").read_text())["vocab_size"], dtype=bool)
    rows[PROMPT] = False
    flipped = flip(folder, tmp_path_factory.mktemp("f") / "m", "model.embed_tokens.weight", rows)
    with Daemon(flipped, "--enable-rl") as running:
        yield running


@pytest.mark.quick
@pytest.mark.parametrize("replayed", [True, False], ids=["with a replay", "alone"])
def test_a_fault_of_decoding_alone_is_named(daemon, sound_but_for_the_prompt, replayed):
    def decodes(rpc, request):
        return rpc == "Generate" or (rpc == "Trace" and daemon.parse(rpc, request).decode_tokens)

    flags = [*SMALL, f"--replay={daemon.address}"] if replayed else SMALL
    with faulty_device(daemon, sound_but_for_the_prompt, decodes) as address:
        run = lockstep(address, "verify", *flags, status=1)
    assert "is embedding at position 3, and only when the server decodes" in run.stdout


def test_a_fault_after_the_logits_is_named(daemon, sound_but_for_the_prompt):
    with faulty_device(daemon, sound_but_for_the_prompt, lambda rpc, _: rpc != "Trace") as address:
        report = json.loads(verify(address, daemon, "--json", status=1).stdout)
    expected = {"layer": None, "name": "head.logprob", "position": 3, "decode_only": False}
    assert report["first_difference"] == expected


def test_a_fault_that_no_trace_repeats_gets_no_name(daemon, sound_but_for_the_prompt):
    with faulty_device(daemon, sound_but_for_the_prompt, lambda rpc, _: rpc == "Generate") as at:
        run = verify(at, daemon, status=1)
        assert json.loads(verify(at, daemon, "--json", status=1).stdout)["first_difference"] is None
    assert "A sample differs at position 3, but no traced value does" in run.stdout


def test_a_replay_that_cannot_agree_is_refused(
    daemon, checkpoint, sound_but_for_the_prompt, tmp_path
):
    folder = checkpoint("qwen3_moe")
    other_epsilon = edit_config(folder, tmp_path / "m", rms_norm_eps=0.5)
    with Daemon(other_epsilon, "--enable-rl") as replay:
        run = verify(daemon.address, replay, status=1)
        assert "rms_norm_eps is 1e-06 on the server and 0.5 on the replay" in run.stderr
    with Daemon(folder, "--enable-rl", "--arithmetic=ampere") as replay:
        run = verify(daemon.address, replay, status=1)
        assert "the arithmetic is fma on the server and ampere on the replay" in run.stderr
    assert "the server itself" in verify(daemon.address, daemon, status=1).stderr
    assert "weight_hash is" in verify(daemon.address, sound_but_for_the_prompt, status=1).stderr


def test_the_replay_gets_only_its_own_key(daemon, checkpoint, tmp_path):
    key = tmp_path / "key"
    key.write_text("a-key-for-the-replay\n")
    with Daemon(checkpoint("qwen3_moe"), "--enable-rl", f"--api-key-file={key}") as replay:
        run = verify(daemon.address, replay, f"--api-key-file={key}", status=1)
        assert run.stderr.startswith("lockstep: --replay: ")
        verify(daemon.address, replay, f"--replay-api-key-file={key}")
