"""Joining vLLM's NCCL group through a real TCPStore, and receiving each of its layouts."""

import contextlib
import json
import os
import pickle
import socket
import struct

import pytest
import torch

from tests.harness.daemon import TIMEOUT, free_ports, wait_until
from tests.http_api import nccl_trainers
from tests.http_api.emulated import BRIEF, emulated, restored, served
from tests.http_api.nccl_trainers import HOST, VllmGroup, described, pack_split, pack_whole
from tests.http_api.wire import COMPLETIONS, head

INIT = "/init_weight_transfer_engine"
# Most tensors are larger, and it is no multiple of 16.
PACKED = {"packed": True, "packed_buffer_size_bytes": 5000}


@pytest.fixture(scope="module")
def shared(versions):
    with emulated(versions[0].folder, "--trainer-vllm-version=0.35.1+cu129") as daemon:
        yield daemon


@pytest.fixture
def engine(shared, versions):
    return restored(shared, versions[0])


@pytest.fixture(scope="module")
def impatient(versions):
    """It has not been told the trainer's vLLM either."""
    with emulated(versions[0].folder, "--update-idle-seconds=1") as daemon:
        yield daemon


def invitation(port, rank_offset=1, world_size=2, **more):
    info = {"master_address": HOST, "master_port": port}
    return {"init_info": info | {"rank_offset": rank_offset, "world_size": world_size} | more}


class Trainer:
    """Like TRL, it asks the daemons to join before it opens its store."""

    def __init__(self, background, engines, libuv=False, **info):
        self._background, self._engines = background, engines
        ranks = [engine.read("/get_world_size")["world_size"] for engine in engines]
        [port], size = free_ports(1), 1 + sum(ranks)
        self.invitations = [
            invitation(port, 1 + sum(ranks[:i]), size, **info) for i in range(len(engines))
        ]
        calls = self._start(INIT, self.invitations)
        self.group = VllmGroup(port, size, libuv)
        self.joined = [call.result() for call in calls]

    def _start(self, path, bodies):
        pairs = zip(self._engines, bodies, strict=True)
        return [self._background(engine.send, "POST", path, json=body) for engine, body in pairs]

    def part(self, info, broadcasts):
        """The daemons' replies."""
        calls = self._start("/update_weights", [{"update_info": info}] * len(self._engines))
        for each in broadcasts:
            self.group.broadcast(each)
        return [call.result() for call in calls]

    def update(self, info, broadcasts, version="1"):
        for engine in self._engines:
            engine.post("/start_weight_update", {})
        for reply in self.part(info, broadcasts):
            assert reply.status_code == 200, reply.text
        for engine in self._engines:
            engine.post("/finish_weight_update", {"weight_version": version})


@pytest.fixture
def join(background):
    with contextlib.ExitStack() as stack:

        def joined(*engines, **options):
            trainer = Trainer(background, engines, **options)
            stack.callback(trainer.group.abort)
            return trainer

        yield joined


def listing(tensors):
    return described(tensors, "dtype_names")


@pytest.mark.parametrize("libuv", [False, True], ids=["legacy", "libuv"])
def test_tensors_are_split_between_broadcasts_as_from_vllm_0_35(engine, join, versions, libuv):
    tensors = versions[1].tensors
    assert any(each.nbytes % 16 for each in tensors.values())
    trainer = join(engine, libuv=libuv, use_load_plan=False, **PACKED)
    trainer.update(listing(tensors), pack_split(tensors.values(), 5000))
    assert served(engine) == ("1", versions[1].hash)

    # vLLM's own sender lists nothing when the tensors are the same again.
    trainer.update(listing({}), pack_split(versions[0].tensors.values(), 5000), "2")
    assert served(engine) == ("2", versions[0].hash)


def test_a_part_may_give_its_own_packing_as_until_vllm_0_27(engine, join, versions):
    tensors = versions[1].tensors
    join(engine).update(listing(tensors) | PACKED, pack_whole(tensors.values(), 5000))
    assert served(engine) == ("1", versions[1].hash)


