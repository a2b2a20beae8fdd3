"""slime's and Miles's updates over a torch process group, reproduced from their source."""

import contextlib

import pytest
import torch
import torch.distributed as dist

import lockstep
from tests.harness.daemon import free_ports, wait_until
from tests.http_api.emulated import BRIEF, emulated, restored, served
from tests.http_api.nccl_trainers import HOST, as_bytes, described, pack_split, torch_group
from tests.http_api.wire import COMPLETIONS
from tests.python.test_client_api import Blocking

NOT_WHOLE = ("", "")


@pytest.fixture(scope="module")
def shared(versions):
    with emulated(versions[0].folder) as daemon:
        yield daemon


@pytest.fixture
def engine(shared, versions):
    return restored(shared, versions[0])


class Stage:
    """The source rank of one pipeline stage, which has a group to itself."""

    def __init__(self, background, engines, name, libuv=True):
        self._background, self._engines, self._name = background, engines, name
        ranks = [engine.read("/server_info")["tp_size"] for engine in engines]
        [port], size = free_ports(1), 1 + sum(ranks)
        body = {"master_address": HOST, "master_port": port, "world_size": size, "backend": "nccl"}
        calls = [
            self._start(engine, "/init_weights_update_group", body, rank_offset=1 + sum(ranks[:i]))
            for i, engine in enumerate(engines)
        ]
        self.group = torch_group(name, port, size, libuv)
        self.joined = [call.result() for call in calls]

    def _start(self, engine, path, body, **more):
        body = body | more | {"group_name": self._name}
        return self._background(engine.send, "POST", path, json=body)

    def offer(self, tensors, version, broadcasts=None, **more):
        """The first daemon's reply."""
        body = described(tensors, "dtypes") | {"flush_cache": False, "weight_version": version}
        calls = [
            self._start(engine, "/update_weights_from_distributed", body, **more)
            for engine in self._engines
        ]
        for each in tensors.values() if broadcasts is None else broadcasts:
            dist.broadcast(each, 0, group=self.group, async_op=True)
        replies = [call.result() for call in calls]
        assert len({reply.status_code for reply in replies}) == 1
        return replies[0]

    def send(self, buckets, version, **more):
        for bucket in buckets:
            reply = self.offer(bucket, version, **more)
            assert reply.json()["success"], reply.text

    def destroy(self):
        if self.group is not None:
            dist.destroy_process_group(self.group)
            self.group = None


@pytest.fixture
def join(background):
    with contextlib.ExitStack() as stack:

        def joined(*engines, name="slime-pp_0", **options):
            stage = Stage(background, engines, name, **options)
            stack.callback(stage.destroy)
            return stage

        yield joined


def pause(*engines):
    for engine in engines:
        engine.post("/pause_generation", {})
        engine.ok("GET", "/flush_cache")


def resume(*engines):
    for engine in engines:
        engine.post("/continue_generation", {})


@pytest.mark.parametrize("libuv", [True, False], ids=["libuv", "legacy"])
def test_slimes_buckets_are_served_together_at_the_continue(
    engine, join, background, versions, libuv
):
    stage, stale = join(engine, libuv=libuv), engine.sampled(COMPLETIONS, **BRIEF)
    pause(engine)
    held = background(engine.sampled, COMPLETIONS, **BRIEF)
    wait_until(lambda: engine.metric("num_requests_waiting"))
    for bucket in versions[1].buckets(3):
        stage.send([bucket], "1")
        assert (served(engine), held.done()) == (("0", versions[0].hash), False)
    resume(engine, engine)
    assert served(engine) == ("1", versions[1].hash)
    assert held.result() == engine.sampled(COMPLETIONS, **BRIEF) != stale

    pause(engine)
    stage.send(versions[0].buckets(2), "2")
    resume(engine)
    assert served(engine) == ("2", versions[0].hash)


def test_pipeline_stages_update_daemons_of_several_ranks(engine, join, versions):
    first, second, third = versions[1].buckets(3)
    only_mtp = {"model.layers.2.eh_proj.weight": torch.zeros(4, 8, dtype=torch.bfloat16)}
    with emulated(versions[0].folder, "--expert-parallel-size=2") as ranks:
        stages = [join(engine, ranks, name=f"slime-pp_{i}") for i in range(2)]
        pause(engine, ranks)
        for i, bucket in enumerate([first, second, only_mtp, first, third]):  # Both hold `first`.
            stages[i % 2].send([bucket], "1")
        resume(engine, ranks)
        assert served(engine) == served(ranks) == ("1", versions[1].hash)


