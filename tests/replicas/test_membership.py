"""Which replicas get requests: those that agree, and hold the current weights."""

import pickle
import subprocess
import sys

import grpc
import pytest

import lockstep
from tests.e2e.calls import PROMPT
from tests.e2e.checkpoints import random_tokens
from tests.python.updates import tensors_of
from tests.replicas.fleet import states

NORM = "model.norm.weight"
PROMPTS = [random_tokens(6, seed) for seed in range(6)]


def labels(client):
    """Of a batch that is spread over every replica that may take it."""
    groups = client.generate_batch(PROMPTS, max_tokens=2)
    spans = (span for group in groups for span in group.completions[0].weight_versions)
    return {lockstep.Weights(span.weight_version, span.weight_hash) for span in spans}


def test_groups_stay_together_and_the_load_is_shared(fleet):
    replicas = fleet()
    client, short = replicas.client(), {"max_tokens": 1, "ignore_eos": True}
    client.generate_batch([PROMPT] * 40, n=2, **short)
    assert sorted(replicas.tokens()) == [0, 80]

    replicas, chat = fleet(), random_tokens(40)
    client = replicas.client()
    for turn in range(12):
        chat += client.generate(chat, **short).completions[0].token_ids + random_tokens(9, turn)
    assert sorted(replicas.tokens()) == [0, 12]


def test_a_replica_that_restarts_unseen_is_stale_until_a_complete_update(fleet, new):
    replicas = fleet()
    sender, reader = replicas.client(), replicas.client()
    labels(reader)  # It knows only the first weights, which the restart brings back.
    weights = sender.update_weights_from_disk(new, "1")
    replicas.restart(0)
    for client in (reader, sender, replicas.client()):
        assert labels(client) == {weights}
        assert states(client) == ["stale", "serving"]
    assert f"the current weights are '1' with hash {weights.hash}" in sender.replicas()[0].reason

    part = {NORM: tensors_of(new)[NORM] * 2}
    sender.update_weights(part, "2", partial=True)
    update_id = sender.begin_update()
    sender.update_weights(part, update_id=update_id)
    sender.commit_update(update_id, "3", partial=True)
    weights = sender.set_weight_version("4")
    replicas.alone(0).update_weights(part, "behind the client's back", partial=True)
    assert labels(reader) == {weights}
    assert replicas.tokens()[0] == 0

    weights = sender.update_weights(tensors_of(new), "5")
    assert states(reader) == ["serving", "serving"]
    assert labels(reader) == {weights}
    assert replicas.tokens()[0] > 0

    for index in range(2):
        replicas.restart(index)
    with pytest.raises(lockstep.UnavailableError, match=r"is stale .*send a complete update"):
        labels(reader)
    assert reader.wait_until_ready().weight_hash == ""


def test_a_replica_that_has_the_current_weights_rejoins_under_their_name(fleet):
    replicas = fleet()
    client = replicas.client()
    weights = client.set_weight_version("renamed")
    replicas.restart(0)
    replicas.kill(1)
    assert labels(client) == {weights}
    assert client.score(PROMPT).weight_version == "renamed"


def test_a_daemon_refuses_a_call_for_another_instance_and_a_bad_clock(fleet):
    [daemon] = fleet(1).daemons
    for path, metadata, code in [
        ("Inference/Score", ("lockstep-instance-id", "earlier"), "UNAVAILABLE"),
        ("Control/Pause", ("lockstep-instance-id", "earlier"), "UNAVAILABLE"),
        ("Control/SetWeightVersion", ("lockstep-update-clock", "soon"), "INVALID_ARGUMENT"),
    ]:
        with pytest.raises(grpc.RpcError) as caught:
            daemon.channel.unary_unary(f"/lockstep.v1.{path}")(b"", metadata=[metadata])
        assert caught.value.code().name == code
        assert metadata[1] in caught.value.details()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--lm-head-fp32", "the numerics differ: .*head.* at 127"),
        ("--arithmetic=hopper", "arithmetic is hopper at .* and fma at"),
        ("--max-model-len=100", "max_model_len is 100 at"),
    ],
)
def test_replicas_that_differ_are_refused_with_the_cause(fleet, checkpoint, flag, cause):
    replicas = fleet(folder=checkpoint("qwen3_moe", cuda_sizes=True))
    earlier = replicas.client()
    labels(earlier)
    replicas.restart(1, flag)
    for call in (lockstep.Client.info, lockstep.Client.wait_until_ready, labels):
        with pytest.raises(lockstep.LockstepError, match=cause):
            call(replicas.client())
    labels(earlier)
    assert (states(earlier), replicas.tokens()[1]) == (["serving", "refused"], 0)


def test_replicas_with_different_weights_are_refused_until_an_update(fleet, old, new):
    replicas = fleet(1)
    replicas.daemons += fleet(1, folder=new).daemons
    client = replicas.client()
    hashes = [replicas.alone(index).info().weight_hash for index in range(2)]
    with pytest.raises(lockstep.LockstepError, match="weights differ: .*{}.*{}".format(*hashes)):
        labels(client)
    assert {client.update_weights_from_disk(old)} == labels(client)


def test_bad_lists_are_refused(fleet, tmp_path):
    (key := tmp_path / "key").write_text("a-long-enough-secret")
    [daemon] = fleet(1, f"--api-key-file={key}").daemons
    address = daemon.address
    with (
        lockstep.Client([address, f"ipv4:{address}"], api_key=key.read_text()) as client,
        pytest.raises(lockstep.LockstepError, match=f"{address} and ipv4:.* lead to one daemon"),
    ):
        client.generate(PROMPT)
    with lockstep.Client([address]) as client, pytest.raises(lockstep.LockstepError) as caught:
        client.wait_until_ready()
    assert caught.value.code == "UNAUTHENTICATED"
    for addresses, message in [([], "a list of one or more"), ([address] * 2, "2 times")]:
        with pytest.raises(ValueError, match=message):
            lockstep.Client(addresses)
    with pytest.raises(ValueError, match="replica_timeout is 0"):
        lockstep.Client([address], replica_timeout=0)


def test_a_client_may_be_pickled_before_use_and_left_open_at_exit(fleet):
    client = pickle.dumps(fleet().client())
    program = f"import pickle; print(len(pickle.loads({client}).generate([1], n=2).completions))"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "2\n", "")