def test_fp32_masters_travel_unpacked_and_are_rounded(engine, join, versions):
    rounded = versions[1].tensors
    masters = {
        name: each.float() * (1 if ".gate." in name else 1 + 2**-10)
        for name, each in rounded.items()
    }
    join(engine).update(listing(masters), masters.values())
    assert served(engine) == ("1", versions[1].hash)


def test_daemons_of_several_ranks_share_a_group(engine, join, versions):
    """The second packs as vLLM 0.28 to 0.34 do, so the two get whole tensors, one by one."""
    tensors = versions[1].tensors
    flags = ["--expert-parallel-size=2", "--trainer-vllm-version=0.34"]
    with emulated(versions[0].folder, *flags) as ranks:
        join(ranks, engine).update(listing(tensors), tensors.values())
        assert served(ranks) == served(engine) == ("1", versions[1].hash)

        tensors = versions[0].tensors
        join(ranks, **PACKED).update(listing(tensors), pack_whole(tensors.values(), 5000))
        assert served(ranks) == ("1", versions[0].hash)


def test_an_init_may_be_repeated_and_a_new_trainer_replaces_the_old(engine, join, versions):
    first = join(engine)
    engine.post(INIT, *first.invitations)  # as TRL does when it misses an answer
    first.update(listing(versions[1].tensors), versions[1].tensors.values())
    assert served(engine) == ("1", versions[1].hash)

    second = join(engine)
    with pytest.raises(RuntimeError, match="rank 1 has gone"):
        first.group.broadcast(torch.zeros(1))
    second.update(listing(versions[0].tensors), versions[0].tensors.values(), "2")
    assert served(engine) == ("2", versions[0].hash)

    engine.post("/shutdown_weight_transfer_engine")
    engine.post("/start_weight_update", {})
    [reply] = second.part(listing(versions[0].tensors), [])
    assert (reply.status_code, "join it again" in reply.text) == (400, True)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"colour": "red"}, "update_info.colour"),
        ({"names": ["model.norm.weight"] * 2}, "listed twice"),
        ({"dtype_names": ["bool", "bool"]}, "no such tensor"),
    ],
)
def test_a_refused_part_is_received_so_that_the_trainer_hears_why(
    engine, join, versions, fault, message
):
    trainer, tensors = join(engine), dict.fromkeys("ab", torch.ones(3, dtype=torch.uint8))
    engine.post("/start_weight_update", {})
    [reply] = trainer.part(listing(tensors) | fault, tensors.values())
    assert (reply.status_code, message in reply.text) == (400, True)
    assert message in engine.refusal("/finish_weight_update", {})[1]
    assert served(engine) == ("0", versions[0].hash)
    trainer.update(listing(versions[1].tensors), versions[1].tensors.values())
    assert served(engine) == ("1", versions[1].hash)


def test_broadcasts_of_unknown_size_are_never_taken_for_a_later_part(engine, join):
    trainer, info = join(engine), listing({"model.norm.weight": torch.zeros(4)})
    for types, message in [(["quux"], "unknown dtype"), (["float32"], "join it again")]:
        engine.post("/start_weight_update", {})
        assert message in trainer.part(info | {"dtype_names": types}, [])[0].text


def test_the_packing_is_never_guessed(impatient, join, versions):
    """The refusal comes once the group has formed, since TRL does not look for one before."""
    [reply] = join(impatient, **PACKED).joined
    assert (reply.status_code, "--trainer-vllm-version" in reply.text) == (400, True)
    assert served(impatient) == ("initial", versions[0].hash)


def test_a_daemon_that_cannot_join_says_so_where_trl_looks_first(server, engine):
    configs = [each.read("/server_info")["vllm_config"] for each in (server, engine)]
    assert [each["weight_transfer_config"] for each in configs] == [None, {"backend": "nccl"}]


@contextlib.contextmanager
def listener():
    with socket.create_server((HOST, 0)) as listening:
        listening.settimeout(TIMEOUT)
        yield listening, listening.getsockname()[1]


def test_a_store_that_never_comes_is_given_up(impatient):
    with socket.socket() as reserved:
        reserved.bind((HOST, 0))
        message = impatient.refusal(INIT, invitation(reserved.getsockname()[1]))[1]
    assert "accepted no connection in 1 s" in message
    assert "accepted no connection in 1 s" in impatient.log