def test_a_bucket_of_unknown_sizes_ends_the_group(engine, join, versions):
    """Otherwise the next bucket would receive this one's broadcasts."""
    stage = join(engine)
    pause(engine)
    assert "must be as long" in stage.offer(versions[1].tensors, "1", [], shapes=[]).text
    assert stage.offer(versions[1].tensors, "1", []).status_code == 400
    resume(engine)
    assert served(engine) == ("0", versions[0].hash)


def test_nobody_can_resume_in_the_middle(engine, join, versions):
    stage, (first, second) = join(engine), versions[1].buckets(2)
    generated = engine.metric("generation_tokens_total")
    pause(engine)
    stage.send([first], "1")
    assert "missing" in engine.refusal("/continue_generation", {})[1]
    assert "partly updated" in engine.refusal("/resume")[1]
    assert "/begin_weight_update" in engine.refusal("/end_weight_update", {})[1]
    assert "is open" in engine.refusal("/update_weight_version", {"new_version": "1"})[1]
    engine.post("/continue_generation", {"holder": "another"})
    with lockstep.Client(engine.address) as client:
        with pytest.raises(lockstep.LockstepError, match="partly updated"):
            client.resume()
        assert client.info().paused
    assert served(engine) == ("0", versions[0].hash)
    assert engine.metric("generation_tokens_total") == generated

    stage.send([second], "1")
    resume(engine)
    assert served(engine) == ("1", versions[1].hash)


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_trainer_that_starts_over_cannot_leave_a_mixture(engine, join, versions, version):
    """The first run sent everything, and died before its continue."""
    stage, (first, second) = join(engine), versions[0].buckets(2)
    pause(engine)
    stage.send(versions[1].buckets(2), "1")
    pause(engine)
    stage.send([first], version)
    assert "send it again" in engine.refusal("/continue_generation", {})[1]
    assert served(engine) == NOT_WHOLE
    stage.send([second], version)
    resume(engine)
    assert served(engine) == (version, versions[0].hash)


def test_halves_of_two_versions_do_not_make_a_whole(engine, join, versions):
    stage = join(engine)
    pause(engine)
    stage.send(versions[1].buckets(2)[:1], "1")
    stage.send(versions[0].buckets(2)[1:], "2")
    assert "send it again" in engine.refusal("/continue_generation", {})[1]


def test_a_bad_bucket_in_the_middle_stops_serving_until_the_next_update(engine, join, versions):
    stage, (first, second, third) = join(engine), versions[1].buckets(3)
    pause(engine)
    stage.send([first], "1")
    name = next(iter(second))
    assert "NaN" in stage.offer(second | {name: second[name] * torch.nan}, "1").text
    assert "a part failed" in stage.offer(third, "1").text
    assert "partly updated" in engine.refusal("/continue_generation", {})[1]
    assert (served(engine), engine.refusal(COMPLETIONS, BRIEF)[0]) == (NOT_WHOLE, 503)

    pause(engine)
    stage.send([first, second, third], "2")
    resume(engine)
    assert served(engine) == ("2", versions[1].hash)


def test_a_trainer_that_dies_in_a_bucket_is_replaced(engine, join, versions):
    stage, (first, second) = join(engine), versions[1].buckets(2)

    def dying():
        yield next(iter(second.values()))
        stage.destroy()

    pause(engine)
    stage.send([first], "1")
    assert "NCCL failed" in stage.offer(second, "1", dying()).text
    assert "partly updated" in engine.refusal("/continue_generation", {})[1]
    assert served(engine) == NOT_WHOLE

    stage = join(engine)
    pause(engine)
    stage.send([first, second], "1")
    resume(engine)
    assert served(engine) == ("1", versions[1].hash)


@pytest.mark.parametrize(
    ("paused", "fault", "message"),
    [
        (False, {}, "/pause_generation first"),
        (True, {"selector": "draft"}, "selector"),
        (True, {"colour": "red"}, "colour"),
    ],
)
def test_a_refused_first_bucket_is_received_and_changes_nothing(
    engine, join, versions, paused, fault, message
):
    stage = join(engine)
    if paused:
        pause(engine)
    reply = stage.offer(versions[1].tensors, "1", **fault)
    assert (reply.status_code, message in reply.text) == (400, True)
    resume(engine)
    assert served(engine) == ("0", versions[0].hash)
    assert len(engine.sampled(COMPLETIONS, **BRIEF)[0]) == 2


