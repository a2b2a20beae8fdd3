"""What Miles checks of an external engine, and the deltas that it and slime publish on disk.

The calls follow miles/backends/sglang_utils/sglang_engine.py and
update_weight_from_distributed/delta.py.
"""

import fcntl
import json
import shutil
import zlib

import blake3
import numpy as np
import pytest
import safetensors.numpy
import torch
import xxhash
import zstandard

from tests.e2e.test_startup_errors import failure
from tests.http_api.test_slime import ROLLOUT, assert_is_sample, rollout
from tests.http_api.wire import SGLANG, SHORT, Server
from tests.python.updates import retrained, tensors_of

INDEX = "model.safetensors.index.json"
CHECKSUMS = {
    "adler32": lambda data: f"{zlib.adler32(data):08x}",
    "blake3": lambda data: blake3.blake3(bytes(data)).hexdigest(),
}
NORM = "model.norm.weight"


def stored_bytes(folder):
    return {name: t.view(torch.uint8).numpy().ravel() for name, t in tensors_of(folder).items()}


def change_between(old, new, encoding):
    if encoding == "xor":
        return (old ^ new).tobytes()
    [places] = np.nonzero(old != new)
    return np.array([len(places), *places], "<u4").tobytes() + new[places].tobytes()


class Trainer:
    """It publishes each version in two shards, as two ranks would."""

    def __init__(self, base, source):
        self.source, self.version, self.last = source, 0, stored_bytes(base)

    def next_folder(self):
        self.version += 1
        return self.source / f"weight_v{self.version:06d}"

    def publish_whole(self, checkpoint):
        self.last = stored_bytes(checkpoint)
        return shutil.copytree(checkpoint, self.next_folder())

    def publish(self, checkpoint, encoding="xor", frames=None, **metadata):
        old, self.last = self.last, stored_bytes(checkpoint)
        changes = {
            name: zstandard.compress(change_between(old[name], new, encoding), 1)
            for name, new in self.last.items()
            if (old[name] != new).any()
        } | (frames or {})
        checksum = CHECKSUMS.get(metadata.get("checksum_format"), xxhash.xxh3_128_hexdigest)
        folder = self.next_folder()
        folder.mkdir(parents=True)
        homes = {name: f"model-0000{i % 2}-of-00002.safetensors" for i, name in enumerate(changes)}
        for shard in set(homes.values()):
            names = [name for name in homes if homes[name] == shard]
            safetensors.numpy.save_file(
                {name: np.frombuffer(changes[name], np.uint8) for name in names},
                folder / shard,
                {name: checksum(self.last.get(name, b"")) for name in names},
            )
        described = {
            "version": f"{self.version:06d}",
            "base_version": f"{self.version - 1:06d}",
            "delta_encoding": encoding,
            "compression_format": "zstd",
            "checksum_format": "xxh3-128",
        } | metadata
        (folder / INDEX).write_text(json.dumps({"metadata": described, "weight_map": homes}))
        return folder


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return tmp_path_factory.mktemp("host") / "copy"


@pytest.fixture(scope="module")
def engine(folder, local):
    with Server(folder, "--enable-rl", f"--local-checkpoint-dir={local}") as running:
        yield running


@pytest.fixture
def trainer(folder, tmp_path):
    return Trainer(folder, tmp_path / "published")


@pytest.fixture
def pull(trainer, local):
    """The body of a pull, by default of the latest version."""
    return lambda version=None: {
        "local_checkpoint_dir": str(local),
        "source_dir": str(trainer.source),
        "target_version": trainer.version if version is None else version,
    }


def holds(local, checkpoint):
    held, wanted = stored_bytes(local), stored_bytes(checkpoint)
    return held.keys() == wanted.keys() and all((held[n] == wanted[n]).all() for n in wanted)


def test_the_server_matches_miles_launch_arguments(server):
    expected = {"enable_memory_saver": False, "enable_return_routed_experts": True}
    expected |= {"nnodes": 1, "node_rank": 0, "gpu_id_step": 1, "base_gpu_id": 0}
    expected |= {"tp_size": 1, "dp_size": 1, "pp_size": 1, "ep_size": 1}
    for named, host, port in [
        ("rollout-3.localhost:30000", "rollout-3.localhost", 30000),
        ("[::1]:8000", "[::1]", 8000),
        ("[::1]", "[::1]", 80),
    ]:
        info = server.ok("GET", "/get_server_info", headers={"Host": named}).json()
        assert info | expected | {"host": host, "port": port} == info


