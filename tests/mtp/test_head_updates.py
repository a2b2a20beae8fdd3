"""An update may bring the MTP head or leave it out, and no hash or sample shows which."""

import json
import shutil
from dataclasses import dataclass

import pytest
import torch

import lockstep
from tests.e2e.calls import essence
from tests.e2e.checkpoints import edit_tensors
from tests.e2e.test_load import COLD
from tests.harness.daemon import Daemon
from tests.mtp.drafts import PROMPTS, counted, mtp_flag
from tests.python.equality import emulated_kernels
from tests.python.updates import ManualUpdate, retrained, tensors_of

FLAGS = ["--enable-rl", "--threads=1", COLD, mtp_flag(2)]
CUDA = [*FLAGS, "--device=cuda", "--num-kv-blocks=8", "--max-num-seqs=2"]
RANKS = pytest.mark.parametrize(
    "ranks",
    [[], ["--expert-parallel-size=2"], ["--tensor-parallel-size=2"]],
    ids=["one", "ep", "tp"],
)
HEAD = "model.layers.2."
PROJECTION = HEAD + "eh_proj.weight"


@dataclass(frozen=True)
class Behaviour:
    weight_hash: str
    samples: list
    counts: list  # Only these depend on the head.


def behaviour(client, tokens=30):
    # A penalty rules out overlap scheduling, so a GPU drafts in the same steps as a CPU.
    sampling = {"seed": 1, "max_tokens": tokens, "presence_penalty": 0.01}
    results = [counted(client.daemon, prompt, **sampling) for prompt in PROMPTS]
    samples, counts = zip(*results, strict=True)
    return Behaviour(client.info().weight_hash, list(map(essence, samples)), list(counts))


def part(folder, head):
    return {n: t for n, t in tensors_of(folder).items() if n.startswith(HEAD) == head}


@pytest.fixture(scope="module")
def folders(with_head, tmp_path_factory):
    """By the version of the model, and then that of its head."""
    root, first = tmp_path_factory.mktemp("versions"), with_head("glm4_moe", True, True)
    second = retrained(first, root / "bb")
    return {
        "aa": first,
        "bb": second,
        "ab": edit_tensors(first, root / "ab", lambda t: t.update(part(second, head=True))),
        "ba": edit_tensors(second, root / "ba", lambda t: t.update(part(first, head=True))),
    }


@pytest.fixture(scope="module")
def cold(folders):
    """What a start from each folder gives."""
    found = {}
    for name, folder in folders.items():
        with Daemon(folder, *FLAGS) as daemon, lockstep.Client(daemon.address) as client:
            client.daemon = daemon
            found[name] = behaviour(client)
    assert len({str(each.counts) for each in found.values()}) == len(found)
    return found


def test_the_head_changes_no_hash_fingerprint_or_sample(serve, folders, cold):
    plain, drafting = serve(folders["aa"], "--enable-rl"), serve(folders["aa"], *FLAGS)
    assert plain.info().numerics_fingerprint == drafting.info().numerics_fingerprint
    assert plain.info().weight_hash == cold["aa"].weight_hash == cold["ab"].weight_hash
    assert cold["aa"].samples == cold["ab"].samples
    assert cold["aa"].weight_hash != cold["ba"].weight_hash


@RANKS
def test_each_path_takes_the_head_or_leaves_it(serve, folders, cold, tmp_path, ranks):
    local, source = tmp_path / "local", tmp_path / "published"
    client = serve(folders["aa"], *FLAGS, *ranks, f"--local-checkpoint-dir={local}")
    headless = edit_tensors(
        folders["aa"], tmp_path / "headless", lambda t: list(map(t.pop, part(folders["aa"], True)))
    )

    def in_parts(*parts):
        update_id = client.begin_update()
        for tensors in parts:
            client.update_weights(tensors, update_id=update_id)
        client.commit_update(update_id)

    def pull(folder):
        shutil.copytree(folder, source / "weight_v000001")
        client.pull_weights(source, 1)
        client.update_weights_from_disk(local)

    a, b = part(folders["aa"], head=False), part(folders["bb"], head=False)
    head_a, head_b = part(folders["aa"], head=True), part(folders["bb"], head=True)
    for expected, update in [
        ("ba", lambda: client.update_weights(b)),
        ("ab", lambda: client.update_weights(a | head_b)),
        ("bb", lambda: client.update_weights(b, "same", transport="shared_memory")),
        ("ba", lambda: client.update_weights(head_a, "same", partial=True)),
        ("bb", lambda: client.update_weights_from_disk(folders["bb"])),
        ("ab", lambda: client.update_weights_from_disk(headless)),
        ("ba", lambda: in_parts(head_a, b)),
        ("aa", lambda: in_parts(a)),
        ("bb", lambda: pull(folders["bb"])),
    ]:
        update()
        assert behaviour(client) == cold[expected]


