"""Pause, Sleep, and who may call them."""

import concurrent.futures

import pytest

import lockstep
from tests.e2e.checkpoints import bits, edit_config
from tests.harness.daemon import Daemon, wait_until
from tests.python.updates import PROMPT, fingerprint, in_flight, tensors_of

STEPS = "iteration_tokens_total_count"


@pytest.fixture
def client(checkpoint, serve):
    return serve(checkpoint("qwen3_moe"), "--enable-rl")


@pytest.mark.parametrize(
    ("mode", "reason"), [("wait", "length"), ("abort", "abort"), ("keep", None)]
)
def test_after_a_pause_no_step_runs_and_new_requests_queue(client, mode, reason):
    daemon = client.daemon
    earlier = in_flight(client, n=40, max_tokens=400)
    client.resume()
    client.pause(mode)
    steps = daemon.metric(STEPS)
    assert daemon.metric("num_requests_running") == (0 if reason else 40)
    if reason:
        samples = earlier.result().completions
        assert {sample.finish_reason for sample in samples} == {reason}
        assert samples[0].token_ids

    later = daemon.start("Generate", prompt_token_ids=PROMPT, sampling={"max_tokens": 1})
    dropped = daemon.start("Generate", prompt_token_ids=PROMPT, request_id="x")
    wait_until(lambda: daemon.metric("num_requests_waiting") == 2)
    client.abort("x")
    assert dropped.result().completions[0].finish_reason == "abort"
    for again in (mode, "keep"):
        client.pause(again)
    assert client.info().paused
    assert (daemon.metric(STEPS), daemon.metric("num_requests_waiting")) == (steps, 1)
    client.resume()
    client.resume()
    assert len(later.result().completions[0].token_ids) == 1
    assert earlier.result().completions[0].finish_reason == (reason or "length")


@pytest.mark.parametrize("ending", ["resume", "abort"])
def test_a_pause_that_waits_can_be_withdrawn_or_hurried(client, ending):
    endless = in_flight(client, n=2000)
    client.resume()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        pause = threads.submit(client.pause, "wait")
        while not concurrent.futures.wait([pause], 0.2).done:
            client.resume() if ending == "resume" else client.pause("abort")
    if ending == "resume":
        assert pause.exception().code == "ABORTED"
        endless.cancel()
    assert client.info().paused == (pause.exception() is None) == (ending == "abort")


@pytest.mark.quick
@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_sleep_and_wake_keep_the_bits_and_the_requests(checkpoint, serve, device, level):
    folder = checkpoint("qwen3_moe", cuda_sizes=True)
    flags = ["--enable-rl", f"--device={device}", "--num-kv-blocks=64"]
    client = serve(folder, *flags, program="lockstepd-emulated")
    length = 40 if device == "cuda" else 900
    before = fingerprint(client)
    [expected] = client.generate(PROMPT, seed=1, ignore_eos=True, max_tokens=length).completions
    waiting = in_flight(client, max_tokens=length)
    for _ in range(2):
        client.sleep(level)
    client.resume()
    assert client.daemon.get("/health") == (503, "NOT_SERVING: asleep until Wake is called\n")
    with pytest.raises(lockstep.UnavailableError, match="asleep"):
        client.generate(PROMPT)
    for _ in range(2):
        client.wake()
    if level == 2:
        with pytest.raises(lockstep.UnavailableError, match="complete update"):
            client.generate(PROMPT)
        client.update_weights(tensors_of(folder))
    assert bits(waiting.result().completions[0].logprobs) == bits(expected.logprobs)
    assert fingerprint(client) == before

    client.sleep(level)
    client.update_weights(tensors_of(folder))
    assert client.daemon.get("/health")[0] == 503
    client.wake()
    assert fingerprint(client) == before


@pytest.mark.parametrize(("device", "level"), [("cpu", 2), ("cuda", 1), ("cuda", 2)])
def test_sleep_frees_the_memory(checkpoint, serve, tmp_path, device, level):
    source = checkpoint("qwen3_moe", cuda_sizes=True)
    folder = edit_config(source, tmp_path / "model", vocab_size=400_000)
    flags = ["--enable-rl", "--load-format=dummy", "--max-num-seqs=1", f"--device={device}"]
    client = serve(folder, *flags, program="lockstepd-emulated")
    weights = 2 * 2 * 400_000 * 48
    client.sleep()  # Dummy weights are made on the GPU, and leave the staging buffers untouched.
    client.wake()
    awake = client.daemon.anonymous_bytes()
    client.sleep(level)
    # The emulated GPU's memory is the host's, so at level 1 the weights only move.
    assert awake - client.daemon.anonymous_bytes() > (0.9 if level == 2 else -0.1) * weights


@pytest.mark.parametrize(
    ("flags", "refusal"),
    [
        ([], "--enable-rl or --dynamic-load-weight"),
        (["--enable-rl", "--dynamic-load-weight=false"], "Control is off"),
        (["--dynamic-load-weight"], None),
        (["--enable-rl", "--host=localhost"], None),
        (["--enable-rl", "--host=0.0.0.0"], "--admin-key-file"),
        (["--enable-rl", "--host=0.0.0.0", "--api-key-file=KEY"], "--admin-key-file"),
        (["--enable-rl", "--host=0.0.0.0", "--admin-key-file=KEY"], None),
        (["--enable-rl", "--host=0.0.0.0", "--allow-control-without-admin-key"], None),
        (["--enable-rl", "--api-key-file=OTHER"], "its API key"),
        (["--enable-rl", "--api-key-file=KEY", "--admin-key-file=OTHER"], "its admin key"),
    ],
)
def test_who_may_call_control(checkpoint, tmp_path, monkeypatch, flags, refusal):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "KEY").write_text("the-key")
    (tmp_path / "OTHER").write_text("another-key")
    folder = checkpoint("llama")
    with Daemon(folder, *flags) as daemon:
        client = lockstep.Client(daemon.address.replace("0.0.0.0", "127.0.0.1"), api_key="the-key")
        for call in [
            lambda: client.update_weights(tensors_of(folder)),
            lambda: client.update_weights_from_disk(folder),
            client.pause,
            client.resume,
            client.sleep,
            client.wake,
        ]:
            if refusal is None:
                call()
                continue
            with pytest.raises(lockstep.LockstepError, match=refusal):
                call()
        assert daemon.log.count("updated to") == (0 if refusal else 2)