def test_a_rollout_is_slimes_with_no_indexer_choices(server):
    body = rollout()
    reply = server.post(SGLANG, body | {"return_indexer_topk": False})
    assert_is_sample(reply, server.completions("TEMPERATURE", **ROLLOUT)[0])
    assert "return_indexer_topk" in server.refusal(SGLANG, body | {"return_indexer_topk": True})[1]


@pytest.mark.parametrize("encoding", ["xor", "overwrite"])
def test_deltas_give_the_bits_of_a_cold_start(
    engine, trainer, pull, local, folder, trained, trained_server, tmp_path, encoding
):
    assert engine.post("/pull_weights", pull(0))["success"]
    assert holds(local, folder)
    nudged = retrained(folder, tmp_path / "nudged", [NORM])
    for checkpoint in (nudged, nudged, trained):
        trainer.publish(checkpoint, encoding)
        assert engine.post("/pull_weights", pull())["success"]
        assert holds(local, checkpoint)
        engine.post("/pause_generation", {"mode": "retract"})
        engine.ok("GET", "/flush_cache")
        update = {"model_path": str(local), "weight_version": str(trainer.version)}
        assert engine.post("/update_weights_from_disk", update)["success"]
        engine.post("/continue_generation", {})
    assert engine.read("/model_info")["weight_version"] == "3"
    assert engine.sampled(SGLANG, **SHORT) == trained_server.expected("TEMPERATURE", **SHORT)


def test_a_pull_reaches_any_version_from_any_other(engine, trainer, pull, local, folder, trained):
    versions = [folder, trained, folder, trained, folder]
    for publish, checkpoint in zip(
        [trainer.publish, trainer.publish_whole, trainer.publish, trainer.publish],
        versions[1:],
        strict=True,
    ):
        publish(checkpoint)
    for version in (3, 3, 1, 4, 0, 2):
        engine.post("/pull_weights", pull(version))
        assert holds(local, versions[version])
    shutil.rmtree(trainer.source / "weight_v000002")
    engine.post("/pull_weights", pull(3))
    assert holds(local, trained)


def test_a_new_run_is_not_given_the_last_runs_version(
    engine, trainer, pull, local, folder, trained
):
    trainer.publish_whole(trained)
    engine.post("/pull_weights", pull(1))
    shutil.rmtree(trainer.source)
    assert "weight_v000001" in engine.refusal("/pull_weights", pull(1))[1]
    assert holds(local, trained)
    Trainer(folder, trainer.source).publish(folder)
    engine.post("/pull_weights", pull(1))
    assert holds(local, folder)


def test_daemons_that_share_the_folder_apply_a_delta_once(
    engine, trainer, pull, local, folder, trained, background
):
    with Server(folder, "--enable-rl", f"--local-checkpoint-dir={local}/") as other:
        for checkpoint in (trained, folder, trained):
            trainer.publish(checkpoint)
            calls = [background(each.post, "/pull_weights", pull()) for each in 2 * (engine, other)]
            assert all(call.result()["success"] for call in calls)
            assert holds(local, checkpoint)


def test_generation_goes_on_while_a_pull_and_an_update_wait_for_the_folder(
    engine, trainer, pull, local, trained, background
):
    engine.post("/pull_weights", pull(0))
    trainer.publish(trained)
    expected = engine.sampled(SGLANG, **SHORT)
    with open(local / ".lockstep-lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        calls = [
            background(engine.post, "/pull_weights", pull()),
            background(engine.post, "/update_weights_from_disk", {"model_path": str(local)}),
        ]
        for _ in range(20):
            assert engine.sampled(SGLANG, **SHORT) == expected
        assert not any(call.done() for call in calls)
    assert all(call.result()["success"] for call in calls)


