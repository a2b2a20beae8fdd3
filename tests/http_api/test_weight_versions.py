"""Naming the weights, and pausing by name, over HTTP."""

import pytest

import lockstep
from tests.harness.daemon import wait_until
from tests.http_api.wire import ENDLESS, PROMPT, SGLANG, SHORT, Server, request_for
from tests.python.updates import tensors_of


@pytest.fixture
def engine(folder):
    with Server(folder, "--enable-rl") as running:
        yield running


def version(engine):
    return engine.read("/get_weight_version")["weight_version"]


def test_a_new_name_keeps_the_cache_and_aborts_only_on_request(engine, background):
    call = engine.under_way(lambda: background(engine.post, SGLANG, request_for(SGLANG, **ENDLESS)))
    reply = engine.post("/update_weight_version", {"new_version": "7"})
    assert (reply["success"], reply["new_version"], version(engine)) == (True, "7", "7")
    meta = engine.post(SGLANG, request_for(SGLANG, **SHORT))["meta_info"]
    assert (meta["cached_tokens"], meta["weight_version"]) == (len(PROMPT) - 1, "7")
    too_long = {"new_version": "9" * 300, "abort_all_requests": True}
    assert "the limit is" in engine.refusal("/update_weight_version", too_long)[1]
    engine.post(SGLANG, request_for(SGLANG, **SHORT))
    assert not call.done()

    engine.post("/update_weight_version", {"new_version": "8", "abort_all_requests": True})
    meta = call.result()["meta_info"]
    assert (meta["finish_reason"]["type"], meta["weight_version"]) == ("abort", "7")
    assert "new_version" in engine.refusal("/update_weight_version", {})[1]


def test_a_pause_that_is_still_waiting_lets_no_second_stage_in(engine, trained, background):
    first, second, *_ = tensors_of(trained).items()
    call = engine.under_way(lambda: background(engine.post, SGLANG, request_for(SGLANG, **ENDLESS)))
    background(engine.post, "/pause?mode=wait", {"holder": "other"})
    with lockstep.Client(engine.address) as client:
        wait_until(lambda: client.info().pause_holders)
        client.update_weights([first], 7, partial=True)
        with pytest.raises(lockstep.LockstepError, match="is being served already"):
            client.update_weights([second], 7, partial=True)
    assert not call.done()


def test_sglangs_update_from_disk_keeps_a_name_that_it_is_not_given(engine, folder, trained):
    engine.post("/update_weights_from_disk", {"model_path": str(trained), "weight_version": "2"})
    engine.post("/update_weights_from_disk", {"model_path": str(folder)})
    assert version(engine) == "2"
    engine.post("/update_weights", {"weight_dir": str(trained)})
    assert version(engine) == engine.call("GetServerInfo").weight_hash


@pytest.mark.parametrize(
    ("pause", "resume"), [("/pause", "/resume"), ("/pause_generation", "/continue_generation")]
)
def test_a_named_pause_ends_only_by_its_name(server, pause, resume):
    server.post(pause, {"holder": "eval"})
    for path in ("/resume", "/continue_generation"):
        server.post(path)
    assert server.read("/is_paused") == {"is_paused": True}
    server.post(resume, {"holder": "eval"})
    assert server.read("/is_paused") == {"is_paused": False}
