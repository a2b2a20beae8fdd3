"""After a failed update the old weights are served, or none: never partially updated ones."""

import os
import subprocess
import sys
import tempfile

import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc

import lockstep
from tests.e2e.checkpoints import bits, edit_config
from tests.harness.daemon import wait_until
from tests.python.equality import load
from tests.python.updates import PROMPT, ManualUpdate, fingerprint, in_flight, retrained, tensors_of

NORM = "model.norm.weight"
DIES_MIDWAY = """
import os, pathlib, sys, time, lockstep
from tests.python.updates import ManualUpdate, tensors_of
update = ManualUpdate(lockstep.Client(sys.argv[1]), tensors_of(pathlib.Path(sys.argv[2])))
update.send_bytes(len(update.data) // 2)
time.sleep(2)
os.kill(os.getpid(), 9)
"""


@pytest.fixture
def a(checkpoint):
    return checkpoint("qwen3_moe")


@pytest.fixture
def b(a, tmp_path):
    return retrained(a, tmp_path / "b")


def test_every_fault_of_a_manifest_is_listed_and_the_old_weights_serve(a, b, serve):
    client = serve(a, "--enable-rl")
    before = fingerprint(client)
    tensors = tensors_of(b)
    del tensors["lm_head.weight"]
    tensors |= {
        "stray\nname": torch.ones(1),
        "model.embed_tokens.weight": torch.ones(300, 78),
        "model.layers.0.input_layernorm.weight": torch.ones(78, dtype=torch.int32),
        "model.layers.2.mlp.experts.down_proj": torch.ones(11, 78, 29),
    }
    with pytest.raises(lockstep.InvalidRequestError) as caught:
        client.update_weights([*tensors.items(), (NORM, tensors[NORM])])
    assert str(caught.value).removeprefix("the weights are unchanged: ").split("; ") == [
        "model.norm.weight: listed twice",
        "model.embed_tokens.weight: shape [300, 78], expected [301, 78] "
        "(vocab_size in config.json)",
        "model.layers.0.input_layernorm.weight: type I32, expected BF16, F16 or F32",
        "model.layers.2.mlp.experts.down_proj: duplicates a weight "
        "that is given under another name",
        "stray\\nname: the model of config.json has no such tensor",
        "lm_head.weight: missing",
    ]
    assert client.generate(PROMPT, max_tokens=1).cached_tokens > 0
    assert fingerprint(client) == before


def truncated_shard(client, b):
    shards = b / "shards"
    load(b).save_pretrained(shards, max_shard_size="100KB")
    last = max(shards.glob("*.safetensors"))
    os.truncate(last, last.stat().st_size - 1)
    client.update_weights_from_disk(shards)


def corrupt_first_chunk(client, b):
    update = ManualUpdate(client, tensors_of(b))
    update.send_bytes(1000, corrupt=True)
    update.finish()


def one_more_layer(client, b):
    client.update_weights(tensors_of(b) | {"model.layers.3.input_layernorm.weight": torch.ones(78)})


def in_buffer(buffer, **info):
    def send(client, _):
        tensor = {"name": NORM, "dtype": "F32", "shape": [78]} | info
        ManualUpdate(client, {}, partial=True, buffers=buffer, tensors=[tensor]).finish()

    return send


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (truncated_shard, "truncated"),
        (corrupt_first_chunk, "the chunk at byte 0 does not match its checksum"),
        (lambda client, b: client.update_weights_from_disk(b / "absent"), "absent"),
        (lambda client, b: client.update_weights({}, partial=True), "none of the model's tensors"),
        (lambda client, b: client.update_weights(tensors_of(b), "v" * 257), "the limit is 256"),
        (one_more_layer, r"model\.layers\.3\.input_layernorm\.weight: past the last layer"),
        (in_buffer([{"shared_memory": "/lockstep-absent"}]), r"buffers\[0\]: /lockstep-absent"),
        (in_buffer([{"cuda_ipc_handle": bytes(64)}]), "needs a GPU"),
        (in_buffer([], offset=8), "an offset needs a shared buffer"),
        (in_buffer([], shape=[-78]), "negative size"),
        (in_buffer([], shape=[1 << 40, 1 << 40]), "too large"),
    ],
)
def test_a_failure_before_the_first_write_changes_nothing(a, b, serve, fail, message):
    client = serve(a, "--enable-rl")
    before = fingerprint(client)
    with pytest.raises(lockstep.LockstepError, match=message):
        fail(client, b)
    assert fingerprint(client) == before
    assert client.info().weight_version == "initial"


