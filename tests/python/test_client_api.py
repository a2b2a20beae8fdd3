"""Both clients reach all of the API, wait for a daemon, and show progress."""

import asyncio
import dataclasses
import inspect
import re
import threading

import pytest

import lockstep
from lockstep import _api
from lockstep._chats import ChatOptions
from lockstep._requests import ScoreOptions
from tests.e2e import checkpoints
from tests.e2e.calls import ENDLESS, LONG, PROMPT
from tests.harness.daemon import Daemon, free_ports, wait_until

pytestmark = pytest.mark.quick

RPCS = [
    method
    for service in ("Inference", "Control")
    for method in _api._POOL.FindServiceByName(f"lockstep.v1.{service}").methods
]
# Otherwise a method is its RPC in snake case, and an argument or an attribute has its field's name.
METHODS = {"GetServerInfo": "info", "GenerateStream": "stream"}
ARGUMENTS = {
    "prompt_token_ids": "prompt",
    "messages": "text",
    "weight_version": "version",
    "tensors": "named_tensors",
    **dict.fromkeys(["chunk", "buffers", "broadcast", "confirm_buffers"], "transport"),
}
RESULTS = {
    "GenerateResponse": lockstep.Generation,
    "ScoreResponse": lockstep.Score,
    "TraceResponse": lockstep.Trace,
    "UpdateWeightsResponse": lockstep.Weights,
}
ATTRIBUTES = {
    "Completion.kept_counts": "kept_token_ids",
    "UpdateWeightsResponse.weight_version": "version",
    "UpdateWeightsResponse.weight_hash": "hash",
}
OPTIONS = {
    "GenerateRequest": lockstep.GenerateOptions,
    "ScoreRequest": ScoreOptions,
    "TokenizeRequest": ChatOptions,
}


def request_fields(message):
    for field in message.fields:
        if field.name in ("sampling", "manifest", "chat"):
            yield from request_fields(field.message_type)
        else:
            yield field.name


def missing_attributes(message):
    result = RESULTS.get(message.name) or getattr(lockstep, message.name)
    attributes = {field.name for field in dataclasses.fields(result)}
    for field in message.fields:
        name = f"{message.name}.{field.name}"
        if ATTRIBUTES.get(name, field.name) not in attributes:
            yield name
        elif field.message_type is not None:
            yield from missing_attributes(field.message_type)


@pytest.mark.parametrize("client_type", [lockstep.Client, lockstep.AsyncClient])
@pytest.mark.parametrize("rpc", RPCS, ids=lambda rpc: rpc.name)
def test_every_field_of_a_request_is_an_argument(client_type, rpc):
    name = METHODS.get(rpc.name) or re.sub(r"\B(?=[A-Z])", "_", rpc.name).lower()
    arguments = set(inspect.signature(getattr(client_type, name)).parameters)
    if rpc.input_type.name in OPTIONS:
        arguments |= OPTIONS[rpc.input_type.name].__optional_keys__
    assert {ARGUMENTS.get(field, field) for field in request_fields(rpc.input_type)} <= arguments


def test_every_field_of_a_reply_is_an_attribute():
    """A reply of one field is returned as that value. Tokenize's two have a method each."""
    replies = [rpc.output_type for rpc in RPCS if len(rpc.output_type.fields) > 1]
    [tokenized] = [reply for reply in replies if reply.name == "TokenizeResponse"]
    assert list(tokenized.fields_by_name) == ["token_ids", "text"]
    replies.remove(tokenized)
    assert {"GenerateResponse", "ServerInfo"} < {reply.name for reply in replies}
    assert [name for reply in replies for name in missing_attributes(reply)] == []


class Blocking:
    """An AsyncClient behind Client's interface, with a loop for each call."""

    def __init__(self, address):
        self._address = address

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            async with lockstep.AsyncClient(self._address) as client:
                return await getattr(client, name)(*args, **kwargs)

        return lambda *args, **kwargs: asyncio.run(call(*args, **kwargs))


@pytest.fixture(params=[lockstep.Client, Blocking], ids=["Client", "AsyncClient"])
def connect(request):
    return request.param


