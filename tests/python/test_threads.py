"""Threads may share the client, in a process whose garbage collector runs at any time."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import lockstep
from lockstep._api import _CLASSES, Endpoint

pytestmark = pytest.mark.quick

# Freeing a torch tensor lets other threads run in the middle of a collection. The callback stands
# for such a thread: it runs after the collector has chosen its garbage, and before it clears it.
MESSAGES_DURING_A_COLLECTION = """
import gc, weakref, numpy
from lockstep._api import message

def request():
    return message("GenerateRequest", sampling={"seed": 7})

gc.disable()
made = []
cycle = [numpy.zeros(1)]
cycle.append(cycle)
watch = weakref.ref(cycle[0], lambda _: made.extend([request(), request().sampling]))
del cycle
request().sampling.seed
gc.collect()
print(made[0].sampling.seed, made[1].seed, made[0].ByteSize() > made[1].ByteSize())
"""


def test_a_message_made_during_a_garbage_collection_is_whole():
    result = subprocess.run(
        [sys.executable, "-c", MESSAGES_DURING_A_COLLECTION], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "7 7 True\n"), result.stderr


def test_the_class_of_every_field_is_held_too():
    fields = [field for each in _CLASSES.values() for field in each.DESCRIPTOR.fields]
    types = {field.message_type.full_name for field in fields if field.message_type}
    assert "lockstep.v1.SamplingParams" in types
    assert types <= _CLASSES.keys()


def test_threads_that_start_together_share_one_channel(daemon, monkeypatch):
    channels, connect, start = [], Endpoint.connect, threading.Barrier(4)

    def slowly(endpoint, api):
        time.sleep(0.05)
        channels.append(connect(endpoint, api))
        return channels[-1]

    def ask(_):
        start.wait()
        return client.info().weight_hash

    monkeypatch.setattr(Endpoint, "connect", slowly)
    with lockstep.Client(daemon.address) as client, ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(ask, range(4)))) == 1
    assert len(channels) == 1