def midway(rest):
    def fail(client, b):
        update = ManualUpdate(client, tensors_of(b))
        update.send_bytes(len(update.data) // 2)
        rest(update)
        with pytest.raises(lockstep.LockstepError):
            update.finish()

    return fail


def killed_client(client, b):
    command = [sys.executable, "-c", DIES_MIDWAY, client.daemon.address, b]
    assert subprocess.run(command).returncode == -9


@pytest.mark.parametrize(
    ("fail", "logged"),
    [
        (killed_client, "the stream ended after"),
        (midway(lambda update: None), "the stream ended after"),
        (midway(lambda update: update.send_bytes(9, corrupt=True)), "does not match its checksum"),
        (midway(lambda update: update.send_bytes(len(update.data))), "more than the manifest's"),
        (midway(lambda update: update.send(manifest={})), "must be a chunk"),
        (midway(lambda update: update.call.exception()), "passed --update-idle-seconds"),
    ],
)
def test_a_failure_midway_serves_nothing_until_a_complete_update(a, b, serve, fail, logged):
    client = serve(a, "--enable-rl", f"--update-idle-seconds={1 if 'idle' in logged else 600}")
    daemon = client.daemon
    [expected] = client.generate(PROMPT, seed=1, ignore_eos=True, max_tokens=900).completions
    health = health_pb2_grpc.HealthStub(daemon.channel).Watch(health_pb2.HealthCheckRequest(), 600)
    assert next(health).status == health_pb2.HealthCheckResponse.SERVING
    waiting = in_flight(client, max_tokens=900)

    fail(client, b)
    assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
    wait_until(lambda: "not whole" in daemon.get("/health")[1])  # A stall shows before that.
    assert logged in daemon.log
    client.resume()
    steps = daemon.metric("iteration_tokens_total_count")
    assert daemon.get("/health")[0] == 503
    assert client.info().weight_hash == ""
    for call in (client.generate, client.score):
        with pytest.raises(lockstep.UnavailableError, match="complete update"):
            call(PROMPT)
    with pytest.raises(lockstep.LockstepError, match="needs whole weights"):
        client.update_weights({NORM: tensors_of(a)[NORM]}, partial=True)
    assert daemon.metric("iteration_tokens_total_count") == steps
    assert not waiting.done()

    client.update_weights_from_disk(a, "initial")
    assert next(health).status == health_pb2.HealthCheckResponse.SERVING
    [sample] = waiting.result().completions
    assert (sample.token_ids, bits(sample.logprobs)) == (
        expected.token_ids,
        bits(expected.logprobs),
    )
    assert len(sample.weight_versions) == 1


def test_tied_embeddings_that_differ_are_not_served(checkpoint, serve):
    client = serve(checkpoint("granitemoe"), "--enable-rl")
    state = load(checkpoint("granitemoe")).state_dict()
    state["lm_head.weight"] = state["lm_head.weight"] * 2
    with pytest.raises(lockstep.InvalidRequestError, match=r"unchanged.*tie_word_embeddings"):
        client.update_weights(state, transport="shared_memory")
    with pytest.raises(lockstep.InvalidRequestError, match=r"nothing is served.*tie_word_embed"):
        client.update_weights(state)


def test_requests_queue_behind_an_update_and_sigterm_ends_it(a, b, serve):
    client = serve(a, "--enable-rl", "--drain-seconds=0")
    daemon = client.daemon
    update = ManualUpdate(client, tensors_of(b))
    update.send_bytes(len(update.data) // 2)
    # A request that beats the update to the engine is answered, so send them until one waits.
    calls = []

    def one_waits():
        calls.append(daemon.start("Score", token_ids=PROMPT))
        return daemon.metric("num_requests_waiting") > 3

    wait_until(one_waits)
    daemon.process.terminate()
    assert daemon.process.wait(600) == 0
    assert calls[-1].exception() is not None
    with pytest.raises(lockstep.LockstepError):
        update.finish()


def test_declared_prediction_layers_are_skipped(a, serve, tmp_path):
    client = serve(edit_config(a, tmp_path / "mtp", num_nextn_predict_layers=1), "--enable-rl")
    before = fingerprint(client)
    one_more_layer(client, a)
    assert fingerprint(client) == before


def test_a_generator_that_reuses_its_buffer_is_refused(a, serve):
    def reusing():
        buffer = torch.empty(1 << 16)
        for name, tensor in tensors_of(a).items():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    with pytest.raises(ValueError, match="lies in the memory of"):
        serve(a, "--enable-rl").update_weights(reusing())


def test_a_shared_buffer_is_not_trusted_once_its_call_has_ended(a, serve, tmp_path):
    """The trainer steps on when the call fails, while the daemon may still be reading."""
    vocabulary = 1 << 21
    folder = edit_config(a, tmp_path / "wide", vocab_size=vocabulary)
    client = serve(folder, "--enable-rl", "--load-format=dummy", "--max-num-seqs=1")
    daemon = client.daemon

    def bytes_read():
        with open(f"/proc/{daemon.process.pid}/io") as counters:
            return int(counters.readline().split()[1])

    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        file.truncate(4 * vocabulary * 78)  # It is sparse.
        names = ["lm_head.weight", "model.embed_tokens.weight"]
        tensors = [{"name": name, "dtype": "F32", "shape": [vocabulary, 78]} for name in names]
        buffers = [{"shared_memory": os.path.basename(file.name)}]
        before = bytes_read()
        update = ManualUpdate(client, {}, partial=True, tensors=tensors, buffers=buffers)
        update.close()
        scanned = 2 * 4 * vocabulary * 78
        wait_until(lambda: bytes_read() > before + scanned + (8 << 20))
        update.call.cancel()
        wait_until(lambda: "update" in daemon.log.splitlines()[-1])
    assert "its buffers may have changed" in daemon.log
    assert daemon.get("/health")[0] == 503