def test_a_sample_says_which_stop_string_ended_it_and_may_keep_it(connect, tmp_path):
    checkpoints.write(tmp_path, "llama")
    checkpoints.byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    options = {"stop": list("aeiou"), "seed": 1, "max_tokens": 200, "ignore_eos": True}
    with Daemon(tmp_path) as daemon:
        client = connect(daemon.address)
        [cut] = client.generate(PROMPT, **options).completions
        [kept] = client.generate(PROMPT, keep_stop=True, **options).completions
        [short] = client.generate(PROMPT, max_tokens=1).completions
    assert cut.stop_string in options["stop"]
    assert kept.text == cut.text + cut.stop_string
    assert short.stop_string is None


def test_each_prompt_of_a_batch_may_have_options_of_its_own(connect, daemon):
    client = connect(daemon.address)
    plain = client.generate_batch([PROMPT] * 2, seed=1, **LONG)
    own = client.generate_batch([PROMPT] * 2, per_prompt=[{}, {"max_tokens": 3}], seed=1, **LONG)
    first, second = (group.completions[0].token_ids for group in plain)
    assert [group.completions[0].token_ids for group in own] == [first, second[:3]]
    with pytest.raises(ValueError, match="per_prompt has 1 entries for 2 prompts"):
        client.generate_batch([PROMPT] * 2, per_prompt=[{}])


def test_the_rarer_calls_and_fields_reach_the_daemon(connect, checkpoint, serve, tmp_path):
    folder, local = checkpoint("llama"), tmp_path / "local"
    plain = serve(folder, "--enable-rl", f"--local-checkpoint-dir={local}")
    client = connect(plain.daemon.address)

    assert client.set_weight_version(7) == lockstep.Weights("7", plain.info().weight_hash)
    with pytest.raises(lockstep.LockstepError, match="local-checkpoint-dir"):
        client.pull_weights(tmp_path, 0, local_checkpoint_dir=tmp_path / "other")
    client.pull_weights(tmp_path, 0, local_checkpoint_dir=local)
    assert client.update_weights_from_disk(local, keep_weight_version=True).version == "7"

    assert client.begin_update("mine") == plain.info().open_update_id == "mine"
    client.update_weights_from_disk(folder, update_id="mine")
    with pytest.raises(lockstep.LockstepError, match="parts"):
        client.commit_update("mine", parts=2)
    client.update_weights_from_disk(folder)

    assert [plain.generate(PROMPT, max_tokens=1).cached_tokens for _ in range(2)] == [0, 5]
    client.reset_prefix_cache()
    assert plain.generate(PROMPT, max_tokens=1).cached_tokens == 0

    plain.pause("keep")
    waiting = plain._start("Inference.Generate", {"prompt_token_ids": PROMPT, "sampling": ENDLESS})
    wait_until(lambda: plain.daemon.metric("num_requests_waiting"))
    client.abort(all=True)
    assert {sample.finish_reason for sample in waiting.result().completions} == {"abort"}
    with pytest.raises(TypeError, match="either a request_id or all=True"):
        client.abort()


def test_a_client_waits_for_a_daemon_to_start_and_to_wake(connect, checkpoint, serve):
    folder, [port] = checkpoint("llama"), free_ports(1)
    client = connect(f"127.0.0.1:{port}")
    with pytest.raises(lockstep.UnavailableError, match=f"{port} was not ready within 0.1 s"):
        client.wait_until_ready(0.1)
    starting = threading.Timer(0.2, serve, [folder, "--enable-rl", f"--port={port}"])
    starting.start()
    assert client.wait_until_ready().model == str(folder)
    starting.join()

    client.sleep()
    with pytest.raises(lockstep.UnavailableError, match="asleep"):
        client.wait_until_ready(0)
    waking = threading.Timer(0.2, client.wake)
    waking.start()
    client.wait_until_ready()
    assert client.generate(PROMPT, max_tokens=1).completions[0].token_ids
    waking.join()


def test_a_batch_shows_its_progress_on_a_terminal_or_on_request(
    connect, daemon, capsys, monkeypatch
):
    def shown(**options):
        connect(daemon.address).generate_batch([PROMPT] * 3, max_tokens=2, **options)
        return capsys.readouterr().err

    assert "Processed" not in shown()
    assert re.search(r"Processed prompts: 100%.* 3/3 .* output tokens/s", shown(use_tqdm=True))
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert "Processed prompts" in shown()
    assert "Processed" not in shown(use_tqdm=False)