@pytest.mark.parametrize(
    ("encoding", "frames", "cause"),
    [
        ("xor", {NORM: b"no frame"}, "no zstd frame"),
        ("xor", {NORM: zstandard.compress(bytes(1 << 20))}, "no zstd frame"),
        ("xor", {NORM: zstandard.compress(bytes(range(100)))[:-9]}, "zstd: "),
        ("xor", {NORM: zstandard.compress(b"abc")}, "it has 3 bytes"),
        ("overwrite", {NORM: zstandard.compress(b"\2\0\0\0a")}, "count of changes"),
        ("overwrite", {NORM: zstandard.compress(b"\1\0\0\0\0\0\0\1a")}, "byte 16777216 of"),
        ("overwrite", {NORM: zstandard.compress(bytes(4))}, "checksum"),
    ],
)
def test_a_damaged_delta_is_named_and_cannot_be_served(
    engine, trainer, pull, local, folder, trained, encoding, frames, cause
):
    published = trainer.publish(trained, encoding, frames)
    status, text = engine.refusal("/pull_weights", pull())
    assert (status, cause in text, next(iter(frames)) in text) == (400, True, True), text
    assert engine.refusal("/update_weights_from_disk", {"model_path": str(local)})[0] == 400

    shutil.rmtree(published)
    Trainer(folder, trainer.source).publish(trained)
    engine.post("/pull_weights", pull())
    assert holds(local, trained)


@pytest.mark.parametrize("kind", CHECKSUMS)
def test_other_checksums_are_checked(engine, trainer, pull, local, folder, trained, kind):
    trainer.publish(trained, checksum_format=kind)
    engine.post("/pull_weights", pull())
    assert holds(local, trained)
    name, values = next(iter(trainer.last.items()))
    no_change = {name: zstandard.compress(bytes(len(values)))}
    trainer.publish(folder, frames=no_change, checksum_format=kind)
    assert "does not match its checksum" in engine.refusal("/pull_weights", pull())[1]


def test_blake3_is_right_on_both_sides_of_each_block_and_chunk(engine, trainer, pull, tmp_path):
    sizes = [edge + step for edge in (1, 64, 1024, 2048, 3072, 7168, 65536) for step in (-1, 0, 1)]
    random = np.random.default_rng(0)
    for name in ("whole", "changed"):
        (tmp_path / name).mkdir()
        tensors = {str(size): np.frombuffer(random.bytes(size), np.uint8) for size in sizes[1:]}
        safetensors.numpy.save_file(tensors, tmp_path / name / "model.safetensors")
    shutil.copytree(tmp_path / "whole", trainer.next_folder())
    trainer.last = stored_bytes(tmp_path / "whole")
    trainer.publish(tmp_path / "changed", checksum_format="blake3")
    engine.post("/pull_weights", pull())


@pytest.mark.parametrize("whole", [True, False])
def test_a_version_with_another_config_is_not_pulled(
    engine, trainer, pull, local, folder, trained, whole
):
    engine.post("/pull_weights", pull(0))
    version = shutil.copytree(trained, trainer.next_folder()) if whole else trainer.publish(trained)
    config = json.loads((folder / "config.json").read_text()) | {"rms_norm_eps": 0.1}
    (version / "config.json").write_text(json.dumps(config))
    trainer.publish(folder)
    assert "rms_norm_eps" in engine.refusal("/pull_weights", pull())[1]
    assert holds(local, folder)


@pytest.mark.parametrize(
    ("oddity", "cause"),
    [
        ({"checksum_format": "md5"}, "checksum_format"),
        ({"delta_encoding": "add"}, "delta_encoding"),
        ({"base_version": "000007"}, "base_version"),
        ({"frames": {"absent": b"x"}}, "no tensor"),
    ],
)
def test_a_delta_of_another_kind_changes_nothing(
    engine, trainer, pull, local, folder, trained, oddity, cause
):
    engine.post("/pull_weights", pull(0))
    trainer.publish(trained, **oddity)
    assert cause in engine.refusal("/pull_weights", pull())[1]
    assert holds(local, folder)


def test_the_daemon_writes_only_to_its_own_empty_folder(
    server, engine, pull, folder, trained, tmp_path
):
    assert "--local-checkpoint-dir" in server.refusal("/pull_weights", pull(0))[1]
    assert "target_version" in engine.refusal("/pull_weights", pull(-1))[1]
    precious = shutil.copytree(trained, tmp_path / "precious")
    body = pull(0) | {"local_checkpoint_dir": str(precious)}
    assert "--local-checkpoint-dir" in engine.refusal("/pull_weights", body)[1]
    assert "in the way" in failure(folder, f"--local-checkpoint-dir={precious}")
    assert holds(precious, trained)
