"""vLLM's weight-transfer routes, between an emulated GPU and a trainer on the NCCL stand-in."""

import base64

import pytest
import torch

import lockstep
from lockstep.torch import _broadcast
from tests.e2e import checkpoints
from tests.e2e.quantize import MXFP4, quantize
from tests.e2e.test_quantized import WHOLE_BLOCKS
from tests.harness.daemon import wait_until
from tests.http_api.wire import COMPLETIONS, Server
from tests.python.equality import emulated_kernels
from tests.python.updates import retrained, tensors_of

BRIEF = {"prompt": [3, 1, 4], "max_tokens": 2, "ignore_eos": True, "seed": 1}
# Several tensors share a broadcast, and an update has several broadcasts.
BUFFER_BYTES = 8192


def emulated(folder, vllm="0.34"):
    flags = ["--device=cuda", "--enable-rl", "--num-kv-blocks=16"]
    flags += [f"--trainer-vllm-version={vllm}"] if vllm else []
    return Server(folder, *flags, program="lockstepd-emulated")


@pytest.fixture(scope="module")
def old(checkpoint):
    return checkpoint("qwen3_moe", cuda_sizes=True)


@pytest.fixture(scope="module")
def new(old, tmp_path_factory):
    return retrained(old, tmp_path_factory.mktemp("transfer") / "new")


@pytest.fixture(scope="module")
def cold_start(new):
    with emulated(new) as daemon:
        return daemon.expected(**BRIEF)


@pytest.fixture
def engine(old):
    with emulated(old) as daemon, emulated_kernels():
        yield daemon