@RANKS
def test_the_head_outlasts_a_sleep_that_discards_the_weights(serve, folders, cold, ranks):
    client = serve(folders["aa"], *FLAGS, *ranks)
    client.update_weights(tensors_of(folders["ab"]))
    for _ in range(2):
        client.sleep(2)
    client.wake()
    assert client.daemon.get("/health")[0] == 503
    client.update_weights(part(folders["bb"], head=False))
    assert behaviour(client) == cold["bb"]

    client.sleep(2)
    client.update_weights(tensors_of(folders["aa"]))
    client.wake()
    assert behaviour(client) == cold["aa"]


@RANKS
def test_so_it_does_on_a_gpu_that_takes_broadcasts(serve, folders, ranks):
    expected = {
        name: behaviour(serve(folders[name], *FLAGS, "--arithmetic=hopper"), tokens=8)
        for name in ("ba", "bb")
    }
    assert expected["ba"] != expected["bb"]
    client = serve(folders["aa"], *CUDA, *ranks, program="lockstepd-emulated")
    with emulated_kernels():
        client.update_weights(tensors_of(folders["ab"]), transport="nccl")
        client.sleep(1)
        client.sleep(2)
        client.update_weights(part(folders["bb"], head=False), transport="nccl")
    client.wake()
    assert behaviour(client, tokens=8) == expected["bb"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({PROJECTION: torch.ones(48, 48)}, r"shape \[48, 48\], expected \[48, 96\]"),
        ({PROJECTION: torch.full((48, 96), torch.nan)}, "NaN"),
        ({HEAD + "eh_proj.bias": torch.ones(48)}, "has no such tensor"),
        ({"model.layers.4.enorm.weight": torch.ones(48)}, "past the last layer"),
    ],
)
def test_the_heads_tensors_are_checked(serve, folders, cold, tmp_path, change, message):
    client = serve(folders["aa"], *FLAGS)
    folder = edit_tensors(folders["bb"], tmp_path / "bad", lambda t: t.update(change))
    with pytest.raises(lockstep.LockstepError, match=f"unchanged.*{message}"):
        client.update_weights_from_disk(folder)
    assert behaviour(client) == cold["aa"]


def test_a_daemon_that_skips_the_head_says_so_if_nothing_else_comes(serve, folders):
    client = serve(folders["aa"], "--enable-rl")
    with pytest.raises(lockstep.InvalidRequestError, match="only if the daemon drafts with it"):
        client.update_weights(part(folders["bb"], head=True), partial=True)


@RANKS
def test_a_head_that_is_half_written_is_owed_by_no_update(serve, folders, cold, ranks):
    client = serve(folders["aa"], *FLAGS, *ranks)
    head = part(folders["bb"], head=True)
    update = ManualUpdate(client, head, partial=True)
    update.send_bytes(len(update.data) * 2 // 3)
    with pytest.raises(lockstep.LockstepError):
        update.finish()
    update_id = client.begin_update()
    client.update_weights({PROJECTION: head[PROJECTION]}, update_id=update_id)
    client.abort_update(update_id)
    client.resume()
    mixed = behaviour(client)
    assert (mixed.weight_hash, mixed.samples) == (cold["aa"].weight_hash, cold["aa"].samples)
    assert mixed.counts != cold["aa"].counts


@pytest.mark.parametrize("reverse", [False, True])
def test_a_mapping_may_name_the_head_whether_or_not_it_comes(
    serve, folders, cold, tmp_path, reverse
):
    renames = {"model.norm.weight": "final", HEAD + "enorm.weight": "draft.norm"}
    lines = [
        f"{ours} -> {theirs}" if reverse else f"{theirs} -> {ours}"
        for ours, theirs in (renames | {PROJECTION: "draft.fc.*"}).items()
    ]
    lines[-1] += ", axis=0"
    mapping = tmp_path / "mapping.json"
    mapping.write_text(json.dumps({"aoa_statements": lines, "aoa_config_reverse": reverse}))
    client = serve(folders["aa"], *FLAGS, f"--aoa-config={mapping}", "--aoa-apply=updates")

    def as_trained(tensors):
        if PROJECTION in tensors:
            tensors["draft.fc.0"], tensors["draft.fc.1"] = tensors.pop(PROJECTION).chunk(2)
        return {renames.get(name, name): tensor for name, tensor in tensors.items()}

    client.update_weights(as_trained(part(folders["bb"], head=False)))
    assert behaviour(client) == cold["ba"]
    client.update_weights(as_trained(tensors_of(folders["ab"])))
    assert behaviour(client) == cold["ab"]