def test_a_store_that_never_gets_the_id_is_given_up(impatient, background):
    [port] = free_ports(1)
    call = background(impatient.refusal, INIT, invitation(port))
    store = nccl_trainers.vllm_store(port, 2)
    assert "was not given the key" in call.result()[1]
    del store


COUNTED = struct.pack("q", 2)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b"", "closed the connection"),
        (COUNTED[:5], "closed the connection"),
        (b"HTTP/1.1 400 Bad Request\r\n", "as torch does"),
        (struct.pack("q", -1), "as torch does"),
        (COUNTED + b"\7", "as torch does"),
        (COUNTED + b"\0" + struct.pack("Q", 1 << 62), "has over 1024 bytes"),
        (COUNTED + b"\0" + struct.pack("Q", 200) + b"short", "closed the connection"),
    ],
)
def test_a_store_that_closes_or_answers_garbage_is_refused(engine, background, answer, message):
    with listener() as (listening, port):
        call = background(engine.refusal, INIT, invitation(port))
        with listening.accept()[0] as store:
            store.sendall(answer)
            with contextlib.suppress(OSError):  # The daemon may have hung up already.
                store.shutdown(socket.SHUT_WR)
            status, text = call.result()
    assert (status, message in text, "HTTP/1.1" in text) == (400, True, False)


class Getpid:
    def __reduce__(self):
        return os.getpid, ()


def test_only_vllms_pickle_of_an_id_is_taken(engine, background):
    good = pickle.dumps(nccl_trainers.ncclUniqueId(), protocol=4)
    values = [
        b"",
        bytes(128),
        pickle.dumps(bytes(128)),
        pickle.dumps(Getpid()),
        pickle.dumps(nccl_trainers.ncclUniqueId(), protocol=2),
        good.replace(b"ncclUniqueId", b"ncclUniqueIx"),
        good.replace(b"_unpickle", b"_unpickly"),
        good + b".",
        # These have a frame that fits them.
        *(
            good[:3] + struct.pack("Q", len(rest)) + rest
            for rest in (good[11:11], good[11:36], good[11:40], good[11:-20], good[11:] + b".")
        ),
    ]
    [port] = free_ports(1)
    store = nccl_trainers.vllm_store(port, 1)
    for value in values:
        store.set("broadcast_from/0/0", value)
        assert "does not hold vLLM's pickle" in engine.refusal(INIT, invitation(port))[1], value


def test_generation_goes_on_during_a_rendezvous_and_a_cancelled_one_ends(engine):
    with listener() as (listening, port), engine.open_socket() as client:
        body = json.dumps(invitation(port)).encode()
        client.sendall(head(INIT, len(body)) + body)
        with listening.accept()[0] as store:
            assert len(engine.sampled(COMPLETIONS, **BRIEF)[0]) == 2
            client.close()
            store.settimeout(60)  # The daemon itself would wait for 300 seconds.
            wait_until(lambda: not store.recv(4096))
    wait_until(lambda: "the call was cancelled" in engine.log)


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"master_port": 0}, "port is 0"),
        ({"master_port": 65536}, "port is 65536"),
        ({"master_port": None}, "init_info.master_port"),
        ({"nccl_unique_id_b64": "AAAA"}, "give either this"),
        ({"rank_offset": 2}, "rank_offset is 2"),
    ],
)
def test_a_bad_invitation_is_refused_before_anything_is_dialled(engine, info, message):
    with listener() as (listening, port):
        status, text = engine.refusal(INIT, invitation(port, **info))
        assert (status, message in text) == (400, True)
        listening.setblocking(False)
        with pytest.raises(BlockingIOError):
            listening.accept()


def test_joining_needs_the_admin_key(versions, tmp_path):
    (tmp_path / "key").write_text("secret")
    paths = "init_weight_transfer_engine shutdown_weight_transfer_engine init_weights_update_group"
    paths += " destroy_weights_update_group update_weights_from_distributed"
    with emulated(versions[0].folder, f"--admin-key-file={tmp_path / 'key'}") as engine:
        for path in [*paths.split(), "begin_weight_update", "end_weight_update"]:
            assert engine.refusal(f"/{path}", {})[0] == 401
