"""The trainer closes the devices of idle CUDA streams. The library is the emulated one."""

import contextlib
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lockstep import _native
from lockstep.torch import _devices
from lockstep.torch._devices import IDLE_SECONDS, KEPT_STREAMS
from tests.harness.daemon import BUILD, TIMEOUT

FIRST = 0x100
OTHERS = [0x200 + i for i in range(KEPT_STREAMS)]


class Trainer:
    """Stands in for the clock and torch's streams, and notes what the library opens and closes."""

    def __init__(self, monkeypatch):
        self.library = _native.load(str(BUILD / "tests/lib/liblockstep-emulated.so"))
        self.now = 0.0
        self.opened, self.closed = [], []
        self._current = threading.local()
        real_open, real_close = self.library.lockstep_open_cuda, self.library.lockstep_close
        streams = {}

        def open_cuda(ordinal, stream, handle):
            real_open(ordinal, stream, handle)
            streams[handle[0]] = int(_native.ffi.cast("intptr_t", stream))
            self.opened.append(streams[handle[0]])

        def close(handle):
            self.closed.append(streams.pop(handle))
            real_close(handle)

        self.library.lockstep_open_cuda, self.library.lockstep_close = open_cuda, close
        monkeypatch.setattr(_native, "library", lambda: self.library)
        monkeypatch.setattr(_devices, "_gpus", {})
        monkeypatch.setattr(_devices, "monotonic", lambda: self.now)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: self._current.stream)
        monkeypatch.setattr(
            torch.cuda, "is_current_stream_capturing", lambda: self._current.capturing
        )

    def device(self, stream, gpu=0, capturing=False, external=False):
        stream_id = stream if external else 1
        self._current.stream = types.SimpleNamespace(cuda_stream=stream, stream_id=stream_id)
        self._current.capturing = capturing
        return _devices.device_for(torch.device("cuda", gpu))

    def use(self, *streams, **options):
        for stream in streams:
            assert_computes(self.device(stream, **options))

    def move_on(self):
        """Other streams are used, until long after."""
        self.use(*OTHERS)
        self.now += 2 * IDLE_SECONDS
        self.use(OTHERS[-1])


def assert_computes(device):
    x = torch.arange(16.0)
    device.call(
        "scale",
        _native.Matrix(_native.pointer(x.data_ptr()), _native.constants.LOCKSTEP_F32, 1, 16, 16),
        3,
        1,
    )
    assert x.tolist() == list(range(0, 48, 3))


@pytest.fixture
def trainer(monkeypatch):
    return Trainer(monkeypatch)


@pytest.mark.quick
def test_an_idle_stream_is_closed_and_opens_again(trainer):
    trainer.use(FIRST)
    trainer.move_on()
    assert trainer.closed == [FIRST]
    trainer.use(FIRST)
    assert trainer.opened == [FIRST, *OTHERS, FIRST]


def test_streams_that_take_turns_are_opened_once(trainer):
    streams = [FIRST, *OTHERS]
    for stream in 3 * streams:
        trainer.now += IDLE_SECONDS / len(streams)
        trainer.use(stream)
    assert (trainer.opened, trainer.closed) == (streams, [])


def test_a_few_streams_on_each_gpu_outlast_a_long_rollout(trainer):
    for _ in range(2):
        trainer.use(*OTHERS)
        trainer.use(FIRST, gpu=1)
        trainer.now += 10 * IDLE_SECONDS
    assert (trainer.opened, trainer.closed) == ([*OTHERS, FIRST], [])


def test_a_device_stays_open_while_another_thread_is_in_a_call(trainer):
    entered, go_on = threading.Event(), threading.Event()
    scale = trainer.library.lockstep_scale

    def held_up(*arguments):
        if not entered.is_set():
            entered.set()
            assert go_on.wait(TIMEOUT)
        scale(*arguments)

    trainer.library.lockstep_scale = held_up
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(trainer.use, FIRST)
        try:
            assert entered.wait(TIMEOUT)
            trainer.move_on()
            assert trainer.closed == []
        finally:
            go_on.set()
        call.result()
    assert trainer.closed == [FIRST]


def test_a_device_that_is_still_held_is_found_again(trainer):
    held = trainer.device(FIRST)  # as by an NCCL group
    trainer.move_on()
    assert_computes(held)
    assert trainer.device(FIRST) is held


@pytest.mark.parametrize("reason", ["capturing", "external"])
def test_a_graphs_stream_and_an_external_one_are_never_closed(trainer, reason):
    trainer.use(FIRST, **{reason: True})
    trainer.move_on()
    assert trainer.closed == []


def test_nothing_is_closed_during_a_capture(trainer):
    trainer.use(FIRST, *OTHERS)
    trainer.now += 2 * IDLE_SECONDS
    trainer.use(OTHERS[-1], capturing=True)
    assert trainer.closed == []
    trainer.use(OTHERS[-1])
    assert trainer.closed == [FIRST]