def test_miles_announces_its_update_and_names_it_before_the_end(engine, join, versions):
    engine.post("/destroy_weights_update_group", {"group_name": "miles-pp_0"})
    stage, (first, second) = join(engine, name="miles-pp_0"), versions[1].buckets(2)
    engine.post("/pause_generation", {"mode": "retract"})
    engine.post("/begin_weight_update", {"selector": "all"})
    stage.send([first], "1", selector="all")
    assert "partly updated" in engine.refusal("/continue_generation", {})[1]
    flattened = [torch.cat([as_bytes(each) for each in second.values()])]
    stage.send([second], "1", broadcasts=flattened, load_format="flattened_bucket")
    engine.post("/update_weight_version", {"new_version": "one", "abort_all_requests": False})
    assert served(engine) == ("0", versions[0].hash)
    for _ in range(2):
        engine.post("/end_weight_update", {})
    assert engine.read("/is_paused") == {"is_paused": True}
    resume(engine)
    assert served(engine) == ("one", versions[1].hash)


def test_an_announced_update_may_be_partial_but_may_not_lose_a_bucket(engine, join, versions):
    stage = join(engine)
    for version, bucket in enumerate(versions[1].buckets(2)):
        engine.post("/begin_weight_update", {})
        stage.send([bucket], str(version))
        engine.post("/end_weight_update", {})
    assert served(engine) == ("1", versions[1].hash)

    engine.post("/begin_weight_update", {})
    stage.send(versions[0].buckets(2)[:1], "2")
    assert engine.send("POST", "/update_weights_from_distributed", data=b"{").status_code == 400
    assert "2 parts were sent" in engine.refusal("/end_weight_update", {})[1]
    assert served(engine) == NOT_WHOLE


def test_a_group_that_is_destroyed_or_whose_store_has_closed_is_refused(engine, join, versions):
    bucket = versions[1].tensors
    pause(engine)
    stage = join(engine)
    stage.send([bucket], "1")
    resume(engine)
    engine.post("/destroy_weights_update_group", {"group_name": "slime-pp_0"})
    pause(engine)
    assert "no NCCL group named" in stage.offer(bucket, "2", []).text
    stage.destroy()

    stage = join(engine)
    stage.destroy()
    assert "closed the connection" in stage.offer(bucket, "3", []).text
    resume(engine)
    assert served(engine) == ("1", versions[1].hash)


@pytest.mark.parametrize("client_type", [lockstep.Client, Blocking])
def test_the_python_clients_join_a_trainers_own_group(engine, background, versions, client_type):
    client, [port], tensors = client_type(engine.address), free_ports(1), versions[1].tensors
    ranks = {"rank_offset": 1, "world_size": 2}
    with pytest.raises(ValueError, match="exactly one"):
        client.join_broadcast(**ranks)
    with pytest.raises(ValueError, match="one address"):
        client_type([engine.address]).join_broadcast(torch_store=(HOST, port), **ranks)
    joined = background(client.join_broadcast, torch_store=(HOST, port), group_name="own", **ranks)
    group = torch_group("own", port, 2)
    assert joined.result() == b""
    packing = {"packed_bytes": 4096, "split_tensors": True}
    updated = background(client.receive_broadcast, tensors, 7, group_name="own", **packing)
    for chunk in pack_split(tensors.values(), 4096):
        dist.broadcast(chunk, 0, group=group, async_op=True)
    assert updated.result() == lockstep.Weights("7", versions[1].hash)
    client.leave_broadcast("own")
    dist.destroy_process_group(group)
    with pytest.raises(lockstep.LockstepError, match='no NCCL group named "own"'):
        client.receive_broadcast(tensors, group_name="own")


def test_a_daemon_on_a_cpu_lets_the_trainer_hear_its_refusal(server, join):
    """The trainer reads the reply only after its store has counted the daemon."""
    [reply] = join(server).joined
    assert (reply.status_code, "NCCL needs a GPU" in reply.text) == (400, True)