class Trainer:
    def __init__(self, engine, background, packed):
        self._engine, self._background, self._packed = engine, background, packed
        ranks = engine.read("/get_world_size")["world_size"]
        self.group = _broadcast.Broadcaster(torch.device("cpu"), ranks, self._start_join)

    def _start(self, path, name, info):
        return self._background(self._engine.post, path, {name: info})

    def _start_join(self, nccl_unique_id, **ranks):
        info = {"nccl_unique_id_b64": base64.b64encode(nccl_unique_id).decode(), **ranks}
        if self._packed:
            info |= {"packed": True, "packed_buffer_size_bytes": BUFFER_BYTES}
            info |= {"packed_num_buffers": 2}
        return self._start("/init_weight_transfer_engine", "init_info", info)

    def send(self, tensors):
        info = {
            "names": list(tensors),
            "dtype_names": [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
            "shapes": [list(each.shape) for each in tensors.values()],
        }
        self.group.send(self._start("/update_weights", "update_info", info), iter(tensors.values()))


@pytest.fixture
def join(engine, background, monkeypatch):
    def joined():
        monkeypatch.setattr(_broadcast, "PACKED_BYTES", BUFFER_BYTES)
        trainers.append(Trainer(engine, background, packed=True))
        return trainers[-1]

    trainers = []
    yield joined
    for trainer in trainers:
        trainer.group.close()


def halves(folder):
    tensors = list(tensors_of(folder).items())
    return dict(tensors[::2]), dict(tensors[1::2])


def weight_hash(engine):
    return engine.call("GetServerInfo").weight_hash


def version(engine):
    return engine.read("/weight_info")["weight_version"]


def test_an_update_in_two_parts_appears_at_its_finish(engine, join, background, new, cold_start):
    assert engine.sampled(COMPLETIONS, **BRIEF) != cold_start
    trainer, generated = join(), engine.metric("generation_tokens_total")
    before = version(engine)
    engine.post("/start_weight_update", {})
    held = background(engine.sampled, COMPLETIONS, **BRIEF)
    wait_until(lambda: engine.metric("num_requests_waiting") or held.done())
    for part in halves(new):
        trainer.send(part)
        assert version(engine) == before
    assert (held.done(), engine.metric("generation_tokens_total")) == (False, generated)
    engine.post("/finish_weight_update", {"weight_version": "7"})
    assert (version(engine), held.result()) == ("7", cold_start)


def test_the_packing_is_not_guessed_for_a_group_with_a_unique_id(old, background):
    with emulated(old, vllm=None) as engine, emulated_kernels():
        with pytest.raises(AssertionError, match="--trainer-vllm-version"):  # from Server.post
            Trainer(engine, background, packed=True)
        assert len(engine.sampled(COMPLETIONS, **BRIEF)[0]) == 2


def test_unpacked_tensors_travel_one_by_one(tmp_path, background, monkeypatch):
    """They travel in their own type, and our sender has only bytes. So it sends MXFP4 experts."""
    sizes = checkpoints.cuda_sizes("qwen3_moe") | WHOLE_BLOCKS | {"mlp_only_layers": []}
    source = checkpoints.write(tmp_path / "source", "qwen3_moe", **sizes)
    old, new = (quantize(source, tmp_path / str(seed), MXFP4, seed)[0] for seed in (0, 1))
    experts = {name: each for name, each in tensors_of(new).items() if ".experts." in name}
    mixed = checkpoints.edit_tensors(old, tmp_path / "mixed", lambda kept: kept.update(experts))
    monkeypatch.setattr(_broadcast, "PACKED_BYTES", 0)
    with emulated(old) as engine, Server(mixed, "--enable-rl") as cold, emulated_kernels():
        assert weight_hash(engine) != weight_hash(cold)
        trainer = Trainer(engine, background, packed=False)
        engine.post("/start_weight_update", {})
        for layer in ("layers.0.", "layers.1."):
            trainer.send({name: each for name, each in experts.items() if layer in name})
        engine.post("/finish_weight_update", {})
        trainer.group.close()
        assert weight_hash(engine) == weight_hash(cold)


def test_a_failed_part_fails_the_finish(engine, join, new, cold_start):
    first, second = halves(new)
    trainer = join()
    engine.post("/start_weight_update", {})
    trainer.send(first)
    with pytest.raises(AssertionError, match="stranger"):
        trainer.send(second | {"stranger": torch.zeros(4)})
    status, message = engine.refusal("/finish_weight_update", {"weight_version": "7"})
    assert (status, "a part failed" in message, "stranger" in message) == (400, True, True)
    engine.post("/start_weight_update", {})  # Starting over does not make it whole.
    assert "send it again" in engine.refusal("/finish_weight_update", {"weight_version": "7"})[1]
    assert "partly updated" in engine.refusal("/resume")[1]
    assert version(engine) == ""
    # Half of the weights are new, and nobody may be given a sample from them.
    assert engine.refusal(COMPLETIONS, BRIEF)[0] == 503

    trainer = join()
    engine.post("/start_weight_update", {})
    trainer.send(first | second)
    engine.post("/finish_weight_update", {"weight_version": "8"})
    assert (version(engine), engine.sampled(COMPLETIONS, **BRIEF)) == ("8", cold_start)


def test_grpc_cannot_resume_an_open_transfer_and_its_pause_outlasts_the_finish(
    engine, join, new, cold_start
):
    first, second = halves(new)
    trainer, client = join(), lockstep.Client(engine.address)
    engine.post("/start_weight_update", {})
    trainer.send(first)
    with pytest.raises(lockstep.LockstepError, match='partly updated until "http" is committed'):
        client.resume()
    client.pause()
    trainer.send(second)
    for _ in range(2):  # Clients repeat a call whose answer they missed.
        engine.post("/finish_weight_update", {"weight_version": "7"})
    assert client.info().paused
    client.resume()
    assert engine.sampled(COMPLETIONS, **BRIEF) == cold_start


def test_a_part_that_could_not_be_read_fails_the_finish(engine):
    before = engine.sampled(COMPLETIONS, **BRIEF)
    engine.post("/start_weight_update", {})
    assert "dtype_names" in engine.refusal("/update_weights", {"update_info": {"names": ["a"]}})[1]
    message = engine.refusal("/finish_weight_update", {"weight_version": "7"})[1]
    assert "1 parts were sent, and 0 were written" in message
    for path, data in [("/update_weights", b"{"), ("/update_weights?packed=1", b"{}")]:
        engine.post("/start_weight_update", {})
        assert engine.send("POST", path, data=data).status_code == 400
        assert "1 parts were sent" in engine.refusal("/finish_weight_update", {})[1]
    assert (version(engine), engine.sampled(COMPLETIONS, **BRIEF)) == ("initial", before)
