"""Thousands of streams at once, with clients that vanish or stall."""

import collections

from tests.e2e.calls import join
from tests.e2e.checkpoints import random_tokens
from tests.harness.daemon import Daemon, wait_until

STREAMS = 2000
CONNECTIONS = 20
ROUNDS = 6


def run_round(daemon, number):
    # It takes every place in the batch, so that all the streams are open before any ends.
    hog = {"n": 4096, "ignore_eos": True, "seed": 0}
    plug = daemon.start("Generate", prompt_token_ids=[1], sampling=hog)
    wait_until(lambda: daemon.metric("num_requests_running"))

    # A small window makes a client that does not read hold up the daemon's writes.
    window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    channels = [daemon.connect(*window) for _ in range(CONNECTIONS)]
    streams = [
        daemon.start(
            "GenerateStream",
            channel=channels[i % CONNECTIONS],
            prompt_token_ids=random_tokens(20, seed=number * STREAMS + i),
            sampling={"max_tokens": 16, "ignore_eos": True},
            top_logprobs=64,
        )
        for i in range(STREAMS)
    ]
    queue = ["num_requests_waiting", "num_requests_running"]
    wait_until(lambda: sum(map(daemon.metric, queue)) > hog["n"] + STREAMS - 256)
    plug.cancel()

    fates = collections.defaultdict(list)
    for i, stream in enumerate(streams):
        fates[["vanishes", "cancels", "stalls", "reads"][i % 4]].append(stream)
    for channel in channels[::4]:
        channel.close()
    for stream in fates["cancels"]:
        next(stream)
        stream.cancel()
    for stream in fates["reads"]:
        assert len(join(stream)[0].token_ids) == 16

    # The stalled hold no blocks, and lose nothing if they come back.
    daemon.wait_until_idle()
    for stream in fates["stalls"][::10]:
        assert len(join(stream)[0].token_ids) == 16
    for channel in channels:
        channel.close()
    return daemon.anonymous_bytes()


def test_memory_stays_flat_and_every_block_comes_back(checkpoint, record_property, sanitized):
    with Daemon(checkpoint("qwen3_moe"), "--threads=1", "--num-kv-blocks=600") as daemon:
        memory = [run_round(daemon, number) for number in range(1 if sanitized else ROUNDS)]
        assert daemon.metric("kv_cache_usage_perc") == 0
    if sanitized:
        return  # ASan holds freed memory back, and has itself checked for leaks at the exit.
    record_property("anonymous_mb", [round(size / 2**20) for size in memory])
    # A leak of 2 kB a stream would exceed this.
    assert memory[-1] - memory[1] < (ROUNDS - 2) * STREAMS * 2000, memory
